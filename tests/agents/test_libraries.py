"""Third-party RL libraries use the environments without a wrapper. docs/libraries.md has the results of full runs."""

import json
import runpy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import minari
import networkx
import numpy as np
import pytest
from fixtures import format_csv, format_sites_csv, generate_trace_rows, write_file
from gymnasium.utils.env_checker import check_env, data_equivalence
from torch.utils import _pytree
from typer.testing import CliRunner

import mar_gym
from mar_gym import InputError
from mar_gym.agents import from_sb3, write_dataset
from mar_gym.benchmarks import evaluate
from mar_gym.benchmarks.cli import app

ENV_ID = "mar_gym:MarPlacement-v0"
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("example", "agent_name", "steps", "max_gap_ms"),
    [
        ("train_with_tianshou", "tianshou", 6000, 6.5),
        ("train_with_torchrl", "torchrl", 20_000, 6),
        ("clone_from_minari", "clone", 3000, 2),
    ],
)
def test_library_example_reaches_gap_threshold(example, agent_name, steps, max_gap_ms, monkeypatch):
    """The gap over 5 seeds is 2.7 to 4.5 ms (Tianshou), 2.6 to 3.3 ms (TorchRL) and 0.46 to 0.54 ms (Minari).

    The gap of an untrained policy is about 8.5 ms.
    """
    evaluations = []

    def evaluate_and_record_result(agents, scenario):
        evaluations.append(evaluate(agents, scenario, episodes=20, pool=mar_gym.Pool(workers=1)))
        return evaluations[-1]

    monkeypatch.setattr("mar_gym.benchmarks.evaluate", evaluate_and_record_result)
    monkeypatch.setattr(sys, "argv", [example, str(steps)])
    np.random.seed(0)  # Tianshou's exploration uses the global generator.
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    [evaluation] = evaluations
    assert evaluation[agent_name]["gap_ms"] < max_gap_ms


@pytest.mark.parametrize(
    ("observation_format", "mask_key"),
    [("masked", "action_mask"), ("flat", "action_mask"), ("tianshou", "mask"), ("rllib", "action_mask")],
)
def test_observation_format_is_identical_in_env_vector_env_and_evaluate(observation_format, mask_key):
    fields, action = {"units": 3, "slots": 2, "requests": 8}, 7
    env = gymnasium.make(ENV_ID, observation_format=observation_format, split="test", **fields)
    envs = gymnasium.make_vec(ENV_ID, 1, observation_format=observation_format, split="test", **fields)
    check_env(env.unwrapped, skip_render_check=True)
    agent_observations = []

    def place(observation, mask):
        agent_observations.append(observation)
        return action

    place.observation_format = observation_format
    evaluate([place], mar_gym.make_world(**fields), episodes=1, optimum=False)
    observation, info = env.reset(seed=0)
    batch, _ = envs.reset(seed=0)
    for step in range(8):
        assert observation[mask_key].tolist() == info["action_mask"].tolist()
        np.testing.assert_equal(agent_observations[step], observation)
        np.testing.assert_equal({key: values[0] for key, values in batch.items()}, observation)
        observation, *_, info = env.step(action)
        batch, *_ = envs.step([action])


def test_same_step_autoreset_and_call_match_sync_vector_env():
    native_envs = gymnasium.make_vec(ENV_ID, 3, requests=(2, 5), autoreset_mode="SameStep")
    sync_envs = gymnasium.make_vec(ENV_ID, 3, "sync", {"autoreset_mode": "SameStep"}, requests=(2, 5))
    native_envs.reset(seed=1)
    sync_envs.reset(seed=1)
    for action in range(30):
        *actual, actual_info = native_envs.step([action] * 3)
        *expected, expected_info = sync_envs.step([action] * 3)
        assert data_equivalence(actual, expected, exact=True)
        np.testing.assert_equal(actual_info["action_mask"], expected_info["action_mask"])
        np.testing.assert_equal(native_envs.call("action_masks"), sync_envs.call("action_masks"))
        _, _, terminated, _ = actual
        for index in np.flatnonzero(terminated):
            np.testing.assert_equal(actual_info["final_obs"][index], expected_info["final_obs"][index])
            assert actual_info["final_info"]["delay_ms"][index] == expected_info["final_info"]["delay_ms"][index]


