"""Parsing of the start and end times of a trace's records from its `time`, `day` and `end` columns."""

import re
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers.columns import normalize_name
from mar_gym.readers.messages import format_scenario_hint
from mar_gym.readers.table import Table
from mar_gym.readers.time_parser import (
    MIN_UNIX_S,
    ParsedTimes,
    infer_numeric_time_format,
    is_numeric_column,
    parse_times,
)
from mar_gym.readers.time_zones import convert_local_times_to_utc, find_dst_transition, parse_time_zone
from mar_gym.readers.units import DAY_S, NANOSECONDS_PER_UNIT

_DURATION_PATTERN = re.compile(r"(?i)duration|dwell|elapsed|session.?length|^(dur|stay)(\b|_)")
_DAY_PATTERN = re.compile(r"(?i:^d$|(\b|_)((week)?day|date|dow)(\b|_|id))|[a-z](Day|Date)|^(day|date)[A-Z]")
_MAX_DAY_INDEX = 100_000  # a larger number is a date


class TimeSettings(NamedTuple):
    """The scenario fields `time_format` and `time_zone`."""

    format: str | None = None
    zone: str | None = None


def read_record_times(table: Table, user: Array, settings: TimeSettings) -> tuple[Array, Array | None]:
    """Return the start time in seconds of each row of `table`, and the end time, or None without an end column.

    `user` is the user index of each row, and `settings` contains the time format and the time zone. An ambiguous
    local time is NaN.
    """
    start_format = settings.format or _get_header_time_unit(table, "time")
    if start_format is None and is_numeric_column(table, "time"):
        start_format = infer_numeric_time_format(table, "time")
    times = {"time": parse_times(table, "time", start_format)}
    if "end" in table:
        times["end"] = parse_times(table, "end", settings.format or _get_header_time_unit(table, "end") or start_format)
    start_s = times["time"].seconds
    lacks_date = times["time"].kind in ("number", "time_of_day") and start_s.max() < MIN_UNIX_S
    if lacks_date and "day" in table:
        offset_s, is_date = _read_day_offsets(table, start_s)
        for role, parsed in times.items():
            times[role] = parsed._replace(seconds=parsed.seconds + offset_s, kind="local" if is_date else "number")
    elif lacks_date and not table.is_explicit_role("day"):
        _reject_unmapped_day_column(table, start_s)
    elif table.schema.explicit_roles.get("day") in table.get_unused_columns():
        raise InputError(f"trace_columns.day has no effect: the times in {table.origin} already include dates")
    if "end" not in table and not table.is_explicit_role("end"):
        _reject_unmapped_end_column(table)
    seconds = {role: _apply_time_zone(table, role, parsed, user, settings.zone) for role, parsed in times.items()}
    return seconds["time"], seconds.get("end")


def format_column_hint(role: str, *names: str, comment: str = "ignore the column") -> str:
    """Return a hint with the `trace_columns` settings that assign `role` to one of the columns `names`, or to none.

    `comment` is the TOML comment for the setting that assigns no column.
    """
    lines = [f'trace_columns = {{ {role} = "{name}" }}' for name in names]
    return format_scenario_hint(*lines, f'trace_columns = {{ {role} = "" }}  # {comment}')


def _get_header_time_unit(table: Table, role: str) -> str | None:
    unit = table.get_column_unit(role)
    return unit if unit in NANOSECONDS_PER_UNIT and is_numeric_column(table, role) else None


def _read_day_offsets(table: Table, seconds: Array) -> tuple[Array, bool]:
    """Return the offsets in seconds that the day column of `table` adds to the times `seconds`, and a flag.

    The flag is true if the column contains dates, and false if it contains day indices.
    """
    try:
        day_s, is_date = _parse_day_column(table)
    except InputError as error:
        raise InputError(f"{error}. {format_column_hint('day')}") from None
    day_name = table.get_column_name("day")
    for name, sql in table.get_unused_columns().items():
        if not is_date and normalize_name(name) in ("month", "year") and not table.is_constant_expression(sql):
            raise InputError(f"{table.origin}: the date is split over {day_name!r} and {name!r}: merge the columns")
    offset_s = day_s - seconds // DAY_S * DAY_S
    if not np.ptp(offset_s):  # the times already include the days
        return offset_s, is_date
    is_possibly_cumulative = seconds.max() >= 2 * DAY_S or (np.diff(day_s[np.lexsort((-day_s, seconds))]) >= 0).all()
    if np.ptp(day_s) and is_possibly_cumulative and not table.is_explicit_role("day"):
        hint = format_column_hint("day", day_name, comment="the time is cumulative")
        time_name = table.get_column_name("time")
        raise InputError(f"{table.origin}: {time_name!r} may restart on each {day_name!r}, or be cumulative. {hint}")
    return day_s, is_date


