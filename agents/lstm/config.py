"""The options of `lstm` and `lstm-masked`."""

from typing import Annotated, override

from pydantic import Field

from mar_gym.agents.common.config import LayerWidth, LearnerConfig
from mar_gym.common.schema import PositiveFloat, PositiveInt, UnitInterval


class LstmConfig(LearnerConfig):
    """The options of `lstm` and `lstm-masked`."""

    epochs: PositiveInt = 160
    """Maximum number of passes over the labels."""
    early_stopping: bool = True
    """Whether to keep the epoch with the best validation gap, instead of running all epochs and keeping the last."""
    patience: PositiveInt = 15
    """Stop after this many epochs without a better validation gap."""
    learning_rate: PositiveFloat = 0.005
    """Learning rate of Adam."""
    hidden: LayerWidth = 64
    """Width of both LSTM layers."""
    dropout: Annotated[UnitInterval, Field(lt=1)] = 0.05
    """Dropout probability after each LSTM layer."""
    batch_episodes: PositiveInt = 64
    """Episodes per minibatch. It is reduced for long episodes."""
    held_out: Annotated[UnitInterval, Field(gt=0, lt=1)] = 0.1
    """Fraction of the labels held out to measure accuracy. It is rounded down to whole episodes if at least one."""
    episodes: PositiveInt | None = None
    """Episodes to label when no labels are given. By default 2,000, or fewer where solving is slow."""

    @property
    @override
    def uses_labels(self) -> bool:
        return True

    @override
    def find_inactive_options(self) -> dict[str, str]:
        return {} if self.early_stopping else {"patience": "without early_stopping"}
