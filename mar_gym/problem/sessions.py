"""The slot, the session and the outages of each request, and the cost of migration."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.errors import InputError
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import decode_action, decode_action_unsigned, get_null_action
from mar_gym.problem.delays import Delays
from mar_gym.problem.network import Network
from mar_gym.problem.objective import Objective
from mar_gym.problem.requests import NONE, sum_object_sizes_kb


class Sessions(NamedTuple):
    """The slot index, session index and EC outage mask of each of R requests, in arrival order."""

    slot: Array  # [R]
    slots_left: Array  # [R] including this one
    session: Array  # [R] numbered in arrival order within the episode
    age: Array  # [R] the number of earlier requests of the session
    previous: Array  # [R] the position of the session's request within the previous slot, or NONE
    down: Array  # [R, M] whether each EC is down in the request's slot

    @classmethod
    def from_episode(cls, slot: Array, user: Array, slot_count: int, down: Array) -> Sessions:
        """Build the sessions of one episode of `slot_count` slots from each request's `slot`, `user` and `down` row.

        A user who has no request in a slot starts a new session with the next request.
        """
        if len(unordered := np.flatnonzero(np.diff(slot) < 0)):
            r = unordered[0] + 1
            raise InputError(
                f"requests[{r}].slot must be >= {slot[r - 1]}, got {slot[r]}: list the requests in arrival order"
            )
        user_index = np.unique(user, return_inverse=True)[1]
        sessions, duplicate = cls.from_episodes(slot, user_index, np.array([len(slot)]), slot_count, down)
        if duplicate != NONE:
            raise InputError(
                f"requests[{duplicate}].session: {user[duplicate]} has two requests in slot {slot[duplicate]}: "
                "assign one of them to another session"
            )
        return sessions

    @classmethod
    def from_episodes(
        cls, slot: Array, user: Array, request_counts: Array, slot_count: int, down: Array
    ) -> tuple[Sessions, int]:
        """Build the sessions of consecutive episodes of `request_counts` requests, as `from_episode` does for one.

        Also return the index of the first request whose `user` occurs twice in one `slot`, or NONE.
        """
        slot = np.ascontiguousarray(slot, np.int32)
        session, age, previous, duplicate = _link_session_requests(
            slot, np.ascontiguousarray(user, np.int64), request_counts
        )
        slots_left = np.int32(slot_count) - slot
        return cls(slot, slots_left, session, age, previous, np.ascontiguousarray(down, bool)), duplicate

    @property
    def slot_count(self) -> int:
        """The number of slots in an episode, `slot[0] + slots_left[0]`."""
        return int(self.slot[0] + self.slots_left[0])

    def find_slot_starts(self) -> Array:
        """Return the first row of each non-empty slot of one episode, followed by the row count."""
        return np.flatnonzero(np.diff(self.slot, prepend=-1, append=-1))

    def find_previous_rows(self) -> Array:
        """Return the [R] row index of the previous request in each request's session, or NONE, for one episode."""
        return np.where(self.previous == NONE, NONE, np.searchsorted(self.slot, self.slot - 1) + self.previous)


class Migration(NamedTuple):
    """The migration costs: `move_ms` for any function, plus `objects_ms` for a storage function."""

    move_ms: Array  # [M + 1, M + 1]; the last location is the cloud
    objects_ms: Array  # [R]

    @classmethod
    def from_objective(cls, network: Network, objective: Objective, objects: Array) -> Migration:
        """Return the migration costs on `network` under `objective`, for requests with `objects`."""
        # Rounding preserves ties between costs when a migration is added.
        move_ms = np.round(objective.migration_matrix or objective.migration_ms + network.between_locations_ms, 9)
        np.fill_diagonal(move_ms, 0)
        objects_ms = sum_object_sizes_kb(objects, network.object_kb) * (objective.migration_ms_per_mb / 1000)
        return cls(move_ms, np.round(objects_ms, 9))

    def evaluate_function_moves(self, request: Array, function: Array, start: Array, end: Array) -> Array:
        """Return the cost of moving each `request`'s `function` (0 compute, 1 storage) from `start` to `end`."""
        return _evaluate_function_moves(self, request, function, start, end)

    def compute_cost_parts(self, current: Array, rows: slice = slice(None)) -> Delays:
        """Return the additive migration costs of the requests that `rows` selects, from their `current` actions."""
        cloud = len(self.move_ms) - 1
        migration = Migration(self.move_ms, self.objects_ms[rows])
        compute_ms, storage_ms = _compute_migration_cost_tables(migration, current.astype(np.int64))
        cloud_ms = compute_ms[:, cloud] + storage_ms[:, cloud]
        return Delays(compute_ms[:, :cloud].copy(), np.zeros((cloud, cloud)), storage_ms[:, :cloud].copy(), cloud_ms)


