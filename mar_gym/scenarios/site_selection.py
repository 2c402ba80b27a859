"""Selection of the default routers for the edge clouds and the gateway."""

from collections.abc import Sequence

import numpy as np

from mar_gym.common.arrays import Array, argsort_delays
from mar_gym.common.jit import kernel
from mar_gym.problem.network import Topology

_MAX_DELAY_ENTRIES = 3_000_000  # candidates × routers, so that a large network does not store all N² delays
_MAX_GATEWAY_CANDIDATES = 1000  # in a larger network, only routers with an edge cloud are candidates
_MAX_SWAP_PASSES = 10


def find_k_medians(topology: Topology, weights: Array, median_count: int, fixed: Sequence[int] = ()) -> Array:
    """Return `median_count` routers of `topology` that minimize the mean delay under `weights`.

    The routers `fixed` are already selected. The algorithm is a greedy selection followed by swaps.
    """
    candidates = np.arange(topology.routers)
    max_candidates = max(_MAX_DELAY_ENTRIES // topology.routers, 2 * median_count)
    if max_candidates < topology.routers:
        smoothed = weights + weights.mean() / 100
        rng = np.random.default_rng(0)
        candidates = np.sort(rng.choice(candidates, max_candidates, replace=False, p=smoothed / smoothed.sum()))
    candidates = np.setdiff1d(candidates, np.array(fixed, np.int64))
    delays_ms = topology.compute_delays_from(candidates)
    if fixed:
        delays_ms = np.minimum(delays_ms, topology.compute_delays_from(np.array(fixed)).min(axis=0))
    costs = delays_ms[:, weights > 0] * (weights[weights > 0] / weights.sum())
    medians = _select_median_indices(np.ascontiguousarray(costs), min(median_count, len(candidates)))
    # Routers repeat if there are more edge clouds than routers.
    return np.sort(np.resize(candidates[medians], median_count))


@kernel
def _select_median_indices(costs: Array, median_count: int) -> Array:
    medians = np.full(median_count, -1)
    for _ in range(_MAX_SWAP_PASSES):
        previous_medians = medians.copy()
        for k in range(median_count):
            router_costs, is_selected = np.full(costs.shape[1], np.inf), np.zeros(len(costs), np.bool_)
            for j in range(median_count):
                if j != k and medians[j] >= 0:
                    router_costs, is_selected[medians[j]] = np.minimum(router_costs, costs[medians[j]]), True
            min_cost = np.inf
            for candidate in np.flatnonzero(~is_selected):
                total_cost = 0.0
                for router in range(len(router_costs)):
                    total_cost += min(router_costs[router], costs[candidate, router])
                if total_cost < min_cost - 1e-9:
                    min_cost, medians[k] = total_cost, candidate
        if (previous_medians == medians).all():
            break
    return medians


def find_central_router(topology: Topology, ec_router: Array) -> int:
    """Return the router of `topology` with the minimum total delay to all other routers.

    If the router count exceeds `_MAX_GATEWAY_CANDIDATES`, only the routers in `ec_router` are candidates.
    """
    candidates = np.arange(topology.routers) if topology.routers <= _MAX_GATEWAY_CANDIDATES else np.unique(ec_router)
    return int(candidates[argsort_delays(topology.compute_delays_from(candidates).sum(axis=1))[0]])
