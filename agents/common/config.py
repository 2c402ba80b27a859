"""The base class of the built-in learners' configs. Each field is an `--option NAME=VALUE` of `mar-gym train`."""

from typing import Annotated

from pydantic import Field

from mar_gym.common.schema import PositiveInt, Schema

VALIDATION_GAP_TAG = "validation/gap_ms"  # The metric by which a learner selects its best epoch.
QUEUEING_STEP_WEIGHT = 2  # With a frame rate, a request counts this many times in the size of a rollout.

LayerWidth = Annotated[PositiveInt, Field(le=4096)]


class LearnerConfig(Schema):
    """The options of a built-in learner."""

    @property
    def uses_labels(self) -> bool:
        """Whether the learner reads labels with these options."""
        return False

    def find_inactive_options(self) -> dict[str, str]:
        """Return a mapping from the name of each option that has no effect in this configuration to the reason."""
        return {}
