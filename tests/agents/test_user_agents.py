"""User-defined agents: the accepted interfaces, isolation of state, reproducibility and error reports."""

import itertools
import os
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from fixtures import GREEDY_AGENT_SOURCE, run_cli_subprocess, write_file

import mar_gym
from mar_gym.agents import AgentError, check_agent, list_agents
from mar_gym.benchmarks import evaluate

DEFERRED_ANNOTATIONS_SOURCE = """
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import ndarray

def place(observation, mask: ndarray) -> int:
    return 7

@dataclass
class Learner:
    action: int = 0
    weights: ndarray | None = None

    def train(self, context, run: ndarray):
        return self

    def place(self, observation: dict[str, ndarray], mask: ndarray):
        return self.action
"""


def select_greedy_action(observation, mask):
    return np.where(mask, observation["regret"], np.inf).argmin()


def select_action_and_overwrite_inputs(observation, mask, context):
    action = select_greedy_action(observation, mask)
    for array in [*observation.values(), mask, context.between_ms]:
        if isinstance(array, np.ndarray):
            array[:] = 0
    return action


class StatefulAgent:
    """A greedy agent that fails if its state is shared between episodes."""

    def __init__(self):
        self.sources = []

    def place(self, observation, mask):
        self.sources.append(observation["source"])
        assert len(self.sources) + observation["requests_left"] == 31
        return select_greedy_action(observation, mask)


class BatchedAgent:
    def start(self, context, seeds):
        return lambda observations, masks: np.where(masks, observations["regret"], np.inf).argmin(axis=1)


class GreedyLearner:
    def train(self, context, run):
        assert context.demand.split == "train"
        run.report(1, {"validation/gap_ms": run.validate(select_greedy_action)})
        return select_greedy_action


def collect_delays(agents, scenario="paper", **options):
    """Evaluate `agents` on `scenario` with `options`, assert no failures, and return each agent's delays in ms."""
    evaluation = evaluate(agents, scenario, optimum=False, **options)
    assert evaluation.failures == {}
    return [result.record.delay_ms.tolist() for result in evaluation.agent_results]


def iter_reachable_arrays(value, visited):
    if isinstance(value, np.ndarray):
        yield value
    elif id(value) not in visited and not callable(value):
        visited[id(value)] = value
        for item in value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values():
            yield from iter_reachable_arrays(item, visited)


def test_all_agent_interfaces_produce_equal_delays(tmp_path):
    file_reference = f"{write_file(tmp_path / 'agent.py', GREEDY_AGENT_SOURCE)}:place"
    functions = [select_action_and_overwrite_inputs, select_greedy_action, file_reference]
    agents = [*functions, StatefulAgent, StatefulAgent(), BatchedAgent, GreedyLearner, "greedy"]
    assert collect_delays(agents, episodes=9) == collect_delays(["greedy"], episodes=9) * 8


def test_planner_receives_instance_copy_without_moved_to(city_scenario_fields):
    class CloudPlanner:
        def plan(self, instance):
            assert instance.requests.moved_to is None
            instance.requests.compute_mcycles[:] = 0
            return [instance.network.cloud_action] * len(instance.requests)

    metrics = evaluate([CloudPlanner], mar_gym.make_world(**city_scenario_fields), episodes=3)["CloudPlanner"]
    assert (metrics["kind"], metrics["share_cloud"], metrics["accuracy"]) == ("planner", 1, None)
    assert metrics["realised_delay_ms"] > 50 + 32 / 2.5


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_user_agents.py, line"),
        (lambda: 37, "action 37 is out of range"),
        (lambda: 1.0, "1.0 has the wrong type"),
        (lambda: None, "None has the wrong type"),
        (lambda: sys.exit(3), "SystemExit"),
    ],
)
def test_agent_failure_is_reported_and_does_not_affect_other_agents(inject_fault, message):
    call_indices = itertools.count()

    def select_action_with_fault(observation, mask):
        return inject_fault() if next(call_indices) == 2 * 30 + 4 else 0

    evaluation = evaluate({"faulty": select_action_with_fault, "greedy": "greedy"}, episodes=5)
    assert evaluation.failures["faulty"].startswith("episode 2, step 4: ")
    assert message in evaluation.failures["faulty"]
    assert "faulty failed" in str(evaluation)
    expected = evaluate(["greedy"], episodes=5)["greedy"]
    for key in "mean_delay_ms", "gap_ms":
        assert evaluation["greedy"][key] == expected[key]


