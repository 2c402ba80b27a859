import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fixtures import TINY_OPTIONS

import mar_gym
from mar_gym import InputError, Pool
from mar_gym.agents import Context, label, load_agent, load_labels, train
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.registry import find_agent
from mar_gym.agents.training.train import train_agent
from mar_gym.benchmarks import evaluate
from mar_gym.common import limits

TEST_EPISODE_COUNT = 200


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 18_000)
    monkeypatch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)


def has_same_weights(agent, other_agent):
    arrays, other_arrays = agent.checkpoint.arrays, other_agent.checkpoint.arrays
    return all(np.array_equal(arrays[name], other_arrays[name]) for name in arrays)


def run_test_episodes(agent, world, episode_count):
    episodes = world.samplers["test"].episodes(episode_count)
    return run_episodes(load_agent(agent), episodes, Context.from_world(world), np.arange(episode_count))


def compute_mean_cost_ms(agent, world):
    record = run_test_episodes(agent, world, TEST_EPISODE_COUNT)
    return record.compute_episode_means(record.cost_ms).mean()


@functools.cache
def evaluate_untrained_policy(**fields):
    """Return the gap and mean cost in ms of an untrained PPO policy on the `mixed` preset with `fields` overridden."""
    agent = train("ppo", "mixed", options=TINY_OPTIONS["ppo"] | {"learning_rate": 1e-9})
    world = mar_gym.make_world("mixed", **fields)
    gap_ms = evaluate([agent], world, episodes=TEST_EPISODE_COUNT, pool=Pool(1))["ppo"]["gap_ms"]
    return gap_ms, compute_mean_cost_ms(agent, world)


@pytest.mark.parametrize("name", TINY_OPTIONS)
def test_loaded_checkpoint_matches_trained_agent(name, tmp_path):
    agent, world = train(name, options=TINY_OPTIONS[name], out=tmp_path / "agent"), mar_gym.make_world()
    expected, actual = (
        run_test_episodes(agent_reference, world, 20).final_action for agent_reference in (agent, tmp_path / "agent")
    )
    assert actual.tolist() == expected.tolist()
    assert [path.name for path in tmp_path.iterdir()] == ["agent"]


def test_lstm_learns_from_labels():
    """The gap ratio of `lstm-masked` to `greedy` is 0.21 to 0.25 over 5 seeds, and 4.1 without training."""
    agent = train("lstm-masked", options={"epochs": 6, "episodes": 1000}, pool=Pool(1))
    evaluation = evaluate([agent, "greedy"], episodes=100, pool=Pool(1))
    assert evaluation["lstm-masked"]["gap_ms"] < 0.6 * evaluation["greedy"]["gap_ms"]


COLD_START = {"epochs": 3, "epoch_size": 100_000, "warm_start": False}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("lstm-plus", COLD_START | {"imitation_share": 1}, id="imitation"),
        pytest.param("lstm-plus", COLD_START | {"imitation_share": 0, "fine_tuning_rate": 0.003}, id="fine-tuning"),
        pytest.param("ppo", {"epochs": 5, "rollout_size": 50_000}, id="ppo"),
        pytest.param(
            "ppo", {"epochs": 1, "rollout_size": 30_000, "warm_start": 3, "learning_rate": 1e-9}, id="ppo-warm-start"
        ),
    ],
)
def test_training_from_scratch_reduces_gap_and_generalizes_to_other_loads(name, options):
    """The gap ratio is relative to an untrained agent. The comments list its range over all cases and 8 seeds."""
    agent = train(name, "mixed", options=options)

    def compute_gap_ratio(**fields):
        untrained_gap_ms, untrained_cost_ms = evaluate_untrained_policy(**fields)
        cost_ms = compute_mean_cost_ms(agent, mar_gym.make_world("mixed", **fields))
        return 1 + (cost_ms - untrained_cost_ms) / untrained_gap_ms

    assert compute_gap_ratio() < 0.95  # 0.68 to 0.89
    other_loads = compute_gap_ratio(units=12), compute_gap_ratio(requests=35), compute_gap_ratio(requests=25)
    assert np.mean(other_loads) < 0.95  # 0.72 to 0.87
    assert compute_gap_ratio(units=10) < 1.6  # 0.94 to 1.31: at full load, such a short training has no benefit


