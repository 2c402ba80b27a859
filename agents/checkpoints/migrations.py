"""Support for the files of earlier releases: checkpoint metadata, version 1 features, and resume keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.heuristics.pricing import get_cache_block_kb
from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.common.serialization import compute_digest
from mar_gym.generators.random_walk import RandomWalkUsers
from mar_gym.generators.sampler import Sampler
from mar_gym.generators.trace_replay import TraceSessions, TraceUsers
from mar_gym.generators.users import UserGenerator
from mar_gym.simulator.observation_schema import Observations

_VERSION_1_FEATURE_COUNT = 16
_KEYS_EXCLUDED_FROM_LEGACY_KEY = (
    "trained_on",
    "topologies",
    "slots",
    "request_types",
    "has_queueing",
    "scenario",
    "versions",
)


def migrate_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the checkpoint `metadata` with defaults for the keys that earlier releases did not store."""
    migrated = {"request_types": None, "has_queueing": False, **metadata}
    if "source" not in migrated and "slots" not in migrated:
        migrated |= {"slots": 1, "has_version_1_features": True}
    if migrated["agent"] == "lstm-plus" and migrated.get("slots") == 1:
        migrated["settings"] = {"recurrent": True, "layers": 1, **metadata["settings"]}
    return migrated


def has_version_1_features(metadata: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint with the migrated `metadata` requires `Version1FeatureExtractor`."""
    return "has_version_1_features" in metadata


class Version1FeatureExtractor:
    """The feature extractor for version 1 checkpoints. It has a fixed scale, and ignores `statistics` and the cloud."""

    feature_count = _VERSION_1_FEATURE_COUNT
    scale_ms = 4.0

    def __init__(self, context: Context, statistics: object = None) -> None:
        network = context.network
        # Each EC weights the other ECs by 1/2, 1/4, ... in ascending order of delay.
        rank = np.where(np.eye(network.edge_clouds), -1, network.between_ms).argsort(kind="stable").argsort()
        self.neighbor_weights = np.where(rank > 0, 0.5**rank, 0)
        self._cache_blocks = network.cache_kb / get_cache_block_kb(network)

    def __call__(self, observations: Observations) -> tuple[Array, Array, Array, Array]:
        """Return the fields of `PriceInputs` for a batch of `observations`."""
        columns = [observations[name] for name in ("requests_left", "free_units", "compute_delay", "storage_delay")]
        columns += [observations[name] * self._cache_blocks for name in ("free_cache", "cache_needed")]
        features = _compute_version_1_features(*columns)
        return features, np.zeros_like(features[..., :3]), observations["regret"], np.full((len(features), 1), np.inf)


@kernel
def _compute_version_1_features(
    requests_left: Array, free_units: Array, compute: Array, storage: Array, free_blocks: Array, needed_blocks: Array
) -> Array:
    episode_count, ec_count = free_units.shape
    features = np.empty((episode_count, ec_count, _VERSION_1_FEATURE_COUNT), np.float32)
    for b in range(episode_count):
        demand = 2.0 * max(requests_left[b], 1)
        ec_demand, supply = demand / ec_count, free_units[b].sum()
        log_ratio, slack = np.log((supply + 1) / (demand + 1)), np.tanh((supply - demand) / (2 * np.sqrt(demand)))
        global_features = min(2 * log_ratio, 3.0), slack, 2 / demand, np.log(demand) / 2 - 1.5
        min_compute, min_storage = compute[b].min(), storage[b].min()
        for ec in range(ec_count):
            units = free_units[b, ec]
            ec_log_ratio = min(np.log((units + 1) / (ec_demand + 1)), 3.0)
            ec_slack = np.tanh((units - ec_demand) / (2 * np.sqrt(ec_demand + 1)))
            capacity = ec_log_ratio, ec_slack, min(units / demand, 1.5)
            last_units = 1.0 * (units == 0), 1.0 * (units == 1), 1.0 * (units == 2), 1.0 * (units % 2) / (1 + units / 8)
            cache = min(np.log((free_blocks[b, ec] + 1) / (ec_demand + 1)), 2.0), 2 / (free_blocks[b, ec] + 1)
            extra_delay = np.tanh(compute[b, ec] - min_compute), np.tanh(storage[b, ec] - min_storage)
            cache_demand = (needed_blocks[b, ec] / 4.0,)
            features[b, ec] = capacity + last_units + global_features + cache + extra_delay + cache_demand
    return features


def compute_legacy_resume_key(metadata: Mapping[str, Any], samplers: Sequence[Sampler], labels_digest: str) -> str:
    """Return the key that releases before 0.3.0 derived from `metadata`, `samplers` and `labels_digest`.

    It hashes computed floats, so it matches only on the CPU model that wrote the resume file.
    """
    legacy_metadata = {key: value for key, value in metadata.items() if key not in _KEYS_EXCLUDED_FROM_LEGACY_KEY}
    return compute_digest(legacy_metadata, *map(_compute_legacy_fingerprint, samplers), labels_digest)


def _compute_legacy_fingerprint(sampler: Sampler) -> str:
    demand, objective = sampler.demand, sampler.objective
    work, mobility = demand.workload, demand.users.mobility
    parts: list[object] = [sampler.network.fingerprint, sampler.split, demand.request_count_range]
    parts += [work.compute_mcycles.ravel().tolist(), work.storage_mcycles.ravel().tolist(), work.storage_mcycles_per_kb]
    parts += [
        work.object_counts.ravel().tolist(),
        work.object_kb,
        work.popularity,
        *_list_user_fingerprint_parts(demand.users),
    ]
    parts += [mobility.source, mobility.moves.indices.astype(np.int64), mobility.moves.data]
    parts += [demand.types] if demand.types.names else []
    parts += [demand.outages] if demand.outages.failure_probability else []
    parts += [code.fingerprint for code in sampler.user_code] or [""]
    parts += sampler.sample_model_outputs()
    parts += [] if objective.is_delay_only and demand.slot_count == 1 else [objective.to_json_values()]
    return compute_digest(*parts)


def _list_user_fingerprint_parts(users: UserGenerator) -> list[object]:
    if isinstance(users, RandomWalkUsers):
        parts: list[object] = [users.arrivals.link_distribution.cumulative]
        parts += [users.slot_count, users.arrivals.end_probability] if users.slot_count > 1 else []
        return parts + ([users.walk.prediction_error] if users.walk.prediction_error else [])
    assert isinstance(users, TraceUsers)
    parts = [users.slot_time_s, users.slot_start, users.pattern, users.moved_to]
    return parts + ([users.session, users.first_slots, users.slot_count] if isinstance(users, TraceSessions) else [])
