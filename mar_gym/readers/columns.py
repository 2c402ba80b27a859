"""Assignment of a role, such as "latitude", and a unit to each column or attribute, based on its name."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mar_gym.readers.units import UNITS_BY_ROLE

type Aliases = Mapping[str, Sequence[str]]  # for each role, the accepted column names in order of priority
# The scenario field `topology_columns` or `trace_columns`. A mapping has a column name for some roles, where "" means
# that no column has the role. A sequence has the names of all columns of a table without a header.
type ExplicitColumns = Mapping[str, str] | Sequence[str]

DEGREE_ALIASES: Aliases = {"latitude": ("latitude", "lat"), "longitude": ("longitude", "lon", "lng", "long")}
PLANAR_ALIASES: Aliases = {axis: (axis, f"pos_{axis}", f"{axis}_pos", f"vehicle_{axis}") for axis in "xy"}
_POINT_ALIASES: Aliases = {"point": ("point", "position", "location", "geometry", "geom", "wkt")}
POSITION_ALIASES: Aliases = {**DEGREE_ALIASES, **PLANAR_ALIASES, **_POINT_ALIASES}
SITE_IDS = ("site_id", "site", "cell_id", "cell", "tower_id", "tower", "station_id", "station", "base_station", "bs_id")
SITE_NAMES = ("site_name", "cell_name", "tower_name", "station_name", "node_name")
MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none")  # in lowercase

_SUFFIX_PATTERN = re.compile(r"(.*)(?:[\W_]|(?<=[a-z])(?=[A-Z]))([^\W_]+)[\W_]*")


@dataclass(frozen=True)
class ColumnSchema:
    """The columns that a reader accepts.

    Attributes:
        aliases: The accepted column names of each role.
        is_sufficient: A predicate that returns whether a set of roles includes all required roles.
        description: A description of the required roles, for error messages.
        explicit: The user's column names, which override `aliases`.
        infer_header: Returns the column names for the first rows of a known format without a header, or else `()`.
    """

    aliases: Aliases
    is_sufficient: Callable[[set[str]], bool] = bool
    description: str = ""
    explicit: ExplicitColumns = field(default_factory=dict)
    infer_header: Callable[[list[list[str]]], Sequence[str]] = lambda rows: ()

    @property
    def explicit_header(self) -> Sequence[str]:
        """The column names in `explicit` if it is a sequence, and otherwise `()`."""
        return () if isinstance(self.explicit, Mapping) else self.explicit

    @property
    def explicit_roles(self) -> Mapping[str, str]:
        """The user's column name for each role if `explicit` is a mapping, and otherwise `{}`."""
        return self.explicit if isinstance(self.explicit, Mapping) else {}

    def is_valid_header(self, header: Sequence[str | None]) -> bool:
        """Return whether `header` has a column for each required role and for each name in `explicit_roles`."""
        roles = set(self.assign_roles(header))
        explicit_roles = {role for role, name in self.explicit_roles.items() if name}
        return explicit_roles <= roles and self.is_sufficient(roles)

    def assign_roles(self, header: Sequence[str | None]) -> dict[str, int]:
        """Return the column index in `header` for each role. A column is assigned to the first role that matches."""
        names = [normalize_name(name or "") for name in header]
        stems = [_split_name_suffix(name or "") for name in header]
        roles: dict[str, int] = {}
        for role, aliases in self._normalized_aliases_by_role.items():
            units = UNITS_BY_ROLE.get(role, {})
            candidates = [*enumerate(names), *((k, stem) for k, (stem, suffix) in enumerate(stems) if suffix in units)]
            matches = (k for alias in aliases for k, name in candidates if name == alias)
            if (index := next((k for k in matches if k not in roles.values()), None)) is not None:
                roles[role] = index
        return roles

    @functools.cached_property
    def _normalized_aliases_by_role(self) -> dict[str, list[str]]:
        explicit = {role: [name] if name else [] for role, name in self.explicit_roles.items()}
        aliases = explicit | {role: list(names) for role, names in self.aliases.items() if role not in explicit}
        return {role: list(map(normalize_name, names)) for role, names in aliases.items()}


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return the column or attribute `name` in lowercase, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def parse_unit(name: str, role: str) -> str | None:
    """Return the unit that the column `name` specifies for `role`, as in `timestamp_ms` or `Length (m)`."""
    return UNITS_BY_ROLE.get(role, {}).get(_split_name_suffix(name)[1] or normalize_name(name))


def has_position_roles(roles: set[str]) -> bool:
    """Return whether `roles` includes a latitude and a longitude, an x and a y, or a point."""
    return any(roles >= set(aliases) for aliases in (DEGREE_ALIASES, PLANAR_ALIASES, _POINT_ALIASES))


@functools.lru_cache(maxsize=4096)
def _split_name_suffix(name: str) -> tuple[str, str]:
    """Return the normalized stem and suffix of `name`. The suffix is the last word, or "" for a one-word name."""
    match = _SUFFIX_PATTERN.fullmatch(name[:200])
    return (normalize_name(match[1]), normalize_name(match[2])) if match else (normalize_name(name), "")