def test_warm_start_loads_general_checkpoint_weights():
    options, world = {"epochs": 1, "epoch_size": 1000, "fine_tuning_rate": 1e-9}, mar_gym.make_world()
    expected = run_test_episodes("general", world, 50).final_action
    warm, cold = (train("lstm-plus", options=options | {"warm_start": flag}) for flag in (None, False))
    assert (run_test_episodes(warm, world, 50).final_action == expected).mean() > 0.99
    assert (run_test_episodes(cold, world, 50).final_action == expected).mean() < 0.9
    with pytest.raises(InputError, match=r"warm_start requires hidden=48 .* got hidden=8"):
        train("lstm-plus", options={"warm_start": True, "hidden": 8})


@pytest.mark.parametrize("name", TINY_OPTIONS)
def test_resumed_training_matches_uninterrupted_training(name, tmp_path):
    options, expected_curve, resumed_curve = TINY_OPTIONS[name] | {"epochs": 4}, [], []

    def interrupt_training_at_epoch_3(agent, epoch, metrics):
        if epoch == 3:
            raise KeyboardInterrupt

    def train_and_record_curve(path, curve):
        return train(name, options=options, seed=1, out=path, report=lambda *row: curve.append(row))

    with pytest.raises(KeyboardInterrupt):
        train(name, options=options, seed=1, out=tmp_path / "resumed", report=interrupt_training_at_epoch_3)
    assert load_agent(tmp_path / "resumed").metadata["epoch"] <= 3
    expected = train_and_record_curve(tmp_path / "uninterrupted", expected_curve)
    assert has_same_weights(expected, train_and_record_curve(tmp_path / "resumed", resumed_curve))
    assert resumed_curve == expected_curve
    assert not (tmp_path / "previous").exists()  # A restart would have created a backup.
    assert not has_same_weights(expected, train(name, options=options, seed=2, out=tmp_path / "uninterrupted"))
    assert has_same_weights(expected, load_agent(tmp_path / "previous/1/uninterrupted"))


def test_early_stopping_keeps_best_epoch():
    rows = []
    agent = train("lstm", options={"episodes": 10, "patience": 2}, report=lambda *row: rows.append(row))
    gaps_ms = [metrics["validation/gap_ms"] for name, _, metrics in rows if name == "lstm"]
    assert agent.metadata["epoch"] == 1 + np.argmin(gaps_ms) == len(gaps_ms) - 2


def test_labels_are_optimal_and_specific_to_their_scenario(tmp_path):
    world = mar_gym.make_world(requests=(5, 9))
    label(world, 6, seed=2, out=tmp_path / "labels")
    labels = load_labels(tmp_path / "labels")
    plans = [mar_gym.solvers.solve(world.instance(index, 2, "train")).actions for index in range(6)]
    assert labels.actions.tolist() == np.concatenate(plans).tolist()
    assert labels.proven.all()
    assert [path.name for path in tmp_path.iterdir()] == ["labels"]
    assert label(world, 6, seed=2, solver="search").mean_delay_ms == pytest.approx(labels.mean_delay_ms, abs=0.05)
    for name in "lstm", "lstm-plus":
        options = {key: value for key, value in TINY_OPTIONS[name].items() if key != "episodes"}
        with_labels = train(name, world, labels=labels, options=options)
        assert not has_same_weights(with_labels, train(name, world, options=TINY_OPTIONS[name]))
    with pytest.raises(InputError, match=r"another scenario \(requests=\[5, 9\]\)"):
        train("lstm", labels=tmp_path / "labels")


def test_evaluate_rejects_checkpoint_of_different_network(checkpoint_paths, tmp_path):
    path = checkpoint_paths["lstm-plus"]
    assert not evaluate([path], mar_gym.make_world(units=3, requests=50, network_seed=4), episodes=2).failures
    for fields in {"edge_clouds": 5}, {"topology": "sndlib/polska"}, {"link_ms": 2}:
        with pytest.raises(InputError, match="another network"):
            evaluate([path], mar_gym.make_world(**fields), out=tmp_path / "out")
    assert not list(tmp_path.rglob("*.*"))


