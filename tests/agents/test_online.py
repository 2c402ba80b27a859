from dataclasses import replace

import numpy as np
import pytest
from fixtures import TINY_OPTIONS, TINY_SESSION_OPTIONS
from hypothesis import given, settings
from hypothesis import strategies as st

import mar_gym
from mar_gym.agents import Context, Placer, check_agent, list_agents, load_agent
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.benchmarks import evaluate
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.requests import Requests

BASELINES = ["rands", "cfs", "util", "greedy"]
SEEDS = np.array([5], np.uint64)


@settings(max_examples=5)
@given(st.integers(0, 10**6), st.integers(1, 29), st.booleans())
def test_agent_actions_are_independent_of_later_requests(checkpoint_paths, seed, prefix_length, has_demand):
    world = mar_gym.make_world(units=9, cache_mb=20)
    context = Context.from_world(world) if has_demand else replace(Context.from_world(world), demand=None)
    original, donor = world.samplers["test"].episodes(2, seed)
    requests = Requests.concatenate(
        [original.requests.select_rows(slice(prefix_length)), donor.requests.select_rows(slice(prefix_length, None))]
    )
    for name in [*BASELINES, "price", "general", *checkpoint_paths.values(), checkpoint_paths["lstm"] + ":lstm-masked"]:
        agent = load_agent(name)
        first, second = (
            run_episodes(agent, Episodes.from_instances([instance]), context, SEEDS).final_action
            for instance in (original, replace(original, requests=requests))
        )
        assert first[:prefix_length].tolist() == second[:prefix_length].tolist(), name


def test_builtin_agents_pass_check_agent(checkpoint_paths):
    for name in [*BASELINES, "price", "general", "optim", "search", *checkpoint_paths.values()]:
        assert check_agent(name) is None


