"""The Lagrangian relaxation of one slot, which replaces the unit and cache constraints with prices (multipliers)."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.costs import Costs, compute_pair_cost
from mar_gym.solvers.bounds.packed_costs import PackedCosts, compute_packed_demand
from mar_gym.solvers.bounds.subgradient import AscentConfig, compute_squared_norm, maximize_dual
from mar_gym.solvers.prices import CACHE, UNITS, add_prices

_MOMENTUM = 0.5


class Relaxation(NamedTuple):
    """A lower bound. A plan that uses an action costs at least `bound_ms` plus the reduced cost of that action."""

    bound_ms: float
    reduced_costs: Costs
    unit_price_ms: Array  # [M]
    busy_price: Array | None = None  # [E] with queueing, the price in ms of 1 ms of each resource's busy time
    trial_busy_ms: Array | None = None  # [E] the busy times at which `busy_price` is the slope of the queueing delay


class StepSchedule(NamedTuple):
    """A step size that starts at `initial_ms` and is multiplied by `decay` per step until it is below `final_ms`."""

    initial_ms: float
    final_ms: float
    decay: float


class _CapacityDual(NamedTuple):
    costs: Costs
    packed: PackedCosts | None
    cache_demand: Array  # [R]
    request_weight: float
    supply: Array  # [2, M]
    schedule: StepSchedule
    step_ms: Array  # [1] the current step size
    min_cost_ms: Array  # [R] scratch
    storage_ms: Array  # [M] scratch


def relax_units(costs: Costs, units: Array, precision: float = 1e-4) -> Relaxation:
    """Relax the [M] `units` of the problem with `costs`, and ignore the caches.

    The bound is valid for any prices. The returned prices are within about `precision` × the cost scale of the LP's
    dual solution.
    """
    request_count, ec_count = costs.compute_ms.shape
    prices_ms, supply = np.zeros((2, 2, ec_count))
    supply[UNITS] = units
    bound_ms, min_cost_ms = _optimize_unit_prices(costs, np.zeros(request_count), supply, prices_ms, precision)
    price_ms = prices_ms[UNITS]
    return Relaxation(bound_ms, compute_reduced_costs(costs, price_ms, price_ms, min_cost_ms), price_ms)


def compute_reduced_costs(costs: Costs, compute_price_ms: Array, storage_price_ms: Array, offset_ms: Array) -> Costs:
    """Return `costs` plus `compute_price_ms` and `storage_price_ms`, minus the [R] `offset_ms` of each request."""
    costs = add_prices(costs, compute_price_ms, storage_price_ms)
    return costs._replace(storage_ms=costs.storage_ms - offset_ms[:, None], cloud_ms=costs.cloud_ms - offset_ms)


@kernel
def compute_cost_scale(costs: Costs) -> float:
    """Return the mean over requests of the standard deviation across ECs of `compute_ms` plus that of `storage_ms`.

    The result is at least 1e-3 times the mean of `costs.compute_ms`, and at least 1e-6 ms.
    """
    total_std_ms = 0.0
    for r in range(len(costs.cloud_ms)):
        total_std_ms += costs.compute_ms[r].std() + costs.storage_ms[r].std()
    return float(max(total_std_ms / len(costs.cloud_ms), 1e-3 * costs.compute_ms.mean(), 1e-6))


@kernel
def optimize_prices(
    costs: Costs,
    packed: PackedCosts | None,
    cache_demand: Array,
    request_weight: float,
    supply: Array,
    prices_ms: Array,
    schedule: StepSchedule,
) -> float:
    """Update `prices_ms` in place so that the demand matches the supply, and return the Lagrangian value.

    Args:
        costs: The costs of R requests.
        packed: The same costs in packed form, or None. If not None, the returned value is not a bound.
        cache_demand: [R] the cache that each request uses.
        request_weight: The number of requests that each of the R requests represents.
        supply: [2, M] the available units and cache.
        prices_ms: [2, M] the initial prices of units and cache.
        schedule: The step sizes.
    """
    step_ms = np.full(1, schedule.initial_ms)
    min_cost_ms, storage_ms = np.empty(len(cache_demand)), np.empty(supply.shape[1])
    dual = _CapacityDual(
        costs, packed, cache_demand, request_weight, supply, schedule, step_ms, min_cost_ms, storage_ms
    )
    return float(
        maximize_dual(dual, _evaluate_dual, _apply_ascent_step, prices_ms, AscentConfig(_MOMENTUM, 1.0, 0.0, 0))
    )


@kernel
def _optimize_unit_prices(
    costs: Costs, cache_demand: Array, supply: Array, prices_ms: Array, precision: float
) -> tuple[float, Array]:
    """Optimize `prices_ms`, and return the bound and each request's minimum priced cost."""
    request_count, ec_count = costs.compute_ms.shape
    scale_ms = compute_cost_scale(costs)
    initial_ms = max(scale_ms, (costs.cloud_ms.mean() - costs.compute_ms.mean()) / 4)
    schedule = StepSchedule(initial_ms, precision * scale_ms, 1 - 1 / (8 + 4 * np.sqrt(ec_count)))
    bound_ms = optimize_prices(costs, None, cache_demand, 1.0, supply, prices_ms, schedule)
    min_cost_ms = np.empty(request_count)
    _compute_unpacked_demand(costs, cache_demand, prices_ms, np.empty(supply.shape), min_cost_ms, np.empty(ec_count))
    return bound_ms, min_cost_ms


