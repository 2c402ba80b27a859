"""The exception that the simulator raises for an action outside the action space."""

import numbers

from mar_gym.common.errors import InputError


class InvalidActionError(InputError):
    """An action of the wrong type, shape or range, given for the batch index `episode`."""

    def __init__(self, message: str, episode: int = 0) -> None:
        super().__init__(message)
        self.episode = episode

    @classmethod
    def from_action(cls, action: object, action_count: int, episode: int = 0) -> InvalidActionError:
        """Return the error for the `action` of `episode`, which is not an integer below `action_count`."""
        fault = "is out of range" if isinstance(action, numbers.Integral) else "has the wrong type"
        return cls(f"action {action!r:.60} {fault}: expected an integer i·M + j from 0 to {action_count - 1}", episode)
