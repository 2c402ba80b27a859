"""Expansion of a family into one scenario for each of its networks."""

import fnmatch
import glob
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mar_gym.common.errors import InputError
from mar_gym.generators.coverage import REFERENCE_DELAYS, TopologyCoverage, group_topology_versions
from mar_gym.generators.rng import SPLITS, Split
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.readers.topology import list_topohub_names, read_topology
from mar_gym.scenarios.config import FAMILY_RANGE_TARGETS, FamilySettings, Scenario
from mar_gym.scenarios.loader import load_scenario, resolve_scenario

_HOLDOUT_FRACTION = 0.2  # of the topologies for the test split, and then of the remainder for validation
_DEFAULT_TRAINING_NETWORKS = 100
_DEFAULT_HOLDOUT_NETWORKS = 20
_INVARIANT_FIELDS = {"slots", "network_seed", "topologies", "test_topologies", "variants", "networks", "test_networks"}
_RANGE_NAMES = "routers", "span_km", "unevenness", *FAMILY_RANGE_TARGETS  # in the order of their random numbers
_PRIMARY_RANGE_COUNT = _RANGE_NAMES.index("load") + 1  # The later ranges use a child generator, which keeps the seeds.


class ListedTopology(NamedTuple):
    """A topology that a family lists by name, built with `REFERENCE_DELAYS`."""

    name: str
    parsed: NamedTopology
    coverage: TopologyCoverage


def split_topologies(scenario: Scenario, family: FamilySettings) -> dict[Split, list[ListedTopology]]:
    """Partition the topologies of `family`, read with the settings of `scenario`, into the splits.

    All versions of a network are in the same split. A split without topologies uses random networks.
    """
    test_by_digest, by_digest = (
        _read_topologies_by_digest(scenario, "test_topologies"),
        _read_topologies_by_digest(scenario, "topologies"),
    )
    test = list(test_by_digest.values())
    # The order depends only on the content, so that neither the list order nor a seed changes the partition.
    candidates = [by_digest[digest] for digest in sorted(by_digest.keys() - test_by_digest.keys())]
    group_indices = group_topology_versions([topology.coverage for topology in test + candidates])
    groups: dict[int, list[ListedTopology]] = defaultdict(list)
    for topology, group_index in zip(test + candidates, group_indices, strict=True):
        if group_index not in group_indices[: len(test)]:
            groups[group_index].append(topology)
    required_count = 2 if test else 3
    if family.topologies and len(groups) < required_count:
        raise InputError(
            f"scenario: family.topologies must have at least {required_count} distinct topologies that are not in "
            f"test_topologies, got {len(groups)}: the splits are disjoint, and versions of a network count as one"
        )
    test = test or sorted(_pop_holdout_topologies(groups), key=lambda topology: topology.name)
    validation = _pop_holdout_topologies(groups)
    train = [topology for group in groups.values() for topology in group]
    return {"train": train, "validation": validation, "test": test}


def _pop_holdout_topologies(groups: dict[int, list[ListedTopology]]) -> list[ListedTopology]:
    """Remove the last `_HOLDOUT_FRACTION` of the entries of `groups`, at least one, and return their topologies."""
    group_count = max(round(len(groups) * _HOLDOUT_FRACTION), 1) if groups else 0
    return [topology for _ in range(group_count) for topology in groups.popitem()[1]]


def _read_topologies_by_digest(scenario: Scenario, field: str) -> dict[str, ListedTopology]:
    """Read the topologies in the family setting `field`, and return them by their isomorphism digest."""
    topologies: dict[str, ListedTopology] = {}
    for pattern in getattr(scenario.family, field):
        names = [pattern]
        if set(pattern) & set("*?[") and not Path(pattern).is_file():
            paths = sorted(glob.glob(str(Path(pattern).expanduser())))  # noqa: PTH207
            names = paths or fnmatch.filter(list_topohub_names(), pattern)
        if not names:
            raise InputError(f"scenario: family.{field}: no file and no topohub network matches {pattern!r}")
        for name in names:
            columns = scenario.get_columns("topology_columns")
            source = read_topology(name, columns, scenario.coordinates, bool(scenario.payload_kb))
            parsed = source.build_topology(*REFERENCE_DELAYS)
            coverage = TopologyCoverage.from_topology(parsed.topology)
            topologies.setdefault(coverage.isomorphism_digest, ListedTopology(name, parsed, coverage))
    return topologies


