"""The MILP of one or several slots, as the sparse matrices that every backend takes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.requests import NONE
from mar_gym.solvers.milp.tangents import Tangents
from mar_gym.solvers.problem import Problem, SlotStructure

# MILP solvers cannot resolve 1 kB in 10 GB. So a large cache is measured in coarser blocks, rounded so that every
# feasible plan stays feasible. If a solution then overflows a cache, a cut excludes it and the MILP is solved again.
_MAX_CACHE_BLOCKS = 100_000


class CacheEntries(NamedTuple):
    """The MILP columns that indicate whether the EC `ec` caches the object `object_id` in `slot`."""

    slot: Array
    ec: Array
    object_id: Array


class Moves(NamedTuple):
    """The MILP columns that indicate whether `function` of `request` moves from location `start` to `end`."""

    request: Array
    function: Array  # 0 for compute, 1 for storage
    start: Array
    end: Array


@dataclass(frozen=True)
class Milp:
    """The problem of minimizing `cost·x` subject to `a_eq·x = b_eq`, `a_ub·x ≤ b_ub` and 0 ≤ x ≤ `upper_bounds`.

    The columns are the actions, the cache entries, the moves, the busy times and the queueing delays, in that order.
    Cache entries exist only for caches that can overflow. Actions and cache entries are binary, and determine the other
    columns. A queueing delay is bounded from below by its `tangents`, so with queueing the optimum is a lower bound.
    """

    problem: Problem
    request: Array  # of each action column
    action: Array  # of each action column
    cache_entries: CacheEntries
    moves: Moves
    cost: Array
    a_eq: sparse.csr_array
    b_eq: Array
    a_capacity: sparse.csr_array  # the inequalities of the units and the caches
    b_capacity: Array
    tangents: Tangents

    @classmethod
    def from_candidates(cls, problem: Problem, request: Array, action: Array) -> Milp:
        """Build the MILP of `problem` in which `request[k]` may take `action[k]`."""
        (slot_count, ec_count), object_count = problem.units_by_slot.shape, max(len(problem.object_kb), 1)
        locations = np.array(decode_action(action, ec_count))  # [function, column]
        edge = np.flatnonzero(locations[0] < ec_count)  # the columns of actions at the edge
        compute_row, storage_row = problem.slot_indices[request[edge]] * ec_count + locations[:, edge]

        # A request needs each of its objects at its storage EC: one linking row for each request and cache entry.
        objects = problem.objects[request[edge]]
        use, k = np.nonzero((objects != NONE) & problem.can_overflow[locations[1, edge], None])
        entry_keys, entry = np.unique(storage_row[use] * object_count + objects[use, k], return_inverse=True)
        link_keys, link = np.unique(request[edge][use] * len(entry_keys) + entry, return_inverse=True)
        entries = CacheEntries(*np.unravel_index(entry_keys, (slot_count, ec_count, object_count)))
        entry_columns = len(action) + np.arange(len(entry_keys))
        binary_variable_count = len(action) + len(entry_keys)

        if (slots := problem.slot_structure) is None:
            moves, move_ms = Moves(*np.zeros((4, 0), np.int64)), np.empty(0)
            flows = sparse.csr_array((0, binary_variable_count))
        else:
            moves = _list_candidate_moves(slots, request, locations)
            move_ms = slots.migration.evaluate_function_moves(*moves)
            flows = _build_flow_constraints(slots, request, locations, moves, binary_variable_count)

        tangents, loads = _build_busy_time_constraints(problem, request, action, binary_variable_count + len(move_ms))
        flows.resize(flows.shape[0], loads.shape[1])

        def build_matrix(height: int, rows: Array, columns: Array, values: Array | float = 1.0) -> sparse.csr_array:
            shape = height, loads.shape[1]
            return sparse.csr_array((np.broadcast_to(values, len(rows)), (rows, columns)), shape=shape)

        assignment = build_matrix(len(problem.objects), request, np.arange(len(action)))
        units = build_matrix(slot_count * ec_count, np.r_[compute_row, storage_row], np.r_[edge, edge])
        required = build_matrix(len(link_keys), link, edge[use])
        cached = build_matrix(
            len(link_keys), np.arange(len(link_keys)), entry_columns[link_keys % max(len(entry_keys), 1)]
        )
        block_kb = problem.cache_kb // _MAX_CACHE_BLOCKS + 1
        blocks = np.minimum(problem.object_kb[entries.object_id] // block_kb[entries.ec], _MAX_CACHE_BLOCKS)
        caches = build_matrix(slot_count * ec_count, entry_keys // object_count, entry_columns, blocks.astype(float))
        cache_blocks = np.tile(problem.cache_kb // block_kb, slot_count)
        action_ms, queue_costs = problem.costs.evaluate_actions(action, request), np.repeat([0, 1], loads.shape[0])
        return cls(
            problem,
            request,
            action,
            entries,
            moves,
            cost=np.r_[action_ms, np.zeros(len(entry_keys)), move_ms, queue_costs],
            a_eq=sparse.vstack([assignment, flows, loads], format="csr"),
            b_eq=np.r_[np.ones(assignment.shape[0]), np.zeros(flows.shape[0] + loads.shape[0])],
            a_capacity=sparse.vstack([units, required - cached, caches], format="csr"),
            b_capacity=np.r_[problem.units_by_slot.ravel(), np.zeros(len(link_keys)), cache_blocks],
            tangents=tangents,
        )

    def build_inequalities(self) -> tuple[sparse.csr_array, Array]:
        """Return `a_ub` and `b_ub`: the capacity constraints, followed by the cuts of `tangents`."""
        a_cuts, b_cuts = self.tangents.build_constraints(len(self.cost) - 2 * len(self.tangents.keys))
        return sparse.vstack([self.a_capacity, a_cuts], format="csr"), np.r_[self.b_capacity, b_cuts]

    @property
    def upper_bounds(self) -> Array:
        """The upper bound of each column: infinity for the busy times and the queueing delays, and otherwise 1."""
        return np.where(np.arange(len(self.cost)) < len(self.cost) - 2 * len(self.tangents.keys), 1.0, np.inf)

    @property
    def binary_variable_count(self) -> int:
        """The number of binary variables: one for each element of `action` and one for each of `cache_entries`."""
        return len(self.action) + len(self.cache_entries.slot)

    @property
    def matrix_entry_count(self) -> int:
        """The approximate number of nonzero constraint coefficients, of the capacities, moves and busy times."""
        busy_time_entries = self.a_eq[self.a_eq.shape[0] - len(self.tangents.keys) :].nnz
        return int(self.a_capacity.nnz + busy_time_entries) + 2 * len(self.moves.request)

    def decode_solution(self, x: Array | None) -> Array | None:
        """Return the actions in a backend's solution `x`, or None if `x` is missing or infeasible after rounding."""
        if x is None or len(x) != len(self.cost):
            return None
        is_selected = np.rint(x[: len(self.action)]) > 0
        if not np.array_equal(np.sort(self.request[is_selected]), np.arange(len(self.problem.objects))):
            return None
        actions = np.asarray(self.action[is_selected][np.argsort(self.request[is_selected])])
        return None if (self.a_capacity @ self.encode_plan(actions) > self.b_capacity).any() else actions

    def encode_plan(self, actions: Array) -> Array:
        """Return the value of each column under the plan `actions`."""
        moves, is_moved = self.moves, np.empty(0)
        if (slots := self.problem.slot_structure) is not None:
            locations = np.array(decode_action(actions, len(self.problem.units)))
            start = locations[moves.function, slots.previous[moves.request]]
            is_moved = (start == moves.start) & (locations[moves.function, moves.request] == moves.end)
        is_selected, is_cached = self.action == actions[self.request], self._compute_used_cache_entry_mask(actions)
        busy_ms = self._compute_busy_ms(actions)
        return np.hstack([is_selected, is_cached, is_moved, busy_ms, self.tangents.evaluate_queueing_ms(busy_ms)])

    def add_tangent_cuts(self, actions: Array) -> Milp:
        """Return this MILP with further `tangents`, so that its objective is the true cost of the plan `actions`."""
        return replace(self, tangents=self.tangents.refine_at(self._compute_busy_ms(actions)))

    def add_overflow_cuts(self, actions: Array) -> Milp:
        """Return this MILP with a constraint that excludes each set of objects that overflows under `actions`."""
        slot, ec, _ = self.cache_entries
        entries = np.flatnonzero(
            self.problem.compute_cache_overflow_mask(actions)[slot, ec] & self._compute_used_cache_entry_mask(actions)
        )
        cache_keys = slot[entries] * len(self.problem.units) + ec[entries]
        _, rows, sizes = np.unique(cache_keys, return_inverse=True, return_counts=True)
        columns = len(self.action) + entries
        cuts = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(sizes), len(self.cost)))
        a_capacity = sparse.vstack([self.a_capacity, cuts], format="csr")
        return replace(self, a_capacity=a_capacity, b_capacity=np.r_[self.b_capacity, sizes - 1])

    def _compute_busy_ms(self, actions: Array) -> Array:
        return np.asarray(self.problem.compute_busy_ms(actions).ravel()[self.tangents.keys])

    def _compute_used_cache_entry_mask(self, actions: Array) -> Array:
        slot, ec, object_id = self.cache_entries
        return self.problem.compute_cached_object_mask(actions)[slot, object_id, ec] if len(slot) else np.empty(0, bool)


