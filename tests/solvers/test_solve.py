import itertools
from dataclasses import replace

import cvxpy
import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ANSWERS, Oracle, generate_instance, generate_instance_document, get_known_instance_path

import mar_gym
from mar_gym import InputError
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import solve
from mar_gym.solvers.api import build_full_milp
from mar_gym.solvers.bounds import cache_relaxation
from mar_gym.solvers.bounds.unit_relaxation import relax_units
from mar_gym.solvers.estimates import estimate_episode_count
from mar_gym.solvers.milp import restricted_milp
from mar_gym.solvers.milp.backends import make_cvxpy_backend
from mar_gym.solvers.problem import Problem, SolverBugError
from mar_gym.solvers.single_slot import dynamic_program

EXACT_SOLVERS = ["exact", "scipy", "cvxpy", "cvxpy:SCIPY"]
SEEDS = st.integers(0, 10**9)


@pytest.mark.parametrize("solver", [*EXACT_SOLVERS, "search"])
@pytest.mark.parametrize("name", ANSWERS)
def test_solve_reproduces_known_mean_delays(name, solver):
    instance = mar_gym.load_instance(get_known_instance_path(name))
    for key, split in ("optim", True), ("optim-unsplit", False):
        solution = solve(instance, solver, split=split)
        assert solution.mean_delay_ms == pytest.approx(ANSWERS[name][key], abs=1e-6)
        assert solution.status == "optimal" or solver == "search"


@settings(max_examples=30)
@given(SEEDS, st.booleans())
def test_solvers_match_brute_force(seed, split):
    sizes = {"max_requests": 4, "max_ecs": 3}
    expected_ms = Oracle(generate_instance_document(seed, **sizes)).compute_min_mean_delay(split)
    for solver in EXACT_SOLVERS:
        solution = solve(generate_instance(seed, **sizes), solver, split=split)
        assert (solution.mean_delay_ms, solution.status) == (pytest.approx(expected_ms, abs=1e-6), "optimal")


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_exact_solver_matches_full_milp_and_search_bounds_are_valid(first_seed):
    for seed in range(first_seed, first_seed + 100):
        instance = generate_instance(seed, max_requests=14, max_ecs=5)
        reference, exact, search = (solve(instance, solver) for solver in ("scipy", "exact", "search"))
        assert (reference.status, exact.status) == ("optimal", "optimal"), seed
        assert exact.mean_delay_ms == pytest.approx(reference.mean_delay_ms, abs=1e-6), seed
        assert search.lower_bound_ms - 1e-6 <= reference.mean_delay_ms <= search.mean_delay_ms + 1e-6, seed


def test_restricted_milp_matches_dynamic_program(monkeypatch):
    world = mar_gym.make_world(topology="grid:6x6", edge_clouds=9, requests=60, units=13, compute_mcycles=(16, 48))
    instances = list(world.samplers["test"].episodes(5))
    expected = [solve(instance).mean_delay_ms for instance in instances]
    monkeypatch.setattr(dynamic_program, "_MAX_STATES", 0)
    solutions = [solve(instance) for instance in instances]
    assert [solution.mean_delay_ms for solution in solutions] == pytest.approx(expected, abs=1e-7)
    assert {solution.status for solution in solutions} == {"optimal"}


@settings(max_examples=50)
@given(SEEDS)
def test_reduced_costs_exclude_no_optimal_action(seed):
    instance = generate_instance(seed)
    problem, actions = Problem.from_instance(instance), solve(instance, "scipy").actions
    total_ms, relaxation = problem.compute_total_cost(actions), relax_units(problem.costs, problem.units)
    for tested in relaxation, cache_relaxation.relax_assignment(problem, relaxation, total_ms + 1, 100_000):
        assert tested.bound_ms + tested.reduced_costs.evaluate_actions(actions).max() <= total_ms + 1e-6


def test_bound_is_valid_when_knapsacks_exceed_node_limit():
    instance = mar_gym.make_world("tight-cache", requests=300, units=140, cache_mb=40).instance()
    solution, problem = solve(instance, "search"), Problem.from_instance(instance)
    assert relax_units(problem.costs, problem.units).bound_ms / 300 <= solution.lower_bound_ms < solution.mean_delay_ms
    assert solution.status == "feasible"