def load_variants(scenario: Scenario, family: FamilySettings) -> list[Scenario]:
    """Apply each variant of `family` to `scenario`. Without variants, return only `scenario`."""
    variants = []
    for index, fields in enumerate(family.variants):
        prefix, ranges = f"scenario: family.variants[{index}]", fields.get("family") or {}
        names = {*fields, *ranges} if isinstance(ranges, dict) else set(fields)
        if invariant := names & _INVARIANT_FIELDS:
            raise InputError(f"{prefix}: {min(invariant)} must be the same for the whole family")
        try:
            variants.append(load_scenario(scenario, **fields | {"family": ranges}))
        except InputError as error:
            raise InputError(f"{prefix}: {str(error).removeprefix('scenario: ')}") from None
    return variants or [scenario]


def find_used_fields(topologies: Mapping[Split, list[ListedTopology]], variants: Sequence[Scenario]) -> set[str]:
    """Return the scenario fields that affect any of the listed `topologies` or the random networks of `variants`."""
    used = {name for listed in topologies.values() for topology in listed for name in topology.parsed.used_fields}
    if not all(topologies.values()):  # some split uses random networks
        used |= {"link_ms", "link_mbps"}
        if any(variant.family and variant.family.span_km[1] for variant in variants):
            used.add("ms_per_km")
    return used


def draw_member_scenarios(
    family: FamilySettings, variants: Sequence[Scenario], topologies: Sequence[ListedTopology], split: Split
) -> list[Scenario]:
    """Draw one scenario for each network in `split` of `family`, using `variants` and `topologies` round-robin."""
    requested_count = {"train": family.networks, "validation": None, "test": family.test_networks}[split]
    if requested_count and requested_count < len(variants):
        raise InputError(
            f"scenario: family: the {split} split must have at least one network for each of the {len(variants)} "
            f"variants, got {requested_count}"
        )
    default_count = len(topologies) or _DEFAULT_HOLDOUT_NETWORKS
    if split == "train":
        default_count = max(len(topologies), _DEFAULT_TRAINING_NETWORKS)
    # The variants shift by one after each period, so that each variant is paired with each topology.
    period = math.lcm(len(topologies), len(variants))
    members = []
    for index in range(requested_count or max(default_count, len(variants))):
        shift = index // period if topologies else 0
        variant = variants[(index + shift) % len(variants)]
        rng = np.random.default_rng([variant.network_seed, SPLITS.index(split), index])
        members.append(_draw_member_scenario(variant, topologies[index % len(topologies)] if topologies else None, rng))
    return members


def _draw_member_scenario(scenario: Scenario, listed: ListedTopology | None, rng: np.random.Generator) -> Scenario:
    """Draw a value from each family range of `scenario`, and a random topology if `listed` is None."""
    family = scenario.family
    assert family is not None
    # Each range has a separate random number, so that a sweep of one range does not change the other values.
    uniforms = *rng.random(_PRIMARY_RANGE_COUNT), *rng.spawn(1)[0].random(len(_RANGE_NAMES) - _PRIMARY_RANGE_COUNT)
    quantiles = dict(zip(_RANGE_NAMES, uniforms, strict=True))
    values = {
        name: _compute_uniform_quantile(bounds, quantiles[name])
        for name in _RANGE_NAMES
        if (bounds := getattr(family, name))
    }
    seed = int(rng.integers(2**62))
    router_count = listed.parsed.topology.routers if listed else int(values["routers"])
    if family.edge_clouds:
        low, high = family.edge_clouds
        values["edge_clouds"] = _compute_uniform_quantile(
            (low, max(min(high, router_count), low)), quantiles["edge_clouds"]
        )

    fields: dict[str, object] = {name: values[name] for name in FAMILY_RANGE_TARGETS if name in values}
    fields["topology"] = listed.name if listed else f"random:{router_count}:{values['span_km']}km:{seed}"
    if fields.pop("load", None):
        assert isinstance(scenario.edge_clouds, int)
        total_units = values.get("edge_clouds", scenario.edge_clouds) * values.get("units", scenario.units)
        fields["requests"] = max(round(values["load"] * total_units / 2), 1)
    if values["unevenness"]:
        log_weights = values["unevenness"] * np.clip(rng.standard_normal(router_count), -2, 2)
        get_name = listed.parsed.topology.get_router_name if listed else str
        # `np.exp` differs between CPUs in the last bit, and `math.exp` does not.
        fields["hot_spots"] = {get_name(router): math.exp(value) for router, value in enumerate(log_weights)}
    return resolve_scenario(scenario, fields | {"family": None, "network_seed": seed}).scenario


def _compute_uniform_quantile(bounds: tuple[float, float], quantile: float) -> float:
    """Return the `quantile` of the uniform distribution on `bounds`, which is discrete if they are integers."""
    low, high = bounds
    if isinstance(low, int):
        return low + int(quantile * (high - low + 1))
    return float(low + quantile * (high - low))
