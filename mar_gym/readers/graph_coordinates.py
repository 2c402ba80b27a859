"""Inference of a graph's coordinate system and length unit, by comparing its positions with its link metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.readers import geography
from mar_gym.readers.units import METRES_PER_UNIT

_LIGHT_MS_PER_KM = 1 / 300
_MIN_STRETCH, _MAX_STRETCH = 0.5, 30  # the plausible range of a link's length over the distance between its endpoints
_MIN_METRE_STRETCH = 500  # unitless lengths with a higher median stretch are in metres


class NodeLayout(NamedTuple):
    """The `positions` of a graph's N nodes, and their coordinate `system`."""

    positions: Array  # [N, 2], NaN where unknown
    system: geography.Coordinates | None  # None until it is inferred
    attributes: Sequence[str]  # the node attributes that contain the positions
    has_latitudes: bool = False  # the attributes are named latitude and longitude, and not x and y
    is_assumed: bool = False  # neither the input nor the scenario confirms `system`


class LinkMetrics(NamedTuple):
    """The delay and length attributes of L links, as [L] arrays with NaN for a missing attribute."""

    delay_ms: Array
    length_km: Array
    unitless_length: Array


def infer_coordinate_system(
    layout: NodeLayout, links: Array, metrics: LinkMetrics, link_labels: Sequence[str], has_crs: bool
) -> tuple[NodeLayout, float]:
    """Return `layout` with its coordinate system, and the factor from `metrics.unitless_length` to km.

    The factor is NaN if those lengths have no scale. `has_crs` is true if the graph names a coordinate reference
    system. Errors identify one of the `links` by `link_labels`.
    """
    positions = layout.positions
    if layout.system == "degrees" or (layout.system is None and geography.is_possibly_geographic(positions)):
        return _validate_geographic_layout(layout, links, metrics, link_labels, has_crs)
    stretch = _compute_median_ratio(metrics.unitless_length, geography.compute_link_lengths(positions, links))
    if layout.system in METRES_PER_UNIT:
        return layout, 1e-3 if stretch / METRES_PER_UNIT[layout.system] * 1000 > _MIN_METRE_STRETCH else 1.0
    layout = layout._replace(system="drawing")
    if has_crs:  # a map projection in metres, as OSMnx writes it
        return layout, 1e-3
    if np.isnan(positions).all() or (len(layout.attributes) == 2 and not layout.has_latitudes):
        return layout, 1.0
    # The lengths of a drawing are used only if it is to scale, as topohub's Gabriel networks are.
    is_to_scale = abs(stretch - 1) < 0.01 and np.nanmax(np.abs(positions)) > 1 + 1e-9
    return layout, 1.0 if is_to_scale else np.nan


def _validate_geographic_layout(
    layout: NodeLayout, links: Array, metrics: LinkMetrics, link_labels: Sequence[str], has_crs: bool
) -> tuple[NodeLayout, float]:
    """Return the result of `infer_coordinate_system` for a `layout` whose positions may be geographic.

    If `metrics` are inconsistent with geographic positions, an unspecified `layout.system` becomes "drawing", and the
    system "degrees" raises `InputError`.
    """
    distance_km = geography.compute_distance_km(*layout.positions[links.T])
    km_per_unit = 1e-3 if _compute_median_ratio(metrics.unitless_length, distance_km) > _MIN_METRE_STRETCH else 1.0
    lengths_km = metrics.unitless_length * km_per_unit, metrics.length_km
    stretches = [_compute_median_ratio(length_km, distance_km) for length_km in lengths_km]
    implausible = [stretch for stretch in stretches if stretch < _MIN_STRETCH or stretch > _MAX_STRETCH]
    # Delays are often rounded and positions are approximate, so the test has a wide tolerance.
    is_too_fast = metrics.delay_ms + 0.5 < 0.5 * _LIGHT_MS_PER_KM * distance_km
    if layout.system is None and (implausible or is_too_fast.any()):
        return layout._replace(system="drawing"), 1.0
    if implausible:
        raise InputError(
            f"the link lengths are {implausible[0]:.3g} times the distances between their endpoints: "
            "convert them to length_km, or remove them"
        )
    if is_too_fast.any():
        link = int(is_too_fast.argmax())
        raise InputError(
            f"{link_labels[link]}: a delay of {metrics.delay_ms[link]:g} ms over {distance_km[link]:,.0f} km is "
            "faster than light: convert the delays to ms"
        )
    # Lengths do not confirm integer positions, because they may have been computed from pixel coordinates.
    is_confirmed = not np.isnan(stretches).all() and (layout.positions % 1 > 0).any()
    is_assumed = not (layout.system or has_crs or is_confirmed)
    if is_assumed and np.isnan(metrics.delay_ms).any():
        geography.reject_ambiguous_coordinates(" and ".join(map(repr, layout.attributes)))
    return layout._replace(system="degrees", is_assumed=is_assumed), km_per_unit


def _compute_median_ratio(lengths: Array, distances: Array) -> float:
    is_known = (lengths > 0) & (distances > 0)
    return float(np.median(lengths[is_known] / distances[is_known])) if is_known.any() else np.nan