def _build_busy_time_constraints(
    problem: Problem, request: Array, action: Array, first_column: int
) -> tuple[Tangents, sparse.csr_array]:
    """Return the initial tangents of the N queues that the action columns use, and the N equations of their busy times.

    `request` and `action` describe the action columns. N busy times and N delays start at `first_column`.
    """
    times = problem.queueing
    service_ms = sparse.coo_array((len(action), 0)) if times is None else times.to_matrix(action, request).tocoo()
    slot = problem.slot_indices[request[service_ms.row]]
    keys, queue = np.unique(slot * problem.resource_count + service_ms.col, return_inverse=True)
    queues = np.arange(len(keys))
    entries = np.r_[queue, queues], np.r_[service_ms.row, first_column + queues]
    shape = len(keys), first_column + 2 * len(keys)
    equations = sparse.csr_array((np.r_[service_ms.data, -np.ones(len(keys))], entries), shape=shape)
    max_busy_ms = np.bincount(queue, service_ms.data, len(keys))
    return Tangents.from_max_busy_times(
        0.0 if times is None else times.utilization_per_ms, keys, max_busy_ms
    ), equations


def _list_candidate_moves(slots: SlotStructure, request: Array, locations: Array) -> Moves:
    """Return all moves between the candidate `locations` of consecutive requests of a session in `slots`."""
    is_candidate = np.zeros((len(slots.slot), 2, slots.units.shape[1] + 1), bool)
    is_candidate[request, np.arange(2)[:, None], locations] = True
    was_candidate = is_candidate[slots.previous] & (slots.previous != NONE)[:, None, None]
    return Moves(*np.nonzero(was_candidate[..., None] & is_candidate[:, :, None]))


