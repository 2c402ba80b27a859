"""Parsing of timestamp columns (numbers, times of day, dates or datetimes) to seconds."""

import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.readers.messages import format_scenario_hint
from mar_gym.readers.table import Table
from mar_gym.readers.units import DAY_S, NANOSECONDS_PER_UNIT

MIN_UNIX_S, MAX_UNIX_S = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (1980, 2100))  # of a plausible date
TIME_UNIT_PATTERN = re.compile(rf"(\d+\.?\d*)? ?({'|'.join(NANOSECONDS_PER_UNIT)})")  # such as "ms" or "30min"

_NUMBER_PATTERN = re.compile(r"[-+−]?\d*[.,]?\d+\.?([eE][-+]?\d+)?")
_MAX_SECONDS = 1e11  # a larger number has a smaller unit
_DIGIT_FORMATS = {  # by the digit count of the largest value
    **dict.fromkeys((3, 4), ("%H%M", "%H%M%S")),
    **dict.fromkeys((5, 6), ("%H%M%S",)),
    8: ("%Y%m%d",),
    10: ("%Y%m%d%H", "%y%m%d%H%M"),
    12: ("%Y%m%d%H%M", "%y%m%d%H%M%S"),
    14: ("%Y%m%d%H%M%S",),
}
_DATE_FORMATS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y")
_TIME_OF_DAY_FORMATS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", "")
_ISO_BASIC_FORMATS = ["%Y%m%dT%H%M%S", "%Y%m%dT%H%M", "%Y%m%dT%H%M%S.%f", "%Y%m%d"]
_MERIDIEM_PATTERN = r"(?i) ?([ap])\.?m\.?$"
_ZONE_PATTERN = r"[:T]\d\d[\d.,]*(?: [AaPp][Mm]\b)? ?((?:UTC|GMT)? ?[+-]\d\d?(?::?\d\d)?|[A-Za-z][\w/+-]*)$"
_UNKNOWN_FORMAT = "has an unknown format, or a different format from the other rows: use ISO 8601"


class ParsedTimes(NamedTuple):
    """The parsed time of each row in `seconds`. `kind` is "local" for datetimes that are not yet converted to UTC."""

    seconds: Array
    kind: Literal["number", "time_of_day", "local", "utc"]
    zones: tuple[list[str], Array] | None = None  # for "local": the zone names in the rows, and each row's index


def is_numeric_column(table: Table, role: str) -> bool:
    """Return whether the first value in the column of `role` in `table` is a number."""
    return bool(_NUMBER_PATTERN.fullmatch(table.fetch_text(role)))


def infer_numeric_time_format(table: Table, role: str) -> str:
    """Return the time unit or `strptime` pattern that matches the numeric column of `role` in `table`.

    Raise `InputError` unless exactly one format matches.
    """
    values = _parse_time_column(table, role, [table.get_number_sql(role)])
    median = np.median(values)
    unix_s = {unit: median * NANOSECONDS_PER_UNIT[unit] / 1e9 for unit in ("ms", "us", "ns")}
    formats = ["s"] if median <= _MAX_SECONDS else [unit for unit in unix_s if MIN_UNIX_S <= unix_s[unit] < MAX_UNIX_S]
    patterns = _DIGIT_FORMATS.get(len(str(int(values.max()))), ()) if values.min() >= 0 else ()
    if (values % 1).any():
        patterns = tuple(f"{pattern}.%f" for pattern in patterns if pattern.endswith("%S") and median >= 10_000)
    formats += [pattern for pattern in patterns if _is_matching_time_pattern(table, role, pattern)]
    if len(formats) != 1:
        row, problem = int(values.argmax()), "matches several formats" if formats else "matches no known unit"
        hint = format_scenario_hint(*(f'time_format = "{choice}"' for choice in formats or ("s", *unix_s)))
        table.reject_row(row, f"the {role} {table.fetch_text(role, row)!r} {problem}. {hint}")
    return formats[0]


