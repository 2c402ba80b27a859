"""Stable-Baselines3 models: training on the environments, and evaluation through `from_sb3`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from sb3_contrib import QRDQN, MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import mar_gym
from mar_gym import InputError
from mar_gym.agents import SB3VecEnv, from_sb3
from mar_gym.benchmarks import evaluate

ENV_ID = "mar_gym:MarPlacement-v0"


def collect_env_actions(model, env, normalize=lambda observation: observation):
    """Run `model` for one episode of `env`, applying `normalize` to each observation, and return the final actions."""
    observation, info = env.reset(seed=0)
    final_actions, terminated = [], False
    while not terminated:
        mask_arguments = {"action_masks": info["action_mask"]} if isinstance(model, MaskablePPO) else {}
        action = model.predict(normalize(observation), deterministic=True, **mask_arguments)[0]
        observation, _, terminated, _, info = env.step(action)
        final_actions.append(info["final_action"])
    return final_actions


def evaluate_agent(agent, **fields):
    return evaluate({"model": agent}, mar_gym.make_world(**fields), episodes=1, optimum=False)


def list_evaluated_actions(agent, **fields):
    evaluation = evaluate_agent(agent, **fields)
    assert not evaluation.failures
    return evaluation.agent_results[0].record.final_action.tolist()


def get_failure_message(agent, **fields):
    return evaluate_agent(agent, **fields).failures["model"]


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
@pytest.mark.parametrize("is_vector", [False, True])
def test_sb3_algorithm_trains_and_receives_masks_if_maskable(algorithm, is_vector):
    env = SB3VecEnv(2, units=5) if is_vector else gymnasium.make(ENV_ID, units=5)
    model = algorithm("MultiInputPolicy", env, n_steps=64, n_epochs=1, seed=0)
    initial_parameters = model.policy.parameters_to_vector()
    model.learn(64)
    assert (model.policy.parameters_to_vector() != initial_parameters).any()
    assert [episode["l"] for episode in model.ep_info_buffer][:2] == [30, 30]
    metrics = evaluate({"model": from_sb3(model)}, mar_gym.make_world(units=5), episodes=3, optimum=False)["model"]
    assert (metrics["share_backup"] == 0) == (algorithm is MaskablePPO)


def make_vec_env_pair(**arguments):
    """Return an `SB3VecEnv` and a `DummyVecEnv` with `arguments`, after a reset with the same seed."""
    env, reference_env = SB3VecEnv(3, **arguments), DummyVecEnv([lambda: gymnasium.make(ENV_ID, **arguments)] * 3)
    env.seed(4)
    reference_env.seed(4)
    np.testing.assert_equal(env.reset(), dict(reference_env.reset()))
    return env, reference_env


def assert_steps_equal(env, reference_env, step_count):
    for actions in np.random.default_rng(0).integers(36, size=(step_count, 3)):
        np.testing.assert_equal(env.reset_infos, reference_env.reset_infos)
        (*actual, actual_infos), (*expected, expected_infos) = env.step(actions), reference_env.step(actions)
        np.testing.assert_equal(actual, expected)
        for info in actual_infos:
            assert (info.pop("episode", None) is None) == ("terminal_observation" not in info)  # as from a `Monitor`
        np.testing.assert_equal(actual_infos, expected_infos)


@pytest.mark.parametrize(
    "arguments",
    [
        {"requests": (2, 5), "units": 1},
        {"requests": (2, 5), "max_episode_steps": 3},
        {"scenario": "sessions-queueing", "slots": 2, "requests": 3, "observe_moves": True},
    ],
)
def test_sb3_vec_env_equals_dummy_vec_env(arguments):
    assert_steps_equal(*make_vec_env_pair(**arguments), step_count=30)


def test_sb3_vec_env_passes_only_the_selected_info_keys():
    env = SB3VecEnv(1, info_keys=["cost_ms"], requests=2)
    env.reset()
    first_keys, last_keys = (set(env.step(np.zeros(1, int))[3][0]) for _ in range(2))
    assert first_keys == {"cost_ms", "TimeLimit.truncated"}
    assert last_keys == first_keys | {"terminal_observation", "episode"}
    with pytest.raises(InputError, match="info_keys: unknown value 'migrations'"):
        SB3VecEnv(1, info_keys=["migrations"])


@pytest.mark.parametrize("indices", [None, 1, [2, 0], [-1], []])
def test_sb3_vec_env_selects_indices_like_dummy_vec_env(indices):
    envs = make_vec_env_pair(units=2, requests=5, render_mode="ansi")
    assert_steps_equal(*envs, step_count=3)
    for call in (
        lambda env: env.get_attr("action_space", indices),
        lambda env: [space.shape for spaces in env.get_attr("observation_space", indices) for space in spaces.values()],
        lambda env: [method() for method in env.get_attr("action_masks", indices)],
        lambda env: env.env_method("action_masks", indices=indices),
        lambda env: env.env_method("render", indices=indices),
        lambda env: env.env_method("get_wrapper_attr", "render_mode", indices=indices),
        lambda env: env.env_method("reset", indices=indices),
        lambda env: env.env_method("reset", seed=9, indices=indices),
        lambda env: env.has_attr("num_envs"),
    ):
        np.testing.assert_equal(*map(call, envs))
    assert_steps_equal(*envs, step_count=8)
    with pytest.raises(AttributeError, match=r"method_name must be one of .*, got 'step'"):
        envs[0].env_method("step", 0, indices=indices)


@pytest.mark.parametrize(
    ("wrap_env", "options"),
    [
        (wrappers.FlattenObservation, {}),
        (lambda env: wrappers.FilterObservation(env, ["regret", "source"]), {}),
        (lambda env: env, {"allow_cloud": True}),
        (lambda env: env, {"observe_slot": True}),
        (lambda env: env, {"observe_moves": True}),
        (lambda env: env, {"observe_moves": True, "observation_format": "flat"}),
    ],
    ids=["flatten", "filter", "allow_cloud", "observe_slot", "observe_moves", "flat_observe_moves"],
)
@pytest.mark.parametrize("fields", [{"units": 8}, {"slots": 2}])
def test_evaluation_reproduces_actions_in_training_env(wrap_env, options, fields):
    env = wrap_env(gymnasium.make(ENV_ID, split="test", **fields, **options))
    model = MaskablePPO("MlpPolicy" if wrap_env is wrappers.FlattenObservation else "MultiInputPolicy", env, seed=0)
    assert list_evaluated_actions(from_sb3(model), **fields) == collect_env_actions(model, env)


def test_vec_normalize_is_applied_and_required_after_loading(tmp_path):
    envs = VecNormalize(SB3VecEnv(4), norm_obs_keys=["regret", "compute_delay", "cloud_delay"])
    model = MaskablePPO("MultiInputPolicy", envs, n_steps=32, n_epochs=1, seed=0).learn(128)
    env = gymnasium.make(ENV_ID, split="test")
    expected = collect_env_actions(model, env, envs.normalize_obs)
    assert list_evaluated_actions(from_sb3(model)) == expected != collect_env_actions(model, env)
    model.save(tmp_path / "model")
    loaded_model = MaskablePPO.load(tmp_path / "model")
    with pytest.raises(InputError, match="trained under VecNormalize"):
        from_sb3(loaded_model)
    assert list_evaluated_actions(from_sb3(loaded_model, envs)) == expected


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("algorithm", "observation_format", "normalized_key"),
    [(DQN, "plain", "regret"), (DQN, "plain", "slot"), (QRDQN, "flat", "observation")],
)
def test_off_policy_model_requires_vec_normalize_only_if_trained_under_it(
    algorithm, observation_format, normalized_key
):
    arguments = {"observation_format": observation_format, "observe_slot": normalized_key == "slot"}
    options = {"buffer_size": 50, "learning_starts": 12, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
    model = algorithm("MultiInputPolicy", gymnasium.make(ENV_ID, **arguments), **options).learn(16)
    expected = collect_env_actions(model, gymnasium.make(ENV_ID, split="test", **arguments))
    model.save("model")
    for restored_model in model, algorithm.load("model"), algorithm.load("model", model.get_env()):
        assert list_evaluated_actions(from_sb3(restored_model)) == expected
    envs = VecNormalize(SB3VecEnv(1, **arguments), norm_obs_keys=[normalized_key])
    algorithm("MultiInputPolicy", envs, **options).learn(16).save("normalized")
    with pytest.raises(InputError, match="trained under VecNormalize"):
        from_sb3(algorithm.load("normalized"))


def test_optional_keys_of_flat_format_come_from_env_or_has_keys():
    model = MaskablePPO("MultiInputPolicy", SB3VecEnv(1, observation_format="flat", observe_moves=True), seed=0)
    expected = list_evaluated_actions(from_sb3(model))
    model.env = None  # A model that is loaded from a file has no environment.
    assert "has_keys" in get_failure_message(from_sb3(model))
    assert list_evaluated_actions(from_sb3(model, has_keys=["moves"])) == expected


def test_from_sb3_reports_cause_of_model_incompatibility():
    agent = from_sb3(MaskablePPO("MultiInputPolicy", gymnasium.make(ENV_ID)))
    assert len(list_evaluated_actions(agent, requests=20, units=9)) == 20
    assert "accepts requests_left up to 30, but this scenario reaches 40" in get_failure_message(agent, requests=40)
    assert "accepts free_units up to 14" in get_failure_message(agent, units=15)
    assert "has 36 actions" in get_failure_message(agent, edge_clouds=4)
    flat_env = wrappers.FlattenObservation(gymnasium.make(ENV_ID))
    model = MaskablePPO("MlpPolicy", flat_env)
    assert "accepts requests_left" in get_failure_message(from_sb3(model), requests=36, units=13)
    model.env = None  # A model that is loaded from a file has no environment.
    assert "under FlattenObservation" in get_failure_message(from_sb3(model), requests=36)
    with pytest.raises(InputError, match="trained under NormalizeObservation"):
        from_sb3(MaskablePPO("MlpPolicy", wrappers.NormalizeObservation(flat_env)))