def _build_flow_constraints(
    slots: SlotStructure, request: Array, locations: Array, moves: Moves, first_move_column: int
) -> sparse.csr_array:
    """Return the flow conservation constraints that link the columns of `moves` to the action columns.

    `request` and `locations` describe the action columns. The move columns start at `first_move_column`.
    """
    request_count, move_columns = len(slots.slot), first_move_column + np.arange(len(moves.request))
    key_shape = 2, request_count, 2, slots.units.shape[1] + 1  # departure or arrival, request, function, location
    arriving = np.where(slots.previous != NONE, np.arange(request_count), NONE)
    keys, columns, values = [], [], []
    for side, (moving, endpoint) in enumerate(
        [(slots.following[request], moves.start), (arriving[request], moves.end)]
    ):
        function, column = np.nonzero(np.broadcast_to(moving != NONE, locations.shape))
        keys.append(np.ravel_multi_index((side, moving[column], function, locations[function, column]), key_shape))
        keys.append(np.ravel_multi_index((side, moves.request, moves.function, endpoint), key_shape))
        columns += [column, move_columns]
        values += [np.full(len(column), -1.0), np.ones(len(move_columns))]
    unique_keys, rows = np.unique(np.concatenate(keys), return_inverse=True)
    shape = len(unique_keys), first_move_column + len(move_columns)
    return sparse.csr_array((np.concatenate(values), (rows, np.concatenate(columns))), shape=shape)
