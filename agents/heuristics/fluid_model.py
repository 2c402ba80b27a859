"""`FluidModel`, which estimates how much each action adds to the cost of the rest of a slot with queueing."""

from collections import deque
from typing import NamedTuple

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.heuristics.fluid_demand import COMPUTE, PROCESSOR, STORAGE, FluidDemand
from mar_gym.agents.heuristics.fluid_prices import MIN_RETENTION, FluidSolution, NewtonWorkspace, solve_fluid_model
from mar_gym.agents.heuristics.pricing import are_prices_stale, get_cache_block_kb
from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.queueing import FloatOrArray, compute_queueing_ms
from mar_gym.problem.service_times import ServiceTimes, get_downlink_row, get_leg_entries, get_uplink_row
from mar_gym.scenarios.builder import build_default_sampler
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.types import DELAY_UNIT_MS
from mar_gym.solvers.prices import CACHE, UNITS

_COLD_START_SOLVES = 20


class FluidModel:
    """A fluid model of the remaining demand in `context`, which is solved repeatedly during a batch of episodes.

    If `context.demand` is None, the users are spread uniformly over the routers, and their work is that of the
    requests observed so far.

    Attributes:
        demand: The sample of requests that represents the demand.
        initial_solution: The solution for one idle network and the mean number of requests in a slot.
        solution: The latest solution of each episode.
        levels: [B, 3M + D] the latest free units, free cache blocks, and busy times in ms.
        requests: The latest request of each episode.
        cache_blocks: [M] the size of each cache.
    """

    def __init__(self, context: Context) -> None:
        network = context.network
        sampler = context.demand or build_default_sampler(network, context.dimensions.max_slot_requests)
        self.demand = FluidDemand.from_sampler(sampler)
        self.cache_blocks = network.cache_kb / get_cache_block_kb(network)
        self._history = None if context.demand else deque[Array](maxlen=len(self.demand.source))
        self._work = NewtonWorkspace.from_demand(self.demand)
        self.initial_solution = self.solution = FluidSolution.from_demand(self.demand, 1)
        self.levels = np.r_[network.units, self.cache_blocks, self.solution.final_busy_ms[0]][None]
        request_counts = np.array([round(np.mean(sampler.demand.request_count_range))])
        episodes = np.zeros(_COLD_START_SOLVES, np.int64)  # The only episode is solved repeatedly.
        _solve_episodes(self.demand, request_counts, self.levels, self.solution, episodes, self._work)
        self._requests_left = self._priced_at = np.zeros(0, np.int64)

    def compute_regrets(self, observations: Observations) -> Array:
        """Update `solution` for the next batch of `observations`, and return the [B, M² + 1] priced regrets in ms.

        A priced regret is the observed one, plus the amount by which the action raises the cost of later requests.
        """
        rate, requests_left = self.demand.router_times.utilization_per_ms, observations["requests_left"]
        queues = [observations[key] / rate for key in ("utilization", "link_utilization") if key in observations]
        self.levels = np.hstack([observations["free_units"], observations["free_cache"] * self.cache_blocks, *queues])
        self.requests = CurrentRequests(
            observations["source"],
            observations["destination"],
            observations["compute_load"] / rate,
            observations["storage_load"] / rate,
            observations["cache_needed"] * self.cache_blocks,
        )
        stale_episodes = self._find_stale_episodes(requests_left)
        if self._history is None:
            _solve_episodes(self.demand, requests_left, self.levels, self.solution, stale_episodes, self._work)
        else:
            self._solve_with_history(self._history, self.requests, stale_episodes)
        return self._price_regrets(observations, self.solution)

    def compute_constant_price_regrets(self, observations: Observations) -> Array:
        """Return the result of the latest `compute_regrets(observations)`, but as if no action changed a price."""
        retention, response = np.full_like(self.solution.retention, MIN_RETENTION), self.solution.price_response * 0
        return self._price_regrets(observations, self.solution._replace(retention=retention, price_response=response))

    def _price_regrets(self, observations: Observations, solution: FluidSolution) -> Array:
        regrets_ms: Array = np.hstack([observations["regret"], observations["cloud_regret"]]) * DELAY_UNIT_MS
        _add_future_costs(self.demand.router_times, solution, self.levels, self.requests, regrets_ms)
        return regrets_ms

    def _find_stale_episodes(self, requests_left: Array) -> Array:
        """Return the indices of the episodes to solve at `requests_left`, and reset those that begin a slot."""
        if len(requests_left) != len(self._requests_left):
            self.solution = FluidSolution.from_demand(self.demand, len(requests_left))
            self._requests_left, self._priced_at = np.zeros((2, len(requests_left)), np.int64)
        # Unless `requests_left` has decreased, a slot has begun or units were released.
        if (needs_reset := requests_left >= self._requests_left).any():
            self._priced_at[needs_reset] = 0
            for values, initial_values in zip(self.solution, self.initial_solution, strict=True):
                values[needs_reset] = initial_values
        self._requests_left = requests_left.copy()
        stale_episodes = np.flatnonzero(are_prices_stale(requests_left, self._priced_at))
        self._priced_at[stale_episodes] = requests_left[stale_episodes]
        return stale_episodes

    def _solve_with_history(self, history: deque[Array], request: CurrentRequests, episodes: Array) -> None:
        """Append the usage of `request` to `history`, and solve `episodes` with the usages in `history`."""
        usage = np.zeros((len(self.levels), 2, 3, len(self.cache_blocks)), np.float32)
        usage[:, COMPUTE, PROCESSOR], usage[:, STORAGE, PROCESSOR] = request.compute_ms, request.storage_ms
        usage[:, :, UNITS], usage[:, STORAGE, CACHE] = 1, request.cache_blocks.mean(axis=1, keepdims=True)
        history.append(usage.reshape(len(usage), 2, -1))
        usages, columns = np.stack(history, axis=-1), np.arange(len(self.demand.source)) % len(history)
        for b in episodes:
            demand = self.demand._replace(usage=usages[b].take(columns, axis=-1))
            _solve_episodes(demand, self._requests_left, self.levels, self.solution, np.array([b]), self._work)


