"""The kernels that reset and step episodes. `b` is an episode's index in the batch."""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, non_allocating_kernel
from mar_gym.common.references import dereference
from mar_gym.problem.action_encoding import (
    convert_action,
    decode_action_unsigned,
    encode_action,
    get_cloud_action,
    get_null_action,
)
from mar_gym.problem.costs import compute_location_cost
from mar_gym.problem.frame_sizes import FrameSizeCosts, select_frame_size
from mar_gym.problem.queueing import add_busy_time
from mar_gym.problem.requests import NONE
from mar_gym.problem.service_times import ServiceTimes
from mar_gym.problem.sessions import compute_migration_cost
from mar_gym.simulator.allocation import update_allocation
from mar_gym.simulator.observations import (
    fill_row,
    get_current_action,
    observe_episode,
    update_held_units,
)
from mar_gym.simulator.prefetching import prefetch_episodes
from mar_gym.simulator.types import (
    AS_REQUESTED,
    BACKUP,
    CLOUD,
    Capacity,
    ProblemData,
    QueueingBuffers,
    Scratch,
    SessionBuffers,
    State,
    Timeline,
    compute_regret,
)


@non_allocating_kernel
def advance_episodes(
    prototype: ProblemData, variant: int, state: State, scratch: Scratch, indices: Array, actions: Array
) -> None:
    """Advance and then observe those episodes `indices` of `state` that have the `variant` of `prototype`.

    An episode b that needs a reset starts. A running episode takes `actions[b]`, unless `actions` is empty.
    """
    requests_left = state.buffers.requests_left
    for k in range(len(indices)):
        prefetch_episodes(prototype, variant, state, indices, k)
        b = np.uint64(indices[k])
        cursor = state.cursor[b]
        if cursor.variant != variant:
            continue
        data = dereference(prototype, cursor.data_address)
        if cursor.needs_reset:
            _reset_episode(state, b)
        elif requests_left[b] and len(actions):
            _apply_action(data, state, b, actions[b])
            cursor.row += 1
            cursor.position += 1
            requests_left[b] -= 1
        if not requests_left[b] and cursor.row < cursor.end_row:
            _start_slot(data, state, b)
        observe_episode(data, state, scratch, b)


@non_allocating_kernel
def find_out_of_range_action(actions: Array, requests_left: Array, action_count: int) -> int:
    """Return the first index b with `requests_left[b] > 0` and `actions[b]` outside [0, `action_count`), or NONE."""
    for b in range(len(actions)):
        if requests_left[b] and not 0 <= actions[b] < action_count:
            return b
    return NONE


@inline_kernel
def _reset_episode(state: State, b: Index) -> None:
    result = state.result[b]
    result.final_action, result.outcome = NONE, AS_REQUESTED
    result.regret = result.cost_ms = result.delay_ms = result.migration_ms = 0.0
    result.compute_ms = result.between_ms = result.storage_ms = result.queueing_ms = 0.0
    result.frame = result.migrations = result.forced = 0
    state.cursor[b].needs_reset = state.buffers.requests_left[b] = 0
    fill_row(state.buffers.free_units, b, 0)  # With padding, the previous episode may have had more ECs.


@inline_kernel
def _start_slot(data: ProblemData, state: State, b: Index) -> None:
    cursor, capacity = state.cursor[b], data.capacity
    cursor.position, state.buffers.requests_left[b] = 0, cursor.end_row - cursor.row
    for ec in range(len(capacity.units)):
        state.buffers.free_units[b, ec], state.free_kb[b, ec] = capacity.units[ec], capacity.cache_kb[ec]
    state.cached[b] = False
    _clear_busy_times(state.queueing_buffers, b)
    _start_session_slot(data.timeline, state.session_buffers, state, b)


@inline_kernel
def _clear_busy_times(buffers: QueueingBuffers | None, b: Index) -> None:
    if buffers is not None:
        fill_row(buffers.busy_ms, b, 0.0)


@inline_kernel
def _start_session_slot(timeline: Timeline | None, buffers: SessionBuffers | None, state: State, b: Index) -> None:
    if buffers is None:
        return
    fill_row(buffers.held_units, b, 0)
    if timeline is None:
        return
    cursor, sessions = state.cursor[b], timeline.sessions
    for ec in range(sessions.down.shape[1]):
        state.buffers.free_units[b, ec] *= not sessions.down[cursor.row, ec]
    cursor.held_row = r = cursor.row
    while r < cursor.end_row and sessions.slot[r] == sessions.slot[cursor.row]:
        update_held_units(timeline, buffers, b, r, 1)
        r += 1
    state.buffers.requests_left[b] = r - cursor.row


