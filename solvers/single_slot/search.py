"""The solver `search`: a seeded metaheuristic for any problem size and cache size, with a valid lower bound."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

import numpy as np

from mar_gym.solvers.bounds.cache_relaxation import relax_assignment
from mar_gym.solvers.bounds.queueing_relaxation import STEP_COUNT_FACTOR, add_busy_prices, relax_slot
from mar_gym.solvers.bounds.unit_relaxation import Relaxation
from mar_gym.solvers.local_search.search import AnnealingRun, improve_plan
from mar_gym.solvers.problem import Plan, Problem, SolverOptions
from mar_gym.solvers.single_slot.annealing import anneal_plan

_STEPS_PER_REQUEST, _MAX_STEPS = 200, 400_000
_CACHE_RESTARTS, _CACHE_STEPS_PER_REQUEST = 4, 1500  # Full caches create many local minima.
_QUICK_STEP_DIVISOR = 10
_MAX_BOUND_NODES = 6_000_000
_BOUND_NODES_PER_SECOND = 3e7  # a conservative estimate
_QUEUEING_STEPS, _QUICK_QUEUEING_STEPS, _MIN_QUEUEING_STEPS = 500, 70, 16  # of the ascent
_PRICED_ACTIONS_PER_SECOND = 5e7  # a conservative estimate

# The linear greedy plan has a large gap, and the parameters of a run are multiples of the gap.
_BALANCING_RUN = AnnealingRun(30, 0.4, 0.07, 2, 8)
_RUNS = AnnealingRun(100, 3, 0.5, 15, 12), AnnealingRun(1200, 7, 3, 20, 16), AnnealingRun(200, 3, 0.3, 20, 16)
_QUICK_CACHE_RUN = AnnealingRun(150, 2, 0.3, 15, 24)


def run_search_solver(problem: Problem, options: SolverOptions) -> Plan:
    """Solve the single-slot `problem` heuristically, within the limits of `options`."""
    return run_search(problem, compute_relaxation(problem, options), options)[0]


def compute_relaxation(problem: Problem, options: SolverOptions) -> Relaxation:
    """Relax the single-slot `problem`. With queueing, `options.quick` or a close deadline lowers the precision."""
    if problem.queueing is None:
        return relax_slot(problem)
    step_s = len(problem.objects) * len(problem.units) ** 2 / _PRICED_ACTIONS_PER_SECOND
    step_count = min(_QUICK_QUEUEING_STEPS if options.quick else _QUEUEING_STEPS, options.remaining_s / step_s)
    return relax_slot(problem, (STEP_COUNT_FACTOR / max(step_count, _MIN_QUEUEING_STEPS)) ** 2)


def build_greedy_plan(problem: Problem, relaxation: Relaxation | None = None) -> Plan:
    """Assign each request of `problem` its cheapest feasible action at the prices of `relaxation`.

    With queueing, similar requests all choose the same resources, so a short annealing run then balances the load.
    """
    relaxation = relaxation or relax_slot(problem)
    priced = (
        problem if problem.queueing is None else replace(problem, costs=add_busy_prices(problem, relaxation.busy_price))
    )
    actions = anneal_plan(priced, relaxation.unit_price_ms, None, step_count=0, temperature_ms=0.0, seed=0)
    plan = problem.make_plan(actions, relaxation.bound_ms)
    return (
        plan
        if problem.queueing is None
        else _anneal_marginal_costs(problem, relaxation, plan, [_BALANCING_RUN], SolverOptions())
    )


def run_search(problem: Problem, relaxation: Relaxation, options: SolverOptions) -> tuple[Plan, Relaxation]:
    """Improve the greedy plan of `problem` by simulated annealing, within the limits of `options`.

    Return the best plan, and either `relaxation` or a relaxation with a higher bound.
    """
    plan = build_greedy_plan(problem, relaxation)
    if problem.queueing is None:
        plan = _anneal_linear_costs(problem, relaxation, plan, options)
    elif options.remaining_s and (problem.can_overflow.any() or not options.quick):
        runs = [_QUICK_CACHE_RUN] if options.quick else _RUNS
        plan = _anneal_marginal_costs(problem, relaxation, plan, runs, options)
    if problem.can_overflow.any() and not (plan.is_optimal or options.quick) and options.remaining_s:
        max_nodes = int(min(_MAX_BOUND_NODES, options.remaining_s * _BOUND_NODES_PER_SECOND))
        relaxation = relax_assignment(problem, relaxation, plan.total_ms, max_nodes)
    return plan._replace(bound_ms=relaxation.bound_ms), relaxation


def _anneal_marginal_costs(
    problem: Problem, relaxation: Relaxation, plan: Plan, runs: Sequence[AnnealingRun], options: SolverOptions
) -> Plan:
    """Improve `plan` with `runs` on the actions whose reduced cost in `relaxation` is low."""
    reduced_ms = relaxation.reduced_costs.to_table()
    return improve_plan(problem, plan, relaxation.unit_price_ms[None], lambda: [reduced_ms], runs, options)


def _anneal_linear_costs(problem: Problem, relaxation: Relaxation, plan: Plan, options: SolverOptions) -> Plan:
    """Improve `plan` of `problem`, which has no queueing, with annealing runs on all actions."""
    can_overflow, rng, seconds_per_step = problem.can_overflow.any(), np.random.default_rng(options.seed), 0.0
    for run_index, step_count in enumerate(_list_annealing_step_counts(problem, options)):
        if seconds_per_step:
            step_count = int(min(step_count, 0.8 * options.remaining_s / seconds_per_step))
        if plan.is_optimal or not options.remaining_s:
            break
        start_time = monotonic()
        # The gap per request sets the scale of the cost increases that are worth accepting.
        temperature_ms = (plan.total_ms - plan.bound_ms) / len(plan.actions) * (1.0 if can_overflow else 0.5)
        seed = int(rng.integers(2**32))
        actions = anneal_plan(problem, relaxation.unit_price_ms, plan.actions, step_count, temperature_ms, seed)
        plan = problem.make_plan(actions, plan.bound_ms)
        if run_index == 0:
            seconds_per_step = (monotonic() - start_time) / step_count
    return plan


def _list_annealing_step_counts(problem: Problem, options: SolverOptions) -> list[int]:
    """Return the step count of each annealing run for `problem` and `options`. The first is a short timing run."""
    can_overflow = problem.can_overflow.any()
    steps_per_request = _CACHE_STEPS_PER_REQUEST if can_overflow else _STEPS_PER_REQUEST
    step_count = min(len(problem.objects) * steps_per_request, _MAX_STEPS)
    run_count = min(_CACHE_RESTARTS, _MAX_STEPS // step_count) if can_overflow else 1
    if options.quick:
        step_count, run_count = step_count // _QUICK_STEP_DIVISOR, 1
    return [step_count // 20, *[step_count] * run_count]
