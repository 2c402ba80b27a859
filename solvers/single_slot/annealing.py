"""Large neighborhood search with simulated annealing: each step removes and reinserts a few competing requests."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import decode_action, encode_action, get_cloud_action
from mar_gym.problem.costs import Costs, compute_edge_cost, compute_pair_cost
from mar_gym.problem.requests import NONE
from mar_gym.simulator.allocation import fill_missing_kb, update_allocation
from mar_gym.solvers.local_search.path_annealing import draw_index
from mar_gym.solvers.problem import Problem

_MAX_REMOVED = 6  # requests in one step
_PREFERRED_EC_COUNT = 4  # A request competes with the requests on this many of its cheapest ECs.
_SKIP_PERIOD = 16  # An insertion skips one in this many ECs, so that second-best actions are also tried.
_FINAL_TEMPERATURE_RATIO = 0.02


class _Allocation(NamedTuple):
    free_units: Array  # [M]
    free_kb: Array  # [M]
    reference_counts: Array  # [O, M] the number of requests that use each object at each EC
    objects: Array  # [R, K]
    object_kb: Array  # [O]
    storage_ms: Array  # [M] scratch
    missing_kb: Array  # [M] scratch


def anneal_plan(
    problem: Problem, price_ms: Array, initial_actions: Array | None, step_count: int, temperature_ms: float, seed: int
) -> Array:
    """Return the best feasible actions that the search visits.

    Args:
        problem: A single-slot problem.
        price_ms: [M] the unit prices that guide the insertions.
        initial_actions: The initial plan, or None for a greedy plan.
        step_count: The number of steps.
        temperature_ms: The initial temperature.
        seed: A seed below 2³².
    """
    costs, ec_count = problem.costs, len(problem.units)
    allocation = _Allocation(
        free_units=problem.units.copy(),
        free_kb=problem.cache_kb.copy(),
        reference_counts=np.zeros((len(problem.object_kb), ec_count), np.int32),
        objects=(problem.objects if problem.can_overflow.any() else problem.objects[:, :0]).copy(),
        object_kb=problem.object_kb,
        storage_ms=np.empty(ec_count),
        missing_kb=np.zeros(ec_count, np.int64),
    )
    ranked_ecs = np.argsort(costs.compute_ms + costs.storage_ms + price_ms, axis=1, kind="stable")
    preferred_ecs = ranked_ecs[:, :_PREFERRED_EC_COUNT].copy()
    actions = np.full(len(problem.objects), NONE) if initial_actions is None else initial_actions.copy()
    return _run_annealing(costs, allocation, price_ms, preferred_ecs, actions, step_count, temperature_ms, seed)


@kernel
def _run_annealing(
    costs: Costs,
    allocation: _Allocation,
    price_ms: Array,
    preferred_ecs: Array,
    actions: Array,
    step_count: int,
    temperature_ms: float,
    seed: int,
) -> Array:
    np.random.seed(seed)  # This seeds numba's generator, and leaves NumPy's unchanged.
    for r in range(len(actions)):
        if actions[r] == NONE:
            actions[r] = _find_min_cost_action(costs, allocation, price_ms, r, 1.0, NONE, NONE)
        _apply_action(costs, allocation, r, actions[r], 1)
    best_actions, above_best_ms = actions.copy(), 0.0
    removed, old_actions = np.empty(_MAX_REMOVED, np.int64), np.empty(_MAX_REMOVED, np.int64)
    for step in range(step_count):
        removed_count = _sample_competing_requests(actions, preferred_ecs, len(price_ms), removed)
        delta_ms, price_weight = 0.0, min(1.5 * np.random.random(), 1.0)
        for k in range(removed_count):
            old_actions[k] = actions[removed[k]]
            delta_ms -= _apply_action(costs, allocation, removed[k], old_actions[k], -1)
        for k in range(removed_count):
            r, skip_compute, skip_storage = removed[k], draw_index(2 * _SKIP_PERIOD), draw_index(_SKIP_PERIOD)
            actions[r] = _find_min_cost_action(costs, allocation, price_ms, r, price_weight, skip_compute, skip_storage)
            delta_ms += _apply_action(costs, allocation, r, actions[r], 1)
        if _is_step_accepted(delta_ms, temperature_ms, step / step_count):
            above_best_ms += delta_ms
            if above_best_ms < -1e-9:
                best_actions, above_best_ms = actions.copy(), 0.0
            continue
        for k in range(removed_count):
            _apply_action(costs, allocation, removed[k], actions[removed[k]], -1)
            actions[removed[k]] = old_actions[k]
            _apply_action(costs, allocation, removed[k], old_actions[k], 1)
    return best_actions


@inline_kernel
def _is_step_accepted(delta_ms: float, temperature_ms: float, progress: float) -> bool:
    """Return whether the Metropolis criterion accepts the cost change `delta_ms`.

    The initial temperature `temperature_ms` decays geometrically with `progress`, which is in [0, 1).
    """
    return delta_ms <= 0 or delta_ms < -temperature_ms * _FINAL_TEMPERATURE_RATIO**progress * np.log(np.random.random())


@inline_kernel
def _sample_competing_requests(actions: Array, preferred_ecs: Array, ec_count: int, selected: Array) -> int:
    """Fill `selected` with random requests that compete for ECs under `actions`, and return their count.

    Each request is sampled to use one of the `preferred_ecs` of the previously selected request.
    """
    selected[0], size = draw_index(len(actions)), 1
    for _ in range(1 + draw_index(_MAX_REMOVED - 1)):
        target_ec = preferred_ecs[selected[size - 1], draw_index(preferred_ecs.shape[1])]
        r = draw_index(len(actions))
        for _ in range(2 * ec_count):
            i, j = decode_action(actions[r], ec_count)
            if i in (target_ec, ec_count) or j == target_ec:
                break
            r = draw_index(len(actions))
        is_new = True
        for k in range(size):
            is_new &= selected[k] != r
        if is_new:
            selected[size], size = r, size + 1
    return size


@inline_kernel
def _apply_action(costs: Costs, allocation: _Allocation, r: int, action: int, sign: int) -> float:
    """Allocate (`sign` 1) or release (`sign` -1) the resources of `action` for request `r`, and return its cost."""
    i, j = decode_action(action, len(allocation.free_units))
    if i == len(allocation.free_units):
        return float(costs.cloud_ms[r])
    free_units, free_kb, reference_counts, objects, object_kb, _, _ = allocation
    update_allocation(free_units, free_kb, reference_counts, objects[r], object_kb, i, j, sign)
    return compute_edge_cost(costs, r, i, j)


@inline_kernel
def _find_min_cost_action(
    costs: Costs,
    allocation: _Allocation,
    price_ms: Array,
    r: int,
    price_weight: float,
    skip_compute: int,
    skip_storage: int,
) -> int:
    """Return the feasible action of request `r` with the minimum cost plus `price_weight` × its unit prices."""
    free_units, free_kb, reference_counts, objects, object_kb, storage_ms, missing_kb = allocation
    ec_count, min_storage_ms = len(free_units), np.inf
    if objects.shape[1]:
        fill_missing_kb(reference_counts, objects[r], object_kb, missing_kb)
    for j in range(ec_count):
        can_store = free_units[j] > 0 and missing_kb[j] <= free_kb[j] and j % _SKIP_PERIOD != skip_storage
        storage_ms[j] = costs.storage_ms[r, j] + price_weight * price_ms[j] if can_store else np.inf
        min_storage_ms = min(min_storage_ms, storage_ms[j])
    best_ms, best_action = costs.cloud_ms[r], get_cloud_action(ec_count)
    for i in range(ec_count):
        compute_ms = costs.compute_ms[r, i] + price_weight * price_ms[i]
        if free_units[i] > 0 and compute_ms + min_storage_ms < best_ms and i % _SKIP_PERIOD != skip_compute:
            for j in range(ec_count):
                cost_ms = compute_ms + compute_pair_cost(costs, r, i, j) + storage_ms[j]
                if cost_ms < best_ms and (i != j or free_units[i] > 1):
                    best_ms, best_action = cost_ms, encode_action(i, j, ec_count)
    return int(best_action)
