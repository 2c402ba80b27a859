"""Readers for tabular topologies: format detection, link lists and delay matrices."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import get_format_suffix, read_text
from mar_gym.readers import columns
from mar_gym.readers.geography import Coordinates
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
from mar_gym.readers.messages import format_link_name, format_names, format_scenario_hint
from mar_gym.readers.raw_graph import RawGraph
from mar_gym.readers.site_lists import get_natural_sort_key, read_site_list
from mar_gym.readers.table import Table
from mar_gym.readers.table_loader import open_table
from mar_gym.readers.text_parser import NoHeaderError, split_rows

_ALIASES: columns.Aliases = {
    "source": ("source", "src", "from", "node1", "node_a", "router1", "from_node", "source_id", "u"),
    "target": ("target", "dst", "to", "destination", "dest", "node2", "node_b", "router2", "to_node", "target_id", "v"),
    **METRIC_ALIASES,
    **columns.POSITION_ALIASES,
    "site": (*columns.SITE_IDS, "id", "node_id", "node", "name", *columns.SITE_NAMES, "label"),
}
_REQUIRED_COLUMNS = (
    "source and target (a list of links), or latitude and longitude or x and y (a list of sites); "
    "the field topology_columns can name them; a delay matrix must be square and have no other lines"
)
# These two match file names, such as Rocketfuel's latencies.intra.
_DELAY_PATTERN = re.compile(r"(?i)latenc|delay")
_OTHER_QUANTITY_PATTERN = re.compile(r"(?i)[unµμ]s|usec|micros\w*|sec|seconds|km|dist(ances?)?|bandwidths?|bw|[kmg]bps")


def read_tabular_topology(
    source: object, topology_columns: columns.ExplicitColumns, coordinates: Coordinates | None, read_bandwidths: bool
) -> RawGraph:
    """Read a link list, site list or delay matrix from `source`, which is a path, a data frame or an Arrow table.

    `topology_columns` and `coordinates` are the scenario fields of the same names. Link bandwidths are ignored unless
    `read_bandwidths` is true.
    """
    bandwidth_name = None
    if isinstance(topology_columns, Mapping):  # this name may end with a unit, so the schema cannot match it
        topology_columns = dict(topology_columns)
        bandwidth_name = topology_columns.pop("bandwidth", None)
    schema = columns.ColumnSchema(_ALIASES, _has_required_roles, _REQUIRED_COLUMNS, topology_columns)
    try:
        with open_table(source, schema) as table:
            has_explicit_sites = schema.explicit_roles.keys() & {"site", *columns.POSITION_ALIASES}
            if "source" in table and "target" in table and not has_explicit_sites:
                return _read_link_list(table, bandwidth_name, read_bandwidths)
            if read_bandwidths and bandwidth_name:
                raise InputError("topology_columns.bandwidth applies to links, and not to a list of sites")
            return read_site_list(table, coordinates)
    except NoHeaderError:
        path = Path(str(source))
        if topology_columns or (read_bandwidths and bandwidth_name) or get_format_suffix(path) == ".xlsx":
            raise
        rows, stem = split_rows(read_text(path).splitlines()), path.name.partition(".")[0]
        if len(rows) >= 2 and (
            graph := _parse_delay_matrix(rows, stem) or _parse_headerless_links(rows, stem, read_bandwidths)
        ):
            return graph
        raise


def _has_required_roles(roles: set[str]) -> bool:
    return roles >= {"source", "target"} or columns.has_position_roles(roles)


def _read_link_list(table: Table, bandwidth_name: str | None, read_bandwidths: bool) -> RawGraph:
    """Read the links in `table`. `bandwidth_name` is the scenario field `topology_columns.bandwidth`."""
    limits.check_limit("links", len(table), limits.MAX_LINKS)
    endpoints = np.column_stack(
        [np.array(names, object)[codes] for names, codes in map(table.factorize_column, ("source", "target"))]
    )
    delay_ms, length_km = _read_link_metric_column(table, "delay"), _read_link_metric_column(table, "length")
    link_attributes = LinkAttributes(
        list(table.get_unused_columns()),
        len(table),
        fetch_texts=table.fetch_column_texts,
        format_link=lambda row: f"{table.locations.format_row_location(row)}, {format_link_name(*endpoints[row])}",
        thousands_separator=table.thousands_separator,
    )
    bandwidth_attributes = find_bandwidth_attributes(link_attributes, bandwidth_name, read_bandwidths)
    for name in list_attribute_names(bandwidth_attributes):
        table.mark_column_as_used(name)
    if not any(role in table or table.is_explicit_role(role) for role in METRIC_ALIASES):
        unused_columns = table.get_unused_columns()
        numeric_names = [
            name for name, sql in unused_columns.items() if is_link_metric_candidate(table.fetch_numeric_sample(sql))
        ]
        reject_unmapped_link_metrics(list(unused_columns), numeric_names, "column", read_bandwidths)
    graph = _build_graph_from_link_list(endpoints, delay_ms, length_km, table.describe_columns())
    return (
        replace(graph, bandwidths=read_link_bandwidths(link_attributes, bandwidth_attributes))
        if read_bandwidths
        else graph
    )


def _read_link_metric_column(table: Table, role: str) -> Array:
    if role not in table:
        return np.full(len(table), np.nan)
    scale = get_unit_conversion_factor(table.get_column_name(role), role)
    return table.read_numbers(role, 0, limits.MAX_MAGNITUDE / scale, required=False) * scale


def _build_graph_from_link_list(
    endpoints: Array, delay_ms: Array, length_km: Array, notes: tuple[str, ...]
) -> RawGraph:
    """Build a `RawGraph` from the [L, 2] router names `endpoints`, and each link's `delay_ms` and `length_km`."""
    spellings = set(endpoints.ravel().tolist())
    # A data frame may write 7 as 7.0 in only one of the two columns.
    float_spellings = {f"{name}.0": name for name in spellings if name.isdigit()}
    names = sorted(spellings - float_spellings.keys(), key=get_natural_sort_key)
    _reject_similar_names(names)
    indices = {name: index for index, name in enumerate(names)}
    indices |= {spelling: indices[name] for spelling, name in float_spellings.items()}
    return RawGraph(names, np.vectorize(indices.get, [np.int64])(endpoints), delay_ms, length_km, notes=notes)


