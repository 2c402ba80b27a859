"""The inputs of a `PriceNetwork` on a network with a frame rate, which describe the solution of a `FluidModel`."""

import numpy as np

from mar_gym.agents.base import Context
from mar_gym.agents.common.demand_statistics import compute_neighbor_weights
from mar_gym.agents.common.features import CACHE_DEMAND_SCALE, PriceInputs, apply_softsign
from mar_gym.agents.heuristics.fluid_demand import PROCESSOR, Choices, FluidDemand, update_choices
from mar_gym.agents.heuristics.fluid_model import CurrentRequests, FluidModel
from mar_gym.agents.heuristics.fluid_prices import FluidSolution
from mar_gym.common.arrays import Array, Index
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.problem.action_encoding import encode_action, get_cloud_action
from mar_gym.problem.service_times import compute_leg_price, get_downlink_row, get_uplink_row
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.types import DELAY_UNIT_MS

_FEATURE_COUNT = 32
_SCALE_PER_TEMPERATURE = 1.6  # so that `queueing` has about the cost scale of `paper`


class QueueingFeatureExtractor:
    """Converts consecutive observations of `context` to `PriceInputs`, whose regrets include the prices of `model`.

    It ignores `statistics`, since `model` estimates an unknown demand from the observations.
    """

    feature_count = _FEATURE_COUNT

    def __init__(self, context: Context, statistics: object = None) -> None:
        self.model = FluidModel(context)
        demand, choices = self.model.demand, Choices.from_demand(self.model.demand)
        self.scale_ms = _SCALE_PER_TEMPERATURE * demand.temperature_ms
        update_choices(demand, self.model.initial_solution.prices[0], choices)
        functions = np.hstack(list(choices.location_probability[:, :-1])).astype(float)
        self.neighbor_weights = compute_neighbor_weights(functions @ functions.T)

    def __call__(self, observations: Observations) -> PriceInputs:
        """Return the inputs for the next batch of `observations`."""
        model, regrets_ms = self.model, self.model.compute_regrets(observations)
        state = model.solution, model.levels, model.requests, observations["requests_left"]
        features = _compute_features(model.demand, *state, regrets_ms / self.scale_ms, 1 / self.scale_ms)
        regret, cloud_regret = regrets_ms[:, :-1] / DELAY_UNIT_MS, regrets_ms[:, -1:] / DELAY_UNIT_MS
        return PriceInputs(features, np.zeros((*features.shape[:2], 3), np.float32), regret, cloud_regret)


@kernel
def _compute_features(
    demand: FluidDemand,
    solution: FluidSolution,
    levels: Array,
    requests: CurrentRequests,
    requests_left: Array,
    regrets: Array,
    scale: float,
) -> Array:
    """Return the [B, M, features] inputs. `regrets` are normalized, and the factor `scale` normalizes a cost in ms."""
    episode_count, ec_count = requests.compute_ms.shape
    features, times = np.empty((episode_count, ec_count, _FEATURE_COUNT), np.float32), demand.router_times
    for b in range(episode_count):
        prices, usage, request_count = solution.prices[b], solution.mean_usage[b], max(requests_left[b], 1)
        min_regret, mean_price, mean_compute_ms, mean_storage_ms = regrets[b].min(), 0.0, 1e-9, 1e-9
        for ec in range(ec_count):
            mean_price += prices[PROCESSOR * ec_count + ec] / ec_count
            mean_compute_ms += requests.compute_ms[b, ec] / ec_count
            mean_storage_ms += requests.storage_ms[b, ec] / ec_count
        cloud_gap = regrets[b, get_cloud_action(ec_count)] - min_regret
        global_features = (
            2 / request_count,
            2 / np.sqrt(request_count),
            np.log(request_count) / 2 - 1.5,
            2 / (1 + cloud_gap / 2),
        )
        for ec in range(ec_count):
            cache, processor = ec_count + ec, PROCESSOR * ec_count + ec
            size_ms, final_ms = demand.typical_usage[processor], solution.final_busy_ms[b, ec]
            response = solution.price_response[b, ec, ec] * scale
            processor_features = (
                apply_softsign(5 * (final_ms * times.utilization_per_ms - 0.7)),
                apply_softsign((final_ms - levels[b, processor]) / size_ms / 2),
                apply_softsign((prices[processor] - mean_price) * size_ms * scale / 2),
                apply_softsign((prices[processor] - mean_price) / (1 + mean_price) * 5),
                2 * solution.retention[b, ec],
                apply_softsign(response * size_ms**2),
                apply_softsign(usage[ec] * ec_count - 2),
                apply_softsign(4 * usage[processor] / (usage[ec] * size_ms + 1e-6) - 3),
            )
            compute_ms, storage_ms = requests.compute_ms[b, ec], requests.storage_ms[b, ec]
            compute_regret = storage_regret = np.inf
            for other_ec in range(ec_count):
                compute_regret = min(compute_regret, regrets[b, encode_action(ec, other_ec, ec_count)])
                storage_regret = min(storage_regret, regrets[b, encode_action(other_ec, ec, ec_count)])
            request_features = (
                apply_softsign(3 * (compute_ms / mean_compute_ms - 1)),
                apply_softsign(3 * (storage_ms / mean_storage_ms - 1)),
                apply_softsign(3 * (compute_ms / size_ms - 1)),
                apply_softsign(3 * (storage_ms / size_ms - 1)),
                apply_softsign(response * compute_ms**2),
                apply_softsign(response * storage_ms**2),
                apply_softsign(compute_regret - min_regret),
                apply_softsign(storage_regret - min_regret),
                apply_softsign(regrets[b, encode_action(ec, ec, ec_count)] - min_regret),
                apply_softsign(scale * _price_leg(demand, prices, get_uplink_row(times, requests.source[b], ec))),
                apply_softsign(
                    scale * _price_leg(demand, prices, get_downlink_row(times, requests.destination[b], ec))
                ),
            )
            units, scarcity, blocks = levels[b, ec], 1 / (levels[b, cache] + 1), requests.cache_blocks[b, ec]
            capacity_features = (
                apply_softsign(prices[ec] * scale),
                2 / (1 + max(units - request_count * usage[ec], 0.0) / np.sqrt(units + 1)),
                1.0 * (units == 1),
                1.0 * (units == 2),
                apply_softsign(prices[cache] * scale),
                apply_softsign((request_count * usage[cache] + 1) * scarcity),
                2 * scarcity,
                apply_softsign(2 * blocks * scarcity),
                blocks / CACHE_DEMAND_SCALE,
            )
            for k, value in enumerate(global_features + processor_features + request_features + capacity_features):
                features[b, ec, k] = value
    return features


@inline_kernel
def _price_leg(demand: FluidDemand, prices: Array, row: Index) -> float:
    """Return the sum in ms of `prices` times the service times of the leg `row` of `demand.router_times`."""
    return compute_leg_price(demand.router_times.legs, row, prices[PROCESSOR * len(demand.between_ms) :])
