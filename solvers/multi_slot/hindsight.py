"""The offline multi-slot solver: per-slot prices yield a Lagrangian lower bound and the costs-to-go of a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.queueing import compute_queueing_slope
from mar_gym.problem.requests import NONE
from mar_gym.solvers.bounds.queueing_relaxation import (
    MIN_DIRECTION_NORM,
    add_busy_prices,
    compute_tangent_intercept,
    relax_slot,
)
from mar_gym.solvers.bounds.subgradient import AscentConfig, maximize_dual
from mar_gym.solvers.bounds.unit_relaxation import compute_cost_scale
from mar_gym.solvers.local_search.search import AnnealingRun, improve_plan
from mar_gym.solvers.milp.restricted_milp import get_max_matrix_entries, solve_restricted_milp
from mar_gym.solvers.multi_slot.shortest_paths import compute_cost_to_go, find_shortest_paths, iter_prefix_costs
from mar_gym.solvers.problem import Plan, Problem, SlotStructure, SolverOptions, compute_tolerance_ms
from mar_gym.solvers.single_slot.exact import run_exact_solver
from mar_gym.solvers.single_slot.search import build_greedy_plan, compute_relaxation

PRICING_STEP_COUNT = 250
_INITIAL_STEP, _FINAL_STEP = 0.15, 0.003  # as fractions of the cost scale
_INITIAL_BUSY_STEP, _FINAL_BUSY_STEP = 0.01, 0.0002  # as fractions of the excess busy time
_MOMENTUM = 0.85
_ANNEALING_RUN = AnnealingRun(200, 4, 0.6, 20, 24)
_MAX_RUNS, _RESTART_REQUESTS = 8, 400  # A problem with a fraction of this many requests gets several runs.
_MAX_PROOF_COSTS = 1_000_000  # requests × actions; a larger problem gets no proof of optimality

type CostToGo = Callable[[slice], Array]  # maps request rows to their [rows, M² + 1] costs-to-go


class SlotPrices(NamedTuple):
    """The prices of each slot, and the Lagrangian lower bound `bound_ms` at those prices."""

    bound_ms: float
    unit_ms: Array  # [T, M]
    busy_price: Array | None = None  # [T, E] with queueing, the price in ms of 1 ms of each resource's busy time


@dataclass
class _SlotDual:
    """The dual function. Its [T, M + E] argument is each slot's unit prices, followed by its trial busy times."""

    problem: Problem
    options: SolverOptions
    remaining_steps: list[list[float]]  # the step of the unit prices in ms, and of the trial busy times as a fraction

    def split_point(self, point: Array) -> tuple[Array, Array, Array | None]:
        """Return the unit prices, the trial busy times and the prices of busy time at `point`."""
        ec_count, times = len(self.problem.units), self.problem.queueing
        unit_ms, trial_busy_ms = np.ascontiguousarray(point[:, :ec_count]), point[:, ec_count:]
        return unit_ms, trial_busy_ms, times and compute_queueing_slope(trial_busy_ms, times.utilization_per_ms)

    def compute_dual_value(self, point: Array, excess_demand: Array) -> float:
        """Return the dual value at `point`, and write the excess demand for units and busy time to `excess_demand`."""
        problem, slots = self.problem, _get_slot_structure(self.problem)
        unit_ms, trial_busy_ms, busy_price = self.split_point(point)
        paths = find_shortest_paths(add_busy_prices(problem, busy_price), slots, unit_ms, False)
        excess_demand[:, : len(problem.units)] = paths.unit_demand - slots.units
        excess_demand[:, len(problem.units) :] = problem.compute_busy_ms(paths.actions) - trial_busy_ms
        return float(paths.total_ms - (unit_ms * slots.units).sum()) + compute_tangent_intercept(problem, trial_busy_ms)

    def apply_ascent_step(self, point: Array, direction: Array, value_ms: float, best_ms: float) -> bool:
        """Move `point` along `direction`, and return whether to continue. Each slot's unit step is normalized."""
        (unit_step_ms, busy_step), ec_count = self.remaining_steps.pop(0), len(self.problem.units)
        norm = np.sqrt((direction[:, :ec_count] ** 2).sum(axis=1, keepdims=True))
        point[:, :ec_count] += unit_step_ms * direction[:, :ec_count] / np.maximum(norm, MIN_DIRECTION_NORM)
        point[:, ec_count:] += busy_step * direction[:, ec_count:]
        return bool(self.remaining_steps and self.options.remaining_s)