@settings(max_examples=50)
@given(SEEDS, st.sampled_from(["exact", "search"]))
def test_replayed_plan_reproduces_delay_and_cached_objects(seed, solver):
    instance, document = generate_instance(seed), generate_instance_document(seed)
    solution, oracle = solve(instance, solver), Oracle(document)
    env = gymnasium.make("mar_gym:MarPlacement-v0", instance=instance, allow_cloud=True)
    env.reset()
    assert np.mean([env.step(a)[4]["delay_ms"] for a in solution.actions]) == pytest.approx(solution.mean_delay_ms)
    assert (
        list(map(oracle.apply_action, document["requests"], solution.actions, strict=True)) == solution.actions.tolist()
    )
    assert solution.cached_objects == [sorted(objects) for objects in oracle.cached_objects]


@settings(max_examples=50)
@given(SEEDS, st.integers(1, 3))
def test_optimal_delay_is_non_increasing_in_unit_count(seed, extra_units):
    instance = generate_instance(seed)
    larger = replace(instance, network=replace(instance.network, units=instance.network.units + extra_units))
    assert solve(larger).mean_delay_ms <= solve(instance).mean_delay_ms + 1e-6


@pytest.mark.parametrize("solver", [*EXACT_SOLVERS, "search"])
@pytest.mark.parametrize("limit_s", [1e-4, 0.2])
def test_solve_returns_feasible_plan_and_valid_bound_at_time_limit(solver, limit_s):
    instance = mar_gym.make_world("tight-cache", requests=90, units=42, cache_mb=20).instance()
    solution = solve(instance, solver, time_limit_s=limit_s)
    assert solution.status == "feasible"
    assert 25 < solution.lower_bound_ms < solution.mean_delay_ms
    assert solution.mean_delay_ms == pytest.approx(instance.costs.evaluate_actions(solution.actions).mean())


@pytest.mark.parametrize("solver", ["exact", "search"])
def test_plans_are_reproducible_without_time_limit(solver):
    instance = mar_gym.make_world("tight-cache").instance(1)
    first, second = solve(instance, solver, seed=3), solve(instance, solver, seed=3)
    assert (first.actions.tolist(), first.lower_bound_ms) == (second.actions.tolist(), second.lower_bound_ms)


def test_search_solver_gap_on_metro_is_below_half_a_percent():
    solution = solve(mar_gym.make_world("metro").instance(), "search")
    assert solution.mean_delay_ms < 1.005 * solution.lower_bound_ms


@pytest.mark.parametrize(
    ("scenario", "options", "message"),
    [
        ("paper", {"solver": "exakt"}, "did you mean 'exact'"),
        ("paper", {"solver": "cvxpy:NOSUCH"}, "choose from .*HIGHS"),
        ("paper", {"time_limit_s": -1}, "time limit"),
        ("paper", {"seed": -1}, "seed must be >= 0, got -1"),
        ("metro", {"solver": "scipy"}, "use exact or search"),
    ],
)
def test_solve_rejects_invalid_arguments(scenario, options, message):
    with pytest.raises(InputError, match=message):
        solve(mar_gym.make_world(scenario).instance(), **options)


@pytest.mark.parametrize("seed", [0, 2, 3, 4, 5])  # The full MILP of seed 1 takes half a minute.
def test_cache_bound_lies_between_unit_bound_and_optimum(seed):
    instance = mar_gym.make_world("tight-cache", requests=12, units=6, cache_mb=4).instance(seed)
    optimum, problem = solve(instance, "scipy"), Problem.from_instance(instance)
    unit_relaxation, total_ms = relax_units(problem.costs, problem.units), 12 * optimum.mean_cost_ms
    assert optimum.status == "optimal"
    assert (
        unit_relaxation.bound_ms + 1
        < cache_relaxation.relax_assignment(problem, unit_relaxation, total_ms + 5, 10**6).bound_ms
        <= total_ms + 1e-6
    )


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
def test_exact_solvers_have_1_kb_precision_for_large_objects(solver):
    for seed in range(20):
        document, rng = generate_instance_document(seed, max_requests=4, max_ecs=3), np.random.default_rng(seed)
        document["objects_mb"] = [rng.choice([10_000, 10_000.001, 30_000]) for _ in document["objects_mb"]]
        for ec in document["edge_clouds"]:
            ec["cache_mb"] = rng.choice([20_000, 40_000.001, 60_000])
        solution = solve(parse_instance(document, "test"), solver)
        assert (solution.mean_delay_ms, solution.status) == (
            pytest.approx(Oracle(document).compute_min_mean_delay()),
            "optimal",
        )


