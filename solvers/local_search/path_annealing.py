"""Large neighborhood search with simulated annealing, at exact marginal costs.

Each step removes a few competing sessions from a window of slots, and reinserts each one on its shortest path through
its candidate actions. With one slot, each session is a single request.
"""

from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.queueing import compute_queueing_ms
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import get_compute_migration_cost, get_storage_migration_cost
from mar_gym.simulator.allocation import fill_missing_kb, update_allocation
from mar_gym.solvers.problem import SlotStructure

_MAX_REMOVED_SESSIONS, _MAX_WINDOW_SLOTS = 5, 8  # in one step
_EXCLUSION_PROBABILITY = 0.8  # of a step in which the first session may not keep its action
# A large problem exceeds the CPU's caches, so consecutive steps start in the same block of movable rows.
_MAX_UNBLOCKED_ROWS, _BLOCK_ROWS, _BLOCK_STEPS = 4096, 64, 64


class CandidateTable(NamedTuple):
    """K candidate actions. Those of request r have the indices `starts[r]:starts[r + 1]`."""

    starts: Array  # [R + 1]
    compute: Array  # [K] the compute location
    storage: Array  # [K] the storage location
    cost_ms: Array  # [K] the idle cost
    unit_price_ms: Array  # [K] the price of the action's two units
    service_starts: Array  # [K + 1] with the next two arrays, the [K, E] service times in CSR format
    resource: Array
    service_ms: Array
    utilization_per_ms: float
    movable_rows: Array  # the requests that have more than one candidate, in ascending order
    movable_starts: Array  # [T + 1] the first index of each slot in `movable_rows`


class Allocation(NamedTuple):
    """The state of the resources in each of T slots."""

    free_units: Array  # [T, M]
    free_kb: Array  # [T, M]
    reference_counts: Array  # [T, O, M] the number of requests that use each object at each EC
    objects: Array  # [R, K], with K = 0 if no cache can overflow
    object_kb: Array  # [O]
    busy_ms: Array  # [T, E]
    queueing_ms: Array  # [T, E] the total queueing delay at `busy_ms`


class Schedule(NamedTuple):
    """The parameters of `step_count` steps, in which the temperature decays geometrically."""

    step_count: int
    initial_temperature_ms: float
    final_temperature_ms: float


class _Search(NamedTuple):
    candidates: CandidateTable
    slots: SlotStructure
    allocation: Allocation
    selected: Array  # [R] the current candidate of each request
    path_ms: Array  # [K] scratch: the length of the shortest path that ends in each candidate
    parent: Array  # [K] scratch: the previous candidate on that path
    missing_kb: Array  # [M] scratch


@kernel
def anneal_paths(
    candidates: CandidateTable,
    slots: SlotStructure,
    allocation: Allocation,
    selected: Array,
    schedule: Schedule,
    seed: int,
) -> Array:
    """Return the [R] candidate indices of the cheapest feasible plan that the search visits.

    Args:
        candidates: The actions that each request may take. At least one request must be movable.
        slots: The slots and the sessions.
        allocation: The resources without any request. It is modified.
        selected: [R] the candidate indices of a feasible plan. It is overwritten with the last plan of the search.
        schedule: The step count and the temperatures.
        seed: A seed below 2³².
    """
    np.random.seed(seed)  # This seeds numba's generator, and leaves NumPy's unchanged.
    candidate_count, ec_count = len(candidates.cost_ms), slots.units.shape[1]
    path_ms, parent, missing_kb = (
        np.empty(candidate_count),
        np.empty(candidate_count, np.int64),
        np.zeros(ec_count, np.int64),
    )
    search = _Search(candidates, slots, allocation, selected, path_ms, parent, missing_kb)
    for r in range(len(selected)):
        _update_request(search, r, 1)
    accepted, best = selected.copy(), selected.copy()
    # The rows that changed since the best plan. Copying only those keeps the time linear in the request count.
    changed_rows, is_changed, changed_count = selected.copy(), np.zeros(len(selected), np.int64), 0
    first_rows, last_rows = np.empty((2, _MAX_REMOVED_SESSIONS), np.int64)
    temperature_ms, above_best_ms = schedule.initial_temperature_ms, 0.0
    decay = (schedule.final_temperature_ms / temperature_ms) ** (1 / schedule.step_count)
    row_count = len(candidates.movable_rows)
    block_count = 1 if row_count <= _MAX_UNBLOCKED_ROWS else row_count // _BLOCK_ROWS
    for step in range(schedule.step_count):
        temperature_ms *= decay
        block = step // _BLOCK_STEPS % block_count
        start, end = block * row_count // block_count, (block + 1) * row_count // block_count
        r = candidates.movable_rows[start + draw_index(end - start)]
        path_count = _sample_competing_paths(search, r, first_rows, last_rows)
        excluded = selected[r] if np.random.random() < _EXCLUSION_PROBABILITY else NONE
        delta_ms, inserted_count = 0.0, 0
        for k in range(path_count):
            delta_ms += _update_path(search, first_rows[k], last_rows[k], -1)
        price_weight = min(1.5 * np.random.random(), 1.0)
        for k in range(path_count):
            if not _select_shortest_path(search, first_rows[k], last_rows[k], excluded, price_weight):
                delta_ms = np.inf
                break
            delta_ms += _update_path(search, first_rows[k], last_rows[k], 1)
            inserted_count += 1
        if delta_ms > 1e-9 and delta_ms > -temperature_ms * np.log(np.random.random()):
            for k in range(path_count):
                _restore_path(search, first_rows[k], last_rows[k], accepted, k < inserted_count)
            continue
        for k in range(path_count):
            r = first_rows[k]
            while r != slots.following[last_rows[k]]:
                if accepted[r] != selected[r] and not is_changed[r]:
                    changed_rows[changed_count], is_changed[r], changed_count = r, 1, changed_count + 1
                accepted[r], r = selected[r], slots.following[r]
        above_best_ms += delta_ms
        if above_best_ms < -1e-9:
            for k in range(changed_count):
                r = changed_rows[k]
                best[r], is_changed[r] = selected[r], 0
            above_best_ms, changed_count = 0.0, 0
    return best