def test_random_agents_are_reproducible():
    def select_action_with_rng(observation, mask, rng):
        return rng.integers(36)

    def select_action_with_global_rngs(observation, mask):
        return (np.random.randint(36) + random.randrange(36)) % 36

    check_agent(select_action_with_rng)
    agents = [select_action_with_rng, select_action_with_global_rngs]
    expected = collect_delays(agents, episodes=4)
    np.random.seed(1)  # The result must not depend on the caller's generator states.
    random.seed(1)
    assert collect_delays(agents, episodes=4) == expected


def test_torch_generator_is_seeded_for_construction_and_rollout():
    class TorchRandomAgent:
        def __init__(self):
            self.offset = int(torch.randint(36, ()))

        def place(self, observation, mask):
            return (self.offset + int(torch.randint(36, ()))) % 36

    check_agent(TorchRandomAgent)
    expected = collect_delays([TorchRandomAgent], episodes=3)
    torch.manual_seed(1)  # The result must not depend on the caller's generator state.
    assert collect_delays([TorchRandomAgent], episodes=3) == expected


def test_agent_error_names_stop_iteration():
    with pytest.raises(AgentError, match="episode 0, step 0: StopIteration"):
        check_agent(lambda observation, mask: next(iter(())))


def test_check_agent_detects_shared_state_and_failure_under_overload():
    call_indices = itertools.count()
    with pytest.raises(AgentError, match="actions differ in a second run"):
        check_agent(lambda observation, mask: next(call_indices) % 36)
    with pytest.raises(AgentError, match="IndexError"):
        check_agent(lambda observation, mask: 7 * np.flatnonzero(observation["free_units"] > 1)[0])


def test_check_agent_detects_dependence_on_batch_size():
    class BatchSizeAgent:
        def start(self, context, seeds):
            return lambda observations, masks: np.full(len(masks), len(seeds))

    with pytest.raises(AgentError, match="actions differ between a single episode and a batch"):
        check_agent(BatchSizeAgent)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (GREEDY_AGENT_SOURCE, "plase", "did you mean 'place'"),
        ("def place(:", "place", "not valid Python"),
        ("import nonexistent_module", "place", "failed on import: ModuleNotFoundError"),
        ("place = 3", "place", "is not an agent"),
    ],
)
def test_invalid_agent_file_is_rejected(source, name, message, tmp_path):
    with pytest.raises(mar_gym.InputError, match=message):
        evaluate([f"{write_file(tmp_path / 'agent.py', source)}:{name}"])


