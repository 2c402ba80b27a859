"""Statistics of the demand on a network. They are a price policy's only prior information about that network."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mar_gym.agents.base import Context
from mar_gym.agents.common.marginal_costs import compute_location_regrets, compute_unit_values
from mar_gym.agents.heuristics.pricing import compute_supply, draw_demand_sample, update_prices
from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel
from mar_gym.problem.costs import Costs
from mar_gym.scenarios.builder import build_default_sampler
from mar_gym.solvers.prices import add_prices

DEMAND_TEMPERATURE = 0.5  # The normalized softmax temperature with which functions select a location.
MAX_PRICE_SHIFT = 4.0  # Normalized.
_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC = 512, 40
_CURVE_POINT_COUNT = 256
_LEAKAGE = 0.02  # The fraction of an EC's demand that vanishes. Without it, a shift of all prices has no effect.
_SINKHORN_ITERATIONS = 60
_MIN_PROBABILITY = 1e-4  # Spread over all locations, so that each can substitute for any other.
# The checkpoint key of each field of `DemandStatistics`, after the prefix "outlook.".
_STORED_KEYS = "scale_ms", "prices", "use", "lots", "alternatives", "traits", "curves", "response"


class DemandStatistics(NamedTuple):
    """Statistics of M ECs and the cloud, which has the last index. Prices are in units of `scale_ms`.

    Attributes:
        scale_ms: [1] the typical regret of computing on one of a request's next-best ECs.
        prices: [2, M] the initial price of a unit and of a cache block.
        unit_usage: [M + 1] the mean number of units that a request uses at each location.
        cache_usage: [M] the mean number of cache blocks that a request uses at each EC.
        substitution: [M + 1, M + 1] the distribution of the alternative locations of each location's functions.
        function_fractions: [M, 3] the fractions of an EC's functions that compute, are colocated, and select it again.
        shift_curves: [M, points] the shift of one EC's price alone that results in a given unit usage there.
        price_response: [M, M] the first-order shift of all prices if an EC has one unit less per request.
    """

    scale_ms: Array
    prices: Array
    unit_usage: Array
    cache_usage: Array
    substitution: Array
    function_fractions: Array
    shift_curves: Array
    price_response: Array

    @classmethod
    def from_context(cls, context: Context) -> DemandStatistics:
        """Estimate the statistics from the sampler of `context`, or from the default demand if it has none."""
        sampler = context.demand or build_default_sampler(context.network, context.dimensions.max_slot_requests)
        network, request_count = sampler.network, float(np.mean(sampler.demand.request_count_range))
        sample = draw_demand_sample(sampler, max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_EC * network.edge_clouds))
        supply = compute_supply(network, network.units, np.ones(network.edge_clouds))
        unit_ms, block_ms = prices_ms = np.zeros(supply.shape)
        update_prices(sample, round(request_count), 0, supply, prices_ms)
        costs = add_prices(sample.costs, unit_ms, unit_ms + block_ms * sample.cache_demand[:, None])
        regrets_ms = compute_location_regrets(costs)
        # The scale must be large enough for the maximum shift to cancel the mean unit price.
        mean_price_ms = unit_ms @ network.units / max(network.units.sum(), 1)
        min_scale_ms = max(0.05 * sample.cost_scale_ms, mean_price_ms / MAX_PRICE_SHIFT)
        scale_ms = max(_estimate_regret_scale_ms(regrets_ms[0], network.units), min_scale_ms)

        # [2, R, M + 1] the probability of each location for the compute and the storage function of each request.
        temperature_ms = DEMAND_TEMPERATURE * scale_ms
        choices = softmax(-regrets_ms[:2] / temperature_ms, axis=2) + _MIN_PROBABILITY / (network.edge_clouds + 1)
        capacity = np.r_[network.units + 1e-3, np.inf] / request_count
        choices = _reweight_choices_to_capacity(choices, capacity, np.r_[unit_ms, 0] / scale_ms)
        functions = choices.reshape(-1, choices.shape[2])
        substitution = functions.T @ functions / functions.sum(axis=0)[:, None]
        compute_usage, storage_usage = choices.mean(axis=1)
        usage = compute_usage + storage_usage
        colocated = (choices * np.exp(-(regrets_ms[2] - regrets_ms[:2]) / temperature_ms)).sum(axis=0).mean(axis=0)
        fractions = np.column_stack([compute_usage / usage, colocated / usage, substitution.diagonal()])[:-1]
        cache_usage = (sample.cache_demand @ choices[1] / len(sample.cache_demand))[:-1]
        prices = np.where(network.units > 0, prices_ms, 0) / scale_ms
        response = _compute_price_response(usage[:-1] * (1 + fractions[:, 1]), substitution[:-1, :-1], prices[0])
        curves = _compute_shift_curves(costs, scale_ms)
        return cls(np.array([scale_ms]), prices, usage, cache_usage, substitution, fractions, curves, response)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> DemandStatistics | None:
        """Return the statistics among the `arrays` of a checkpoint, or None if it stores none."""
        return cls(*(arrays[f"outlook.{key}"] for key in _STORED_KEYS)) if "outlook.prices" in arrays else None

    def to_arrays(self) -> dict[str, Array]:
        """Return the statistics under their checkpoint keys."""
        return {f"outlook.{key}": array for key, array in zip(_STORED_KEYS, self, strict=True)}

    @property
    def neighbor_weights(self) -> Array:
        """The [M, M] weights of each EC's neighbors, from the `substitution` among the ECs."""
        return compute_neighbor_weights(self.substitution[:-1, :-1])


