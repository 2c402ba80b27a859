"""`Placer.decide` with agents that read observations."""

import copy
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from mar_gym import InputError, Pool, make_world
from mar_gym.agents import AgentError, Placer, check_agent, from_sb3, train
from mar_gym.benchmarks import evaluate

WORK = {"compute_mcycles": 32, "storage_mcycles": 4}
FIELDS = {"slots": 6, "requests": 14, "units": 5, "session_slots": 3}


def run_placer(agent, world):
    """Give the slots of the first test episode of `world` to a `Placer`, and return its actions and costs."""
    instance, placer, placements = world.samplers["test"].episodes(1)[0], Placer(agent, world), []
    requests, sessions = instance.requests, instance.sessions
    for start, end in itertools.pairwise(sessions.find_slot_starts()):
        active = {}
        for r in range(start, end):
            moves = requests.mobility.moves[[requests.pattern[r]]]
            active[sessions.session[r]] = {
                "source": int(requests.source[r]),
                "moves": dict(zip(moves.indices.tolist(), moves.data.tolist(), strict=True)),
                "compute_mcycles": requests.compute_mcycles[r],
                "storage_mcycles": requests.storage_mcycles[r],
                "objects": [item for item in requests.objects[r].tolist() if item >= 0],
            }
        plan = placer.decide(active, np.flatnonzero(sessions.down[start]), sessions.slots_left[start])
        placements += plan.placements.values()
    count = world.network.edge_clouds
    actions = [count**2 if p.compute_ec is None else p.compute_ec * count + p.storage_ec for p in placements]
    return actions, [placement.cost_ms for placement in placements]


def assert_placer_matches_evaluate(agent, world):
    evaluation = evaluate({"agent": agent}, world, episodes=1, optimum=False, pool=Pool(1))
    [record] = [result.record for result in evaluation.agent_results]
    actions, costs_ms = run_placer(agent, world)
    assert actions == record.final_action.tolist() and len(set(actions)) > 2
    assert costs_ms == pytest.approx(record.cost_ms)


class Recorder:
    observe_slot = observe_graph = observe_moves = True
    observations = []  # noqa: RUF012 (shared by the copies)

    def place(self, observation, mask):
        self.observations.append(observation)
        return int(observation["appeal"].argmax())


class EachCheapest:
    def decide_each(self, observations):
        return {name: int(values["regret"].argmin()) for name, values in observations.items()}


@pytest.mark.parametrize("preset", ["sessions-failing", "sessions-queueing"])
@pytest.mark.parametrize("agent", ["greedy", "rands", "never", "price", "general", Recorder, EachCheapest])
def test_placer_matches_evaluate(agent, preset):
    assert_placer_matches_evaluate(agent, make_world(preset, failure_rate=0.2, **FIELDS))


@pytest.mark.parametrize("options", [{}, {"observation_format": "flat", "allow_cloud": True}])
def test_placer_matches_evaluate_for_policy_trained_in_sessions_env(options):
    from sb3_contrib import MaskablePPO

    env = gymnasium.make("mar_gym:MarSessions-v0", **FIELDS, **options)
    model = MaskablePPO("MultiInputPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(128)
    assert_placer_matches_evaluate(from_sb3(model), make_world("sessions", **FIELDS))


def test_placer_gives_the_observations_of_the_env():
    world = make_world("sessions-failing", failure_rate=0.2, **FIELDS)
    Recorder.observations.clear()
    run_placer(Recorder, world)
    flags = dict.fromkeys(("observe_slot", "observe_graph", "observe_moves"), True)
    env = gymnasium.make("mar_gym:MarSessions-v0", scenario=world, split="test", **flags)
    expected = env.reset(seed=0)[0]
    for actual in Recorder.observations:
        assert data_equivalence(actual, expected)
        expected, _, terminated, *_ = env.step(actual["appeal"].argmax())
    assert terminated


def test_observations_of_a_long_run_stay_in_the_space():
    world = make_world("sessions", slots=3, requests=2)
    flags = dict.fromkeys(("observe_slot", "observe_graph", "observe_moves"), True)
    space, placer = (
        gymnasium.make("mar_gym:MarSessions-v0", scenario=world, **flags).observation_space,
        Placer(Recorder, world),
    )
    for slot in range(2 * space["session"].n):
        Recorder.observations.clear()
        plan = placer.decide({key: {"source": 3, **WORK} for key in ("old", slot, slot + 1)}, slots_left=50)
        assert all(observation in space for observation in Recorder.observations)
        assert len({observation["session"] for observation in Recorder.observations}) == 3
        assert not plan.migrations


def test_slot_beyond_the_observation_space_is_rejected_without_state_change():
    placer = Placer("never", "sessions")
    first = placer.decide({"a": {"source": 3, **WORK}})
    with pytest.raises(InputError, match=r"sessions has 82 entries, .* at most 81"):
        placer.decide({key: {"source": 3, **WORK} for key in range(82)})
    assert placer.decide({"a": {"source": 19, **WORK}}).placements["a"].compute_ec == first.placements["a"].compute_ec


def test_absent_observation_key_names_its_condition():
    def place(observation, mask):
        return int(observation["appeal"].argmax())

    with pytest.raises(AgentError, match=r"'appeal'.*only with a scenario with slots > 1"):
        Placer(place, "paper").place(3, **WORK)
    with pytest.raises(AgentError, match=r"'appeal'.*only with a scenario with slots > 1"):
        check_agent(place, "paper")


@pytest.mark.parametrize(
    ("agent", "scenario", "call", "message"),
    [
        ("greedy", "paper", lambda placer: placer.decide({}), r"use place\(\)"),
        ("greedy", "sessions", lambda placer: placer.place(3, **WORK), r"use decide\(\)"),
        ("optim", "paper", copy.copy, "a planner needs the whole episode"),
        (Recorder, "paper", copy.copy, "it observes a whole slot"),
    ],
)
def test_unsupported_combination_names_its_cause(agent, scenario, call, message):
    with pytest.raises(InputError, match=message):
        call(Placer(agent, scenario))


def test_checkpoint_of_sessions_needs_no_scenario(tmp_path):
    world = make_world("sessions", **FIELDS)
    train("lookahead", world, out=tmp_path / "agent", options={"episodes": 1, "trust": 1})
    sessions = {key: {"source": key, **WORK} for key in range(20)}
    assert Placer(tmp_path / "agent").decide(sessions) == Placer(tmp_path / "agent", world).decide(sessions)


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [(None, "must be a mapping"), ({"moves": np.ones(20) / 20}, "moves must map"), ({"slot": 3}, "slot is set by")],
)
def test_decide_rejects_malformed_request(request_fields, message):
    with pytest.raises(InputError, match=message):
        Placer("greedy", "sessions").decide({"a": request_fields and {"source": 3, **WORK, **request_fields}})
