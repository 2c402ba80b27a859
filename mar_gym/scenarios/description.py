"""The text output of `mar-gym scenario show` and `mar-gym scenario init`."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
import tomlkit

from mar_gym.common.atomic_output import write_output_file
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.generators.rng import SPLITS
from mar_gym.problem.network import Network
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.expected_utilization import draw_sample_episodes, estimate_utilization
from mar_gym.scenarios.loader import load_scenario, serialize_scenario
from mar_gym.scenarios.presets import PRESETS
from mar_gym.scenarios.world import ScenarioLike, World, make_world

_UTILIZATION_NOTES = (
    "expected utilization in training, without the limits of units and caches, under two placements:",
    "nearest runs each request on its nearest EC, and balanced divides the work to minimise the maximum",
)
_EXAMPLE_VALUES = {
    "cores": [4, 8],
    "family": {"topologies": ["topozoo/*"], "edge_clouds": [4, 12], "load": [0.5, 0.95]},
    "topology_columns": {"delay": "weight"},
    "coordinates": "metres",
    "gateway": 7,
    "time_format": "%d/%m/%Y %H:%M:%S",
    "time_zone": "Europe/Paris",
    "hot_spots": {"12": 5.0},
    "users": "positions.csv",
    "trace": "users.csv",
    "trace_columns": {"user": "taxi", "site": "cell"},
    "link_mbps": 400,
    "costs": {"energy": {"model": "my_model.py:energy", "weight": 0.5}},
    "migration_model": "my_model.py:migration",
    "daily_profile": [0.5, 1.5, 1.0],
    "delay_model": "my_model.py:delays",
}


def describe_scenario(scenario: ScenarioLike) -> str:
    """Return the resolved fields of a scenario as TOML, with its networks and their load in comments.

    Args:
        scenario: A preset name, the path of a TOML file, a `Scenario` or a `World`.
    """
    world = make_world(scenario)
    lines = _describe_family(world) if world.scenario.family else _describe_network(world)
    comments = "".join(f"# {' '.join(line.split())}\n" for line in lines)
    return f"{format_toml(serialize_scenario(world.scenario))}\n{comments}"


def _describe_family(world: World) -> list[str]:
    network_counts = ", ".join(f"{len(world.members(split)):,} for {split}" for split in SPLITS)
    lines = [f"networks: {network_counts}"]
    if any(member.network.frame_rate_hz for member in world.members("test")):
        lines += _UTILIZATION_NOTES
    for member in world.members("test"):
        lines.append(
            f"test network {member.scenario.topology}: {member.network.topology.routers:,} routers, "
            f"{member.network.edge_clouds} ECs, {member.scenario.requests[1]:,} requests, load {member.load_factor:.0%}"
        )
        lines += [f"- {line}" for line in (*_describe_traffic(member.network), *_describe_utilization(member))]
    return lines


def _describe_network(world: World) -> list[str]:
    network, topology = world.network, world.network.topology
    lines = [f"{topology.routers:,} routers, {topology.graph.nnz // 2:,} links", *world.notes, *world.warnings]
    lines += [
        f"EC {ec} at {topology.get_router_name(router)!r}: {network.units[ec]} units, "
        f"{network.cache_kb[ec] / 1000:g} MB, compute {network.compute_ghz[ec]:.3f} GHz, "
        f"storage {network.storage_ghz[ec]:.3f} GHz"
        for ec, router in enumerate(network.ec_router)
    ]
    requested_units, available_units = 2 * np.mean(world.scenario.requests), network.units.sum()
    percentage = f" ({world.load_factor:.0%})" if available_units else ""
    lines += [
        f"gateway at {topology.get_router_name(network.gateway)!r}",
        f"catalogue: {len(network.object_kb):,} objects, {network.object_kb.sum() / 1000:,.1f} MB",
        f"load: {requested_units:g} units requested of {available_units} available{percentage}",
    ]
    if world.scenario.slots > 1:
        episodes = draw_sample_episodes(world.samplers["train"])
        sessions = episodes.instance.sessions
        assert sessions is not None
        lines.append(
            f"time: {world.scenario.slots:,} slots; a training episode has on average "
            f"{episodes.request_counts.mean():,.0f} requests in {(sessions.age == 0).sum() / len(episodes):,.0f} "
            f"sessions, and {sessions.down.mean():.0%} of the ECs are down"
        )
    lines += _describe_traffic(network)
    if network.frame_rate_hz:
        lines += [*_UTILIZATION_NOTES, *(f"- {line}" for line in _describe_utilization(world))]
    return lines


def _describe_traffic(network: Network) -> list[str]:
    """Return a line with the frame rate, payload and bandwidths of `network`, or no line if it has none of them."""
    parts = [f"{network.frame_rate_hz:g} frames/s"] if network.frame_rate_hz else []
    if network.payload_kb:
        parts.append("payload: " + ", ".join(f"{name} {size_kb:g} kB" for name, size_kb in network.payload_kb))
        link_mbps = network.topology.bandwidths_mbps
        if len(finite_mbps := link_mbps[np.isfinite(link_mbps)]):
            bounds = " to ".join(f"{mbps:,.10g}" for mbps in np.unique(np.percentile(finite_mbps, [0, 100]).round(3)))
            parts.append(f"bandwidth: {bounds} Mbit/s on {len(finite_mbps):,} of {len(link_mbps):,} links")
        else:
            parts.append("no link has a bandwidth")
    return ["; ".join(parts)] if parts else []


def _describe_utilization(world: World) -> list[str]:
    """Return a line for the processors and one for the links of `world`, if they are queues."""
    network = world.network
    if not network.frame_rate_hz:
        return []
    by_resource, balanced = estimate_utilization(world.samplers["train"])
    processors, links = np.split(by_resource, [network.edge_clouds])
    lines = [
        f"processors: nearest has a mean of {processors.mean():.0%} and a maximum of {processors.max():.0%} "
        f"on EC {processors.argmax()}; balanced has {balanced:.0%}"
    ]
    if len(links):
        start, end = map(network.topology.get_router_name, network.routes.links[links.argmax()])
        lines.append(
            f"links: nearest has a mean of {links.mean():.0%} and a maximum of {links.max():.0%} "
            f"from {start!r} to {end!r}"
        )
    return lines


def write_scenario_template(path: str | PathLike[str], preset: str = "paper") -> None:
    """Write a scenario file in which every field is documented and commented out.

    Args:
        path: The path of the new file.
        preset: The name of the preset that the file is based on.

    Raises:
        InputError: If `path` exists, or `preset` is unknown.
    """
    if Path(path).exists():
        raise InputError(f"{path} already exists: choose another path")
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}: {format_suggestion(preset, PRESETS)}")
    values = load_scenario(preset).to_json() | _EXAMPLE_VALUES
    text = "# Uncomment a field to override the preset. Paths are relative to the directory of this file.\n"
    text += format_toml({"preset": preset})
    for name, field in Scenario.model_fields.items():
        text += f"\n# {field.description}\n# {format_toml({name: values[name]})}"
    write_output_file(Path(path), text)


def format_toml(fields: Mapping[str, object]) -> str:
    """Format `fields` as TOML with one line per field, so that the lines are valid in any order."""
    lines = []
    for name, value in fields.items():
        array = tomlkit.array()  # tomlkit formats the tables in an array inline
        array.append(value)
        lines.append(f"{tomlkit.key(name).as_string()} = {array.as_string()[1:-1]}\n")
    return "".join(lines)
