"""Newton's method on the dual of the fluid model, in which the remaining requests of a slot are divisible.

At the solution, the price of a processor or link is the slope of its queueing delay `Q` at its final busy time. The
price of units or of a cache is 0, or else the remaining requests use exactly what is free.
"""

from typing import NamedTuple

import numpy as np

from mar_gym.agents.heuristics.fluid_demand import (
    PROCESSOR,
    Choices,
    FluidDemand,
    compute_mean_cost,
    compute_usage_covariance,
    update_choices,
)
from mar_gym.agents.heuristics.pricing import PROHIBITIVE_PRICE_MS
from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, non_allocating_kernel
from mar_gym.problem.queueing import OVERLOAD_UTILIZATION, compute_queueing_slope

MIN_RETENTION = 1e-6
_MAX_ITERATIONS = 30
_INITIAL_RADIUS = 3.0  # in multiples of the temperature
_TOLERANCE = 0.5  # of the Newton decrement, in multiples of the temperature
_LINK_ELASTICITY = 0.4  # A link's usage has about this variance, relative to its mean times its `typical_usage`.
_SUPPLY_MARGIN = 0.25  # in requests; so that the price of a supply that exactly meets the demand is the lowest possible


class FluidSolution(NamedTuple):
    """The solutions of B episodes, whose E = M + D queues are the processors and then the links."""

    prices: Array  # [B, 2M + E] in ms per unit, cache block, or ms of busy time
    mean_usage: Array  # [B, 2M + E] of a remaining request
    final_busy_ms: Array  # [B, E]
    retention: Array  # [B, E] the fraction of an added busy time that the later requests do not offset
    price_response: Array  # [B, M, M] the derivative of the processors' prices with respect to their busy times
    mean_cost_ms: Array  # [B] the priced cost of a remaining request

    @classmethod
    def from_demand(cls, demand: FluidDemand, episode_count: int) -> FluidSolution:
        """Return the solutions of `episode_count` idle networks for `demand`, without remaining requests."""
        ec_count, queue_count = len(demand.between_ms), demand.router_times.resource_count
        prices, mean_usage = np.zeros((2, episode_count, len(demand.typical_usage)))
        return cls(
            prices,
            mean_usage,
            np.zeros((episode_count, queue_count)),
            np.ones((episode_count, queue_count)),
            np.zeros((episode_count, ec_count, ec_count)),
            np.zeros(episode_count),
        )


class NewtonWorkspace(NamedTuple):
    """The scratch arrays of `solve_fluid_model`."""

    choices: Choices
    gradient: Array  # [2M + E] the excess demand
    diagonal: Array  # [2M + E] the part of the negated Hessian that is not a covariance of EC resources
    step: Array  # [2M + E]
    active: Array  # [3M] the EC resources whose prices may change, with the processors first
    inverse: Array  # [3M, 3M] of the negated Hessian of the `active` resources

    @classmethod
    def from_demand(cls, demand: FluidDemand) -> NewtonWorkspace:
        """Allocate the arrays for the sizes of `demand`."""
        (gradient, diagonal, step), size = np.zeros((3, len(demand.typical_usage))), demand.usage.shape[1]
        active = np.roll(np.arange(size), len(demand.between_ms))
        return cls(Choices.from_demand(demand), gradient, diagonal, step, active, np.zeros((size, size)))


@non_allocating_kernel
def solve_fluid_model(
    demand: FluidDemand, later_count: int, levels: Array, solution: FluidSolution, b: int, work: NewtonWorkspace
) -> None:
    """Update episode `b` of `solution` for `later_count` requests of `demand`, starting from its current prices.

    The [2M + E] `levels` are the free units, the free cache blocks and the busy times. The current request is not one
    of the `later_count` requests, but a fraction of the free units and caches is reserved for it.
    """
    prices, temperature_ms = solution.prices[b], demand.temperature_ms
    _project_initial_prices(demand, later_count, levels, prices)
    radius_ms, decrement_ms = _INITIAL_RADIUS * temperature_ms, 0.0
    for _ in range(_MAX_ITERATIONS):
        update_choices(demand, prices, work.choices)
        slope_ms = _compute_gradient(demand, later_count, levels, prices, work)
        if decrement_ms and slope_ms < -decrement_ms / 2:  # The step overshot, so half of it is undone.
            radius_ms, decrement_ms = radius_ms / 2, decrement_ms / 2
            for k in range(len(prices)):
                work.step[k] /= 2
                prices[k] -= work.step[k]
            continue
        if decrement_ms and slope_ms > decrement_ms / 2:
            radius_ms *= 2
        active_count = _invert_hessian(demand, later_count, prices, radius_ms, work)
        decrement_ms = _apply_newton_step(demand, levels, prices, radius_ms, active_count, work)
        if decrement_ms < _TOLERANCE * temperature_ms:
            break
    _store_solution(demand, solution, b, work)


@inline_kernel
def _project_initial_prices(demand: FluidDemand, later_count: int, levels: Array, prices: Array) -> None:
    """Raise `prices` to their minimum at `levels`, which is the solution if `later_count` is 0."""
    ec_count = len(demand.between_ms)
    for k in range(len(prices)):
        if k < ec_count and not levels[k]:
            prices[k] = PROHIBITIVE_PRICE_MS
        elif not later_count or prices[k] == PROHIBITIVE_PRICE_MS or prices[k] < _get_min_price(demand, levels, k):
            prices[k] = _get_min_price(demand, levels, k)


@inline_kernel
def _get_min_price(demand: FluidDemand, levels: Array, k: int) -> float:
    """Return the price of the resource `k` if no later request uses it."""
    is_queue = k >= PROCESSOR * len(demand.between_ms)
    return float(compute_queueing_slope(levels[k], demand.router_times.utilization_per_ms)) if is_queue else 0.0


