"""A counter-based random number generator, which makes an episode a pure function of its key."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel

type Split = Literal["train", "validation", "test"]
type Key = np.uint64 | int

SPLITS: tuple[Split, ...] = get_args(Split.__value__)

# The independent streams of an episode. Stored labels identify episodes by seed, so these numbers must not change.
REQUEST_COUNT_STREAM = 0
USER_STREAM = 1
WORKLOAD_STREAM = 2
TYPE_STREAM = 3
MOVE_STREAM = 4
ARRIVAL_STREAM = 5
OUTAGE_STREAM = 6
NETWORK_STREAM = 7
SURGE_STREAM = 8
NEXT_SLOT_STREAM = 9


class Categorical(NamedTuple):
    """A categorical distribution, with a guide table that inverts it in constant expected time."""

    cumulative: Array
    guide_table: Array

    @classmethod
    def from_weights(cls, weights: Array) -> Categorical:
        """Build the distribution whose probabilities are proportional to `weights`."""
        cumulative = np.cumsum(weights, dtype=float)
        cumulative /= cumulative[-1:]
        table_size = 2 ** (8 * len(weights)).bit_length()
        guide_table = np.searchsorted(cumulative, np.arange(table_size) / table_size, "right")
        return cls(cumulative, guide_table.astype(np.int32))


@inline_kernel
def derive_key(key: Key, counter: Key) -> np.uint64:
    """Return element `counter` of the SplitMix64 sequence that starts at `key`."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inline_kernel
def draw_uniform(key: Key, counter: int) -> float:
    """Return element `counter` of the sequence of `key` as a uniform number in [0, 1)."""
    return float(np.int64(derive_key(key, counter) >> np.uint64(11)) * 2.0**-53)


@inline_kernel
def invert_cdf(distribution: Categorical, quantile: float) -> int:
    """Return the category of `distribution` at `quantile`, which is in [0, 1)."""
    category = distribution.guide_table[int(quantile * len(distribution.guide_table))]
    while distribution.cumulative[category] <= quantile:
        category += 1
    return int(category)


@kernel
def derive_episode_keys(split_index: int, seeds: Array, indices: Array) -> Array:
    """Return the key of episode `indices[b]` of `seeds[b]` in the split `split_index`, for each b."""
    keys = np.empty(len(seeds), np.uint64)
    for b in range(len(keys)):
        keys[b] = derive_key(derive_key(derive_key(0, split_index), seeds[b]), indices[b])
    return keys


def derive_agent_seeds(seed: int, indices: Array) -> Array:
    """Return a 32-bit agent seed for each of the episodes `indices` of `seed`, independent of the episode keys."""
    keys = derive_episode_keys(len(SPLITS), np.full(len(indices), seed, np.uint64), indices.astype(np.int64))
    return keys >> np.uint64(32)


@kernel
def draw_uniforms(keys: Array, counter: int) -> Array:
    """Return element `counter` of the sequence of each of `keys` as a uniform number in [0, 1)."""
    samples = np.empty(len(keys))
    for b in range(len(keys)):
        samples[b] = draw_uniform(keys[b], counter)
    return samples


@kernel
def draw_categories(keys: Array, stream: int, sample_counts: Array, distribution: Categorical) -> Array:
    """Draw `sample_counts[b]` samples of `distribution` from the `stream` of `keys[b]`, concatenated over b."""
    total_count = start = 0
    for b in range(len(keys)):  # `sample_counts.sum()` would take longer to compile.
        total_count += sample_counts[b]
    samples = np.empty(total_count, np.int64)
    for b in range(len(keys)):
        stream_key = derive_key(keys[b], stream)
        for k in range(sample_counts[b]):
            samples[start + k] = invert_cdf(distribution, draw_uniform(stream_key, k))
        start += sample_counts[b]
    return samples
