"""The options of `lstm-plus` with several slots."""

from typing import override

from mar_gym.agents.common.config import LayerWidth, LearnerConfig
from mar_gym.common.schema import PositiveFloat, PositiveInt, UnitInterval


class SessionLstmConfig(LearnerConfig):
    """The options of `lstm-plus` with several slots."""

    epochs: PositiveInt = 4
    """Total number of epochs. Each collects new episodes."""
    imitation_share: UnitInterval = 0.125
    """Fraction of the epochs, rounded up, that imitate the hindsight optimum. The others run value iteration."""
    rounds: PositiveInt = 14
    """Rounds of data collection and optimization per epoch."""
    round_size: PositiveInt = 120_000
    """Requests × edge clouds in a round. With queueing, each request counts 4 times, since solving is slower."""
    learning_rate: PositiveFloat = 0.004
    """Initial learning rate of AdamW, with cosine annealing to zero."""
    caution: PositiveFloat = 1.25
    """Factor on future migration costs. It compensates for migrations that are delayed until a unit is free."""
    hidden: LayerWidth = 64
    """Width of the neural network's hidden layers."""

    @override
    def find_inactive_options(self) -> dict[str, str]:
        return {"caution": "with imitation_share=1"} if self.imitation_share == 1 else {}