@inline_kernel
def _sample_competing_paths(search: _Search, r: int, first_rows: Array, last_rows: Array) -> int:
    """Fill `first_rows` and `last_rows` with the ends of random paths of distinct sessions, and return their count.

    The first path contains the movable row `r`. In its slot, each further session uses an EC to which the previously
    sampled session could move.
    """
    candidates, slots = search.candidates, search.slots
    start, end = candidates.movable_starts[slots.slot[r]], candidates.movable_starts[slots.slot[r] + 1]
    first_rows[0], path_count = r, 1
    for _ in range(draw_index(len(first_rows))):
        current = search.selected[r]
        other = candidates.starts[r] + draw_index(candidates.starts[r + 1] - candidates.starts[r] - 1)
        other += other >= current
        is_compute_kept = candidates.compute[other] == candidates.compute[current]
        is_storage_kept = candidates.storage[other] == candidates.storage[current]
        is_storage = is_compute_kept or (not is_storage_kept and np.random.random() < 0.5)
        target = candidates.storage[other] if is_storage else candidates.compute[other]
        for _ in range(2 * slots.units.shape[1]):
            r = candidates.movable_rows[start + draw_index(end - start)]
            if candidates.compute[search.selected[r]] == target or candidates.storage[search.selected[r]] == target:
                break
        is_new = True
        for k in range(path_count):
            is_new &= first_rows[k] != r
        if is_new:
            first_rows[path_count], path_count = r, path_count + 1
    window_slots = 1 + draw_index(min(len(slots.units), _MAX_WINDOW_SLOTS))
    earlier_slots = draw_index(window_slots)
    for k in range(path_count):
        last_rows[k] = _follow_session(slots.following, first_rows[k], window_slots - 1 - earlier_slots)
        first_rows[k] = _follow_session(slots.previous, first_rows[k], earlier_slots)
    return path_count


@inline_kernel
def _follow_session(links: Array, r: int, max_steps: int) -> int:
    """Return the row that is `max_steps` of `links` away from row `r`, or the last row before NONE."""
    for _ in range(max_steps):
        if links[r] != NONE:
            r = links[r]
    return r


@inline_kernel
def draw_index(size: int) -> int:
    """Return a uniform random integer in [0, `size`)."""
    return int(np.random.random() * size)


@inline_kernel
def _select_shortest_path(search: _Search, first_row: int, last_row: int, excluded: int, price_weight: float) -> bool:
    """Select the feasible candidates of least marginal cost from `first_row` to `last_row`, and return if they exist.

    The costs include `price_weight` × the unit prices. The candidate `excluded` is not selected.
    """
    candidates, slots, allocation, selected, path_ms, parent, missing_kb = search
    r, start, end = first_row, 0, 0  # The previous request's candidates have the indices `start:end`.
    if slots.previous[r] != NONE:
        start, end = selected[slots.previous[r]], selected[slots.previous[r]] + 1
        path_ms[start] = 0.0
    while r != slots.following[last_row]:
        t = slots.slot[r]
        if allocation.objects.shape[1]:
            fill_missing_kb(allocation.reference_counts[t], allocation.objects[r], allocation.object_kb, missing_kb)
        for k in range(candidates.starts[r], candidates.starts[r + 1]):
            i, j, path_ms[k] = candidates.compute[k], candidates.storage[k], np.inf
            if k == excluded:
                continue
            if i < len(missing_kb):
                has_units = min(allocation.free_units[t, i], allocation.free_units[t, j]) > (i == j)
                if not has_units or missing_kb[j] > allocation.free_kb[t, j]:
                    continue
            cost_ms = candidates.cost_ms[k] + price_weight * candidates.unit_price_ms[k]
            if start < end:
                arrival_ms, parent[k] = _find_cheapest_arrival(search, start, end, r, k)
                cost_ms += arrival_ms
            path_ms[k] = cost_ms + _compute_queueing_change(search, t, k, 1, False)
        start, end, r = candidates.starts[r], candidates.starts[r + 1], slots.following[r]
    length_ms, k = _find_cheapest_arrival(search, start, end, r, NONE if r == NONE else selected[r])
    if length_ms == np.inf:
        return False
    r = last_row
    while r != slots.previous[first_row]:
        selected[r], k, r = k, parent[k], slots.previous[r]
    return True


