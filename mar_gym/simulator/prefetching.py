"""Software prefetching for the step kernel. The current rows of a batch's episodes are far apart in memory."""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.intrinsics import prefetch_rows
from mar_gym.common.jit import inline_kernel
from mar_gym.common.references import dereference
from mar_gym.problem.frame_sizes import FrameSizeCosts
from mar_gym.simulator.types import ProblemData, SessionBuffers, State, Timeline

_DISTANCE = 2  # episodes between two stages


@inline_kernel
def prefetch_episodes(prototype: ProblemData, variant: int, state: State, indices: Array, k: int) -> None:
    """Prefetch the next requests of the episodes that follow `indices[k]` in `state`, if they have `variant`."""
    if k + 2 * _DISTANCE >= len(indices):
        return
    cursor = state.cursor[np.uint64(indices[k + 2 * _DISTANCE])]
    if cursor.variant == variant:
        data, r = dereference(prototype, cursor.data_address), cursor.row + 1
        prefetch_rows(data.source, r, 1)
        prefetch_rows(data.destination, r, 1)
        prefetch_rows(data.objects, r, 1)
        prefetch_rows(data.delays.cloud_ms, r, 1)
        prefetch_rows(data.delays.compute_ms, r, 1)
        prefetch_rows(data.delays.storage_ms, r, 1)
        _prefetch_session(data.timeline, r)
        _prefetch_frame_sizes(data.costs.frame_sizes, r)
    b = np.uint64(indices[k + _DISTANCE])  # Its objects have arrived, and select the rows of its cache state.
    cursor = state.cursor[b]
    if cursor.variant == variant and cursor.row + 1 < cursor.end_row:
        objects = dereference(prototype, cursor.data_address).objects
        for column in range(np.uint64(objects.shape[1])):
            prefetch_rows(state.cached[b], objects[np.uint64(cursor.row + 1), column], 1)


@inline_kernel
def prefetch_slot(prototype: ProblemData, variant: int, state: State, b: Index) -> None:
    """Prefetch the delays and objects of all requests in the current slot of episode `b`, if it has `variant`."""
    cursor = state.cursor[b]
    if cursor.variant == variant:
        data = dereference(prototype, cursor.data_address)
        r, count = cursor.row - cursor.position, cursor.position + state.buffers.requests_left[b]
        prefetch_rows(data.delays.compute_ms, r, count)
        prefetch_rows(data.delays.storage_ms, r, count)
        prefetch_rows(data.delays.cloud_ms, r, count)
        prefetch_rows(data.objects, r, count)
        _prefetch_slot_actions(state.session_buffers, b)


@inline_kernel
def _prefetch_slot_actions(buffers: SessionBuffers | None, b: Index) -> None:
    if buffers is not None:
        prefetch_rows(buffers.slot_actions, b, 1)


@inline_kernel
def _prefetch_session(timeline: Timeline | None, r: Index) -> None:
    if timeline is not None:
        sessions = timeline.sessions
        for column in sessions.slot, sessions.slots_left, sessions.session, sessions.age, sessions.previous:
            prefetch_rows(column, r, 1)
        prefetch_rows(sessions.down, r, 1)
        prefetch_rows(timeline.migration.objects_ms, r, 1)


@inline_kernel
def _prefetch_frame_sizes(sizes: FrameSizeCosts | None, r: Index) -> None:
    if sizes is not None:
        for table in (
            sizes.delays.compute_ms,
            sizes.delays.storage_ms,
            sizes.weighted.compute_ms,
            sizes.weighted.storage_ms,
        ):
            prefetch_rows(table, r, 1)
        prefetch_rows(sizes.min_compute_ms, r, 1)
        prefetch_rows(sizes.min_storage_ms, r, 1)
        prefetch_rows(sizes.deadline_ms, r, 1)
        prefetch_rows(sizes.min_cloud_ms, r, 1)
