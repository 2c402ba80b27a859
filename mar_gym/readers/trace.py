"""The reader of the scenario field `trace`: records of the site of each user over time."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import get_format_suffix
from mar_gym.readers import columns
from mar_gym.readers.dropped_rows import AMBIGUOUS_TIME, DUPLICATE_TIME, NEGATIVE_DURATION, check_dropped_rows
from mar_gym.readers.positions import map_rows_to_sites
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.readers.table import RowLocations, Table
from mar_gym.readers.table_formats import TABLE_SUFFIXES
from mar_gym.readers.table_loader import iter_tables
from mar_gym.readers.time_parser import MAX_UNIX_S, MIN_UNIX_S
from mar_gym.readers.trace_times import TimeSettings, format_column_hint, read_record_times

_USER_NOUNS = ("user", "taxi", "cab", "vehicle", "driver", "device", "ue")
_TIMESTAMP_ALIASES = ("timestamp", "time", "datetime", "unix_time", "timestep_time", "ts", "t")
_ALIASES: columns.Aliases = {
    "user": (*(f"{noun}{suffix}" for noun in _USER_NOUNS for suffix in ("_id", "")), "uid", "id"),
    "time": ("start_time", *_TIMESTAMP_ALIASES, "start", "begin", "date"),
    "end": ("end_time", "stop_time", "end", "until"),
    "day": ("date", "day"),
    "site": (*columns.SITE_IDS, "router", "node", "node_id", *columns.SITE_NAMES),
    "polyline": ("polyline",),
    **columns.POSITION_ALIASES,
}
_POLYLINE_INTERVAL_S = 15  # the sampling interval of the Porto taxi data set


@dataclass(frozen=True)
class Trace:
    """The records of a mobility trace, sorted by user and then by time."""

    user: Array  # indices into `user_names`
    time_s: Array
    site: Array  # router indices
    end_s: Array | None  # the end of each record, if the trace has an end column
    user_names: Sequence[str]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class _Records(NamedTuple):
    """The unsorted records of a trace. `site` is a router index, or a negative error code from `dropped_rows`."""

    user: Array
    time_s: Array
    site: Array
    end_s: Array | None = None


def read_trace(
    source: object, sites: NamedTopology, trace_columns: columns.ExplicitColumns, time_settings: TimeSettings
) -> Trace:
    """Read `source` with the scenario's `trace_columns` and `time_settings`, and map its positions to `sites`.

    `source` is a data frame, a file, a directory, a glob pattern or a list of files. In the last three cases, a file
    without a user column contains the records of one user.
    """
    sources = _expand_trace_source(source)
    requires_user = sources[0] is source and not (isinstance(source, Path) and get_format_suffix(source) == ".plt")
    user_indices: dict[str, int] = {}
    parts, locations, notes = list[_Records](), list[RowLocations](), list[str]()
    for table in iter_tables(sources, _build_trace_schema(trace_columns, requires_user)):
        parts.append(_read_trace_records(table, sites, time_settings, user_indices))
        locations.append(table.locations)
        notes += table.describe_columns()
        limits.check_limit("trace: rows", sum(len(part.user) for part in parts), limits.MAX_TRACE_ROWS)
    if len({part.end_s is None for part in parts}) > 1:
        raise InputError(
            "trace: either all files or none must have an end time column, got "
            f"{sum(part.end_s is not None for part in parts)} of {len(parts)} tables with one"
        )
    records = _Records(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True) if arrays[0] is not None))
    del parts

    user, time_s, site, end_s = records
    order = np.flatnonzero(site >= 0)
    order = order[np.lexsort((time_s[order], user[order]))]
    # Of the rows with equal user and time, the first is kept. The others are reported only if their site differs.
    is_first = np.r_[True, (np.diff(user[order]) != 0) | (np.diff(time_s[order]) != 0)][: len(order)]
    kept_rows, duplicate_rows = order[is_first], order[~is_first]
    is_conflict = site[duplicate_rows] != site[kept_rows[np.cumsum(is_first)[~is_first] - 1]]
    site[duplicate_rows[is_conflict]] = DUPLICATE_TIME
    warnings = check_dropped_rows(site, locations, "trace")
    if merged_count := np.count_nonzero(~is_conflict):
        notes.append(f"merged {merged_count:,} duplicate rows")
    time_s = time_s[kept_rows]
    end_s = None if end_s is None else np.maximum.reduceat(end_s[order], np.flatnonzero(is_first))
    notes.append(_describe_time_span(time_s.min(), (time_s if end_s is None else end_s).max()))
    unique_notes = tuple(f"trace: {note}" for note in dict.fromkeys(notes))
    return Trace(user[kept_rows], time_s, site[kept_rows], end_s, list(user_indices), unique_notes, warnings)


def _describe_time_span(start_s: float, end_s: float) -> str:
    is_calendar_time = start_s >= MIN_UNIX_S and end_s < MAX_UNIX_S
    start, end = (np.datetime64(int(s), "s") if is_calendar_time else f"{s:,.10g} s" for s in (start_s, end_s))
    return f"from {start} to {end}, which is {(end_s - start_s) / 3600:,.4g} hours"


def _expand_trace_source(source: object) -> Sequence[object]:
    """Return the files and data frames of `source`, with lists, directories and glob patterns expanded."""
    if isinstance(source, list | tuple):
        return [item for part in source for item in _expand_trace_source(part)]
    if not isinstance(source, Path) or source.is_file():
        return [source]
    if source.is_dir():
        # GeoLife stores its tracks in subdirectories, next to text files that are not tracks.
        files = [file for file in source.rglob("*") if get_format_suffix(file) == ".plt"]
        files = files or [file for file in source.iterdir() if get_format_suffix(file) in TABLE_SUFFIXES]
        if not files:
            raise InputError(f"trace: the directory {source} has no file that ends with {', '.join(TABLE_SUFFIXES)}")
    else:
        files = [Path(name) for name in glob.glob(str(source), recursive=True)]  # noqa: PTH207
    return sorted(file for file in files if not file.name.startswith((".", "~$"))) or [source]


def _build_trace_schema(explicit: columns.ExplicitColumns, requires_user: bool) -> columns.ColumnSchema:
    names = {role: name for role, name in explicit.items() if name} if isinstance(explicit, Mapping) else {}
    aliases = dict(_ALIASES)
    if "site" not in names and names.keys() & columns.POSITION_ALIASES.keys():
        del aliases["site"]
    required_roles = {"time", "user"} if requires_user else {"time"}

    def has_required_roles(roles: set[str]) -> bool:
        return roles >= required_roles and ("site" in roles or "polyline" in roles or columns.has_position_roles(roles))

    hint = f"trace_columns requires {', '.join(names.values())}" if names else "the field trace_columns can name them"
    description = f"user, time, and site or position ({hint}; use the field users for positions without times)"
    return columns.ColumnSchema(aliases, has_required_roles, description, explicit, _infer_rome_header)


def _infer_rome_header(rows: list[list[str]]) -> Sequence[str]:
    """Return the column names of the Rome taxi data set if `rows` have its format, and otherwise `()`."""
    return ("user", "time", "point") if len(rows[0]) == 3 and rows[0][2].upper().startswith("POINT") else ()


def _read_trace_records(
    table: Table, sites: NamedTopology, settings: TimeSettings, user_indices: dict[str, int]
) -> _Records:
    """Read the rows of `table`, and add its new users to `user_indices`."""
    offset_s = _explode_polylines(table) if "polyline" in table else 0
    site = map_rows_to_sites(table, sites)
    if "user" in table:
        names, codes = table.factorize_column("user")
        _reject_row_number_as_user_id(table, codes)
    else:
        names = [_get_user_name(Path(str(origin))) for origin in table.locations.origins]
        codes = table.locations.origin_index
    user = np.array([user_indices.setdefault(name, len(user_indices)) for name in names], np.int32)[codes]
    time_s, end_s = read_record_times(table, user, settings)
    site[(site >= 0) & np.isnan(time_s)] = AMBIGUOUS_TIME
    if end_s is not None:
        site[(site >= 0) & np.isnan(end_s)] = AMBIGUOUS_TIME
        site[(site >= 0) & (end_s < time_s)] = NEGATIVE_DURATION
    return _Records(user, time_s + offset_s, site, end_s)


def _get_user_name(path: Path) -> str:
    """Return the name of the user whose records are at `path`. GeoLife stores them in USER/Trajectory."""
    return Path(path.parent.parent.name if path.parent.name == "Trajectory" else path.name.removesuffix(".gz")).stem


def _reject_row_number_as_user_id(table: Table, codes: Array) -> None:
    """Raise `InputError` if the user column of `table` is named "id" and appears to contain row numbers.

    `codes` is the user index of each row. The check fails if the number of distinct values in the first file exceeds
    both 1 and 95% of its row count.
    """
    user_column = table.get_column_name("user")
    if table.is_explicit_role("user") or columns.normalize_name(user_column) != "id":
        return
    is_first_file = table.locations.origin_index == table.locations.origin_index[0]
    line_count = len(np.unique(table.locations.numbers[is_first_file]))
    if len(np.unique(codes[is_first_file])) > max(0.95 * line_count, 1):  # a few rows may be duplicates
        candidates = [name for name in table.get_unused_columns() if name != table.get_column_name("time")]
        hint = format_column_hint("user", *candidates[:5], user_column, comment="each file contains one user")
        raise InputError(
            f"{table.origin}: {user_column!r} differs in nearly every row, so it may be a row number and not the user. "
            + hint
        )


def _explode_polylines(table: Table) -> Array:
    """Expand each polyline in `table` to one row per point, and return the time offset of each row in seconds."""
    points = f"try_cast({table.get_text_sql('polyline')} AS DOUBLE[2][])"
    is_valid = table.fetch_array(f"coalesce(list_count({points}) = len({points}), false)")
    table.check_rows(is_valid, "polyline", "is not a list of [longitude, latitude] pairs")
    point_index = table.explode_list_column("polyline", points)
    table.set_column_sql("longitude", f"{table.get_column_sql('polyline')}[1]")
    table.set_column_sql("latitude", f"{table.get_column_sql('polyline')}[2]")
    return point_index * _POLYLINE_INTERVAL_S
