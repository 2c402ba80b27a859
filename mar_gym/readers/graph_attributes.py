"""Extraction of names, positions, lengths, delays and bandwidths from the attributes of a networkx graph."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import networkx as nx
import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.readers.columns import DEGREE_ALIASES, Aliases, ColumnSchema, ExplicitColumns, normalize_name, parse_unit
from mar_gym.readers.geography import MAX_DEGREES, Coordinates, compute_link_lengths, is_outside_degree_range
from mar_gym.readers.graph_coordinates import LinkMetrics, NodeLayout, infer_coordinate_system
from mar_gym.readers.link_bandwidths import (
    LinkAttributes,
    find_bandwidth_attributes,
    list_attribute_names,
    read_link_bandwidths,
)
from mar_gym.readers.link_metrics import (
    METRIC_ALIASES,
    get_unit_conversion_factor,
    is_link_metric_candidate,
    reject_unmapped_link_metrics,
)
from mar_gym.readers.messages import format_link_name, format_scenario_hint, format_unused_name_notes
from mar_gym.readers.raw_graph import RawGraph
from mar_gym.readers.units import METRES_PER_UNIT

type _Records = list[dict[str, object]]  # the attributes of each node, or of each link

_PAIR_ALIASES = ("pos", "position", "coordinates", "coords")
_NODE_ALIASES: Aliases = {**DEGREE_ALIASES, "site": ("label", "name"), "x": ("x",), "y": ("y",), "pair": _PAIR_ALIASES}
_POSITION_PATTERN = re.compile(r"(?i)^(lat|lon|lng|latitude|longitude|easting|northing)(\b|_)|coord|geom|_[xy]$|^[xy]_")


def convert_networkx_graph(
    graph: nx.Graph, columns: ExplicitColumns, coordinates: Coordinates | None, read_bandwidths: bool
) -> RawGraph:
    """Convert the networkx `graph` to a `RawGraph`.

    `columns` and `coordinates` are the scenario fields `topology_columns` and `coordinates`. Link bandwidths are
    ignored unless `read_bandwidths` is true.
    """
    if not isinstance(columns, Mapping):
        raise InputError(f"topology_columns must map roles to attribute names for a graph, got a list: {columns!r}")
    if endpoint_roles := columns.keys() & {"source", "target"}:
        raise InputError(f"topology_columns.{min(endpoint_roles)} applies to a list of links, and not to a graph")
    limits.check_limit("routers", len(graph), limits.MAX_ROUTERS)
    nodes = _merge_default_attributes(graph.graph.get("node_default", {}), (data for _, data in graph.nodes(data=True)))
    edges = _merge_default_attributes(
        graph.graph.get("edge_default", {}), (data for *_, data in graph.edges(data=True))
    )
    keys = _find_attribute_keys_by_role(edges, METRIC_ALIASES, columns) | _find_attribute_keys_by_role(
        nodes, _NODE_ALIASES, columns
    )
    if columns.get("x"):
        keys |= {"latitude": [], "longitude": [], "pair": []}
    node_indices = {node: index for index, node in enumerate(graph)}
    names = [_get_node_name(node, nodes[index], keys["site"]) for node, index in node_indices.items()]
    links = np.array([(node_indices[start], node_indices[end]) for start, end in graph.edges()], np.int64)
    links = links.reshape(-1, 2)
    link_labels = [format_link_name(names[start], names[end]) for start, end in links]

    unitless_keys = [key for key in keys["length"] if not (parse_unit(key, "length") or "length" in columns)]
    metrics = LinkMetrics(
        _read_link_metric(edges, link_labels, keys["delay"], "delay"),
        _read_link_metric(edges, link_labels, [key for key in keys["length"] if key not in unitless_keys], "length"),
        _read_link_metric(edges, link_labels, unitless_keys, "length"),
    )
    layout = _read_node_layout(nodes, names, keys, coordinates)
    layout, km_per_unit = infer_coordinate_system(layout, links, metrics, link_labels, has_crs="crs" in graph.graph)
    length_km = np.where(np.isnan(metrics.length_km), metrics.unitless_length * km_per_unit, metrics.length_km)
    positions, has_positions = layout.positions, not np.isnan(layout.positions).all()
    if layout.system in METRES_PER_UNIT:
        positions = positions * METRES_PER_UNIT[layout.system]
        length_km = np.where(np.isnan(length_km), compute_link_lengths(positions, links) / 1000, length_km)

    link_attributes = LinkAttributes(
        _list_attribute_keys(edges, exclude=[*keys["delay"], *keys["length"], "source", "target", "id", "key"]),
        len(links),
        fetch_texts=lambda key: [str(data.get(key, "")) for data in edges],
        format_link=link_labels.__getitem__,
        graph_attributes=graph.graph,
    )
    bandwidth_attributes = find_bandwidth_attributes(link_attributes, columns.get("bandwidth"), read_bandwidths)
    unused_link_keys = [key for key in link_attributes.names if key not in list_attribute_names(bandwidth_attributes)]
    unused_node_keys = _list_attribute_keys(nodes, exclude=[*layout.attributes, *keys["site"], "id"])
    if np.isnan(metrics).all() and not columns.keys() & METRIC_ALIASES.keys():
        has_distances = has_positions and layout.system != "drawing"
        numeric_keys = [] if has_distances else [key for key in unused_link_keys if _is_numeric_attribute(edges, key)]
        reject_unmapped_link_metrics(unused_link_keys, numeric_keys, "link attribute", read_bandwidths)
        if not has_positions:
            _reject_unmapped_position_attribute(unused_node_keys)

    notes = [f"{key!r} is the {role}" for role in METRIC_ALIASES for key in keys[role]]
    if unitless_keys and km_per_unit == 1e-3:
        notes.append("the link lengths are read as metres")
    if unitless_keys and np.isnan(km_per_unit):
        notes.append("the link lengths are not used, because the drawing that they belong to has no scale")
    if has_positions:
        notes.append(f"coordinates of {' and '.join(layout.attributes)}: {layout.system}")
    notes += format_unused_name_notes(unused_link_keys, "link attributes") + format_unused_name_notes(
        unused_node_keys, "node attributes"
    )
    uses_coordinates = has_positions and (coordinates == layout.system or not layout.has_latitudes)
    return RawGraph(
        names,
        links,
        metrics.delay_ms,
        length_km,
        positions=positions if has_positions else None,
        geographic=layout.system == "degrees",
        aliases={str(node): index for node, index in node_indices.items()},
        notes=tuple(notes),
        coordinates=layout.system if uses_coordinates else None,
        has_assumed_degrees=layout.is_assumed,
        bandwidths=read_link_bandwidths(link_attributes, bandwidth_attributes) if read_bandwidths else None,
    )


def _merge_default_attributes(
    defaults: Mapping[object, object], records: Iterable[Mapping[object, object]]
) -> _Records:
    return [{str(key): value for key, value in {**defaults, **data}.items() if value is not None} for data in records]


def _list_attribute_keys(records: _Records, exclude: Sequence[str] = ()) -> list[str]:
    excluded_names = set(map(normalize_name, exclude))
    keys = dict.fromkeys(key for data in records for key in data)
    return [key for key in keys if normalize_name(key) not in excluded_names]


def _find_attribute_keys_by_role(
    records: _Records, aliases: Aliases, columns: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return the attribute keys of `records` that match each role of `aliases`, in order of priority.

    A role in `columns` matches only the key that `columns` specifies.
    """
    all_keys = _list_attribute_keys(records)
    keys: dict[str, list[str]] = {role: [] for role in aliases}
    for role in aliases:
        if role not in columns:
            remaining, schema = list(all_keys), ColumnSchema({role: aliases[role]})
            while match := schema.assign_roles(remaining):
                keys[role].append(remaining.pop(match[role]))
        elif key := columns[role]:
            if key not in all_keys:
                raise InputError(f"topology_columns: there is no attribute {key!r}: {format_suggestion(key, all_keys)}")
            keys[role].append(key)
    return keys


