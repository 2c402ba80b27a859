"""The kernel that writes the optional observation keys: the ECs as a graph, the slot as a table, and the moves."""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, non_allocating_kernel
from mar_gym.common.references import dereference
from mar_gym.problem.action_encoding import decode_action_unsigned, get_cloud_action, get_null_action
from mar_gym.problem.requests import NONE
from mar_gym.simulator.observation_schema import SLOT_REQUEST_COLUMNS
from mar_gym.simulator.observations import get_current_action
from mar_gym.simulator.prefetching import prefetch_slot
from mar_gym.simulator.types import DELAY_UNIT_MS, UNITS_PER_MS, MoveTable, ProblemData, SessionBuffers, State, Timeline


@non_allocating_kernel
def observe_optional_keys(prototype: ProblemData, variant: int, state: State, indices: Array) -> None:
    """Write the optional keys of those episodes `indices` of `state` that have the `variant` of `prototype`."""
    buffers = state.optional_buffers
    for k in range(len(indices)):
        b = np.uint64(indices[k])
        if len(buffers.slot) and k + 1 < len(indices):
            prefetch_slot(prototype, variant, state, np.uint64(indices[k + 1]))
        if state.cursor[b].variant == variant:
            data = dereference(prototype, state.cursor[b].data_address)
            if len(buffers.ec_delay):
                _fill_padded_matrix(buffers.ec_features[b], data.capacity.ec_features, 1.0)
                _fill_padded_matrix(buffers.ec_delay[b], data.delays.between_ms, DELAY_UNIT_MS)
            if len(buffers.slot):
                _fill_slot_table(buffers.slot[b], data, state, b)
            if len(buffers.moves):
                _fill_move_probabilities(buffers.moves[b], data.moves, state, b)


@inline_kernel
def _fill_move_probabilities(probabilities: Array, moves: MoveTable, state: State, b: Index) -> None:
    probabilities[:] = 0
    if state.buffers.requests_left[b]:
        pattern = moves.pattern[state.cursor[b].row]
        for entry in range(moves.starts[pattern], moves.starts[pattern + 1]):
            probabilities[moves.router[entry]] = min(probabilities[moves.router[entry]] + moves.probability[entry], 1.0)


@inline_kernel
def _fill_padded_matrix(matrix: Array, values: Array, divisor: float) -> None:
    """Write `values / divisor` to the first rows and columns of `matrix`, and 0 to the others."""
    matrix[:] = 0
    for i in range(np.uint64(values.shape[0])):
        for j in range(np.uint64(values.shape[1])):
            matrix[i, j] = values[i, j] / divisor


@inline_kernel
def _fill_slot_table(table: Array, data: ProblemData, state: State, b: Index) -> None:
    """Write one row for each request in the current slot of episode `b` to `table`, and 0 to the other rows.

    The columns are four flags (is a request, is placed, is current, is new), the objects in MB and the cloud delay,
    followed by M columns each of compute delay, storage delay, current compute EC and current storage EC.
    """
    table[:] = 0
    if not state.buffers.requests_left[b]:
        return
    edge_cloud_count, padded_count = np.uint64(len(data.capacity.units)), np.uint64(state.free_kb.shape[1])
    placed_count, delays = state.cursor[b].position, data.delays
    compute_column = np.uint64(SLOT_REQUEST_COLUMNS)
    storage_column = compute_column + padded_count
    for position in range(placed_count + state.buffers.requests_left[b]):
        row, r = table[np.uint64(position)], np.uint64(state.cursor[b].row - placed_count + position)
        current = _get_previous_action(data.timeline, state.session_buffers, b, r, len(data.capacity.units))
        total_kb = 0
        for k in range(np.uint64(data.objects.shape[1])):
            item = data.objects[r, k]
            total_kb += data.capacity.object_kb[np.uint32(max(item, 0))] * (item != NONE)
        row[0], row[1], row[2] = 1, position < placed_count, position == placed_count
        row[3] = current == get_null_action(len(data.capacity.units))
        row[4], row[5] = total_kb / 1000, delays.cloud_ms[r] * UNITS_PER_MS
        for ec in range(edge_cloud_count):
            row[compute_column + ec] = delays.compute_ms[r, ec] * UNITS_PER_MS
            row[storage_column + ec] = delays.storage_ms[r, ec] * UNITS_PER_MS
        if current < get_cloud_action(len(data.capacity.units)):
            i, j = decode_action_unsigned(current, edge_cloud_count)
            row[storage_column + padded_count + i] = row[storage_column + padded_count + padded_count + j] = 1


@inline_kernel
def _get_previous_action(
    timeline: Timeline | None, buffers: SessionBuffers | None, b: Index, r: Index, edge_cloud_count: int
) -> int:
    if timeline is None or buffers is None:
        return int(get_null_action(edge_cloud_count))
    return get_current_action(timeline, buffers, b, r)
