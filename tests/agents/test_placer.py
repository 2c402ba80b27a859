"""Tests that the placement quality of a `Placer` does not degrade over repeated `place` and `release` calls."""

from collections import deque

import numpy as np
import pytest

from mar_gym import InputError, make_world
from mar_gym.agents import Placer, train

WORKLOAD = {"compute_mcycles": 32, "storage_mcycles": 4}
SOURCES = np.random.default_rng(0).integers(20, size=600).tolist()
EPISODE_LENGTH = 30  # The number of requests in an episode of `paper`.


def compute_mean_delay_ms(placer, release_count):
    """Return the mean delay in ms when `placer` places one request for each router in `SOURCES`.

    Whenever `EPISODE_LENGTH` placements are active, the oldest `release_count` placements are released.
    """
    active_placements, delays_ms = deque(), []
    for source in SOURCES:
        for _ in range(release_count if len(active_placements) == EPISODE_LENGTH else 0):
            placer.release(active_placements.popleft())
        active_placements.append(placer.place(source, **WORKLOAD))
        delays_ms.append(active_placements[-1].delay_ms)
    return np.mean(delays_ms)


@pytest.mark.parametrize("agent", ["price", "general"])
def test_placer_repeats_placements_after_all_are_released(agent):
    placer, rounds = Placer(agent, "paper"), []
    for _ in range(3):
        rounds.append([placer.place(source, **WORKLOAD) for source in SOURCES[:EPISODE_LENGTH]])
        for placement in rounds[-1]:
            placer.release(placement)
    assert rounds[0] == rounds[1] == rounds[2]


def test_price_placer_outperforms_greedy_placer_at_steady_load():
    steady_ms = compute_mean_delay_ms(Placer("price", "paper"), 1)
    assert steady_ms < compute_mean_delay_ms(Placer("greedy", "paper"), 1) - 0.5
    assert steady_ms < 1.06 * compute_mean_delay_ms(Placer("price", "paper"), EPISODE_LENGTH)


def test_lookahead_treats_user_without_moves_as_stationary():
    world = make_world("sessions", slots=10)
    sessions = {key: {"source": source, **WORKLOAD} for key, source in enumerate(SOURCES[:12])}
    total_ms = []
    for agent in "myopic", train("lookahead", world, options={"episodes": 2, "trust": 1.0}):
        placer = Placer(agent, world)
        plans = [placer.decide(sessions) for _ in range(10)]
        total_ms.append(sum(placement.cost_ms for plan in plans for placement in plan.placements.values()))
    assert total_ms[1] == pytest.approx(total_ms[0], rel=0.001)


@pytest.mark.parametrize("value", [float("nan"), 0, 2.5, True, 10**10])
def test_placer_rejects_invalid_slots_left_and_requests(value):
    with pytest.raises(InputError, match="slots_left must be an integer from 1"):
        Placer("myopic", "sessions").decide({}, slots_left=value)
    with pytest.raises(InputError, match="requests must be an integer from 1"):
        Placer("greedy", "paper", requests=value)


def test_placer_tracks_load_through_placements_and_releases():
    placer = Placer("greedy", "queueing", requests=60)
    first = placer.place(0, **WORKLOAD)
    utilization, link_utilization = placer.utilization, placer.link_utilization
    assert utilization[first.compute_ec] >= 0.03 * 32 / placer.network.compute_ghz[first.compute_ec]
    assert link_utilization[0, 1] == pytest.approx(0.03 * 8 * 100 / 400)
    later = [placer.place(source, **WORKLOAD) for source in SOURCES[:50]]
    assert placer.utilization.min() > 0.2
    for placement in later:
        placer.release(placement)
    assert placer.utilization == pytest.approx(utilization)
    assert placer.link_utilization == pytest.approx(link_utilization)
    placer.release(first)
    assert not placer.utilization.any() and not any(placer.link_utilization.values())
    assert placer.place(0, **WORKLOAD) == first


class FirstEdgeCloud:
    def decide(self, slot):
        return np.zeros(len(slot.requests), int)


def test_placer_reports_own_queueing_delay_under_current_load():
    service_ms = 32 / 10 + 4 / 20  # on EC 0, which is at router 1
    expected_ms = [service_ms / (1 - 0.03 * service_ms * request_count) for request_count in (1, 2, 3)]
    placer = Placer(lambda observation, mask: 0, "queueing")
    assert [placer.place(1, **WORKLOAD).delay_ms for _ in range(3)] == pytest.approx(expected_ms)
    placer = Placer(FirstEdgeCloud, "sessions-queueing")
    plan = placer.decide({key: {"source": 1, **WORKLOAD} for key in range(3)})
    assert [placement.delay_ms for placement in plan.placements.values()] == pytest.approx([expected_ms[-1]] * 3)
    assert placer.utilization[0] == pytest.approx(3 * 0.03 * service_ms)
    placer.decide({})
    assert not placer.utilization.any()
