"""The episodes of an evaluation or of a label set, divided into chunks that any process can load."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.spec import TrackedCode
from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import compute_digest
from mar_gym.generators.coverage import TraceCoverage
from mar_gym.generators.rng import Split
from mar_gym.problem.episodes import Episodes, get_max_dimensions
from mar_gym.problem.instance import Instance
from mar_gym.problem.instance_io import serialize_instance
from mar_gym.problem.padding import Padding
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.world import Family, World
from mar_gym.simulator.memory import EpisodeSource, estimate_episode_bytes
from mar_gym.solvers.estimates import estimate_episode_count

type EpisodeLoader = Callable[[], Episodes]

_CHUNK_EPISODES = 512
_CHUNK_BYTES = 16_000_000
_CHUNK_SOLVER_S = 0.5


@dataclass(frozen=True)
class EpisodeGroup:
    """Consecutive episodes of a set that have the same network and objective."""

    context: Context
    first_index: int  # The index of its first episode in the set.
    episode_count: int
    make_loader: Callable[[int, int], EpisodeLoader]  # Takes a start index in the group, and an episode count.
    largest_source: EpisodeSource
    type_names: tuple[str, ...]
    has_outages: bool
    trace: TraceCoverage | None  # The part of a trace that the episodes come from.

    @classmethod
    def from_world(
        cls, world: World, split: Split, first_index: int, episode_count: int, seed: int, padding: Padding | None
    ) -> EpisodeGroup:
        """Return the group of `episode_count` episodes of `split` and `seed` on the single network of `world`.

        The episodes start at `first_index`, and `padding` is stored in the group's context.
        """
        sampler = world.samplers[split]
        return cls(
            replace(Context.from_world(world), padding=padding),
            first_index,
            episode_count,
            lambda start, size: functools.partial(sampler.episodes, size, seed, first_index + start),
            largest_source=sampler,
            type_names=sampler.demand.types.names,
            has_outages=sampler.demand.outages.failure_probability > 0,
            trace=sampler.provenance and sampler.provenance.trace,
        )

    @classmethod
    def from_instances(cls, instances: Sequence[Instance], first_index: int, world: World | None) -> EpisodeGroup:
        """Return the group of `instances`, which must have the same model and start at `first_index` in the set.

        Its context uses the training sampler of `world` if `world` has the same network, delays and objective.
        """
        example, dimensions = instances[0], get_max_dimensions(instances)
        context = Context(example.network, example.delays.between_ms, None, dimensions)
        if world and _has_same_model(example, world.instance(split="train")):
            dimensions = dimensions.compute_fieldwise_max(world.dimensions)
            context = replace(Context.from_world(world), dimensions=dimensions)
        # The first slot is excluded, because it may begin before the records of its users do.
        slot_s = (world.scenario if world else Scenario()).slot_s
        spans_s = [
            (instance.time_s + slot_s, instance.time_s + slot_s * instance.slot_count)
            for instance in instances
            if instance.time_s is not None
        ]
        return cls(
            context,
            first_index,
            len(instances),
            lambda start, size: functools.partial(Episodes.from_instances, instances[start : start + size], dimensions),
            largest_source=max(instances, key=lambda instance: len(instance.requests)),
            type_names=example.requests.type_names,
            has_outages=any(instance.sessions.down.any() for instance in instances if instance.sessions),
            trace=TraceCoverage(np.array(spans_s)) if spans_s else None,
        )

    def iter_chunk_ranges(self, uses_solver: bool) -> Iterator[tuple[int, int]]:
        """Yield the start index and the episode count of each chunk. Chunks are smaller if `uses_solver` is true.

        The chunks depend only on the problem, so that the number of workers cannot change a result.
        """
        # Long episodes get more memory. With a fixed limit, the run time would be quadratic in the slot count.
        max_bytes = _CHUNK_BYTES * min(max(self.context.dimensions.slot_count // 40, 1), 16)
        size = min(max(max_bytes // estimate_episode_bytes(self.largest_source), 1), _CHUNK_EPISODES)
        if uses_solver:
            size = min(size, estimate_episode_count(self.largest_source, _CHUNK_SOLVER_S, 1, 250))
        for start in range(0, self.episode_count, size):
            yield start, min(size, self.episode_count - start)


class NetworkSummary(NamedTuple):
    """One network of a family, and its episode count. The field names are keys of `summary.json`."""

    topology: str
    routers: int
    edge_clouds: int
    load: float
    episodes: int

    @classmethod
    def from_world(cls, world: World, episode_count: int) -> NetworkSummary:
        """Return the summary of the family member `world`, which is evaluated on `episode_count` episodes."""
        network = world.network
        return cls(
            world.scenario.topology, network.topology.routers, network.edge_clouds, world.load_factor, episode_count
        )


@dataclass(frozen=True)
class ModelFeatures:
    """The optional parts of the model that an episode set uses. They determine which metrics are defined."""

    has_costs: bool  # Whether the cost differs from the delay.
    has_slots: bool
    has_outages: bool
    has_transmission: bool  # Whether a payload crosses links with a bandwidth.
    has_queueing: bool
    has_link_queueing: bool
    frame_sizes: tuple[int, ...]
    term_names: tuple[str, ...]
    type_names: tuple[str, ...]
    networks: tuple[NetworkSummary, ...] = ()  # The networks of a family, in episode order.

    @classmethod
    def from_groups(cls, groups: Sequence[EpisodeGroup]) -> ModelFeatures:
        """Return the union of the model features that `groups` use."""
        objectives = [group.largest_source.objective for group in groups]
        networks = [group.context.network for group in groups]
        has_slots = any(group.largest_source.dimensions.slot_count > 1 for group in groups)
        return cls(
            has_costs=has_slots or not all(objective.is_delay_only for objective in objectives),
            has_slots=has_slots,
            has_outages=has_slots and any(group.has_outages for group in groups),
            has_transmission=any(network.has_transmission for network in networks),
            has_queueing=any(network.frame_rate_hz for network in networks),
            has_link_queueing=any(network.frame_rate_hz and network.directed_links for network in networks),
            frame_sizes=tuple(sorted({frame.pixels for objective in objectives for frame in objective.frames})),
            term_names=tuple(dict.fromkeys(term.name for objective in objectives for term in objective.terms)),
            type_names=tuple(dict.fromkeys(name for group in groups for name in group.type_names)),
        )


@dataclass(frozen=True)
class EpisodeSet:
    """A reproducible sequence of episodes, which are loaded on demand."""

    groups: Sequence[EpisodeGroup]
    seed: int  # It also seeds the agents.
    fingerprint: str
    features: ModelFeatures
    user_code: Sequence[TrackedCode] = ()  # The user's delay and cost models.
    instance_indices: Sequence[int] = ()  # For `from_instances`, the index in `instances` of each episode.

    @classmethod
    def from_world(
        cls, world: World, split: Split, episode_count: int, seed: int, padding: Padding | None = None
    ) -> EpisodeSet:
        """Return the set of the first `episode_count` episodes of `split` and `seed` in `world`.

        A family's episodes are divided evenly among its networks. `padding` overrides that of `world`.
        """
        members = world.members(split)
        _check_seed(seed)
        if episode_count < 1:
            raise InputError(f"episodes must be >= 1, got {episode_count}")
        if episode_count < len(members):
            raise InputError(f"episodes must be >= the family's network count {len(members)}, got {episode_count}")
        group_sizes = [len(range(index, episode_count, len(members))) for index in range(len(members))]
        groups = [
            EpisodeGroup.from_world(member, split, sum(group_sizes[:index]), size, seed, padding or world.padding)
            for index, (member, size) in enumerate(zip(members, group_sizes, strict=True))
        ]
        request_count = sum(group.episode_count * group.largest_source.mean_episode_requests for group in groups)
        limits.check_limit("episodes × requests", request_count, limits.MAX_EVALUATED_REQUESTS)
        fingerprint = compute_digest(world.compute_fingerprint(split), seed)
        features = ModelFeatures.from_groups(groups)
        if isinstance(world, Family):
            fingerprint = compute_digest(fingerprint, group_sizes, astuple(world.padding))
            features = replace(
                features, networks=tuple(map(NetworkSummary.from_world, members, group_sizes, strict=True))
            )
        return cls(groups, seed, fingerprint, features, world.user_code)

    @classmethod
    def from_instances(cls, instances: Sequence[Instance], seed: int, world: World | None = None) -> EpisodeSet:
        """Return the set of `instances`, grouped by model, with `seed` as the seed of the agents.

        A group that has the same model as `world` uses the training sampler of `world` as its `context.demand`.
        """
        _check_seed(seed)
        if not instances:
            raise InputError("instances must contain at least one instance, got an empty sequence")
        instances = [instance.validate() for instance in instances]
        indices_by_model: dict[str, list[int]] = {}
        for index, instance in enumerate(instances):
            indices_by_model.setdefault(_hash_network_and_objective(instance), []).append(index)
        groups, instance_indices = [], list[int]()
        for indices in indices_by_model.values():
            members = [instances[index] for index in indices]
            groups.append(EpisodeGroup.from_instances(members, len(instance_indices), world))
            instance_indices += indices
        demands = [group.context.demand and group.context.demand.fingerprint for group in groups]
        fingerprint = compute_digest(demands, seed, *map(compute_digest, map(serialize_instance, instances)))
        user_code = world.samplers["train"].user_code if world else ()
        return cls(groups, seed, fingerprint, ModelFeatures.from_groups(groups), user_code, instance_indices)

    @property
    def group_with_max_slot_count(self) -> EpisodeGroup:
        """The element of `groups` with the maximum `context.dimensions.slot_count`."""
        return max(self.groups, key=lambda group: group.context.dimensions.slot_count)

    @property
    def has_demand(self) -> bool:
        """Whether every group has a `context.demand` from which an agent can sample training episodes."""
        return all(group.context.demand is not None for group in self.groups)

    def remove_outages(self) -> EpisodeSet:
        """Return the same episodes with every edge cloud up in every slot. The agents' contexts are unchanged."""
        groups = [
            replace(group, make_loader=functools.partial(_make_loader_without_outages, group)) for group in self.groups
        ]
        return replace(self, groups=groups, fingerprint=compute_digest(self.fingerprint, "without outages"))

    def iter_chunks(self) -> Iterator[Episodes]:
        """Load and yield the episodes in order, one chunk at a time."""
        for group in self.groups:
            for start, episode_count in group.iter_chunk_ranges(uses_solver=False):
                yield group.make_loader(start, episode_count)()

    def __len__(self) -> int:
        return sum(group.episode_count for group in self.groups)


