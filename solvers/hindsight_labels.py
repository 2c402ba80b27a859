"""The prices and costs-to-go of the hindsight solver, as labels for learned controllers."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.problem.instance import Instance
from mar_gym.problem.slot import Slot, SlotSplitter
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices
from mar_gym.solvers.multi_slot.hindsight import (
    PRICING_STEP_COUNT,
    compute_slot_prices,
    make_hindsight_cost_to_go,
    solve_slot_sequence,
)
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import Problem, SolverOptions, check_cost_limit


class SlotLabels(NamedTuple):
    """One slot of R requests, and its rows of the `HindsightLabels`.

    Attributes:
        slot: The slot as a controller receives it, if the earlier slots took their `actions`.
        actions: [R] the actions that minimize the cost of `slot` plus `cost_to_go_ms`.
        cost_to_go_ms: [R, M² + 1] the costs-to-go.
        priced_cost_ms: [R, M² + 1] the priced costs.
        unit_price_ms: [M] the unit prices.
        busy_price: [E] the prices of busy time, or None without queueing.
    """

    slot: Slot
    actions: Array
    cost_to_go_ms: Array
    priced_cost_ms: Array
    unit_price_ms: Array
    busy_price: Array | None


class HindsightLabels:
    """The prices and costs-to-go of an episode of R requests in T non-empty slots, given all of its future.

    Args:
        instance: An episode of several slots.
        step_count: The number of subgradient steps on the prices. The default is that of `solve`.

    Attributes:
        unit_price_ms: [T, M] the price of one unit of each EC in each slot. It is prohibitive for an EC without units.
        busy_price: [T, E] the price in ms of 1 ms of busy time at each processor and link, or None without queueing.
        lower_bound_ms: The lower bound that these prices give on the mean cost of any plan.

    Raises:
        InputError: If `instance` is invalid or has one slot, or `step_count` is not a positive integer.
    """

    def __init__(self, instance: Instance, step_count: int = PRICING_STEP_COUNT) -> None:
        if not isinstance(instance, Instance):
            raise InputError(f"instance must be an Instance, such as one episode, got {type(instance).__name__}")
        if instance.sessions is None:
            raise InputError("instance must have several slots for a cost-to-go, got 1: use a scenario with slots > 1")
        if not isinstance(step_count, int | np.integer) or step_count < 1:
            raise InputError(f"step_count must be an integer >= 1, got {step_count!r}")
        self._instance = instance.validate()
        check_cost_limit(self._instance)
        self._problem = Problem.from_instance(self._instance)
        self._prices = compute_slot_prices(self._problem, SolverOptions(), step_count)
        self.unit_price_ms, self.busy_price = self._prices.unit_ms, self._prices.busy_price
        self.lower_bound_ms = self._prices.bound_ms / len(instance.requests)

    @cached_property
    def priced_cost_ms(self) -> Array:
        """[R, M² + 1] the cost of each action without migration, plus the price of its units and its busy time."""
        price_ms = self.unit_price_ms[self._problem.slot_indices]
        return add_prices(add_busy_prices(self._problem, self.busy_price).to_table(), price_ms, price_ms)

    @cached_property
    def cost_to_go_ms(self) -> Array:
        """[R, M² + 1] the minimum total of `priced_cost_ms` and migration over the session's later requests.

        It depends on each request's action through the next migration, and is 0 for the last request of a session.
        """
        return make_hindsight_cost_to_go(self._problem, self._prices)(slice(None))

    def iter_slots(self) -> Iterator[SlotLabels]:
        """Solve the non-empty slots in order with `cost_to_go_ms`, and yield each with its labels."""
        actions = solve_slot_sequence(self._problem, self.cost_to_go_ms.__getitem__, SolverOptions())
        splitter, previous_actions = SlotSplitter(self._instance), actions[:0]
        for t, rows in enumerate(splitter):
            slot, previous_actions = splitter.build_slot(rows, previous_actions), actions[rows]
            prices = self.unit_price_ms[t], None if self.busy_price is None else self.busy_price[t]
            yield SlotLabels(slot, actions[rows].copy(), self.cost_to_go_ms[rows], self.priced_cost_ms[rows], *prices)
