"""The entry point of all solvers, which also verifies their plans in the simulator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.single import SingleSimulator
from mar_gym.solvers.milp.backends import Backend, make_cvxpy_backend, solve_with_scipy
from mar_gym.solvers.milp.formulation import Milp
from mar_gym.solvers.milp.restricted_milp import solve_milp
from mar_gym.solvers.multi_slot.hindsight import solve_multi_slot_problem
from mar_gym.solvers.problem import Plan, Problem, SolverBugError, SolverOptions, check_cost_limit, compute_tolerance_ms
from mar_gym.solvers.single_slot.exact import run_exact_solver
from mar_gym.solvers.single_slot.search import build_greedy_plan, compute_relaxation, run_search_solver

SOLVERS = ("exact", "search", "scipy", "cvxpy")
_MAX_MILP_COLUMNS = 2_000_000

type SolverFunction = Callable[[Problem, SolverOptions], Plan]


@dataclass(frozen=True)
class Solution:
    """A feasible plan and a lower bound on the optimum.

    Attributes:
        actions: [R] the action of each request. Action M² is the cloud.
        cached_objects: The objects that each EC caches in the last slot.
        mean_delay_ms: The plan's mean delay per request, without extra costs, or NaN if `verify` was False.
        lower_bound_ms: A lower bound on the `mean_cost_ms` of any plan.
        status: "optimal" if optimality is proven, and "feasible" otherwise.
        mean_cost_ms: The plan's mean cost per request, including the `extra_costs_ms` of its actions.
    """

    actions: Array
    cached_objects: list[list[int]]
    mean_delay_ms: float
    lower_bound_ms: float
    status: Literal["optimal", "feasible"]
    mean_cost_ms: float = math.nan


def solve(
    instance: Instance,
    solver: str = "exact",
    *,
    time_limit_s: float | None = None,
    seed: int = 0,
    split: bool = True,
    mobility: bool = True,
    extra_costs_ms: ArrayLike | None = None,
    quick: bool = False,
    verify: bool = True,
) -> Solution:
    """Return the plan of minimum total cost, or the best plan that the solver finds within its limit.

    Args:
        instance: The episode to solve.
        solver: "exact", "search", "scipy", "cvxpy" or "cvxpy:NAME".
        time_limit_s: The time limit. If None, the solver stops after a fixed amount of work, so the result is
            reproducible.
        seed: The seed of the randomized search.
        split: If False, both functions of a request share one EC, and the bound applies only to such plans.
        mobility: If False, plan and report costs as if no user moved.
        extra_costs_ms: [R, M² + 1] costs that are added to those of each request and action, such as a cost-to-go.
            They may be negative, and `inf` forbids an action other than the cloud. The solution's `mean_cost_ms`,
            `lower_bound_ms` and `status` then refer to the sum of both costs.
        quick: If True, `exact` and `search` shorten their search, and return a near-optimal plan where a proof would
            be slow. This suits a controller, which solves every slot.
        verify: If False, skip the replay of the plan in the simulator, which takes about as long as solving one slot.
            The solution is the same, except that its `mean_delay_ms` is NaN.

    Raises:
        InputError: If an argument is invalid, or `instance` exceeds a limit of the solver.
    """
    solver_function = check_solver(solver, time_limit_s)
    if seed < 0:
        raise InputError(f"seed must be >= 0, got {seed}")
    options = SolverOptions(seed, None if time_limit_s is None else monotonic() + time_limit_s, quick)
    instance = instance.validate() if mobility else instance.validate().to_stationary()
    check_cost_limit(instance)
    problem = Problem.from_instance(instance, split)
    if extra_costs_ms is not None:
        extra_costs_ms = _validate_extra_costs(extra_costs_ms, instance)
        problem = replace(problem, costs=problem.costs.add_cost_table(extra_costs_ms))
    plan = solver_function(problem, options)
    actions, total_ms, delay_ms = plan.actions.astype(np.int64), plan.total_ms, math.nan
    if verify:
        extra_ms = 0.0 if extra_costs_ms is None else float(extra_costs_ms[np.arange(len(actions)), actions].sum())
        total_ms, delay_ms = _replay_plan(instance, plan, extra_ms, solver)
    return Solution(
        actions,
        cached_objects=problem.list_final_cached_objects(actions),
        mean_delay_ms=delay_ms / len(actions),
        lower_bound_ms=(total_ms if plan.is_optimal else plan.bound_ms) / len(actions),
        status="optimal" if plan.is_optimal else "feasible",
        mean_cost_ms=total_ms / len(actions),
    )


def check_solver(solver: str, time_limit_s: float | None = None) -> SolverFunction:
    """Validate a solver's name and time limit, and return the function that implements it.

    Args:
        solver: "exact", "search", "scipy", "cvxpy" or "cvxpy:NAME".
        time_limit_s: The time limit in seconds, or None.

    Raises:
        InputError: If `solver` is unknown or not installed, or `time_limit_s` is not positive and finite.
    """
    if time_limit_s is not None and not 0 < time_limit_s < math.inf:
        raise InputError(f"the time limit (time_limit_s) must be a finite number of seconds > 0, got {time_limit_s}")
    match solver.split(":", 1):
        case ["exact"]:
            return partial(_dispatch_solver_by_slot_count, run_exact_solver, close_gap=True)
        case ["search"]:
            return partial(_dispatch_solver_by_slot_count, run_search_solver)
        case ["scipy"]:
            return partial(_solve_full_milp, solve_with_scipy)
        case ["cvxpy", *name]:
            return partial(_solve_full_milp, make_cvxpy_backend(name[0] if name else "HIGHS"))
    raise InputError(f"unknown solver {solver!r}: {format_suggestion(solver, SOLVERS)}")


def build_full_milp(problem: Problem) -> Milp:
    """Build the MILP of `problem` with a column for each action that has a finite cost."""
    column_count = len(problem.objects) * len(problem.units) ** 2
    limits.check_limit("requests × actions for scipy or cvxpy (use exact or search)", column_count, _MAX_MILP_COLUMNS)
    return Milp.from_candidates(problem, *np.nonzero(np.isfinite(problem.costs.to_table())))


def _validate_extra_costs(extra_costs_ms: ArrayLike, instance: Instance) -> Array:
    """Return `extra_costs_ms` as a float array. Raise `InputError` unless it is a valid table for `instance`."""
    try:
        table_ms = np.asarray(extra_costs_ms)
    except (TypeError, ValueError, RuntimeError) as error:  # torch raises for a tensor that requires a gradient.
        raise InputError(f"extra_costs_ms must be convertible to a NumPy array: {error}") from None
    if table_ms.dtype.kind not in "iuf":
        raise InputError(f"extra_costs_ms must contain real numbers, got dtype {table_ms.dtype}")
    if table_ms.shape != (shape := (len(instance.requests), instance.network.cloud_action + 1)):
        raise InputError(f"extra_costs_ms must have the shape (requests, M² + 1) = {shape}, got {table_ms.shape}")
    table_ms = table_ms.astype(float, copy=False)
    is_valid = np.abs(table_ms) <= limits.MAX_MAGNITUDE
    is_valid[:, :-1] |= table_ms[:, :-1] == np.inf
    if not is_valid.all():
        row, action = np.argwhere(~is_valid)[0]
        cause = ": the cloud cannot be forbidden, since it keeps every instance feasible"
        raise InputError(
            f"extra_costs_ms[{row}, {action}] must be in [{-limits.MAX_MAGNITUDE:g}, {limits.MAX_MAGNITUDE:g}], or inf "
            f"for an edge action, got {table_ms[row, action]}{cause if table_ms[row, action] == np.inf else ''}"
        )
    return table_ms


def _dispatch_solver_by_slot_count(
    solve_slot: SolverFunction, problem: Problem, options: SolverOptions, close_gap: bool = False
) -> Plan:
    if problem.slot_structure is None:
        return solve_slot(problem, options)
    return solve_multi_slot_problem(problem, options, close_gap and not options.quick)


def _solve_full_milp(backend: Backend, problem: Problem, options: SolverOptions) -> Plan:
    milp, fallback = build_full_milp(problem), None
    if problem.queueing is not None:  # Tangents around the busy times of a good plan save rounds of cuts.
        fallback = _dispatch_solver_by_slot_count(_solve_greedily, problem, options.halve_remaining_time())
        milp = milp.add_tangent_cuts(fallback.actions)
    actions, bound_ms = solve_milp(milp, backend, options)
    plan = None if actions is None else problem.make_plan(actions, bound_ms)
    if plan is not None and plan.is_optimal:
        return plan
    # The backend stopped early, possibly without a plan or without a bound.
    fallback = fallback or _dispatch_solver_by_slot_count(_solve_greedily, problem, options)
    if plan is None or fallback.total_ms < plan.total_ms:
        plan = fallback
    return plan._replace(bound_ms=max(bound_ms, fallback.bound_ms))


def _solve_greedily(problem: Problem, options: SolverOptions) -> Plan:
    return build_greedy_plan(problem, compute_relaxation(problem, options))


def _replay_plan(instance: Instance, plan: Plan, extra_ms: float, solver: str) -> tuple[float, float]:
    """Replay `plan` on `instance` in the simulator, and return its total cost, plus `extra_ms`, and its total delay.

    Raise `SolverBugError`, naming `solver`, if an action is infeasible or the total cost or the bound is inconsistent.
    """
    results = run_rollout(SingleSimulator(Episodes.from_instances([instance])), plan.actions.tolist())
    if (results["final_action"].ravel() != plan.actions).any():
        raise SolverBugError(f"solver {solver} returned an infeasible plan: please report this instance")
    total_ms, tolerance_ms = float(results["cost_ms"].sum()) + extra_ms, 10 * compute_tolerance_ms(plan.total_ms)
    if abs(total_ms - plan.total_ms) > tolerance_ms or plan.bound_ms > total_ms + tolerance_ms:
        raise SolverBugError(
            f"solver {solver} reported a total cost of {plan.total_ms} ms and a lower bound of {plan.bound_ms} ms, "
            f"but its plan costs {total_ms} ms in the simulator: please report this instance"
        )
    return total_ms, float(results["delay_ms"].sum())
