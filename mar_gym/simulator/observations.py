"""The kernels that compute the action costs, the observation and the mask of each episode's current request.

`b` is the episode's index in the batch. Indices are unsigned, which avoids numba's negative-index check.
"""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.intrinsics import select_minimum
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.action_encoding import (
    decode_action_unsigned,
    encode_action,
    get_cloud_action,
    get_null_action,
)
from mar_gym.problem.costs import fill_action_costs
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import compute_migration_cost, get_compute_migration_cost, get_storage_migration_cost
from mar_gym.simulator.allocation import fill_missing_kb
from mar_gym.simulator.observation_schema import MAX_APPEAL_MS, MAX_CACHE_NEEDED
from mar_gym.simulator.padded_observations import pad_observation
from mar_gym.simulator.queueing_observations import observe_queueing, observe_utilization
from mar_gym.simulator.types import (
    DELAY_UNIT_MS,
    UNITS_PER_MS,
    ProblemData,
    QueueingBuffers,
    RequestBuffers,
    Scratch,
    SessionBuffers,
    State,
    Timeline,
    compute_regret,
)


@inline_kernel
def observe_episode(data: ProblemData, state: State, scratch: Scratch, b: Index) -> None:
    """Write the mask and the observation of episode `b` of `state`, apart from its `optional_buffers`.

    The buffers may be uninitialized, except those of `PERSISTENT_KEYS`.
    """
    capacity, buffers, edge_cloud_count = data.capacity, state.buffers, np.uint64(len(data.capacity.units))
    cloud_action, is_padded = get_cloud_action(edge_cloud_count), state.padding_buffers is not None
    regrets = scratch.regrets if is_padded else buffers.regret[b]
    if is_padded or not buffers.requests_left[b]:
        _clear_observation(buffers, state.session_buffers, state.queueing_buffers, b)
    fill_row(state.mask, b, True)
    for ec in range(edge_cloud_count):
        buffers.free_cache[b, ec] = state.free_kb[b, ec] * capacity.fraction_per_kb[ec]
    observe_utilization(data.queueing, state.queueing_buffers, b)
    if buffers.requests_left[b]:
        cursor, cost_ms = state.cursor[b], scratch.action_cost_ms
        r = np.uint64(cursor.row)
        _observe_request(data, buffers, b, r)
        total_kb = _observe_edge_clouds(data, state, b, r)
        fill_action_costs(data.costs, r, cost_ms)
        cursor.min_cost_ms = min_cost_ms = _find_min_empty_network_cost(data, r, cost_ms, total_kb)
        _observe_session(data.timeline, state.session_buffers, state, b, cost_ms)
        observe_queueing(data.queueing, state.queueing_buffers, scratch.queueing, cursor, b, cost_ms)
        for action in range(cloud_action):
            regrets[action] = compute_regret(cost_ms[action], min_cost_ms)
        buffers.cloud_regret[b, 0] = compute_regret(float(cost_ms[cloud_action]), min_cost_ms)
        _fill_appeal_scores(state.session_buffers, b, regrets, state.mask, cloud_action)
    else:
        _clear_action_keys(regrets, state.session_buffers, state.queueing_buffers, b)
    pad_observation(state.padding_buffers, state, b, regrets, edge_cloud_count)


@inline_kernel
def fill_row(array: Array, b: Index, value: float) -> None:
    """Set row `b` of `array` to `value`. This loop compiles faster than a slice assignment."""
    for column in range(np.uint64(array.shape[1])):
        array[b, column] = value


@inline_kernel
def _clear_observation(
    buffers: RequestBuffers, session: SessionBuffers | None, queueing: QueueingBuffers | None, b: Index
) -> None:
    """Set episode `b`'s keys in `buffers`, `session` and `queueing` to 0, except persistent and action-indexed keys."""
    buffers.source[b] = buffers.destination[b] = buffers.request_type[b] = 0
    buffers.cloud_delay[b, 0] = buffers.cloud_regret[b, 0] = buffers.deadline[b, 0] = 0.0
    for array in buffers.compute_delay, buffers.storage_delay, buffers.free_cache, buffers.cache_needed:
        fill_row(array, b, 0.0)
    if session is not None:
        session.slots_left[b] = session.current[b] = session.age[b] = session.session[b] = 0
        for array in session.spare_units, session.move_compute, session.move_storage, session.move_cloud:
            fill_row(array, b, 0.0)
    if queueing is not None:
        for array in queueing.utilization, queueing.compute_load, queueing.storage_load:
            fill_row(array, b, 0.0)
        for array in queueing.link_utilization, queueing.uplink_utilization, queueing.downlink_utilization:
            fill_row(array, b, 0.0)


