"""Synthetic users, who arrive at random routers and perform a random walk along the links."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array, ReadOnlyArrays
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.generators.rng import (
    ARRIVAL_STREAM,
    MOVE_STREAM,
    SURGE_STREAM,
    TYPE_STREAM,
    USER_STREAM,
    Categorical,
    Key,
    derive_key,
    draw_categories,
    draw_uniform,
    invert_cdf,
)
from mar_gym.generators.users import UserBatch, compute_poisson_upper_bound
from mar_gym.problem.network import Topology
from mar_gym.problem.requests import NONE, Mobility

_HEADING_PROBABILITY = 0.8  # that a move goes to the user's heading rather than to another neighbor


class WalkTables(NamedTuple):
    """The transition tables of the walk.

    The L directed links are sorted by source router, and `heading` is the target router of each link. The index of a
    mobility pattern is `request_type * L + link`.
    """

    link_start: Array  # [N + 1] first link of each router
    heading: Array  # [L]
    source: Array  # [P]
    move_start: Array  # [P + 1] first move of each pattern
    move_target: Array
    move_probability: Array
    prediction_error: float


class Surges(NamedTuple):
    """Bursts of session arrivals at a random router and its neighbors. At most one surge is active at a time."""

    start_probability: float  # in a slot without a surge
    slot_count: int  # the duration
    mean_arrivals: float  # in each slot of a surge

    @property
    def arrivals_per_slot(self) -> float:
        """The long-run mean of the arrivals per slot: `mean_arrivals` times the fraction of slots with a surge."""
        probability = self.start_probability
        return probability * self.slot_count / (1 + probability * (self.slot_count - 1)) * self.mean_arrivals


class ArrivalProcess(NamedTuple):
    """The distributions of a session's first link and request type, and the session arrival and end rates."""

    link_distribution: Categorical  # the first link of a session
    initial_types: Categorical  # the request type of a session in the first slot
    arrival_types: Categorical  # the request type of a later session
    end_probability: Array  # [T] per slot
    arrival_rate: float  # arrivals per slot, divided by the mean request count
    rate_factors: Array  # [slots] the daily profile's factor on `arrival_rate`
    surges: Surges


