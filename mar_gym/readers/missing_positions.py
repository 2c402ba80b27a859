"""Interpolation of missing node positions, and detection of path delays that are below the propagation delay."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from mar_gym.common.arrays import Array
from mar_gym.problem.network import Topology
from mar_gym.readers.geography import compute_distance_km, convert_to_unit_vectors, convert_vectors_to_degrees

_CHUNK_SIZE = 200  # source nodes in one shortest-path call


def has_implausible_path(topology: Topology, positions: Array, length_km: Array, ms_per_km: float) -> bool:
    """Return whether a path delay in `topology` is less than `ms_per_km` times the distance between its endpoints.

    Distances are computed from `positions`. Such a path must use a link whose `length_km` is NaN, so only the
    endpoints of those links are tested.
    """
    nodes = np.unique(topology.links[np.isnan(length_km)])
    nodes = nodes[~np.isnan(positions[nodes]).any(axis=1)]
    for start in range(0, len(nodes), _CHUNK_SIZE):
        sources = nodes[start : start + _CHUNK_SIZE]
        min_delay_ms = ms_per_km * compute_distance_km(positions[sources, None], positions[nodes])
        if (topology.compute_delays_from(sources)[:, nodes] < min_delay_ms - 1e-9).any():
            return True
    return False


def estimate_positions(topology: Topology, positions: Array) -> Array:
    """Return a copy of the geographic `positions` with each NaN row set to the mean of its neighbours in `topology`."""
    is_known = ~np.isnan(positions).any(axis=1)
    adjacency, positions = topology.graph.copy(), positions.copy()
    adjacency.data = np.ones(adjacency.nnz)
    laplacian = (sparse.diags_array(adjacency.sum(axis=1) + 1e-9) - adjacency).tocsr()[~is_known][:, ~is_known]
    neighbour_sums = adjacency[~is_known][:, is_known] @ convert_to_unit_vectors(positions[is_known])
    positions[~is_known] = convert_vectors_to_degrees(spsolve(laplacian.tocsc(), neighbour_sums).reshape(-1, 3))
    return positions