@inline_kernel
def _clear_action_keys(
    regrets: Array, session: SessionBuffers | None, queueing: QueueingBuffers | None, b: Index
) -> None:
    for action in range(len(regrets)):
        regrets[action] = 0.0
    if session is not None:
        fill_row(session.appeal, b, 0.0)
    if queueing is not None:
        for array in queueing.between_utilization, queueing.own_queueing, queueing.idle_regret:
            fill_row(array, b, 0.0)


@inline_kernel
def get_current_action(timeline: Timeline, buffers: SessionBuffers, b: Index, r: Index) -> int:
    """Return the action in the previous slot of the session of row `r` in episode `b`, or the null action."""
    previous = timeline.sessions.previous[r]
    if previous == NONE:
        return int(get_null_action(len(timeline.migration.move_ms) - 1))
    return int(buffers.slot_actions[b, np.uint32(~timeline.sessions.slot[r] & 1), np.uint32(previous)])


@inline_kernel
def update_held_units(timeline: Timeline, buffers: SessionBuffers, b: Index, r: Index, sign: int) -> None:
    """Add `sign` times the units that the session of row `r` held in the previous slot to `held_units[b]`."""
    edge_cloud_count = len(timeline.migration.move_ms) - 1
    current = get_current_action(timeline, buffers, b, np.uint64(r))
    if current < get_cloud_action(edge_cloud_count):
        i, j = decode_action_unsigned(current, edge_cloud_count)
        buffers.held_units[b, i] += sign
        buffers.held_units[b, j] += sign


@inline_kernel
def _observe_request(data: ProblemData, buffers: RequestBuffers, b: Index, r: Index) -> None:
    buffers.source[b], buffers.destination[b] = data.source[r], data.destination[r]
    buffers.cloud_delay[b, 0] = data.delays.cloud_ms[r] * UNITS_PER_MS
    if len(data.deadline_ms):
        buffers.deadline[b, 0] = data.deadline_ms[r] * UNITS_PER_MS
    if len(data.request_type):
        buffers.request_type[b] = data.request_type[r]


@inline_kernel
def _observe_edge_clouds(data: ProblemData, state: State, b: Index, r: Index) -> int:
    """Write the per-EC keys and the action mask of row `r`, and return the size of its objects in kB."""
    capacity, edge_cloud_count = data.capacity, np.uint64(len(data.capacity.units))
    needed_kb, fits_everywhere = state.needed_kb[b, : len(capacity.units)], True
    total_kb = fill_missing_kb(state.cached[b], data.objects[r], capacity.object_kb, needed_kb)
    for ec in range(edge_cloud_count):
        state.buffers.compute_delay[b, ec] = data.delays.compute_ms[r, ec] * UNITS_PER_MS
        state.buffers.storage_delay[b, ec] = data.delays.storage_ms[r, ec] * UNITS_PER_MS
        state.buffers.cache_needed[b, ec] = min(needed_kb[ec] * capacity.fraction_per_kb[ec], MAX_CACHE_NEEDED)
        fits_everywhere &= (state.buffers.free_units[b, ec] > 1) & (needed_kb[ec] <= state.free_kb[b, ec])
    if not fits_everywhere:
        _fill_action_mask(state, b, edge_cloud_count)
    return total_kb


@inline_kernel
def _find_min_empty_network_cost(data: ProblemData, r: Index, cost_ms: Array, total_kb: int) -> float:
    """Return the minimum of `cost_ms` over the actions that are feasible for row `r` on an empty network."""
    edge_cloud_count = np.uint64(len(data.capacity.units))
    min_cost_ms, is_any_down = float(cost_ms[get_cloud_action(edge_cloud_count)]), False
    for ec in range(edge_cloud_count):
        is_any_down |= _is_edge_cloud_down(data.timeline, r, ec)
    if total_kb <= data.capacity.min_cache_kb and not is_any_down:
        return _find_minimum(cost_ms, get_cloud_action(edge_cloud_count), min_cost_ms)
    for j in range(edge_cloud_count):
        if total_kb <= data.capacity.cache_kb[j] and not _is_edge_cloud_down(data.timeline, r, j):
            column_min_ms = np.inf
            for i in range(edge_cloud_count):
                if not _is_edge_cloud_down(data.timeline, r, i):
                    action_ms = cost_ms[encode_action(i, j, edge_cloud_count)] + data.capacity.infeasible_ms[i, j]
                    column_min_ms = select_minimum(column_min_ms, action_ms)
            min_cost_ms = select_minimum(min_cost_ms, column_min_ms)
    return min_cost_ms


@inline_kernel
def _find_minimum(values: Array, count: Index, initial: float) -> float:
    """Return the minimum of `initial` and the first `count` `values`, in a vectorized loop."""
    for index in range(count):
        initial = select_minimum(initial, values[index])
    return initial


