"""Geometry of positions, which are (longitude, latitude) in degrees if geographic, and otherwise (x, y)."""

from typing import Literal, NoReturn

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers.messages import format_scenario_hint

type Coordinates = Literal["degrees", "metres", "km", "drawing"]  # "drawing" has no scale, and gives no link lengths

MAX_DEGREES = {"longitude": 180, "latitude": 90}
_EARTH_RADIUS_KM = 6371.0


def convert_to_unit_vectors(positions: Array) -> Array:
    """Return the [..., 3] unit vectors of geographic `positions`."""
    longitude, latitude = np.moveaxis(np.radians(positions), -1, 0)
    radius = np.cos(latitude)
    return np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)], axis=-1)


def convert_vectors_to_degrees(vectors: Array) -> Array:
    """Convert the [N, 3] direction `vectors`, which need not be normalized, to [N, 2] longitudes and latitudes."""
    x, y, z = vectors.T
    return np.asarray(np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])))


def convert_to_cartesian_km(positions: Array, geographic: bool) -> Array:
    """Convert `positions` to Cartesian points in km, which preserves the ordering of their pairwise distances.

    `positions` are in degrees if `geographic` is true, and otherwise in metres.
    """
    return _EARTH_RADIUS_KM * convert_to_unit_vectors(positions) if geographic else positions / 1000


def compute_distance_km(start: Array, end: Array) -> Array:
    """Return the great-circle distances in km between the geographic positions `start` and `end`."""
    chord = np.linalg.norm(convert_to_unit_vectors(start) - convert_to_unit_vectors(end), axis=-1)
    return np.asarray(2 * _EARTH_RADIUS_KM * np.arcsin(np.minimum(chord / 2, 1)))


def compute_link_lengths(points: Array, links: Array) -> Array:
    """Return the Euclidean length of each of the [L, 2] `links`, in the unit of `points`."""
    return np.asarray(np.linalg.norm(points[links[:, 0]] - points[links[:, 1]], axis=1))


def compute_stereographic_projection(positions: Array) -> Array:
    """Return the stereographic projection of geographic `positions`, which preserves Delaunay neighbours."""
    points = convert_to_unit_vectors(positions)
    centre = points.mean(axis=0)
    centre = centre / np.linalg.norm(centre) if np.linalg.norm(centre) > 1e-9 else points[0]
    basis = np.linalg.svd(centre[None])[2][1:]
    return np.asarray(points @ basis.T / np.maximum(1 + points @ centre, 1e-9)[:, None])


def is_outside_degree_range(positions: Array) -> Array:
    """Return an [N] boolean mask that is true where `positions` is outside the longitude or latitude range."""
    return np.asarray((np.abs(positions) > tuple(MAX_DEGREES.values())).any(axis=1))


def is_possibly_geographic(positions: Array) -> bool:
    """Return whether `positions` are valid longitudes and latitudes, and not all in [-1, 1] as in a networkx layout."""
    return bool(not is_outside_degree_range(positions).any() and (np.abs(positions) > 1 + 1e-9).any())


def reject_ambiguous_coordinates(names: str) -> NoReturn:
    """Raise `InputError` because the columns or attributes `names` may contain geographic or planar coordinates."""
    lines = [f'coordinates = "{system}"' for system in ("degrees", "metres", "km")]
    hint = format_scenario_hint(*lines, 'coordinates = "drawing"  # compute no link lengths from the positions')
    raise InputError(f"{names} may be longitude and latitude, or planar coordinates. {hint}")
