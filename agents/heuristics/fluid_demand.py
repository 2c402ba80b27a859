"""The demand of the fluid model: the expected resource usage of a request as a function of the prices.

Each request of a sample selects its action by a softmax of its priced costs, which makes the usage differentiable.
The resources are the units, the caches and the processors of the M edge clouds (ECs), followed by the D directed links.
The first 3M are the *EC resources*. The sample is the last axis of all arrays, so that the loops over it use SIMD.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mar_gym.agents.heuristics.pricing import draw_stratified_requests
from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.requests import Mobility, Requests
from mar_gym.problem.service_times import ServiceTimes, get_downlink_row, get_leg_entries, get_uplink_row
from mar_gym.solvers.bounds.unit_relaxation import compute_cost_scale
from mar_gym.solvers.prices import CACHE, UNITS

PROCESSOR = 2  # The resource `kind * M + ec` is of the kind UNITS, CACHE or PROCESSOR.
COMPUTE, STORAGE = 0, 1
_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC, _STRATUM_SIZE = 128, 16, 64
_TEMPERATURE = 0.2  # as a fraction of the cost scale


class FluidDemand(NamedTuple):
    """A sample of R requests that represents the demand. For its link usage, each user ends at the `destination`."""

    router_times: ServiceTimes  # Row n is a stationary request at router n.
    source: Array  # [R]
    destination: Array  # [R]
    function_ms: Array  # [2, M + 1, R] the idle cost of each function at each location, without its processing time
    between_ms: Array  # [M, M]
    usage: Array  # [2, 3M, R] the usage of each EC resource, if the function runs at the resource's EC
    typical_usage: Array  # [3M + D] the magnitude of one request's usage of each resource
    temperature_ms: float

    @classmethod
    def from_sampler(cls, sampler: Sampler) -> FluidDemand:
        """Draw a stratified sample from `sampler`."""
        network, ec_count = sampler.network, sampler.network.edge_clouds
        size = max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC * ec_count)
        instance, cache_demand = draw_stratified_requests(sampler, size, _STRATUM_SIZE)
        requests, costs = instance.requests, instance.costs
        usage = np.zeros((2, 3, ec_count, size), np.float32)
        usage[:, UNITS], usage[STORAGE, CACHE] = 1, cache_demand
        usage[COMPUTE, PROCESSOR] = requests.compute_mcycles / network.compute_ghz[:, None]
        usage[STORAGE, PROCESSOR] = requests.storage_mcycles / network.storage_ghz[:, None]
        function_ms = np.zeros((2, ec_count + 1, size), np.float32)
        function_ms[:, :-1] = np.stack([costs.compute_ms.T, costs.storage_ms.T]) - usage[:, PROCESSOR]
        function_ms[COMPUTE, -1] = costs.cloud_ms

        routers = np.arange(network.topology.routers)
        mobility, no_work = Mobility.from_destinations(routers, len(routers), routers), np.zeros(len(routers))
        times = ServiceTimes.from_requests(network, Requests(mobility, routers, no_work, no_work, no_work[:, None]))
        link_ms = max(network.payload_kb.model_dump().values()) * network.routes.link_ms_per_kb
        processor_ms = np.maximum(usage[:, PROCESSOR].mean(axis=2).max(axis=0), 1e-3)
        return cls(
            times,
            requests.source.astype(np.uint32),
            requests.destination.astype(np.uint32),
            function_ms,
            costs.between_ms[0].copy(),
            usage.reshape(2, -1, size),
            np.r_[np.ones(PROCESSOR * ec_count), processor_ms, link_ms],
            _TEMPERATURE * compute_cost_scale(costs),
        )


class Choices(NamedTuple):
    """The softmax choices of the R requests of a `FluidDemand`, and the scratch arrays that compute them."""

    action_probability: Array  # [M² + 1, R]
    location_probability: Array  # [2, M + 1, R] of each function
    expected_usage: Array  # [3M, R]
    mean_usage: Array  # [3M + D] the mean over the requests
    function_ms: Array  # [2, M + 1, R] with prices
    min_cost_ms: Array  # [R]
    normalizer: Array  # [R] the reciprocal of the sum of the softmax weights
    leg_values: Array  # [legs] the price of each leg, and later its flow

    @classmethod
    def from_demand(cls, demand: FluidDemand) -> Choices:
        """Allocate the arrays for the sizes of `demand`."""
        size, action_count = len(demand.source), get_cloud_action(len(demand.between_ms)) + 1
        return cls(
            np.zeros((action_count, size), np.float32),
            np.zeros_like(demand.function_ms),
            np.zeros_like(demand.usage[0]),
            np.zeros_like(demand.typical_usage),
            np.zeros_like(demand.function_ms),
            np.zeros(size, np.float32),
            np.zeros(size, np.float32),
            np.zeros(len(demand.router_times.legs.starts) - 1),
        )


def _simd_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` as a non-allocating kernel whose sums may be reordered, and thereby vectorized."""
    return kernel(function, _nrt=False, forceinline=True, fastmath={"reassoc", "contract"})


