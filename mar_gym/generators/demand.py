"""Generation of the requests and sessions of episodes from users, request types, a workload and outages."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array, compute_segment_starts
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.generators.rng import (
    OUTAGE_STREAM,
    REQUEST_COUNT_STREAM,
    TYPE_STREAM,
    Categorical,
    Key,
    derive_key,
    draw_categories,
    draw_uniform,
    draw_uniforms,
)
from mar_gym.generators.users import UserBatch, UserGenerator
from mar_gym.generators.workload import Workload, draw_workload
from mar_gym.problem.requests import Requests
from mar_gym.problem.sessions import Sessions


class RequestTypes(NamedTuple):
    """The name, the fraction of requests and the deadline of each request type."""

    names: tuple[str, ...]  # empty if the scenario has no request types
    fractions: tuple[float, ...]
    deadline_ms: tuple[float, ...]


class OutageRates(NamedTuple):
    """The probabilities per slot that an edge cloud fails, and that a failed edge cloud is repaired."""

    failure_probability: float
    repair_probability: float


class DemandBatch(NamedTuple):
    """The concatenated requests of B episodes."""

    requests: Requests
    sessions: Sessions | None
    starts: Array  # [B] first row of each episode
    request_counts: Array  # [B]
    time_s: Array  # [B]


@dataclass(frozen=True)
class Demand:
    """The distribution of the requests and outages of an episode."""

    request_count_range: tuple[int, int]  # bounds of the request count per slot, or of its mean with several slots
    users: UserGenerator
    workload: Workload
    types: RequestTypes
    slot_count: int
    outages: OutageRates

    def draw_batch(self, keys: Array, edge_cloud_count: int) -> DemandBatch:
        """Draw one episode for each of `keys`, on a network with `edge_cloud_count` edge clouds."""
        min_requests, max_requests = self.request_count_range
        offsets = draw_uniforms(keys, REQUEST_COUNT_STREAM) * (max_requests - min_requests + 1)
        request_counts = min_requests + offsets.astype(np.int64)
        users = self.users.draw_users(keys, request_counts, max_requests)
        row_counts, starts = users.row_counts, compute_segment_starts(users.row_counts)
        if users.slot is None or users.user is None:
            return DemandBatch(self.draw_requests(keys, users, row_counts), None, starts, request_counts, users.time_s)
        down = _draw_outages(keys, row_counts, users.slot, edge_cloud_count, self.outages)
        sessions = Sessions.from_episodes(users.slot, users.user, row_counts, self.slot_count, down)[0]
        user_counts = np.maximum.reduceat(sessions.session, starts).astype(np.int64) + 1
        row_user = sessions.session + compute_segment_starts(user_counts).repeat(row_counts)
        requests = self.draw_requests(keys, users, user_counts, row_user)
        return DemandBatch(requests, sessions, starts, row_counts, users.time_s)

    def draw_requests(
        self, keys: Array, users: UserBatch, user_counts: Array, row_user: Array | None = None
    ) -> Requests:
        """Draw a request type and a workload for each of the `user_counts[b]` users of episode b.

        `row_user` is the user of each request. By default, each user makes one request.
        """
        if not self.types.names:
            types = np.zeros(user_counts.sum(), np.int64)
        elif users.user_type is None:
            distribution = Categorical.from_weights(np.array(self.types.fractions))
            types = draw_categories(keys, TYPE_STREAM, user_counts, distribution)
        else:
            types = users.user_type
        compute, storage, objects = draw_workload(keys, user_counts, types, self.workload)
        if row_user is not None:
            compute, storage, objects = compute[row_user], storage[row_user], objects.take(row_user, axis=0)
        requests = Requests(self.users.mobility, users.pattern, compute, storage, objects, users.moved_to)
        if not self.types.names:
            return requests
        row_type = types if row_user is None else types[row_user]
        deadline_ms = np.take(self.types.deadline_ms, row_type)
        return replace(requests, deadline_ms=deadline_ms, request_type=row_type, type_names=self.types.names)


@inline_kernel
def draw_outage(rates: OutageRates, key: Key, ec: int, t: int, was_down: bool) -> bool:
    """Return whether `ec` is down in slot `t` > 0 of the episode `key`. `was_down` refers to the previous slot."""
    transition_probability = rates.repair_probability if was_down else rates.failure_probability
    return was_down ^ (draw_uniform(derive_key(derive_key(key, OUTAGE_STREAM), ec), t) < transition_probability)


@kernel
def _draw_outages(keys: Array, row_counts: Array, slot: Array, edge_cloud_count: int, rates: OutageRates) -> Array:
    """Return an [N, M] boolean mask that is true where an edge cloud is down in the `slot` of a request."""
    down, start = np.zeros((len(slot), edge_cloud_count), np.bool_), 0
    if rates.failure_probability == 0:
        return down
    for b in range(len(keys)):
        for ec in range(edge_cloud_count):
            t, is_down = 0, False
            for r in range(start, start + row_counts[b]):
                while t < slot[r]:
                    t += 1
                    is_down = draw_outage(rates, keys[b], ec, t, is_down)
                down[r, ec] = is_down
        start += row_counts[b]
    return down
