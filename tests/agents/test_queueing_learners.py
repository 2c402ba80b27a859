import numpy as np
import pytest
from fixtures import TINY_OPTIONS

import mar_gym
from mar_gym import InputError, Pool
from mar_gym.agents import Context, Placer, label, load_agent, load_labels, train
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.benchmarks import evaluate

WORLD = mar_gym.make_world("queueing", requests=12, core_ghz=0.6)
OPTIONS = TINY_OPTIONS | {"lstm-plus": {"epochs": 2, "epoch_size": 2000, "fine_tuning_rounds": 1}}


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    monkeypatch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)


def run_agent(agent, world, episode_count=10):
    episodes = world.samplers["test"].episodes(episode_count)
    return run_episodes(load_agent(agent), episodes, Context.from_world(world), np.arange(episode_count))


@pytest.mark.parametrize("name", ["lstm-plus", "ppo"])
def test_price_learner_trains_with_queueing_and_requires_frame_rate(name, tmp_path):
    path = tmp_path / "agent"
    record = run_agent(train(name, WORLD, options=OPTIONS[name], out=path), WORLD)
    assert run_agent(path, WORLD).final_action.tolist() == record.final_action.tolist()
    assert record.cost_ms.mean() < run_agent("greedy", WORLD).cost_ms.mean() - 0.5
    assert Placer(path).place(3, compute_mcycles=24, storage_mcycles=16).compute_ec is not None
    with pytest.raises(InputError, match="trained with frame_rate_hz > 0, got frame_rate_hz=0"):
        run_agent(path, mar_gym.make_world())


@pytest.mark.parametrize("name", ["lstm-plus", "ppo"])
def test_checkpoint_without_queueing_rejects_frame_rate(name, checkpoint_paths):
    with pytest.raises(InputError, match="trained with frame_rate_hz=0, got frame_rate_hz=30"):
        run_agent(checkpoint_paths[name], WORLD)


def test_ppo_trained_on_sessions_with_queueing_outperforms_price():
    fields = {"slots": 10, "requests": 12, "edge_clouds": 4, "core_ghz": 1, "migration_ms": 8, "mobility": 0.3}
    world = mar_gym.make_world("sessions-queueing", **fields)
    agent = train("ppo", world, options={"epochs": 1, "rollouts": 4, "rollout_size": 40_000, "learning_rate": 0.005})
    assert run_agent(agent, world, 30).cost_ms.mean() < run_agent("price", world, 30).cost_ms.mean() - 0.03


def test_labels_with_queueing_load_and_train_lstm(tmp_path):
    expected = label(WORLD, 2, solver="search", out=tmp_path / "labels", pool=Pool(1))
    labels = load_labels(tmp_path / "labels")
    assert labels.fingerprint == expected.fingerprint
    agent = train("lstm", WORLD, labels=labels, options={"epochs": 1, "hidden": 8})
    assert len(run_agent(agent, WORLD, 1).final_action) == 12
    with pytest.raises(InputError, match="frame_rate_hz=30"):
        train("lstm", mar_gym.make_world(WORLD.scenario, frame_rate_hz=20), labels=labels)
    with pytest.raises(InputError, match="does not use labels with frame_rate_hz > 0"):
        train("lstm-plus", WORLD, labels=labels)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("lstm-plus", "imitation_share", 0.5), ("lstm-plus", "learning_rate", 0.1), ("ppo", "warm_start", 2)],
)
def test_imitation_option_is_rejected_with_frame_rate(name, option, value):
    with pytest.raises(InputError, match=f"{option}={value} has no effect with frame_rate_hz > 0"):
        train(name, WORLD, options={option: value})


def test_family_with_and_without_frame_rate_runs_general_and_rejects_training():
    family = {"edge_clouds": 4, "networks": 2, "test_networks": 2, "variants": [{}, {"frame_rate_hz": 30}]}
    world = mar_gym.make_world(family=family, requests=10)
    assert evaluate(["general", "price"], world, episodes=2, optimum=False, pool=Pool(1)).failures == {}
    with pytest.raises(InputError, match="frame_rate_hz=0 on 1 of 2"):
        train("lstm-plus", world)


def test_general_checkpoint_for_queueing_is_trained_on_synthetic_networks():
    metadata = load_general_checkpoint(has_queueing=True).metadata
    assert metadata["has_queueing"] and metadata["topologies"] == [] and not metadata["settings"]["warm_start"]