@_simd_kernel
def update_choices(demand: FluidDemand, prices: Array, choices: Choices) -> None:
    """Fill `choices` for the requests of `demand` at the [3M + D] `prices`."""
    _price_functions(demand, prices, choices)
    _price_actions(demand, choices)
    _apply_softmax(demand, choices)
    _accumulate_usage(demand, choices)
    _accumulate_link_usage(demand, choices)


@_simd_kernel
def compute_usage_covariance(demand: FluidDemand, choices: Choices, first: int, second: int) -> float:
    """Return the mean over `demand` of the covariance under `choices` of the EC resources `first` and `second`."""
    ec_count, usage, expected = np.uint64(len(demand.between_ms)), demand.usage, choices.expected_usage
    k, m, size = np.uint64(first), np.uint64(second), np.uint64(len(demand.source))
    i, j, joint, marginal = k % ec_count, m % ec_count, choices.action_probability, choices.location_probability
    forward, backward, total = encode_action(i, j, ec_count), encode_action(j, i, ec_count), np.float32(0)
    for r in range(size):
        total += joint[forward, r] * usage[COMPUTE, k, r] * usage[STORAGE, m, r] - expected[k, r] * expected[m, r]
        total += joint[backward, r] * usage[STORAGE, k, r] * usage[COMPUTE, m, r]
    if i == j:
        for function in range(2):
            for r in range(size):
                total += marginal[function, i, r] * usage[function, k, r] * usage[function, m, r]
    return float(total / size)


@_simd_kernel
def compute_mean_cost(demand: FluidDemand, choices: Choices) -> float:
    """Return the mean over `demand` of the soft minimum in ms of the priced costs in `choices`."""
    total_ms = 0.0
    for r in range(len(demand.source)):
        total_ms += choices.min_cost_ms[r] + demand.temperature_ms * np.log(choices.normalizer[r])
    return total_ms / len(demand.source)


@_simd_kernel
def _price_functions(demand: FluidDemand, prices: Array, choices: Choices) -> None:
    times, leg_ms, function_ms, usage = demand.router_times, choices.leg_values, choices.function_ms, demand.usage
    ec_count, size = np.uint64(len(demand.between_ms)), np.uint64(len(demand.source))
    for row in range(np.uint64(len(leg_ms))):
        total_ms = 0.0
        for entry in get_leg_entries(times.legs, row):
            total_ms += prices[ec_count + ec_count + times.legs.resource[entry]] * times.legs.service_ms[entry]
        leg_ms[row] = total_ms
    for r in range(size):
        uplinks, downlinks = _get_first_leg_rows(demand, r)
        for location in range(ec_count + np.uint64(1)):
            function_ms[COMPUTE, location, r] = leg_ms[uplinks + location]
            function_ms[STORAGE, location, r] = leg_ms[downlinks + location]
    for function in range(2):
        for ec in range(ec_count):
            cache, processor = ec + ec_count, ec + ec_count + ec_count
            unit_price, block_price = np.float32(prices[ec]), np.float32(prices[cache])
            slope = np.float32(1 + prices[processor])
            for r in range(size):
                price_ms = unit_price + block_price * usage[function, cache, r] + slope * usage[function, processor, r]
                function_ms[function, ec, r] += demand.function_ms[function, ec, r] + price_ms


@_simd_kernel
def _price_actions(demand: FluidDemand, choices: Choices) -> None:
    """Write the priced costs to `choices.action_probability`, and their minimum to `choices.min_cost_ms`."""
    cost_ms, function_ms, min_ms = choices.action_probability, choices.function_ms, choices.min_cost_ms
    ec_count, size = np.uint64(len(demand.between_ms)), np.uint64(len(demand.source))
    for r in range(size):
        link_ms = function_ms[COMPUTE, ec_count, r] + function_ms[STORAGE, ec_count, r]
        cost_ms[get_cloud_action(ec_count), r] = min_ms[r] = demand.function_ms[COMPUTE, ec_count, r] + link_ms
    for i in range(ec_count):
        for j in range(ec_count):
            action = encode_action(i, j, ec_count)
            between_ms, row_ms = np.float32(demand.between_ms[i, j] + choices.leg_values[action]), cost_ms[action]
            compute_ms, storage_ms = function_ms[COMPUTE, i], function_ms[STORAGE, j]
            for r in range(size):
                row_ms[r] = compute_ms[r] + between_ms + storage_ms[r]
            for r in range(size):
                min_ms[r] = np.fmin(min_ms[r], row_ms[r])  # `min` compiles to a slow masked store.


