"""The inputs of a `PriceNetwork`. They relate supply to demand, so they apply to any network."""

from typing import NamedTuple

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.common.demand_statistics import (
    DEMAND_TEMPERATURE,
    MAX_PRICE_SHIFT,
    DemandStatistics,
    get_price_shift,
)
from mar_gym.agents.heuristics.pricing import get_cache_block_kb
from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.simulator.observation_schema import Observations, get_cloud_regret
from mar_gym.simulator.types import DELAY_UNIT_MS

# The indices of the features that a `PriceNetwork` multiplies by its outputs. Only sessions have the first two.
COMPUTE_MIGRATION_FEATURE, STORAGE_MIGRATION_FEATURE, CACHE_DEMAND_FEATURE = -3, -2, -1
CACHE_DEMAND_SCALE = 4.0  # The cache demand feature is the request's number of cache blocks, divided by this.
INVALID_ACTION_REGRET = 1e6
_FEATURE_COUNT = 32
_SINKHORN_ITERATIONS = 8


class PriceInputs(NamedTuple):
    """The inputs of a price policy for a batch of observations."""

    features: Array  # [B, M, features]
    base_prices: Array  # [B, M, 3] the normalized prices that the `PriceNetwork` corrects
    regret: Array  # [B, M²] to which the prices are added, in the unit of the observations
    cloud_regret: Array  # [B, 1]


class FeatureExtractor:
    """Converts the observations of `context` to `PriceInputs`. By default, `statistics` are estimated in `context`."""

    feature_count = _FEATURE_COUNT

    def __init__(self, context: Context, statistics: DemandStatistics | None = None) -> None:
        self.statistics = statistics or DemandStatistics.from_context(context)
        self.scale_ms: float = self.statistics.scale_ms.item()
        self.neighbor_weights = self.statistics.neighbor_weights
        self._between_ms = context.between_ms
        self._cache_blocks = context.network.cache_kb / get_cache_block_kb(context.network)

    def __call__(self, observations: Observations) -> PriceInputs:
        """Return the inputs for a batch of `observations`."""
        columns = (observations[name] for name in ("requests_left", "free_units", "free_cache", "cache_needed"))
        features, base_prices = _compute_features(self.statistics, self._cache_blocks, *columns)
        cloud_regret = get_cloud_regret(observations, self._between_ms)
        return PriceInputs(features, base_prices, observations["regret"], cloud_regret)


def compute_masked_regrets(inputs: PriceInputs, masks: Array, scale_ms: float) -> Array:
    """Return the [B, M² + 1] regrets of `inputs`, divided by `scale_ms`.

    The regret of an action that is false in `masks` is set to `INVALID_ACTION_REGRET`.
    """
    regrets = np.hstack([inputs.regret, inputs.cloud_regret], dtype=np.float32) * np.float32(DELAY_UNIT_MS / scale_ms)
    regrets[:, :-1][~masks[:, : inputs.regret.shape[1]]] = INVALID_ACTION_REGRET
    return regrets


