"""The input features of a `SessionNetwork`, and their normalization constants."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mar_gym.agents.base import Context
from mar_gym.agents.common.demand_statistics import DemandStatistics
from mar_gym.agents.common.marginal_costs import compute_location_regrets
from mar_gym.agents.controllers.slot_statistics import compute_slot_loads, stack_prices
from mar_gym.common.arrays import Array
from mar_gym.problem.costs import Costs
from mar_gym.problem.instance import Instance
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices, relax_slot
from mar_gym.solvers.multi_slot.shortest_paths import compute_bellman_backup
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import Problem

REQUEST_FEATURE_COUNT, EC_FEATURE_COUNT = 9, 6
HEURISTIC_HORIZONS = 1.0, 4.0, 16.0  # Each heuristic assumes that a request is constant for this many slots.
_HORIZON_DECAY = 0.5  # With n later slots, the cost-to-go has the weight 1 - _HORIZON_DECAY**n.
_PRICE_PRECISION = 0.02
_PRICING_SAMPLE_SIZE = 40_000  # requests from which the mean prices with queueing are estimated


class NormalizationConstants(NamedTuple):
    """The normalization constants of a scenario. The field names are checkpoint keys."""

    price_ms: Array  # [M] the mean unit price
    scale_ms: Array  # [1] the mean of a next-best EC's regret and the cost of a migration, which divides all costs
    busy_price: Array = np.empty(0)  # [E] the mean price of each resource's busy time, where E is 0 without queueing

    @classmethod
    def from_context(cls, context: Context) -> NormalizationConstants:
        """Estimate the constants from the sampler of `context`."""
        assert context.demand is not None
        statistics = DemandStatistics.from_context(context)
        migration_ms = context.demand.objective.migration_ms + context.network.between_ms.mean()
        if matrix := context.demand.objective.migration_matrix:
            migration_ms = np.mean(matrix)
        scale_ms = (statistics.scale_ms + migration_ms) / 2
        if not context.dimensions.has_queueing:
            return cls(statistics.prices[0] * statistics.scale_ms, scale_ms)
        episodes = context.demand.episodes(max(_PRICING_SAMPLE_SIZE // context.demand.episode_requests, 1))
        prices = np.ma.concatenate([_compute_standalone_prices(Problem.from_instance(episode)) for episode in episodes])
        price_ms, busy_price = np.hsplit(prices.mean(axis=0).filled(0), [context.network.edge_clouds])
        return cls(price_ms, scale_ms, busy_price)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> NormalizationConstants:
        """Return the constants among the `arrays` of a checkpoint."""
        return cls(**{key: arrays[key] for key in cls._fields if key in arrays})

    def to_arrays(self) -> dict[str, Array]:
        """Return the non-empty constants under their checkpoint keys."""
        return {key: array for key, array in self._asdict().items() if array.size}


class SessionTimeline(NamedTuple):
    """The session ages and slot boundaries of R requests in T slots, which are independent of the actions."""

    age: Array  # [R]
    slots_left: Array  # [R]
    has_moved: Array  # [R] whether the source differs from that in the previous slot
    starts: Array  # [T + 1] the first row of each slot
    units: Array  # [T, M]


class SessionInputs(NamedTuple):
    """The input tensors of R requests."""

    request_type: Tensor  # [R]
    features: Tensor  # [R, features]
    heuristics: Tensor  # [R, heuristics, M² + 1] estimates of the cost-to-go, which the model combines linearly
    horizon_weight: Tensor  # [R, 1] 0 in the last slot

    @classmethod
    def from_instance(
        cls, instance: Instance, timeline: SessionTimeline, constants: NormalizationConstants
    ) -> SessionInputs:
        """Compute the inputs from `timeline`, `constants` and `instance`, whose costs must exclude migration."""
        costs, price_ms, price_deviation_ms = _forecast_priced_costs(Problem.from_instance(instance), constants)
        scale_ms = constants.scale_ms.item()
        regrets_ms = compute_location_regrets(add_prices(costs, price_ms, price_ms))[:2, :, :-1]
        current_ms, move_change_ms, move_probability = _compute_move_statistics(instance)
        delays_ms = current_ms - current_ms.min(axis=1, keepdims=True), 2 * move_change_ms
        per_ec_ms = np.hstack([*regrets_ms, price_deviation_ms, *delays_ms], dtype=np.float32)
        is_down = (timeline.units == 0).repeat(np.diff(timeline.starts), axis=0)
        request_features = _compute_request_features(instance, timeline, move_probability, scale_ms)
        features = np.column_stack([*request_features, np.arcsinh(per_ec_ms / scale_ms), is_down]).astype(np.float32)

        values_ms = add_prices(costs.to_table(), price_ms, price_ms)
        values_ms -= values_ms.min(axis=1, keepdims=True)
        heuristics = [np.arcsinh(values_ms.astype(np.float32) / scale_ms)]
        for horizon in HEURISTIC_HORIZONS:
            heuristics.append(compute_bellman_backup(horizon * values_ms, instance.migration_costs) / scale_ms)
        request_type = instance.requests.request_type
        return cls(
            torch.tensor(np.zeros(len(features), np.int64) if request_type is None else request_type),
            torch.from_numpy(features),
            torch.from_numpy(np.stack(heuristics, axis=1, dtype=np.float32)),
            torch.from_numpy(1 - _HORIZON_DECAY ** (timeline.slots_left[:, None] - 1)).float(),
        )


def _compute_standalone_prices(problem: Problem) -> np.ma.MaskedArray:
    """Return the [T, M + E] prices of the units and busy times of each slot of `problem`, relaxed without migration."""
    slot_problems = [problem]
    if (slots := problem.slot_structure) is not None:
        slot_rows = enumerate(slots.list_slot_rows())
        slot_problems = [problem.select_slot(t, problem.costs.select_rows(rows)) for t, rows in slot_rows]
    relaxations = [relax_slot(slot_problem, _PRICE_PRECISION) for slot_problem in slot_problems]
    unit_ms = np.array([relaxation.unit_price_ms for relaxation in relaxations])
    busy_price = problem.queueing and np.array([relaxation.busy_price for relaxation in relaxations])
    return stack_prices(problem.units_by_slot, unit_ms, busy_price)


def _forecast_priced_costs(problem: Problem, constants: NormalizationConstants) -> tuple[Costs, Array, Array]:
    """Forecast the prices after each slot of `problem`, from the slot's prices and the mean prices in `constants`.

    Return the costs with the priced busy times, the [R, M] unit prices, and the [R, M] deviation from the mean of what
    one function of each request pays at each EC in its slot.
    """
    ec_count, slot = len(problem.units), problem.slot_indices
    mean_price = np.concatenate([constants.price_ms, constants.busy_price])
    prices = _compute_standalone_prices(problem)
    deviation = np.where(prices.mask, 0, prices.data - mean_price)
    unit_ms, busy_price = np.hsplit(mean_price + deviation / 2, [ec_count])  # Prices revert to the mean over time.
    deviation_ms = deviation[slot, :ec_count]
    if (times := problem.queueing) is not None:
        mcycles = np.c_[times.compute_mcycles, times.storage_mcycles]
        service_ms = mcycles @ np.stack([times.compute_ms_per_mcycle, times.storage_ms_per_mcycle]) / 2
        deviation_ms += deviation[slot, ec_count : 2 * ec_count] * service_ms
    return add_busy_prices(problem, busy_price), unit_ms[slot], deviation_ms


def _compute_move_statistics(instance: Instance) -> tuple[Array, Array, Array]:
    """Return the [R, M] delays in ms from the requests of `instance` to each EC, and two statistics of the next move.

    These are the [R, M] expected change of the delays, and the [R] probability that the user moves.
    """
    requests, to_ec_ms = instance.requests, instance.network.to_ec_ms
    sums = (requests.mobility.moves @ np.column_stack([to_ec_ms, np.ones(len(to_ec_ms))]))[requests.pattern]
    current_ms = to_ec_ms[requests.source]
    return current_ms, sums[:, :-1] - sums[:, -1:] * current_ms, sums[:, -1]


def _compute_request_features(
    instance: Instance, timeline: SessionTimeline, move_probability: Array, scale_ms: float
) -> tuple[Array, ...]:
    costs = instance.costs
    load = compute_slot_loads(instance, timeline.starts, timeline.units).repeat(np.diff(timeline.starts))
    time = np.log1p(timeline.age) / 2, 1 / (1 + timeline.age), 2 / timeline.slots_left
    mobility = timeline.has_moved, 2 * move_probability
    sizes_ms = 2 * instance.migration_costs.objects_ms, costs.compute_ms.std(axis=1), costs.storage_ms.std(axis=1)
    return np.minimum(4 * load - 3, 3), *time, *mobility, *(np.arcsinh(size_ms / scale_ms) for size_ms in sizes_ms)
