"""The options of `lstm-plus` with one slot."""

from typing import Annotated, override

from pydantic import Field

from mar_gym.agents.common.config import LayerWidth, LearnerConfig
from mar_gym.common.schema import PositiveFloat, PositiveInt, UnitInterval


class LstmPlusConfig(LearnerConfig):
    """The options of `lstm-plus` with one slot."""

    epochs: PositiveInt = 24
    """Total number of epochs. Each collects new episodes."""
    warm_start: bool | None = None
    """Whether to start from the weights of `general`. By default true if `hidden` and `layers` match that model."""
    recurrent: bool = True
    """Whether the neural network includes an LSTM layer."""
    imitation_share: UnitInterval | None = None
    """Fraction of imitation epochs. By default 0.2; after a warm start 0, unless `learning_rate` is set.

    With a frame rate it must be 0, the default there.
    """
    crowded_share: UnitInterval = 0.25
    """Fraction of the episodes that start with occupied units, so that the agent generalizes to higher loads."""
    epoch_size: PositiveInt = 300_000
    """Requests × edge clouds in a round of episodes. With a frame rate, a request counts twice."""
    fine_tuning_rounds: PositiveInt = 4
    """Rounds per fine-tuning epoch. An imitation epoch has one."""
    learning_rate: PositiveFloat = 0.003
    """Initial learning rate of Adam in imitation, with cosine annealing to zero."""
    fine_tuning_rate: PositiveFloat = 0.002
    """Initial learning rate of Adam in fine-tuning, with cosine annealing to zero."""
    temperature_ms: PositiveFloat = 0.5
    """Initial softmax temperature of the policy on `paper`, in ms. It is proportional to each network's cost scale."""
    cooling: Annotated[UnitInterval, Field(gt=0)] = 0.2
    """Ratio of the final to the initial temperature in fine-tuning."""
    hidden: LayerWidth = 48
    """Width of the neural network's hidden layers."""
    layers: Annotated[PositiveInt, Field(le=16)] = 2
    """Number of message-passing layers between neighboring ECs."""

    @property
    @override
    def uses_labels(self) -> bool:
        return self.imitation_share != 0

    @override
    def find_inactive_options(self) -> dict[str, str]:
        if self.imitation_share == 1:
            return dict.fromkeys(("fine_tuning_rounds", "fine_tuning_rate", "cooling"), "with imitation_share=1")
        return {"learning_rate": "with imitation_share=0"} if self.imitation_share == 0 else {}
