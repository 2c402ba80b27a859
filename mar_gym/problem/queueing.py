"""The queueing delay of processor-sharing resources, for the simulator, the solvers and the agents.

A resource with the busy time `b` adds the convex `Q(b) = b · wait_factor(utilization)` to the total delay of a slot.
"""

from typing import Any

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.service_times import (
    ServiceTimes,
    get_compute_service_ms,
    get_leg_entries,
    get_leg_rows,
    get_storage_service_ms,
)

type FloatOrArray = Any

OVERLOAD_UTILIZATION = 0.9  # Above it, the wait factor continues along its tangent.


@inline_kernel
def compute_wait_factor(utilization: FloatOrArray) -> FloatOrArray:
    """Return the waiting time per unit of service time at `utilization`: u / (1 − u), or its tangent in overload."""
    stable = np.minimum(utilization, OVERLOAD_UTILIZATION)
    return stable / (1 - stable) + (utilization - stable) * (1 / (1 - OVERLOAD_UTILIZATION) ** 2)


@inline_kernel
def compute_queueing_ms(busy_ms: FloatOrArray, utilization_per_ms: float) -> FloatOrArray:
    """Return `Q` of a resource whose utilization is `busy_ms * utilization_per_ms`."""
    return busy_ms * compute_wait_factor(busy_ms * utilization_per_ms)


@inline_kernel
def compute_queueing_slope(busy_ms: FloatOrArray, utilization_per_ms: float) -> FloatOrArray:
    """Return the derivative of `compute_queueing_ms(busy_ms, utilization_per_ms)` with respect to `busy_ms`."""
    utilization = busy_ms * utilization_per_ms
    return compute_wait_factor(utilization) + utilization / (1 - np.minimum(utilization, OVERLOAD_UTILIZATION)) ** 2


@inline_kernel
def add_busy_time(times: ServiceTimes, r: Index, i: Index, j: Index, busy_ms: Array, sign: int) -> float:
    """Add `sign` times the service `times` of request `r` at the locations `i` and `j` to the [E] `busy_ms`.

    Return the resulting change of the total queueing delay, in ms.
    """
    change_ms, legs = 0.0, times.legs
    if i < len(times.compute_ms_per_mcycle):
        change_ms += _add_service_time(times, busy_ms, i, sign * get_compute_service_ms(times, r, i))
        change_ms += _add_service_time(times, busy_ms, j, sign * get_storage_service_ms(times, r, j))
    for row in get_leg_rows(times, r, i, j):
        for entry in get_leg_entries(legs, row):
            change_ms += _add_service_time(times, busy_ms, legs.resource[entry], sign * legs.service_ms[entry])
    return change_ms


@inline_kernel
def _add_service_time(times: ServiceTimes, busy_ms: Array, resource: Index, service_ms: float) -> float:
    previous_ms = compute_queueing_ms(busy_ms[resource], times.utilization_per_ms)
    busy_ms[resource] += service_ms
    return float(compute_queueing_ms(busy_ms[resource], times.utilization_per_ms) - previous_ms)
