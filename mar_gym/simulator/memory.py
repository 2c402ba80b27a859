"""Estimates of the memory usage in bytes of the episodes in a `Simulator`."""

from typing import Protocol

from mar_gym.problem.instance import ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.problem.objective import Objective


class EpisodeSource(Protocol):
    """The protocol of `Instance` and `Sampler`, with the properties that determine the size of an episode."""

    @property
    def network(self) -> Network:
        """The `Network` that all episodes of this source share."""

    @property
    def objective(self) -> Objective:
        """The `Objective` that all episodes of this source share."""

    @property
    def dimensions(self) -> ProblemDimensions:
        """The field-wise upper bounds on the `ProblemDimensions` of this source's episodes."""

    @property
    def episode_requests(self) -> int:
        """The nominal number of requests in an episode."""

    @property
    def mean_episode_requests(self) -> int:
        """The mean number of requests in an episode, including those of surges."""

    @property
    def max_request_objects(self) -> int:
        """The maximum number of objects per request, which is the column count of `Requests.objects`."""


def estimate_episode_bytes(source: EpisodeSource) -> int:
    """Estimate the size in bytes of the requests, the state and one observation of an episode of `source`."""
    return source.mean_episode_requests * estimate_request_bytes(source) + estimate_state_bytes(source)


def estimate_request_bytes(source: EpisodeSource) -> int:
    """Estimate the size in bytes of the arrays of one request of `source`."""
    edge_cloud_count, objective = source.network.edge_clouds, source.objective
    table_count = 1 if objective.is_delay_only else 2 + max(len(objective.frames), 1) * (1 + 2 * len(objective.terms))
    session_bytes = 80 + edge_cloud_count if source.dimensions.slot_count > 1 else 0
    other_bytes = 4 * source.max_request_objects + 72 + 24 * source.dimensions.has_queueing
    return table_count * (16 * edge_cloud_count + 8) + other_bytes + session_bytes


def estimate_state_bytes(source: EpisodeSource) -> int:
    """Estimate the size in bytes of the state and one observation of an episode of `source`."""
    network, dimensions = source.network, source.dimensions
    state_bytes = 18 * network.cloud_action + (len(network.object_kb) + 100) * network.edge_clouds + 300
    if dimensions.slot_count > 1:
        state_bytes += 8 * dimensions.max_slot_requests + 64 * network.edge_clouds + 16 * network.cloud_action
    if dimensions.has_queueing:
        state_bytes += 48 * network.cloud_action + 88 * network.edge_clouds + 24 * network.directed_links
    return state_bytes
