"""`RawGraph`, the result of each topology parser, and its conversion to a `NamedTopology`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from scipy.sparse import csgraph

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.problem.network import Topology
from mar_gym.readers.geography import Coordinates, compute_distance_km
from mar_gym.readers.link_bandwidths import LinkBandwidths
from mar_gym.readers.messages import format_names
from mar_gym.readers.missing_positions import estimate_positions, has_implausible_path

# What a link's delay is computed from, in order of priority.
_DELAY_SOURCES = ("a delay in the input", "a length in the input", "the distance between endpoints", "link_ms alone")


@dataclass(frozen=True)
class RawGraph:
    """A parsed input graph of N nodes and L links, with NaN for a missing value.

    `TopologySource.content_digest` hashes the fields in order, except `notes`, and `bandwidths` if it is None.
    """

    names: list[str]  # [N]
    links: Array  # [L, 2]
    delay_ms: Array  # [L]
    length_km: Array  # [L]
    positions: Array | None = None  # [N, 2]
    geographic: bool = False
    aliases: Mapping[str, int] = field(default_factory=dict)  # node indices by alternative name, such as an id
    notes: tuple[str, ...] = ()
    outliers: tuple[int, ...] = ()  # the indices of sites that are far from all others
    coordinates: Coordinates | None = None  # the system of the input's x and y, or None if it has no x and y
    naming_hint: str = ""  # for errors about unknown names, if the routers are named by position
    has_assumed_degrees: bool = False  # the system of x and y is unspecified, and no link delay depends on it
    bandwidths: LinkBandwidths | None = None  # None if they are not read


@dataclass(frozen=True)
class NamedTopology:
    """A `Topology` with its `router_indices` by name, and the reader's `notes` and `warnings`.

    The fields that also exist in `RawGraph` are documented there.
    """

    topology: Topology
    router_indices: Mapping[str, int]  # by every name that identifies exactly one router
    notes: tuple[str, ...] = ()
    outliers: tuple[int, ...] = ()
    coordinates: Coordinates | None = None
    naming_hint: str = ""
    warnings: tuple[str, ...] = ()
    used_fields: frozenset[str] = frozenset({"link_ms", "link_mbps"})  # the scenario fields that the reader applied
    has_assumed_degrees: bool = False


def build_topology(graph: RawGraph, link_ms: float, ms_per_km: float) -> NamedTopology:
    """Build the largest connected component of `graph`, without self-loops or parallel links.

    The delay of a link without an explicit delay is `link_ms + ms_per_km * length_km`.
    """
    if not graph.names:
        raise InputError("the graph has no nodes")
    limits.check_limit("routers", len(graph.names), limits.MAX_ROUTERS)
    limits.check_limit("links", len(graph.links), limits.MAX_LINKS)
    length_km, length_notes = _fill_missing_link_lengths(graph, link_ms, ms_per_km)
    full_topology = _build_unfiltered_topology(graph, length_km, link_ms, ms_per_km)
    component = csgraph.connected_components(full_topology.graph)[1]
    is_kept = component == np.bincount(component).argmax()
    kept_links, link_notes = _select_min_delay_links(full_topology, is_kept)

    is_known = [~np.isnan(values[kept_links]) for values in (graph.delay_ms, graph.length_km, length_km)]
    link_counts = np.bincount(np.select(is_known, [0, 1, 2], 3), minlength=len(_DELAY_SOURCES))
    summary = ", ".join(f"{n:,} from {source}" for n, source in zip(link_counts, _DELAY_SOURCES, strict=True))
    bandwidths = graph.bandwidths and graph.bandwidths.select_links(kept_links)
    _, from_length, from_distance, from_link_ms = link_counts
    is_used = {
        "link_ms": from_length or from_distance or from_link_ms,
        "ms_per_km": from_length or from_distance,
        "coordinates": graph.coordinates,
        "link_mbps": bandwidths is None or np.isinf(bandwidths.mbps).any(),
    }

    router_index = np.cumsum(is_kept) - 1
    names = _deduplicate_names(list(compress(graph.names, is_kept)))
    links = np.sort(router_index[graph.links[kept_links]], axis=1)
    positions = None if graph.positions is None else graph.positions[is_kept]
    aliases = {alias: int(router_index[node]) for alias, node in graph.aliases.items() if is_kept[node]}
    notes = [*graph.notes, *length_notes, f"link delays: {summary}", *link_notes]
    warnings = _describe_dropped_nodes(list(compress(graph.names, ~is_kept)), len(graph.names))
    topology = Topology(len(names), links, full_topology.link_ms[kept_links], names, positions, graph.geographic)
    if graph.bandwidths and bandwidths:
        topology = replace(topology, link_mbps=bandwidths.mbps)
        notes += [
            bandwidths.format_note(),
            *_describe_dropped_bandwidths(graph.links, graph.bandwidths.mbps, kept_links),
        ]
        warnings += bandwidths.format_warnings()
    return NamedTopology(
        topology,
        router_indices=aliases | {name: router for router, name in enumerate(names)},
        notes=tuple(notes),
        outliers=graph.outliers,
        coordinates=graph.coordinates,
        naming_hint=graph.naming_hint,
        warnings=warnings,
        used_fields=frozenset(name for name, value in is_used.items() if value),
        has_assumed_degrees=graph.has_assumed_degrees,
    )


def _build_unfiltered_topology(graph: RawGraph, length_km: Array, link_ms: float, ms_per_km: float) -> Topology:
    """Build a `Topology` of all of `graph`, in which a missing delay is `link_ms + ms_per_km * length_km`."""
    delay_ms = np.where(np.isnan(graph.delay_ms), link_ms + np.nan_to_num(length_km) * ms_per_km, graph.delay_ms)
    return Topology(len(graph.names), graph.links, delay_ms)


def _fill_missing_link_lengths(graph: RawGraph, link_ms: float, ms_per_km: float) -> tuple[Array, list[str]]:
    """Return the link lengths of `graph` in km, and a list of notes.

    Missing lengths are computed from geographic positions. Missing positions are estimated if a path delay, computed
    with `link_ms` and `ms_per_km`, would otherwise be less than `ms_per_km` times the distance between its endpoints.
    """
    if not graph.geographic or graph.positions is None:
        return graph.length_km, []
    is_missing = np.isnan(graph.length_km)
    length_km = np.where(is_missing, compute_distance_km(*graph.positions[graph.links.T]), graph.length_km)
    topology = _build_unfiltered_topology(graph, length_km, link_ms, ms_per_km)
    if not has_implausible_path(topology, graph.positions, length_km, ms_per_km):
        return length_km, []
    estimated_km = compute_distance_km(*estimate_positions(topology, graph.positions)[graph.links.T])
    note = "missing node positions are estimated from the neighbours, as some paths would otherwise be too fast"
    return np.where(np.isnan(length_km), estimated_km, length_km), [note]


def _select_min_delay_links(topology: Topology, is_kept: Array) -> tuple[Array, list[str]]:
    """Return the indices of the links of `topology` to keep, and a list of notes about the dropped links.

    For each pair of distinct nodes in the mask `is_kept`, the link with the minimum delay is kept.
    """
    is_loop = topology.links[:, 0] == topology.links[:, 1]
    candidates = np.flatnonzero(is_kept[topology.links[:, 0]] & ~is_loop)
    candidates = candidates[np.argsort(topology.link_ms[candidates], kind="stable")]
    fastest = np.unique(np.sort(topology.links[candidates], axis=1), axis=0, return_index=True)[1]
    parallel_count = len(candidates) - len(fastest)
    note = f"dropped {is_loop.sum()} self-loops and {parallel_count} parallel links (the fastest is kept)"
    return candidates[fastest], [note] if is_loop.any() or parallel_count else []


def _describe_dropped_bandwidths(links: Array, mbps: Array, kept_links: Array) -> list[str]:
    """Return a list with a note on the dropped parallel `links` whose `mbps` differs from the kept one's, or `[]`."""
    pairs = np.unique(links.min(axis=1) * limits.MAX_ROUTERS + links.max(axis=1), return_inverse=True)[1]
    kept_mbps = np.zeros(len(links))  # by pair of nodes, and 0 if the pair has no kept link
    kept_mbps[pairs[kept_links]] = mbps[kept_links]
    link_count = (np.isfinite(mbps) & (kept_mbps[pairs] > 0) & (mbps != kept_mbps[pairs])).sum()
    note = f"{link_count:,} dropped parallel links state another bandwidth than the link of least delay, which is kept"
    return [note] if link_count else []


def _describe_dropped_nodes(names: list[str], node_count: int) -> tuple[str, ...]:
    summary = f"topology: dropped {len(names)} of {node_count} nodes, which are outside the largest connected component"
    return (f"{summary}: {format_names(names, 10)}",) if names else ()


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    """Rename each duplicate in `names` to `name#1`, `name#2` and so on, and keep the unique names unchanged."""
    total_counts, seen_counts = Counter(names), Counter[str]()
    unique_names = []
    for name in names:
        seen_counts[name] += 1
        unique_names.append(name if total_counts[name] == 1 else f"{name}#{seen_counts[name]}")
    return tuple(unique_names)
