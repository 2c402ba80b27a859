"""User generators that sample from a mobility trace."""

from dataclasses import dataclass
from typing import override

import numpy as np

from mar_gym.common.arrays import Array, ReadOnlyArrays
from mar_gym.common.jit import kernel
from mar_gym.generators.rng import USER_STREAM, derive_key, draw_uniform
from mar_gym.generators.users import UserBatch
from mar_gym.problem.requests import Mobility


@dataclass(frozen=True, eq=False)
class TraceUsers(ReadOnlyArrays):
    """A `UserGenerator` whose episode is a sample of the users who are active in one of S slots of a trace."""

    mobility: Mobility
    slot_time_s: Array  # [S]
    slot_start: Array  # [S + 1] first record of each slot
    pattern: Array  # [records]
    moved_to: Array  # [records]

    def draw_users(self, keys: Array, request_counts: Array, max_requests: int) -> UserBatch:
        """Draw one episode for each of `keys`. See `UserGenerator` for `request_counts` and `max_requests`."""
        slots, records = _draw_active_users(keys, max_requests, self.slot_start)
        row_counts = np.full(len(keys), max_requests)
        return UserBatch(row_counts, self.pattern[records], self.moved_to[records], self.slot_time_s[slots])

    def estimate_mean_request_count(self, max_requests: int) -> float:
        """Return `max_requests`, to which the users of the trace are subsampled."""
        return max_requests

    def get_max_request_and_session_counts(self, max_requests: int) -> tuple[int, int]:
        """Return the maximum request count per slot and session count per episode for the nominal `max_requests`."""
        return max_requests, 1


@dataclass(frozen=True, eq=False)
class TraceSessions(TraceUsers):
    """A `UserGenerator` whose episode is a sample of the sessions in consecutive slots of a trace."""

    session: Array  # [records], numbered by start time and sorted within each slot
    first_slots: Array  # the slots at which an episode may start
    slot_count: int
    capacity: tuple[int, int]  # the maximum number of sessions in a slot and in an episode

    @override
    def draw_users(self, keys: Array, request_counts: Array, max_requests: int) -> UserBatch:
        first_slot, row_counts, records, slot = _draw_sessions(
            keys, request_counts, self.slot_count, *self.capacity, self.first_slots, self.slot_start, self.session
        )
        time_s = self.slot_time_s[first_slot]
        return UserBatch(row_counts, self.pattern[records], self.moved_to[records], time_s, slot, self.session[records])

    @override
    def get_max_request_and_session_counts(self, max_requests: int) -> tuple[int, int]:
        return self.capacity


@kernel
def _draw_active_users(keys: Array, user_count: int, slot_start: Array) -> tuple[Array, Array]:
    """Draw a slot for each of `keys`, and `user_count` of its records by a partial Fisher-Yates shuffle."""
    slots, records = np.empty(len(keys), np.int64), np.empty(len(keys) * user_count, np.int64)
    for b in range(len(keys)):
        stream_key = derive_key(keys[b], USER_STREAM)
        slots[b] = int(draw_uniform(stream_key, 0) * (len(slot_start) - 1))
        active = np.arange(slot_start[slots[b]], slot_start[slots[b] + 1])
        for r in range(user_count):
            k = r + int(draw_uniform(stream_key, r + 1) * (len(active) - r))
            records[b * user_count + r], active[k] = active[k], active[r]
    return slots, records


@kernel
def _draw_sessions(
    keys: Array,
    request_counts: Array,
    slot_count: int,
    max_active: int,
    max_sessions: int,
    first_slots: Array,
    slot_start: Array,
    session: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the first slot and the row count of each episode, and the record and the slot of each row."""
    first_slot, row_counts = np.empty(len(keys), np.int64), np.zeros(len(keys), np.int64)
    max_rows = len(keys) * slot_count * max_active
    records, slot = np.empty(max_rows, np.int64), np.empty(max_rows, np.int32)
    start = 0
    for b in range(len(keys)):
        stream_key, attempt = derive_key(keys[b], USER_STREAM), 0
        first_slot[b] = first_slots[int(draw_uniform(stream_key, 0) * len(first_slots))]
        inclusion_probability = request_counts[b] / (slot_start[first_slot[b] + 1] - slot_start[first_slot[b]])
        while row_counts[b] == 0:  # a sample that is empty or exceeds the capacity is rejected
            attempt += 1
            attempt_key, r = derive_key(stream_key, attempt), start
            session_count, last_session, is_within_capacity = 0, -1, True
            for t in range(slot_count):
                row_limit = r + max_active
                for k in range(slot_start[first_slot[b] + t], slot_start[first_slot[b] + t + 1]):
                    if draw_uniform(attempt_key, session[k]) < inclusion_probability:
                        if session[k] > last_session:
                            session_count, last_session = session_count + 1, session[k]
                        is_within_capacity &= r < row_limit and session_count <= max_sessions
                        if is_within_capacity:
                            records[r], slot[r], r = k, t, r + 1
            row_counts[b] = r - start if is_within_capacity else 0
        start += row_counts[b]
    return first_slot, row_counts, records[:start], slot[:start]
