"""The options of `ppo`."""

from typing import Literal, override

from mar_gym.agents.common.config import LayerWidth, LearnerConfig
from mar_gym.common.schema import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, UnitInterval


class PpoConfig(LearnerConfig):
    """The options of `ppo` with one slot."""

    epochs: PositiveInt = 40
    """Epochs of PPO, each followed by validation."""
    rollouts: PositiveInt = 3
    """Rollouts per epoch."""
    rollout_size: PositiveInt = 100_000
    """Requests × edge clouds in a rollout. With a frame rate, a request counts twice."""
    passes: PositiveInt = 2
    """Optimization passes over each rollout."""
    minibatches: PositiveInt = 16
    """Minibatches per pass."""
    learning_rate: PositiveFloat = 0.002
    """Initial learning rate of Adam, with cosine annealing to zero."""
    gae_lambda: UnitInterval = 0.8
    """Lambda of the generalized advantage estimate. The discount factor is 1."""
    clip_range: PositiveFloat = 0.2
    """Clipping range of the probability ratio."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    temperature_ms: PositiveFloat = 1.0
    """Initial softmax temperature of the policy, in ms. It is a trainable parameter."""
    hidden: LayerWidth = 48
    """Width of the actor and the critic."""
    other_loads: UnitInterval = 0.5
    """Fraction of the rollouts with rescaled unit counts, so that the agent generalizes to other loads."""
    warm_start: NonNegativeInt | bool = 0
    """Epochs of imitation before PPO; true means 5. With a frame rate it must be 0."""

    @property
    @override
    def uses_labels(self) -> bool:
        return bool(self.warm_start)


class SessionPpoConfig(PpoConfig):
    """The options of `ppo` with several slots."""

    epochs: PositiveInt = 22
    """Epochs of PPO, each followed by validation."""
    passes: PositiveInt = 1
    """Optimization passes over each rollout."""
    learning_rate: PositiveFloat = 0.004
    """Initial learning rate of Adam, with cosine annealing to zero."""
    entropy: NonNegativeFloat = 0.1
    """Weight of the entropy bonus."""
    temperature_ms: PositiveFloat = 2.0
    """Initial softmax temperature of the policy, in ms. It is a trainable parameter."""
    rollout_size: PositiveInt = 700_000
    """Requests × edge clouds in a rollout. With a frame rate, a request counts twice."""
    gae_lambda: UnitInterval = 0.95
    """Lambda of the generalized advantage estimate within a slot."""
    session_discount: UnitInterval = 0.9
    """Discount factor per slot on the future costs of an action's session."""
    other_loads: UnitInterval = 0.0
    """Fraction of the rollouts with rescaled unit counts. The load already varies between slots."""
    warm_start: Literal[0] = 0
    """Must be 0, since no expert labels single requests of a slot."""
