"""Enumeration of the candidate actions, whose reduced cost is at most a threshold."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, non_allocating_kernel
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.costs import Costs, compute_edge_cost


class Candidates(NamedTuple):
    """Pairs of a request and an action, sorted by request."""

    request: Array
    action: Array
    reduced_cost_ms: Array


def list_candidates(reduced_costs: Costs, threshold_ms: float, is_symmetric: bool) -> Candidates:
    """Return the actions whose `reduced_costs` are at most `threshold_ms`.

    If `is_symmetric`, actions (i, j) and (j, i) use the same resources, so only the cheaper one is listed.
    """
    capacity = 4 * len(reduced_costs.cloud_ms)  # This usually suffices, so that one pass is enough.
    buffer, size = _find_candidates(reduced_costs, threshold_ms, is_symmetric, capacity)
    if size > capacity:
        buffer, _ = _find_candidates(reduced_costs, threshold_ms, is_symmetric, size)
    return Candidates(buffer.request[:size], buffer.action[:size], buffer.reduced_cost_ms[:size])


def count_candidates(reduced_costs: Costs, threshold_ms: float, is_symmetric: bool) -> int:
    """Return the number of actions that `list_candidates` returns for the same arguments, without storing them."""
    return _find_candidates(reduced_costs, threshold_ms, is_symmetric, 0)[1]


def _find_candidates(costs: Costs, threshold_ms: float, is_symmetric: bool, capacity: int) -> tuple[Candidates, int]:
    """Return a buffer with the first `capacity` actions whose `costs` are at most `threshold_ms`, and their count."""
    buffer = Candidates(np.empty(capacity, np.int64), np.empty(capacity, np.int64), np.empty(capacity))
    return buffer, _fill_candidates(costs, threshold_ms, is_symmetric, buffer)


@non_allocating_kernel
def _fill_candidates(costs: Costs, threshold_ms: float, is_symmetric: bool, buffer: Candidates) -> int:
    (request_count, ec_count), size = costs.compute_ms.shape, 0
    for r in range(request_count):
        min_storage_ms = np.inf
        for j in range(ec_count):
            min_storage_ms = min(min_storage_ms, costs.storage_ms[r, j])
        for i in range(ec_count):
            if costs.compute_ms[r, i] + min_storage_ms > threshold_ms:
                continue
            for j in range(ec_count):
                cost_ms = compute_edge_cost(costs, r, i, j)
                is_eligible = cost_ms <= threshold_ms and np.isfinite(cost_ms)
                if is_eligible and not (is_symmetric and (cost_ms, i) > (compute_edge_cost(costs, r, j, i), j)):
                    size = _append_candidate(buffer, size, r, encode_action(i, j, ec_count), cost_ms)
        if costs.cloud_ms[r] <= threshold_ms:
            size = _append_candidate(buffer, size, r, get_cloud_action(ec_count), costs.cloud_ms[r])
    return size


@inline_kernel
def _append_candidate(buffer: Candidates, size: int, r: int, action: int, cost_ms: float) -> int:
    if size < len(buffer.request):
        buffer.request[size], buffer.action[size], buffer.reduced_cost_ms[size] = r, action, cost_ms
    return size + 1