@dataclass(frozen=True, eq=False)
class RandomWalkUsers(ReadOnlyArrays):
    """A `UserGenerator` with Poisson arrivals, geometric session lengths and a directed random walk."""

    mobility: Mobility
    walk: WalkTables
    arrivals: ArrivalProcess
    slot_count: int

    @classmethod
    def from_topology(
        cls,
        topology: Topology,
        source_weights: Array,
        type_fractions: Array,
        move_probability: Array,
        session_slots: Array,
        slot_count: int,
        prediction_error: float,
        surges: Surges,
        daily_profile: Sequence[float],
    ) -> RandomWalkUsers:
        """Build users who start at the routers of `topology` in proportion to `source_weights`.

        `type_fractions`, `move_probability` and the mean length `session_slots` have one entry per request type.
        `daily_profile` scales the arrival rate in equal parts of the `slot_count` slots, and `surges` add arrivals.
        """
        if topology.routers == 1:
            link_start, heading, link_weights = np.arange(2), np.zeros(1), source_weights
            routers = np.zeros(len(type_fractions), np.int64)
            mobility = Mobility.from_destinations(routers, 1, routers.copy())
        else:
            link_start, heading = topology.graph.indptr, topology.graph.indices
            degree = np.diff(link_start)
            link_weights = np.repeat(source_weights / degree, degree)
            mobility = _build_mobility(topology, move_probability)
        walk = WalkTables(
            link_start.astype(np.int64),
            heading.astype(np.int64),
            mobility.source.astype(np.int64),
            mobility.moves.indptr.astype(np.int64),
            mobility.moves.indices.astype(np.int64),
            mobility.moves.data.copy(),
            float(prediction_error),
        )
        arrival_rates = type_fractions / session_slots  # the fractions count requests, so short sessions arrive more
        factors = np.array(daily_profile or [1], float)
        arrivals = ArrivalProcess(
            Categorical.from_weights(link_weights),
            Categorical.from_weights(type_fractions),
            Categorical.from_weights(arrival_rates),
            1 / session_slots,
            float(arrival_rates.sum()),
            factors[np.arange(slot_count) * len(factors) // slot_count],
            surges,
        )
        return cls(mobility, walk, arrivals, slot_count)

    def draw_users(self, keys: Array, request_counts: Array, max_requests: int) -> UserBatch:
        """Draw one episode for each of `keys`. See `UserGenerator` for `request_counts` and `max_requests`."""
        time_s, has_errors = np.full(len(keys), np.nan), self.walk.prediction_error > 0
        if self.slot_count > 1:
            row_counts, pattern, moved_to, slot, user, user_type = _draw_sessions(
                keys,
                request_counts,
                self.slot_count,
                *self.get_max_request_and_session_counts(max_requests),
                self.arrivals,
                self.walk,
            )
            return UserBatch(row_counts, pattern, moved_to if has_errors else None, time_s, slot, user, user_type)
        # A single slot needs no sessions, and is drawn several times faster without them.
        row_counts, types = np.full(len(keys), max_requests), None
        pattern = draw_categories(keys, USER_STREAM, row_counts, self.arrivals.link_distribution)
        if len(self.arrivals.end_probability) > 1:
            types = draw_categories(keys, TYPE_STREAM, row_counts, self.arrivals.initial_types)
            pattern += types * len(self.walk.heading)
        moves = _draw_moves(keys, pattern.reshape(-1, max_requests), self.walk) if has_errors else None
        return UserBatch(row_counts, pattern, moves, time_s, user_type=types)

    def estimate_mean_request_count(self, max_requests: int) -> float:
        """Estimate the mean request count of a slot for the nominal `max_requests`, with surges and the profile."""
        slots_per_arrival = min(1 / self.arrivals.end_probability.min(), self.slot_count / 2)
        factor = max(self.arrivals.rate_factors.mean(), 1)
        return float(max_requests * factor + self.arrivals.surges.arrivals_per_slot * slots_per_arrival)

    def get_max_request_and_session_counts(self, max_requests: int) -> tuple[int, int]:
        """Return the maximum request count per slot and session count per episode for the nominal `max_requests`."""
        if self.slot_count == 1:
            return max_requests, 1
        arrivals, surges = self.arrivals, self.arrivals.surges
        # The worst case is that surges follow each other without a pause.
        surge_arrivals = surges.mean_arrivals if surges.start_probability else 0.0
        mean_arrivals = max_requests * arrivals.arrival_rate * arrivals.rate_factors[1:].sum()
        mean_arrivals += surge_arrivals * (self.slot_count - 1)
        mean_active = max_requests * max(float(arrivals.rate_factors.max()), 1.0)
        mean_active += surge_arrivals * min(1 / arrivals.end_probability.min(), self.slot_count - 1)
        return compute_poisson_upper_bound(mean_active), max_requests + compute_poisson_upper_bound(mean_arrivals)


def _build_mobility(topology: Topology, move_probability: Array) -> Mobility:
    """Build the `Mobility` of a random walk on `topology`. `move_probability` has one entry per request type."""
    graph, type_count = topology.graph, len(move_probability)
    degree = np.diff(graph.indptr).astype(np.int64)
    limits.check_limit("topology: the sum of squared degrees", type_count * int((degree**2).sum()), limits.MAX_MOVES)
    source = np.repeat(np.arange(topology.routers), degree)
    # Each link has one move to each neighbor of its source.
    link, target = np.repeat(np.arange(len(source)), degree[source]), graph[source].indices
    alternative_count = degree[source][link] - 1
    heading_probability = np.where(alternative_count > 0, _HEADING_PROBABILITY, 1.0)
    alternative_probability = (1 - heading_probability) / np.maximum(alternative_count, 1)
    target_probability = np.where(target == graph.indices[link], heading_probability, alternative_probability)
    pattern = (np.arange(type_count)[:, None] * len(source) + link).ravel()
    probability = np.outer(move_probability, target_probability).ravel()
    return Mobility.from_moves(
        np.tile(source, type_count), topology.routers, pattern, np.tile(target, type_count), probability
    )


@inline_kernel
def select_destination_router(walk: WalkTables, pattern: int, quantile: float) -> int:
    """Return the destination router of a user with `pattern`, selected from `walk` by the uniform sample `quantile`."""
    source = walk.source[pattern]
    if quantile < walk.prediction_error:
        first_link, degree = walk.link_start[source], walk.link_start[source + 1] - walk.link_start[source]
        return int(walk.heading[first_link + int(quantile / walk.prediction_error * degree)])
    quantile = (quantile - walk.prediction_error) / (1 - walk.prediction_error)
    for k in range(walk.move_start[pattern], walk.move_start[pattern + 1]):
        quantile -= walk.move_probability[k]
        if quantile < 0:
            return int(walk.move_target[k])
    return int(source)


@inline_kernel
def _select_next_pattern(walk: WalkTables, pattern: int, router: int, quantile: float) -> int:
    """Return the next pattern of a user whose destination was `router`, selected by the uniform sample `quantile`.

    A user who did not move keeps `pattern`. A user who moved reverses direction only if there is no other link.
    """
    if router == walk.source[pattern]:
        return pattern
    link, degree = walk.link_start[router], walk.link_start[router + 1] - walk.link_start[router]
    if degree > 1:
        last_link = link + degree - 1
        link += int(quantile * (degree - 1))
        link = last_link if walk.heading[link] == walk.source[pattern] else link
    return int(pattern - pattern % len(walk.heading) + link)


@inline_kernel
def _select_nearby_link(walk: WalkTables, router: int, quantile: float) -> int:
    """Return a link of `router` or of one of its neighbors, selected by the uniform sample `quantile`.

    Each of those routers is equally probable, and then each of its links.
    """
    degree = walk.link_start[router + 1] - walk.link_start[router]
    neighbor = int(quantile * (degree + 1))
    source = walk.heading[walk.link_start[router] + neighbor] if neighbor < degree else router
    source_degree = walk.link_start[source + 1] - walk.link_start[source]
    return int(walk.link_start[source] + int((quantile * (degree + 1) - neighbor) * source_degree))


@kernel
def _draw_moves(keys: Array, pattern: Array, walk: WalkTables) -> Array:
    """Draw the final router of each user in the [B, R] array `pattern`."""
    moved_to = np.empty_like(pattern)
    for b in range(len(keys)):
        stream_key = derive_key(keys[b], MOVE_STREAM)
        for user in range(pattern.shape[1]):
            moved_to[b, user] = select_destination_router(
                walk, pattern[b, user], draw_uniform(derive_key(stream_key, user), 0)
            )
    return moved_to.ravel()


@kernel
def _draw_sessions(
    keys: Array,
    request_counts: Array,
    slot_count: int,
    max_active: int,
    max_sessions: int,
    arrivals: ArrivalProcess,
    walk: WalkTables,
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Return the `row_counts`, `pattern`, `moved_to`, `slot`, `user` and `user_type` of a `UserBatch`.

    In slot t, the counters 3t, 3t + 1 and 3t + 2 of a user's key draw the move, the session end and the heading.
    """
    max_rows = len(keys) * slot_count * max_active
    pattern, moved_to, user = np.empty(max_rows, np.int64), np.empty(max_rows, np.int64), np.empty(max_rows, np.int64)
    slot, row_counts = np.empty(max_rows, np.int32), np.empty(len(keys), np.int64)
    user_type, user_keys = np.empty(len(keys) * max_sessions, np.int64), np.empty(max_sessions, np.uint64)
    r = first_user = 0
    for b, key in enumerate(keys):
        move_key = derive_key(key, MOVE_STREAM)
        first_row, slot_start, user_count, surge_router, surge_end = r, r, 0, 0, 0
        for t in range(slot_count):
            previous_start, slot_start = slot_start, r
            for row in range(previous_start, slot_start):
                next_pattern = draw_next_pattern(
                    arrivals,
                    walk,
                    user_keys[user[row]],
                    t,
                    user_type[first_user + user[row]],
                    pattern[row],
                    moved_to[row],
                )
                if next_pattern != NONE:
                    user[r], pattern[r], r = user[row], next_pattern, r + 1
            arrival_count, surge_count, types = request_counts[b], 0, arrivals.initial_types
            if t > 0:
                arrival_count, types = draw_arrival_count(arrivals, key, t, request_counts[b]), arrivals.arrival_types
                surge_router, surge_end, surge_count = draw_surge(arrivals, walk, key, t, surge_router, surge_end)
            for k in range(min(arrival_count + surge_count, max_active - (r - slot_start), max_sessions - user_count)):
                router = NONE if k < arrival_count else surge_router
                request_type, first_pattern = draw_new_session(arrivals, walk, key, user_count, types, router)
                user[r], pattern[r], user_type[first_user + user_count] = user_count, first_pattern, request_type
                user_keys[user_count] = derive_key(move_key, user_count)
                r, user_count = r + 1, user_count + 1
            for row in range(slot_start, r):
                slot[row] = t
                moved_to[row] = select_destination_router(walk, pattern[row], draw_uniform(user_keys[user[row]], 3 * t))
        row_counts[b], first_user = r - first_row, first_user + user_count
    return row_counts, pattern[:r], moved_to[:r], slot[:r], user[:r], user_type[:first_user]


@inline_kernel
def draw_next_pattern(
    arrivals: ArrivalProcess, walk: WalkTables, user_key: Key, t: int, request_type: int, pattern: int, router: int
) -> int:
    """Return the pattern in slot `t` of a session that had `pattern` and moved to `router`, or NONE if it has ended."""
    if draw_uniform(user_key, 3 * t + 1) < arrivals.end_probability[request_type]:
        return NONE
    return _select_next_pattern(walk, pattern, router, draw_uniform(user_key, 3 * t + 2))


@inline_kernel
def draw_arrival_count(arrivals: ArrivalProcess, key: Key, t: int, request_count: int) -> int:
    """Return the arrival count without surges in slot `t` > 0 of the episode `key`, with `request_count` in slot 0."""
    mean_arrivals = request_count * arrivals.arrival_rate * arrivals.rate_factors[t]
    return _draw_poisson_sample(mean_arrivals, derive_key(derive_key(key, ARRIVAL_STREAM), t))


@inline_kernel
def draw_surge(
    arrivals: ArrivalProcess, walk: WalkTables, key: Key, t: int, router: int, end: int
) -> tuple[int, int, int]:
    """Return the router, the end slot and the arrival count of the surge in slot `t` > 0 of the episode `key`.

    `router` and `end` are the results for the previous slot, or 0.
    """
    surge_key = derive_key(derive_key(key, SURGE_STREAM), t)
    if t >= end and draw_uniform(surge_key, 0) < arrivals.surges.start_probability:
        router = walk.source[invert_cdf(arrivals.link_distribution, draw_uniform(surge_key, 1))]
        end = t + arrivals.surges.slot_count
    return router, end, _draw_poisson_sample(arrivals.surges.mean_arrivals, derive_key(surge_key, 2)) if t < end else 0


@inline_kernel
def draw_new_session(
    arrivals: ArrivalProcess, walk: WalkTables, key: Key, user: int, types: Categorical, surge_router: int
) -> tuple[int, int]:
    """Return the request type, one of `types`, and the first pattern of session `user` of the episode `key`.

    `surge_router` is NONE unless the session belongs to a surge.
    """
    request_type = invert_cdf(types, draw_uniform(derive_key(key, TYPE_STREAM), user))
    quantile = draw_uniform(derive_key(key, USER_STREAM), user)
    if surge_router == NONE:
        link = invert_cdf(arrivals.link_distribution, quantile)
    else:
        link = _select_nearby_link(walk, surge_router, quantile)
    return request_type, request_type * len(walk.heading) + link


@inline_kernel
def _draw_poisson_sample(mean: float, key: Key) -> int:
    event_count, time = 0, -np.log1p(-draw_uniform(key, 0))
    while time < mean:
        event_count += 1
        time -= np.log1p(-draw_uniform(key, event_count))
    return event_count
