"""The kernels that compute the observation keys of a scenario with a frame rate. `b` is an episode's batch index.

Each leg of a request is traversed once, for both its queueing delays and its maximum utilization.
"""

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.queueing import compute_queueing_ms, compute_wait_factor
from mar_gym.problem.service_times import (
    ServiceTimes,
    get_compute_service_ms,
    get_downlink_row,
    get_leg_entries,
    get_storage_service_ms,
    get_uplink_row,
)
from mar_gym.simulator.types import QueueingBuffers, QueueingScratch, RecordArray, compute_regret

_INCREASE, _WAIT = 0, 1  # the rows of `QueueingScratch.frame_ms`, `features_ms` and `action_ms`


@inline_kernel
def observe_utilization(times: ServiceTimes | None, buffers: QueueingBuffers | None, b: Index) -> None:
    """Write the utilization of each resource of `times` in episode `b` to `buffers`."""
    if times is None or buffers is None:
        return
    ec_count = np.uint64(len(times.compute_ms_per_mcycle))
    for ec in range(ec_count):
        buffers.utilization[b, ec] = buffers.busy_ms[b, ec] * times.utilization_per_ms
    for link in range(np.uint64(times.resource_count) - ec_count):
        buffers.link_utilization[b, link] = buffers.busy_ms[b, ec_count + link] * times.utilization_per_ms


@inline_kernel
def observe_queueing(
    times: ServiceTimes | None,
    buffers: QueueingBuffers | None,
    scratch: QueueingScratch | None,
    cursor: RecordArray,
    b: Index,
    cost_ms: Array,
) -> None:
    """Write the queueing keys of the request at `cursor` of episode `b` to `buffers`.

    Also add the increase in the total queueing delay under `times` to the action costs `cost_ms`.
    """
    if times is None or buffers is None or scratch is None:
        return
    r, ec_count = np.uint64(cursor.row), np.uint64(len(times.compute_ms_per_mcycle))
    _tabulate_link_delays(times, buffers.busy_ms[b], scratch)
    scratch.stamp[0] += 1
    for i in range(ec_count + np.uint64(1)):
        _observe_compute_stage(times, buffers, scratch, b, r, i)
    for j in range(ec_count + np.uint64(1)):
        _observe_storage_stage(times, buffers, scratch, b, r, j)
    min_cost_ms, action_ms = cursor.min_cost_ms, scratch.action_ms
    for action in range(get_cloud_action(ec_count) + np.uint64(1)):
        buffers.idle_regret[b, action] = compute_regret(cost_ms[action], min_cost_ms)
        buffers.own_queueing[b, action] = compute_regret(action_ms[_WAIT, action], 0.0)
        cost_ms[action] += action_ms[_INCREASE, action]


@inline_kernel
def _tabulate_link_delays(times: ServiceTimes, busy_ms: Array, scratch: QueueingScratch) -> None:
    """Fill `queueing_ms`, `frame_ms` and `features_ms` of `scratch` for the [E] `busy_ms`, in vectorized loops."""
    for e in range(np.uint64(times.resource_count)):
        scratch.queueing_ms[e] = compute_queueing_ms(busy_ms[e], times.utilization_per_ms)
    for service_ms, table_ms in (times.legs.frame_ms, scratch.frame_ms), (times.legs.features_ms, scratch.features_ms):
        for e in range(np.uint64(times.resource_count)):
            table_ms[_INCREASE, e], table_ms[_WAIT, e] = _evaluate_use(times, busy_ms, scratch, e, service_ms[e])


