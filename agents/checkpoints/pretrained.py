"""The checkpoints that are distributed with the package."""

import functools
from importlib import resources

from mar_gym.agents.checkpoints.checkpoint import Checkpoint


@functools.cache
def load_general_checkpoint(has_queueing: bool = False) -> Checkpoint:
    """Load a bundled checkpoint of `general`, an `lstm-plus` model without an LSTM, trained on random networks.

    `has_queueing` selects the weights for networks with a frame rate.
    """
    name = "general-queueing.safetensors" if has_queueing else "general.safetensors"
    return Checkpoint.from_bytes((resources.files(__package__) / name).read_bytes(), "general")