@pytest.mark.parametrize("preset", [name for name, fields in mar_gym.PRESETS.items() if "family" not in fields])
def test_every_registered_agent_runs_on_every_preset(preset, monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    size = {"slots": 3} if "sessions" in preset else {}
    size |= {
        "metro": {"requests": 12, "units": 3},
        "sessions-city": {"requests": 24, "units": 4},
        "tight-cache": {"requests": 12, "cache_mb": 5},
        "queueing": {"requests": 8, "core_ghz": 0.5},
        "sessions-queueing": {"requests": 8, "core_ghz": 0.5},
        "sessions-surge": {"requests": 6, "core_ghz": 0.5, "surge_rate": 0.5, "surge_arrivals": 2},
    }.get(preset, {})
    world = mar_gym.make_world(preset, **size)
    names = [info.name for info in list_agents()]
    monkeypatch.setattr("mar_gym.agents.controllers.session_values._SAMPLE_SIZE", 2000)
    controller_options = {name: {"episodes": 1} for name in ("weighted", "lyapunov", "lookahead")}
    options = TINY_OPTIONS | controller_options | (TINY_SESSION_OPTIONS if "sessions" in preset else {})
    if preset == "queueing":
        options["lstm-plus"] = options["lstm-plus"] | {"imitation_share": 0}
    evaluation = evaluate(names, world, episodes=2, options=options, pool=mar_gym.Pool(1))
    assert evaluation.failures == {}
    costs_ms = {name: evaluation[name]["mean_cost_ms"] for name in names}
    assert costs_ms["optim"] < costs_ms["rands"] and costs_ms["price"] < costs_ms["rands"]
    assert costs_ms["optim"] == pytest.approx(min(costs_ms.values()), rel=0.01)


def test_every_registered_agent_runs_on_a_trace(city_scenario_fields):
    names = [info.name for info in list_agents()]
    evaluation = evaluate(
        names, mar_gym.make_world(**city_scenario_fields), episodes=6, options=TINY_OPTIONS, pool=mar_gym.Pool(1)
    )
    assert evaluation.failures == {}
    realised_ms = {name: evaluation[name]["realised_delay_ms"] for name in names}
    assert min(realised_ms.values()) > 20 and realised_ms["optim"] < realised_ms["rands"]


def test_fact_agent_equals_optimum_without_mobility():
    assert evaluate(["fact"], "static", episodes=50)["fact"]["gap_ms"] == 0
    assert evaluate(["fact"], "paper", episodes=50)["fact"]["gap_ms"] > 0.1


def test_rands_agent_samples_actions_uniformly():
    record = evaluate(["rands"], mar_gym.make_world(units=99), episodes=1000, optimum=False).agent_results[0].record
    assert np.bincount(record.final_action) / 30_000 == pytest.approx([1 / 36] * 36, abs=0.004)


@pytest.mark.parametrize("scenario", ["paper", "congested"])
def test_price_agent_outperforms_baselines_with_and_without_demand(scenario):
    world = mar_gym.make_world(scenario)
    with_demand = evaluate(["price", "greedy", "cfs"], world, episodes=60)
    without_demand = evaluate(["price"], instances=list(world.samplers["test"].episodes(60)))
    baseline_gap_ms = min(with_demand[name]["gap_ms"] for name in ("greedy", "cfs"))
    assert 0.1 < with_demand["price"]["gap_ms"] < without_demand["price"]["gap_ms"] < baseline_gap_ms / 2


@pytest.mark.parametrize("name", ["price", "general", "lstm-plus"])
def test_placer_matches_rollout(name, checkpoint_paths):
    world, agent = mar_gym.make_world(), checkpoint_paths.get(name, name)
    instance, placer = world.instance(), Placer(agent, None if name in checkpoint_paths else world)
    requests, cached = instance.requests, [set() for _ in range(6)]
    expected = run_episodes(load_agent(agent), Episodes.from_instances([instance]), Context.from_world(world), SEEDS)
    for r in range(30):
        moves, objects = requests.mobility.moves[[requests.pattern[r]]], set(requests.objects[r]) - {-1}
        placement = placer.place(
            requests.source[r],
            dict(zip(moves.indices, moves.data, strict=True)),
            compute_mcycles=32,
            storage_mcycles=requests.storage_mcycles[r],
            objects=objects,
        )
        assert placement.compute_ec * 6 + placement.storage_ec == expected.final_action[r]
        assert placement.delay_ms == pytest.approx(expected.delay_ms[r])
        assert set(placement.objects_to_cache) == objects - cached[placement.storage_ec]
        cached[placement.storage_ec] |= objects
    extra_placements = [placer.place("3", compute_mcycles=32, storage_mcycles=2) for _ in range(13)]
    assert [placement.compute_ec is None for placement in extra_placements] == [False] * 12 + [True]
    with pytest.raises(mar_gym.InputError, match="no router 20"):
        placer.place(20, compute_mcycles=32, storage_mcycles=2)


def test_cloud_action_is_valid_and_price_agent_selects_it_at_low_penalty():
    def select_cloud(observation, mask):
        return len(mask)

    world = mar_gym.make_world("congested", cloud_penalty_ms=25)
    evaluation = evaluate([select_cloud, "price", "greedy"], world, episodes=60)
    assert [evaluation[name]["share_cloud"] for name in ("select_cloud", "greedy")] == [1, 0]
    assert evaluation["price"]["share_cloud"] > 0.05 and evaluation["price"]["gap_ms"] < 0.5


@pytest.mark.parametrize("preset", ["frames", "mixed"])
def test_price_agent_outperforms_baselines_with_frames_or_request_types(preset):
    evaluation = evaluate(["price", "greedy", "cfs", "util"], preset, episodes=60)
    assert evaluation["price"]["gap_ms"] < min(evaluation[name]["gap_ms"] for name in ("greedy", "cfs", "util")) / 3


def test_stored_instances_use_stored_or_explicit_demand(tmp_path):
    world = mar_gym.make_world(link_ms=4)
    mar_gym.write_instances(world, 20, tmp_path)
    expected_ms = evaluate(["price"], world, episodes=20)["price"]["gap_ms"]
    assert evaluate(["price"], instances=tmp_path)["price"]["gap_ms"] == pytest.approx(expected_ms)
    (tmp_path / "demand.toml").write_text('delay_model = "never_run.py:delays"')
    assert evaluate(["price"], world, instances=tmp_path)["price"]["gap_ms"] == pytest.approx(expected_ms)
    without_demand = evaluate(["price", "greedy"], instances=tmp_path)
    assert (
        "price*" in str(without_demand)
        and "greedy*" not in str(without_demand)
        and without_demand["price"]["without_demand"]
    )
    with pytest.raises(mar_gym.InputError, match="must have the same network and cost model as instances"):
        evaluate(["price"], "paper", instances=tmp_path)


def test_placer_release_frees_units_and_unshared_objects():
    placer = Placer(lambda observation, mask: 0, mar_gym.make_world("frames", units=4, backups=0))
    first, second, third = (placer.place(1, compute_mcycles=32, storage_mcycles=2, objects=[1, k]) for k in (2, 3, 4))
    assert (second.objects_to_cache, third.compute_ec, placer.release(first)) == ([3], None, [2])
    fourth = placer.place(1, compute_mcycles=32, storage_mcycles=2, objects=[1, 2])
    assert (fourth.compute_ec, fourth.objects_to_cache) == (0, [2])
    assert fourth.frame_pixels == 200  # Only this frame size meets the deadline.
    with pytest.raises(mar_gym.InputError, match="released"):
        placer.release(first)