def _reject_similar_names(names: list[str]) -> None:
    """Raise `InputError` if two `names` differ only in case, Unicode normalization form or a trailing period."""
    first_names: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if (first_name := first_names.setdefault(key, name)) != name:
            raise InputError(
                f"ambiguous router names {first_name!a} and {name!a} differ only in case, Unicode normalization or a "
                "trailing period: use identical names for the same router, and distinct names for different routers"
            )


def _parse_headerless_links(rows: list[list[str]], file_stem: str, read_bandwidths: bool) -> RawGraph | None:
    """Parse `rows` as a link list without a header, or return None if they have another format.

    Each row has two router names, and optionally a delay if `file_stem` indicates that the file contains delays.
    If `read_bandwidths` is true, the message for an unknown third column also shows how to read it as bandwidths.
    """
    if {len(row) for row in rows} not in ({2}, {3}):
        return None
    has_values = len(rows[0]) == 3
    endpoints = np.array([row[:2] for row in rows], object)
    delay_ms = np.array([_parse_float_or_nan(row[2]) if has_values else np.nan for row in rows])
    has_coordinates = any(_parse_float_or_nan(name) % 1 > 0 for name in endpoints.ravel())
    has_unknown_header = set(endpoints[0]).isdisjoint(endpoints[1:].ravel())
    if has_coordinates or has_unknown_header or (has_values and not (delay_ms >= 0).all()):
        return None
    note = "the file has no header: each line is read as two routers"
    if has_values:
        if not _DELAY_PATTERN.search(file_stem) or _has_unsupported_unit_or_quantity(file_stem):
            names = "delay_ms", "delay_us", "length_km", *(["bandwidth_mbps"] if read_bandwidths else []), "unused"
            raise InputError(
                "the file has no header, and its third column may be a delay, a length, a bandwidth or a routing "
                "weight. " + format_scenario_hint(*(f'topology_columns = ["source", "target", "{n}"]' for n in names))
            )
        note += " and, based on the file name, a delay in ms"
    return _build_graph_from_link_list(endpoints, delay_ms, np.full(len(rows), np.nan), (note,))