@pytest.mark.parametrize(("scenario", "fields"), [("metro", {"cache_mb": 30}), ("sessions", {})])
def test_solve_stops_at_time_limit(scenario, fields, monkeypatch):
    """The mock clock advances 1 s per call. `solve` must return within 100 calls and build no large MILP."""
    clock, sizes, build = itertools.count(), [], restricted_milp.Milp.from_candidates
    for module in "mar_gym.solvers.problem", "mar_gym.solvers.api", "mar_gym.solvers.single_slot.search":
        monkeypatch.setattr(f"{module}.monotonic", lambda: next(clock))
    monkeypatch.setattr(
        restricted_milp.Milp, "from_candidates", lambda *args: sizes.append(len(args[1])) or build(*args)
    )
    solution = solve(mar_gym.make_world(scenario, **fields).instance(), time_limit_s=10)
    assert next(clock) < 100 and max(sizes, default=0) < 200_000
    assert solution.lower_bound_ms < solution.mean_cost_ms


@pytest.mark.parametrize("fault", [{"actions": np.zeros(30, int)}, {"bound_ms": 1e5}, {"total_ms": 1.0}])
def test_invalid_plan_or_bound_raises_solver_bug_error(fault, monkeypatch):
    def make_invalid_plan(problem, options):
        return problem.make_plan(fault.get("actions", np.full(30, 36)), bound_ms=0)._replace(**fault)

    monkeypatch.setattr("mar_gym.solvers.api.run_exact_solver", make_invalid_plan)
    with pytest.raises(SolverBugError):
        solve(mar_gym.make_world().instance())


@pytest.mark.parametrize("limit_s", [None, 1e-9, 5])
def test_cvxpy_failure_raises_input_error_for_any_time_limit(limit_s, monkeypatch):
    def raise_license_error(*args, **options):
        raise cvxpy.SolverError("no licence")

    monkeypatch.setattr(cvxpy.Problem, "solve", raise_license_error)
    with pytest.raises(InputError, match="no licence"):
        solve(mar_gym.make_world().instance(), "cvxpy", time_limit_s=limit_s)


def test_unfinished_cvxpy_solve_returns_dual_bound(monkeypatch):
    monkeypatch.setattr(
        "mar_gym.solvers.milp.backends._build_cvxpy_options", lambda *_: {"scipy_options": {"mip_rel_gap": 0.2}}
    )
    monkeypatch.setattr("mar_gym.solvers.milp.backends._CVXPY_OPTION_NAMES", {})
    milp = build_full_milp(Problem.from_instance(mar_gym.make_world("tight-cache").instance()))
    x, bound_ms = make_cvxpy_backend("SCIPY")(milp, np.inf)
    assert 900 < bound_ms < milp.cost @ x


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("objects", 10**6, "no object 1000000"),
        ("objects", -7, "no object -7"),
        ("pattern", 999, "requests.pattern"),
        ("compute_mcycles", np.nan, "compute_mcycles"),
    ],
)
def test_modified_instance_is_validated_before_use(column, value, message):
    instance = mar_gym.make_world().instance()
    getattr(instance.requests, column)[3] = value
    with pytest.raises(InputError, match=message):
        solve(instance)
    with pytest.raises(InputError, match=message):
        gymnasium.make("mar_gym:MarPlacement-v0", instance=instance)
    with pytest.raises(InputError, match=message):
        mar_gym.benchmarks.evaluate(["greedy"], instances=[instance])


def test_estimate_episode_count_depends_on_object_count_and_is_capped():
    few_objects_sampler, many_objects_sampler = (
        mar_gym.make_world(cache_mb=80, objects_per_request=n).samplers["test"] for n in (4, 40)
    )
    assert (
        estimate_episode_count(few_objects_sampler, 30, 5, 155),
        estimate_episode_count(many_objects_sampler, 30, 5, 155),
    ) == (155, 100)