class CurrentRequests(NamedTuple):
    """The current request of each of B episodes."""

    source: Array  # [B]
    destination: Array  # [B]
    compute_ms: Array  # [B, M] the service time at each processor
    storage_ms: Array  # [B, M]
    cache_blocks: Array  # [B, M]


class _QueueStates(NamedTuple):
    """The E processors and links of one episode, with the fields of the same names in `FluidSolution`."""

    utilization_per_ms: float
    busy_ms: Array
    final_busy_ms: Array
    retention: Array


@kernel
def _solve_episodes(
    demand: FluidDemand,
    requests_left: Array,
    levels: Array,
    solution: FluidSolution,
    episodes: Array,
    work: NewtonWorkspace,
) -> None:
    for b in episodes:
        solve_fluid_model(demand, max(requests_left[b] - 1, 0), levels[b], solution, b, work)


@kernel
def _add_future_costs(
    times: ServiceTimes,
    solution: FluidSolution,
    levels: Array,
    request: CurrentRequests,
    regrets_ms: Array,
) -> None:
    """Add to `regrets_ms` the amount by which each action of `request` raises the cost of the later requests."""
    source, destination, compute_ms, storage_ms, blocks = request
    ec_count, rate = compute_ms.shape[1], times.utilization_per_ms
    compute_part, storage_part, downlink_part = np.empty((3, ec_count + 1))
    for b in range(len(levels)):
        state = _QueueStates(rate, levels[b, PROCESSOR * ec_count :], solution.final_busy_ms[b], solution.retention[b])
        for location in range(ec_count + 1):
            compute_part[location] = _evaluate_leg(times, get_uplink_row(times, source[b], location), state)
            downlink_part[location] = _evaluate_leg(times, get_downlink_row(times, destination[b], location), state)
        regrets_ms[b, get_cloud_action(ec_count)] += compute_part[ec_count] + downlink_part[ec_count]
        for ec in range(ec_count):
            unit_ms = solution.prices[b, ec]
            compute_part[ec] += unit_ms
            downlink_part[ec] += unit_ms + solution.prices[b, CACHE * ec_count + ec] * blocks[b, ec]
            storage_part[ec] = downlink_part[ec] + _evaluate_use(ec, storage_ms[b, ec], state)
        for i in range(ec_count):
            processor_ms = _evaluate_use(i, compute_ms[b, i], state)
            for j in range(ec_count):
                action = encode_action(i, j, ec_count)
                if i == j:
                    pair_ms = downlink_part[j] + _evaluate_use(i, compute_ms[b, i] + storage_ms[b, i], state)
                else:
                    pair_ms = processor_ms + storage_part[j] + _evaluate_leg(times, action, state)
                    pair_ms += solution.price_response[b, i, j] * compute_ms[b, i] * storage_ms[b, j]
                regrets_ms[b, action] += compute_part[i] + pair_ms


@inline_kernel
def _evaluate_leg(times: ServiceTimes, row: Index, state: _QueueStates) -> float:
    """Return the sum of `_evaluate_use` over the links of the leg `row` of `times`."""
    total_ms = 0.0
    for entry in get_leg_entries(times.legs, row):
        total_ms += _evaluate_use(times.legs.resource[entry], times.legs.service_ms[entry], state)
    return total_ms


@inline_kernel
def _evaluate_use(queue: Index, service_ms: float, state: _QueueStates) -> float:
    """Return the increase in the slot's cost if `service_ms` is added to `queue`, minus the immediate increase in `Q`.

    Later requests avoid the queue, so its final busy time and its price increase by only a fraction, the retention.
    """
    rate, busy_ms, final_busy_ms, retention = state
    final_increase_ms = _compute_increase(final_busy_ms[queue], retention[queue] * service_ms, rate) / retention[queue]
    return float(final_increase_ms - _compute_increase(busy_ms[queue], service_ms, rate))


@inline_kernel
def _compute_increase(busy_ms: FloatOrArray, added_ms: FloatOrArray, rate: float) -> float:
    return float(compute_queueing_ms(busy_ms + added_ms, rate) - compute_queueing_ms(busy_ms, rate))
