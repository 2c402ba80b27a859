"""Samplers, which draw the episodes of one split of a scenario."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import compute_digest
from mar_gym.common.user_code import UserCode
from mar_gym.generators.coverage import TopologyCoverage, TraceCoverage
from mar_gym.generators.demand import Demand
from mar_gym.generators.rng import NETWORK_STREAM, SPLITS, Split, derive_episode_keys, draw_uniforms
from mar_gym.problem.delays import DelayModel, UserModel
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.problem.objective import Objective
from mar_gym.problem.padding import Padding
from mar_gym.readers.topology import TopologySource


class Provenance(NamedTuple):
    """The metadata that identifies a sampler's inputs: their digest, the topology source and the trace coverage."""

    input_digest: str  # digest of the scenario's fields and the parsed content of its files
    topology: TopologySource
    trace: TraceCoverage | None  # coverage of the split, which is the same for training and validation


@dataclass(frozen=True, eq=False)
class Sampler:
    """The generator of the episodes of one split on one network."""

    network: Network
    demand: Demand
    delay_model: DelayModel
    objective: Objective
    split: Split
    provenance: Provenance | None = None

    def episodes(self, count: int, seed: int = 0, first_index: int = 0) -> Episodes:
        """Draw `count` consecutive episodes of `seed`, starting at the episode `first_index`."""
        if seed < 0:
            raise InputError(f"seed must be >= 0, got {seed}")
        return self.draw_episodes(np.full(count, seed % 2**64, np.uint64), np.arange(first_index, first_index + count))

    def draw_episodes(self, seeds: Array, indices: Array) -> Episodes:
        """Draw episode `indices[b]` of `seeds[b]`, for each b."""
        keys = derive_episode_keys(SPLITS.index(self.split), seeds, indices)
        batch = self.demand.draw_batch(keys, self.network.edge_clouds)
        instance = Instance(self.network, batch.requests, self.delay_model, {}, None, self.objective, batch.sessions)
        return Episodes(instance, batch.starts, batch.request_counts, batch.time_s, self.dimensions)

    @cached_property
    def dimensions(self) -> ProblemDimensions:
        """The `ProblemDimensions`, which bound the request, slot, session and request type counts of an episode."""
        max_requests, max_sessions = self.demand.users.get_max_request_and_session_counts(self.requests_per_slot)
        type_count, has_costs = len(self.demand.types.names), not self.objective.is_delay_only
        has_queueing = self.network.frame_rate_hz > 0
        return ProblemDimensions(
            max_requests, self.demand.slot_count, max_sessions, type_count, has_costs, has_queueing
        )

    @property
    def requests_per_slot(self) -> int:
        """The upper bound of `demand.request_count_range`. With several slots, it bounds the mean request count."""
        return self.demand.request_count_range[1]

    @property
    def episode_requests(self) -> int:
        """The nominal request count of an episode, `requests_per_slot * demand.slot_count`."""
        return self.requests_per_slot * self.demand.slot_count

    @property
    def mean_episode_requests(self) -> int:
        """An estimate of the mean request count of an episode. Unlike `episode_requests`, it counts surges."""
        return round(self.demand.users.estimate_mean_request_count(self.requests_per_slot) * self.demand.slot_count)

    @property
    def max_request_objects(self) -> int:
        """The maximum number of objects in a request, which is the maximum of `demand.workload.object_counts`."""
        return int(self.demand.workload.object_counts.max())

    @property
    def user_models(self) -> list[UserModel]:
        """The `UserModel` instances among `delay_model` and the models of `objective.terms`."""
        models = self.delay_model, *(term.model for term in self.objective.terms)
        return [model for model in models if isinstance(model, UserModel)]

    @property
    def user_code(self) -> list[UserCode]:
        """The `UserCode` of each of `user_models` that has a source file."""
        return [model.user_code for model in self.user_models if model.user_code]

    def copy_for_agent(self) -> Sampler:
        """Return a copy for an agent, which shares only read-only arrays with this sampler."""
        return replace(self, demand=replace(self.demand, workload=copy.deepcopy(self.demand.workload)))

    @cached_property
    def fingerprint(self) -> str:
        """The digest of `provenance.input_digest`, `split`, the `user_code` fingerprints and `sample_model_outputs()`.

        It is the cache key of the episodes and their costs.
        """
        assert self.provenance is not None
        codes = [code.fingerprint for code in self.user_code]
        return compute_digest(self.provenance.input_digest, self.split, codes, *self.sample_model_outputs())

    def sample_model_outputs(self) -> list[Array]:
        """Return the outputs of `user_models` on four episodes, which identify a function that has no source file."""
        if not self.user_models:
            return []
        requests = self.episodes(4).instance.requests
        return [output for model in self.user_models for output in model(self.network, requests)]


@dataclass(frozen=True, eq=False)
class FamilySampler:
    """The generator of the episodes of one split of a family, which selects one of `samplers` for each episode."""

    samplers: tuple[Sampler, ...]
    padding: Padding  # the same for all splits
    topologies: tuple[TopologyCoverage, ...]  # the listed topologies of the training and validation splits

    @property
    def split(self) -> Split:
        """The `Split` that all of `samplers` share: "train", "validation" or "test"."""
        return self.samplers[0].split

    @property
    def largest_sampler(self) -> Sampler:
        """The element of `samplers` with the maximum `network.edge_clouds`, with ties broken by `episode_requests`."""
        return max(self.samplers, key=lambda sampler: (sampler.network.edge_clouds, sampler.episode_requests))

    def draw_sampler_indices(self, seeds: Array, indices: Array) -> Array:
        """Return the index into `samplers` for episode `indices[b]` of `seeds[b]`, for each b."""
        keys = derive_episode_keys(SPLITS.index(self.split), seeds, indices)
        return np.asarray(draw_uniforms(keys, NETWORK_STREAM) * len(self.samplers)).astype(np.int64)

    def copy_for_agent(self) -> FamilySampler:
        """Return a copy for an agent, which shares only read-only arrays with this sampler."""
        return replace(self, samplers=tuple(sampler.copy_for_agent() for sampler in self.samplers))
