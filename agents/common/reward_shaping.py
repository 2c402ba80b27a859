"""Reward shaping with a `FluidModel`, which charges each step for its effect on the rest of the slot."""

from typing import NamedTuple

import numpy as np

from mar_gym.agents.heuristics.fluid_demand import PROCESSOR
from mar_gym.agents.heuristics.fluid_model import FluidModel
from mar_gym.common.arrays import Array
from mar_gym.problem.action_encoding import sum_per_action
from mar_gym.problem.queueing import compute_queueing_ms
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.types import DELAY_UNIT_MS


def compute_migration_regrets(observations: Observations) -> Array:
    """Return the [B, M² + 1] part of the regrets in `observations` with a frame rate that is due to migration."""
    if "move_cloud" not in observations:
        return np.zeros_like(observations["idle_regret"])
    edge_migration = sum_per_action(observations["move_compute"], observations["move_storage"])
    return np.hstack([edge_migration, observations["move_cloud"]])


class ShapingTerms(NamedTuple):
    """The terms, in ms, that shape the regrets of one step of B episodes.

    The shaped regret is the step's regret, minus `request_offset_ms`, plus the increase in `cost_to_go_ms`. The
    increases add up to a constant per slot, and the offset has a mean of about 0 under any policy, so the best policy
    is the same.

    Attributes:
        cost_to_go_ms: [B] the fluid model's cost of the remaining requests, including the current one.
        request_offset_ms: [B] the amount by which the current request's priced regret exceeds the mean priced cost.
        static_regrets_ms: [B, M² + 1] the regrets at constant prices, without migration.
    """

    cost_to_go_ms: Array
    request_offset_ms: Array
    static_regrets_ms: Array

    @classmethod
    def from_model(cls, model: FluidModel, observations: Observations) -> ShapingTerms:
        """Compute the terms for `observations`, which `model.compute_regrets` received last."""
        solution, rate, request_count = (
            model.solution,
            model.demand.router_times.utilization_per_ms,
            observations["requests_left"],
        )
        first_queue, temperature_ms = PROCESSOR * len(model.cache_blocks), model.demand.temperature_ms
        busy_ms, final_ms = model.levels[:, first_queue:], solution.final_busy_ms
        queueing_ms = compute_queueing_ms(final_ms, rate) - compute_queueing_ms(busy_ms, rate)
        supply = np.hstack([model.levels[:, :first_queue], final_ms - busy_ms])
        dual_ms = (
            request_count * solution.mean_cost_ms - (solution.prices * supply).sum(axis=1) + queueing_ms.sum(axis=1)
        )

        regrets_ms = model.compute_constant_price_regrets(observations)
        regrets_ms -= compute_migration_regrets(observations) * DELAY_UNIT_MS
        min_ms = regrets_ms.min(axis=1)
        soft_min_ms = min_ms - temperature_ms * np.log(
            np.exp((min_ms[:, None] - regrets_ms) / temperature_ms).sum(axis=1)
        )
        return cls(
            dual_ms * (request_count > 0), (soft_min_ms - solution.mean_cost_ms) * (request_count > 0), regrets_ms
        )

    def shape_regrets(self, regrets_ms: Array, next_cost_to_go_ms: Array | float) -> Array:
        """Return the [B] shaped `regrets_ms` of the step. `next_cost_to_go_ms` must be 0 at the end of a slot."""
        return np.asarray(regrets_ms - self.request_offset_ms + next_cost_to_go_ms - self.cost_to_go_ms)
