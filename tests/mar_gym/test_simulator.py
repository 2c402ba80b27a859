import random

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ANSWERS, Oracle, generate_instance, generate_instance_document, get_known_instance_path

import mar_gym
from mar_gym.problem.padding import Padding
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator


@pytest.mark.parametrize("name", ANSWERS)
def test_env_action_replay_matches_known_mean_delay(name):
    replay = ANSWERS[name]["replay"]
    env = gymnasium.make("mar_gym:MarPlacement-v0", instance=mar_gym.load_instance(get_known_instance_path(name)))
    for _ in range(2):
        env.reset()
        infos = [env.step(action)[4] for action in replay["actions"]]
        assert [info["final_action"] for info in infos] == replay["placed"]
        assert sum(info["delay_ms"] for info in infos) / len(infos) == pytest.approx(replay["mean_delay_ms"], abs=1e-6)


@settings(max_examples=400)
@given(st.integers(0, 10**9), st.booleans())
def test_simulator_kernel_matches_reference_model(seed, allow_cloud):
    document, rng = generate_instance_document(seed), random.Random(seed)
    oracle, empty_oracle = Oracle(document), Oracle(document)
    env = gymnasium.make("mar_gym:MarPlacement-v0", instance=generate_instance(seed), allow_cloud=allow_cloud)
    observation, info = env.reset()
    cloud, cache_kb = oracle.edge_cloud_count**2, [round(ec["cache_mb"] * 1000) for ec in oracle.ecs]
    for requests_left, request in zip(range(len(document["requests"]), 0, -1), document["requests"], strict=True):
        assert observation in env.observation_space
        assert (observation["source"], observation["requests_left"]) == (request["source"], requests_left)
        assert observation["destination"] == oracle.get_destination(request)
        assert info["action_mask"].tolist() == oracle.compute_action_mask(request, allow_cloud)
        min_delay_ms = min(
            oracle.compute_delay(request, c) for c in range(cloud + 1) if empty_oracle.resolve_action(request, c) == c
        )
        regrets = [(oracle.compute_delay(request, c) - min_delay_ms) / 10 for c in range(cloud)]
        assert observation["regret"] == pytest.approx(regrets, abs=1e-8)
        required_kb = [oracle.sum_object_kb(set(request["objects"]) - cached) for cached in oracle.cached_objects]
        fractions = [min(kb / max(size, 1), 2) for kb, size in zip(required_kb, cache_kb, strict=True)]
        assert observation["cache_needed"] == pytest.approx(fractions)

        action = rng.randrange(cloud + allow_cloud)
        observation, reward, terminated, truncated, info = env.step(action)
        final_action = oracle.apply_action(request, action)
        assert info["final_action"] == final_action
        assert info["outcome"] == (2 if final_action == cloud else 0 if final_action == action else 1)
        assert info["delay_ms"] == pytest.approx(oracle.compute_delay(request, final_action), abs=1e-9)
        assert info["compute_ms"] + info["between_ms"] + info["storage_ms"] == pytest.approx(info["delay_ms"])
        assert reward == pytest.approx((min_delay_ms - info["delay_ms"]) / 10, abs=1e-8)
        assert (terminated, truncated) == (requests_left == 1, False)
        assert observation["free_units"].tolist() == oracle.free_units
        free_kb = [
            size - oracle.sum_object_kb(cached) for size, cached in zip(cache_kb, oracle.cached_objects, strict=True)
        ]
        assert (observation["free_cache"] * cache_kb).round().tolist() == free_kb
        assert min(*free_kb, *oracle.free_units) >= 0
    assert info["action_mask"].all()


def test_simulator_mixed_network_batch_matches_separate_batches():
    fields = [{"edge_clouds": 3, "objects": 20, "units": 5}, {"edge_clouds": 6, "objects": 200, "cache_mb": 15}]
    batches = [mar_gym.make_world("paper", **overrides).samplers["train"].episodes(2) for overrides in fields]
    padding = Padding.from_networks([batch.instance.network for batch in batches], [batches[0].dimensions])
    actions = np.random.default_rng(0).integers(37, size=(30, 4))
    simulator, batch_indices = Simulator(batches[0], 4, padding=padding), np.array([[0, 3], [1, 2]])
    for batch, indices in zip(batches, batch_indices, strict=True):
        simulator.reset(indices, simulator.build_block(batch), np.arange(2))
    actual = run_rollout(simulator, actions)
    for batch, indices in zip(batches, batch_indices, strict=True):
        count = batch.instance.network.edge_clouds
        compute_ec, storage_ec = np.divmod(actions[:, indices], 6)
        is_at_edge = (compute_ec < count) & (storage_ec < count)
        expected = run_rollout(Simulator(batch), np.where(is_at_edge, compute_ec * count + storage_ec, count**2))
        assert set(expected["outcome"].ravel()) >= {0, 2}
        for key in "cost_ms", "regret", "outcome":
            assert (actual[key][:, indices] == expected[key]).all()


def test_slot_observation_has_zero_current_ec_columns_for_new_request():
    env = gymnasium.make("mar_gym:MarPlacement-v0", edge_clouds=1, observe_slot=True)
    table = env.reset(seed=0)[0]["slot"]
    is_new, current_ec_columns = table[:, 3], table[:, -2:]
    assert is_new.all() and not current_ec_columns.any()
