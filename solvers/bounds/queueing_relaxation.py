"""The Lagrangian relaxation with queueing, which prices each resource's busy time in addition to the units.

The queueing delay `Q` of a resource is convex, so its tangent at any trial busy time `b` is a lower bound. The slope
`Q'(b)` is the price of busy time, and the intercept `Q(b) − Q'(b)·b` is a constant. The ascent moves `b` toward the
busy time of the cheapest actions at these prices, which is the Frank-Wolfe method on the continuous relaxation.
"""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import encode_action
from mar_gym.problem.costs import Costs, compute_pair_cost
from mar_gym.problem.queueing import add_busy_time, compute_queueing_ms, compute_queueing_slope
from mar_gym.problem.service_times import (
    ServiceTimes,
    compute_leg_price,
    get_compute_service_ms,
    get_downlink_row,
    get_storage_service_ms,
    get_uplink_row,
)
from mar_gym.solvers.bounds.subgradient import AscentConfig, maximize_dual
from mar_gym.solvers.bounds.unit_relaxation import Relaxation, compute_cost_scale, compute_reduced_costs, relax_units
from mar_gym.solvers.problem import Problem

MIN_DIRECTION_NORM = 3  # A slot with a smaller excess demand for units takes a proportionally shorter step.
_MOMENTUM = 0.5
_INITIAL_BUSY_STEP, _FINAL_BUSY_STEP = 0.1, 0.05  # The final step is also multiplied by √precision.
STEP_COUNT_FACTOR = 5  # The step count is this factor divided by √precision.


class _QueueingDual(NamedTuple):
    """The dual function of one slot. Its [1, M + E] argument is the unit prices, followed by the trial busy times."""

    costs: Costs
    times: ServiceTimes
    units: Array  # [M]
    steps: Array  # [2, step count] the step sizes of the unit prices in ms, and of the trial busy times as fractions
    step_index: Array  # [1]
    slot_indices: Array  # [R] zeros
    priced: Costs  # scratch: `costs` plus the price of busy time
    busy_price: Array  # [1, E] scratch
    min_cost_ms: Array  # [R] scratch


def relax_slot(problem: Problem, precision: float = 1e-4) -> Relaxation:
    """Relax the units and the queueing of the single-slot `problem`, and ignore the caches.

    The bound is valid for any prices. A smaller `precision` takes more steps, and gives a higher bound.
    """
    costs, times, ec_count = problem.costs, problem.queueing, len(problem.units)
    if times is None:
        return relax_units(costs, problem.units, precision)
    scale_ms, root = compute_cost_scale(costs), precision**0.5
    initial = np.array(
        [[max(scale_ms, (costs.cloud_ms.mean() - costs.compute_ms.mean()) / 4) / 2], [_INITIAL_BUSY_STEP]]
    )
    final = np.array([[precision**0.75 * scale_ms], [_FINAL_BUSY_STEP * root]])
    step_count = int(STEP_COUNT_FACTOR / root)
    steps = initial * (final / initial) ** (np.arange(step_count) / step_count)
    point, busy_price = np.zeros((1, ec_count + times.resource_count)), np.empty((1, times.resource_count))
    priced, min_cost_ms = _allocate_priced_costs(costs, 1), np.empty(len(costs.cloud_ms))
    step_index = np.zeros(1, np.int64)
    dual = _QueueingDual(
        costs, times, problem.units, steps, step_index, problem.slot_indices, priced, busy_price, min_cost_ms
    )
    bound_ms = _maximize_queueing_dual(dual, point)
    unit_price_ms, trial_busy_ms = point[0, :ec_count], point[0, ec_count:]
    reduced_costs = compute_reduced_costs(priced, unit_price_ms, unit_price_ms, min_cost_ms)
    return Relaxation(bound_ms, reduced_costs, unit_price_ms, busy_price[0], trial_busy_ms)


def add_busy_prices(problem: Problem, busy_price: Array | None) -> Costs:
    """Return the idle costs of `problem` plus each action's service times at the [T, E] or [E] `busy_price`.

    Without queueing, `busy_price` is ignored.
    """
    if problem.queueing is None or busy_price is None:
        return problem.costs
    busy_price = np.ascontiguousarray(np.atleast_2d(busy_price), float)
    priced = _allocate_priced_costs(problem.costs, len(busy_price))
    _fill_priced_costs(problem.costs, problem.queueing, problem.slot_indices, busy_price, priced)
    return priced


def compute_tangent_intercept(problem: Problem, trial_busy_ms: Array | None) -> float:
    """Return the sum of the intercepts of the queueing delay's tangents at `trial_busy_ms`, or 0 without queueing."""
    if problem.queueing is None or trial_busy_ms is None:
        return 0.0
    rate = problem.queueing.utilization_per_ms
    slope = compute_queueing_slope(trial_busy_ms, rate)
    return float((compute_queueing_ms(trial_busy_ms, rate) - slope * trial_busy_ms).sum())


def _allocate_priced_costs(costs: Costs, slot_count: int) -> Costs:
    """Return uninitialized arrays for `costs` plus prices that differ among `slot_count` slots."""
    request_count, ec_count = costs.compute_ms.shape
    between_ms = np.empty((request_count if slot_count > 1 else len(costs.between_ms), ec_count, ec_count))
    return Costs(
        np.empty((request_count, ec_count)), between_ms, np.empty((request_count, ec_count)), np.empty(request_count)
    )