def _make_loader_without_outages(group: EpisodeGroup, start: int, episode_count: int) -> EpisodeLoader:
    return functools.partial(_load_without_outages, group.make_loader(start, episode_count))


def _load_without_outages(load_episodes: EpisodeLoader) -> Episodes:
    episodes = load_episodes()
    if (sessions := episodes.instance.sessions) is None:
        return episodes
    sessions = sessions._replace(down=np.zeros_like(sessions.down))
    return replace(episodes, instance=replace(episodes.instance, sessions=sessions))


def _check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be >= 0 and < 2**63, got {seed}")


def _hash_network_and_objective(instance: Instance) -> str:
    """Return a digest of the network, delays and objective of `instance`. Equal digests allow batching."""
    parts = instance.network.layout_digest, _hash_model_parameters(instance), instance.mobility_views
    return compute_digest(*parts, *_list_inter_ec_delay_tables(instance))


def _has_same_model(first: Instance, second: Instance) -> bool:
    """Return whether `first` and `second` have the same model, within a tolerance for rounding differences of CPUs."""
    if not (
        _hash_model_parameters(first) == _hash_model_parameters(second)
        and first.network.has_same_layout(second.network)
    ):
        return False
    return np.allclose(_list_inter_ec_delay_tables(first), _list_inter_ec_delay_tables(second), rtol=1e-9, atol=1e-9)


def _hash_model_parameters(instance: Instance) -> str:
    """Return a digest of the objective, the request types, the capacities and the traffic parameters of `instance`."""
    has_slots, network = instance.slot_count > 1, instance.network
    objective = replace(instance.objective, deadline_ms=0)
    if not has_slots:
        objective = replace(objective, migration_ms=0, migration_ms_per_mb=0, migration_matrix=None)
    return compute_digest(
        has_slots, objective.to_json_values(), instance.requests.type_names, *network.list_parameters()
    )


def _list_inter_ec_delay_tables(instance: Instance) -> list[Array]:
    return [instance.select_episode_rows(slice(1)).get_cost_table(name).between_ms for name in instance.table_names]