def _get_node_name(node: object, data: Mapping[str, object], keys: Sequence[str]) -> str:
    return str(next((data[key] for key in keys if data.get(key)), node))


def _read_node_layout(nodes: _Records, names: list[str], keys: Aliases, coordinates: Coordinates | None) -> NodeLayout:
    """Read the positions of `nodes` from the first available source: latitude and longitude, a pair, or x and y."""
    positions = _read_geographic_coordinates(nodes, names, keys, dict.fromkeys(MAX_DEGREES, np.inf))
    if not np.isnan(positions).all():
        attributes = [*keys["longitude"], *keys["latitude"]]
        # Many values out of range indicate a drawing. A few are errors, which the second read reports.
        if coordinates == "drawing" or is_outside_degree_range(positions).sum() > max(1, len(nodes) / 5):
            return NodeLayout(positions, "drawing", attributes, has_latitudes=True)
        return NodeLayout(
            _read_geographic_coordinates(nodes, names, keys, MAX_DEGREES), "degrees", attributes, has_latitudes=True
        )
    if attributes := list(keys["pair"][:1]):
        pairs, unit = [data.get(attributes[0]) for data in nodes], None
    else:
        attributes = [*keys["x"][:1], *keys["y"][:1]]
        pairs = [[data.get(key) for key in attributes] for data in nodes]
        unit = parse_unit(attributes[0], "x") if attributes else None
    positions = np.array(list(map(_parse_coordinate_pair, pairs))).reshape(-1, 2)
    system = coordinates or cast(Coordinates | None, unit)
    if system == "degrees" and is_outside_degree_range(positions).any():
        x, y = positions[is_outside_degree_range(positions)][0]
        raise InputError(f"{' and '.join(attributes)} must be within ±180 and ±90 degrees, got ({x:g}, {y:g})")
    return NodeLayout(positions, system, attributes)


