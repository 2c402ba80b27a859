"""The values of one session at constant prices, by finite-horizon value iteration under the true movement model."""

from dataclasses import dataclass, replace

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.generators.next_slot import compute_pattern_transitions
from mar_gym.generators.random_walk import RandomWalkUsers
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.costs import Costs
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices
from mar_gym.solvers.multi_slot.hindsight import compute_slot_prices
from mar_gym.solvers.multi_slot.shortest_paths import compute_bellman_backup
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import Problem, SolverOptions

_MAX_HORIZON, _MAX_GROUPS = 8, 16
_TARGET_VALUES, _MAX_VALUES = 10_000_000, 200_000_000  # entries of a table; the target limits the group count
_TRAINING_REQUESTS, _MAX_TRAINING_EPISODES, _PRICING_STEPS = 8000, 6, 80


@dataclass(frozen=True)
class ValueTables:
    """The values of a session by horizon h ≤ H in slots, by group of similar workloads, by pattern and by action.

    `cost_to_go_ms[h, g, p]` is the exact expectation of `value_ms[h, g, q]` over the pattern q that follows p, where a
    session that ends has the value 0.
    """

    value_ms: Array  # [H + 1, G, P, M² + 1] by the previous action, up to a constant
    cost_to_go_ms: Array  # [H + 1, G, P, M² + 1] by the current action
    group_features: Array  # [G, 4] the `_extract_features` of one session of each group
    feature_scale: Array  # [4]
    unit_price_ms: Array  # [M]
    busy_price: Array | None  # [E] with queueing

    @classmethod
    def from_sampler(cls, sampler: Sampler) -> ValueTables:
        """Compute the tables of `sampler`, with the groups and the mean hindsight prices of a few training episodes."""
        assert isinstance(sampler.demand.users, RandomWalkUsers)
        transitions = compute_pattern_transitions(sampler.demand.users)
        horizon, pattern_count = min(_MAX_HORIZON, sampler.demand.slot_count), transitions.shape[0]
        action_count = sampler.network.cloud_action + 1
        group_values = (horizon + 1) * pattern_count * action_count
        limits.check_limit("online_bound: horizons × mobility patterns × actions", group_values, _MAX_VALUES)

        episode_count = min(max(_TRAINING_REQUESTS // sampler.episode_requests, 1), _MAX_TRAINING_EPISODES)
        episodes = replace(sampler, split="train").episodes(episode_count)
        features = _extract_features(episodes.instance)
        scale = np.maximum(features.std(axis=0), 1e-6)
        rows = _select_distant_rows(features / scale, min(max(_TARGET_VALUES // group_values, 1), _MAX_GROUPS))
        value_ms, cost_to_go_ms = np.zeros((2, horizon + 1, len(rows), pattern_count, action_count))
        tables = cls(value_ms, cost_to_go_ms, features[rows], scale, *_compute_mean_prices(episodes))
        for group, row in enumerate(rows):
            copies = episodes.instance.requests.select_rows(np.full(pattern_count, row))
            requests = replace(copies, pattern=np.arange(pattern_count), moved_to=None)
            instance = Instance(sampler.network, requests, sampler.delay_model, objective=sampler.objective)
            problem = Problem.from_instance(instance)
            priced_ms = exclude_unavailable_actions(tables.add_mean_prices(problem, 1).to_table(), problem.units)
            for h in range(1, horizon + 1):
                backup_ms = compute_bellman_backup(priced_ms + cost_to_go_ms[h - 1, group], instance.migration_costs)
                value_ms[h, group] = backup_ms - backup_ms.min(axis=1, keepdims=True)
                cost_to_go_ms[h, group] = transitions @ value_ms[h, group]
        return tables

    def add_mean_prices(self, problem: Problem, weight: float) -> Costs:
        """Return the costs of the single-slot `problem` plus `weight` times the mean prices of its resources."""
        costs = add_busy_prices(problem, None if self.busy_price is None else weight * self.busy_price)
        return add_prices(costs, weight * self.unit_price_ms, weight * self.unit_price_ms)

    def find_groups(self, instance: Instance) -> Array:
        """Return the nearest group of each request of `instance`. All requests of a session have the same group."""
        differences = (_extract_features(instance)[:, None] - self.group_features) / self.feature_scale
        return np.asarray(np.abs(differences).sum(axis=2).argmin(axis=1))

    def get_values(self, horizon: int, group: Array, pattern: Array) -> Array:
        """Return the [R, M² + 1] `value_ms` of the sessions with `group` and `pattern`, for `horizon` slots."""
        return np.asarray(self.value_ms[min(horizon, _MAX_HORIZON), group, pattern])

    def get_costs_to_go(self, horizon: int, group: Array, pattern: Array) -> Array:
        """Return the [R, M² + 1] `cost_to_go_ms` of the sessions with `group` and `pattern`, for `horizon` slots."""
        return np.asarray(self.cost_to_go_ms[min(horizon, _MAX_HORIZON), group, pattern])


def exclude_unavailable_actions(table_ms: Array, units: Array) -> Array:
    """Return the [R, M² + 1] `table_ms` with an infinite cost for each action on an EC that has no `units`."""
    price_ms = np.where(units > 0, 0, np.inf)
    return add_prices(table_ms, price_ms, price_ms)


def _extract_features(instance: Instance) -> Array:
    """Return the [R, 4] type index, compute work, storage work and object migration cost of `instance.requests`."""
    requests = instance.requests
    types = np.zeros(len(requests)) if requests.request_type is None else requests.request_type
    objects_ms = instance.migration_costs.objects_ms
    return np.column_stack([types, requests.compute_mcycles, requests.storage_mcycles, objects_ms])


def _select_distant_rows(points: Array, max_count: int) -> list[int]:
    """Return the indices of up to `max_count` distinct `points` by farthest-point sampling, from the most central."""
    rows = [int(np.abs(points - points.mean(axis=0)).sum(axis=1).argmin())]
    distance = np.full(len(points), np.inf)
    while len(rows) < max_count:
        distance = np.minimum(distance, np.abs(points - points[rows[-1]]).sum(axis=1))
        if not distance.any():
            break
        rows.append(int(distance.argmax()))
    return rows


def _compute_mean_prices(episodes: Episodes) -> tuple[Array, Array | None]:
    """Return the mean hindsight prices in `episodes`: [M] of the available units, and [E] of busy time or None."""
    problems = [Problem.from_instance(instance) for instance in episodes]
    prices = [compute_slot_prices(problem, SolverOptions(), _PRICING_STEPS) for problem in problems]
    is_available = np.concatenate([problem.units_by_slot > 0 for problem in problems])
    total_ms = np.concatenate([price.unit_ms for price in prices]).sum(axis=0, where=is_available)
    busy_prices = [price.busy_price for price in prices if price.busy_price is not None]
    busy_price = np.concatenate(busy_prices).mean(axis=0) if busy_prices else None
    return total_ms / np.maximum(is_available.sum(axis=0), 1), busy_price
