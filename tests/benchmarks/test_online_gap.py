"""`evaluate(online_bound=True)`: the gaps, their outputs, the supported scenarios and the refusals."""

import functools
import json

import numpy as np
import pytest
from fixtures import read_csv_rows
from typer.testing import CliRunner

from mar_gym import Pool, make_world
from mar_gym.benchmarks import evaluate
from mar_gym.benchmarks.cli import app
from mar_gym.common.errors import InputError
from mar_gym.problem.delays import standard_delays
from mar_gym.solvers.multi_slot.hindsight import compute_slot_prices
from mar_gym.solvers.online_bound import episode_bounds, penalties, value_tables

GAP = "gap_to_online_bound_ms"


@pytest.fixture(autouse=True)
def reduce_work(monkeypatch):
    monkeypatch.setattr(penalties, "_SAMPLE_COUNT", 4)
    monkeypatch.setattr(value_tables, "_MAX_TRAINING_EPISODES", 1)
    monkeypatch.setattr(episode_bounds, "compute_slot_prices", functools.partial(compute_slot_prices, step_count=30))


def compute_squared_delays(network, requests):
    return [part**2 / 20 for part in standard_delays(network, requests)]


def compute_constant_migration(network):
    return np.full((network.edge_clouds + 1,) * 2, 3.0)


def test_cli_reports_online_gap_except_for_planners(tmp_path):
    arguments = "evaluate optim myopic greedy --scenario sessions --set slots=6 --episodes 3 --online-bound --workers 1"
    result = CliRunner().invoke(app, [*arguments.split(), "--out", str(tmp_path)], catch_exceptions=False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    planner, *agents = summary["agents"]
    assert planner[GAP] is None
    assert planner["gap_to_online_bound_ci95_ms"] is None
    for agent in agents:
        lower_ms, upper_ms = agent["gap_to_online_bound_ci95_ms"]
        assert lower_ms < agent[GAP] < min(upper_ms, agent["gap_ms"])
        assert f"{agent[GAP]:.3f} ± {upper_ms - agent[GAP]:.3f}" in result.output
    assert f"The online bound is {summary['online_bound_ms']:.2f} ms" in result.output
    assert [row[GAP] != "" for row in read_csv_rows(tmp_path / "episodes.csv")] == [False] * 3 + [True] * 6


def test_optimal_controller_of_independent_sessions_has_no_gap():
    world = make_world("sessions", cores=6, units=60, requests=10)
    options = {"lookahead": {"trust": 1, "episodes": 1}}
    summary = evaluate(["lookahead"], world, episodes=3, online_bound=True, options=options)["lookahead"]
    assert summary[GAP] < 0.03 < 0.2 < summary["gap_ms"]


@pytest.mark.parametrize(
    ("preset", "fields"),
    [
        ("sessions-surge", {"requests": 8, "surge_rate": 0.5, "failure_rate": 0.3}),
        ("sessions-mixed", {"requests": 8, "prediction_error": 0.5, "cache_mb": 8}),
        ("frames", {"requests": 8, "delay_model": compute_squared_delays}),
        ("sessions", {"migration_model": compute_constant_migration, "costs": {"x": {"model": standard_delays}}}),
        ("sessions", {"requests": 1, "session_slots": 1.5}),  # Many slots are empty.
        ("sessions", {"requests": 2, "failure_rate": 1, "session_slots": 1}),
        (
            "sessions",
            {"family": {"edge_clouds": (2, 3), "units": (4, 6), "routers": (5, 8), "test_networks": 2, "networks": 2}},
        ),
    ],
)
def test_online_gap_is_defined_in_each_episode(preset, fields):
    world = make_world(preset, slots=5, **fields)
    episode_count = max(2, len(world.members("test")))
    evaluation = evaluate(["greedy"], world, episodes=episode_count, optimum=False, online_bound=True)
    [result] = evaluation.agent_results
    gap_ms = result.episode_metrics[GAP]
    assert (gap_ms >= 0).all()
    assert (gap_ms < 0.5 * result.episode_metrics["mean_cost_ms"]).all()


def test_online_bound_is_refused_with_its_cause(city_scenario_fields):
    with pytest.raises(InputError, match="requires slots > 1, got slots=1"):
        evaluate(["greedy"], "paper", online_bound=True)
    with pytest.raises(InputError, match="has a trace"):
        evaluate(["greedy"], make_world("sessions", slots=3, **city_scenario_fields), online_bound=True)
    with pytest.raises(InputError, match="cannot be combined with instances"):
        evaluate(["greedy"], "sessions", instances=[make_world("sessions").instance()], online_bound=True)


def test_online_bound_exceeds_hindsight_bound_with_scarce_units():
    world = make_world("sessions", requests=5, units=3, edge_clouds=3, slots=4)
    summary = evaluate(["greedy"], world, episodes=16, online_bound=True, pool=Pool(1))["greedy"]
    assert summary["gap_to_online_bound_ms"] < summary["gap_ms"]