@inline_kernel
def get_compute_migration_cost(migration: Migration, start: Index, end: Index) -> float:
    """Return the cost of moving a compute function from the location `start` to `end`."""
    return float(migration.move_ms[start, end])


@inline_kernel
def get_storage_migration_cost(migration: Migration, r: Index, start: Index, end: Index) -> float:
    """Return the cost of moving the storage function of request `r` from the location `start` to `end`."""
    return float(migration.move_ms[start, end] + (migration.objects_ms[r] if start != end else 0.0))


@inline_kernel
def compute_migration_cost(migration: Migration, r: Index, current: int, action: Index) -> float:
    """Return the cost of moving request `r` from its `current` action to `action`."""
    edge_cloud_count = len(migration.move_ms) - 1
    if current == get_null_action(edge_cloud_count):
        return 0.0
    current_i, current_j = decode_action_unsigned(current, edge_cloud_count)
    i, j = decode_action_unsigned(action, edge_cloud_count)
    return get_compute_migration_cost(migration, current_i, i) + get_storage_migration_cost(migration, r, current_j, j)


@kernel
def compute_migration_costs(migration: Migration, current: Array, actions: Array) -> Array:
    """Return the cost of moving each request from its `current` action to its entry of `actions`."""
    cost_ms = np.empty(len(actions))
    for r in range(len(actions)):
        cost_ms[r] = compute_migration_cost(migration, r, current[r], actions[r])
    return cost_ms


@kernel
def _evaluate_function_moves(migration: Migration, request: Array, function: Array, start: Array, end: Array) -> Array:
    cost_ms = np.empty(len(request))
    for k, r in enumerate(request):
        if function[k]:
            cost_ms[k] = get_storage_migration_cost(migration, r, start[k], end[k])
        else:
            cost_ms[k] = get_compute_migration_cost(migration, start[k], end[k])
    return cost_ms


@kernel
def _compute_migration_cost_tables(migration: Migration, current: Array) -> tuple[Array, Array]:
    edge_cloud_count = len(migration.move_ms) - 1
    shape = len(current), edge_cloud_count + 1
    compute_ms, storage_ms = np.zeros(shape), np.zeros(shape)
    for r in range(len(current)):
        if current[r] != get_null_action(edge_cloud_count):
            i, j = decode_action(current[r], edge_cloud_count)
            for location in range(edge_cloud_count + 1):
                compute_ms[r, location] = get_compute_migration_cost(migration, i, location)
                storage_ms[r, location] = get_storage_migration_cost(migration, r, j, location)
    return compute_ms, storage_ms


@kernel
def _link_session_requests(slot: Array, user: Array, request_counts: Array) -> tuple[Array, Array, Array, int]:
    session, age, previous = np.empty_like(slot), np.zeros_like(slot), np.full_like(slot, NONE)
    start = 0
    for request_count in request_counts:
        end = start + request_count
        min_user = user[start:end].min()
        last_rows = np.full(user[start:end].max() - min_user + 1, NONE)
        session_count, slot_start, previous_start = 0, start, start
        for r in range(start, end):
            if slot[r] != slot[slot_start]:
                previous_start, slot_start = slot_start, r
            last, last_rows[user[r] - min_user] = last_rows[user[r] - min_user], r
            if last >= slot_start:
                return session, age, previous, r
            if last != NONE and slot[last] == slot[r] - 1:
                session[r], age[r], previous[r] = session[last], age[last] + 1, last - previous_start
            else:
                session[r], session_count = session_count, session_count + 1
        start = end
    return session, age, previous, NONE
