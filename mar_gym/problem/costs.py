"""The `Costs` type and the kernels that evaluate action costs for the simulator, the solvers and the agents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array, Index, make_writable
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import decode_action, encode_action, get_cloud_action
from mar_gym.problem.delays import Delays
from mar_gym.problem.frame_sizes import FrameSizeCosts, add_excess_cost, compute_min_cost, fill_min_costs
from mar_gym.problem.objective import Objective


class Costs(NamedTuple):
    """The costs in ms of R requests under every action.

    The cost of action (i, j) for request r is
    `compute_ms[r, i] + compute_pair_cost(costs, r, i, j) + storage_ms[r, j]`.

    The pair cost is never negative, so the other two parts are a lower bound. Prices and migration add to them.
    """

    compute_ms: Array  # [R, M]
    between_ms: Array  # [1, M, M], or [R, M, M] if it depends on the request; infinity forbids an action
    storage_ms: Array  # [R, M]
    cloud_ms: Array  # [R]
    frame_sizes: FrameSizeCosts | None = None

    @classmethod
    def from_objective(cls, objective: Objective, delays: Delays, terms: Sequence[Delays], deadline_ms: Array) -> Costs:
        """Build the costs under `objective` from the [R, F, …] `delays` and the [R] `deadline_ms`.

        `terms` contains one table of unweighted values for each entry of `objective.terms`.
        """
        weighted = delays
        for term, values in zip(objective.terms, terms, strict=True):
            weighted = Delays(*(total + term.weight * part for total, part in zip(weighted, values, strict=True)))
        if not (objective.frames or objective.late_penalty_ms):
            return cls.from_delays(weighted.select_frame_size(0))
        sizes = FrameSizeCosts.from_objective(objective, delays, weighted, deadline_ms)
        return cls(sizes.min_compute_ms, weighted.between_ms[None], sizes.min_storage_ms, sizes.min_cloud_ms, sizes)

    @classmethod
    def from_delays(cls, delays: Delays) -> Costs:
        """Return `Costs` whose arrays are views of the arrays of `delays`, without a copy."""
        return cls(delays.compute_ms, delays.between_ms[None], delays.storage_ms, delays.cloud_ms)

    @property
    def edge_cloud_count(self) -> int:
        """The number of edge clouds, M."""
        return int(self.compute_ms.shape[1])

    def select_rows(self, rows: slice | Array) -> Costs:
        """Return the costs of the requests that `rows` selects."""
        between_ms = self.between_ms[rows] if len(self.between_ms) > 1 else self.between_ms
        sizes = self.frame_sizes and self.frame_sizes.select_rows(rows)
        return Costs(self.compute_ms[rows], between_ms, self.storage_ms[rows], self.cloud_ms[rows], sizes)

    def evaluate_actions(self, actions: Array, rows: Array | None = None) -> Array:
        """Return the cost of `actions[k]` for request `rows[k]`, or for request k if `rows` is None."""
        rows = np.arange(len(actions)) if rows is None else rows
        return _evaluate_actions(
            self, *[make_writable(np.ascontiguousarray(part, np.int64)) for part in (rows, actions)]
        )

    def to_table(self) -> Array:
        """Return an [R, M² + 1] array with the cost in ms of each action for each request."""
        return _build_action_cost_table(self)

    def precompute_pair_costs(self) -> Costs:
        """Return equivalent costs whose pair costs are precomputed as an [R, M, M] table, for faster lookup."""
        return (
            self
            if self.frame_sizes is None
            else self._replace(between_ms=_compute_pair_cost_table(self), frame_sizes=None)
        )

    def add_cost_parts(self, parts: Delays) -> Costs:
        """Return the elementwise sum of these costs and the additive cost arrays `parts`."""
        return Costs(
            self.compute_ms + parts.compute_ms,
            self.between_ms + parts.between_ms,
            self.storage_ms + parts.storage_ms,
            self.cloud_ms + parts.cloud_ms,
            self.frame_sizes,
        )

    def add_cost_table(self, table_ms: Array) -> Costs:
        """Return the sum of these costs and the [R, M² + 1] action costs `table_ms`.

        The row and column minima of the pair costs move to `compute_ms` and `storage_ms`, to tighten the lower bound.
        So `table_ms` may be negative. An infinite entry forbids an edge action.
        """
        return Costs(*_add_action_cost_table(self, make_writable(np.ascontiguousarray(table_ms, float))))


@inline_kernel
def compute_action_cost(costs: Costs, r: Index, action: Index) -> float:
    """Return the cost of request `r` under `action`, which may be the cloud."""
    i, j = decode_action(action, costs.compute_ms.shape[1])
    return compute_location_cost(costs, r, i, j)


@inline_kernel
def compute_location_cost(costs: Costs, r: Index, i: Index, j: Index) -> float:
    """Return the cost in `costs` of request `r` at the locations `i` and `j`, which may both be the cloud."""
    return float(costs.cloud_ms[r] if i == costs.compute_ms.shape[1] else compute_edge_cost(costs, r, i, j))


@inline_kernel
def compute_edge_cost(costs: Costs, r: Index, i: Index, j: Index) -> float:
    """Return the cost of request `r` on the compute EC `i` and the storage EC `j`."""
    return float(costs.compute_ms[r, i] + compute_pair_cost(costs, r, i, j) + costs.storage_ms[r, j])


@inline_kernel
def compute_pair_cost(costs: Costs, r: Index, i: Index, j: Index) -> float:
    """Return the part of the cost of request `r` that depends on both ECs, `i` and `j`."""
    between_ms = float(costs.between_ms[_get_pair_cost_row(costs, r), i, j])
    return add_excess_cost(costs.frame_sizes, between_ms, compute_min_cost(costs.frame_sizes, r, i, j), r, i, j)


@inline_kernel
def fill_action_costs(costs: Costs, r: Index, row_ms: Array) -> None:
    """Write the cost in `costs` of each of the M² + 1 actions of request `r` to `row_ms`."""
    edge_cloud_count, r = np.uint64(costs.compute_ms.shape[1]), np.uint64(r)
    pair_row = _get_pair_cost_row(costs, r)
    fill_min_costs(costs.frame_sizes, r, row_ms)
    for i in range(edge_cloud_count):
        compute_ms = costs.compute_ms[r, i]
        for j in range(edge_cloud_count):
            action = encode_action(i, j, edge_cloud_count)
            between_ms, min_cost_ms = float(costs.between_ms[pair_row, i, j]), float(row_ms[action])
            pair_ms = add_excess_cost(costs.frame_sizes, between_ms, min_cost_ms, r, i, j)
            row_ms[action] = compute_ms + pair_ms + costs.storage_ms[r, j]
    row_ms[get_cloud_action(edge_cloud_count)] = costs.cloud_ms[r]


@inline_kernel
def _get_pair_cost_row(costs: Costs, r: Index) -> Index:
    return np.uint64(r) if len(costs.between_ms) > 1 else np.uint64(0)


@kernel
def _evaluate_actions(costs: Costs, rows: Array, actions: Array) -> Array:
    cost_ms = np.empty(len(rows))
    for k in range(len(rows)):
        if not 0 <= rows[k] < len(costs.cloud_ms):
            raise IndexError("rows must be in [0, R), where R is the number of requests")
        if not 0 <= actions[k] <= get_cloud_action(costs.compute_ms.shape[1]):
            raise IndexError("actions must be in [0, M²], where M is the number of edge clouds")
        cost_ms[k] = compute_action_cost(costs, rows[k], actions[k])
    return cost_ms


@kernel
def _build_action_cost_table(costs: Costs) -> Array:
    request_count, edge_cloud_count = costs.compute_ms.shape
    table_ms = np.empty((request_count, get_cloud_action(edge_cloud_count) + 1))
    for r in range(request_count):
        fill_action_costs(costs, r, table_ms[r])
    return table_ms


@kernel
def _compute_pair_cost_table(costs: Costs) -> Array:
    request_count, edge_cloud_count = costs.compute_ms.shape
    pairs_ms = np.empty((request_count, edge_cloud_count, edge_cloud_count))
    for r in range(request_count):
        for i in range(edge_cloud_count):
            for j in range(edge_cloud_count):
                pairs_ms[r, i, j] = compute_pair_cost(costs, r, i, j)
    return pairs_ms


@kernel
def _add_action_cost_table(costs: Costs, table_ms: Array) -> tuple[Array, Array, Array, Array]:
    request_count, edge_cloud_count = costs.compute_ms.shape
    compute_ms, storage_ms, pairs_ms = costs.compute_ms.copy(), costs.storage_ms.copy(), _compute_pair_cost_table(costs)
    for r in range(request_count):
        for i in range(edge_cloud_count):
            for j in range(edge_cloud_count):
                pairs_ms[r, i, j] += table_ms[r, encode_action(i, j, edge_cloud_count)]
            compute_ms[r, i] += _subtract_minimum(pairs_ms[r, i])
        for j in range(edge_cloud_count):
            storage_ms[r, j] += _subtract_minimum(pairs_ms[r, :, j])
    return compute_ms, pairs_ms, storage_ms, costs.cloud_ms + table_ms[:, get_cloud_action(edge_cloud_count)]


@inline_kernel
def _subtract_minimum(values: Array) -> float:
    minimum = np.inf
    for k in range(len(values)):
        minimum = min(minimum, values[k])
    if minimum == np.inf:  # Only `between_ms` may be infinite.
        return 0.0
    for k in range(len(values)):
        values[k] -= minimum
    return minimum