def test_truncated_checkpoint_and_wrong_variant_are_rejected(checkpoint_paths, tmp_path):
    (tmp_path / "truncated").write_bytes(Path(checkpoint_paths["ppo"]).read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated is "):
        evaluate([tmp_path / "truncated"])
    with pytest.raises(InputError, match="cannot be loaded as lstm"):
        evaluate([checkpoint_paths["ppo"] + ":lstm"])


@pytest.mark.parametrize(
    ("agent", "arguments", "message"),
    [
        ("greedy", {}, "greedy is not a learner"),
        ("ppo", {"options": {"epoch": 1}}, "did you mean 'epochs'"),
        ("lstm", {"device": "abacus"}, "device 'abacus'"),
        ("lstm", {"seed": -1}, "seed must be >= 0"),
        ("lstm", {"out": "."}, "is a directory"),
    ],
)
def test_train_rejects_invalid_arguments(agent, arguments, message):
    with pytest.raises(InputError, match=message):
        train(agent, **arguments)


def test_train_agent_sets_request_types_without_checkpoint():
    class Learner:
        def train(self, context, run):
            return lambda observation, mask: 0

    world = mar_gym.make_world("mixed")
    spec = train_agent(find_agent(Learner), world)
    assert (spec.kind, spec.checkpoint) == ("online", None)
    assert spec.request_types == world.samplers["train"].demand.types.names != ()


def test_registry_and_rule_based_agents_do_not_import_torch():
    code = "from mar_gym.agents import load_agent, train; load_agent('price')"
    code += "; import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_ppo_requires_sb3_for_training_only(monkeypatch, checkpoint_paths):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    for module in "envs.sb3", "agents.ppo.algorithm", "agents.ppo.trainer", "agents.ppo.policy":
        monkeypatch.delitem(sys.modules, f"mar_gym.{module}", raising=False)
    with pytest.raises(InputError, match=r"pip install.*\[rl\]"):
        train("ppo")
    assert not evaluate([checkpoint_paths["ppo"]], episodes=2).failures


def test_resumed_training_backs_up_modified_output(tmp_path):
    def interrupt_training(agent, epoch, metrics):
        raise KeyboardInterrupt

    arguments = {"options": TINY_OPTIONS["lstm"] | {"epochs": 2}, "out": tmp_path / "agent"}
    with pytest.raises(KeyboardInterrupt):
        train("lstm", report=interrupt_training, **arguments)
    (tmp_path / "agent").write_text("user data")
    train("lstm", **arguments)
    assert (tmp_path / "previous/1/agent").read_text() == "user data"
    assert load_agent(tmp_path / "agent").name == "lstm"


def test_concurrent_writer_of_output_is_rejected(tmp_path):
    def start_second_writer(agent, epoch, metrics):
        with pytest.raises(InputError, match="already running"):
            train("lstm", out=tmp_path / "agent")
        with pytest.raises(InputError, match="already running"):
            label(episodes=2, out=tmp_path / "agent")

    train("lstm", options=TINY_OPTIONS["lstm"], out=tmp_path / "agent", report=start_second_writer)
    assert [path.name for path in tmp_path.iterdir()] == ["agent"]


def test_serialized_files_may_exceed_input_file_limit(tmp_path):
    assert limits.MAX_SERIALIZED_BYTES >= 40 * limits.MAX_EVALUATED_REQUESTS
    with (tmp_path / "labels").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="mar-gym-labels/1"):  # The parser raises this error, after the size check.
        load_labels(tmp_path / "labels")


def test_evaluate_rejects_checkpoint_on_its_training_trace_interval(city_scenario_fields, tmp_path):
    fields = city_scenario_fields | {"edge_clouds": ["1", "5", "9"]}
    training_world = mar_gym.make_world(**fields, train_share=0.8)
    train("lstm", training_world, options=TINY_OPTIONS["lstm"], out=tmp_path / "agent")
    assert not evaluate([tmp_path / "agent"], training_world, episodes=2).failures
    mar_gym.write_instances(mar_gym.make_world(**fields), 30, tmp_path / "instances")
    for arguments in {"scenario": mar_gym.make_world(**fields)}, {"instances": tmp_path / "instances"}:
        with pytest.raises(InputError, match="trained on the trace"):
            evaluate([tmp_path / "agent"], **arguments)
