"""The solvers with queueing: known answers, brute-force optima, bounds, prices and limits."""

import itertools

import numpy as np
import pytest
from oracle import QUEUEING_ANSWERS, get_known_instance_path
from queueing_oracle import QueueingOracle, generate_queueing_document

import mar_gym
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import solve
from mar_gym.solvers.bounds.cache_relaxation import relax_assignment
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices, relax_slot
from mar_gym.solvers.estimates import estimate_episode_count
from mar_gym.solvers.problem import Problem, SolverOptions
from mar_gym.solvers.single_slot.exact import run_exact_solver


def generate_queueing_instance(seed, **sizes):
    return parse_instance(generate_queueing_document(seed, **sizes), "test")


def list_validation_instances(preset, instance_count, **fields):
    return list(mar_gym.make_world(preset, **fields).samplers["validation"].episodes(instance_count))


@pytest.mark.parametrize("solver", ["exact", "scipy", "cvxpy"])
@pytest.mark.parametrize("name", QUEUEING_ANSWERS)
def test_solve_proves_known_optimum(name, solver):
    solution = solve(mar_gym.load_instance(get_known_instance_path(name)), solver)
    assert solution.mean_cost_ms == pytest.approx(QUEUEING_ANSWERS[name]["optim"], abs=1e-6)
    assert solution.status == "optimal"


@pytest.mark.parametrize(("max_slots", "max_requests", "max_ecs"), [(1, 4, 2), (3, 2, 2)])
def test_solvers_match_brute_force_and_bounds_are_valid(max_slots, max_requests, max_ecs):
    for seed in range(20):
        document = generate_queueing_document(seed, max_slots=max_slots, max_requests=max_requests, max_ecs=max_ecs)
        expected_ms, instance = QueueingOracle(document).compute_min_mean_cost(), parse_instance(document, "test")
        for solver in "exact", "scipy":
            solution = solve(instance, solver)
            assert (solution.mean_cost_ms, solution.status) == (pytest.approx(expected_ms, abs=1e-6), "optimal"), seed
        search = solve(instance, "search")
        assert search.lower_bound_ms - 1e-6 <= expected_ms <= search.mean_cost_ms + 1e-6, seed


@pytest.mark.parametrize("options", [{"split": False}, {"mobility": False}])
def test_exact_solver_matches_full_milp_with_options(options):
    for seed in range(10):
        instance = generate_queueing_instance(seed, max_slots=2, max_requests=3, max_ecs=3)
        expected, actual = (solve(instance, solver, **options) for solver in ("cvxpy", "exact"))
        assert (actual.mean_cost_ms, actual.status) == (pytest.approx(expected.mean_cost_ms, abs=1e-6), "optimal"), seed


def test_reduced_costs_bound_every_feasible_plan():
    for seed in range(15):
        problem = Problem.from_instance(generate_queueing_instance(seed, max_slots=1, max_requests=3, max_ecs=2))
        if problem.slot_structure is not None:
            problem = problem.select_slot(0, problem.costs)
        ec_count, relaxation = len(problem.units), relax_slot(problem)
        relaxations = relaxation, relax_assignment(problem, relaxation, relaxation.bound_ms + 100, 10_000)
        for actions in map(np.array, itertools.product(range(ec_count**2 + 1), repeat=len(problem.objects))):
            used_units = np.bincount(np.ravel(np.divmod(actions[actions < ec_count**2], ec_count)), minlength=ec_count)
            if (used_units <= problem.units).all() and not problem.compute_cache_overflow_mask(actions).any():
                for tested in relaxations:
                    bound_ms = tested.bound_ms + tested.reduced_costs.evaluate_actions(actions).max()
                    assert bound_ms <= problem.compute_total_cost(actions) + 1e-6, seed


def test_priced_costs_add_the_price_of_each_slots_busy_time():
    problem, rng = (
        Problem.from_instance(*list_validation_instances("sessions-queueing", 1, slots=3)),
        np.random.default_rng(0),
    )
    actions, busy_price = rng.integers(37, size=len(problem.objects)), rng.random((3, problem.resource_count))
    expected_ms = problem.costs.evaluate_actions(actions).sum() + (busy_price * problem.compute_busy_ms(actions)).sum()
    assert add_busy_prices(problem, busy_price).evaluate_actions(actions).sum() == pytest.approx(expected_ms)


def test_plans_are_close_to_lower_bound_on_single_slot_preset():
    instances = list_validation_instances("queueing", 8)
    solutions = [solve(instance) for instance in instances]
    assert np.mean([solution.mean_cost_ms - solution.lower_bound_ms for solution in solutions]) < 0.055
    quick_ms = [run_exact_solver(Problem.from_instance(item), SolverOptions(quick=True)).total_ms for item in instances]
    assert np.mean(quick_ms) / 60 < np.mean([solution.mean_cost_ms for solution in solutions]) + 0.04
    assert solve(instances[0]).actions.tolist() == solutions[0].actions.tolist()


def test_plan_is_close_to_lower_bound_with_sessions_and_outages():
    (instance,) = list_validation_instances("sessions-queueing", 1, slots=8, failure_rate=0.05)
    solution = solve(instance)
    assert instance.sessions.down.any()
    assert 0 < solution.mean_cost_ms - solution.lower_bound_ms < 0.15


@pytest.mark.parametrize("solver", ["exact", "search", "scipy", "cvxpy"])
@pytest.mark.parametrize("limit_s", [1e-4, 0.1])
@pytest.mark.parametrize("slot_count", [1, 2])
def test_solve_returns_balanced_plan_and_valid_bound_at_time_limit(solver, limit_s, slot_count):
    (instance,) = list_validation_instances("queueing", 1, slots=slot_count)
    solution = solve(instance, solver, time_limit_s=limit_s)
    assert solution.status == "feasible"
    assert 0 < solution.lower_bound_ms < solution.mean_cost_ms < 25


def test_estimate_episode_count_is_lower_with_queueing():
    queueing, linear = (mar_gym.make_world(name).samplers["test"] for name in ("queueing", "paper"))
    assert 10 * estimate_episode_count(queueing, 30, 1, 10**6) < estimate_episode_count(linear, 30, 1, 10**6)