def test_plugin_import_error_does_not_affect_other_plugins(tmp_path, monkeypatch):
    write_file(tmp_path / "good_plugin.py", GREEDY_AGENT_SOURCE)
    write_file(tmp_path / "plugins-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    entry_points = "[mar_gym.agents]\nbad = no_such_module:x\ngood = good_plugin:place\n"
    write_file(tmp_path / "plugins-1.dist-info/entry_points.txt", entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    assert {info.name: info.kind for info in list_agents()[-2:]} == {"bad": "broken", "good": "online"}
    actual, expected = collect_delays(["good", "greedy"], episodes=3)
    assert actual == expected
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = run_cli_subprocess("agents")
    assert result.returncode == 0 and "no_such_module" in result.stdout


def test_local_modules_of_equal_name_are_isolated_between_agents(tmp_path):
    module_level_import = "import helper\ndef place(observation, mask):\n    return helper.ACTION"
    function_level_import = "def place(observation, mask):\n    import helper\n    return helper.ACTION"
    agents = []
    for action, source in enumerate([module_level_import] * 2 + [function_level_import] * 2):
        write_file(tmp_path / str(action) / "helper.py", f"ACTION = {action}")
        agents.append(f"{write_file(tmp_path / str(action) / 'agent.py', source)}:place")
    evaluation = evaluate(agents, episodes=2, optimum=False)
    assert [result.record.final_action[0] for result in evaluation.agent_results] == [0, 1, 2, 3]


def test_agent_state_is_not_shared_between_episodes():
    class CallableAgent:
        def __init__(self):
            self.delegate = StatefulAgent()

        def __call__(self, observation, mask):
            return self.delegate.place(observation, mask)

    sources = []

    def select_action_with_closure_state(observation, mask):
        if observation["requests_left"] == 30:
            sources.clear()
        sources.append(observation["source"])
        assert len(sources) + observation["requests_left"] == 31
        return select_greedy_action(observation, mask)

    agents = [StatefulAgent().place, CallableAgent(), CallableAgent, select_action_with_closure_state]
    assert collect_delays(agents, episodes=5) == collect_delays(["greedy"], episodes=5) * 4


def test_evaluate_keeps_at_most_two_agent_copies_in_memory():
    live_agents, live_counts = weakref.WeakSet(), []

    class TrackedAgent:
        def place(self, observation, mask):
            live_agents.add(self)
            live_counts.append(len(live_agents))
            return 0

    collect_delays([TrackedAgent], episodes=50)
    assert max(live_counts) <= 2


def test_training_does_not_modify_learner_object():
    class CountingLearner:
        training_count = 0

        def train(self, context, run):
            self.training_count += 1
            return self

        def place(self, observation, mask):
            return self.training_count

    learner = CountingLearner()
    assert [mar_gym.agents.train(learner).training_count for _ in range(2)] == [1, 1]


def test_no_context_array_is_both_writable_and_shared():
    def select_action_and_overwrite_context(observation, mask, context):
        action = select_greedy_action(observation, mask)
        for array in iter_reachable_arrays(context, {}):
            if array.flags.writeable:
                array[...] = 1
        return action

    world = mar_gym.make_world("tight-cache", requests=5)
    greedy_delays, price_delays = collect_delays(["greedy", "price"], world, episodes=3)
    actual = collect_delays([select_action_and_overwrite_context, "greedy", "price"], world, episodes=3)
    assert actual == [greedy_delays, greedy_delays, price_delays]


def test_ambiguous_agent_kind_must_be_declared():
    class AgentWithUnrelatedMethods:
        def place(self, observation, mask):
            return select_greedy_action(observation, mask)

        def plan(self, observation, mask, depth): ...
        def train(self): ...

    class AmbiguousAgent(AgentWithUnrelatedMethods):
        def plan(self, observation): ...

    class DeclaredAgent(AmbiguousAgent):
        kind = "online"

    evaluation = evaluate([AgentWithUnrelatedMethods, DeclaredAgent], episodes=2, optimum=False)
    assert [result.summary["kind"] for result in evaluation.agent_results] == ["online"] * 2
    with pytest.raises(AgentError, match='kind = "online" for place or kind = "planner" for plan'):
        evaluate([AmbiguousAgent])


def test_user_learner_may_have_name_of_builtin_agent():
    class CustomLearner:
        def __init__(self, custom_option=0):
            self.custom_option = custom_option

        def train(self, context, run):
            assert self.custom_option == 1
            return select_greedy_action

    learner = type("ppo", (CustomLearner,), {})
    actual, expected = collect_delays([learner, "greedy"], episodes=3, options={"ppo": {"custom_option": 1}})
    assert actual == expected


def test_annotations_imported_for_type_checking_are_not_evaluated(tmp_path):
    path = write_file(tmp_path / "agent.py", DEFERRED_ANNOTATIONS_SOURCE)
    agents = {"function": f"{path}:place", "learner": f"{path}:Learner"}
    evaluation = evaluate(agents, mar_gym.make_world(requests=2), episodes=1, options={"learner": {"action": 7}})
    assert [result.record.final_action.tolist() for result in evaluation.agent_results] == [[7, 7]] * 2