@inline_kernel
def _find_cheapest_arrival(search: _Search, start: int, end: int, r: int, target: int) -> tuple[float, int]:
    """Return the minimum over the candidates `start:end` of the path length plus the migration, and its index.

    The migration is that of request `r` to the candidate `target`, or 0 if `r` is NONE.
    """
    min_ms, best = np.inf, start
    for k in range(start, end):
        length_ms = search.path_ms[k]
        if length_ms < min_ms:
            length_ms += 0.0 if r == NONE else _compute_migration_cost(search, r, k, target)
            if length_ms < min_ms:
                min_ms, best = length_ms, k
    return min_ms, best


@inline_kernel
def _compute_migration_cost(search: _Search, r: int, source: int, target: int) -> float:
    """Return the cost of moving request `r` from the locations of the candidate `source` to those of `target`."""
    migration, compute, storage = search.slots.migration, search.candidates.compute, search.candidates.storage
    compute_ms = get_compute_migration_cost(migration, compute[source], compute[target])
    return compute_ms + get_storage_migration_cost(migration, r, storage[source], storage[target])


@inline_kernel
def _restore_path(search: _Search, first_row: int, last_row: int, accepted: Array, is_inserted: bool) -> None:
    """Select and insert the `accepted` candidates from `first_row` to `last_row`."""
    r = first_row
    while r != search.slots.following[last_row]:
        if not is_inserted or search.selected[r] != accepted[r]:
            if is_inserted:
                _update_request(search, r, -1)
            search.selected[r] = accepted[r]
            _update_request(search, r, 1)
        r = search.slots.following[r]


@inline_kernel
def _update_path(search: _Search, first_row: int, last_row: int, sign: int) -> float:
    """Insert (`sign` 1) or remove (`sign` -1) the requests from `first_row` to `last_row`. Return the cost change."""
    slots, selected = search.slots, search.selected
    r, end_row, delta_ms = first_row, slots.following[last_row], 0.0
    while r != NONE:
        if slots.previous[r] != NONE:
            delta_ms += sign * _compute_migration_cost(search, r, selected[slots.previous[r]], selected[r])
        if r == end_row:
            break
        delta_ms += _update_request(search, r, sign)
        r = slots.following[r]
    return delta_ms


@inline_kernel
def _update_request(search: _Search, r: int, sign: int) -> float:
    """Allocate (`sign` 1) or release (`sign` -1) the resources of request `r`, and return the change of the cost."""
    free_units, free_kb, reference_counts, objects, object_kb, _, _ = search.allocation
    t, k = search.slots.slot[r], search.selected[r]
    i, j = search.candidates.compute[k], search.candidates.storage[k]
    if i < free_units.shape[1]:
        update_allocation(free_units[t], free_kb[t], reference_counts[t], objects[r], object_kb, i, j, sign)
    return float(sign * search.candidates.cost_ms[k] + _compute_queueing_change(search, t, k, sign, True))


@inline_kernel
def _compute_queueing_change(search: _Search, t: Index, k: int, sign: int, is_applied: bool) -> float:
    """Return the change of the queueing delay in slot `t` from adding `sign` × the service times of candidate `k`."""
    candidates, allocation, t, delta_ms = search.candidates, search.allocation, np.uint64(t), 0.0
    for entry in range(np.uint64(candidates.service_starts[k]), np.uint64(candidates.service_starts[k + 1])):
        resource = np.uint64(candidates.resource[entry])
        busy_ms = allocation.busy_ms[t, resource] + sign * candidates.service_ms[entry]
        queueing_ms = compute_queueing_ms(busy_ms, candidates.utilization_per_ms)
        delta_ms += queueing_ms - allocation.queueing_ms[t, resource]
        if is_applied:
            allocation.busy_ms[t, resource], allocation.queueing_ms[t, resource] = busy_ms, queueing_ms
    return delta_ms
