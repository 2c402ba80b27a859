"""The zero-mean penalties that cancel the benefit of hindsight (Brown, Smith and Sun, Operations Research 58, 2010).

The penalty of a request's action is the expected value of its session in the next slot, minus the actual value. A
value is the minimum cost of the session's later requests, at the prices of the next slot's relaxation. Those prices
depend on the placement of all sessions, which is taken from a *reference controller* rather than from the agent.

Any value function gives a valid bound if the expectation is unbiased, so the constants affect only its tightness.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.generators.next_slot import NextSlotModel, SlotSamples
from mar_gym.problem.action_encoding import get_null_action
from mar_gym.problem.costs import Costs
from mar_gym.problem.instance import Instance
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import Migration
from mar_gym.solvers.bounds.queueing_relaxation import relax_slot
from mar_gym.solvers.multi_slot.shortest_paths import compute_bellman_backup
from mar_gym.solvers.online_bound.value_tables import ValueTables, exclude_unavailable_actions
from mar_gym.solvers.problem import Problem, SolverOptions
from mar_gym.solvers.single_slot.exact import run_exact_solver

_SAMPLE_COUNT = 24  # samples of each slot
_PRICE_PRECISION = 0.02
_PERSISTENCE_SLOTS = 1.0  # A price's deviation from its mean is assumed to last for this many more slots.
_HORIZON_DECAY = 0.6  # With n later slots, the persistence has the weight 1 - _HORIZON_DECAY**n.
_CORRECTION_WEIGHT = 0.7  # of the difference between the values at a slot's prices and at the mean prices


class _ReferenceSlot(NamedTuple):
    """The reference controller's problem in one sample of a slot, with R requests."""

    problem: Problem  # Its costs include the migration and the cost-to-go, and are divided by `cost_divisor`.
    cost_divisor: float
    migration: Migration
    migration_ms: Array  # [R, M² + 1] from the reference controller's previous actions
    table_value_ms: Array  # [R, M² + 1] at the mean prices
    previous: Array  # [R] see `SlotSamples`

    def compute_values(self) -> Array:
        """Return the [R, M² + 1] value of each request by its previous action, at the prices of `problem`."""
        reduced_ms = relax_slot(self.problem, _PRICE_PRECISION).reduced_costs.to_table()
        action_value_ms = self.cost_divisor * reduced_ms - self.migration_ms
        return compute_bellman_backup(exclude_unavailable_actions(action_value_ms, self.problem.units), self.migration)


