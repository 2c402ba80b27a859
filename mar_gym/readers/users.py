"""The reader of the scenario field `users`: a list of user positions, as in the EUA data set."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.readers.columns import POSITION_ALIASES, ColumnSchema, has_position_roles
from mar_gym.readers.dropped_rows import check_dropped_rows
from mar_gym.readers.positions import map_rows_to_sites
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.readers.table_loader import open_table

_SCHEMA = ColumnSchema(POSITION_ALIASES, has_position_roles, "latitude and longitude, or x and y")


class UserCounts(NamedTuple):
    """The [N] `counts` of users per nearest router, with the reader's `notes` and `warnings`."""

    counts: Array
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def read_user_counts(source: object, sites: NamedTopology) -> UserCounts:
    """Read the user positions in `source`, a path or a data frame, and count them per nearest router in `sites`."""
    with open_table(source, _SCHEMA) as table:
        site = map_rows_to_sites(table, sites)
    counts = np.bincount(site[site >= 0], minlength=sites.topology.routers)
    notes = *table.describe_columns(), f"{counts.sum():,} positions, mapped to {np.count_nonzero(counts):,} routers"
    warnings = check_dropped_rows(site, [table.locations], "users")
    return UserCounts(counts.astype(float), tuple(f"users: {note}" for note in notes), warnings)