def test_recurrent_ppo_keeps_hidden_state_in_evaluate():
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MultiInputLstmPolicy", gymnasium.make(ENV_ID), n_steps=32, batch_size=32, n_epochs=1, seed=0)
    model.learn(32)

    def compute_mean_delay_ms(keep_state):
        env = gymnasium.make(ENV_ID, split="test")
        observation, _ = env.reset(seed=0)
        state, terminated, delays_ms = None, False, []
        while not terminated:
            action, state = model.predict(observation, state if keep_state else None, deterministic=True)
            observation, _, terminated, _, info = env.step(action)
            delays_ms.append(info["delay_ms"])
        return np.mean(delays_ms)

    actual_ms = evaluate({"recurrent": from_sb3(model)}, episodes=1, optimum=False)["recurrent"]["mean_delay_ms"]
    assert actual_ms == pytest.approx(compute_mean_delay_ms(keep_state=True))
    assert actual_ms != pytest.approx(compute_mean_delay_ms(keep_state=False))


@pytest.mark.parametrize(
    ("agent", "arguments"), [("optim", "--set requests=[3,40]"), ("rands", "--scenario sessions --set slots=2")]
)
def test_minari_dataset_replays_in_recovered_env(agent, arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    result = CliRunner().invoke(app, f"dataset {agent} {arguments} --episodes 4 --seed 3", catch_exceptions=False)
    assert result.exit_code == 0
    dataset = minari.load_dataset(f"mar-gym/{agent}-v0")
    env = dataset.recover_environment()
    assert len(dataset) == 4
    assert json.loads(env.spec.to_json())["kwargs"]["allow_cloud"]
    for index, episode in enumerate(dataset):
        first_observation, _ = env.reset(seed=3 if index == 0 else None)
        observations, rewards, terminations, _, _ = zip(*map(env.step, episode.actions), strict=True)
        for key, values in episode.observations.items():
            expected = [observation[key] for observation in (first_observation, *observations)]
            np.testing.assert_array_equal(values, expected)
        np.testing.assert_array_equal(episode.rewards, rewards)
        np.testing.assert_array_equal(episode.terminations, terminations)
    with pytest.raises(InputError, match="already exists"):
        write_dataset(agent)


@pytest.mark.parametrize("dataset_id", ["x/name-v0", "name", "a//b/name-v0", "../name-v0", "data/name-v0", "", 3])
def test_invalid_dataset_id_is_rejected_before_writing(dataset_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    with pytest.raises(InputError, match=f"dataset_id must .* got {dataset_id!r}"):
        write_dataset("cfs", episodes=1, dataset_id=dataset_id)
    assert not list(tmp_path.iterdir())


COST_MODEL = """
def get_costs(network, requests):
    import numpy as np
    count, ecs = len(requests), network.edge_clouds
    return np.ones((count, ecs)) * np.arange(ecs), np.zeros((ecs, ecs)), np.zeros((count, ecs)), np.zeros(count)
"""


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("has_cost_model", [False, True])
def test_dataset_with_relative_files_recovers_env_in_another_directory(has_cost_model, monkeypatch):
    write_file(Path("inputs/sites.csv"), format_sites_csv())
    write_file(Path("inputs/trace.csv"), format_csv("taxi,time,cell", generate_trace_rows()))
    write_file(Path("inputs/model.py"), COST_MODEL)
    costs = '[costs.energy]\nmodel = "model.py:get_costs"\n' if has_cost_model else ""
    write_file(Path("inputs/city.toml"), f'topology = "sites.csv"\ntrace = "trace.csv"\nrequests = 5\n{costs}')
    dataset = write_dataset("greedy", "inputs/city.toml", 1, out="datasets", workers=1)
    monkeypatch.chdir("datasets")
    env, [episode] = minari.MinariDataset(dataset.storage.data_path).recover_environment(), dataset
    env.reset(seed=0)
    assert [env.step(action)[1] for action in episode.actions] == episode.rewards.tolist()


@pytest.mark.usefixtures("working_directory")
def test_dataset_of_in_memory_topology_warns_that_it_has_no_env(caplog):
    world = mar_gym.make_world(topology=networkx.cycle_graph(8))
    assert write_dataset("greedy", world, 1, out="datasets", workers=1).env_spec is None
    assert "topology must be a name or a file" in caplog.text


@pytest.mark.parametrize("arguments", [{"requests": 4}, {"scenario": "sessions", "slots": 2, "requests": 2}])
def test_minari_data_collector_records_infos(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    # The collector imports JAX only for `tree_map`, which torch has too.
    tree_util = SimpleNamespace(tree_map=_pytree.tree_map)
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(tree_util=tree_util))
    monkeypatch.setitem(sys.modules, "jax.tree_util", tree_util)
    env = minari.DataCollector(gymnasium.make(ENV_ID, **arguments), record_infos=True)
    infos, terminated = [env.reset(seed=0)[1]], False
    while not terminated:
        _, _, terminated, _, info = env.step(np.int64(7))
        infos.append(info)
    with warnings.catch_warnings(action="ignore"):  # about optional metadata
        [episode] = env.create_dataset("collected-v0")
    np.testing.assert_equal(episode.infos, {key: np.array([info[key] for info in infos]) for key in infos[0]})
