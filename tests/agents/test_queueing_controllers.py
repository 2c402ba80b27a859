import itertools

import numpy as np
import pytest
from fixtures import TINY_SESSION_OPTIONS

from mar_gym import make_world
from mar_gym.agents import AgentError, Context, load_agent, train
from mar_gym.agents.controllers import session_values
from mar_gym.agents.controllers.myopic import Myopic
from mar_gym.agents.controllers.slot_statistics import compute_slot_loads
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.session_lstm import trainer
from mar_gym.agents.session_lstm.features import NormalizationConstants
from mar_gym.agents.session_lstm.policy import SessionNetwork
from mar_gym.problem.slot import SlotSplitter
from mar_gym.solvers.problem import Problem

SMALL_FIELDS = {"slots": 4, "requests": 8, "edge_clouds": 3, "frame_rate_hz": 100}
REQUEST_TYPES = [{"name": "light", "share": 0.5, "compute_mcycles": 12}, {"name": "heavy", "share": 0.5}]
OPTIONS = {name: {"episodes": 1} for name in ("weighted", "lyapunov", "lookahead")}
OPTIONS["lstm-plus"] = TINY_SESSION_OPTIONS["lstm-plus"]


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Reduce the sample sizes, and skip solving the validation episodes, whose optimum is a constant offset."""
    monkeypatch.setattr(session_values, "_SAMPLE_SIZE", 5000)
    monkeypatch.setattr("mar_gym.agents.session_lstm.features._PRICING_SAMPLE_SIZE", 200)
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    monkeypatch.setattr("mar_gym.agents.training.validation._NetworkValidator._reference_ms", 0.0)


def run_agent(agent, world, episode_count=3):
    episodes = world.samplers["validation"].episodes(episode_count)
    return run_episodes(load_agent(agent), episodes, Context.from_world(world), np.arange(episode_count))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("weight", "mobility"), [(1, True), (0.3, True), (1, False)])
def test_myopic_minimizes_slot_cost_with_queueing(seed, weight, mobility):
    world = make_world("sessions-queueing", slots=2, requests=4, edge_clouds=2, frame_rate_hz=150, session_slots=1000)
    splitter = SlotSplitter(world.instance(seed))
    slot = splitter.build_slot(list(splitter)[1], np.zeros(4, np.int64))
    weighted = slot.weighted(migration=weight)
    problem = Problem.from_instance(weighted if mobility else weighted.to_stationary())
    plans = map(np.array, itertools.product(range(5), repeat=len(slot.requests)))
    min_cost_ms = min(map(problem.compute_total_cost, plans))
    assert problem.compute_total_cost(Myopic(weight, mobility).decide(slot)) == pytest.approx(min_cost_ms)
    assert problem.compute_total_cost(problem.costs.to_table().argmin(axis=1)) > min_cost_ms + 1


def test_controllers_have_expected_cost_order_with_queueing():
    world = make_world("sessions-queueing", slots=15)
    lookahead = train("lookahead", world, options={"episodes": 3, "trust": 1})
    costs_ms = [run_agent(agent, world).cost_ms.mean() for agent in (lookahead, Myopic(0.4), "myopic", "greedy")]
    assert (np.diff(costs_ms) > 0.03).all(), costs_ms


@pytest.mark.parametrize("is_link", [False, True])
def test_lookahead_cost_to_go_includes_priced_busy_time(is_link, monkeypatch):
    """With prohibitive migration, the one-slot cost-to-go of a stationary session is its priced cost."""
    fields = {"mobility": 0, "migration_ms": 10_000, "compute_mcycles": 24, "storage_mcycles_per_mb": 0}
    world = make_world("sessions-queueing", **SMALL_FIELDS, **fields)
    splitter = SlotSplitter(world.instance())
    slot = splitter.build_slot(next(iter(splitter)), np.zeros(0, np.int64))
    resources = np.arange(slot.queueing.resource_count)
    busy_price = np.where((resources >= 3) == is_link, 1.0 + resources % 5, 0)
    prices = np.ones(1), np.zeros((1, 3)), busy_price[None]
    monkeypatch.setattr(session_values, "_estimate_prices_by_load", lambda *arguments: prices)
    monkeypatch.setattr(session_values, "_VALUE_ITERATIONS", 1)
    monkeypatch.setattr(session_values, "_estimate_transition_matrices", lambda _, __, count, ___: [np.eye(count)])
    cost_to_go_ms = session_values.fit_session_values(world.samplers["train"], 1).predict_cost_to_go(slot)
    priced_ms = slot.costs.add_cost_parts(slot.queueing.compute_priced_parts(busy_price)).to_table()
    assert cost_to_go_ms == pytest.approx(priced_ms - priced_ms.min(axis=1, keepdims=True), abs=1e-4)


def test_slot_load_is_pooled_utilization_of_available_processors():
    instance = make_world("sessions-queueing", **SMALL_FIELDS, specialised=False).instance()
    requests, ghz = instance.requests, instance.network.compute_ghz
    mcycles = requests.compute_mcycles + requests.storage_mcycles
    loads = compute_slot_loads(instance, np.array([0, 5, len(mcycles)]), np.array([[9, 9, 9], [9, 0, 1]]))
    assert loads == pytest.approx([0.1 * mcycles[:5].sum() / ghz.sum(), 0.1 * mcycles[5:].sum() / (ghz[0] + ghz[2])])


@pytest.mark.parametrize("is_imitation", [False, True])
def test_lstm_plus_targets_include_priced_busy_time(is_imitation):
    """With prohibitive migration, the target of a session's penultimate request is the priced cost of its last one."""
    world = make_world("sessions-queueing", **SMALL_FIELDS | {"slots": 2}, migration_ms=1000)
    instance, constants = world.instance(), NormalizationConstants.from_context(Context.from_world(world))
    example = trainer._create_training_example(SessionNetwork(3, 8), constants, instance, is_imitation, caution=1)
    previous = instance.sessions.find_previous_rows()
    rows = np.flatnonzero(previous >= 0)
    surcharge_ms = example.targets.numpy()[previous[rows]] * constants.scale_ms - instance.costs.to_table()[rows]
    surcharge_ms -= surcharge_ms[:, -1:]
    # The cloud's processor has no price, and a processor's price is similar to its mean.
    expected = instance.queueing.compute_priced_parts(constants.busy_price)
    expected_ms = expected.compute_ms[rows] + expected.storage_ms[rows] - expected.cloud_ms[rows, None]
    assert 0.2 < surcharge_ms[:, :-1:4].mean() / expected_ms.mean() < 5


