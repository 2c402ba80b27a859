"""The base class of the agents that are built from the checkpoint of a built-in learner."""

import copy
from dataclasses import replace
from os import PathLike
from typing import Any, Self

from mar_gym.agents.base import AgentError, Context
from mar_gym.agents.checkpoints.checkpoint import Checkpoint, require_same_network
from mar_gym.problem.network import Network
from mar_gym.scenarios.builder import build_default_sampler


class CheckpointPolicy:
    """A trained built-in agent, as `train` and `load_agent` return it. A subclass defines `start` or `decide`.

    A subclass that has state within an episode must rebind its attributes instead of mutating their values.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.metadata: dict[str, Any] = checkpoint.metadata

    def __deepcopy__(self, memo: object) -> Self:
        """Return a shallow copy, so that the copies for all episodes use the same weights."""
        return copy.copy(self)

    @property
    def default_context(self) -> Context | None:
        """The `Context` of `checkpoint.network`, with `demand=None`.

        It is None if the checkpoint stores no network, or if `metadata["own_delays"]` is true.
        """
        if self.metadata["own_delays"] or not self.checkpoint.is_network_specific:
            return None
        sampler = build_default_sampler(self.checkpoint.network, self.metadata["requests"])
        return replace(Context.from_sampler(sampler), demand=None)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the checkpoint to `path`, from which `load_agent` restores the agent."""
        self.checkpoint.save(path)

    def require_network(self, network: Network) -> None:
        """Raise an `AgentError` if the agent is specific to a network other than `network`."""
        if self.checkpoint.is_network_specific:
            require_same_network(self.checkpoint.origin, self.checkpoint.network, network)

    def require_same_queueing(self, network: Network) -> None:
        """Raise an `AgentError` unless `network` has a frame rate if and only if the training networks had one."""
        if self.metadata["has_queueing"] != (network.frame_rate_hz > 0):
            expected = "frame_rate_hz > 0" if self.metadata["has_queueing"] else "frame_rate_hz=0"
            raise AgentError(
                f"{self.checkpoint.origin} is trained with {expected}, got frame_rate_hz={network.frame_rate_hz:g}: "
                "its inputs differ with and without queueing, so retrain it on this scenario"
            )