@dataclass(frozen=True)
class PenaltyModel:
    """The penalties of the episode `instance`, whose true dynamics are `dynamics`."""

    instance: Instance
    dynamics: NextSlotModel
    tables: ValueTables

    def compute_penalties(self) -> Array:
        """Return the [R, M² + 1] penalties in ms. They are 0 for the actions of the reference controller.

        For any actions that do not depend on later slots, the mean penalty per request has the expectation 0.
        """
        instance, dynamics, slot_count = self.instance, self.dynamics, self.instance.slot_count
        penalty_ms = np.zeros((len(instance.requests), instance.network.cloud_action + 1))
        groups, actions = self.tables.find_groups(instance), np.empty(0, np.int64)
        for slot in np.setdiff1d(dynamics.sessions.slot, slot_count - 1).tolist():
            rows, horizon = dynamics.get_slot_rows(slot), slot_count - 1 - slot
            [reference] = self._iter_reference_slots(dynamics.get_actual_slot(slot), actions, horizon + 1)
            actions = run_exact_solver(reference.problem, SolverOptions(quick=True)).actions
            # The tables are a control variate: their expectation is exact, and only the correction is sampled.
            expected_ms = self.tables.get_costs_to_go(horizon, groups[rows], instance.requests.pattern[rows])
            expected_ms += self._average_values(dynamics.draw_next_slots(slot, _SAMPLE_COUNT), actions, horizon)[1]
            slot_ms = expected_ms - self._average_values(dynamics.get_actual_slot(slot + 1), actions, horizon).sum(0)
            slot_ms -= np.take_along_axis(slot_ms, actions[:, None], axis=1)
            # An episode's score is divided by its request count, which depends on later slots. The factor replaces
            # that divisor with one that is known in this slot, so that the expectation remains 0.
            penalty_ms[rows] = slot_ms * (len(penalty_ms) / dynamics.predict_request_count(slot))
        return penalty_ms

    def _average_values(self, samples: SlotSamples, previous_actions: Array, horizon: int) -> Array:
        """Return the [2, len(previous_actions), M² + 1] means over `samples` of the table values and their corrections.

        `samples` are the first of `horizon` remaining slots. A session that has ended has the value 0.
        """
        total_ms = np.zeros((2, len(previous_actions), self.instance.network.cloud_action + 1))
        for reference in self._iter_reference_slots(samples, previous_actions, horizon):
            correction_ms = _CORRECTION_WEIGHT * (reference.compute_values() - reference.table_value_ms)
            is_continued = reference.previous != NONE
            total_ms[0, reference.previous[is_continued]] += reference.table_value_ms[is_continued]
            total_ms[1, reference.previous[is_continued]] += correction_ms[is_continued]
        return total_ms / max(len(samples.down), 1)

    def _iter_reference_slots(
        self, samples: SlotSamples, previous_actions: Array, horizon: int
    ) -> Iterator[_ReferenceSlot]:
        """Yield the problem of each non-empty sample in `samples`, the first of `horizon` remaining slots.

        `previous_actions` are the reference controller's actions in the previous slot.
        """
        if not len(samples.requests):
            return
        batch = replace(self.instance, requests=samples.requests, sessions=None)
        problem, groups, network = Problem.from_instance(batch), self.tables.find_groups(batch), batch.network
        # The price p is charged as p + persistence × (p − mean price).
        persistence = _PERSISTENCE_SLOTS * (1 - _HORIZON_DECAY ** (horizon - 1))
        costs = self.tables.add_mean_prices(problem, -persistence)
        current = np.r_[previous_actions, get_null_action(network.edge_clouds)][samples.previous]  # NONE is the last.
        migration_costs = Costs.from_delays(batch.migration_costs.compute_cost_parts(current))
        for start, end, down in zip(samples.starts[:-1], samples.starts[1:], samples.down, strict=True):
            if start == end:
                continue
            rows = slice(start, end)
            group, pattern = groups[rows], batch.requests.pattern[rows]
            migration_ms = migration_costs.select_rows(rows).to_table()
            cost_to_go_ms = self.tables.get_costs_to_go(horizon - 1, group, pattern)
            cost_ms = costs.select_rows(rows).to_table() + migration_ms + cost_to_go_ms
            sample_problem = replace(
                problem,
                costs=_convert_table_to_costs(cost_ms / (1 + persistence), network.edge_clouds),
                units=np.minimum(network.units, 2 * (end - start)) * ~down,
                objects=problem.objects[rows],
                queueing=problem.queueing and problem.queueing.select_rows(rows),
            )
            migration = batch.migration_costs._replace(objects_ms=batch.migration_costs.objects_ms[rows])
            table_value_ms = self.tables.get_values(horizon, group, pattern)
            yield _ReferenceSlot(
                sample_problem, 1 + persistence, migration, migration_ms, table_value_ms, samples.previous[rows]
            )


def _convert_table_to_costs(table_ms: Array, ec_count: int) -> Costs:
    """Return the `Costs` on `ec_count` ECs that equal the [R, M² + 1] `table_ms`."""
    zeros = np.zeros((len(table_ms), ec_count))
    return Costs(zeros, np.zeros((1, ec_count, ec_count)), zeros, np.zeros(len(table_ms))).add_cost_table(table_ms)