def _parse_day_column(table: Table) -> tuple[Array, bool]:
    """Return the start time in seconds of the day in each row of `table`, and a flag.

    The flag is true if the day column contains dates, and false if it contains day indices.
    """
    if not is_numeric_column(table, "day"):
        return parse_times(table, "day", None).seconds, True
    days = table.read_numbers("day")
    if days.max() > _MAX_DAY_INDEX:
        table.check_rows(days >= 10**7, "day", "is not a date with a four-digit year")
        return parse_times(table, "day", "%Y%m%d").seconds, True
    table.check_rows(days % 1 == 0, "day", "is not an integer")
    return days * DAY_S, False


def _reject_unmapped_day_column(table: Table, seconds: Array) -> None:
    """Raise `InputError` if `seconds` may be times of day, and an unused column of `table` may contain the day."""
    for name, sql in table.get_unused_columns().items():
        if _DAY_PATTERN.search(name) and seconds.max() < 2 * DAY_S and not table.is_constant_expression(sql):
            hint = format_column_hint("day", name)
            raise InputError(
                f"{table.origin}: column {name!r} may contain the date, but trace_columns.day is not set. {hint}"
            )


def _reject_unmapped_end_column(table: Table) -> None:
    """Raise `InputError` if an unused column of `table` may contain the end time or the duration of each record."""
    start_sql = table.get_column_sql("time")
    starts = table.fetch_numeric_sample(start_sql)
    for name, sql in table.get_unused_columns().items():
        if _DURATION_PATTERN.search(name):
            hint = f"If it is, convert it to end times. {format_column_hint('end')}"
            raise InputError(f"{table.origin}: {name!r} may be the duration of each record. {hint}")
        if np.isnan(starts).all():
            is_other_time = f"coalesce(regexp_matches({sql}, '\\d:\\d\\d') AND {sql} != ({start_sql}), false)"
            is_possible_end = bool(table.fetch_numeric_sample(f"{is_other_time}::INT").mean() > 0.25)
        else:
            is_possible_end = _is_end_time_candidate(table.fetch_numeric_sample(sql), starts)
        if is_possible_end:
            hint = format_column_hint("end", name)
            raise InputError(f"{table.origin}: {name!r} may be the end of each record. {hint}")


def _is_end_time_candidate(values: Array, starts: Array) -> bool:
    """Return whether `values` may be the end times of the records that start at `starts`.

    At least 25% of `values` must be positive. Of their durations `values - starts`, at least 90% must be >= 0 and at
    least 50% must be > 0. The median duration must not exceed the range of `starts`, and the durations must have a
    smaller standard deviation than `values`.
    """
    is_present = values > 0  # the end of an open session is missing or 0
    if is_present.mean() < 0.25:
        return False
    values, durations = values[is_present], (values - starts)[is_present]
    if np.mean(durations >= 0) < 0.9 or np.mean(durations > 0) < 0.5:
        return False
    return bool(np.nanmedian(durations) <= np.ptp(starts) and np.nanstd(durations) < np.nanstd(values))


def _apply_time_zone(table: Table, role: str, times: ParsedTimes, user: Array, scenario_zone: str | None) -> Array:
    """Return `times.seconds`, converted to UTC if the rows or `scenario_zone` specify a zone."""
    if scenario_zone and (times.kind != "local" or times.zones):
        reason = "already have a time zone" if times.zones or times.kind == "utc" else "are not local datetimes"
        raise InputError(f"time_zone has no effect: the times in {table.origin} {reason}, got {scenario_zone!r}")
    if not (scenario_zone or times.zones):
        is_local = times.kind == "local" and role == "time" and table.get_column_unit(role) != "utc"
        if is_local and (row := find_dst_transition(times.seconds, user)) is not None:
            lines = 'time_zone = "Europe/Paris"  # or your zone', 'time_zone = "UTC"  # use the times unchanged'
            table.reject_row(row, f"the times show a daylight-saving transition. {format_scenario_hint(*lines)}")
        return times.seconds
    names, zone_index = times.zones or ([str(scenario_zone)], np.zeros(len(table), np.int8))
    seconds, exists = np.empty(len(table)), np.ones(len(table), bool)
    for index, name in enumerate(names):
        is_in_zone = zone_index == index
        if (zone := parse_time_zone(name)) is None:
            hint = "use an offset such as +01:00, or a name such as Europe/London"
            table.check_rows(~is_in_zone, role, f"has an ambiguous or unknown zone: {hint}")
        else:
            seconds[is_in_zone], exists[is_in_zone] = convert_local_times_to_utc(
                times.seconds[is_in_zone], user[is_in_zone], zone
            )
    table.check_rows(exists, role, "does not exist in its zone, because daylight saving skips that hour")
    return seconds
