"""The controller `myopic`, which is also `fact` in episodes of several slots."""

from dataclasses import dataclass

from mar_gym.common.arrays import Array
from mar_gym.problem.slot import Slot
from mar_gym.solvers import solve


@dataclass(frozen=True)
class Myopic:
    """A controller that solves each slot optimally and ignores later slots."""

    weight: float = 1.0  # the factor on the migration cost
    mobility: bool = True  # If False, plan as if no user moved.

    def decide(self, slot: Slot) -> Array:
        """Return the optimal action of each request in `slot`, or with queueing, the result of a short search."""
        weighted = slot.weighted(migration=self.weight)
        return solve(weighted, mobility=self.mobility, quick=slot.network.frame_rate_hz > 0, verify=False).actions
