"""Evaluation and studies on families of networks."""

import json

import numpy as np
import pytest
from fixtures import TINY_OPTIONS, read_csv_rows, write_file
from scipy import stats

import mar_gym
from mar_gym import InputError
from mar_gym.agents import check_agent, train
from mar_gym.benchmarks import evaluate, run_study

SMALL_FAMILY = {"edge_clouds": [2, 5], "units": [3, 6], "load": [0.5, 0.9], "routers": [4, 9], "networks": 6}
WORLD = mar_gym.make_world(family=SMALL_FAMILY | {"test_networks": 5})
SESSIONS_WORLD = mar_gym.make_world("sessions", slots=3, family=SMALL_FAMILY | {"test_networks": 2})


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1000)


class PaddedGreedy:
    padded = observe_graph = True

    def place(self, observation, mask):
        assert observation["ec_delay"].shape == (5, 5) and len(mask) == 25
        return np.where(mask, observation["regret"], np.inf).argmin()


class GraphLearner:
    padded = observe_graph = True
    observation_format = "masked"

    def train(self, context, run):
        self.space = context.make_vec(3, observe_graph=True, observation_format="masked").single_observation_space
        self.gap_ms = run.validate(self)
        return self

    def start(self, context, seeds):
        def select_greedy_actions(observations, masks):
            assert {name: values.shape[1:] for name, values in observations.items()} == {
                name: space.shape for name, space in self.space.items()
            }
            return np.where(masks, observations["regret"], np.inf).argmin(axis=1)

        return select_greedy_actions


def test_evaluate_aggregates_gap_and_confidence_interval_over_networks(tmp_path):
    evaluation = evaluate(["greedy"], WORLD, episodes=32, out=tmp_path, requests="csv")
    rows = read_csv_rows(tmp_path / "episodes.csv")
    gaps_ms = [np.mean([float(row["gap_ms"]) for row in rows if row["network"] == str(index)]) for index in range(5)]
    low, high = stats.ttest_1samp(gaps_ms, 0).confidence_interval()
    assert evaluation["greedy"]["gap_ms"] == pytest.approx(np.mean(gaps_ms))
    assert evaluation["greedy"]["gap_ci95_ms"] == pytest.approx([max(low, 0), high])
    networks = json.loads((tmp_path / "summary.json").read_text())["agents"][0]["networks"]
    assert [network["gap_ms"] for network in networks] == pytest.approx(gaps_ms)
    expected_topologies = [member.scenario.topology for member in WORLD.members("test")]
    assert [network["topology"] for network in networks] == expected_topologies
    assert "32 episodes on 5 networks" in str(evaluation) and networks[4]["topology"] in str(evaluation)
    with pytest.raises(InputError, match="episodes must be >= the family's network count 5, got 4"):
        evaluate(["greedy"], WORLD, episodes=4)


def test_padded_agent_actions_match_unpadded_agent_actions():
    evaluation = evaluate(["greedy", PaddedGreedy, GraphLearner], WORLD, episodes=10)
    assert not evaluation.failures
    expected, *actual = (result.record.final_action.tolist() for result in evaluation.agent_results)
    assert actual == [expected, expected]
    check_agent(GraphLearner, WORLD)


@pytest.mark.parametrize(("observation_format", "keys"), [("plain", []), ("flat", ["ec_mask", "ec_delay"])])
def test_sb3_model_trains_on_a_family_and_runs_on_its_test_networks(observation_format, keys):
    from sb3_contrib import MaskablePPO

    from mar_gym.agents import SB3VecEnv, from_sb3

    env = SB3VecEnv(4, WORLD, observe_graph=True, observation_format=observation_format)
    model = MaskablePPO("MultiInputPolicy", env, n_steps=16, n_epochs=1).learn(64)
    evaluation = evaluate({"model": from_sb3(model, has_keys=keys)}, WORLD, episodes=5)
    # The actions are valid only if the model gets the mask in its padded action encoding.
    assert (evaluation.agent_results[0].record.outcome == 0).mean() > 0.9


