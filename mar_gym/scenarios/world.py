"""The `World` classes, which contain the parsed input files, the networks and the episode samplers of a scenario."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import override

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import compute_digest
from mar_gym.common.user_code import UserCode
from mar_gym.generators.rng import SPLITS, Split
from mar_gym.generators.sampler import FamilySampler, Sampler
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.problem.padding import Padding
from mar_gym.readers.topology import read_topology
from mar_gym.scenarios.builder import build_population, build_samplers
from mar_gym.scenarios.config import FamilySettings, Scenario
from mar_gym.scenarios.family import draw_member_scenarios, find_used_fields, load_variants, split_topologies
from mar_gym.scenarios.ineffective_fields import find_unused_topology_fields, find_variant_overrides
from mar_gym.scenarios.loader import filter_reasons_by_field, reject_ineffective_fields, resolve_scenario
from mar_gym.scenarios.network_builder import build_network

log = logging.getLogger(__name__)

_SINGLE_NETWORK_ERROR = (
    "this operation requires a single network, but the scenario is a family: use a scenario without `family`, "
    "or in Python an element of world.members(split)"
)


@dataclass(eq=False)
class World(ABC):
    """A scenario with its networks and episode samplers. Create one with `make_world`.

    Every function that takes a `ScenarioLike` argument accepts a `World`.

    Attributes:
        scenario: The resolved scenario fields.
        notes: The informational messages of the file readers.
        warnings: The messages of the file readers about dropped input.
        unused_fields: The reason for each scenario field that has no effect on the networks that were built.
        working_directory: The directory against which the relative paths of `scenario` were resolved.
    """

    scenario: Scenario
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    unused_fields: Mapping[str, str]
    working_directory: Path = field(default_factory=Path.cwd)

    @property
    def samplers(self) -> Mapping[Split, Sampler]:
        """The episode sampler of each split. Raises `InputError` for a family."""
        raise InputError(_SINGLE_NETWORK_ERROR)

    @property
    def source_weights(self) -> Array:
        """The [N] weights of the routers as request sources in training. Raises `InputError` for a family."""
        raise InputError(_SINGLE_NETWORK_ERROR)

    @property
    def network(self) -> Network:
        """The `Network` that all splits share. Raises `InputError` for a family."""
        return self.samplers["train"].network

    @property
    def load_factor(self) -> float:
        """The ratio of requested units, `2 * mean(scenario.requests)`, to available units, `network.units.sum()`.

        Raises `InputError` for a family.
        """
        return float(2 * np.mean(self.scenario.requests) / max(self.network.units.sum(), 1))

    @cached_property
    def padding(self) -> Padding | None:
        """The `Padding` with the common array sizes of all networks of a family, or None for a single network."""
        return None

    @property
    def dimensions(self) -> ProblemDimensions:
        """The `ProblemDimensions` of `padding` for a family, and otherwise those of `samplers["train"]`."""
        return (self.padding or self.samplers["train"]).dimensions

    @property
    def user_code(self) -> list[UserCode]:
        """The `UserCode` of the training samplers' delay and cost models, deduplicated by `fingerprint`."""
        samplers = self.list_samplers("train")
        return list({code.fingerprint: code for sampler in samplers for code in sampler.user_code}.values())

    @abstractmethod
    def members(self, split: Split) -> Sequence[World]:
        """Return one world for each network of `split`, which is "train", "validation" or "test"."""

    @abstractmethod
    def get_episode_source(self, split: Split) -> Sampler | FamilySampler:
        """Return the sampler that draws the episodes of `split` on all of its networks."""

    def list_samplers(self, split: Split) -> list[Sampler]:
        """Return one sampler for each network of `split`."""
        return [member.samplers[split] for member in self.members(split)]

    def instance(self, index: int = 0, seed: int = 0, split: Split = "test") -> Instance:
        """Return the episode `index` of `seed` in `split` as an `Instance`. Raise `InputError` for a family."""
        return self.samplers[split].episodes(1, seed, index)[0]

    def compute_fingerprint(self, split: Split) -> str:
        """Return the digest of the `fingerprint` values of all samplers of `split`."""
        return compute_digest([sampler.fingerprint for sampler in self.list_samplers(split)])


