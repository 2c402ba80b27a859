"""`solve(extra_costs_ms=…)`, against brute force on the reference model."""

import numpy as np
import pytest
from oracle import CostOracle, generate_cost_document
from queueing_oracle import QueueingOracle, generate_queueing_document

import mar_gym
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import SOLVERS, solve

INSTANCE = mar_gym.make_world("paper", requests=3).instance()


def draw_extra_costs(instance, seed):
    """Return a table of both signs for `instance`, with an offset for each request and with forbidden actions."""
    rng, shape = np.random.default_rng(seed), (len(instance.requests), instance.network.cloud_action + 1)
    table_ms = rng.normal(0, 10, shape) + rng.choice([0, -500]) * rng.random((shape[0], 1))
    table_ms[:, :-1][rng.random((shape[0], shape[1] - 1)) < rng.choice([0, 0.4, 0.9])] = np.inf
    return table_ms


def compute_min_mean_cost(oracle, table_ms, split):
    """Return the minimum mean cost of `oracle` plus `table_ms`. Without `split`, both functions share an EC."""
    table_ms, compute_plan_cost = table_ms.copy(), oracle.compute_plan_cost
    if not split:
        table_ms[:, :-1][:, np.arange(oracle.cloud_action) % (oracle.edge_cloud_count + 1) > 0] = np.inf
    oracle.compute_plan_cost = lambda rows, plan: compute_plan_cost(rows, plan) + table_ms[rows, list(plan)].sum()
    return oracle.compute_min_mean_cost()


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    ("generate_document", "oracle_class"),
    [(generate_cost_document, CostOracle), (generate_queueing_document, QueueingOracle)],
)
def test_every_solver_matches_brute_force_with_extra_costs(generate_document, oracle_class, split):
    for seed in range(10):
        document = generate_document(seed, max_slots=2, max_requests=3, max_ecs=2)
        instance = parse_instance(document, "test")
        table_ms = draw_extra_costs(instance, seed)
        expected_ms = compute_min_mean_cost(oracle_class(document), table_ms, split)
        for solver in SOLVERS:
            solution = solve(instance, solver, split=split, extra_costs_ms=table_ms)
            assert solution.lower_bound_ms - 1e-6 <= expected_ms <= solution.mean_cost_ms + 1e-6 < np.inf, seed
            assert solution.status == "optimal" or solver == "search", seed


@pytest.mark.parametrize("scenario", ["paper", "frames", "tight-cache", "queueing"])
def test_quick_plan_avoids_forbidden_actions_and_has_valid_bound(scenario):
    instance = mar_gym.make_world(scenario, requests=12).instance()
    table_ms = draw_extra_costs(instance, 1)
    table_ms[np.arange(12), solve(instance, quick=True).actions] = np.inf
    table_ms[:, -1] = 0
    quick, exact = (solve(instance, extra_costs_ms=table_ms, quick=quick) for quick in (True, False))
    assert np.isfinite(table_ms[np.arange(12), quick.actions]).all()
    assert quick.lower_bound_ms - 1e-6 <= exact.mean_cost_ms <= quick.mean_cost_ms + 1e-6


def test_constant_extra_cost_shifts_cost_and_bound_but_not_delay():
    expected, actual = solve(INSTANCE), solve(INSTANCE, extra_costs_ms=[[-100] * 37] * 3)
    assert actual.mean_delay_ms == pytest.approx(expected.mean_delay_ms)
    assert actual.mean_cost_ms == actual.lower_bound_ms == pytest.approx(expected.mean_cost_ms - 100)


def make_table_with_entry(action, value):
    table_ms = np.zeros((3, 37))
    table_ms[1, action] = value
    return table_ms


@pytest.mark.parametrize(
    ("table_ms", "message"),
    [
        (np.zeros((3, 36)), r"shape .* = \(3, 37\), got \(3, 36\)"),
        (np.zeros((3, 37), bool), "real numbers, got dtype bool"),
        ([[0], [0, 1]], "convertible to a NumPy array"),
        (make_table_with_entry(2, np.nan), r"\[1, 2\] must be in .* got nan"),
        (make_table_with_entry(2, -np.inf), r"\[1, 2\] must be in .* got -inf"),
        (make_table_with_entry(2, 1e30), r"\[1, 2\] must be in .* got 1e\+30"),
        (make_table_with_entry(36, np.inf), "the cloud cannot be forbidden"),
    ],
)
def test_invalid_extra_costs_raise_input_error(table_ms, message):
    with pytest.raises(mar_gym.InputError, match=f"^extra_costs_ms.*{message}"):
        solve(INSTANCE, extra_costs_ms=table_ms)


def test_unverified_solution_differs_only_in_delay():
    instance = mar_gym.make_world("sessions", slots=3, requests=5).instance()
    table_ms = draw_extra_costs(instance, 0)
    expected, actual = (solve(instance, extra_costs_ms=table_ms, verify=verify) for verify in (True, False))
    assert (actual.actions.tolist(), actual.cached_objects) == (expected.actions.tolist(), expected.cached_objects)
    assert actual.mean_cost_ms == pytest.approx(expected.mean_cost_ms)
    assert np.isnan(actual.mean_delay_ms)
