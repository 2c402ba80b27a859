"""The drawing of utilization on a map: the colour scale, its colour bar, and an arrow for each link direction."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from mar_gym.common.arrays import Array
from mar_gym.problem.queueing import OVERLOAD_UTILIZATION
from mar_gym.rendering.layout import FigureLayout

_COLORMAP = ListedColormap(matplotlib.colormaps["YlOrRd"](np.linspace(0.08, 0.8, 64))).with_extremes(over="#4a0d2a")
_NORM = Normalize(0, OVERLOAD_UTILIZATION)
_COLORBAR_INCHES = 0.62  # The width includes the labels.
_ARROW_OFFSET_INCHES, _ARROW_WIDTH_INCHES = 0.03, 0.035  # The offset leaves room for a route on the link.


def compute_utilization_colors(utilization: Array) -> Array:
    """Return an RGBA colour for each value of `utilization`. All overloaded values have the same colour."""
    return np.asarray(_COLORMAP(_NORM(utilization)))


def add_colorbar(figure: Figure, figure_layout: FigureLayout) -> FigureLayout:
    """Draw a colour bar at the right of the map in `figure`, and return `figure_layout` with a narrower map."""
    left, bottom, width, height = figure_layout.map_rect
    bar_width = _COLORBAR_INCHES / figure_layout.size_inches[0]
    axes = figure.add_axes((left + width - 0.88 * bar_width, bottom + 0.02, 0.16 * bar_width, height - 0.02))
    colorbar = figure.colorbar(ScalarMappable(_NORM, _COLORMAP), axes, extend="max", format="{x:.0%}")
    colorbar.set_ticks(np.linspace(0, OVERLOAD_UTILIZATION, 4).tolist())
    colorbar.set_label("utilization", fontsize=8.5, labelpad=0)
    axes.tick_params(labelsize=7, length=2, pad=1)
    return figure_layout._replace(map_rect=(left, bottom, width - bar_width, height))


def plot_link_utilization(axes: Axes, endpoints: Array, utilization: Array, map_size_inches: Array) -> None:
    """Draw a half arrow on the right side of each directed link whose `utilization` [D] is positive.

    `endpoints` [D, 2, 2] contains the start and the end of each link on `axes`, whose size is `map_size_inches`.
    """
    order = np.argsort(utilization, kind="stable")  # The busiest links are drawn on top.
    order = order[(utilization[order] > 1e-9) & np.ptp(endpoints[order], axis=1).any(axis=1)]
    start, end = (endpoints[order] * map_size_inches).swapaxes(0, 1)
    length = np.hypot(*(end - start).T)[:, None]
    scale = np.clip(length / 0.5, 0.3, 1)  # Short links get thinner arrows.
    head_start = 0.88 - np.minimum(0.1 / length, 0.4)
    along = np.hstack(np.broadcast_arrays(0.12, 0.88, head_start, head_start, 0.12))
    across = scale * (_ARROW_OFFSET_INCHES + _ARROW_WIDTH_INCHES * np.array([0, 0, 2, 1, 1]))
    right = (end - start)[:, ::-1] * [1, -1] / length
    vertices = start[:, None] + along[..., None] * (end - start)[:, None] + across[..., None] * right[:, None]
    colors = compute_utilization_colors(utilization[order])
    axes.add_collection(PolyCollection(list(vertices / map_size_inches), facecolors=colors, linewidths=0, zorder=1.5))
