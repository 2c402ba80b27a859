"""The options of the tuned controllers."""

from typing import override

from mar_gym.agents.common.config import LearnerConfig
from mar_gym.common.schema import NonNegativeFloat, PositiveFloat, PositiveInt


class WeightedConfig(LearnerConfig):
    """The options of `weighted`."""

    weight: NonNegativeFloat | None = None
    """Weight of the migration cost. By default it is tuned on validation episodes."""
    episodes: PositiveInt | None = None
    """Validation episodes to tune on. By default 24, or fewer where solving is slow."""

    @override
    def find_inactive_options(self) -> dict[str, str]:
        return {} if self.weight is None else {"episodes": "where weight is given"}


class LyapunovConfig(LearnerConfig):
    """The options of `lyapunov`."""

    budget_ms: NonNegativeFloat | None = None
    """Migration budget per slot. By default the mean migration cost of `weighted`."""
    v: PositiveFloat | None = None
    """The migration cost has the weight Q / V. By default V is tuned on validation episodes."""
    episodes: PositiveInt | None = None
    """Validation episodes to tune on. By default 24, or fewer where solving is slow."""

    @override
    def find_inactive_options(self) -> dict[str, str]:
        return {} if None in (self.budget_ms, self.v) else {"episodes": "where budget_ms and v are given"}


class LookaheadConfig(LearnerConfig):
    """The options of `lookahead`."""

    trust: NonNegativeFloat | None = None
    """Weight of the cost-to-go. By default it is tuned on validation episodes."""
    episodes: PositiveInt | None = None
    """Training episodes to price, and validation episodes to tune on. By default 24, or fewer where solving is slow."""
