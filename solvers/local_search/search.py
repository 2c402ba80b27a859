"""The improvement of a plan by annealing runs on the actions whose reduced cost is low."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import decode_action
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import Migration
from mar_gym.solvers.local_search.path_annealing import Allocation, CandidateTable, Schedule, anneal_paths
from mar_gym.solvers.problem import Plan, Problem, SlotStructure, SolverOptions

_MAX_STEPS = 1_000_000  # of one run
_STEPS_PER_DEADLINE_CHECK = 5000

type ReducedCostTables = Callable[[], Iterable[Array]]  # yields the [rows, M² + 1] reduced costs of each slot


class AnnealingRun(NamedTuple):
    """The parameters of one annealing run. Costs are multiples of the plan's gap to the bound per request."""

    steps_per_request: int
    initial_temperature: float
    final_temperature: float
    max_reduced_cost: float
    max_candidates: int  # per request


def improve_plan(
    problem: Problem,
    plan: Plan,
    unit_price_ms: Array,
    iter_reduced_costs: ReducedCostTables,
    runs: Iterable[AnnealingRun],
    options: SolverOptions,
) -> Plan:
    """Return a plan that is at least as cheap as `plan`, with the same bound.

    Args:
        problem: A problem of one or several slots.
        plan: A feasible plan.
        unit_price_ms: [T, M] the unit prices that guide the insertions.
        iter_reduced_costs: A function that yields the reduced costs of each slot, which select the candidates.
        runs: The annealing runs. Each starts from the best plan so far.
        options: The seed and the deadline. The first run always starts.
    """
    slots, rng = problem.slot_structure or _create_single_slot_structure(problem), np.random.default_rng(options.seed)
    for run in runs:
        if plan.is_optimal:
            break
        gap_ms = (plan.total_ms - plan.bound_ms) / len(plan.actions)
        threshold_ms = min(run.max_reduced_cost, len(plan.actions)) * gap_ms
        request, action = _select_candidates(iter_reduced_costs(), plan.actions, threshold_ms, run.max_candidates)
        candidates = _build_candidate_table(problem, slots, request, action, unit_price_ms)
        selected = np.flatnonzero(action == plan.actions[request])
        for schedule in _split_run(run, gap_ms, len(candidates.movable_rows), options):
            seed = int(rng.integers(2**32))
            best = anneal_paths(candidates, slots, _create_allocation(problem), selected, schedule, seed)
            plan = min(plan, problem.make_plan(action[best], plan.bound_ms), key=lambda plan: plan.total_ms)
            if not options.remaining_s:
                return plan
    return plan


def _split_run(run: AnnealingRun, gap_ms: float, movable_count: int, options: SolverOptions) -> Iterable[Schedule]:
    """Yield the schedules of `run`: one, or with a deadline in `options`, several short ones."""
    step_count = min(run.steps_per_request * movable_count, _MAX_STEPS)
    part_count = min(step_count, 1) if options.deadline is None else -(-step_count // _STEPS_PER_DEADLINE_CHECK)
    for part in range(part_count):
        ratio = run.final_temperature / run.initial_temperature
        start_ms, end_ms = (gap_ms * run.initial_temperature * ratio ** (k / part_count) for k in (part, part + 1))
        yield Schedule(step_count // part_count, start_ms, end_ms)


def _select_candidates(
    reduced_tables: Iterable[Array], actions: Array, threshold_ms: float, max_count: int
) -> tuple[Array, Array]:
    """Return the rows and the actions of the candidates, sorted by row.

    They are `actions`, and each request's `max_count` cheapest actions whose reduced cost is at most `threshold_ms`.
    """
    start, candidates = 0, []
    for reduced_ms in reduced_tables:
        rank = min(max_count, reduced_ms.shape[1]) - 1
        is_candidate = reduced_ms <= np.minimum(np.partition(reduced_ms, rank)[:, rank, None], threshold_ms)
        is_candidate[np.arange(len(reduced_ms)), actions[start : start + len(reduced_ms)]] = True
        row, action = np.nonzero(is_candidate)
        candidates.append((start + row, action))
        start += len(reduced_ms)
    request, action = np.concatenate(candidates, axis=1)
    return request, action


def _build_candidate_table(
    problem: Problem, slots: SlotStructure, request: Array, action: Array, unit_price_ms: Array
) -> CandidateTable:
    """Return the table in which `request[k]` may take `action[k]`, with the [T, M] `unit_price_ms`."""
    starts = np.searchsorted(request, np.arange(len(slots.slot) + 1))
    movable_rows = np.flatnonzero(starts[1:] - starts[:-1] > 1)
    compute, storage = decode_action(action, len(problem.units))
    location_price_ms, slot = np.hstack([unit_price_ms, np.zeros((len(unit_price_ms), 1))]), slots.slot[request]
    if (times := problem.queueing) is None:
        service_times = np.zeros(len(action) + 1, np.int64), np.empty(0, np.int64), np.empty(0), 0.0
    else:
        matrix = times.to_matrix(action, request)
        indices = np.asarray(matrix.indptr, np.int64), np.asarray(matrix.indices, np.int64)
        service_times = *indices, matrix.data, times.utilization_per_ms
    return CandidateTable(
        starts,
        compute,
        storage,
        problem.costs.evaluate_actions(action, request),
        location_price_ms[slot, compute] + location_price_ms[slot, storage],
        *service_times,
        movable_rows,
        np.searchsorted(movable_rows, slots.starts),
    )


def _create_allocation(problem: Problem) -> Allocation:
    """Return the resources of `problem` in each slot before any request is placed."""
    slot_count, ec_count = problem.units_by_slot.shape
    objects, object_kb = problem.objects, problem.object_kb
    if not problem.can_overflow.any():
        objects, object_kb = objects[:, :0], object_kb[:0]
    return Allocation(
        problem.units_by_slot.copy(),
        np.tile(problem.cache_kb, (slot_count, 1)),
        np.zeros((slot_count, len(object_kb), ec_count), np.int32),
        objects.copy(),
        object_kb,
        np.zeros((slot_count, problem.resource_count)),
        np.zeros((slot_count, problem.resource_count)),
    )


def _create_single_slot_structure(problem: Problem) -> SlotStructure:
    """Return the structure of the single-slot `problem`, in which each request is its own session."""
    request_count, location_count = len(problem.objects), len(problem.units) + 1
    migration = Migration(np.zeros((location_count, location_count)), np.zeros(request_count))
    no_rows = np.full(request_count, NONE)
    return SlotStructure(
        np.array([0, request_count]), problem.slot_indices, problem.units[None], no_rows, no_rows, migration
    )
