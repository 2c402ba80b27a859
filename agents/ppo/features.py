"""The inputs of a `PriceNetwork` that decides the sessions of a slot one request at a time."""

from typing import override

import numpy as np

from mar_gym.agents.common.demand_statistics import DemandStatistics
from mar_gym.agents.common.features import (
    CACHE_DEMAND_FEATURE,
    CACHE_DEMAND_SCALE,
    FeatureExtractor,
    PriceInputs,
    apply_softsign,
)
from mar_gym.agents.common.queueing_features import QueueingFeatureExtractor
from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.types import DELAY_UNIT_MS

_FEATURE_COUNT = 22
_SCALAR_KEYS = "requests_left", "slots_left", "age"
_PER_EC_KEYS = "free_units", "held_units", "compute_delay", "storage_delay", "move_compute", "move_storage"


class SessionFeatureExtractor(FeatureExtractor):
    """A feature extractor for sessions, based on spare units: `free_units` minus `held_units` in the observation."""

    feature_count = _FEATURE_COUNT

    @override
    def __call__(self, observations: Observations) -> PriceInputs:
        columns = [observations[name] for name in _SCALAR_KEYS + _PER_EC_KEYS]
        columns += [observations[name] * self._cache_blocks for name in ("free_cache", "cache_needed")]
        features, base_prices = _compute_features(self.statistics, *columns)
        return PriceInputs(features, base_prices, observations["regret"], observations["cloud_regret"])


class SessionQueueingFeatureExtractor(QueueingFeatureExtractor):
    """A `QueueingFeatureExtractor` that also describes the session, and the units that the waiting sessions hold."""

    feature_count = QueueingFeatureExtractor.feature_count + 9

    @override
    def __call__(self, observations: Observations) -> PriceInputs:
        inputs, held_units, age = (
            super().__call__(observations),
            observations["held_units"],
            observations["age"][:, None],
        )
        later_count, ec_count = observations["requests_left"][:, None] - 1, held_units.shape[1]
        excess_units = held_units - later_count * self.model.solution.mean_usage[:, :ec_count]
        migrations = [
            observations[key] * (DELAY_UNIT_MS / self.scale_ms / 2) for key in ("move_compute", "move_storage")
        ]
        columns = np.broadcast_arrays(
            apply_softsign(excess_units / 2),
            apply_softsign(excess_units * self.model.solution.retention[:, :ec_count]),
            apply_softsign((observations["free_units"] - held_units) / 4),
            1 / np.maximum(observations["slots_left"][:, None], 1),
            age == 0,
            *((age > 0) & (migration == 0) for migration in migrations),
            *migrations,
        )
        parts = (
            inputs.features[..., :CACHE_DEMAND_FEATURE],
            np.stack(columns, axis=-1),
            inputs.features[..., CACHE_DEMAND_FEATURE:],
        )
        return inputs._replace(features=np.concatenate(parts, axis=-1, dtype=np.float32))


@kernel
def _compute_features(
    statistics: DemandStatistics,
    requests_left: Array,
    slots_left: Array,
    age: Array,
    free_units: Array,
    held_units: Array,
    compute: Array,
    storage: Array,
    move_compute: Array,
    move_storage: Array,
    free_blocks: Array,
    needed_blocks: Array,
) -> tuple[Array, Array]:
    episode_count, ec_count = free_units.shape
    scale, price, block_price = DELAY_UNIT_MS / statistics.scale_ms[0], statistics.prices[0], statistics.prices[1]
    features = np.empty((episode_count, ec_count, _FEATURE_COUNT), np.float32)
    base_prices = np.zeros((episode_count, ec_count, 3), np.float32)
    for b in range(episode_count):
        min_compute = min_storage = np.inf
        new_demand, total_spare = 2 * requests_left[b], 0
        for ec in range(ec_count):
            min_compute = min(min_compute, compute[b, ec] * scale + price[ec])
            min_storage = min(min_storage, storage[b, ec] * scale + price[ec])
            new_demand -= held_units[b, ec]
            total_spare += free_units[b, ec] - held_units[b, ec]
        slack = apply_softsign((total_spare - new_demand) / ec_count / 2), apply_softsign(new_demand / ec_count)
        time = 1 / max(slots_left[b], 1), 1.0 * (age[b] == 0), apply_softsign(requests_left[b] / ec_count / 2)
        for ec in range(ec_count):
            spare = free_units[b, ec] - held_units[b, ec]
            spare_levels = 1.0 * (spare < 0), 1.0 * (spare == 0), 1.0 * (spare == 1), 1.0 * (spare == 2)
            supply = (
                apply_softsign(held_units[b, ec] / 4),
                1.0 * (free_units[b, ec] == 0),
                apply_softsign(price[ec]),
                2 / (free_blocks[b, ec] + 1),
            )
            costs = (
                apply_softsign(compute[b, ec] * scale + price[ec] - min_compute),
                apply_softsign(storage[b, ec] * scale + price[ec] - min_storage),
                statistics.function_fractions[ec, 0],
            )
            is_host = 1.0 * (age[b] > 0 and move_compute[b, ec] == 0), 1.0 * (age[b] > 0 and move_storage[b, ec] == 0)
            migration = move_compute[b, ec] * scale / 2, move_storage[b, ec] * scale / 2
            spare_feature, cache_demand = (apply_softsign(spare / 2),), (needed_blocks[b, ec] / CACHE_DEMAND_SCALE,)
            row = spare_feature + spare_levels + supply + slack + time + costs + is_host + migration + cache_demand
            for k, value in enumerate(row):
                features[b, ec, k] = value
            base_prices[b, ec, 0], base_prices[b, ec, 1] = price[ec], price[ec] + block_price[ec] * needed_blocks[b, ec]
    return features, base_prices
