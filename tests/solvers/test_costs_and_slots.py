from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import COST_ANSWERS, CostOracle, generate_cost_document, get_known_instance_path

import mar_gym
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import problem, solve

SEEDS = st.integers(0, 10**9)


@pytest.mark.parametrize("solver", ["exact", "scipy", "cvxpy", "search"])
@pytest.mark.parametrize("name", COST_ANSWERS)
def test_solve_reproduces_known_mean_costs(name, solver):
    solution, expected_ms = (
        solve(mar_gym.load_instance(get_known_instance_path(name)), solver),
        COST_ANSWERS[name]["optim"],
    )
    if solver == "search" and "sessions" in name:
        assert solution.lower_bound_ms - 1e-6 <= expected_ms <= solution.mean_cost_ms + 1e-6 < 1.01 * expected_ms
    else:
        assert solution.mean_cost_ms == pytest.approx(expected_ms, abs=1e-6)
        assert solution.status == "optimal" or solver == "search"


@settings(max_examples=40)
@given(SEEDS)
def test_solvers_match_brute_force_and_bounds_are_valid(seed):
    document = generate_cost_document(seed, max_slots=3, max_requests=3, max_ecs=2)
    expected_ms, instance = CostOracle(document).compute_min_mean_cost(), parse_instance(document, "test")
    for solver in "exact", "scipy", "cvxpy":
        solution = solve(instance, solver)
        assert (solution.mean_cost_ms, solution.status) == (pytest.approx(expected_ms, abs=1e-6), "optimal")
    heuristic = solve(instance, "search")
    assert heuristic.lower_bound_ms - 1e-6 <= expected_ms <= heuristic.mean_cost_ms + 1e-6


@pytest.mark.parametrize(("max_slots", "max_requests"), [(1, 14), (5, 5)])
@pytest.mark.parametrize("split", [True, False])
def test_exact_solver_matches_full_milp(max_slots, max_requests, split):
    for seed in range(40):
        instance = parse_instance(generate_cost_document(seed, max_slots, max_requests, max_ecs=4), "test")
        reference, exact, search = (solve(instance, solver, split=split) for solver in ("scipy", "exact", "search"))
        assert (exact.mean_cost_ms, exact.status) == (pytest.approx(reference.mean_cost_ms, abs=1e-6), "optimal"), seed
        assert search.lower_bound_ms - 1e-6 <= reference.mean_cost_ms <= search.mean_cost_ms + 1e-6, seed


def test_solve_returns_same_optimum_without_cost_precomputation(monkeypatch):
    instances = list(mar_gym.make_world("frames").samplers["test"].episodes(10))
    expected = [solve(instance).mean_cost_ms for instance in instances]
    monkeypatch.setattr(problem, "_MAX_PRECOMPUTED_COSTS", 0)
    assert [solve(instance).mean_cost_ms for instance in instances] == pytest.approx(expected, abs=1e-7)


@settings(max_examples=40)
@given(SEEDS)
def test_optimum_decomposes_by_slot_without_migration_cost(seed):
    document = generate_cost_document(seed) | {"migration": {"ms": 0, "ms_per_mb": 0}}
    document["links"] = [[a, b, 0] for a, b, _ in document["links"]]  # Migration also costs the link delays.
    instance, total_ms = parse_instance(document, "test"), 0
    for slot, rows in CostOracle(document).group_rows_by_slot():
        down = np.isin(
            range(instance.network.edge_clouds), [ec for outage_slot, ec in document["outages"] if outage_slot == slot]
        )
        slot_instance = replace(
            instance.select_episode_rows(np.array(rows)),
            sessions=None,
            network=instance.network.disable_edge_clouds(down),
        )
        total_ms += solve(slot_instance).mean_cost_ms * len(rows)
    assert solve(instance).mean_cost_ms * len(instance.requests) == pytest.approx(total_ms, abs=1e-5)


@pytest.mark.parametrize("preset", ["sessions", "sessions-crowded", "sessions-failing"])
def test_hindsight_plan_is_close_to_lower_bound(preset):
    solutions = [solve(instance) for instance in mar_gym.make_world(preset).samplers["validation"].episodes(2)]
    assert np.mean([solution.mean_cost_ms - solution.lower_bound_ms for solution in solutions]) < 0.05
    for solution in solutions:
        assert (solution.status == "optimal") == (solution.lower_bound_ms == solution.mean_cost_ms)


@pytest.mark.parametrize("solver", ["exact", "search"])
def test_search_across_slots_reaches_optimum_with_tight_caches(solver):
    instance = mar_gym.make_world("sessions", requests=8, slots=5, cache_mb=8).samplers["validation"].episodes(2)[1]
    # The solver `scipy` proves this optimum in about 20 s. Solving the slots in order ends 0.126 ms above it.
    assert solve(instance, solver).mean_cost_ms == pytest.approx(33.178726190, abs=1e-6)
