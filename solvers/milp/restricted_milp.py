"""Functions that solve the full MILP, or a MILP restricted to a subset of candidate actions."""

import math
from functools import partial

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.solvers.milp.backends import Backend, solve_with_highs
from mar_gym.solvers.milp.formulation import Milp
from mar_gym.solvers.problem import Plan, Problem, SolverOptions, compute_tolerance_ms

# Without a time limit, a restricted MILP has these limits on its branch-and-bound nodes and matrix entries.
_MAX_NODES, _MAX_ENTRIES = 2000, 60_000
_MAX_NODES_WITH_CACHES, _MAX_ENTRIES_WITH_CACHES = 100, 3000
_MAX_ENTRIES_MULTI_SLOT = 12_000
_MAX_ENTRIES_WITH_QUEUEING, _MAX_REQUESTS_WITH_QUEUEING = 1500, 32  # With more requests, a proof takes seconds.
# HiGHS checks its time limit rarely, so a MILP must be small enough to presolve within that limit.
_ENTRIES_PER_SECOND, _MAX_ENTRIES_WITH_DEADLINE = 20_000, 5_000_000
_MAX_CUTTING_ROUNDS = 100


def get_max_matrix_entries(problem: Problem, options: SolverOptions) -> float:
    """Return the maximum number of matrix entries of a restricted MILP of `problem`, for `options.deadline`."""
    if problem.queueing is not None:
        default = _MAX_ENTRIES_WITH_QUEUEING if len(problem.objects) <= _MAX_REQUESTS_WITH_QUEUEING else 0
    elif problem.slot_structure is not None:
        default = _MAX_ENTRIES_MULTI_SLOT
    else:
        default = _MAX_ENTRIES_WITH_CACHES if problem.can_overflow.any() else _MAX_ENTRIES
    if options.deadline is None:
        return default
    return min(max(default, _ENTRIES_PER_SECOND * options.remaining_s), _MAX_ENTRIES_WITH_DEADLINE)


def solve_milp(milp: Milp, backend: Backend, options: SolverOptions) -> tuple[Array | None, float]:
    """Solve `milp` with `backend` within the limits of `options`.

    After each solution, cuts exclude its cache overflows or correct its queueing delay, until none is needed.
    Return the best feasible actions, or None if none were found, and a lower bound on the total cost.
    """
    problem, best_actions, best_ms, bound_ms = milp.problem, None, math.inf, -math.inf
    for _ in range(_MAX_CUTTING_ROUNDS):
        x, backend_bound_ms = backend(milp, max(options.remaining_s, 1e-3))
        actions, bound_ms = milp.decode_solution(x), max(bound_ms, backend_bound_ms)
        if x is None or actions is None:
            break
        if problem.compute_cache_overflow_mask(actions).any():
            milp = milp.add_overflow_cuts(actions)
        else:
            if (total_ms := problem.compute_total_cost(actions)) < best_ms:
                best_actions, best_ms = actions, total_ms
            if problem.queueing is None or backend_bound_ms < milp.cost @ x - 2 * compute_tolerance_ms(total_ms):
                break  # No cut is needed, or the backend has reached its limit.
            # The backend has proven that `actions` are optimal, but `x` may violate each cut by its tolerance.
            bound_ms = max(bound_ms, min(float(milp.cost @ milp.encode_plan(actions)), best_ms))
            if best_ms - bound_ms <= compute_tolerance_ms(best_ms):
                break
            milp = milp.add_tangent_cuts(actions)
        if not options.remaining_s:
            break
    return best_actions, bound_ms


def solve_restricted_milp(
    problem: Problem, plan: Plan, request: Array, action: Array, excluded_bound_ms: float, options: SolverOptions
) -> tuple[Plan, bool]:
    """Improve `plan` by solving the MILP of `problem` on its actions and the candidates (`request[k]`, `action[k]`).

    Any plan with another action must cost more than `excluded_bound_ms`. Return the best plan, and whether the
    restricted MILP was solved to optimality within the limits of `options`.
    """
    shape = len(plan.actions), get_cloud_action(len(problem.units)) + 1
    pairs = np.r_[request, np.arange(len(plan.actions))], np.r_[action, plan.actions]
    milp = Milp.from_candidates(problem, *np.unravel_index(np.unique(np.ravel_multi_index(pairs, shape)), shape))
    if milp.matrix_entry_count > get_max_matrix_entries(problem, options):
        return plan, False
    milp = milp.add_tangent_cuts(plan.actions)
    max_nodes = _MAX_NODES_WITH_CACHES if problem.can_overflow.any() else _MAX_NODES
    backend = partial(solve_with_highs, max_nodes=max_nodes, warm_start=milp.encode_plan(plan.actions))
    actions, bound_ms = solve_milp(milp, backend, options)
    if actions is not None and problem.compute_total_cost(actions) < plan.total_ms:
        plan = problem.make_plan(actions, plan.bound_ms)
    is_solved = plan._replace(bound_ms=bound_ms).is_optimal
    return plan._replace(bound_ms=max(plan.bound_ms, min(bound_ms, excluded_bound_ms))), is_solved
