"""The optimum without cache limits, by a dynamic program whose state is the vector of free units.

The total cost of a plan is the Lagrangian bound, plus the reduced costs of its actions, plus the price of its unused
units. So the program enumerates only the plans within a threshold of the bound, and doubles the threshold until it
finds one.
"""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel, non_allocating_kernel
from mar_gym.problem.action_encoding import decode_action
from mar_gym.solvers.bounds.unit_relaxation import Relaxation
from mar_gym.solvers.problem import SolverBugError, compute_tolerance_ms
from mar_gym.solvers.single_slot.candidates import Candidates, list_candidates

_SOLVED, _INFEASIBLE, _TOO_MANY_STATES = range(3)
_MAX_STATES = 150_000  # With more states, the restricted MILP is faster.
_MAX_QUICK_STATES = 20_000
_MAX_LAYER_FACTOR = 4  # The transitions of one layer are limited to this multiple of the state limit.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Layers(NamedTuple):
    """The layers of the dynamic program: one for each of R requests."""

    starts: Array  # [R + 1] the index of each request's first candidate
    min_usage: Array  # [R, M] the minimum units of each request at each EC, over its candidates
    max_usage: Array  # [R, M]
    order: Array  # [R] the request of each layer


def solve_unit_constrained_problem(
    relaxation: Relaxation, units: Array, scale_ms: float, quick: bool
) -> tuple[Array | None, float]:
    """Return the optimal actions without cache limits, and a lower bound on the total cost.

    The actions are None if the state limit, which is lower if `quick` is true, is exceeded. `relaxation` is the
    Lagrangian relaxation of the capacities `units`. The initial threshold is proportional to `scale_ms`.
    """
    max_states = _MAX_QUICK_STATES if quick else _MAX_STATES
    actions = np.empty(len(relaxation.reduced_costs.cloud_ms), np.int64)
    parents = np.empty(((1 + _MAX_LAYER_FACTOR) * max_states, 2), np.int32)
    infeasible_ms, threshold_ms = 0.0, scale_ms / 100
    while np.isfinite(threshold_ms + relaxation.bound_ms):
        limit_ms = threshold_ms + compute_tolerance_ms(relaxation.bound_ms)
        candidates = list_candidates(relaxation.reduced_costs, limit_ms, is_symmetric=True)
        layers = _build_layers(candidates, len(actions), len(units))
        status, gap_ms = _run_dynamic_program(
            candidates, layers, units, relaxation.unit_price_ms, limit_ms, max_states, parents, actions
        )
        if status == _SOLVED:
            return actions, relaxation.bound_ms + gap_ms
        if status == _TOO_MANY_STATES:
            return None, relaxation.bound_ms + infeasible_ms
        infeasible_ms, threshold_ms = threshold_ms, 2 * threshold_ms
    raise SolverBugError("the dynamic program found no plan at any threshold: please report this instance")


def _build_layers(candidates: Candidates, request_count: int, ec_count: int) -> _Layers:
    starts, shape = np.searchsorted(candidates.request, np.arange(request_count + 1)), (request_count, ec_count)
    layers = _Layers(starts, np.empty(shape, np.int8), np.empty(shape, np.int8), np.empty(request_count, np.int64))
    _fill_unit_usage_ranges(candidates.action, layers)
    is_variable = layers.max_usage > layers.min_usage
    _order_requests_by_variable_ecs(
        is_variable, layers.order, np.empty_like(layers.order), np.zeros((3, ec_count), bool)
    )
    return layers


@kernel
def _run_dynamic_program(
    candidates: Candidates,
    layers: _Layers,
    units: Array,
    price_ms: Array,
    threshold_ms: float,
    max_states: int,
    parents: Array,
    actions: Array,
) -> tuple[int, float]:
    """Write to `actions` the minimum-cost plan whose gap to the Lagrangian bound is at most `threshold_ms`.

    Return `_SOLVED`, `_INFEASIBLE` or `_TOO_MANY_STATES`, and that gap in ms. `parents` is a buffer for the parent
    state and the candidate of each state, with the states of all layers numbered consecutively.
    """
    request_count, ec_count = len(actions), len(units)
    starts, min_usage, max_usage, order = layers
    # Each further NumPy function or dtype would add to the compile time.
    min_remaining, max_remaining = np.empty(ec_count, np.int32), np.empty(ec_count, np.int32)
    free_units, cost_ms = np.empty((1, ec_count), np.int32), np.empty(1)
    cost_ms[0] = 0
    for ec in range(ec_count):
        min_remaining[ec] = max_remaining[ec] = 0
        for r in range(request_count):
            min_remaining[ec] += min_usage[r, ec]
            max_remaining[ec] += max_usage[r, ec]
        # Units that the remaining requests cannot use are charged immediately, which merges states.
        free_units[0, ec] = min(units[ec], max_remaining[ec])
        cost_ms[0] += (units[ec] - free_units[0, ec]) * price_ms[ec]

    layer_size, state_count = 1, 0
    for r in order:
        for ec in range(ec_count):
            min_remaining[ec] -= min_usage[r, ec]
            max_remaining[ec] -= max_usage[r, ec]
        capacity = layer_size * (starts[r + 1] - starts[r])
        layer_start, state_count = state_count, state_count + layer_size
        if state_count > max_states or capacity > _MAX_LAYER_FACTOR * max_states:
            return _TOO_MANY_STATES, 0.0
        next_free_units, next_cost_ms = np.empty((capacity, ec_count), np.int32), np.empty(capacity)
        hash_table, next_size = np.empty(1 << int(np.log2(4 * capacity + 1)), np.int32), 0
        for bucket in range(len(hash_table)):
            hash_table[bucket] = -1
        for k in range(starts[r], starts[r + 1]):
            i, j = decode_action(candidates.action[k], ec_count)
            for state in range(layer_size):
                total_ms = cost_ms[state] + candidates.reduced_cost_ms[k]
                if total_ms > threshold_ms:
                    continue
                hash_code, is_feasible = np.uint64(0), True
                for ec in range(ec_count):
                    remaining = free_units[state, ec] - (ec == i) - (ec == j)
                    is_feasible &= remaining >= min_remaining[ec]
                    usable = min(remaining, max_remaining[ec])
                    total_ms += (remaining - usable) * price_ms[ec]
                    next_free_units[next_size, ec] = usable
                    hash_code = (hash_code + np.uint64(usable)) * _HASH_MULTIPLIER
                if not is_feasible or total_ms > threshold_ms:
                    continue
                child = _intern_state(hash_table, hash_code, next_free_units, next_size)
                if child == next_size:
                    next_cost_ms[child], next_size = np.inf, next_size + 1
                if total_ms < next_cost_ms[child] - 1e-11:  # A tie keeps the lower action.
                    next_cost_ms[child] = total_ms
                    parents[state_count + child, 0], parents[state_count + child, 1] = layer_start + state, k
        if next_size == 0:
            return _INFEASIBLE, 0.0
        free_units, cost_ms, layer_size = next_free_units, next_cost_ms, next_size

    state = state_count  # After the last request, all states have merged into one.
    for layer in range(request_count - 1, -1, -1):
        actions[order[layer]] = candidates.action[parents[state, 1]]
        state = parents[state, 0]
    return _SOLVED, cost_ms[0]