def parse_times(table: Table, role: str, time_format: str | None) -> ParsedTimes:
    """Parse the column of `role` in `table` as times in seconds.

    `time_format` is a time unit, a `strptime` pattern, or None to detect the date format.
    """
    if time_format is None:
        return _parse_datetime_column(table, role)
    if unit := TIME_UNIT_PATTERN.fullmatch(time_format):
        values = _parse_time_column(table, role, [table.get_number_sql(role)], "is not a number")
        unit_ns = float(unit[1] or 1) * NANOSECONDS_PER_UNIT[unit[2]]
        return ParsedTimes(values * (unit_ns / 1e9) if unit_ns >= 1e9 else values / (1e9 / unit_ns), "number")
    if _has_date_directive(time_format) and _is_time_of_day(table, role) and not time_format.startswith(("%H", "%I")):
        _prepend_day_column(table, role)
    problem = f"does not match time_format {time_format!r}"
    seconds = _parse_time_column(table, role, [_build_strptime_sql(table, role, time_format)], problem)
    if not _has_date_directive(time_format):
        return ParsedTimes(seconds % DAY_S, "time_of_day")
    return ParsedTimes(seconds, "utc" if re.search("%[zZ]", time_format) else "local")


def _is_time_of_day(table: Table, role: str) -> bool:
    return bool(re.match(r"\d\d?:\d\d", table.fetch_text(role)))


def _prepend_day_column(table: Table, role: str) -> None:
    if "day" not in table:
        hint = format_scenario_hint('time_format = "%H:%M:%S"  # if there is no date column')
        table.reject_row(0, f"the {role} has no date. If a column has the date, name it in trace_columns.day. {hint}")
    table.set_column_sql(role, f"{table.get_text_sql('day')} || ' ' || {table.get_text_sql(role)}")


def _has_date_directive(pattern: str) -> bool:
    return bool(re.search(r"%-?[dejcx]", pattern))


def _build_strptime_sql(table: Table, role: str, pattern: str) -> str:
    """Return an SQL expression that parses the column of `role` in `table` to seconds with the `strptime` `pattern`.

    All-digit values are first padded with leading zeros.
    """
    text = table.get_text_sql(role)
    if match := re.fullmatch(r"((?:%[YymdHMS])+)(\.%f)?", pattern):
        width = len(match[1]) + 2 * pattern.count("%Y")
        digits = f"regexp_replace({text}, '\\.0*$', '')"
        if match[2]:
            digits = f"CASE WHEN contains({text}, '.') THEN {text} ELSE {text} || '.0' END"
        text = f"repeat('0', {width} - length(split_part({digits}, '.', 1))) || {digits}"
    return f"""epoch(try_strptime({text}, '{pattern.replace("'", "''")}'))"""


def _is_matching_time_pattern(table: Table, role: str, pattern: str) -> bool:
    seconds = _build_strptime_sql(table, role, pattern)
    is_valid = (
        f"{seconds} BETWEEN {MIN_UNIX_S} AND {MAX_UNIX_S}" if _has_date_directive(pattern) else f"{seconds} IS NOT NULL"
    )
    return not table.has_matching_row(f"NOT coalesce({is_valid}, false)")


def _parse_datetime_column(table: Table, role: str) -> ParsedTimes:
    """Parse the column of `role` in `table` as dates or datetimes. A time of day is combined with the day column."""
    if _is_time_of_day(table, role):
        if "day" in table and is_numeric_column(table, "day"):
            table.set_column_sql(role, f"'1970-01-01 ' || {table.get_text_sql(role)}")
            return _parse_datetime_column(table, role)._replace(kind="time_of_day")
        _prepend_day_column(table, role)
    first_value = table.fetch_text(role)
    text, zones = _split_time_zone_suffixes(table, role)
    if table.has_matching_row(f"regexp_matches({text}, '[Mm]\\.?$')"):
        timestamps = _build_timestamp_sql_candidates(f"regexp_replace({text}, '{_MERIDIEM_PATTERN}', '')", first_value)
        timestamps = [_build_24_hour_timestamp_sql(timestamp, text) for timestamp in timestamps]
    else:
        timestamps = _build_timestamp_sql_candidates(text, first_value)
    return ParsedTimes(_parse_time_column(table, role, [f"epoch({sql})" for sql in timestamps]), "local", zones)


