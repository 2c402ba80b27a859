"""Surges and the daily profile, which change the arrivals of sessions."""

import numpy as np
import pytest

from mar_gym import InputError, make_world


def list_arrivals(episode_count, **fields):
    """Return the episode, slot and source of each session that arrives after the first slot, and the world."""
    world = make_world("sessions", **fields)
    episodes = world.samplers["train"].episodes(episode_count)
    sessions, episode = episodes.instance.sessions, episodes.compute_request_indices()[0]
    is_arrival = (sessions.age == 0) & (sessions.slot > 0)
    return episode[is_arrival], sessions.slot[is_arrival], episodes.instance.requests.source[is_arrival], world


def test_daily_profile_scales_arrival_rate_in_equal_parts():
    _, slot, _, _ = list_arrivals(400, slots=12, daily_profile=[1, 0, 3])
    assert np.bincount(slot)[1:] / 400 == pytest.approx([2] * 3 + [0] * 4 + [6] * 4, rel=0.1)


def test_surge_arrives_around_one_router_for_its_duration():
    fields = {"daily_profile": [0], "surge_rate": 0.1, "surge_slots": 4, "surge_arrivals": 20}
    episode, slot, source, world = list_arrivals(300, **fields)
    is_near = world.network.topology.compute_delays_from(np.arange(20)) <= 1
    counts = np.zeros((300, 40))
    np.add.at(counts, (episode, slot), 1)
    assert counts[counts > 0].mean() == pytest.approx(20, rel=0.02)
    assert (counts[:, 15:] > 0).mean() == pytest.approx(4 / (4 + 0.9 / 0.1), rel=0.1)
    for b in np.unique(episode):
        start = slot[episode == b].min()
        assert counts[b, start : start + 4].all()
        sources = source[(episode == b) & (slot < start + 4)]
        assert is_near[:, sources].all(axis=1).any() and len(set(sources)) > 1


def test_continuous_surges_are_not_truncated_by_the_dimensions():
    world = make_world("sessions", surge_rate=1, surge_arrivals=30, daily_profile=[4])
    sessions = world.samplers["train"].episodes(20).instance.sessions
    assert (sessions.age[sessions.slot == 39] == 0).sum() / 20 == pytest.approx(30 + 4 * 2, rel=0.12)


def test_size_estimate_counts_surges():
    sampler = make_world("sessions", surge_rate=0.2, surge_arrivals=100).samplers["train"]
    assert 1 < sampler.mean_episode_requests / sampler.episodes(20).request_counts.mean() < 2


@pytest.mark.parametrize(
    ("preset", "fields", "message"),
    [
        ("paper", {"surge_rate": 0.1}, "surge_rate has no effect without slots > 1"),
        ("sessions", {"surge_slots": 2}, "surge_slots has no effect without surge_rate"),
        ("sessions", {"surge_rate": 1, "surge_arrivals": 1e4}, "requests in a slot must be <= 100,000"),
        ("sessions", {"requests": 10_000, "daily_profile": [9]}, "requests in an episode must be <= 2,000,000"),
        ("sessions", {"daily_profile": [-1]}, r"daily_profile\[0\]: should be greater"),
    ],
)
def test_invalid_fields_are_rejected_with_cause(preset, fields, message):
    with pytest.raises(InputError, match=message):
        make_world(preset, **fields)
