"""The true distribution of the next slot of a random walk episode, given the generator's state in the current slot."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common.arrays import Array
from mar_gym.common.jit import kernel
from mar_gym.generators.demand import Demand, OutageRates, draw_outage
from mar_gym.generators.random_walk import (
    ArrivalProcess,
    RandomWalkUsers,
    WalkTables,
    draw_arrival_count,
    draw_new_session,
    draw_next_pattern,
    draw_surge,
    select_destination_router,
)
from mar_gym.generators.rng import MOVE_STREAM, NEXT_SLOT_STREAM, Key, derive_key, draw_uniform
from mar_gym.generators.users import UserBatch
from mar_gym.problem.requests import NONE, Requests
from mar_gym.problem.sessions import Sessions


class SlotSamples(NamedTuple):
    """K samples of one slot. Their N `requests` are concatenated, and have no `moved_to`."""

    requests: Requests
    previous: Array  # [N] the position of the session's request within the previous slot, or NONE
    starts: Array  # [K + 1] the first row of each sample
    down: Array  # [K, M]


@dataclass(frozen=True)
class NextSlotModel:
    """The episode that `demand` draws from `key`, which consists of `requests` and `sessions`."""

    demand: Demand
    key: Key
    requests: Requests
    sessions: Sessions

    @property
    def users(self) -> RandomWalkUsers:
        """`demand.users`, which must be a random walk."""
        assert isinstance(self.demand.users, RandomWalkUsers)
        return self.demand.users

    def get_slot_rows(self, slot: int) -> slice:
        """Return the rows of the requests in `slot`, which may be empty."""
        return slice(*np.searchsorted(self.sessions.slot, [slot, slot + 1]).tolist())

    def get_actual_slot(self, slot: int) -> SlotSamples:
        """Return the episode's `slot` as one sample, or as no sample if it is empty."""
        rows = self.get_slot_rows(slot)
        requests = replace(self.requests.select_rows(rows), moved_to=None)
        starts = np.unique([0, len(requests)])
        return SlotSamples(requests, self.sessions.previous[rows], starts, self.sessions.down[rows][:1])

    def draw_next_slots(self, slot: int, sample_count: int) -> SlotSamples:
        """Draw `sample_count` samples of the slot after the non-empty `slot`, independent of the actual next slot."""
        users, rows = self.users, self.get_slot_rows(slot)
        max_active, max_sessions = users.get_max_request_and_session_counts(self.demand.request_count_range[1])
        keys, row_counts, pattern, previous = _draw_next_sessions(
            np.uint64(self.key),
            slot,
            sample_count,
            self.requests.pattern[rows],
            self.get_slot_rows(0).stop,
            max_active,
            max_sessions - int(self.sessions.session[: rows.stop].max()) - 1,
            users.arrivals,
            users.walk,
        )
        batch = UserBatch(row_counts, pattern, None, np.empty(0), user_type=pattern // len(users.walk.heading))
        requests, is_continued = self.demand.draw_requests(keys, batch, row_counts), previous != NONE
        for name in "compute_mcycles", "storage_mcycles", "objects":  # A session keeps its workload.
            getattr(requests, name)[is_continued] = getattr(self.requests, name)[rows][previous[is_continued]]
        down = _draw_next_outages(keys, slot, self.sessions.down[rows.start], self.demand.outages)
        return SlotSamples(requests, previous, np.r_[0, np.cumsum(row_counts)], down)

    def predict_request_count(self, slot: int) -> float:
        """Predict the request count of the whole episode from the slots up to `slot`. Surges have their mean rate."""
        rows, later_slots = self.get_slot_rows(slot), self.users.slot_count - 1 - slot
        types = self.requests.pattern[rows] // len(self.users.walk.heading)
        later_requests = self._later_session_requests[later_slots, types].sum()
        return float(rows.stop + later_requests + self._arrival_requests[slot + 1 :].sum())

    @cached_property
    def _later_session_requests(self) -> Array:
        """[slots, T] the expected number of later requests of a session, by the number of later slots and by type."""
        survival = (1 - self.users.arrivals.end_probability) ** np.arange(self.users.slot_count)[:, None]
        return np.asarray(survival.cumsum(axis=0) - 1)

    @cached_property
    def _arrival_requests(self) -> Array:
        """[slots] the expected number of requests of the sessions that arrive in each slot after the first."""
        arrivals = self.users.arrivals
        rates = self.get_slot_rows(0).stop * arrivals.arrival_rate * arrivals.rate_factors
        type_probability = np.diff(arrivals.arrival_types.cumulative, prepend=0)
        session_requests = 1 + self._later_session_requests[::-1] @ type_probability
        return np.asarray((rates + arrivals.surges.arrivals_per_slot) * session_requests)


def compute_pattern_transitions(users: RandomWalkUsers) -> sparse.csr_array:
    """Return the exact [P, P] transition probabilities between the mobility patterns of a session of `users`.

    One minus the sum of a row is the probability that the session ends.
    """
    walk = users.walk
    link_count, degree = len(walk.heading), np.diff(walk.link_start)
    link_source = walk.source[:link_count]
    neighbors = sparse.csr_array((1 / degree[link_source], walk.heading, walk.link_start), shape=(len(degree),) * 2)
    ends = users.mobility.end_probabilities
    ends = (1 - walk.prediction_error) * ends + walk.prediction_error * neighbors[walk.source]
    # The candidates for the next pattern are the links of the end router.
    candidates = (ends @ sparse.csr_array((np.ones(link_count), np.arange(link_count), walk.link_start))).tocoo()
    pattern, link = candidates.coords
    source, router = walk.source[pattern], link_source[link]
    is_onward = (walk.heading[link] != source) | (degree[router] == 1)
    weight = np.where(router == source, link == pattern % link_count, is_onward / np.maximum(degree[router] - 1, 1))
    probability = candidates.data * weight * (1 - users.arrivals.end_probability[pattern // link_count])
    next_pattern = pattern - pattern % link_count + link
    return sparse.csr_array((probability, (pattern, next_pattern)), shape=(len(walk.source),) * 2)


@kernel
def _draw_next_sessions(
    episode_key: Key,
    slot: int,
    sample_count: int,
    current: Array,
    request_count: int,
    max_active: int,
    max_arrivals: int,
    arrivals: ArrivalProcess,
    walk: WalkTables,
) -> tuple[Array, Array, Array, Array]:
    """Return the key and row count of each sample of the slot after `slot`, and each row's pattern and previous row.

    `current` contains the patterns in `slot`, and `request_count` is the request count of the first slot.
    """
    surge_router, surge_end, r = 0, 0, 0
    for t in range(1, slot + 1):
        surge_router, surge_end, _ = draw_surge(arrivals, walk, episode_key, t, surge_router, surge_end)
    keys, row_counts = np.empty(sample_count, np.uint64), np.empty(sample_count, np.int64)
    pattern, previous = np.empty(sample_count * max_active, np.int64), np.empty(sample_count * max_active, np.int64)
    for b in range(sample_count):
        key, start = derive_key(derive_key(derive_key(episode_key, NEXT_SLOT_STREAM), slot), b), r
        for row in range(len(current)):
            user_key = derive_key(derive_key(key, MOVE_STREAM), row)
            router = select_destination_router(walk, current[row], draw_uniform(user_key, 3 * slot))
            request_type = current[row] // len(walk.heading)
            next_pattern = draw_next_pattern(arrivals, walk, user_key, slot + 1, request_type, current[row], router)
            if next_pattern != NONE:
                pattern[r], previous[r], r = next_pattern, row, r + 1
        arrival_count = draw_arrival_count(arrivals, key, slot + 1, request_count)
        next_surge_router, _, surge_count = draw_surge(arrivals, walk, key, slot + 1, surge_router, surge_end)
        for k in range(min(arrival_count + surge_count, max_active - (r - start), max_arrivals)):
            router = NONE if k < arrival_count else next_surge_router
            _, first_pattern = draw_new_session(arrivals, walk, key, k, arrivals.arrival_types, router)
            pattern[r], previous[r], r = first_pattern, NONE, r + 1
        keys[b], row_counts[b] = key, r - start
    return keys, row_counts, pattern[:r], previous[:r]


@kernel
def _draw_next_outages(keys: Array, slot: int, down: Array, rates: OutageRates) -> Array:
    """Return one [M] outage mask for each of `keys`, for the slot after `slot`, which has the mask `down`."""
    next_down = np.empty((len(keys), len(down)), np.bool_)
    for b in range(len(keys)):
        for ec in range(len(down)):
            next_down[b, ec] = draw_outage(rates, keys[b], ec, slot + 1, down[ec])
    return next_down
