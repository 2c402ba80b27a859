"""Reading the position in each row of a table, and mapping each row to a router."""

from typing import Literal, cast

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.readers import geography
from mar_gym.readers.columns import DEGREE_ALIASES, PLANAR_ALIASES
from mar_gym.readers.dropped_rows import NO_POSITION, TOO_FAR
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.readers.table import Table
from mar_gym.readers.units import METRES_PER_UNIT

_MIN_SEARCH_RADIUS_KM = 100  # the radius is larger if the sites are farther apart
_CHUNK_SIZE = 1_000_000  # positions in one nearest-neighbour query
_NUMBER_PATTERN = r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?"
_POINT_PATTERN = rf"^(?i:point)? ?[(\[]? ?({_NUMBER_PATTERN})[ ,;/]+({_NUMBER_PATTERN}) ?[)\]]?$"


def get_position_kind(table: Table) -> Literal["degrees", "planar", "point"]:
    """Return which columns of `table` contain the position: latitude and longitude, x and y, or one point column."""
    has_degrees, has_planar = (all(role in table for role in roles) for roles in (DEGREE_ALIASES, PLANAR_ALIASES))
    if has_degrees and not (has_planar and table.schema.explicit_roles.get("x")):
        return "degrees"
    return "planar" if has_planar else "point"


def read_positions(table: Table, required: bool = False) -> tuple[Array, geography.Coordinates | None]:
    """Return the [rows, 2] positions in `table`, and their coordinate system if the header specifies it.

    A position is (longitude, latitude) or (x, y). If `required` is true, raise `InputError` for a missing or
    out-of-range value.
    """
    kind = get_position_kind(table)
    if kind == "degrees":
        bounds = {role: bound if required else np.inf for role, bound in geography.MAX_DEGREES.items()}
        columns = [table.read_numbers(role, -bound, bound, required) for role, bound in bounds.items()]
        return np.column_stack(columns), "degrees"
    if kind == "planar":
        x_unit, y_unit = table.get_column_unit("x"), table.get_column_unit("y")
        if x_unit and y_unit and x_unit != y_unit:
            raise InputError(
                f"{table.origin}: {table.get_column_name('x')!r} and {table.get_column_name('y')!r} "
                f"must have the same unit, got {x_unit} and {y_unit}"
            )
        positions = np.column_stack([table.read_numbers(role, required=required) for role in PLANAR_ALIASES])
        return positions, cast(geography.Coordinates | None, x_unit or y_unit)
    text = table.get_text_sql("point")
    is_valid = table.fetch_array(f"{text} = '' OR regexp_matches({text}, '{_POINT_PATTERN}')")
    table.check_rows(is_valid, "point", "is not a pair of numbers")
    axes = (f"try_cast(regexp_extract({text}, '{_POINT_PATTERN}', {group}) AS DOUBLE)" for group in (1, 2))
    return np.column_stack([table.fetch_floats(sql) for sql in axes]), None


def map_rows_to_sites(table: Table, sites: NamedTopology) -> Array:
    """Return the router index in `sites` for each row of `table`, or a negative error code from `dropped_rows`.

    Positions without a unit in the header are in the coordinate system of `sites`.
    """
    if "site" in table:
        return _map_site_names_to_routers(table, sites)
    (positions, system), topology = read_positions(table), sites.topology
    if topology.positions is None or (system == "degrees" and not topology.geographic):
        content = "latitudes and longitudes" if system == "degrees" else "positions"
        raise InputError(f"{table.origin} has {content}, but the topology has none")
    if sites.has_assumed_degrees and system != "degrees":
        geography.reject_ambiguous_coordinates("the topology's x and y")
    if not topology.geographic:
        return _find_nearest_sites(positions * METRES_PER_UNIT.get(system or sites.coordinates or "", 1), sites)
    if get_position_kind(table) == "point":
        return _map_points_to_sites(table, positions, sites)
    if system in METRES_PER_UNIT or not (system or geography.is_possibly_geographic(positions)):
        unit = f"in {system}" if system else "without a unit, which are assumed to be in metres"
        raise InputError(f"{table.origin} has x and y {unit}, but the topology has latitudes and longitudes")
    return _find_nearest_sites(positions, sites)


def _map_points_to_sites(table: Table, points: Array, sites: NamedTopology) -> Array:
    """Return the nearest of `sites` for each of the `points` of `table`, using the axis order with more matches."""
    candidates = _find_nearest_sites(points, sites), _find_nearest_sites(points[:, ::-1], sites)
    worse, better = sorted(candidates, key=lambda site: np.count_nonzero(site >= 0))
    if np.count_nonzero(worse >= 0) > 0.75 * np.count_nonzero(better >= 0):
        problem = "matches the topology with the latitude first or last: use separate latitude and longitude columns"
        table.check_rows(worse == better, "point", problem)
    return better


def _map_site_names_to_routers(table: Table, sites: NamedTopology) -> Array:
    names, codes = table.factorize_column("site", required=False)
    # A spreadsheet or a data frame may have converted the id 7 to 7.0 in either file.
    indices = {name.removesuffix(".0"): router for name, router in sites.router_indices.items()}
    indices |= sites.router_indices
    routers = [indices.get(name, indices.get(name.removesuffix(".0"))) if name else NO_POSITION for name in names]
    if None in routers:
        row = int(np.array([router is None for router in routers])[codes].argmax())
        name = names[codes[row]]
        hint = sites.naming_hint or format_suggestion(name, indices)
        table.reject_row(row, f"unknown site {name!r}: the name matches no router, or more than one; {hint}")
    return np.asarray(np.array(routers, np.int32)[codes])


def _find_nearest_sites(positions: Array, sites: NamedTopology) -> Array:
    from scipy.spatial import KDTree

    site_positions, geographic = sites.topology.positions, sites.topology.geographic
    assert site_positions is not None
    candidates = np.setdiff1d(np.flatnonzero(~np.isnan(site_positions).any(axis=1)), sites.outliers)
    tree = KDTree(geography.convert_to_cartesian_km(site_positions[candidates], geographic))
    max_spacing_km = tree.query(tree.data, k=[min(2, len(candidates))])[0].max()
    radius_km = max(_MIN_SEARCH_RADIUS_KM, 2 * max_spacing_km)
    site = np.full(len(positions), NO_POSITION, np.int32)
    for start in range(0, len(positions), _CHUNK_SIZE):
        chunk, chunk_site = positions[start : start + _CHUNK_SIZE], site[start : start + _CHUNK_SIZE]
        is_known = np.isfinite(chunk).all(axis=1)
        if geographic:
            is_known &= chunk.any(axis=1)  # GPS loggers write (0, 0) for a missing position
        points = geography.convert_to_cartesian_km(chunk[is_known], geographic)
        _, nearest = tree.query(points, distance_upper_bound=radius_km, workers=-1)
        chunk_site[is_known] = np.r_[candidates, TOO_FAR][nearest]  # without a match, KDTree returns len(candidates)
        if geographic:
            chunk_site[is_known & geography.is_outside_degree_range(chunk)] = TOO_FAR
    return site