def test_lstm_plus_trained_on_a_family_uses_its_weights_on_another_network(tmp_path):
    # The warm start is off, so that the weights cannot come from `general`.
    options = TINY_OPTIONS["lstm-plus"] | {"warm_start": False}
    agents = {f"seed {seed}": tmp_path / str(seed) for seed in (0, 1)}
    for seed, path in enumerate(agents.values()):
        train("lstm-plus", WORLD, options=options, seed=seed, out=path)
    evaluation = evaluate(agents | {"general": "general"}, "paper", episodes=10, optimum=False)
    assert len({result.record.final_action.tobytes() for result in evaluation.agent_results}) == 3


def test_controllers_are_tuned_on_every_network_of_a_family():
    assert not evaluate(["weighted"], SESSIONS_WORLD, episodes=2).failures
    # Both episode counts give one episode on each of the 20 networks.
    first, second = (train("lyapunov", SESSIONS_WORLD, options={"v": 1, "episodes": size}) for size in (2, 20))
    assert first.metadata["tuned"] == second.metadata["tuned"]


@pytest.mark.parametrize(
    ("name", "world"), [("lstm", WORLD), ("ppo", WORLD), ("lookahead", SESSIONS_WORLD), ("lstm-plus", SESSIONS_WORLD)]
)
def test_network_specific_learner_is_rejected_on_a_family(name, world):
    with pytest.raises(InputError, match=f"{name} is network-specific"):
        evaluate([name], world)


def test_checkpoint_is_rejected_on_a_training_topology():
    family = {"topologies": ["sndlib/polska", "sndlib/pdh"], "test_topologies": ["sndlib/abilene"], "networks": 1}
    agent = train("lstm-plus", mar_gym.make_world(family=family), options=TINY_OPTIONS["lstm-plus"])
    assert not evaluate([agent], mar_gym.make_world(family=family), episodes=1).failures
    with pytest.raises(InputError, match="was trained on sndlib/pdh"):
        evaluate([agent], mar_gym.make_world(family={"test_topologies": ["sndlib/pdh"]}))


def test_user_learner_is_rejected_on_its_single_training_topology(tmp_path):
    text = """
        agents = ["learner.py:Learner"]
        episodes = 1
        [[experiments]]
        train_on = "pdh.toml"
        scenarios = ["family.toml"]
    """
    write_file(tmp_path / "pdh.toml", 'topology = "sndlib/pdh"')
    write_file(tmp_path / "family.toml", 'family.test_topologies = ["sndlib/pdh"]')
    source = "class Learner:\n  def train(self, context, run): pass\n  def place(self, observation, mask): return 0"
    write_file(tmp_path / "learner.py", source)
    with pytest.raises(InputError, match="was trained on sndlib/pdh"):
        run_study(write_file(tmp_path / "study.toml", text), tmp_path / "out")


def test_study_sweeps_a_family_range(tmp_path, monkeypatch):
    monkeypatch.setattr("mar_gym.benchmarks.studies.report._write_figures", lambda *arguments: {})
    text = """
        agents = ["greedy"]
        episodes = 6
        set.family = {edge_clouds = [2, 4], test_networks = 3}
        [[experiments]]
        sweep.family.load = [0.5, 0.9]
        [[experiments]]
    """
    results = run_study(write_file(tmp_path / "study.toml", text), tmp_path / "out")
    for index, load in enumerate((0.5, 0.9)):
        world = mar_gym.make_world(family={"edge_clouds": [2, 4], "test_networks": 3, "load": load})
        expected = evaluate(["greedy"], world, episodes=6)["greedy"]["gap_ci95_ms"]
        assert results.panels[0].agents["greedy"][index].summary["gap_ci95_ms"] == pytest.approx(expected)
    assert all(text in results.report.read_text() for text in ("on each network", "3 networks, which share 6 episodes"))
