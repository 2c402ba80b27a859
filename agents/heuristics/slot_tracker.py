"""Detection of slot boundaries, for online agents that reset their state in each slot."""

from mar_gym.common.arrays import Array
from mar_gym.simulator.observation_schema import Observations


class SlotTracker:
    """A tracker of the current slot of each episode in a batch."""

    def __init__(self) -> None:
        self._requests_left: Array | None = None

    def detect_new_slots(self, observations: Observations) -> Array | None:
        """Return a [B] boolean mask of the episodes in `observations` that entered a new slot since the last call.

        Return None if no episode entered a new slot.
        """
        previous, self._requests_left = self._requests_left, observations["requests_left"].copy()
        if previous is None or "slots_left" not in observations:
            return None
        # `slots_left` need not change between the slots of a `Placer`.
        is_new = (previous == 1) & (self._requests_left > 0)
        return is_new if is_new.any() else None
