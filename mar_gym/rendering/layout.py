"""The geometry of a rendered map: router positions, the viewport and label positions."""

import functools
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.network import Network, Topology

MAX_LABELED_ROUTERS = 64  # The map of a larger network is cropped, and its routers get no labels.
_GOLDEN_ANGLE = 2.4  # Multiples of this angle, in radians, spread points evenly around a circle.
_KM_PER_DEGREE = 111.2
_MAX_LANDMARKS = 64


class FigureLayout(NamedTuple):
    """The figure size `size_inches`, and the rectangle `map_rect` of the map axes within the figure."""

    size_inches: tuple[float, float]
    map_rect: tuple[float, float, float, float]  # Left, bottom, width and height, as fractions of the figure.
    has_caption: bool  # Whether the title describes the last request.

    @property
    def map_size_inches(self) -> Array:
        """The width and height of the map in inches: `size_inches` times the size fractions in `map_rect`."""
        return np.multiply(self.size_inches, self.map_rect[2:])


PAGE_LAYOUT = FigureLayout((5, 4), (0.01, 0.12, 0.98, 0.74), has_caption=True)
CARD_LAYOUT = FigureLayout((4.3, 2.5), (0.01, 0.145, 0.98, 0.76), has_caption=False)  # It fits a TensorBoard card.


@functools.lru_cache(maxsize=4)
def compute_router_positions(topology: Topology) -> Array:
    """Return the [N, 2] map position of each router of `topology`, in km if it is geographic.

    A router without a position is placed near the mean of its neighbours. If no router has one, the positions come
    from multidimensional scaling of the delays to a set of landmark routers.
    """
    if topology.positions is None or np.isnan(topology.positions).all():
        landmarks = np.unique(np.linspace(0, topology.routers - 1, _MAX_LANDMARKS).astype(int))
        squares = topology.compute_delays_from(landmarks).T ** 2
        squares -= squares.mean(axis=0)
        vectors, singular_values, _ = np.linalg.svd(squares - squares.mean(axis=1, keepdims=True), full_matrices=False)
        return np.pad(vectors * singular_values**0.5, ((0, 0), (0, 1)))[:, :2]
    positions = topology.positions.copy()
    if topology.geographic:
        positions *= _KM_PER_DEGREE * np.array([max(np.cos(np.radians(np.nanmedian(positions[:, 1]))), 0.1), 1])
    adjacency = topology.graph.copy()
    adjacency.data[:] = 1
    offset = 0.03 * (np.nanmax(positions, axis=0) - np.nanmin(positions, axis=0))
    while (is_unknown := np.isnan(positions.sum(axis=1))).any():
        known_neighbor_counts = adjacency @ (~is_unknown).astype(float)
        routers = np.flatnonzero(is_unknown & (known_neighbor_counts > 0))
        position_sums = (adjacency @ np.where(is_unknown[:, None], 0, positions))[routers]
        positions[routers] = position_sums / known_neighbor_counts[routers, None] + offset * compute_unit_circle_points(
            routers
        )
    return positions


def compute_unit_circle_points(indices: Array) -> Array:
    """Return a fixed point on the unit circle for each of `indices`. Consecutive indices are far apart."""
    return np.column_stack([np.cos(_GOLDEN_ANGLE * indices), np.sin(_GOLDEN_ANGLE * indices)])


def compute_viewport(network: Network, weights: Array | None, routers: list[int], aspect: float) -> tuple[Array, Array]:
    """Return the lower left corner and the size of the map of `network`, with the width-to-height ratio `aspect`.

    A large network is cropped to the ECs, the given `routers`, and the central 90% of the demand `weights`.
    """
    positions = points = compute_router_positions(network.topology)
    if len(positions) > MAX_LABELED_ROUTERS:
        points = positions[[*network.ec_router, *routers]]
        if weights is not None:
            quantiles = np.quantile(positions, [0.05, 0.95], axis=0, weights=weights, method="inverted_cdf")
            points = np.vstack([points, quantiles])
    if not np.ptp(points, axis=0).any():
        points = positions
    size = np.array([aspect, 1]) * (1.3 * (np.ptp(points, axis=0) / [aspect, 1]).max() or 1)
    return (points.min(axis=0) + points.max(axis=0) - size) / 2, size


def find_label_positions(sites: Array, obstacles: Array, label_size: Array) -> Array:
    """Return the centre of a label of `label_size` near each of `sites`, in the unit square.

    The labels are placed greedily. Overlaps are penalized most with labels, then `sites`, then `obstacles`.
    """
    grid = np.stack(np.meshgrid(*np.linspace(label_size / 2, 1 - label_size / 2, 50).T), axis=2).reshape(-1, 2)

    def count_overlaps(points: Array, radius: Array) -> Array:
        return np.asarray((np.abs(grid[:, None] - points) < radius).all(axis=2).sum(axis=1))

    penalty = 0.1 * count_overlaps(obstacles, 0.55 * label_size) + count_overlaps(sites, 0.62 * label_size)
    centers = []
    for site in sites:
        centers.append(grid[(penalty + np.hypot(*((grid - site - [0, 0.01]) * [1.6, 1]).T)).argmin()])
        penalty += 10 * count_overlaps(centers[-1][None], label_size)
    return np.array(centers)
