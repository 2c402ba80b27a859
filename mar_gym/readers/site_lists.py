"""Conversion of a site list to a graph in which each site links to its Delaunay neighbours."""

import re

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import Delaunay

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers import geography
from mar_gym.readers.geography import Coordinates, compute_link_lengths, convert_to_cartesian_km
from mar_gym.readers.messages import format_names
from mar_gym.readers.positions import get_position_kind, read_positions
from mar_gym.readers.raw_graph import RawGraph
from mar_gym.readers.table import Table
from mar_gym.readers.units import METRES_PER_UNIT

# A cluster of sites is an outlier if it is small, and its gap to the others exceeds both a distance and a multiple of
# the typical spacing.
_MIN_GAP_KM, _MIN_GAP_SPACINGS = 50, 20
_MAX_CLUSTER_FRACTION = 0.02


def get_natural_sort_key(name: str) -> tuple[list[str], str]:
    """Return a key for `name` that sorts "2" before "10". Routers are indexed in this order, and not in row order."""
    return [part.zfill(30) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


def read_site_list(table: Table, coordinates: Coordinates | None) -> RawGraph:
    """Build the graph of the sites in `table`. `coordinates` is the scenario's coordinate system of x and y."""
    kind = get_position_kind(table)
    if kind == "point":
        table.reject_row(
            0,
            f"the axis order of a point is ambiguous in the column {table.get_column_name('point')!r}: "
            "use separate latitude and longitude columns",
        )
    positions, system = read_positions(table, required=True)
    if kind == "planar":
        system = _resolve_coordinate_system(table, positions, system, coordinates)
    geographic = system == "degrees"
    positions = np.round(positions * METRES_PER_UNIT.get(system or "", 1), 7) + 0.0  # the addition turns -0.0 into 0.0
    positions, row_sites = np.unique(positions, axis=0, return_inverse=True)
    limits.check_limit("routers", len(positions), limits.MAX_ROUTERS)

    names = [f"{y:.7f},{x:.7f}" if geographic else f"{x:g},{y:g}" for x, y in positions]
    sites_by_name = _group_sites_by_name(table, row_sites) if "site" in table else {}
    for name in sorted(sites_by_name, key=get_natural_sort_key, reverse=True):  # a merged site gets its lowest name
        for site in sites_by_name[name]:
            names[site] = name
    order = sorted(range(len(names)), key=lambda site: get_natural_sort_key(names[site]))
    node_index = np.argsort(order)
    links, outliers = _compute_site_links(positions, geographic)
    missing = np.full(len(links), np.nan)

    notes = [f"{len(table):,} rows give {len(names):,} distinct sites, each linked to its Delaunay neighbours"]
    if kind == "planar":
        notes.append(f"x and y are read as {system}")
    if naming_hint := _format_naming_hint(table):
        notes.append(naming_hint)
    if outlier_names := sorted((names[site] for site in outliers), key=get_natural_sort_key):
        notes.append(f"outlier sites, far from all others ({len(outliers)}): {format_names(outlier_names, 40)}")
    return RawGraph(
        names=[names[site] for site in order],
        links=node_index[links],
        delay_ms=missing,
        length_km=compute_link_lengths(positions / 1000, links) if system in METRES_PER_UNIT else missing,
        positions=positions[order],
        geographic=geographic,
        aliases={name: int(node_index[min(sites)]) for name, sites in sites_by_name.items() if len(sites) == 1},
        notes=(*notes, *table.describe_columns()),
        outliers=tuple(node_index[outliers].tolist()),
        coordinates=system if kind == "planar" else None,
        naming_hint=naming_hint,
    )


def _resolve_coordinate_system(
    table: Table, positions: Array, header_system: Coordinates | None, scenario_system: Coordinates | None
) -> Coordinates:
    """Return the coordinate system of the x and y `positions` in `table`.

    The order of precedence is `scenario_system`, `header_system`, and the default "metres".
    """
    names = f"{table.get_column_name('x')!r} and {table.get_column_name('y')!r}"
    if header_system and scenario_system not in (None, header_system, "drawing"):
        raise InputError(f"the columns {names} specify {header_system}, but coordinates is {scenario_system!r}")
    system = scenario_system or header_system
    if system is None and geography.is_possibly_geographic(positions):
        geography.reject_ambiguous_coordinates(names)
    if system == "degrees":
        for role, values, bound in zip("xy", np.abs(positions).T, geography.MAX_DEGREES.values(), strict=True):
            table.check_rows(values <= bound, role, f"is not a number of degrees from -{bound} to {bound}")
    return system or "metres"


def _group_sites_by_name(table: Table, row_sites: Array) -> dict[str, set[int]]:
    """Return the set of site indices for each site name in `table`. `row_sites` is the site index of each row."""
    names, codes = table.factorize_column("site")
    if names[codes[-1]].casefold() in ("total", "sum"):
        table.reject_row(len(codes) - 1, f"the last row is a total ({names[codes[-1]]!r}), not a site: remove it")
    sites_by_name: dict[str, set[int]] = {}
    for code, site in zip(codes.tolist(), row_sites.tolist(), strict=True):
        sites_by_name.setdefault(names[code], set()).add(site)
    return sites_by_name


def _format_naming_hint(table: Table) -> str:
    """Return a one-line hint on how to select the site name column of `table`, or "" if it has a site column."""
    if "site" in table:
        return ""
    hint = "the sites are named by position, as no column is called site_id or name"
    if names := list(table.get_unused_columns()):
        hint += f'. To use one of {", ".join(names[:10])}, add topology_columns = {{ site = "{names[0]}" }}'
    return hint


def _compute_site_links(positions: Array, geographic: bool) -> tuple[Array, Array]:
    """Return the links between the sites at `positions`, and the indices of the outliers.

    Outliers get only spanning-tree links, because a triangulation would link them to much of the convex hull.
    """
    links, site_count = _compute_delaunay_edges(positions, geographic), len(positions)
    if site_count < 3:
        return links, np.empty(0, int)
    points, shape = convert_to_cartesian_km(positions, geographic), (site_count, site_count)
    length_km = compute_link_lengths(points, links) + 1e-9  # csgraph ignores a link of length 0
    tree = csgraph.minimum_spanning_tree(sparse.csr_array((length_km, tuple(links.T.astype(np.int32))), shape)).tocoo()
    tree_links = np.column_stack([tree.row, tree.col])
    is_short = tree.data <= max(_MIN_GAP_KM, _MIN_GAP_SPACINGS * np.quantile(tree.data, 0.75, method="lower"))
    short_links = sparse.csr_array((is_short[is_short], tuple(tree_links[is_short].T)), shape)
    cluster = csgraph.connected_components(short_links, directed=False)[1]
    is_outlier = np.bincount(cluster)[cluster] <= max(_MAX_CLUSTER_FRACTION * site_count, 1)
    if not 0 < is_outlier.sum() <= site_count / 4:
        return links, np.empty(0, int)

    inliers = np.flatnonzero(~is_outlier)
    inlier_links = inliers[_compute_delaunay_edges(positions[inliers], geographic)]
    # With all inliers contracted to one node, a second spanning tree selects the outlier links that form no cycle.
    contracted_node = np.where(is_outlier, np.arange(site_count), inliers[0])
    candidates = tree_links[is_outlier[tree_links].any(axis=1)]
    graph = nx.MultiGraph()
    for link, weight in zip(candidates, compute_link_lengths(points, candidates), strict=True):
        graph.add_edge(*contracted_node[link], weight=weight, link=link)
    outlier_links = [data["link"] for _, _, data in nx.minimum_spanning_edges(graph, keys=False)]
    return np.vstack([inlier_links, *outlier_links]), np.flatnonzero(is_outlier)


def _compute_delaunay_edges(positions: Array, geographic: bool) -> Array:
    """Return the [L, 2] edges of the Delaunay triangulation of `positions`, or a path if they are collinear."""
    points = geography.compute_stereographic_projection(positions) if geographic else positions - positions.mean(axis=0)
    if min(np.linalg.matrix_rank(array - array[0], rtol=1e-7) for array in (positions, points)) < 2:
        return np.column_stack([np.arange(len(positions) - 1), np.arange(1, len(positions))])
    mesh = Delaunay(points / np.abs(points).max())
    edges = [mesh.simplices[:, pair] for pair in ([0, 1], [1, 2], [0, 2])]
    coplanar_edges = mesh.coplanar[:, [0, 2]]  # from each site that Qhull omits as a near-duplicate to its neighbour
    return np.unique(np.sort(np.vstack([*edges, coplanar_edges]), axis=1), axis=0)