@kernel
def _compute_features(
    statistics: DemandStatistics,
    cache_blocks: Array,
    requests_left: Array,
    free_units: Array,
    free_cache: Array,
    cache_needed: Array,
) -> tuple[Array, Array]:
    episode_count, ec_count = free_units.shape
    features = np.empty((episode_count, ec_count, _FEATURE_COUNT), np.float32)
    base_prices = np.zeros((episode_count, ec_count, 3), np.float32)
    prices, usage, fractions = statistics.prices, statistics.unit_usage, statistics.function_fractions
    max_weights = np.append(np.exp(np.minimum(prices[0], MAX_PRICE_SHIFT) / DEMAND_TEMPERATURE), 1.0)
    transposed, (weights, inflow, scratch, deficit) = statistics.substitution.T.copy(), np.empty((4, ec_count + 1))
    for b in range(episode_count):
        requests = max(requests_left[b], 1)
        _solve_fluid_model(statistics, transposed, max_weights, free_units[b], requests, weights, inflow, scratch)
        per_request, spare_units, demand_std = 1 / requests, free_units[b].sum() - 2 * requests, np.sqrt(2 * requests)
        spare_compute_units = -1.0 * requests
        for ec in range(ec_count):
            deficit[ec] = usage[ec] - free_units[b, ec] * per_request
            spare_compute_units += free_units[b, ec] * fractions[ec, 0]
        global_features = (
            apply_softsign(2 * spare_units * per_request),
            apply_softsign(spare_units / demand_std),
            apply_softsign(2 * spare_compute_units / demand_std),
            per_request,
            4 / demand_std,
        )
        for ec in range(ec_count):
            units, expected_units, linear_shift = free_units[b, ec], requests * usage[ec], 0.0
            for other_ec in range(np.uint64(ec_count)):
                linear_shift += statistics.price_response[ec, other_ec] * deficit[other_ec]
            fluid_shift, std = -DEMAND_TEMPERATURE * np.log(np.float32(weights[ec])), np.sqrt(units + 1)
            unit_price, block_price, inverse_std = prices[0, ec] + fluid_shift, prices[1, ec], 1 / std
            price_features = (
                apply_softsign(unit_price),
                apply_softsign(prices[0, ec] / 3),
                fluid_shift,
                apply_softsign(linear_shift),
                get_price_shift(statistics, ec, (units - std) * per_request),
                get_price_shift(statistics, ec, (units - 0.5) * per_request),
                get_price_shift(statistics, ec, (units + 0.5 * std) * per_request),
                get_price_shift(statistics, ec, (units + 1.5 * std) * per_request),
                get_price_shift(statistics, ec, usage[ec] * weights[ec]),
            )
            supply = (
                apply_softsign((units - expected_units) * inverse_std),
                apply_softsign((units - requests * weights[ec] * inflow[ec]) * inverse_std),
                apply_softsign(expected_units * inverse_std**2),
                inverse_std,
            )
            last_units = 1.0 * (units == 0), 1.0 * (units == 1), 1.0 * (units == 2), (units & 1) * 2 * inverse_std
            needed_blocks = cache_needed[b, ec] * cache_blocks[ec]
            scarcity = 1 / (free_cache[b, ec] * cache_blocks[ec] + 1)
            cache = (
                apply_softsign(block_price),
                apply_softsign((requests * statistics.cache_usage[ec] + 1) * scarcity),
                apply_softsign(units * scarcity),
                1 - free_cache[b, ec],
                2 * scarcity,
                apply_softsign(2 * needed_blocks * scarcity),
                needed_blocks / CACHE_DEMAND_SCALE,
            )
            ec_fractions = fractions[ec, 0], fractions[ec, 1], fractions[ec, 2]
            for k, value in enumerate(price_features + supply + last_units + global_features + ec_fractions + cache):
                features[b, ec, k] = value
            base_prices[b, ec, 0], base_prices[b, ec, 1] = unit_price, unit_price + block_price * needed_blocks
    return features, base_prices


@inline_kernel
def _solve_fluid_model(
    statistics: DemandStatistics,
    transposed_substitution: Array,
    max_weights: Array,
    free_units: Array,
    request_count: int,
    weights: Array,
    inflow: Array,
    totals: Array,
) -> None:
    """Fill `weights` and `inflow` by Sinkhorn iterations, so that `request_count` divisible requests fit `free_units`.

    A location's weight decreases with its price, and a request uses `weights * inflow` units there.
    """
    location_count, per_request = np.uint64(len(weights)), 1 / request_count
    min_weight = np.exp(-MAX_PRICE_SHIFT / DEMAND_TEMPERATURE)
    weights[:] = 1.0
    for ec in range(len(free_units)):
        weights[ec] = 1.0 if free_units[ec] else min_weight
    for _ in range(_SINKHORN_ITERATIONS):
        _multiply_vector(weights, transposed_substitution, totals)
        for origin in range(location_count):
            totals[origin] = statistics.unit_usage[origin] / totals[origin]
        _multiply_vector(totals, statistics.substitution, inflow)
        for ec in range(np.uint64(len(free_units))):
            weights[ec] = max(min(free_units[ec] * per_request / inflow[ec], max_weights[ec]), min_weight)


@inline_kernel
def _multiply_vector(vector: Array, matrix: Array, product: Array) -> None:
    """Write `vector @ matrix` to `product`. Adding three rows per pass reduces the overhead of the short loops."""
    size, one, two = np.uint64(len(vector)), np.uint64(1), np.uint64(2)
    remainder = size % np.uint64(3)
    for column in range(size):
        total = 0.0
        for row in range(remainder):
            total += matrix[row, column] * vector[row]
        product[column] = total
    for row in range(remainder, size, np.uint64(3)):
        first, second, third = vector[row], vector[row + one], vector[row + two]
        for column in range(size):
            total = product[column] + matrix[row, column] * first
            product[column] = total + matrix[row + one, column] * second + matrix[row + two, column] * third


@inline_kernel
def apply_softsign[Value: (float, Array)](value: Value) -> Value:
    """Return `3 * value / (3 + abs(value))`, which is in the interval (-3, 3) and has slope 1 at 0."""
    result: Value = 3 * value / (3 + abs(value))
    return result