@non_allocating_kernel
def _store_solution(demand: FluidDemand, solution: FluidSolution, b: int, work: NewtonWorkspace) -> None:
    """Derive the other fields of episode `b` of `solution` from its prices and from the last iteration in `work`."""
    ec_count, rate = len(demand.between_ms), demand.router_times.utilization_per_ms
    solution.mean_cost_ms[b] = compute_mean_cost(demand, work.choices)
    for k in range(len(work.step)):
        solution.mean_usage[b, k] = work.choices.mean_usage[k]
        solution.mean_cost_ms[b] += work.step[k] * work.choices.mean_usage[k]
    for queue in range(demand.router_times.resource_count):
        k = PROCESSOR * ec_count + queue
        solution.final_busy_ms[b, queue], compliance = _invert_slope(solution.prices[b, k], rate)
        response = work.inverse[queue, queue] if queue < ec_count else 1 / work.diagonal[k]
        solution.retention[b, queue] = min(max(response * compliance, MIN_RETENTION), 1.0)
    for i in range(ec_count):
        for j in range(ec_count):
            solution.price_response[b, i, j] = work.inverse[i, j]


@inline_kernel
def _invert_slope(price: float, utilization_per_ms: float) -> tuple[float, float]:
    """Return the busy time in ms at which `compute_queueing_slope` is `price`, and its derivative by `price`."""
    idle_fraction = max(1 / np.sqrt(1 + price), 1 - OVERLOAD_UTILIZATION)
    excess = 1 + price - 1 / idle_fraction**2  # In overload, the slope is linear in the utilization.
    derivative = idle_fraction**2 / 2 * (1.0 if excess > 1e-9 else idle_fraction)
    return (1 - idle_fraction + excess * derivative) / utilization_per_ms, derivative / utilization_per_ms


@non_allocating_kernel
def _compute_gradient(
    demand: FluidDemand, later_count: int, levels: Array, prices: Array, work: NewtonWorkspace
) -> float:
    """Fill `work.gradient` and `work.diagonal`, and return the product of the gradient and the previous step."""
    ec_count, rate, slope_ms = len(demand.between_ms), demand.router_times.utilization_per_ms, 0.0
    first_queue = PROCESSOR * ec_count
    for k in range(len(prices)):
        usage, size = later_count * work.choices.mean_usage[k], demand.typical_usage[k]
        if k < first_queue:
            work.gradient[k] = usage - levels[k] * (later_count + _SUPPLY_MARGIN) / (later_count + 1)
            work.diagonal[k] = 1e-3 * size**2 / demand.temperature_ms
        else:
            busy_ms, work.diagonal[k] = _invert_slope(prices[k], rate)
            work.gradient[k] = levels[k] + usage - busy_ms
            if k >= first_queue + ec_count:
                work.diagonal[k] += _LINK_ELASTICITY * usage * size / demand.temperature_ms
        slope_ms += work.gradient[k] * work.step[k]
    return slope_ms


@non_allocating_kernel
def _invert_hessian(
    demand: FluidDemand, later_count: int, prices: Array, radius_ms: float, work: NewtonWorkspace
) -> int:
    """Fill `work.active` and `work.inverse`, and return the number of active resources."""
    ec_count, matrix, active_count = len(demand.between_ms), work.inverse, len(demand.between_ms)
    for k in range(PROCESSOR * ec_count):
        if prices[k] < PROHIBITIVE_PRICE_MS and (prices[k] > 0 or work.gradient[k] > 0):
            work.active[active_count] = k
            active_count += 1
    for row in range(active_count):
        for column in range(row + 1):
            covariance = compute_usage_covariance(demand, work.choices, work.active[row], work.active[column])
            matrix[row, column] = matrix[column, row] = later_count * covariance / demand.temperature_ms
        matrix[row, row] += _get_damped_diagonal(demand, work, work.active[row], radius_ms)
    for pivot in range(active_count):  # Gauss-Jordan elimination
        reciprocal = 1 / max(matrix[pivot, pivot], work.diagonal[work.active[pivot]])
        matrix[pivot, pivot] = 1.0
        for column in range(np.uint64(active_count)):
            matrix[pivot, column] *= reciprocal
        for row in range(active_count):
            if row != pivot:
                factor, matrix[row, pivot] = matrix[row, pivot], 0.0
                for column in range(np.uint64(active_count)):
                    matrix[row, column] -= factor * matrix[pivot, column]
    return active_count


@inline_kernel
def _get_damped_diagonal(demand: FluidDemand, work: NewtonWorkspace, k: int, radius_ms: float) -> float:
    """Return `work.diagonal[k]`, raised so that a step of the price `k` changes a cost by at most about `radius_ms`."""
    return float(max(work.diagonal[k], abs(work.gradient[k]) * demand.typical_usage[k] / radius_ms))


@non_allocating_kernel
def _apply_newton_step(
    demand: FluidDemand, levels: Array, prices: Array, radius_ms: float, active_count: int, work: NewtonWorkspace
) -> float:
    """Add the projected Newton step to `prices`, store it in `work.step`, and return its product with the gradient."""
    ec_count, decrement_ms = len(demand.between_ms), 0.0
    for k in range(len(prices)):
        work.step[k] = work.gradient[k] / _get_damped_diagonal(demand, work, k, radius_ms) if k >= 3 * ec_count else 0
    for row in range(active_count):
        for column in range(active_count):
            work.step[work.active[row]] += work.inverse[row, column] * work.gradient[work.active[column]]
    for k in range(len(prices)):
        work.step[k] = max(work.step[k], _get_min_price(demand, levels, k) - prices[k])
        prices[k] += work.step[k]
        decrement_ms += work.gradient[k] * work.step[k]
    return decrement_ms