@inline_kernel
def _intern_state(hash_table: Array, hash_code: np.uint64, states: Array, new_state: int) -> int:
    """Return the index of the row of `states` in `hash_table` that equals `states[new_state]`.

    If there is no such row, insert `new_state` under `hash_code`, and return it.
    """
    bucket = np.int64(hash_code >> np.uint64(33)) & (len(hash_table) - 1)
    while hash_table[bucket] >= 0:
        differences = 0
        for ec in range(states.shape[1]):
            differences |= states[hash_table[bucket], ec] ^ states[new_state, ec]
        if differences == 0:
            return int(hash_table[bucket])
        bucket = (bucket + 1) & (len(hash_table) - 1)
    hash_table[bucket] = new_state
    return new_state


@non_allocating_kernel
def _fill_unit_usage_ranges(actions: Array, layers: _Layers) -> None:
    """Fill `layers.min_usage` and `layers.max_usage` from the `actions` of the candidates."""
    starts, min_usage, max_usage, _ = layers
    request_count, ec_count = min_usage.shape
    for r in range(request_count):
        for ec in range(ec_count):
            min_usage[r, ec], max_usage[r, ec] = 2, 0
        for k in range(starts[r], starts[r + 1]):
            i, j = decode_action(actions[k], ec_count)
            for ec in range(ec_count):
                usage = int(i == ec) + int(j == ec)
                min_usage[r, ec], max_usage[r, ec] = min(min_usage[r, ec], usage), max(max_usage[r, ec], usage)


@non_allocating_kernel
def _order_requests_by_variable_ecs(is_variable: Array, order: Array, pending: Array, ec_flags: Array) -> None:
    """Fill `order` with a request order that limits the number of ECs at which the states of one layer differ.

    `is_variable` [R, M] is whether the candidates of a request differ in their units at an EC. Requests without such an
    EC come first. The others follow, grouped by EC. `pending` [R] and `ec_flags` [3, M], all false, are scratch.
    """
    request_count, ec_count = is_variable.shape
    is_done, is_active, next_active = ec_flags[0], ec_flags[1], ec_flags[2]
    ordered_count = pending_count = 0
    for r in range(request_count):
        has_variable_ec = False
        for ec in range(ec_count):
            has_variable_ec |= is_variable[r, ec]
        if has_variable_ec:
            pending[pending_count], pending_count = r, pending_count + 1
        else:
            order[ordered_count], ordered_count = r, ordered_count + 1
    while pending_count:
        best_ec, best_score = 0, np.inf
        for ec in range(ec_count):
            if not is_done[ec]:
                group_size = _activate_ecs(is_variable, pending, pending_count, ec, is_active, next_active)
                active_count = 0
                for other_ec in range(ec_count):
                    active_count += next_active[other_ec]
                score = active_count + group_size / (request_count + 1)
                if score < best_score:
                    best_ec, best_score = ec, score
        is_done[best_ec] = True
        _activate_ecs(is_variable, pending, pending_count, best_ec, is_active, is_active)
        previous_count, pending_count = pending_count, 0
        for k in range(previous_count):
            if is_variable[pending[k], best_ec]:
                order[ordered_count], ordered_count = pending[k], ordered_count + 1
            else:
                pending[pending_count], pending_count = pending[k], pending_count + 1


@inline_kernel
def _activate_ecs(
    is_variable: Array, pending: Array, pending_count: int, ec: int, is_active: Array, next_active: Array
) -> int:
    """Set `next_active` to `is_active` plus the variable ECs of the `pending` requests that are variable at `ec`.

    Return the number of those requests, among the first `pending_count`.
    """
    for other_ec in range(len(is_active)):
        next_active[other_ec] = is_active[other_ec]
    group_size = 0
    for k in range(pending_count):
        if is_variable[pending[k], ec]:
            group_size += 1
            for other_ec in range(len(is_active)):
                next_active[other_ec] |= is_variable[pending[k], other_ec]
    return group_size
