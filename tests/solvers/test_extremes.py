"""The solvers are correct up to the documented limits, and a violated bound raises `SolverBugError`."""

import os
import random
import subprocess
import sys

import pytest
from oracle import CostOracle, generate_cost_document

from mar_gym import InputError, make_world
from mar_gym.benchmarks import evaluate
from mar_gym.common.limits import MAX_MAGNITUDE
from mar_gym.problem.instance_io import parse_instance
from mar_gym.solvers import solve
from mar_gym.solvers.problem import SolverBugError


@pytest.mark.parametrize("seed", range(30))
def test_solvers_agree_with_brute_force_at_large_values(seed):
    rng, document = random.Random(seed), generate_cost_document(seed, 3, 3, 2)
    value = rng.choice([1e6, 1e8, MAX_MAGNITUDE])
    changes = {
        "late_penalty_ms": value,
        "links": [[a, b, rng.choice([delay_ms, value])] for a, b, delay_ms in document["links"]],
        "cloud": document["cloud"] | {"penalty_ms": value},
        "migration": {"ms": value, "ms_per_mb": 0},
    }
    document |= dict(rng.sample(sorted(changes.items()), 2))
    for request in document["requests"]:
        request.setdefault("deadline_ms", 30)
    expected_ms, instance = CostOracle(document).compute_min_mean_cost(), parse_instance(document, "test")
    assert solve(instance).mean_cost_ms == pytest.approx(expected_ms, rel=1e-10)
    for solver in "search", "scipy":
        solution = solve(instance, solver)
        assert solution.lower_bound_ms * (1 - 1e-10) <= expected_ms <= solution.mean_cost_ms * (1 + 1e-10)


@pytest.mark.parametrize("field", ["late_penalty_ms", "link_ms", "migration_ms", "cloud_penalty_ms"])
def test_optimum_bounds_controller_cost_at_max_magnitude(field):
    world = make_world("sessions", requests=3, slots=3, deadline_ms=30, **{field: MAX_MAGNITUDE})
    evaluation = evaluate(["optim", "myopic"], world, episodes=3)
    assert evaluation["optim"]["mean_cost_ms"] <= evaluation["myopic"]["mean_cost_ms"] * (1 + 1e-12)


def test_solve_rejects_placement_cost_above_limit():
    with pytest.raises(InputError, match="maximum placement cost"):
        solve(make_world(compute_mcycles=1e6, cloud_ghz=1e-6).instance())


def test_cost_below_lower_bound_raises_solver_bug_error():
    inputs = evaluate(["greedy"], make_world(requests=3), episodes=2).agent_results[0].metric_inputs
    with pytest.raises(SolverBugError, match="below the solver's lower bound"):
        inputs.compute_gap_ms(inputs.optimum.bound_ms + 100)
    assert not issubclass(SolverBugError, InputError)


def test_exact_solver_matches_scipy_with_jit_disabled():
    fields = {"edge_clouds": 2, "requests": 3, "units": 3}
    code = f"import mar_gym; print(mar_gym.solvers.solve(mar_gym.make_world(**{fields}).instance()).mean_cost_ms)"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert float(output) == pytest.approx(solve(make_world(**fields).instance(), "scipy").mean_cost_ms)
