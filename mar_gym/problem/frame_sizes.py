"""The non-additive part of a cost: the choice among F frame sizes, and the penalty for missing a deadline."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import encode_action
from mar_gym.problem.delays import Delays
from mar_gym.problem.objective import Frame, Objective

LATENESS_TOLERANCE_MS = 5e-10  # A delay is compared with its deadline as if rounded to 1e-9 ms.


class FrameSizeCosts(NamedTuple):
    """The delay, deadline and penalty values that determine the costs of R requests at each of F frame sizes."""

    delays: Delays  # [R, F, …] without the upload
    weighted: Delays  # [R, F, …] the delays plus the weighted terms
    upload_ms: Array  # [F]
    fixed_ms: Array  # [F] the upload plus the cost of the lost accuracy
    deadline_ms: Array  # [R] including the tolerance
    penalty_ms: float
    min_compute_ms: Array  # [R, M] of `weighted` plus `fixed_ms`, over the sizes
    min_storage_ms: Array  # [R, M]
    min_cloud_ms: Array  # [R]

    @classmethod
    def from_objective(
        cls, objective: Objective, delays: Delays, weighted: Delays, deadline_ms: Array
    ) -> FrameSizeCosts:
        """Build the costs from the frame sizes and the late penalty of `objective`.

        `delays`, `weighted` and `deadline_ms` initialize the fields of the same names.
        """
        frames = objective.frames or (Frame(pixels=1),)
        upload_ms = np.array([frame.upload_ms for frame in frames])
        fixed_ms = upload_ms + objective.accuracy_ms * (1 - np.array([frame.accuracy for frame in frames]))
        minima = *np.empty((2, len(deadline_ms), len(delays.between_ms))), np.full(len(deadline_ms), np.inf)
        penalty_ms = float(objective.late_penalty_ms)
        sizes = cls(delays, weighted, upload_ms, fixed_ms, deadline_ms + LATENESS_TOLERANCE_MS, penalty_ms, *minima)
        _fill_min_stage_costs(sizes)
        return sizes

    def select_rows(self, rows: slice | Array) -> FrameSizeCosts:
        """Return the costs of the requests that `rows` selects."""
        return self._replace(
            delays=self.delays.select_rows(rows),
            weighted=self.weighted.select_rows(rows),
            deadline_ms=self.deadline_ms[rows],
            min_compute_ms=self.min_compute_ms[rows],
            min_storage_ms=self.min_storage_ms[rows],
            min_cloud_ms=self.min_cloud_ms[rows],
        )


@inline_kernel
def select_frame_size(sizes: FrameSizeCosts, r: Index, i: Index, j: Index) -> int:
    """Return the index of the frame size in `sizes` with the minimum cost for request `r`.

    `i` and `j` are the compute and storage locations. Ties are resolved to the lowest index.
    """
    min_cost_ms, best_size, is_cloud = np.inf, 0, i == len(sizes.delays.between_ms)
    for size in range(len(sizes.fixed_ms)):
        cost_ms = _compute_cloud_cost(sizes, r, size) if is_cloud else _compute_edge_cost(sizes, r, size, i, j)
        if cost_ms < min_cost_ms - LATENESS_TOLERANCE_MS:
            min_cost_ms, best_size = cost_ms, size
    return best_size


@inline_kernel
def compute_min_cost(sizes: FrameSizeCosts | None, r: Index, i: Index, j: Index) -> float:
    """Return the minimum cost over `sizes` of request `r` on ECs `i` and `j`, or infinity if `sizes` is None."""
    min_cost_ms = np.inf
    if sizes is not None:
        for size in range(np.uint64(len(sizes.fixed_ms))):
            min_cost_ms = min(min_cost_ms, _compute_edge_cost(sizes, r, size, i, j))
    return min_cost_ms


@inline_kernel
def fill_min_costs(sizes: FrameSizeCosts | None, r: Index, row_ms: Array) -> None:
    """Write the minimum cost over `sizes` of each of the M² edge actions of request `r` to `row_ms`."""
    if sizes is not None:
        edge_cloud_count = np.uint64(len(sizes.delays.between_ms))
        row_ms[:] = np.inf
        for size in range(np.uint64(len(sizes.fixed_ms))):
            for i in range(edge_cloud_count):
                compute_stage = _evaluate_compute_stage(sizes, r, size, i)
                for j in range(edge_cloud_count):
                    action = encode_action(i, j, edge_cloud_count)
                    cost_ms = _add_storage_stage(compute_stage, sizes, r, size, i, j)
                    row_ms[action] = cost_ms if cost_ms < row_ms[action] else row_ms[action]


@inline_kernel
def add_excess_cost(
    sizes: FrameSizeCosts | None, between_ms: float, min_cost_ms: float, r: Index, i: Index, j: Index
) -> float:
    """Return `between_ms` plus the amount by which `min_cost_ms` exceeds its additive lower bound.

    The bound is that of request `r` on ECs `i` and `j` in `sizes`. If `sizes` is None, return `between_ms`.
    """
    if sizes is None:
        return between_ms
    additive_ms = sizes.min_compute_ms[r, i] + sizes.weighted.between_ms[i, j] + sizes.min_storage_ms[r, j]
    return float(between_ms + (min_cost_ms - additive_ms))


@inline_kernel
def _compute_edge_cost(sizes: FrameSizeCosts, r: Index, size: Index, i: Index, j: Index) -> float:
    return _add_storage_stage(_evaluate_compute_stage(sizes, r, size, i), sizes, r, size, i, j)


@inline_kernel
def _evaluate_compute_stage(sizes: FrameSizeCosts, r: Index, size: Index, i: Index) -> tuple[float, float]:
    """Return the cost and the deadline slack of request `r` after computing on EC `i` at frame size `size`."""
    slack_ms = sizes.deadline_ms[r] - sizes.upload_ms[size] - sizes.delays.compute_ms[r, size, i]
    return float(sizes.weighted.compute_ms[r, size, i] + sizes.fixed_ms[size]), slack_ms


@inline_kernel
def _add_storage_stage(
    compute_stage: tuple[float, float], sizes: FrameSizeCosts, r: Index, size: Index, i: Index, j: Index
) -> float:
    compute_ms, slack_ms = compute_stage
    is_late = sizes.delays.between_ms[i, j] + sizes.delays.storage_ms[r, size, j] > slack_ms
    cost_ms = compute_ms + sizes.weighted.between_ms[i, j] + sizes.weighted.storage_ms[r, size, j]
    return float(cost_ms + sizes.penalty_ms * is_late)


@inline_kernel
def _compute_cloud_cost(sizes: FrameSizeCosts, r: Index, size: Index) -> float:
    is_late = sizes.delays.cloud_ms[r, size] + sizes.upload_ms[size] > sizes.deadline_ms[r]
    return float(sizes.weighted.cloud_ms[r, size] + sizes.fixed_ms[size] + sizes.penalty_ms * is_late)


@kernel
def _fill_min_stage_costs(sizes: FrameSizeCosts) -> None:
    request_count, size_count, edge_cloud_count = sizes.weighted.compute_ms.shape
    for r in range(request_count):
        for ec in range(edge_cloud_count):
            compute_ms = storage_ms = np.inf
            for size in range(size_count):
                compute_ms = min(compute_ms, sizes.weighted.compute_ms[r, size, ec] + sizes.fixed_ms[size])
                storage_ms = min(storage_ms, sizes.weighted.storage_ms[r, size, ec])
            sizes.min_compute_ms[r, ec], sizes.min_storage_ms[r, ec] = compute_ms, storage_ms
        for size in range(size_count):
            sizes.min_cloud_ms[r] = min(sizes.min_cloud_ms[r], _compute_cloud_cost(sizes, r, size))
