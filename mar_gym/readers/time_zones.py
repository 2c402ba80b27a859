"""Conversion of local times to UTC across daylight-saving transitions."""

import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.readers.units import DAY_S

_HOUR_S = 3600
_TRANSITION_RESOLUTION_S = 900  # UTC offsets change at multiples of this
# Transitions occur on a Sunday of these months, before 04:00.
_TRANSITION_MONTHS, _LAST_TRANSITION_HOUR = (3, 4, 9, 10, 11), 3
# The abbreviations with a unique UTC offset. Others, such as BST, CST and IST, have different offsets by country.
_OFFSET_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_OFFSET_HOURS |= {"JST": 9, "KST": 9, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


def parse_time_zone(name: str) -> tzinfo | None:
    """Parse `name` as a UTC offset, an unambiguous abbreviation or an IANA time zone. Return None on failure."""
    if match := re.fullmatch(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?", name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if name.upper() in _OFFSET_HOURS:
        return timezone(timedelta(hours=_OFFSET_HOURS[name.upper()]))
    return zoneinfo.ZoneInfo(name) if "/" in name and name in zoneinfo.available_timezones() else None


def convert_local_times_to_utc(local_s: Array, user: Array, zone: tzinfo) -> tuple[Array, Array]:
    """Convert the local times `local_s` in `zone` to UTC seconds, and also return a mask of the times that exist.

    The rows must be in file order. In the repeated hour of a daylight-saving transition, the second occurrence starts
    at the row where the time of a `user` decreases. That user's times in the repeated hour are NaN unless there is
    exactly one such row.
    """
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return local_s - fixed_offset.total_seconds(), np.ones(len(local_s), bool)
    bins, bin_index = np.unique(local_s // _TRANSITION_RESOLUTION_S, return_inverse=True)
    bin_starts = [datetime.fromtimestamp(k * _TRANSITION_RESOLUTION_S, UTC).replace(tzinfo=zone) for k in bins]
    offsets = [[start.replace(fold=fold).utcoffset() for start in bin_starts] for fold in (0, 1)]
    first_s, second_s = local_s - np.array(offsets, "m8[s]").astype(float)[:, bin_index]
    utc_s = first_s.copy()
    repeated_rows = np.flatnonzero(first_s < second_s)
    user_days = np.column_stack([user[repeated_rows], local_s[repeated_rows] // DAY_S])
    group = np.unique(user_days, axis=0, return_inverse=True)[1]
    is_ascending = np.count_nonzero(_compute_user_time_deltas(local_s, user)[1] < 0) < len(local_s) / 2
    for rows in np.split(repeated_rows[np.argsort(group, kind="stable")], np.cumsum(np.bincount(group))[:-1]):
        rows = rows if is_ascending else rows[::-1]
        decreases = np.flatnonzero(np.diff(local_s[rows]) < 0)
        if len(decreases) == 1:
            later_rows = rows[decreases[0] + 1 :]
            utc_s[later_rows] = second_s[later_rows]
        else:
            utc_s[rows] = np.nan
    return utc_s, first_s <= second_s


def find_dst_transition(local_s: Array, user: Array) -> int | None:
    """Return the first row index at which a `user`'s times `local_s` indicate a daylight-saving transition, or None."""
    if not _compute_dst_window_mask(local_s).any():
        return None
    rows, step_s = _compute_user_time_deltas(local_s, user)
    if np.count_nonzero(step_s < 0) > np.count_nonzero(step_s > 0):  # the rows are in descending order
        row = find_dst_transition(local_s[::-1], user[::-1])
        return None if row is None else len(local_s) - 1 - row
    repeats_hour = (step_s < 0) & (step_s >= -_HOUR_S) & _compute_dst_window_mask(local_s[rows])
    if repeats_hour.sum() > np.count_nonzero(step_s < 0) / 2:  # the rows are otherwise sorted
        return int(rows[repeats_hour].min())
    previous_hour = local_s[rows] // _HOUR_S - 1
    skips_hour = (step_s > _HOUR_S) & (step_s <= _HOUR_S + 600) & _compute_dst_window_mask(previous_hour * _HOUR_S)
    skips_hour &= ~np.isin(previous_hour, local_s // _HOUR_S)
    return int(rows[skips_hour].min()) if skips_hour.any() else None


def _compute_user_time_deltas(seconds: Array, user: Array) -> tuple[Array, Array]:
    """Return the rows that have a previous row of the same `user`, and the difference in `seconds` from that row."""
    order = np.argsort(user, kind="stable")
    has_previous = np.diff(user[order]) == 0
    return order[1:][has_previous], np.diff(seconds[order])[has_previous]


def _compute_dst_window_mask(local_s: Array) -> Array:
    days = (local_s // DAY_S).astype("M8[D]")
    is_candidate = (local_s % DAY_S // _HOUR_S <= _LAST_TRANSITION_HOUR) & np.is_busday(days, "Sun")
    is_candidate[is_candidate] = np.isin(days[is_candidate].astype("M8[M]").astype(int) % 12 + 1, _TRANSITION_MONTHS)
    return np.asarray(is_candidate)
