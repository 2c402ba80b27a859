"""The input and output types of all solvers."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.problem.action_encoding import decode_action, get_null_action
from mar_gym.problem.costs import Costs
from mar_gym.problem.instance import Instance
from mar_gym.problem.queueing import add_busy_time, compute_queueing_ms
from mar_gym.problem.requests import NONE, sum_object_sizes_kb
from mar_gym.problem.service_times import ServiceTimes
from mar_gym.problem.sessions import Migration, Sessions, compute_migration_costs

_MAX_PRECOMPUTED_COSTS = 4_000_000  # requests × actions


class SolverBugError(RuntimeError):
    """A solver returned an invalid plan or bound. The user's input never causes this error."""


class SlotStructure(NamedTuple):
    """The row ranges, units, session links and migration costs of T slots. Slots without requests are omitted."""

    starts: Array  # [T + 1] the first row of each slot
    slot: Array  # [R] the slot index of each request
    units: Array  # [T, M]
    previous: Array  # [R] the row of the session's previous request, or NONE
    following: Array  # [R] the row of the session's next request, or NONE
    migration: Migration

    @classmethod
    def from_sessions(cls, sessions: Sessions, units: Array, migration: Migration) -> SlotStructure:
        """Build the structure of `sessions`, with the [M] EC capacities `units` and the costs `migration`.

        An EC has 0 units in the slots in which it is down.
        """
        starts = sessions.find_slot_starts()
        slot = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        previous, following = sessions.find_previous_rows(), np.full(len(slot), NONE)
        following[previous[previous != NONE]] = np.flatnonzero(previous != NONE)
        return cls(starts, slot, units * ~sessions.down[starts[:-1]], previous, following, migration)

    def list_slot_rows(self) -> list[slice]:
        """Return the slice `starts[t]:starts[t + 1]` of request rows for each slot t."""
        return [slice(start, end) for start, end in itertools.pairwise(self.starts)]

    def get_previous_actions(self, actions: Array, rows: slice = slice(None)) -> Array:
        """Return, for each request in `rows`, the entry of `actions` of its session's previous request.

        The first request of a session has the null action.
        """
        previous = self.previous[rows]
        return np.where(previous == NONE, get_null_action(self.units.shape[1]), actions[previous])


class Plan(NamedTuple):
    """An action for each request, their total cost, and a lower bound on the total cost of any plan."""

    actions: Array
    total_ms: float
    bound_ms: float

    @property
    def is_optimal(self) -> bool:
        """Whether the gap `total_ms - bound_ms` is at most `compute_tolerance_ms(total_ms)`."""
        return self.total_ms - self.bound_ms <= compute_tolerance_ms(self.total_ms)


