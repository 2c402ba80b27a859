"""Tests that evaluation preserves the initial state and the configuration of an agent."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from fixtures import TINY_OPTIONS

from mar_gym import InputError, Pool, make_world, write_instances
from mar_gym.agents import label, train
from mar_gym.benchmarks import evaluate

pytestmark = pytest.mark.usefixtures("working_directory")

WORLD = make_world(requests=3)


class CountingAgent:
    def __init__(self, resource=None):
        self.resource, self.step_count = resource, 0

    def place(self, observation, mask):
        self.step_count += 1
        return self.step_count - 1


class GeneratorAgent:
    def __init__(self):
        self.actions = (action for action in range(36))

    def place(self, observation, mask):
        return next(self.actions)


def collect_final_actions(agent, world=WORLD, **options):
    evaluation = evaluate({"agent": agent}, world, optimum=False, pool=Pool(1), **options)
    if evaluation.failures:
        raise InputError(evaluation.failures["agent"])
    return evaluation.agent_results[0].record.final_action.tolist()


@pytest.mark.parametrize("agent", [CountingAgent(threading.Lock()), GeneratorAgent])
def test_uncopyable_agent_starts_each_episode_in_initial_state(agent):
    assert collect_final_actions(agent, episodes=3) == [0, 1, 2] * 3


def test_agent_object_with_uncopyable_state_is_rejected():
    with pytest.raises(InputError, match="cannot be copied for each episode"):
        collect_final_actions(GeneratorAgent(), episodes=3)


def test_evaluate_does_not_mutate_batched_agent_object():
    class BatchedAgent:
        start_count = 0

        def start(self, context, seeds):
            self.start_count += 1
            return lambda observations, masks: np.full(len(masks), self.start_count)

    agent = BatchedAgent()
    assert collect_final_actions(agent, episodes=2) == collect_final_actions(agent, episodes=2) == [1] * 6
    assert agent.start_count == 0


def test_checkpoint_matches_request_types_by_name():
    world = make_world("sessions-mixed", slots=10, requests=10, edge_clouds=4, units=6)
    agent = train("lookahead", world, options={"episodes": 2, "trust": 1.0})
    write_instances(world, 6, "instances")
    Path("instances/demand.toml").unlink()
    expected = collect_final_actions(agent, None, instances="instances")
    for path in Path("instances").glob("*.json"):
        document = json.loads(path.read_text())
        path.write_text(json.dumps(document | {"types": document["types"][::-1]}))
    assert collect_final_actions(agent, None, instances="instances") == expected
    other_world = make_world("sessions", slots=3, edge_clouds=4, units=6, request_types=[{"name": "new", "share": 1}])
    with pytest.raises(InputError, match="these requests have 'new'"):
        collect_final_actions(agent, other_world, episodes=1)


@pytest.mark.parametrize("name", ["lookahead", "weighted"])
def test_train_rejects_controller_on_single_slot_scenario(name):
    with pytest.raises(InputError, match="one slot, where it equals myopic"):
        train(name, WORLD)


def test_train_reports_labels_unused_by_learner(caplog):
    class Learner:
        def train(self, context, run):
            return CountingAgent()

    labels = label(WORLD, 2)
    with pytest.raises(InputError, match="does not use labels"):
        train("ppo", WORLD, labels=labels, options=TINY_OPTIONS["ppo"])
    train(Learner, WORLD, labels=labels)
    assert "never called run.labels" in caplog.text