@pytest.mark.parametrize("name", OPTIONS)
def test_learner_trains_with_queueing_trace_outages_and_types(name, city_scenario_fields, tmp_path):
    fields = city_scenario_fields | {"failure_rate": 0.3, "request_types": REQUEST_TYPES}
    world = make_world("sessions-queueing", **SMALL_FIELDS | fields)
    agent = train(name, world, options=OPTIONS[name], out=tmp_path / "agent")
    record = run_agent(tmp_path / "agent", world)
    assert record.cost_ms.tolist() == run_agent(agent, world).cost_ms.tolist()
    assert record.cost_ms.mean() < run_agent("load-blind", world).cost_ms.mean()


def test_weighted_runs_on_family_with_queueing():
    family = {"edge_clouds": (3, 4), "routers": (8, 10), "load": (0.6, 0.7), "networks": 2}
    family |= {"test_topologies": (), "test_networks": 1}
    world = make_world("networks-queueing", slots=3, family=family)
    agent, member = train("weighted", world, options={"weight": 0.5}), world.members("test")[0]
    assert run_agent(agent, member, 1).cost_ms.mean() < run_agent("greedy", member, 1).cost_ms.mean()


@pytest.mark.parametrize("name", ["lookahead", "lstm-plus"])
@pytest.mark.parametrize(
    ("training_fields", "test_fields", "message"),
    [
        ({"frame_rate_hz": 0}, {}, "trained with frame_rate_hz=0, got frame_rate_hz=100"),
        ({}, {"frame_rate_hz": 0}, "trained with frame_rate_hz > 0, got frame_rate_hz=0"),
        ({}, {"link_mbps": None}, r"queues at \d+ directed links, got 0"),
    ],
)
def test_cost_to_go_checkpoint_is_refused_with_other_queues(name, training_fields, test_fields, message):
    agent = train(name, make_world("sessions-queueing", **SMALL_FIELDS | training_fields), options=OPTIONS[name])
    with pytest.raises(AgentError, match=message):
        run_agent(agent, make_world("sessions-queueing", **SMALL_FIELDS | test_fields))