@inline_kernel
def _observe_compute_stage(
    times: ServiceTimes, buffers: QueueingBuffers, scratch: QueueingScratch, b: Index, r: Index, i: Index
) -> None:
    """Set the delays of the actions that compute at the location `i` to those of the frame, compute and features."""
    ec_count, legs = np.uint64(len(times.compute_ms_per_mcycle)), times.legs
    busy_ms, action_ms = buffers.busy_ms[b], scratch.action_ms
    uplink_increase = uplink_wait = max_busy_ms = 0.0
    for entry in get_leg_entries(legs, get_uplink_row(times, r, i)):
        e = legs.resource[entry]
        uplink_increase, uplink_wait = (
            uplink_increase + scratch.frame_ms[_INCREASE, e],
            uplink_wait + scratch.frame_ms[_WAIT, e],
        )
        max_busy_ms = busy_ms[e] if busy_ms[e] > max_busy_ms else max_busy_ms  # faster than max
        scratch.uplink_stamps[e, i] = scratch.uplink_stamps[e, ec_count + np.uint64(1)] = scratch.stamp[0]
    if i == ec_count:
        action_ms[_INCREASE, get_cloud_action(i)], action_ms[_WAIT, get_cloud_action(i)] = uplink_increase, uplink_wait
        return
    compute_ms, storage_ms = get_compute_service_ms(times, r, i), get_storage_service_ms(times, r, i)
    buffers.compute_load[b, i] = compute_ms * times.utilization_per_ms
    buffers.storage_load[b, i] = storage_ms * times.utilization_per_ms
    buffers.uplink_utilization[b, i] = max_busy_ms * times.utilization_per_ms
    compute_increase, compute_wait = _evaluate_use(times, busy_ms, scratch, i, compute_ms)
    for j in range(ec_count):
        action = encode_action(i, j, ec_count)
        increase, wait, max_busy_ms = uplink_increase + compute_increase, uplink_wait + compute_wait, 0.0
        for entry in get_leg_entries(legs, action):
            e = legs.resource[entry]
            increase, wait = increase + scratch.features_ms[_INCREASE, e], wait + scratch.features_ms[_WAIT, e]
            max_busy_ms = busy_ms[e] if busy_ms[e] > max_busy_ms else max_busy_ms
        action_ms[_INCREASE, action], action_ms[_WAIT, action] = increase, wait
        buffers.between_utilization[b, action] = max_busy_ms * times.utilization_per_ms
    # In the action (i, i), both functions share the processor. The storage stage adds the delays of storage alone.
    both_increase, both_wait = _evaluate_use(times, busy_ms, scratch, i, compute_ms + storage_ms)
    storage_increase, storage_wait = _evaluate_use(times, busy_ms, scratch, i, storage_ms)
    action_ms[_INCREASE, encode_action(i, i, ec_count)] = uplink_increase + both_increase - storage_increase
    action_ms[_WAIT, encode_action(i, i, ec_count)] = uplink_wait + both_wait - storage_wait


@inline_kernel
def _observe_storage_stage(
    times: ServiceTimes, buffers: QueueingBuffers, scratch: QueueingScratch, b: Index, r: Index, j: Index
) -> None:
    """Add the delays of storage and of the result to the actions that store at the location `j`.

    Along shortest routes, the features share no directed link with the frame or the result. Those two can share one.
    """
    ec_count, legs = np.uint64(len(times.compute_ms_per_mcycle)), times.legs
    busy_ms, action_ms, stamp = buffers.busy_ms[b], scratch.action_ms, scratch.stamp[0]
    stage_increase = stage_wait = max_busy_ms = 0.0
    first_i, end_i, column = ec_count, ec_count + np.uint64(1), np.uint64(0)  # The cloud is encoded as (M, 0).
    if j < ec_count:
        first_i, end_i, column = np.uint64(0), ec_count, j
        stage_increase, stage_wait = _evaluate_use(times, busy_ms, scratch, j, get_storage_service_ms(times, r, j))
    for entry in get_leg_entries(legs, get_downlink_row(times, r, j)):
        e, result_ms = legs.resource[entry], legs.service_ms[entry]
        increase, wait = _evaluate_use(times, busy_ms, scratch, e, result_ms)
        stage_increase, stage_wait = stage_increase + increase, stage_wait + wait
        max_busy_ms = busy_ms[e] if busy_ms[e] > max_busy_ms else max_busy_ms
        if scratch.uplink_stamps[e, ec_count + np.uint64(1)] == stamp:
            both_increase, both_wait = _evaluate_use(times, busy_ms, scratch, e, result_ms + legs.frame_ms[e])
            increase, wait = (
                both_increase - increase - scratch.frame_ms[_INCREASE, e],
                both_wait - wait - scratch.frame_ms[_WAIT, e],
            )
            for i in range(first_i, end_i):
                is_shared = scratch.uplink_stamps[e, i] == stamp
                action_ms[_INCREASE, encode_action(i, column, ec_count)] += increase * is_shared
                action_ms[_WAIT, encode_action(i, column, ec_count)] += wait * is_shared
    for i in range(first_i, end_i):
        action_ms[_INCREASE, encode_action(i, column, ec_count)] += stage_increase
        action_ms[_WAIT, encode_action(i, column, ec_count)] += stage_wait
    if j < ec_count:
        buffers.downlink_utilization[b, j] = max_busy_ms * times.utilization_per_ms


@inline_kernel
def _evaluate_use(
    times: ServiceTimes, busy_ms: Array, scratch: QueueingScratch, e: Index, service_ms: float
) -> tuple[float, float]:
    """Return the increase in `Q` and the own queueing delay of adding `service_ms` to the resource `e` of `busy_ms`."""
    wait_factor = compute_wait_factor((busy_ms[e] + service_ms) * times.utilization_per_ms)
    return (busy_ms[e] + service_ms) * wait_factor - scratch.queueing_ms[e], service_ms * wait_factor