@inline_kernel
def _apply_action(data: ProblemData, state: State, b: Index, action: int) -> None:
    """Place the current request of episode `b` according to `action` or its fallback, and write the step result."""
    capacity, delays, result, r = data.capacity, data.delays, state.result[b], np.uint64(state.cursor[b].row)
    edge_cloud_count, padded_count = len(capacity.units), state.free_kb.shape[1]
    if edge_cloud_count < padded_count:
        action = convert_action(action, padded_count, edge_cloud_count)
    i, j = _find_feasible_locations(capacity, state, b, action)
    if i == edge_cloud_count:
        final_action, result.outcome = get_cloud_action(edge_cloud_count), CLOUD
        result.compute_ms, result.between_ms, result.storage_ms = delays.cloud_ms[r], 0.0, 0.0
    else:
        free_units = state.buffers.free_units[b]
        update_allocation(free_units, state.free_kb[b], state.cached[b], data.objects[r], capacity.object_kb, i, j, 1)
        final_action = encode_action(i, j, edge_cloud_count)
        result.outcome = AS_REQUESTED if final_action == action else BACKUP
        result.compute_ms, result.storage_ms = delays.compute_ms[r, i], delays.storage_ms[r, j]
        result.between_ms = delays.between_ms[i, j]
    _apply_frame_size(data.costs.frame_sizes, state, b, i, j)
    _apply_migration(data.timeline, state.session_buffers, state, b, final_action)
    result.delay_ms = result.compute_ms + result.between_ms + result.storage_ms
    result.cost_ms = compute_location_cost(data.costs, r, i, j) + result.migration_ms
    _apply_queueing(data.queueing, state.queueing_buffers, state, b, i, j)
    result.regret = compute_regret(result.cost_ms, state.cursor[b].min_cost_ms)
    result.final_action = get_cloud_action(padded_count) if i == edge_cloud_count else encode_action(i, j, padded_count)


@inline_kernel
def _find_feasible_locations(capacity: Capacity, state: State, b: Index, action: int) -> tuple[int, int]:
    """Return the compute and storage locations of `action` after the feasibility check."""
    cloud = len(capacity.units)
    requested_i, requested_j = decode_action_unsigned(action, cloud)
    i, j = int(np.int64(requested_i)), int(np.int64(requested_j))
    if i < cloud:
        i = _find_feasible_edge_cloud(capacity, state, b, i, NONE)
        j = _find_feasible_edge_cloud(capacity, state, b, j, i) if i < cloud else cloud
    return (cloud if j == cloud else i), j


@inline_kernel
def _find_feasible_edge_cloud(capacity: Capacity, state: State, b: Index, requested: Index, compute_ec: Index) -> int:
    """Return the first EC with free capacity among `requested` and its backups, or M for the cloud.

    `compute_ec` is NONE when placing the compute function, and that function's EC when placing the storage function.
    """
    for k in range(-1, capacity.backups.shape[1]):
        ec = requested if k < 0 else capacity.backups[requested, k]
        has_unit = state.buffers.free_units[b, ec] > (ec == compute_ec)
        if has_unit and (compute_ec == NONE or state.needed_kb[b, ec] <= state.free_kb[b, ec]):
            return int(ec)
    return len(capacity.units)


@inline_kernel
def _apply_frame_size(sizes: FrameSizeCosts | None, state: State, b: Index, i: Index, j: Index) -> None:
    if sizes is not None:
        r, result, delays = state.cursor[b].row, state.result[b], sizes.delays
        result.frame = size = select_frame_size(sizes, r, i, j)
        if result.outcome == CLOUD:
            result.compute_ms = delays.cloud_ms[r, size]
        else:
            result.compute_ms, result.storage_ms = delays.compute_ms[r, size, i], delays.storage_ms[r, size, j]
        result.compute_ms += sizes.upload_ms[size]


@inline_kernel
def _apply_queueing(
    times: ServiceTimes | None, buffers: QueueingBuffers | None, state: State, b: Index, i: Index, j: Index
) -> None:
    """Load the resources of the request at `i` and `j`, and charge it the increase in the total queueing delay."""
    if times is None or buffers is None:
        return
    result = state.result[b]
    result.queueing_ms = add_busy_time(times, state.cursor[b].row, i, j, buffers.busy_ms[b], 1)
    result.delay_ms += result.queueing_ms
    result.cost_ms += result.queueing_ms


@inline_kernel
def _apply_migration(
    timeline: Timeline | None, buffers: SessionBuffers | None, state: State, b: Index, action: int
) -> None:
    if timeline is None or buffers is None:
        return
    cursor, result, edge_cloud_count = state.cursor[b], state.result[b], len(timeline.migration.move_ms) - 1
    r = np.uint64(cursor.row)
    current = get_current_action(timeline, buffers, b, r)
    result.migration_ms = compute_migration_cost(timeline.migration, r, current, action)
    result.migrations = result.forced = 0
    if current != get_null_action(edge_cloud_count) and current != action:
        current_i, current_j = decode_action_unsigned(current, edge_cloud_count)
        i, j = decode_action_unsigned(action, edge_cloud_count)
        for start, end in (current_i, i), (current_j, j):
            result.migrations += start != end
            result.forced += start < edge_cloud_count and timeline.sessions.down[r, start]
    buffers.slot_actions[b, timeline.sessions.slot[r] & 1, cursor.position] = action
