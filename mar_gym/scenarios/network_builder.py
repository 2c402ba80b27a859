"""Construction of the network of a scenario: its edge clouds, its gateway and its object catalogue."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.problem.network import Network, Topology, convert_mb_to_kb
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.scenarios.config import PAPER_GRID, EdgeCloud, Scenario
from mar_gym.scenarios.site_selection import find_central_router, find_k_medians

_PAPER_CORES = {1: 4, 3: 8, 7: 6, 10: 5, 13: 7, 17: 6, 5: 5, 19: 7}  # by router, in the order of activation
_DEFAULT_CORE_RANGE = (4, 8)
_SPECIALISED_CORES = 12  # the sum of the compute cores and the storage cores


def build_network(scenario: Scenario, named_topology: NamedTopology, source_weights: Array) -> Network:
    """Build the network of `scenario` on `named_topology`, whose routers have the demand `source_weights`."""
    topology = named_topology.topology
    if scenario.link_mbps:
        link_mbps = topology.bandwidths_mbps
        topology = replace(topology, link_mbps=np.where(np.isfinite(link_mbps), link_mbps, scenario.link_mbps))
    is_paper_grid = isinstance(scenario.topology, str) and scenario.topology == PAPER_GRID
    paper_cores = _PAPER_CORES if is_paper_grid else {}
    if isinstance(scenario.edge_clouds, int):
        routers = _select_edge_cloud_routers(scenario.edge_clouds, list(paper_cores), topology, source_weights)
        edge_clouds = [EdgeCloud(router=router) for router in routers]
    else:
        edge_clouds = list(scenario.edge_clouds)
        routers = [
            find_router(named_topology, f"edge_clouds[{k}].router", ec.router) for k, ec in enumerate(edge_clouds)
        ]
    if scenario.gateway is None:
        gateway = find_central_router(topology, np.array(routers))
    else:
        gateway = find_router(named_topology, "gateway", scenario.gateway)

    size_rng, core_rng = np.random.default_rng(scenario.network_seed).spawn(2)
    default_cores = core_rng.integers(*(scenario.cores or _DEFAULT_CORE_RANGE), len(routers), endpoint=True).tolist()
    if not scenario.cores:
        default_cores = [paper_cores.get(router, drawn) for router, drawn in zip(routers, default_cores, strict=True)]
    cores = _get_edge_cloud_field_values(edge_clouds, "cores", default_cores)
    ghz_per_core = scenario.core_ghz if scenario.frame_rate_hz else scenario.unit_ghz_per_core
    storage_cores = _SPECIALISED_CORES - cores if scenario.specialised else cores
    storage_ghz = _get_edge_cloud_field_values(edge_clouds, "storage_ghz", storage_cores * ghz_per_core)
    if (storage_ghz <= 0).any():
        raise InputError(f"scenario: specialised requires cores < {_SPECIALISED_CORES}, got {cores.max():g}")
    objects = scenario.objects
    object_mb = size_rng.uniform(*scenario.object_mb, objects) if isinstance(objects, int) else np.array(objects)
    return Network(
        topology,
        np.array(routers),
        units=_get_edge_cloud_field_values(edge_clouds, "units", scenario.units),
        compute_ghz=_get_edge_cloud_field_values(edge_clouds, "compute_ghz", cores * ghz_per_core),
        storage_ghz=storage_ghz,
        cache_kb=convert_mb_to_kb(_get_edge_cloud_field_values(edge_clouds, "cache_mb", scenario.cache_mb)),
        object_kb=convert_mb_to_kb(object_mb),
        gateway=gateway,
        cloud_penalty_ms=scenario.cloud_penalty_ms,
        cloud_ghz=scenario.cloud_ghz,
        backups=scenario.backups,
        frame_rate_hz=scenario.frame_rate_hz,
        payload_kb=scenario.payload_kb,
    )


def find_router(named_topology: NamedTopology, field: str, key: int | str) -> int:
    """Return the index in `named_topology` of the router whose name or index is `key`.

    Raise `InputError`, with the scenario field name `field` in the message, if `key` is unknown or ambiguous.
    """
    topology = named_topology.topology
    if isinstance(key, str):
        if key not in named_topology.router_indices:
            hint = format_suggestion(key, named_topology.router_indices)
            raise InputError(f"scenario: {field}: unknown router {key!r}: {hint}")
        return named_topology.router_indices[key]
    if not 0 <= key < topology.routers:
        raise InputError(
            f"scenario: {field}: unknown router {key}: an index must be between 0 and {topology.routers - 1}, "
            "and a name must be quoted"
        )
    name = topology.get_router_name(key)
    if str(key) in topology.names and name != str(key):
        raise InputError(
            f"scenario: {field}: {key} is one router's name and another's index: write the name in quotes, "
            f'as "{key}" or "{name}"'
        )
    return key


def _select_edge_cloud_routers(
    ec_count: int, preferred: list[int], topology: Topology, source_weights: Array
) -> list[int]:
    """Return `ec_count` routers of `topology`: the `preferred` routers, then the k-medians under `source_weights`."""
    routers = preferred[:ec_count]
    if ec_count > len(routers):
        routers += find_k_medians(topology, source_weights, ec_count - len(routers), routers).tolist()
    return routers


def _get_edge_cloud_field_values(edge_clouds: Sequence[EdgeCloud], field: str, defaults: ArrayLike) -> Array:
    """Return the value of `field` for each of `edge_clouds`, with the matching entry of `defaults` if it is None."""
    pairs = zip(edge_clouds, np.broadcast_to(defaults, len(edge_clouds)), strict=True)
    return np.array([default if getattr(ec, field) is None else getattr(ec, field) for ec, default in pairs])
