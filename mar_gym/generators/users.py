"""The interface of the generators that determine the user, the location and the slot of each request."""

from typing import NamedTuple, Protocol

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.requests import Mobility


class UserBatch(NamedTuple):
    """The users of the N requests of B concatenated episodes."""

    row_counts: Array  # [B] number of rows of each episode
    pattern: Array  # [N] mobility pattern
    moved_to: Array | None  # [N] router at the end of the slot, or None if the user moves as predicted
    time_s: Array  # [B] start time in the trace, or NaN without a trace
    slot: Array | None = None  # [N], None in single-slot episodes
    user: Array | None = None  # [N], None in single-slot episodes
    user_type: Array | None = None  # request type of each user in order of arrival, if the movement depends on it


class UserGenerator(Protocol):
    """The protocol of generators that draw the users of episodes, with their mobility patterns and destinations."""

    @property
    def mobility(self) -> Mobility:
        """The `Mobility` table of move probabilities, whose rows are indexed by `UserBatch.pattern`."""

    def draw_users(self, keys: Array, request_counts: Array, max_requests: int) -> UserBatch:
        """Draw one episode for each of `keys`, with `request_counts[b]` requests per slot.

        A single-slot episode has `max_requests` rows, and uses the first `request_counts[b]` of them.
        """

    def estimate_mean_request_count(self, max_requests: int) -> float:
        """Estimate the mean request count of a slot for the nominal `max_requests`, erring on the high side."""

    def get_max_request_and_session_counts(self, max_requests: int) -> tuple[int, int]:
        """Return the maximum request count per slot and session count per episode for the nominal `max_requests`.

        The session count of a single-slot episode is 1.
        """


def compute_poisson_upper_bound(mean: float) -> int:
    """Return a value that a Poisson variable with this `mean` exceeds with a probability below 1e-12."""
    return int(mean + 8 * np.sqrt(mean) + 8)