def _build_timestamp_sql_candidates(text: str, first_value: str) -> list[str]:
    """Return SQL expressions that parse `text` to a timestamp, one for each candidate format of `first_value`."""
    if re.match(r"\d{4}[^\d]|\d{8}(T|$)", first_value):
        normalized = f"replace({text}, ',', '.')"
        timestamp = f"coalesce(try_cast({normalized} AS TIMESTAMP), try_strptime({normalized}, {_ISO_BASIC_FORMATS}))"
        # DuckDB's cast ignores any trailing word, so it gets only digits and separators.
        return [f"CASE WHEN regexp_full_match({text}, '[-/.,:T0-9 ]+') THEN {timestamp} END"]
    has_short_year = bool(re.match(r"\d+/\d+/\d\d( |$)", first_value))  # %Y also accepts two digits
    dates = [date for date in _DATE_FORMATS if ("%y" in date) == has_short_year]
    return [f"try_strptime({text}, {[date + time for time in _TIME_OF_DAY_FORMATS]})" for date in dates]


def _split_time_zone_suffixes(table: Table, role: str) -> tuple[str, tuple[list[str], Array] | None]:
    """Return an SQL expression for the column of `role` in `table` without time zone suffixes, and the zones.

    The zones are the result of `Table.factorize_column` for the suffixes, or None if no row has a suffix.
    """
    text = table.get_text_sql(role)
    suffix = f"regexp_extract({text}, '{_ZONE_PATTERN}', 1)"
    has_no_suffix = f"{text} SIMILAR TO '[-/.0-9]{{10}}[ T][0-9:.]*'"
    zone = f"CASE WHEN {has_no_suffix} OR upper({suffix}) IN ('AM', 'PM') THEN '' ELSE {suffix} END"
    if not table.has_matching_row(f"{zone} != ''"):
        return text, None
    problem = "has no time zone, but other rows do: specify a zone in all rows or in none"
    table.check_rows(table.fetch_array(f"{zone} != ''"), role, problem)
    table.set_column_sql("zone", zone)
    return f"rtrim(left({text}, length({text}) - length({zone})))", table.factorize_column("zone")


def _build_24_hour_timestamp_sql(timestamp: str, text: str) -> str:
    """Return SQL that applies the AM or PM suffix of the expression `text` to the expression `timestamp`."""
    meridiem, hour = f"lower(regexp_extract({text}, '{_MERIDIEM_PATTERN}', 1))", f"hour({timestamp})"
    shifted = f"{timestamp} + to_hours(12 * ({meridiem} = 'p')::INT - 12 * ({hour} = 12)::INT)"
    return f"CASE WHEN {meridiem} != '' AND {hour} BETWEEN 1 AND 12 THEN {shifted} END"


def _parse_time_column(table: Table, role: str, parsers: list[str], problem: str = _UNKNOWN_FORMAT) -> Array:
    """Evaluate the SQL expressions `parsers` on `table`, and return the values of the one that parses every row.

    If there is none, raise `InputError` with the invalid value of `role` and the text `problem`.
    """
    parsers = [sql for sql, value in zip(parsers, table.fetch_row(parsers), strict=True) if value is not None]
    columns = map(table.fetch_floats, parsers or ["NULL::DOUBLE"])
    values, *alternatives = sorted(columns, key=lambda column: -np.isfinite(column).sum())
    table.check_rows(np.isfinite(values), role, problem)
    for alternative in alternatives:
        if np.isfinite(alternative).all():
            hint = 'write it as 2024-01-31, or specify its format, as in time_format = "%d/%m/%Y %H:%M:%S"'
            table.check_rows(alternative == values, role, f"may be day-first or month-first: {hint}")
    return values