def _read_geographic_coordinates(
    nodes: _Records, names: list[str], keys: Aliases, bounds: Mapping[str, float]
) -> Array:
    """Return the [N, 2] longitudes and latitudes of `nodes`. Raise `InputError` if a magnitude exceeds `bounds`."""
    rows = [
        [
            _read_numeric_attribute(data, keys[role], f"node {name!r}", -bound, bound)[0]
            for role, bound in bounds.items()
        ]
        for name, data in zip(names, nodes, strict=True)
    ]
    return np.array(rows).reshape(-1, 2)


def _read_link_metric(edges: _Records, labels: list[str], keys: Sequence[str], role: str) -> Array:
    """Return the value of the first of `keys` that is present in each of `edges`.

    The unit is ms if `role` is "delay", and km if `role` is "length".
    """
    scales = {key: get_unit_conversion_factor(key, role) for key in keys}
    unit = "ms" if role == "delay" else "km"
    values = (
        _read_numeric_attribute(data, keys, label, 0, limits.MAX_MAGNITUDE, unit)
        for data, label in zip(edges, labels, strict=True)
    )
    return np.array([value * scales.get(key, 1) for value, key in values])


def _read_numeric_attribute(
    data: Mapping[str, object], keys: Sequence[str], label: str, minimum: float, maximum: float, unit: str = ""
) -> tuple[float, str]:
    """Return the number and the key of the first of `keys` that is present in `data`, or `(nan, "")`.

    The value may have the suffix `unit`. Raise `InputError` with `label` if it is outside [`minimum`, `maximum`].
    """
    for key in keys:
        if (value := data.get(key, "")) != "":
            if not minimum <= (number := _parse_float_or_nan(str(value).removesuffix(unit))) <= maximum:
                raise InputError(f"{label}: {key} {value!r:.60} is not a number from {minimum:g} to {maximum:g}")
            return number, key
    return np.nan, ""


def _is_numeric_attribute(edges: _Records, key: str) -> bool:
    return is_link_metric_candidate(np.array([_parse_float_or_nan(data[key]) for data in edges if key in data]))


def _reject_unmapped_position_attribute(unused_keys: Sequence[str]) -> None:
    if key := next(filter(_POSITION_PATTERN.search, unused_keys), None):
        raise InputError(
            f"the node attribute {key!r} may be a position. If it is, set x and y, or latitude and longitude, in "
            "topology_columns. " + format_scenario_hint('topology_columns = { length = "" }  # use link_ms alone')
        )


def _parse_float_or_nan(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return np.nan


def _parse_coordinate_pair(value: Any) -> tuple[float, float]:
    try:
        x, y = re.split(r"[,; ]+", value.strip("()[]! ")) if isinstance(value, str) else value
        return float(x), float(y)
    except TypeError, ValueError:
        return np.nan, np.nan
