"""Quantized costs, for finding each request's minimum-cost action repeatedly at different prices.

A cost and its action share one 32-bit integer, so one SIMD minimum finds both for many requests at once.
This makes the agent `price` 3.7 times as fast on `paper`, and about 2.5 times as fast on `tight-cache` or with 16 ECs.
The values are too coarse for a bound, so `solve` does not use them.
"""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.costs import Costs
from mar_gym.solvers.prices import CACHE, UNITS

_MAX_ENTRIES = 1_000_000  # A larger table exceeds the CPU cache, and pruning expensive actions is faster.
_VALUE_BITS = 29  # The sum of a cost and three prices then fits in 31 bits.
_MAX_RESOLUTION = 1e-3  # as a fraction of the cost scale


class PackedCosts(NamedTuple):
    """The costs of R requests as integer multiples of `resolution_ms`."""

    table: Array  # [M² + 1, R] the regret of each action in the high bits, and the action in the low bits
    cache_demand: Array  # [R] in cache blocks
    action_bits: int
    resolution_ms: float
    max_cost_ms: float  # An action with this cost is more expensive than the cloud.
    minimum: Array  # [R] scratch: the lowest priced entry of each request
    cache_price: Array  # [R] scratch
    action_demand: Array  # [2, M² + 1] scratch: the request count and the cache demand of each action


def pack_costs(costs: Costs, cache_demand: Array, scale_ms: float) -> PackedCosts | None:
    """Return `costs` and `cache_demand` as `PackedCosts`.

    Return None if the table exceeds `_MAX_ENTRIES`, or its resolution exceeds `_MAX_RESOLUTION * scale_ms`.
    """
    cloud_action, request_count = get_cloud_action(costs.edge_cloud_count), len(cache_demand)
    action_count = cloud_action + 1
    if action_count * request_count > _MAX_ENTRIES:
        return None
    regret_ms = costs.to_table()
    regret_ms -= regret_ms.min(axis=1, keepdims=True)
    action_bits, max_cost_ms = action_count.bit_length(), regret_ms[:, cloud_action].max() + scale_ms
    resolution_ms = max_cost_ms / (2 ** (_VALUE_BITS - action_bits) - 1)
    if resolution_ms > _MAX_RESOLUTION * scale_ms:
        return None
    quantized = np.rint(np.minimum(regret_ms, max_cost_ms) / resolution_ms).astype(np.int32)
    table = np.ascontiguousarray((quantized << action_bits | np.arange(action_count)).T, np.int32)
    scratch = np.empty(request_count, np.int32), np.empty(request_count, np.int32), np.empty((2, action_count))
    return PackedCosts(table, cache_demand, action_bits, resolution_ms, max_cost_ms, *scratch)


@inline_kernel
def compute_packed_demand(packed: PackedCosts, prices_ms: Array, demand: Array) -> float:
    """Write the [2, M] resource demand of the requests in `packed` at `prices_ms` to `demand`.

    Return their total priced cost, minus a constant that does not depend on `prices_ms`.
    """
    table, minimum, cache_price, action_demand = packed.table, packed.minimum, packed.cache_price, packed.action_demand
    ec_count, request_count = np.uint64(prices_ms.shape[1]), np.uint64(len(minimum))
    for r in range(request_count):
        minimum[r], cache_price[r] = table[get_cloud_action(ec_count), r], 0
    for j in range(ec_count):
        if prices_ms[UNITS, j] >= packed.max_cost_ms:
            continue
        if prices_ms[CACHE, j]:
            for r in range(request_count):
                cache_price[r] = _quantize_price(packed, prices_ms[CACHE, j] * packed.cache_demand[r])
        for i in range(ec_count):
            price_ms = prices_ms[UNITS, i] + prices_ms[UNITS, j]
            if price_ms < packed.max_cost_ms:
                row, price = table[encode_action(i, j, ec_count)], _quantize_price(packed, price_ms)
                for r in range(request_count):
                    minimum[r] = min(minimum[r], np.int32(row[r] + price + cache_price[r]))
        if prices_ms[CACHE, j]:
            for r in range(request_count):
                cache_price[r] = 0
    for column in range(len(table)):
        action_demand[UNITS, column] = action_demand[CACHE, column] = 0
    for ec in range(ec_count):
        demand[UNITS, ec] = demand[CACHE, ec] = 0
    total, action_mask = 0, (1 << packed.action_bits) - 1
    for r in range(request_count):
        action = np.uint64(minimum[r] & action_mask)
        action_demand[UNITS, action] += 1
        action_demand[CACHE, action] += packed.cache_demand[r]
        total += minimum[r] >> packed.action_bits
    for i in range(ec_count):
        for j in range(ec_count):
            demand[UNITS, i] += action_demand[UNITS, encode_action(i, j, ec_count)]
            demand[UNITS, j] += action_demand[UNITS, encode_action(i, j, ec_count)]
            demand[CACHE, j] += action_demand[CACHE, encode_action(i, j, ec_count)]
    return total * packed.resolution_ms


@inline_kernel
def _quantize_price(packed: PackedCosts, price_ms: float) -> np.int32:
    quantized = np.int32(min(price_ms, packed.max_cost_ms) * (1 / packed.resolution_ms) + 0.5)
    return np.int32(quantized << packed.action_bits)
