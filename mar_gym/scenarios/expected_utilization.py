"""Estimation of the utilization of a scenario's processors and links, without an agent."""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.action_encoding import encode_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance

_SAMPLE_REQUESTS = 20_000


class ExpectedUtilization(NamedTuple):
    """The mean utilization in a slot under two placements, which ignore the limits of units and caches.

    Attributes:
        by_resource: [M + D] The utilization of each processor and directed link, if each request runs both functions
            on the nearest edge cloud (EC) that is up.
        balanced: The minimum utilization that all processors can have if the work is divided freely among the ECs.
    """

    by_resource: Array
    balanced: float


def draw_sample_episodes(sampler: Sampler) -> Episodes:
    """Draw as many episodes of `sampler` as contain about `_SAMPLE_REQUESTS` requests, and at least one."""
    return sampler.episodes(max(_SAMPLE_REQUESTS // sampler.episode_requests, 1))


def estimate_utilization(sampler: Sampler) -> ExpectedUtilization:
    """Return the `ExpectedUtilization` in `draw_sample_episodes(sampler)`."""
    episodes = draw_sample_episodes(sampler)
    instance, network = episodes.instance.select_episode_rows(episodes.rows), sampler.network
    is_up = np.broadcast_to(network.units > 0, (len(instance.requests), network.edge_clouds))
    if instance.sessions is not None:
        is_up = is_up & ~instance.sessions.down
    distance_ms = np.where(is_up, network.to_ec_ms[instance.requests.source].round(9), np.inf)
    nearest_ec = distance_ms.argmin(axis=1)
    actions = np.where(
        is_up.any(axis=1), encode_action(nearest_ec, nearest_ec, network.edge_clouds), network.cloud_action
    )
    times = instance.service_times
    utilization_per_ms = times.utilization_per_ms / (len(episodes) * instance.slot_count)
    balanced_ms = _compute_balanced_busy_ms(instance, is_up.mean(axis=0))
    return ExpectedUtilization(times.compute_busy_ms(actions) * utilization_per_ms, balanced_ms * utilization_per_ms)


def _compute_balanced_busy_ms(instance: Instance, availability: Array) -> float:
    """Return the minimum time in which the processors, up for the [M] fractions `availability`, do all the work."""
    network, requests = instance.network, instance.requests
    if not availability.any():
        return np.inf
    # By LP duality, it is the maximum over work prices of the priced work divided by the ECs' best priced speeds. The
    # maximum is at prices at which an EC is indifferent between compute and storage.
    speeds_ghz = np.stack([network.compute_ghz, network.storage_ghz])
    prices = 1 / speeds_ghz.T
    priced_work = prices @ [requests.compute_mcycles.sum(), requests.storage_mcycles.sum()]
    return float((priced_work / ((prices[..., None] * speeds_ghz).max(axis=1) @ availability)).max())
