"""Error codes for the dropped rows of a trace or a user list, and validation of the dropped fraction."""

from collections.abc import Sequence

import numpy as np

from mar_gym.common.arrays import Array, compute_segment_starts
from mar_gym.common.errors import InputError
from mar_gym.readers.table import RowLocations

# A row to drop has one of these codes instead of its router index.
NO_POSITION, TOO_FAR, DUPLICATE_TIME, NEGATIVE_DURATION, AMBIGUOUS_TIME = -1, -2, -3, -4, -5
_REASONS = {
    NO_POSITION: "with no position",
    TOO_FAR: "far from every site",
    DUPLICATE_TIME: "with the same user and time as a row at another site",
    NEGATIVE_DURATION: "that end before they start",
    AMBIGUOUS_TIME: "in the repeated hour of a daylight-saving transition that the row order does not resolve",
}
_MAX_DROPPED_FRACTION = 0.25


def check_dropped_rows(site: Array, locations: Sequence[RowLocations], field: str) -> tuple[str, ...]:
    """Return a tuple with a warning about the rows whose `site` is negative, or `()` if there are none.

    `site` has one entry for each row of the concatenated `locations`. `field` is the scenario field that the message
    names. Raise `InputError` if the fraction of dropped rows exceeds `_MAX_DROPPED_FRACTION`.
    """
    dropped_rows = np.flatnonzero(site < 0)
    table_starts = compute_segment_starts(np.array([len(table.numbers) for table in locations]))
    reasons = []
    for code, reason in _REASONS.items():
        if len(rows := dropped_rows[site[dropped_rows] == code]):
            table_index = np.searchsorted(table_starts, rows[0], "right") - 1
            location = locations[table_index].format_row_location(rows[0] - table_starts[table_index])
            reasons.append(f"{len(rows):,} {reason} (first: {location})")
    summary = f"{len(dropped_rows):,} of {len(site):,} rows"
    if len(dropped_rows) > _MAX_DROPPED_FRACTION * len(site):
        raise InputError(
            f"{field}: {summary} would be dropped, which exceeds {_MAX_DROPPED_FRACTION:.0%}: {'; '.join(reasons)}. "
            "Check the column order, and that the data and the topology cover the same region."
        )
    return (f"{field}: dropped {summary}: {'; '.join(reasons)}",) if reasons else ()