@inline_kernel
def _evaluate_dual(dual: _CapacityDual, prices_ms: Array, excess_demand: Array) -> float:
    value_ms = dual.request_weight * _compute_demand(dual, dual.packed, prices_ms, excess_demand)
    for resource in range(2):
        for ec in range(prices_ms.shape[1]):
            value_ms -= prices_ms[resource, ec] * dual.supply[resource, ec]
            excess_demand[resource, ec] = dual.request_weight * excess_demand[resource, ec] - dual.supply[resource, ec]
    return value_ms


@inline_kernel
def _apply_ascent_step(
    dual: _CapacityDual, prices_ms: Array, direction: Array, value_ms: float, best_ms: float
) -> bool:
    factor = dual.step_ms[0] / max(np.sqrt(compute_squared_norm(direction)), 1e-12)
    for resource in range(2):
        for ec in range(prices_ms.shape[1]):
            prices_ms[resource, ec] += factor * direction[resource, ec]
    dual.step_ms[0] *= dual.schedule.decay
    return bool(dual.step_ms[0] >= dual.schedule.final_ms)


@inline_kernel
def _compute_demand(dual: _CapacityDual, packed: PackedCosts | None, prices_ms: Array, demand: Array) -> float:
    """Return the total cost when each request of `dual` takes its cheapest action at `prices_ms`, and fill `demand`.

    `packed` is `dual.packed`. As an argument, it lets numba omit the first branch if it is None.
    """
    if packed is not None:
        return compute_packed_demand(packed, prices_ms, demand)
    return _compute_unpacked_demand(dual.costs, dual.cache_demand, prices_ms, demand, dual.min_cost_ms, dual.storage_ms)


@inline_kernel
def _compute_unpacked_demand(
    costs: Costs, cache_demand: Array, prices_ms: Array, demand: Array, min_cost_ms: Array, storage_ms: Array
) -> float:
    """Write each request's minimum cost at `prices_ms` to `min_cost_ms`, and return the total.

    The resources of the actions with these costs are written to `demand`.
    """
    ec_count, total_ms = prices_ms.shape[1], 0.0
    for ec in range(ec_count):
        demand[UNITS, ec] = demand[CACHE, ec] = 0
    for r in range(len(cache_demand)):
        min_storage_ms, min_compute_ms, cheapest_ec = np.inf, np.inf, 0
        for ec in range(ec_count):
            storage_ms[ec] = costs.storage_ms[r, ec] + prices_ms[UNITS, ec] + prices_ms[CACHE, ec] * cache_demand[r]
            min_storage_ms = min(min_storage_ms, storage_ms[ec])
            if costs.compute_ms[r, ec] + prices_ms[UNITS, ec] < min_compute_ms:
                cheapest_ec, min_compute_ms = ec, costs.compute_ms[r, ec] + prices_ms[UNITS, ec]
        best_ms, best_i, best_j = costs.cloud_ms[r], -1, -1
        for k in range(-1, ec_count):  # Trying the cheapest compute EC first prunes most of the others.
            i = cheapest_ec if k < 0 else k
            compute_ms = costs.compute_ms[r, i] + prices_ms[UNITS, i]
            if k != cheapest_ec and compute_ms + min_storage_ms < best_ms:
                for j in range(ec_count):
                    cost_ms = compute_ms + compute_pair_cost(costs, r, i, j) + storage_ms[j]
                    if cost_ms < best_ms:
                        best_ms, best_i, best_j = cost_ms, i, j
        if best_i >= 0:
            demand[UNITS, best_i] += 1
            demand[UNITS, best_j] += 1
            demand[CACHE, best_j] += cache_demand[r]
        min_cost_ms[r] = best_ms
        total_ms += best_ms
    return total_ms