@_simd_kernel
def _apply_softmax(demand: FluidDemand, choices: Choices) -> None:
    """Convert the costs in `choices.action_probability` to unnormalized weights, and fill `choices.normalizer`.

    The weight exp(-x) is approximated by (1 - x / 16)^16, which is vectorized without a math library.
    """
    weights, normalizer, size = choices.action_probability, choices.normalizer, np.uint64(len(demand.source))
    slope = np.float32(1 / (16 * demand.temperature_ms))
    for r in range(size):
        normalizer[r] = 0
    for action in range(np.uint64(len(weights))):
        for r in range(size):
            weight = np.fmax(np.float32(1) - slope * (weights[action, r] - choices.min_cost_ms[r]), np.float32(0.2))
            for _ in range(4):
                weight *= weight
            weights[action, r] = weight
        for r in range(size):
            normalizer[r] += weights[action, r]
    for r in range(size):
        normalizer[r] = np.float32(1) / normalizer[r]


@_simd_kernel
def _accumulate_usage(demand: FluidDemand, choices: Choices) -> None:
    """Normalize `choices.action_probability`, and compute the usages of the EC resources and the legs between ECs."""
    joint, marginal, flow = choices.action_probability, choices.location_probability, choices.leg_values
    ec_count, size = np.uint64(len(demand.between_ms)), np.uint64(len(demand.source))
    for row in range(np.uint64(len(flow))):
        flow[row] = 0
    for function in range(2):
        for ec in range(ec_count):
            for r in range(size):
                marginal[function, ec, r] = 0
        for r in range(size):
            marginal[function, ec_count, r] = joint[get_cloud_action(ec_count), r] * choices.normalizer[r]
    for i in range(ec_count):
        for j in range(ec_count):
            action, total = encode_action(i, j, ec_count), np.float32(0)
            for r in range(size):
                joint[action, r] = probability = joint[action, r] * choices.normalizer[r]
                total += probability
            for r in range(size):
                marginal[COMPUTE, i, r] += joint[action, r]
            for r in range(size):
                marginal[STORAGE, j, r] += joint[action, r]
            flow[action] = total
    for k in range(np.uint64(len(choices.expected_usage))):
        usage_ec, total = k % ec_count, np.float32(0)
        for r in range(size):
            compute_usage = marginal[COMPUTE, usage_ec, r] * demand.usage[COMPUTE, k, r]
            choices.expected_usage[k, r] = used = (
                compute_usage + marginal[STORAGE, usage_ec, r] * demand.usage[STORAGE, k, r]
            )
            total += used
        choices.mean_usage[k] = total / size


@_simd_kernel
def _accumulate_link_usage(demand: FluidDemand, choices: Choices) -> None:
    """Add the uplinks and downlinks to the flows in `choices.leg_values`, and compute the links' mean usage."""
    marginal, flow = choices.location_probability, choices.leg_values
    ec_count, size, legs = np.uint64(len(demand.between_ms)), np.uint64(len(demand.source)), demand.router_times.legs
    for r in range(size):
        uplinks, downlinks = _get_first_leg_rows(demand, r)
        for location in range(ec_count + np.uint64(1)):
            flow[uplinks + location] += marginal[COMPUTE, location, r]
            flow[downlinks + location] += marginal[STORAGE, location, r]
    for k in range(len(choices.expected_usage), len(choices.mean_usage)):
        choices.mean_usage[k] = 0
    for row in range(np.uint64(len(flow))):
        fraction = flow[row] * (1 / size)
        for entry in get_leg_entries(legs, row):
            choices.mean_usage[ec_count + ec_count + legs.resource[entry]] += fraction * legs.service_ms[entry]


@inline_kernel
def _get_first_leg_rows(demand: FluidDemand, r: Index) -> tuple[Index, Index]:
    """Return the rows of the uplink and the downlink of request `r` at location 0. The other locations follow."""
    times = demand.router_times
    return get_uplink_row(times, demand.source[r], 0), get_downlink_row(times, demand.destination[r], 0)