@dataclass(frozen=True)
class Problem:
    """The problem of assigning an action to each request at minimum total cost, within each slot's units and caches.

    The total cost is the sum of the linear `costs`, the migration, and the queueing delay, which is convex.
    """

    costs: Costs  # on an idle network
    units: Array  # [M] without outages
    cache_kb: Array  # [M]
    objects: Array  # [R, K], padded with NONE
    object_kb: Array  # [O]
    slot_structure: SlotStructure | None = None
    queueing: ServiceTimes | None = None  # None without a frame rate

    @classmethod
    def from_instance(cls, instance: Instance, split: bool = True) -> Problem:
        """Build the problem of `instance`. If `split` is False, both functions of a request must share one EC."""
        instance = instance.to_writable()
        network, costs, sessions = instance.network, instance.costs, instance.sessions
        units = np.minimum(network.units, 2 * len(instance.requests))
        if len(instance.requests) * network.cloud_action <= _MAX_PRECOMPUTED_COSTS:
            costs = costs.precompute_pair_costs()
        if not split:
            costs = costs._replace(between_ms=np.where(np.eye(len(units)), costs.between_ms, np.inf))
            units -= units % 2
        slots = None if sessions is None else SlotStructure.from_sessions(sessions, units, instance.migration_costs)
        # The copies are writable, which avoids compiling the kernels again for read-only arrays.
        cache_kb, object_kb = network.cache_kb.copy(), network.object_kb.copy()
        return cls(costs, units, cache_kb, instance.requests.objects, object_kb, slots, instance.queueing)

    def select_slot(self, t: int, costs: Costs) -> Problem:
        """Return the single-slot problem of slot `t`, whose requests have the linear `costs`."""
        assert self.slot_structure is not None
        rows = slice(*self.slot_structure.starts[t : t + 2])
        queueing = self.queueing and self.queueing.select_rows(rows)
        return Problem(costs, self.units_by_slot[t], self.cache_kb, self.objects[rows], self.object_kb, None, queueing)

    @property
    def resource_count(self) -> int:
        """The number of processors and directed links that have a queue, E, which is 0 if `queueing` is None."""
        return 0 if self.queueing is None else self.queueing.resource_count

    @property
    def slot_indices(self) -> Array:
        """The [R] array `slot_structure.slot`, or zeros if `slot_structure` is None."""
        return np.zeros(len(self.objects), np.int64) if self.slot_structure is None else self.slot_structure.slot

    @property
    def units_by_slot(self) -> Array:
        """The [T, M] array `slot_structure.units`, or `units` as a [1, M] array if `slot_structure` is None."""
        return self.units[None] if self.slot_structure is None else self.slot_structure.units

    @cached_property
    def can_overflow(self) -> Array:
        """An [M] boolean mask that is true for each EC whose cache size some plan could exceed."""
        total_kb = self.object_kb.sum()
        if total_kb > self.cache_kb.min():
            total_kb = self.object_kb[np.unique(self.objects[self.objects != NONE])].sum()
        if total_kb <= self.cache_kb.min():
            return np.zeros(len(self.units), bool)
        request_kb = sum_object_sizes_kb(self.objects, self.object_kb)
        max_stored_kb = np.r_[0, np.cumsum(-np.sort(-request_kb))][np.minimum(self.units, len(request_kb))]
        return np.asarray(np.minimum(max_stored_kb, total_kb) > self.cache_kb)

    def compute_total_cost(self, actions: Array) -> float:
        """Return the total cost of `actions` in ms, including migration and queueing."""
        total_ms = self.costs.evaluate_actions(actions).sum()
        if (slots := self.slot_structure) is not None:
            total_ms += compute_migration_costs(slots.migration, slots.get_previous_actions(actions), actions).sum()
        if self.queueing is not None:
            total_ms += compute_queueing_ms(self.compute_busy_ms(actions), self.queueing.utilization_per_ms).sum()
        return float(total_ms)

    def compute_busy_ms(self, actions: Array) -> Array:
        """Return the [T, E] busy time of each resource in each slot under the valid `actions`."""
        busy_ms = np.zeros((len(self.units_by_slot), self.resource_count))
        if self.queueing is not None:
            _add_busy_times(self.queueing, self.slot_indices, np.asarray(actions, np.int64), busy_ms)
        return busy_ms

    def make_plan(self, actions: Array, bound_ms: float) -> Plan:
        """Return the plan of `actions`, with their total cost and the lower bound `bound_ms`."""
        return Plan(actions, self.compute_total_cost(actions), bound_ms)

    def compute_cached_object_mask(self, actions: Array) -> Array:
        """Return a [T, O, M] boolean mask that is true where `actions` cache the object at the EC in the slot."""
        storage_ec = decode_action(actions, len(self.units))[1]
        rows, columns = np.nonzero((self.objects != NONE) & (storage_ec < len(self.units))[:, None])
        is_cached = np.zeros((len(self.units_by_slot), len(self.object_kb), len(self.units)), bool)
        is_cached[self.slot_indices[rows], self.objects[rows, columns], storage_ec[rows]] = True
        return is_cached

    def list_final_cached_objects(self, actions: Array) -> list[list[int]]:
        """Return the objects that `actions` cache at each EC in the last slot."""
        rows = slice(0 if self.slot_structure is None else self.slot_structure.starts[-2], None)
        storage_ecs = decode_action(actions[rows], len(self.units))[1].tolist()
        cached_objects = [set[int]() for _ in range(len(self.units) + 1)]  # The last location is the cloud.
        for storage_ec, objects in zip(storage_ecs, self.objects[rows].tolist(), strict=True):
            cached_objects[storage_ec].update(objects)
        return [sorted(objects - {NONE}) for objects in cached_objects[:-1]]

    def compute_cache_overflow_mask(self, actions: Array) -> Array:
        """Return a [T, M] boolean mask that is true where `actions` exceed the EC's cache size in the slot."""
        if not self.can_overflow.any():
            return np.zeros(self.units_by_slot.shape, bool)
        return np.asarray(self.object_kb @ self.compute_cached_object_mask(actions) > self.cache_kb)


@dataclass(frozen=True)
class SolverOptions:
    """The seed and limits of one solver run. Without a deadline, a solver stops after a fixed amount of work."""

    seed: int = 0
    deadline: float | None = None  # a value of `time.monotonic`
    quick: bool = False  # Accept a near-optimal plan if a proof would be slow, as for one slot of many.

    @property
    def remaining_s(self) -> float:
        """The seconds until `deadline`, at least 0, or infinity if `deadline` is None."""
        return math.inf if self.deadline is None else max(self.deadline - monotonic(), 0.0)

    def halve_remaining_time(self) -> SolverOptions:
        """Return these options with a `deadline` at half of `remaining_s`, or unchanged if `deadline` is None."""
        return self if self.deadline is None else replace(self, deadline=self.deadline - self.remaining_s / 2)


def check_cost_limit(instance: Instance) -> None:
    """Raise `InputError` if a cost of `instance` is so large that rounding errors would invalidate the bounds."""
    costs = instance.costs
    max_cost_ms = max(part.max(initial=0) for part in (costs.compute_ms, costs.storage_ms, costs.cloud_ms))
    limits.check_limit("the maximum placement cost in ms for a solver", int(max_cost_ms), limits.MAX_SOLVED_COST_MS)


def compute_tolerance_ms[Total: (float, Array)](total_ms: Total) -> Total:
    """Return the difference below which a cost counts as equal to `total_ms`. MILP solvers stop at a gap of 1e-6."""
    return 1e-6 + 1e-12 * abs(total_ms)


@kernel
def _add_busy_times(times: ServiceTimes, slot_indices: Array, actions: Array, busy_ms: Array) -> None:
    for r in range(len(actions)):
        i, j = decode_action(actions[r], len(times.compute_ms_per_mcycle))
        add_busy_time(times, r, i, j, busy_ms[slot_indices[r]], 1)
