"""Generation of the synthetic topologies `grid:ROWSxCOLUMNS` and `random:ROUTERS`."""

import numpy as np

from mar_gym.common import limits
from mar_gym.problem.network import Topology
from mar_gym.readers.geography import compute_link_lengths
from mar_gym.readers.raw_graph import NamedTopology, RawGraph

_MAX_LINKS_PER_NEW_ROUTER = 3


def build_grid(row_count: int, column_count: int, link_ms: float) -> NamedTopology:
    """Build a `row_count` × `column_count` grid with a delay of `link_ms` per link, numbered in serpentine order."""
    router_count = row_count * column_count
    limits.check_limit("routers", router_count, limits.MAX_ROUTERS)
    grid = np.arange(router_count).reshape(row_count, column_count)
    grid[1::2] = grid[1::2, ::-1]
    starts, ends = np.r_[grid[:, :-1].flat, grid[:-1].flat], np.r_[grid[:, 1:].flat, grid[1:].flat]
    row, column = np.divmod(np.argsort(grid, axis=None), column_count)
    positions = np.column_stack([column, -row]).astype(float)
    topology = Topology(router_count, np.column_stack([starts, ends]), np.full(len(ends), link_ms), (), positions)
    return NamedTopology(topology, {str(router): router for router in range(router_count)})


def generate_random_graph(router_count: int, width_km: float, seed: int) -> RawGraph:
    """Generate `router_count` routers at uniformly random positions in a square of `width_km`, from `seed`.

    Each router links to its three nearest lower-indexed routers with the probabilities 1, p and p², where p is drawn
    uniformly from [0, 1) once per graph.
    """
    limits.check_limit("routers", router_count, limits.MAX_RANDOM_ROUTERS)
    rng = np.random.default_rng([router_count, seed])
    positions, link_probability = rng.random((router_count, 2)), rng.random()
    pairs = []
    for router in range(1, router_count):
        nearest = np.argsort(np.linalg.norm(positions[:router] - positions[router], axis=1))[:_MAX_LINKS_PER_NEW_ROUTER]
        is_linked = rng.random(len(nearest)) < link_probability ** np.arange(len(nearest))
        pairs += [(neighbour, router) for neighbour in nearest[is_linked]]
    links = np.array(pairs, np.int64).reshape(-1, 2)
    length_km = width_km * compute_link_lengths(positions, links)
    return RawGraph(list(map(str, range(router_count))), links, np.full(len(links), np.nan), length_km, positions)