@kernel
def _fill_priced_costs(
    costs: Costs, times: ServiceTimes, slot_indices: Array, busy_price: Array, priced: Costs
) -> None:
    """Write `costs` plus the service `times` at the [T, E] `busy_price` of each request's slot to `priced`."""
    request_count, ec_count = costs.compute_ms.shape
    link_ms = np.empty((ec_count, ec_count))
    for r in range(request_count):
        price = busy_price[slot_indices[r]]
        if r == 0 or slot_indices[r] != slot_indices[r - 1]:
            for i in range(ec_count):
                for j in range(ec_count):
                    link_ms[i, j] = compute_leg_price(times.legs, encode_action(i, j, ec_count), price)
        if r < len(priced.between_ms):
            for i in range(ec_count):
                for j in range(ec_count):
                    priced.between_ms[r, i, j] = compute_pair_cost(costs, r, i, j) + link_ms[i, j]
        for location in range(ec_count + 1):
            uplink_ms = compute_leg_price(times.legs, get_uplink_row(times, r, location), price)
            downlink_ms = compute_leg_price(times.legs, get_downlink_row(times, r, location), price)
            if location == ec_count:
                priced.cloud_ms[r] = costs.cloud_ms[r] + uplink_ms + downlink_ms
                continue
            uplink_ms += price[location] * get_compute_service_ms(times, r, location)
            downlink_ms += price[location] * get_storage_service_ms(times, r, location)
            priced.compute_ms[r, location] = costs.compute_ms[r, location] + uplink_ms
            priced.storage_ms[r, location] = costs.storage_ms[r, location] + downlink_ms


@kernel
def _maximize_queueing_dual(dual: _QueueingDual, point: Array) -> float:
    """Move `point` to the best point of the ascent, and return its value. The scratch arrays then describe it."""
    maximize_dual(dual, _evaluate_dual, _apply_ascent_step, point, AscentConfig(_MOMENTUM, 1.0, 0.0, 0))
    return _evaluate_dual(dual, point, np.zeros(point.shape))


@kernel
def _evaluate_dual(dual: _QueueingDual, point: Array, excess_demand: Array) -> float:
    """Return the dual value at `point`, and write the excess demand for units and busy time to `excess_demand`."""
    ec_count, times, priced, value_ms = len(dual.units), dual.times, dual.priced, 0.0
    unit_price_ms, excess_units, excess_busy_ms = point[0], excess_demand[0], excess_demand[0, ec_count:]
    for ec in range(ec_count):
        value_ms -= unit_price_ms[ec] * dual.units[ec]
        excess_units[ec] = -dual.units[ec]
    for resource in range(times.resource_count):
        busy_ms = point[0, ec_count + resource]
        slope = compute_queueing_slope(busy_ms, times.utilization_per_ms)
        value_ms += compute_queueing_ms(busy_ms, times.utilization_per_ms) - slope * busy_ms
        dual.busy_price[0, resource], excess_busy_ms[resource] = slope, -busy_ms
    _fill_priced_costs(dual.costs, times, dual.slot_indices, dual.busy_price, priced)
    for r in range(len(dual.min_cost_ms)):
        min_ms, best_i, best_j = priced.cloud_ms[r], ec_count, ec_count
        for i in range(ec_count):
            compute_ms = priced.compute_ms[r, i] + unit_price_ms[i]
            for j in range(ec_count):
                cost_ms = compute_ms + compute_pair_cost(priced, r, i, j) + priced.storage_ms[r, j] + unit_price_ms[j]
                if cost_ms < min_ms:
                    min_ms, best_i, best_j = cost_ms, i, j
        if best_i < ec_count:
            excess_units[best_i] += 1
            excess_units[best_j] += 1
        add_busy_time(times, r, best_i, best_j, excess_busy_ms, 1)
        dual.min_cost_ms[r] = min_ms
        value_ms += min_ms
    return value_ms


@inline_kernel
def _apply_ascent_step(dual: _QueueingDual, point: Array, direction: Array, value_ms: float, best_ms: float) -> bool:
    ec_count, step, squared_norm = len(dual.units), dual.step_index[0], 0.0
    for ec in range(ec_count):
        squared_norm += direction[0, ec] ** 2
    # A unit is worth up to the priced cost of the cloud, which overloaded links raise far above the idle cost.
    cloud_ratio = (_sum_absolute_values(dual.priced.cloud_ms) + 1e-9) / (
        _sum_absolute_values(dual.costs.cloud_ms) + 1e-9
    )
    unit_step_ms = cloud_ratio * dual.steps[0, step] / max(np.sqrt(squared_norm), MIN_DIRECTION_NORM)
    for k in range(point.shape[1]):
        point[0, k] += (unit_step_ms if k < ec_count else dual.steps[1, step]) * direction[0, k]
    dual.step_index[0] += 1
    return bool(step + 1 < dual.steps.shape[1])


@inline_kernel
def _sum_absolute_values(values: Array) -> float:
    total = 0.0
    for k in range(len(values)):
        total += abs(values[k])
    return total
