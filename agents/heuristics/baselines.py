"""The rule-based online agents."""

import itertools
from typing import override

import numpy as np

from mar_gym.agents.base import Context, Policy
from mar_gym.common.arrays import Array, argsort_delays
from mar_gym.common.jit import inline_kernel, kernel
from mar_gym.generators.rng import draw_uniforms
from mar_gym.problem.action_encoding import encode_action, sum_per_action
from mar_gym.simulator.observation_schema import Observations

_MAX_LOAD = 0.8  # `util` avoids an EC whose load exceeds this fraction.
_ALTERNATIVE_COUNT = 3  # `util` then considers this many neighboring ECs.
_TIE_TOLERANCE = 1e-11  # Regrets are multiples of ten times this value.


class Rands:
    """An agent that selects a uniformly random action."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for the episodes of `context`, with one random stream for each of `seeds`."""
        steps = itertools.count()
        return lambda observations, masks: (draw_uniforms(seeds, next(steps)) * masks.shape[1]).astype(np.int64)


class Greedy:
    """An agent that selects the valid action of minimum cost. With a frame rate, the cloud is a candidate too."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for the network of `context`. It does not depend on `seeds`."""
        if not context.network.frame_rate_hz:
            return lambda observations, masks: select_min_cost_valid_actions(
                self.compute_edge_scores(observations), masks
            )
        return lambda observations, masks: select_min_cost_valid_actions(
            self.compute_queueing_scores(observations), masks
        )

    def compute_edge_scores(self, observations: Observations) -> Array:
        """Return the [B, M²] values to minimize, for `observations` without a frame rate."""
        return observations["regret"]

    def compute_queueing_scores(self, observations: Observations) -> Array:
        """Return the [B, M² + 1] values to minimize, for `observations` with a frame rate."""
        return np.hstack([self.compute_edge_scores(observations), observations["cloud_regret"]])


class Selfish(Greedy):
    """An agent that acts as `Greedy`, but ignores the queueing delay that it causes other requests."""

    @override
    def compute_queueing_scores(self, observations: Observations) -> Array:
        return np.asarray(observations["idle_regret"] + observations["own_queueing"])


class LoadBlind(Greedy):
    """An agent that acts as `Greedy`, but ignores all queueing delay."""

    @override
    def compute_queueing_scores(self, observations: Observations) -> Array:
        return observations["idle_regret"]


class Always(Greedy):
    """An agent that acts as `Greedy`, but ignores the migration cost."""

    @override
    def compute_edge_scores(self, observations: Observations) -> Array:
        if "move_compute" not in observations:
            return observations["regret"]
        migration = sum_per_action(observations["move_compute"], observations["move_storage"])
        return np.asarray(observations["regret"] - migration)

    @override
    def compute_queueing_scores(self, observations: Observations) -> Array:
        scores = super().compute_queueing_scores(observations)
        if "move_cloud" in observations:
            scores[:, -1:] -= observations["move_cloud"]
        return scores


class Never:
    """An agent that repeats a session's current action if it is a valid edge action, and otherwise acts as `Greedy`."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for `len(seeds)` episodes on the network of `context`."""
        cloud_action, episodes, greedy = (
            context.network.cloud_action,
            np.arange(len(seeds)),
            Greedy().start(context, seeds),
        )

        def select_actions(observations: Observations, masks: Array) -> Array:
            current = observations.get("current", np.full(len(masks), cloud_action))
            can_stay = (current < cloud_action) & masks[episodes, current % cloud_action]
            return np.where(can_stay, current, greedy(observations, masks))

        return select_actions


class Cfs:
    """An agent that places both functions on the nearest EC that has capacity for both."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for the network of `context`. It does not depend on `seeds`."""
        ranked_ecs = argsort_delays(context.network.to_ec_ms)
        return lambda observations, masks: _select_nearest_valid_actions(observations["source"], masks, ranked_ecs)


class Util:
    """An agent that places both functions on the nearest EC or, if that is overloaded, on its least loaded neighbor."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for the network of `context`. It does not depend on `seeds`."""
        network = context.network
        nearest_ec = argsort_delays(network.to_ec_ms)[:, 0]
        neighbors = network.nearest_edge_clouds[:, :_ALTERNATIVE_COUNT].copy()
        return lambda observations, masks: _select_actions_by_load(
            nearest_ec[observations["source"]], observations["free_units"], network.units, neighbors
        )


@kernel
def select_min_cost_valid_actions(regret: Array, masks: Array) -> Array:
    """Return the first valid argmin of each row of `regret`. A column beyond `masks` is the cloud, which is valid."""
    actions = np.zeros(len(masks), np.int64)
    for b in range(len(masks)):
        min_regret = np.inf
        for action in range(regret.shape[1]):
            if (action == masks.shape[1] or masks[b, action]) and regret[b, action] < min_regret - _TIE_TOLERANCE:
                min_regret, actions[b] = regret[b, action], action
    return actions


@kernel
def _select_nearest_valid_actions(source: Array, masks: Array, ranked_ecs: Array) -> Array:
    ec_count, actions = ranked_ecs.shape[1], np.empty(len(source), np.int64)
    for b in range(len(source)):
        selected_ec = ranked_ecs[source[b], 0]
        for rank in range(ec_count):
            ec = ranked_ecs[source[b], rank]
            if masks[b, encode_action(ec, ec, ec_count)]:
                selected_ec = ec
                break
        actions[b] = encode_action(selected_ec, selected_ec, ec_count)
    return actions


@kernel
def _select_actions_by_load(nearest_ecs: Array, free_units: Array, units: Array, neighbors: Array) -> Array:
    actions = np.empty(len(nearest_ecs), np.int64)
    for b, nearest_ec in enumerate(nearest_ecs):
        selected_ec, min_load = nearest_ec, np.inf
        if _compute_unit_utilization(free_units[b, nearest_ec], units[nearest_ec]) > _MAX_LOAD:
            for rank in range(neighbors.shape[1]):
                ec = neighbors[nearest_ec, rank]
                load = _compute_unit_utilization(free_units[b, ec], units[ec])
                if load < min_load:
                    selected_ec, min_load = ec, load
        actions[b] = encode_action(selected_ec, selected_ec, len(units))
    return actions


@inline_kernel
def _compute_unit_utilization(free_units: int, units: int) -> float:
    return (units - free_units) / units if units else 1.0
