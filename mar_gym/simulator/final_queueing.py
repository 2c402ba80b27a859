"""The queueing delay of each request and the utilization of each slot, after all requests of the slot are placed."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.queueing import OVERLOAD_UTILIZATION, FloatOrArray, add_busy_time, compute_wait_factor
from mar_gym.problem.service_times import (
    ServiceTimes,
    get_compute_service_ms,
    get_leg_entries,
    get_leg_rows,
    get_storage_service_ms,
)

_UTILIZATION_TOLERANCE = 1e-12  # A utilization of exactly `OVERLOAD_UTILIZATION` may be summed with a rounding error.


class FinalQueueing(NamedTuple):
    """The values of N requests. A utilization is the mean or the maximum over the resources in the request's slot."""

    queueing_ms: Array
    overloaded: Array  # whether the request uses a resource above `OVERLOAD_UTILIZATION`
    mean_processor_utilization: Array
    max_processor_utilization: Array
    mean_link_utilization: Array
    max_link_utilization: Array


@kernel
def compute_final_queueing(times: ServiceTimes, actions: Array, slot_starts: Array) -> FinalQueueing:
    """Return the values of the requests of `times` under their final `actions`.

    Slot t consists of the requests `slot_starts[t]:slot_starts[t + 1]`.
    """
    ec_count, legs = len(times.compute_ms_per_mcycle), times.legs
    queueing_ms, overloaded = np.zeros(len(actions)), np.zeros(len(actions), np.bool_)
    summaries = np.empty((4, len(actions)), np.float32)
    for slot in range(len(slot_starts) - 1):
        utilization = np.zeros(times.resource_count)
        for r in range(slot_starts[slot], slot_starts[slot + 1]):
            i, j = decode_action(actions[r], ec_count)
            add_busy_time(times, r, i, j, utilization, 1)
        for resource in range(len(utilization)):
            utilization[resource] *= times.utilization_per_ms
        summary = _summarize_utilization(utilization[:ec_count]) + _summarize_utilization(utilization[ec_count:])
        for r in range(slot_starts[slot], slot_starts[slot + 1]):
            i, j = decode_action(actions[r], ec_count)
            if i < ec_count:
                _add_wait(queueing_ms, overloaded, r, get_compute_service_ms(times, r, i), utilization[i])
                _add_wait(queueing_ms, overloaded, r, get_storage_service_ms(times, r, j), utilization[j])
            for row in get_leg_rows(times, r, i, j):
                for entry in get_leg_entries(legs, row):
                    _add_wait(queueing_ms, overloaded, r, legs.service_ms[entry], utilization[legs.resource[entry]])
            for k, value in enumerate(summary):
                summaries[k, r] = value
    return FinalQueueing(queueing_ms, overloaded, summaries[0], summaries[1], summaries[2], summaries[3])


@kernel
def _add_wait(queueing_ms: Array, overloaded: Array, r: int, service_ms: float, utilization: FloatOrArray) -> None:
    queueing_ms[r] += service_ms * compute_wait_factor(utilization)
    overloaded[r] |= service_ms > 0 and utilization > OVERLOAD_UTILIZATION + _UTILIZATION_TOLERANCE


@kernel
def _summarize_utilization(utilization: Array) -> tuple[float, float]:
    """Return the mean and the maximum of `utilization`, or NaN twice if it is empty."""
    total = maximum = 0.0 if len(utilization) else np.nan
    for value in utilization:
        total, maximum = total + value, max(maximum, value)
    return total / len(utilization), maximum