def _parse_delay_matrix(rows: list[list[str]], file_stem: str) -> RawGraph | None:
    """Parse `rows` as a square matrix with a diagonal near 0 and optional names. Return None for any other format."""
    has_header = len(rows) > len(rows[-1]) or rows[0][:1] == [""] or bool(np.isnan(_parse_float_or_nan(rows[0][-1])))
    body = rows[1:] if has_header else rows
    size = len(body)
    has_row_names = len(body[0]) == size + 1
    cells = [row[1:] for row in body] if has_row_names else body
    if {len(row) for row in cells} != {size}:
        return None
    limits.check_limit("links", size * (size - 1) // 2, limits.MAX_LINKS)
    column_names = rows[0][-size:] if has_header else list(map(str, range(size)))
    names = [row[0] for row in body] if has_row_names else column_names
    delay_ms = np.array([[_parse_float_or_nan(cell or "0") for cell in row] for row in cells])
    is_near_zero = _compute_near_zero_diagonal_mask(delay_ms)
    is_possible_link_list = size <= 3 and not is_near_zero.all()
    if (np.diag(delay_ms) == 0 if is_possible_link_list else is_near_zero).mean() <= 0.5 or len(names) != size:
        return None
    if invalid_cells := np.argwhere(np.isnan(delay_ms) | np.diag(~is_near_zero)).tolist():
        row, column = invalid_cells[0]
        raise InputError(
            f"the file appears to be a delay matrix, but row {row + 1}, column {column + 1} has "
            f"{cells[row][column]!r:.40}: expected {'a value near 0' if row == column else 'a number'}"
        )
    if has_header and column_names != names:
        raise InputError(
            f"the column names of the delay matrix differ from its row names, got {format_names(column_names, 10)} "
            f"and {format_names(names, 10)}: list both in the same order"
        )
    corner = rows[0][0] if has_header and len(rows[0]) > size else ""
    unit = columns.parse_unit(corner, "delay")
    if not unit and _has_unsupported_unit_or_quantity(file_stem):
        raise InputError(
            f"a matrix is read as delays in ms, but the file name {file_stem!r} indicates another unit or quantity: "
            "rename the file, or add row names, column names and a top-left cell such as delay_us"
        )
    links, link_ms = _extract_links_from_delay_matrix(delay_ms * get_unit_conversion_factor(corner, "delay"))
    note = f"the file is read as a matrix of one-way delays in {unit or 'ms'}; each link gets the faster direction"
    return RawGraph(names, links, link_ms, np.full(len(links), np.nan), notes=(note,))


def _compute_near_zero_diagonal_mask(delay_ms: Array) -> Array:
    """Return a boolean mask that is true for each row of `delay_ms` whose diagonal entry is approximately 0.

    The tolerance is the larger of half the minimum and a tenth of the median of the row's positive off-diagonal
    entries.
    """
    off_diagonal = np.ma.masked_where(np.eye(len(delay_ms), dtype=bool) | ~(delay_ms > 0), delay_ms)
    tolerance_ms = np.maximum(off_diagonal.min(axis=1) / 2, np.ma.median(off_diagonal, axis=1) / 10).filled(0)
    return np.asarray(np.abs(np.diag(delay_ms)) <= tolerance_ms)


def _extract_links_from_delay_matrix(delay_ms: Array) -> tuple[Array, Array]:
    """Return the [L, 2] links and the [L] link delays of the matrix `delay_ms`. An entry <= 0 denotes no link."""
    delay_ms = np.where((delay_ms <= 0) | np.eye(len(delay_ms), dtype=bool), np.inf, delay_ms)
    delay_ms = np.minimum(delay_ms, delay_ms.T)
    # A link that is no faster than a two-hop path changes no shortest path, and is omitted for speed.
    two_hop_ms = np.array([(row[:, None] + delay_ms).min(axis=0) for row in delay_ms])
    is_link = np.triu(delay_ms < two_hop_ms, 1)
    return np.argwhere(is_link), delay_ms[is_link]


def _has_unsupported_unit_or_quantity(file_stem: str) -> bool:
    """Return whether a word of `file_stem` indicates that the values are not delays in ms."""
    return any(map(_OTHER_QUANTITY_PATTERN.fullmatch, re.split(r"[\W_]+", file_stem)))


def _parse_float_or_nan(text: str) -> float:
    return float(text.replace(",", ".")) if re.fullmatch(r"-?\d*[.,]?\d+([eE][-+]?\d+)?", text) else np.nan
