"""The minimum-cost action sequence (shortest path) of each session, with per-slot unit prices instead of capacities.

The recursion runs backward from a session's last slot. The value of an action is its priced cost plus its cost-to-go.
An action is dominated if its value exceeds that of the best action plus the migration cost between the two.
Most actions are dominated.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import decode_action, decode_action_unsigned, encode_action, get_cloud_action
from mar_gym.problem.costs import Costs, fill_action_costs
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import (
    Migration,
    compute_migration_cost,
    get_compute_migration_cost,
    get_storage_migration_cost,
)
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import SlotStructure

_ABSOLUTE_TOLERANCE_MS = 2e-9  # Rounded migration costs may violate the triangle inequality by this much.
_RELATIVE_TOLERANCE = 1e-14  # the rounding error of a sum of large costs


class Targets(NamedTuple):
    """The undominated actions and their values. Those of request r have the indices `start[r]:end[r]`."""

    start: Array  # [R]
    end: Array  # [R]
    action: Array
    value_ms: Array


class ShortestPaths(NamedTuple):
    """The shortest paths of all sessions."""

    total_ms: float
    actions: Array  # [R]
    unit_demand: Array  # [T, M]
    targets: Targets


class _Scratch(NamedTuple):
    arrival_ms: Array  # [M + 1, M + 1] for each target storage location, the cost from each compute location
    storage_move_ms: Array  # [M + 1]


@kernel
def find_shortest_paths(costs: Costs, slots: SlotStructure, price_ms: Array, keep_targets: bool) -> ShortestPaths:
    """Return the shortest path of each session.

    The lengths consist of `costs`, the migration in `slots` and the [T, M] `price_ms`. The targets are valid for all
    requests only with `keep_targets`; otherwise each session overwrites those of the previous one.
    """
    request_count, ec_count = costs.compute_ms.shape
    action_count = get_cloud_action(ec_count) + 1
    targets, scratch = _allocate_buffers(request_count, ec_count, 64 * action_count)
    value_ms, cost_to_go_ms = np.empty(action_count), np.empty(action_count)
    total_ms, demand, size = 0.0, np.zeros((len(price_ms), ec_count + 1)), 0
    actions = np.empty(request_count, np.int64)
    for last_row in range(request_count):
        if slots.following[last_row] != NONE:
            continue
        r, cost_to_go_ms[:] = last_row, 0.0
        size = size if keep_targets else 0
        while True:
            if size + action_count > len(targets.action):
                targets = _double_target_capacity(targets)
            best_action = _fill_action_values(costs, r, cost_to_go_ms, price_ms[slots.slot[r]], value_ms)
            if slots.previous[r] == NONE:
                break
            size = _append_undominated_actions(slots.migration, r, value_ms, best_action, targets, size, scratch)
            _fill_cost_to_go(slots.migration, r, targets, cost_to_go_ms, scratch)
            r = slots.previous[r]
        total_ms += value_ms[best_action]
        _trace_path(slots, targets, r, best_action, actions, demand)
    return ShortestPaths(total_ms, actions, demand[:, :ec_count], targets)


@kernel
def compute_cost_to_go(migration: Migration, next_rows: Array, targets: Targets) -> Array:
    """Return the [len(next_rows), M² + 1] cost-to-go of each previous action of the requests `next_rows`.

    It is the minimum, over the request's `targets`, of the `migration` cost plus the target's value.
    """
    ec_count = len(migration.move_ms) - 1
    _, scratch = _allocate_buffers(0, ec_count, 0)
    cost_to_go_ms = np.zeros((len(next_rows), get_cloud_action(ec_count) + 1))
    for k, r in enumerate(next_rows):
        if r != NONE:
            _fill_cost_to_go(migration, r, targets, cost_to_go_ms[k], scratch)
    return cost_to_go_ms


@kernel
def compute_bellman_backup(values_ms: Array, migration: Migration) -> Array:
    """Return the [R, M² + 1] Bellman backup of the action values `values_ms`.

    Entry (r, a) is the minimum over all actions b of the `migration` cost from a to b plus `values_ms[r, b]`.
    """
    request_count, action_count = values_ms.shape
    targets, scratch = _allocate_buffers(request_count, len(migration.move_ms) - 1, action_count)
    backup_ms = np.empty((request_count, action_count))
    for r in range(request_count):
        _append_undominated_actions(
            migration, r, values_ms[r], _find_min_value_action(values_ms[r]), targets, 0, scratch
        )
        _fill_cost_to_go(migration, r, targets, backup_ms[r], scratch)
    return backup_ms


def iter_prefix_costs(costs: Costs, slots: SlotStructure, price_ms: Array) -> Iterator[Array]:
    """Yield for each slot the [rows, M² + 1] lengths of the shortest paths that end at each request and action.

    The lengths consist of `costs`, the migration in `slots` and the [T, M] `price_ms`.
    """
    previous_ms = np.empty((0, get_cloud_action(costs.edge_cloud_count) + 1))
    for t, rows in enumerate(slots.list_slot_rows()):
        prefix_ms = add_prices(costs.select_rows(rows).to_table(), price_ms[t], price_ms[t])
        is_continued = slots.previous[rows] != NONE
        previous_rows = slots.previous[rows][is_continued] - (rows.start - len(previous_ms))
        # Migration costs are symmetric, so the backup also applies forward in time.
        migration = slots.migration._replace(objects_ms=slots.migration.objects_ms[rows][is_continued])
        prefix_ms[is_continued] += compute_bellman_backup(previous_ms[previous_rows], migration)
        yield (previous_ms := prefix_ms)


@kernel
def _allocate_buffers(request_count: int, ec_count: int, capacity: int) -> tuple[Targets, _Scratch]:
    start, end = np.empty(request_count, np.int64), np.empty(request_count, np.int64)
    targets = Targets(start, end, np.empty(capacity, np.int64), np.empty(capacity))
    return targets, _Scratch(np.full((ec_count + 1, ec_count + 1), np.inf), np.empty(ec_count + 1))


@kernel
def _double_target_capacity(targets: Targets) -> Targets:
    action, value_ms = np.empty(2 * len(targets.action), np.int64), np.empty(2 * len(targets.action))
    for k in range(len(targets.action)):  # A slice assignment takes seconds to compile.
        action[k], value_ms[k] = targets.action[k], targets.value_ms[k]
    return Targets(targets.start, targets.end, action, value_ms)


@inline_kernel
def _fill_action_values(costs: Costs, r: int, cost_to_go_ms: Array, price_ms: Array, value_ms: Array) -> int:
    """Fill `value_ms` with the priced cost plus cost-to-go of each action of request `r`. Return the best action."""
    ec_count = np.uint64(len(price_ms))
    fill_action_costs(costs, r, value_ms)
    for i in range(ec_count):
        for j in range(ec_count):
            action = encode_action(i, j, ec_count)
            value_ms[action] += cost_to_go_ms[action] + price_ms[i] + price_ms[j]
    value_ms[get_cloud_action(ec_count)] += cost_to_go_ms[get_cloud_action(ec_count)]
    return _find_min_value_action(value_ms)


@inline_kernel
def _find_min_value_action(value_ms: Array) -> int:
    min_value_ms, best_action = np.inf, 0
    for action in range(np.uint64(len(value_ms))):
        if value_ms[action] < min_value_ms:
            min_value_ms, best_action = value_ms[action], int(np.int64(action))
    return best_action


@inline_kernel
def _append_undominated_actions(
    migration: Migration, r: int, value_ms: Array, best_action: int, targets: Targets, size: int, scratch: _Scratch
) -> int:
    """Append the undominated actions of request `r` to the first `size` targets, and return the new size."""
    ec_count = np.uint64(len(migration.move_ms) - 1)
    best_i, best_j = decode_action(best_action, np.int64(ec_count))
    best_ms = value_ms[best_action]
    threshold_ms = best_ms + _RELATIVE_TOLERANCE * abs(best_ms) + _ABSOLUTE_TOLERANCE_MS
    for j in range(ec_count + np.uint64(1)):
        scratch.storage_move_ms[j] = get_storage_migration_cost(migration, r, best_j, np.int64(j)) + threshold_ms
    targets.start[r] = size
    for i in range(ec_count):
        compute_ms = get_compute_migration_cost(migration, best_i, i)
        for j in range(ec_count):
            action = encode_action(i, j, ec_count)
            if value_ms[action] < compute_ms + scratch.storage_move_ms[j]:
                targets.action[size], targets.value_ms[size], size = action, value_ms[action], size + 1
    action = get_cloud_action(ec_count)
    if value_ms[action] < get_compute_migration_cost(migration, best_i, ec_count) + scratch.storage_move_ms[ec_count]:
        targets.action[size], targets.value_ms[size], size = action, value_ms[action], size + 1
    targets.end[r] = size
    return size


@inline_kernel
def _fill_cost_to_go(migration: Migration, r: int, targets: Targets, cost_to_go_ms: Array, scratch: _Scratch) -> None:
    """Fill `cost_to_go_ms` with the minimum `migration` cost plus value over the `targets` of request `r`.

    The migration cost is separable, so this minimizes over the compute location and then over the storage location.
    """
    ec_count, (arrival_ms, storage_move_ms) = np.uint64(len(migration.move_ms) - 1), scratch
    location_count = ec_count + np.uint64(1)
    for k in range(targets.start[r], targets.end[r]):
        target_i, target_j = decode_action_unsigned(targets.action[k], ec_count)
        for i in range(location_count):
            cost_ms = get_compute_migration_cost(migration, target_i, i) + targets.value_ms[k]
            arrival_ms[target_j, i] = min(arrival_ms[target_j, i], cost_ms)
    cost_to_go_ms[:] = np.inf
    for target_j in range(location_count):
        if arrival_ms[target_j, 0] == np.inf:
            continue
        for j in range(location_count):
            storage_move_ms[j] = get_storage_migration_cost(migration, r, target_j, j)
        for i in range(ec_count):
            cost_ms = arrival_ms[target_j, i]
            for j in range(ec_count):
                action = encode_action(i, j, ec_count)
                cost_to_go_ms[action] = min(cost_to_go_ms[action], cost_ms + storage_move_ms[j])
        action = get_cloud_action(ec_count)
        cost_to_go_ms[action] = min(cost_to_go_ms[action], arrival_ms[target_j, ec_count] + storage_move_ms[ec_count])
        arrival_ms[target_j] = np.inf


@inline_kernel
def _trace_path(slots: SlotStructure, targets: Targets, r: int, action: int, actions: Array, demand: Array) -> None:
    """Write the shortest path that starts with request `r` in `action` to `actions`, and add its units to `demand`."""
    while True:
        actions[r] = action
        for location in decode_action(action, demand.shape[1] - 1):
            demand[slots.slot[r], location] += 1
        r, previous_action, min_value_ms = slots.following[r], action, np.inf
        if r == NONE:
            return
        for k in range(targets.start[r], targets.end[r]):
            migration_ms = compute_migration_cost(slots.migration, r, previous_action, targets.action[k])
            if migration_ms + targets.value_ms[k] < min_value_ms:
                min_value_ms, action = migration_ms + targets.value_ms[k], targets.action[k]