def solve_multi_slot_problem(problem: Problem, options: SolverOptions, close_gap: bool) -> Plan:
    """Return a plan and a bound for the multi-slot `problem`, within the limits of `options`.

    With `close_gap`, a restricted MILP proves optimality if few enough actions could improve the plan.
    """
    prices = compute_slot_prices(problem, options.halve_remaining_time())
    cost_to_go = make_hindsight_cost_to_go(problem, prices)
    plan = problem.make_plan(solve_slot_sequence(problem, cost_to_go, options), prices.bound_ms)
    iter_reduced_costs = partial(_iter_reduced_costs, problem, prices, cost_to_go)
    # The costs-to-go ignore the caches, and count queueing only at its prices. A search across slots corrects that.
    if (problem.queueing is not None or problem.can_overflow.any()) and options.remaining_s:
        runs = [_ANNEALING_RUN] * min(max(_RESTART_REQUESTS // len(plan.actions), 1), _MAX_RUNS)
        plan = improve_plan(problem, plan, prices.unit_ms, iter_reduced_costs, runs, options)
    is_too_large = len(plan.actions) * get_cloud_action(len(problem.units)) > _MAX_PROOF_COSTS
    if plan.is_optimal or not close_gap or is_too_large or not options.remaining_s:
        return plan
    reduced_ms = np.concatenate(list(iter_reduced_costs()))
    request, action = np.nonzero(reduced_ms <= plan.total_ms - plan.bound_ms + compute_tolerance_ms(plan.total_ms))
    if len(request) > get_max_matrix_entries(problem, options):
        return plan
    return solve_restricted_milp(problem, plan, request, action, plan.total_ms, options)[0]


def compute_slot_prices(problem: Problem, options: SolverOptions, step_count: int = PRICING_STEP_COUNT) -> SlotPrices:
    """Optimize the prices of `problem` for `step_count` steps, or until the deadline in `options`.

    The initial prices are those of each slot alone, without migration. Any prices give a valid bound.
    """
    slots, costs, ec_count = _get_slot_structure(problem), problem.costs, len(problem.units)
    point = np.zeros((len(slots.units), ec_count + problem.resource_count))
    for t, rows in enumerate(slots.list_slot_rows()):
        if options.remaining_s:
            relaxation = relax_slot(problem.select_slot(t, costs.select_rows(rows)), 0.01)
            point[t, :ec_count], point[t, ec_count:] = relaxation.unit_price_ms, relaxation.trial_busy_ms
    point[:, :ec_count][slots.units == 0] = _compute_prohibitive_price(problem)
    dual = _SlotDual(problem, options, [])
    scale_ms = compute_cost_scale(add_busy_prices(problem, dual.split_point(point)[2]))
    unit_steps_ms = scale_ms * np.geomspace(_INITIAL_STEP, _FINAL_STEP, step_count)
    busy_steps = np.geomspace(_INITIAL_BUSY_STEP, _FINAL_BUSY_STEP, step_count)
    dual.remaining_steps += np.c_[unit_steps_ms, busy_steps].tolist()
    bound_ms = maximize_dual(
        dual, _SlotDual.compute_dual_value, _SlotDual.apply_ascent_step, point, AscentConfig(_MOMENTUM)
    )
    unit_ms, _, busy_price = dual.split_point(point)
    return SlotPrices(bound_ms, unit_ms, busy_price)


def make_hindsight_cost_to_go(problem: Problem, prices: SlotPrices) -> CostToGo:
    """Return a function that maps request rows of `problem` to their shortest-path costs-to-go at `prices`."""
    slots = _get_slot_structure(problem)
    targets = find_shortest_paths(add_busy_prices(problem, prices.busy_price), slots, prices.unit_ms, True).targets
    return lambda rows: compute_cost_to_go(slots.migration, slots.following[rows], targets)


def solve_slot_sequence(
    problem: Problem,
    cost_to_go: CostToGo,
    options: SolverOptions,
    prices_ms: Array | None = None,
    busy_price: Array | None = None,
) -> Array:
    """Solve the slots of `problem` in order, each with its migration costs and `cost_to_go`, and return the actions.

    After the deadline in `options`, slots are solved greedily. If given, `prices_ms` receives the [T, M] unit prices of
    the slots' relaxations, and `busy_price` their [T, E] prices of busy time.
    """
    slots, actions = _get_slot_structure(problem), np.full(len(problem.objects), NONE)
    options = replace(options, quick=True)
    for t, rows in enumerate(slots.list_slot_rows()):
        migration_ms = slots.migration.compute_cost_parts(slots.get_previous_actions(actions, rows), rows)
        costs = problem.costs.select_rows(rows).add_cost_parts(migration_ms).add_cost_table(cost_to_go(rows))
        slot_problem = problem.select_slot(t, costs)
        if options.remaining_s:
            relaxation = compute_relaxation(slot_problem, options)
            actions[rows] = run_exact_solver(slot_problem, options, relaxation).actions
        else:
            relaxation = relax_slot(slot_problem, 0.1)
            actions[rows] = build_greedy_plan(slot_problem, relaxation).actions
        if prices_ms is not None:
            prices_ms[t] = np.where(slots.units[t] > 0, relaxation.unit_price_ms, _compute_prohibitive_price(problem))
        if busy_price is not None:
            busy_price[t] = relaxation.busy_price
    return actions


def _iter_reduced_costs(problem: Problem, prices: SlotPrices, cost_to_go: CostToGo) -> Iterator[Array]:
    """Yield the [rows, M² + 1] reduced costs of each slot: how much an action lengthens its session's path."""
    slots, costs = _get_slot_structure(problem), add_busy_prices(problem, prices.busy_price)
    for rows, prefix_ms in zip(slots.list_slot_rows(), iter_prefix_costs(costs, slots, prices.unit_ms), strict=True):
        path_ms = prefix_ms + cost_to_go(rows)
        yield path_ms - path_ms.min(axis=1, keepdims=True)


def _get_slot_structure(problem: Problem) -> SlotStructure:
    assert problem.slot_structure is not None
    return problem.slot_structure


def _compute_prohibitive_price(problem: Problem) -> float:
    """Return the price for an EC without units, which exceeds the cost of migrating to the cloud and back."""
    costs, migration = problem.costs, _get_slot_structure(problem).migration
    min_edge_ms = costs.compute_ms.min() + costs.storage_ms.min()  # Extra costs may be negative.
    max_saving_ms = max(costs.cloud_ms.max() - min(min_edge_ms, 0), 0)
    return float(max_saving_ms + 4 * migration.move_ms.max() + 2 * migration.objects_ms.max())