@inline_kernel
def _is_edge_cloud_down(timeline: Timeline | None, r: Index, ec: Index) -> bool:
    return False if timeline is None else bool(timeline.sessions.down[r, ec])


@inline_kernel
def _fill_action_mask(state: State, b: Index, edge_cloud_count: Index) -> None:
    free_units = state.buffers.free_units
    has_valid_action = state.mask.shape[1] > state.buffers.regret.shape[1]  # The cloud is valid if it is in the mask.
    for j in range(edge_cloud_count):  # The first row is scratch space for the ECs that can store, until its turn.
        state.mask[b, j] = (state.needed_kb[b, j] <= state.free_kb[b, j]) & (free_units[b, j] > 0)
    for row in range(np.int64(edge_cloud_count) - 1, -1, -1):
        i = np.uint64(row)
        unit_count = free_units[b, i]
        for j in range(edge_cloud_count):
            is_valid = state.mask[b, j] & (unit_count > (i == j))
            state.mask[b, encode_action(i, j, edge_cloud_count)] = is_valid
            has_valid_action |= is_valid
    if not has_valid_action:
        fill_row(state.mask, b, True)


@inline_kernel
def _observe_session(
    timeline: Timeline | None, buffers: SessionBuffers | None, state: State, b: Index, cost_ms: Array
) -> None:
    """Write the session keys of episode `b` to `buffers`, and add the migration costs to the action costs `cost_ms`."""
    if timeline is None or buffers is None:
        return
    cursor, sessions, edge_cloud_count = state.cursor[b], timeline.sessions, len(timeline.migration.move_ms) - 1
    r = np.uint64(cursor.row)
    if cursor.held_row == cursor.row:
        update_held_units(timeline, buffers, b, r, -1)
        cursor.held_row += 1
    buffers.current[b] = current = get_current_action(timeline, buffers, b, r)
    buffers.slots_left[b], buffers.age[b] = sessions.slots_left[r], sessions.age[r]
    buffers.session[b], buffers.move_cloud[b, 0] = sessions.session[r], 0.0
    for ec in range(np.uint64(edge_cloud_count)):
        spare_units = state.buffers.free_units[b, ec] - buffers.held_units[b, ec]
        buffers.spare_units[b, ec] = 0.25 * min(max(spare_units, -4), 8)
        buffers.move_compute[b, ec] = buffers.move_storage[b, ec] = 0.0
    if current != get_null_action(edge_cloud_count):
        _add_migration_costs(timeline, buffers, cost_ms, b, r)


@inline_kernel
def _add_migration_costs(timeline: Timeline, buffers: SessionBuffers, cost_ms: Array, b: Index, r: Index) -> None:
    migration, current, move_storage = timeline.migration, int(buffers.current[b]), buffers.move_storage[b]
    edge_cloud_count = np.uint64(len(migration.move_ms) - 1)
    current_i, current_j = decode_action_unsigned(current, edge_cloud_count)
    for j in range(edge_cloud_count):
        move_storage[j] = get_storage_migration_cost(migration, r, current_j, j)
    for i in range(edge_cloud_count):
        move_ms = get_compute_migration_cost(migration, current_i, i)
        buffers.move_compute[b, i] = move_ms * UNITS_PER_MS
        for j in range(edge_cloud_count):
            cost_ms[encode_action(i, j, edge_cloud_count)] += move_ms + move_storage[j]
    for j in range(edge_cloud_count):
        move_storage[j] *= UNITS_PER_MS
    cloud_action = get_cloud_action(edge_cloud_count)
    cloud_migration_ms = compute_migration_cost(migration, r, current, cloud_action)
    cost_ms[cloud_action] += cloud_migration_ms
    buffers.move_cloud[b, 0] = cloud_migration_ms * UNITS_PER_MS


@inline_kernel
def _fill_appeal_scores(
    buffers: SessionBuffers | None, b: Index, regrets: Array, mask: Array, action_count: Index
) -> None:
    """Write the `appeal` key of episode `b`, a score that is highest for the valid action of minimum regret.

    Without this key, an MLP does not learn the argmin of M² regrets within a million steps.
    """
    if buffers is not None:
        min_regret = np.inf
        for action in range(action_count):
            buffers.appeal[b, action] = regret = regrets[action] + 1e30 * (not mask[b, action])
            min_regret = select_minimum(min_regret, regret)
        for action in range(action_count):
            excess_ms = DELAY_UNIT_MS * (buffers.appeal[b, action] - min_regret)
            buffers.appeal[b, action] = max(MAX_APPEAL_MS - excess_ms, 0.0)
