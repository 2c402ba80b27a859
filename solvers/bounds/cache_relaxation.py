"""A Lagrangian lower bound that includes the cache constraints.

The LP bound of the MILP is weak when caches are full, because the LP may store a fraction of an object. This bound
dualizes the assignment and unit constraints instead, which leaves one knapsack problem over whole requests for each
EC. Subgradient ascent on the multipliers maximizes the bound.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.costs import Costs, compute_pair_cost
from mar_gym.problem.requests import NONE
from mar_gym.simulator.allocation import update_cache
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices, compute_tangent_intercept
from mar_gym.solvers.bounds.subgradient import AscentConfig, compute_squared_norm, maximize_dual
from mar_gym.solvers.bounds.unit_relaxation import Relaxation, compute_reduced_costs
from mar_gym.solvers.problem import Problem

_MAX_KNAPSACK_NODES = 30_000  # A knapsack that needs more nodes uses the fractional bound.
_MAX_STALLED_STEPS = 20  # The step factor decays after this many steps without an improvement.
_INITIAL_STEP_FACTOR, _MIN_STEP_FACTOR, _STEP_DECAY = 0.5, 1e-4, 0.7


class _Caches(NamedTuple):
    cache_kb: Array  # [M]
    objects: Array  # [R, K]
    object_kb: Array  # [O]
    reference_counts: Array  # [O, 1] scratch: the number of selected requests that use each object
    node_count: Array  # [1] the knapsack nodes visited so far


@dataclass
class _AssignmentDual:
    """The dual function, with Polyak steps. Its [1, R + M] multipliers are for the assignments, then the units."""

    problem: Problem
    caches: _Caches
    target_ms: float
    max_nodes: int
    step_factor: float = _INITIAL_STEP_FACTOR
    stalled_steps: int = 0
    best_ms: float = -np.inf

    def compute_dual_value(self, multipliers: Array, subgradient: Array) -> float:
        """Return the dual value at `multipliers`, and fill `subgradient`."""
        return _evaluate_dual(self.problem.costs, self.caches, self.problem.units, multipliers[0], subgradient[0])

    def apply_ascent_step(self, multipliers: Array, direction: Array, value_ms: float, best_ms: float) -> bool:
        """Update `multipliers` by a Polyak step along `direction`, and return whether the ascent continues.

        `value_ms` is the current dual value, and `best_ms` is the highest so far.
        """
        self.stalled_steps = 0 if best_ms > self.best_ms else self.stalled_steps + 1
        self.best_ms = best_ms
        if self.stalled_steps == _MAX_STALLED_STEPS:
            self.step_factor, self.stalled_steps = self.step_factor * _STEP_DECAY, 0
        gap_ms = self.target_ms - value_ms
        multipliers += self.step_factor * gap_ms / max(compute_squared_norm(direction), 1.0) * direction
        has_budget = self.caches.node_count[0] < self.max_nodes and self.step_factor > _MIN_STEP_FACTOR
        return has_budget and best_ms < self.target_ms - 1e-7


def relax_assignment(problem: Problem, initial: Relaxation, target_ms: float, max_nodes: int) -> Relaxation:
    """Return a relaxation of `problem` whose lower bound is at least that of `initial`.

    The ascent stops when the bound reaches `target_ms`, the cost of a plan, or after about `max_nodes` knapsack nodes.
    The prices of busy time are those of `initial`.
    """
    costs, request_count = add_busy_prices(problem, initial.busy_price), len(problem.objects)
    intercept_ms = compute_tangent_intercept(problem, initial.trial_busy_ms)
    reference_counts = np.zeros((len(problem.object_kb), 1), np.int64)
    caches = _Caches(problem.cache_kb, problem.objects, problem.object_kb, reference_counts, np.zeros(1, np.int64))
    # The initial multiplier of a request is its minimum priced cost under `initial`.
    multipliers = np.r_[costs.cloud_ms - initial.reduced_costs.cloud_ms, initial.unit_price_ms][None]
    config = AscentConfig(0.7, subgradient_weight=0.3, min_improvement_ms=1e-9, unconstrained_columns=request_count)
    dual = _AssignmentDual(replace(problem, costs=costs), caches, target_ms - intercept_ms, max_nodes)
    bound_ms = intercept_ms + maximize_dual(
        dual, _AssignmentDual.compute_dual_value, _AssignmentDual.apply_ascent_step, multipliers, config
    )
    if bound_ms <= initial.bound_ms:
        return initial
    assignment_ms, price_ms = np.split(multipliers[0], [request_count])
    caches.node_count[0] = 0
    loss_ms = _compute_opportunity_costs(caches, _compute_storage_profits(costs, assignment_ms, price_ms)[0], max_nodes)
    reduced_costs = compute_reduced_costs(
        costs, price_ms, price_ms + loss_ms, np.minimum(assignment_ms, costs.cloud_ms)
    )
    return initial._replace(bound_ms=bound_ms, reduced_costs=reduced_costs, unit_price_ms=price_ms)


@kernel
def _evaluate_dual(costs: Costs, caches: _Caches, units: Array, multipliers: Array, subgradient: Array) -> float:
    request_count, ec_count = costs.compute_ms.shape
    assignment_ms, price_ms = multipliers[:request_count], multipliers[request_count:]
    unserved, excess_demand = subgradient[:request_count], subgradient[request_count:]
    profit_ms, compute_ec = _compute_storage_profits(costs, assignment_ms, price_ms)
    caches.node_count[0] += request_count * ec_count * ec_count // 8 + 1  # the equivalent work of the profits
    total_multiplier_ms, total_price_ms, selected = 0.0, 0.0, np.empty(request_count)
    for r in range(request_count):
        total_multiplier_ms += min(assignment_ms[r], costs.cloud_ms[r])
        unserved[r] = assignment_ms[r] <= costs.cloud_ms[r]
    for ec in range(ec_count):
        total_price_ms += price_ms[ec] * units[ec]
        excess_demand[ec] = -units[ec]
    value_ms = total_multiplier_ms - total_price_ms
    for j in range(ec_count):
        value_ms -= _solve_knapsack(caches, profit_ms[j], caches.cache_kb[j], selected)
        for r in range(request_count):
            unserved[r] -= selected[r]
            excess_demand[j] += selected[r]
            excess_demand[compute_ec[j, r]] += selected[r]
    return value_ms


@kernel
def _compute_storage_profits(costs: Costs, assignment_ms: Array, price_ms: Array) -> tuple[Array, Array]:
    """Return the [M, R] profit of storing each request at each EC, and the [M, R] best compute EC.

    The profit is `assignment_ms` minus the cost in `costs` and the unit prices `price_ms`.
    """
    request_count, ec_count = costs.compute_ms.shape
    profit_ms, compute_ec = np.empty((ec_count, request_count)), np.zeros((ec_count, request_count), np.int64)
    for r in range(request_count):
        for j in range(ec_count):
            min_cost_ms = np.inf
            for i in range(ec_count):
                cost_ms = costs.compute_ms[r, i] + price_ms[i] + compute_pair_cost(costs, r, i, j)
                if cost_ms < min_cost_ms:
                    min_cost_ms, compute_ec[j, r] = cost_ms, i
            profit_ms[j, r] = assignment_ms[r] - min_cost_ms - costs.storage_ms[r, j] - price_ms[j]
    return profit_ms, compute_ec


@kernel
def _compute_opportunity_costs(caches: _Caches, profit_ms: Array, max_nodes: int) -> Array:
    """Return [R, M] lower bounds on the `profit_ms` that each EC loses from other requests by storing a request.

    The entries that are not computed within `max_nodes` knapsack nodes are 0.
    """
    ec_count, request_count = profit_ms.shape
    loss_ms, selected = np.zeros((request_count, ec_count)), np.empty(request_count)
    for j in range(ec_count):
        best_ms = _solve_knapsack(caches, profit_ms[j], caches.cache_kb[j], selected)
        for r in range(request_count):
            if caches.node_count[0] >= max_nodes:
                return loss_ms
            request_profit_ms, profit_ms[j, r] = profit_ms[j, r], 0.0
            free_kb = caches.cache_kb[j] - _update_object_references(caches, r, 1)
            others_ms = _solve_knapsack(caches, profit_ms[j], free_kb, selected) if free_kb >= 0 else -np.inf
            _update_object_references(caches, r, -1)
            loss_ms[r, j], profit_ms[j, r] = max(best_ms - others_ms, 0.0), request_profit_ms
    return loss_ms


@inline_kernel
def _update_object_references(caches: _Caches, r: int, sign: int) -> int:
    """Add (`sign` 1) or remove (`sign` -1) the objects of request `r`, and return the kB that this adds or frees."""
    return update_cache(caches.reference_counts, caches.objects[r], caches.object_kb, 0, sign)


@kernel
def _solve_knapsack(caches: _Caches, profit_ms: Array, free_kb: int, selected: Array) -> float:
    """Return an upper bound on the total `profit_ms` of requests whose objects fit in `free_kb`.

    The selected fraction of each request is written to `selected`.
    """
    items = np.flatnonzero(profit_ms > 0)
    items = items[np.argsort(-profit_ms[items], kind="mergesort")]
    remaining_profit_ms = np.zeros(len(items) + 1)
    for k in range(len(items) - 1, -1, -1):
        remaining_profit_ms[k] = remaining_profit_ms[k + 1] + profit_ms[items[k]]
    stack = np.empty(len(items), np.int64)
    best_ms = _run_branch_and_bound(caches, profit_ms, items, remaining_profit_ms, free_kb, stack, selected)
    return best_ms if best_ms >= 0 else _solve_fractional_knapsack(caches, profit_ms, items, free_kb, selected)


@inline_kernel
def _run_branch_and_bound(
    caches: _Caches,
    profit_ms: Array,
    items: Array,
    remaining_profit_ms: Array,
    free_kb: int,
    stack: Array,
    selected: Array,
) -> float:
    """Return the maximum `profit_ms` of a subset of `items` that fits in `free_kb`, or -1 at the node limit."""
    selected[:] = 0
    best_ms, current_ms = 0.0, 0.0
    depth = k = node_count = 0
    while True:
        if k < len(items) and current_ms + remaining_profit_ms[k] > best_ms and node_count < _MAX_KNAPSACK_NODES:
            node_count += 1
            added_kb = _update_object_references(caches, items[k], 1)
            if added_kb <= free_kb:
                free_kb, current_ms = free_kb - added_kb, current_ms + profit_ms[items[k]]
                stack[depth], depth = k, depth + 1
            else:
                _update_object_references(caches, items[k], -1)
            k += 1
            continue
        if current_ms > best_ms:
            best_ms, selected[:] = current_ms, 0
            for level in range(depth):
                selected[items[stack[level]]] = 1
        if depth == 0:
            caches.node_count[0] += node_count + len(selected)
            return best_ms if node_count < _MAX_KNAPSACK_NODES else -1.0
        depth -= 1
        k = stack[depth] + 1
        free_kb += _update_object_references(caches, items[k - 1], -1)
        current_ms -= profit_ms[items[k - 1]]


@kernel
def _solve_fractional_knapsack(caches: _Caches, profit_ms: Array, items: Array, free_kb: int, selected: Array) -> float:
    """Return an upper bound on the total `profit_ms` of the `items` that fit in `free_kb`, and fill `selected`.

    Each object's size is divided among its requests, which are selected in descending order of profit per kB.
    """
    is_cached, weight_kb = caches.reference_counts[:, 0] > 0, np.full(len(items), 1e-12)
    for r in items:
        _update_object_references(caches, r, 1)
    for k, r in enumerate(items):
        for object_id in caches.objects[r]:
            if object_id != NONE and not is_cached[object_id]:
                weight_kb[k] += caches.object_kb[object_id] / caches.reference_counts[object_id, 0]
    for r in items:
        _update_object_references(caches, r, -1)
    selected[:], remaining_kb = 0, free_kb + 1e-3
    for k in np.argsort(weight_kb / profit_ms[items], kind="mergesort"):
        selected[items[k]] = min(max(remaining_kb / weight_kb[k], 0.0), 1.0)
        remaining_kb -= weight_kb[k]
    return float((selected[items] * profit_ms[items]).sum())
