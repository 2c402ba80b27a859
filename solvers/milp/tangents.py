"""The tangent cuts that approximate the convex queueing delay from below in the MILP."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common.arrays import Array
from mar_gym.problem.queueing import OVERLOAD_UTILIZATION, compute_queueing_ms, compute_queueing_slope

# These utilizations are evenly spaced in 1 / √(1 − u), so that the error between two tangents is about constant.
_INITIAL_UTILIZATIONS = 1 - np.linspace(1, (1 - OVERLOAD_UTILIZATION) ** -0.5, 8)[1:] ** -2
_NEIGHBOR_OFFSETS = 0.025 * np.outer([-1, 1], [1, 2, 3, 4, 6, 8, 12]).ravel()  # in utilization, at an idle resource
_MAX_ERROR_MS = 1e-9  # A tangent is added where the approximation is lower than the delay by more than this.
_NEIGHBOR_ERROR_MS = 0.01  # With a larger error, tangents at neighboring busy times are added too.


class Tangents(NamedTuple):
    """Tangents of the queueing delays of N queues, each a resource in one slot. Tangent k belongs to `queue[k]`."""

    utilization_per_ms: float
    keys: Array  # [N] the flat index of each queue in a [T, E] array
    queue: Array
    busy_ms: Array  # the busy time at which the tangent touches the delay

    @classmethod
    def from_max_busy_times(cls, utilization_per_ms: float, keys: Array, max_busy_ms: Array) -> Tangents:
        """Return a grid of tangents for each of the queues `keys`, up to its `max_busy_ms`."""
        queue, level = np.nonzero(max_busy_ms[:, None] * utilization_per_ms >= _INITIAL_UTILIZATIONS)
        return cls(utilization_per_ms, keys, queue, _INITIAL_UTILIZATIONS[level] / utilization_per_ms)

    def evaluate_queueing_ms(self, busy_ms: Array) -> Array:
        """Return the [N] approximate delays at the [N] `busy_ms`: the maximum of 0 and each queue's tangents."""
        slope, intercept_ms = self._compute_coefficients()
        queueing_ms = np.zeros(len(self.keys))
        np.maximum.at(queueing_ms, self.queue, slope * busy_ms[self.queue] + intercept_ms)
        return queueing_ms

    def refine_at(self, busy_ms: Array) -> Tangents:
        """Return these tangents and further ones, which make the approximation exact at the [N] `busy_ms`."""
        rate = self.utilization_per_ms
        error_ms = compute_queueing_ms(busy_ms, rate) - self.evaluate_queueing_ms(busy_ms)
        inexact, coarse = np.flatnonzero(error_ms > _MAX_ERROR_MS), np.flatnonzero(error_ms > _NEIGHBOR_ERROR_MS)
        utilization = rate * busy_ms[coarse, None]
        neighbors = utilization + _NEIGHBOR_OFFSETS * (1 - np.minimum(utilization, OVERLOAD_UTILIZATION)) ** 1.5
        row, column = np.nonzero(neighbors > 0)
        return self._replace(
            queue=np.r_[self.queue, inexact, coarse[row]],
            busy_ms=np.r_[self.busy_ms, busy_ms[inexact], neighbors[row, column] / rate],
        )

    def build_constraints(self, first_column: int) -> tuple[sparse.csr_array, Array]:
        """Return `a` and `b` of the cuts `a·x ≤ b`. From `first_column` on, `x` has N busy times and N delays."""
        slope, intercept_ms = self._compute_coefficients()
        rows, busy_columns = np.arange(len(slope)), first_column + self.queue
        entries = np.r_[rows, rows], np.r_[busy_columns, busy_columns + len(self.keys)]
        shape = len(rows), first_column + 2 * len(self.keys)
        return sparse.csr_array((np.r_[slope, -np.ones(len(rows))], entries), shape=shape), -intercept_ms

    def _compute_coefficients(self) -> tuple[Array, Array]:
        slope = compute_queueing_slope(self.busy_ms, self.utilization_per_ms)
        return slope, compute_queueing_ms(self.busy_ms, self.utilization_per_ms) - slope * self.busy_ms
