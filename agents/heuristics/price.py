"""The online agent `price`, which adds demand-based resource prices to the cost of each action."""

from collections import deque

import numpy as np

from mar_gym.agents.base import Context, Policy
from mar_gym.agents.heuristics.baselines import select_min_cost_valid_actions
from mar_gym.agents.heuristics.fluid_model import FluidModel
from mar_gym.agents.heuristics.pricing import (
    DemandSample,
    are_prices_stale,
    compute_supply,
    draw_demand_sample,
    get_cache_block_kb,
    select_priced_actions,
    update_prices,
    update_stale_prices,
)
from mar_gym.common.arrays import Array
from mar_gym.problem.costs import Costs
from mar_gym.simulator.observation_schema import Observations, get_cloud_regret
from mar_gym.simulator.types import DELAY_UNIT_MS
from mar_gym.solvers.bounds.unit_relaxation import compute_cost_scale

_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC = 256, 20  # requests that represent the demand


class Price:
    """An agent that selects the valid action, or the cloud, of minimum cost plus prices for units and cache.

    The prices balance the free capacity with the expected demand of the remaining requests. With a frame rate, a
    `FluidModel` also prices the processors and the links.
    """

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for `len(seeds)` episodes in `context`.

        If `context.demand` is None, the policy estimates the demand from the observed requests.
        """
        if context.network.frame_rate_hz:
            model = FluidModel(context)
            return lambda observations, masks: select_min_cost_valid_actions(model.compute_regrets(observations), masks)
        return _PricePolicy(context, len(seeds))


class _PricePolicy:
    def __init__(self, context: Context, episode_count: int) -> None:
        self.network, self.between_ms = context.network, np.array(context.between_ms)
        self.blocks_per_cache = self.network.cache_kb / get_cache_block_kb(self.network)
        sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC * self.network.edge_clouds)
        self.sample = None if context.demand is None else draw_demand_sample(context.demand, sample_size)
        self.history: deque[tuple[Array, ...]] = deque(maxlen=sample_size + 1)  # the requests of the latest steps
        self.prices_ms = np.zeros((episode_count, 2, self.network.edge_clouds))
        self.priced_at = np.zeros(episode_count, np.int64)
        self.requests_left = np.zeros(episode_count, np.int64)

    def __call__(self, observations: Observations, masks: Array) -> Array:
        cache_demand = observations["cache_needed"] * self.blocks_per_cache
        # Unless `requests_left` has decreased, a slot has begun or units were released, which invalidates the prices.
        needs_reset = observations["requests_left"] >= self.requests_left
        if needs_reset.any():
            self.prices_ms[needs_reset], self.priced_at[needs_reset] = 0, 0
        self.requests_left = observations["requests_left"]  # This includes the current request.
        supply = compute_supply(self.network, observations["free_units"], observations["free_cache"])
        if self.sample is None:
            self._update_prices_from_history(observations, cache_demand, supply)
        else:
            update_stale_prices(self.sample, self.requests_left, self.priced_at, supply, self.prices_ms)
        unit_ms, block_ms = self.prices_ms.swapaxes(0, 1)
        prices_ms = np.stack([unit_ms, unit_ms + block_ms * cache_demand, np.zeros_like(cache_demand)], axis=-1)
        cloud_regret = get_cloud_regret(observations, self.between_ms)
        return select_priced_actions(observations["regret"], cloud_regret, masks, prices_ms)

    def _update_prices_from_history(self, observations: Observations, cache_demand: Array, supply: Array) -> None:
        delays_ms = (observations[key] * DELAY_UNIT_MS for key in ("compute_delay", "storage_delay", "cloud_delay"))
        self.history.append((*delays_ms, cache_demand.mean(axis=1)))
        stale_episodes = np.flatnonzero(are_prices_stale(self.requests_left, self.priced_at))
        if not len(stale_episodes):
            return
        compute_ms, storage_ms, cloud_ms, blocks = (np.stack(part, axis=1) for part in zip(*self.history, strict=True))
        for b in stale_episodes:
            costs = Costs(compute_ms[b], self.between_ms[None], storage_ms[b], cloud_ms[b].ravel())
            sample = DemandSample(costs, blocks[b], compute_cost_scale(costs), None)
            self.priced_at[b] = update_prices(
                sample, self.requests_left[b], self.priced_at[b], supply[b], self.prices_ms[b]
            )