def compute_neighbor_weights(substitution: Array) -> Array:
    """Return the [M, M] `substitution` with a zero diagonal, normalized so that each row sums to 1."""
    weights = substitution * (1 - np.eye(len(substitution)))
    return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30))


def _estimate_regret_scale_ms(regrets_ms: Array, units: Array) -> float:
    """Return the regret scale in ms, from the `regrets_ms` of each request's second and third best ECs.

    It is the squared mean of their square roots, multiplied by the ratio of mean to maximum nonzero `units`.
    """
    cloud_regret_ms, usable_ec_count = regrets_ms[:, -1:], np.count_nonzero(units)
    if usable_ec_count < 2:
        return float(cloud_regret_ms.mean() / 10)  # The cloud is the only alternative.
    next_best_ms = np.sort(np.minimum(regrets_ms, cloud_regret_ms))[:, 1 : min(usable_ec_count, 3)]
    uniformity = units.sum() / (usable_ec_count * units.max())  # A large EC among small ECs rarely overflows.
    return float(np.sqrt(next_best_ms).mean() ** 2 * uniformity)


def _compute_shift_curves(costs: Costs, scale_ms: float) -> Array:
    request_count = len(costs.cloud_ms)
    usages = np.linspace(0, np.sqrt(2), _CURVE_POINT_COUNT) ** 2
    ranks = np.minimum(usages * request_count, 2 * request_count - 1).astype(np.int64)
    shifts = -np.sort(-compute_unit_values(costs))[:, ranks] / scale_ms
    return np.ascontiguousarray(np.clip(shifts, -MAX_PRICE_SHIFT, MAX_PRICE_SHIFT))


def _compute_price_response(usage: Array, substitution: Array, prices: Array) -> Array:
    """Return the [M, M] regularized inverse of the negated Jacobian of `usage` with respect to `prices`.

    `substitution` gives the off-diagonal terms. A price of 0 implies spare units, so its response is almost 0.
    """
    diagonal = np.diag(1 + _LEAKAGE + _LEAKAGE / (prices**2 + 1e-3))
    jacobian = (usage / DEMAND_TEMPERATURE)[:, None] * (diagonal - substitution)
    return np.linalg.inv(jacobian + 1e-3 * np.eye(len(usage)) / len(usage))


def _reweight_choices_to_capacity(choices: Array, capacity: Array, prices: Array) -> Array:
    """Reweight the probabilities `choices` until they satisfy `capacity`, without shifting `prices` below 0."""
    weights, max_weights = np.ones(len(capacity)), np.exp(np.minimum(prices / DEMAND_TEMPERATURE, 30))
    functions = choices.reshape(-1, len(capacity))
    for _ in range(_SINKHORN_ITERATIONS):
        weights = np.minimum(capacity * choices.shape[1] / (1 / (functions @ weights) @ functions), max_weights)
    return np.asarray(choices * weights / (choices @ weights)[..., None])


@inline_kernel
def get_price_shift(statistics: DemandStatistics, ec: int, usage: float) -> float:
    """Return the price shift in `statistics.shift_curves` at which the EC `ec` has the unit usage `usage`."""
    index = int(np.sqrt(min(max(usage / 2, 0.0), 1.0)) * (_CURVE_POINT_COUNT - 1) + 0.5)
    return float(statistics.shift_curves[ec, index])
