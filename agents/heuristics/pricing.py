"""Online prices of units and cache, from the expected demand of an episode's remaining requests."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.costs import Costs
from mar_gym.problem.instance import Instance
from mar_gym.problem.network import Network
from mar_gym.problem.requests import NONE
from mar_gym.simulator.types import DELAY_UNIT_MS
from mar_gym.solvers.bounds.packed_costs import PackedCosts, pack_costs
from mar_gym.solvers.bounds.unit_relaxation import StepSchedule, compute_cost_scale, optimize_prices
from mar_gym.solvers.prices import UNITS

PROHIBITIVE_PRICE_MS = 1e12  # the unit price of an EC without free units
_STRATUM_SIZE = 16  # Each sampled request represents this many similar ones, which reduces the variance.
_REPRICE_FRACTION = 0.03  # of the remaining requests; so prices are updated at each of the last 30 or so steps
# The initial and final step sizes as fractions of the cost scale, and the decay per step.
_COLD_START_STEPS, _WARM_START_STEPS = (1.0, 0.005, 0.95), (0.15, 0.005, 0.82)


class DemandSample(NamedTuple):
    """The costs and the cache demand of a sample of R requests that represents the demand distribution."""

    costs: Costs
    cache_demand: Array  # [R] in cache blocks
    cost_scale_ms: float
    packed: PackedCosts | None  # the same costs


def draw_stratified_requests(sampler: Sampler, size: int, stratum_size: int) -> tuple[Instance, Array]:
    """Draw `size` requests from `sampler`, each of which represents `stratum_size` similar ones.

    Return them as an instance, and their [R] expected cache blocks.
    """
    episodes = sampler.episodes(-(-size * stratum_size // sampler.episode_requests))
    instance, requests = episodes.instance, episodes.instance.requests
    order = np.lexsort((requests.compute_mcycles, requests.destination, requests.source))
    rows = order[((np.arange(size) + 0.5) * len(order) / size).astype(np.int64)]
    requests_per_slot = episodes.request_counts.mean() / sampler.dimensions.slot_count
    return instance.select_episode_rows(rows), estimate_cache_demand(instance, requests_per_slot)[rows]


def draw_demand_sample(sampler: Sampler, size: int) -> DemandSample:
    """Draw a stratified sample of `size` requests from `sampler`."""
    instance, cache_demand = draw_stratified_requests(sampler, size, _STRATUM_SIZE)
    costs = instance.costs.precompute_pair_costs()
    scale_ms = compute_cost_scale(costs)
    return DemandSample(costs, cache_demand, scale_ms, pack_costs(costs, cache_demand, scale_ms))


@inline_kernel
def are_prices_stale(requests_left: Array | int, priced_at: Array | int) -> Array | bool:
    """Return whether the prices need an update. `priced_at` is `requests_left` at the last update, or 0 if none."""
    return (requests_left > 0) & ((priced_at == 0) | (requests_left < priced_at * (1 - _REPRICE_FRACTION)))


@kernel
def update_prices(sample: DemandSample, requests_left: int, priced_at: int, supply: Array, prices_ms: Array) -> int:
    """Update the [2, M] `prices_ms` in place, so that the expected demand is within `supply`.

    The demand is that of `requests_left` requests with the distribution of `sample`. Return `requests_left`, which is
    the `priced_at` of the next call. A `priced_at` of 0 selects a cold start.
    """
    costs, cache_demand, scale_ms, packed = sample
    initial_step, final_step, decay = _WARM_START_STEPS if priced_at else _COLD_START_STEPS
    schedule = StepSchedule(initial_step * scale_ms, final_step * scale_ms, decay)
    for ec in range(supply.shape[1]):
        if not supply[UNITS, ec]:
            prices_ms[UNITS, ec] = PROHIBITIVE_PRICE_MS
    optimize_prices(costs, packed, cache_demand, requests_left / len(cache_demand), supply, prices_ms, schedule)
    return requests_left


@kernel
def update_stale_prices(
    sample: DemandSample, requests_left: Array, priced_at: Array, supply: Array, prices_ms: Array
) -> None:
    """Apply `update_prices` with `sample` to each stale episode, updating `priced_at` and `prices_ms` in place.

    `requests_left` and `supply` also have a leading batch axis. Identical cold starts are computed only once.
    """
    source = NONE  # the latest episode that had a cold start
    for b in range(len(requests_left)):
        is_duplicate = source != NONE and not priced_at[b] and requests_left[b] == requests_left[source]
        if is_duplicate and (supply[b] == supply[source]).all():
            priced_at[b] = requests_left[b]
            for resource, ec in np.ndindex(supply[b].shape):  # A slice assignment takes seconds to compile.
                prices_ms[b, resource, ec] = prices_ms[source, resource, ec]
        elif are_prices_stale(requests_left[b], priced_at[b]):
            source = source if priced_at[b] else b
            priced_at[b] = update_prices(sample, requests_left[b], priced_at[b], supply[b], prices_ms[b])


def get_cache_block_kb(network: Network) -> float:
    """Return the size in kB of a cache block, the unit of cache prices: the mean object size of `network`."""
    return max(float(network.object_kb.mean()), 1.0) if len(network.object_kb) else 1.0


def compute_supply(network: Network, free_units: Array, free_cache: Array) -> Array:
    """Return a [..., 2, M] array of `free_units` and the free cache blocks of each EC.

    `free_cache` is the free fraction of each EC's cache in `network`.
    """
    return np.stack([free_units, free_cache * (network.cache_kb / get_cache_block_kb(network))], axis=-2)


def estimate_cache_demand(instance: Instance, requests_per_slot: float) -> Array:
    """Return the expected cache blocks of each request of `instance`, in a slot of `requests_per_slot` requests.

    An EC stores an object once for all its requests, so each request is charged only a fraction of the size.
    """
    network, objects = instance.network, instance.requests.objects
    if network.object_kb.sum() <= network.cache_kb.min():
        return np.zeros(len(objects))
    is_object, requests_per_ec = objects != NONE, max(requests_per_slot / network.edge_clouds, 1)
    popularity = np.bincount(objects[is_object], minlength=len(network.object_kb)) / len(objects)
    cached_probability = 1 - (1 - popularity) ** requests_per_ec
    charged_kb = network.object_kb * (cached_probability / np.maximum(popularity * requests_per_ec, 1e-9))
    return np.asarray(np.where(is_object, charged_kb[objects], 0).sum(axis=1) / get_cache_block_kb(network))


@kernel
def select_priced_actions(regret: Array, cloud_regret: Array, masks: Array, prices_ms: Array) -> Array:
    """Return for each episode the valid action, or the cloud, of minimum regret plus price. The cloud wins a tie.

    The result equals the argmin of `add_prices`, but no cost table is allocated, since this runs for every decision.

    Args:
        regret: [B, M²] the observed regrets at the edge.
        cloud_regret: [B, 1] the regret of the cloud.
        masks: [B, M²] the valid actions.
        prices_ms: [B, M, 3] the prices of compute, of storage, and of both at one EC.
    """
    edge_cloud_count, actions = np.uint64(prices_ms.shape[1]), np.zeros(len(masks), np.int64)
    for b in range(len(masks)):
        min_cost_ms, best_action = cloud_regret[b, 0] * DELAY_UNIT_MS, get_cloud_action(edge_cloud_count)
        for i in range(edge_cloud_count):
            for j in range(edge_cloud_count):
                action = encode_action(i, j, edge_cloud_count)
                price_ms = prices_ms[b, i, 0] + prices_ms[b, j, 1] + prices_ms[b, i, 2] * (i == j)
                cost_ms = regret[b, action] * DELAY_UNIT_MS + price_ms
                if masks[b, action] & (cost_ms < min_cost_ms):
                    min_cost_ms, best_action = cost_ms, action
        actions[b] = best_action
    return actions
