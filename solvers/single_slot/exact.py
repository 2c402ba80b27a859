"""The solver `exact`: a dynamic program, with simulated annealing and restricted MILPs as the fallback."""

import numpy as np

from mar_gym.problem.costs import Costs
from mar_gym.solvers.bounds.unit_relaxation import Relaxation, compute_cost_scale
from mar_gym.solvers.milp.restricted_milp import get_max_matrix_entries, solve_restricted_milp
from mar_gym.solvers.problem import Plan, Problem, SolverOptions, compute_tolerance_ms
from mar_gym.solvers.single_slot.candidates import count_candidates, list_candidates
from mar_gym.solvers.single_slot.dynamic_program import solve_unit_constrained_problem
from mar_gym.solvers.single_slot.search import compute_relaxation, run_search


def run_exact_solver(problem: Problem, options: SolverOptions, relaxation: Relaxation | None = None) -> Plan:
    """Solve the single-slot `problem` within the limits of `options`. `relaxation` is computed if it is None."""
    relaxation = relaxation or compute_relaxation(problem, options)
    bound_ms = relaxation.bound_ms
    if problem.queueing is None:  # The state of the dynamic program has no busy times.
        actions, bound_ms = solve_unit_constrained_problem(
            relaxation, problem.units, compute_cost_scale(problem.costs), options.quick
        )
        if actions is not None and not problem.compute_cache_overflow_mask(actions).any():
            return problem.make_plan(actions, bound_ms)
    plan, relaxation = run_search(problem, relaxation, options)
    plan = plan._replace(bound_ms=max(plan.bound_ms, bound_ms))
    return plan if options.quick else _close_optimality_gap(problem, relaxation, plan, options)


def _close_optimality_gap(problem: Problem, relaxation: Relaxation, plan: Plan, options: SolverOptions) -> Plan:
    """Improve `plan` and its bound with restricted MILPs of `problem`, within the limits of `options`.

    Each MILP contains the actions whose reduced cost in `relaxation` is below a threshold, which increases until no
    excluded action can improve `plan`.
    """
    costs, request_count = relaxation.reduced_costs, len(plan.actions)
    is_symmetric = problem.queueing is None and not problem.can_overflow.any()
    while not plan.is_optimal and options.remaining_s:
        threshold_ms = gap_ms = plan.total_ms - relaxation.bound_ms
        tolerance_ms = compute_tolerance_ms(plan.total_ms)
        if count_candidates(costs, gap_ms + tolerance_ms, is_symmetric) > 4 * request_count:
            # The plan may be far from optimal, so first improve it with fewer candidates.
            ranked_ms = _find_cost_at_rank(costs, 2 * request_count, gap_ms + tolerance_ms, is_symmetric)
            threshold_ms = min(max(ranked_ms, 4 * (plan.bound_ms - relaxation.bound_ms), gap_ms / 64), gap_ms)
        if count_candidates(costs, threshold_ms + tolerance_ms, is_symmetric) > get_max_matrix_entries(
            problem, options
        ):
            break
        request, action, _ = list_candidates(costs, threshold_ms + tolerance_ms, is_symmetric)
        excluded_bound_ms = relaxation.bound_ms + threshold_ms
        plan, is_solved = solve_restricted_milp(problem, plan, request, action, excluded_bound_ms, options)
        if not is_solved or threshold_ms == gap_ms:
            break
    return plan


def _find_cost_at_rank(reduced_costs: Costs, rank: int, threshold_ms: float, is_symmetric: bool) -> float:
    """Return the value at index `rank` of the sorted `reduced_costs` that are at most `threshold_ms`."""
    while threshold_ms > 1e-6 and count_candidates(reduced_costs, threshold_ms / 2, is_symmetric) > rank:
        threshold_ms /= 2
    return float(np.sort(list_candidates(reduced_costs, threshold_ms, is_symmetric).reduced_cost_ms)[rank])