class SingleNetworkWorld(World):
    """A world whose episodes all use the same network."""

    def __init__(self, scenario: Scenario) -> None:
        columns = scenario.get_columns("topology_columns")
        source = read_topology(scenario.topology, columns, scenario.coordinates, bool(scenario.payload_kb))
        topology = source.build_topology(scenario.link_ms, scenario.ms_per_km)
        population = build_population(scenario, topology)
        notes, warnings = topology.notes + population.notes, topology.warnings + population.warnings
        super().__init__(scenario, notes, warnings, find_unused_topology_fields(topology.used_fields))
        network = build_network(scenario, topology, population.source_weights)
        if network.payload_kb and not network.has_transmission:
            self.unused_fields = {**self.unused_fields, "payload_kb": "because no link has a bandwidth (see link_mbps)"}
        self._samplers = build_samplers(scenario, source, network, population)
        self._source_weights = population.source_weights

    @property
    @override
    def samplers(self) -> Mapping[Split, Sampler]:
        return self._samplers

    @property
    @override
    def source_weights(self) -> Array:
        return self._source_weights

    @override
    def members(self, split: Split) -> Sequence[World]:
        return [self]

    @override
    def get_episode_source(self, split: Split) -> Sampler:
        return self._samplers[split]


class Family(World):
    """A world that draws the network of each episode. The networks of a split are built on first use."""

    def __init__(self, scenario: Scenario, family: FamilySettings) -> None:
        topologies, variants = split_topologies(scenario, family), load_variants(scenario, family)
        listed = [topology for split in SPLITS for topology in topologies[split]]
        warnings = tuple(f"{topology.name}: {text}" for topology in listed for text in topology.parsed.warnings)
        unused_fields = find_unused_topology_fields(find_used_fields(topologies, variants))
        unused_fields |= {
            f"family.{name}": reason for name, reason in unused_fields.items() if getattr(family, name, None)
        }
        super().__init__(scenario, (), warnings, unused_fields | find_variant_overrides(family, variants))
        self._training_coverage = tuple(entry.coverage for entry in topologies["train"] + topologies["validation"])
        self._scenarios = {split: draw_member_scenarios(family, variants, topologies[split], split) for split in SPLITS}
        self._members: dict[Split, list[World]] = {}

    @cached_property
    @override
    def padding(self) -> Padding:
        samplers = [sampler for split in SPLITS for sampler in self.list_samplers(split)]
        networks = [sampler.network for sampler in samplers]
        return Padding.from_networks(networks, [sampler.dimensions for sampler in samplers])

    @override
    def members(self, split: Split) -> Sequence[World]:
        if split not in self._members:
            self._members[split] = [SingleNetworkWorld(scenario) for scenario in self._scenarios[split]]
        return self._members[split]

    @override
    def get_episode_source(self, split: Split) -> FamilySampler:
        return FamilySampler(tuple(self.list_samplers(split)), self.padding, self._training_coverage)


type ScenarioLike = str | PathLike[str] | Scenario | World


def make_world(scenario: ScenarioLike = "paper", /, **fields: object) -> World:
    """Read the files of a scenario, and build its network and its episode samplers.

    Args:
        scenario: A preset name, the path of a TOML file, a `Scenario` or a `World`.
        **fields: Scenario fields that override those of `scenario`.

    Returns:
        The built scenario. A `World` without `fields` is returned unchanged.

    Raises:
        InputError: If a field or a file is invalid, or a field has no effect.
    """
    world, ineffective = resolve_world(scenario, fields)
    reject_ineffective_fields(ineffective)
    return world


def resolve_world(scenario: ScenarioLike, fields: Mapping[str, object]) -> tuple[World, dict[str, str]]:
    """Return the world of `scenario` with the overrides `fields`, and the reason for each ineffective field."""
    if isinstance(scenario, World):
        if not fields:
            return scenario, {}
        resolved, changed, ineffective = resolve_scenario(scenario.scenario, fields)
        changed = changed.intersection(fields)
    else:
        resolved, changed, ineffective = resolve_scenario(scenario, fields)
    world = Family(resolved, resolved.family) if resolved.family else SingleNetworkWorld(resolved)
    for note in world.notes:
        log.info(note)
    for warning in world.warnings:
        log.warning(warning)
    return world, ineffective | filter_reasons_by_field(world.unused_fields, changed)
