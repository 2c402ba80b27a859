"""The observation wrapper, the reward shaping and the credit assignment of `ppo`."""

from abc import abstractmethod
from collections import deque
from typing import Any, override

import numpy as np
from gymnasium import spaces
from torch import Tensor

from mar_gym.agents.base import Context
from mar_gym.agents.common.features import INVALID_ACTION_REGRET, FeatureExtractor, PriceInputs
from mar_gym.agents.common.queueing_features import QueueingFeatureExtractor
from mar_gym.agents.common.reward_shaping import ShapingTerms, compute_migration_regrets
from mar_gym.agents.ppo.features import SessionFeatureExtractor, SessionQueueingFeatureExtractor
from mar_gym.common.arrays import Array
from mar_gym.common.errors import require_extra
from mar_gym.common.jit import kernel
from mar_gym.envs.sb3 import SB3VecEnv
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.action_encoding import encode_action, sum_per_action
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.types import DELAY_UNIT_MS
from mar_gym.solvers.prices import add_prices

with require_extra("rl", "ppo"):
    from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
    from stable_baselines3.common.vec_env import VecEnvWrapper


class ShapedEnv[Extractor: FeatureExtractor | QueueingFeatureExtractor](VecEnvWrapper):
    """A vector of `env_count` environments of `sampler` with shaped rewards, where each slot is one SB3 episode.

    An observation is the features of each EC from `extractor`, followed by the priced regret of each action. The
    shaping adds a constant to every policy's return, and removes most of the variance of the rewards.
    """

    def __init__(self, env_count: int, sampler: Sampler, extractor: Extractor) -> None:
        size = sampler.network.edge_clouds * extractor.feature_count + sampler.network.cloud_action + 1
        venv = SB3VecEnv(env_count, sampler, info_keys=(), allow_cloud=True)
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (size,)))
        self.extractor = extractor
        self.session_steps: list[tuple[Array, ...]] = []  # `SessionBuffer` consumes these.
        self.total_reward = 0.0  # Without shaping.
        self._envs, self._scale = venv.envs, DELAY_UNIT_MS / extractor.scale_ms

    @override
    def reset(self) -> Array:
        return self._encode_observations(self.venv.reset())

    @override
    def step_async(self, actions: Array) -> None:
        self._actions = actions
        super().step_async(actions)

    @override
    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        previous, actions, static_costs, min_cost = (
            self._observations,
            self._actions,
            self._static_costs,
            self._min_cost,
        )
        observations, rewards, _, infos = self.venv.step_wait()
        self.total_reward += float(rewards.sum())
        priced_rewards, is_slot_end = self._price_rewards(rewards), previous["requests_left"] == 1
        if "session" in previous:
            stay_actions = np.where(previous["age"] > 0, previous["current"], static_costs.argmin(axis=1))
            costs = static_costs[np.arange(self.num_envs), [actions, stay_actions]]
            regrets = np.maximum(costs - min_cost, 0)
            session_columns = previous["session"], previous["age"], previous["slots_left"]
            self.session_steps.append((priced_rewards, regrets, *session_columns))
        encoded = self._encode_observations(observations)
        return encoded, self._shape_rewards(previous, rewards, priced_rewards, is_slot_end), is_slot_end, infos

    def _encode_observations(self, observations: Any) -> Array:
        self._observations, inputs = observations, self.extractor(observations)
        self._static_costs, self._min_cost = self._compute_static_costs(observations, inputs)
        return _encode_inputs(inputs, self._envs.action_masks(), self._scale, self._min_cost)

    @abstractmethod
    def _compute_static_costs(self, observations: Observations, inputs: PriceInputs) -> tuple[Array, Array]:
        """Return the [B, M² + 1] normalized priced regrets of `observations` without migration, and their minimum."""

    @abstractmethod
    def _price_rewards(self, rewards: Array) -> Array:
        """Return the normalized `rewards` of the step, less the prices of its actions, relative to the minimum cost."""

    @abstractmethod
    def _shape_rewards(
        self, previous: Observations, rewards: Array, priced_rewards: Array, is_slot_end: Array
    ) -> Array:
        """Return the shaped rewards of the step from `previous` to the observations that were encoded last."""


class PricedEnv(ShapedEnv[FeatureExtractor]):
    """A `ShapedEnv` that charges a request the mean price of its units, and a slot the price of its unused units."""

    def __init__(self, env_count: int, sampler: Sampler) -> None:
        ec_count, action_count = sampler.network.edge_clouds, sampler.network.cloud_action + 1
        extractor_class = SessionFeatureExtractor if sampler.dimensions.slot_count > 1 else FeatureExtractor
        super().__init__(env_count, sampler, extractor_class(Context.from_sampler(sampler)))
        self._unit_prices = self.extractor.statistics.prices[0]
        self._action_prices = add_prices(np.zeros(action_count), self._unit_prices, self._unit_prices)
        self._action_units = add_prices(np.zeros((ec_count, action_count)), np.eye(ec_count), np.eye(ec_count)).T
        self._unused_charge = np.zeros(env_count)

    @override
    def _compute_static_costs(self, observations: Observations, inputs: PriceInputs) -> tuple[Array, Array]:
        regrets = inputs.regret
        if "session" in observations:
            regrets = regrets - sum_per_action(observations["move_compute"], observations["move_storage"])
        costs = np.hstack([regrets, inputs.cloud_regret]) * self._scale + self._action_prices
        return costs, costs[:, :-1].min(axis=1)  # This baseline is independent of all actions.

    @override
    def _price_rewards(self, rewards: Array) -> Array:
        return np.asarray(rewards * self._scale - self._action_prices[self._actions] + self._min_cost)

    @override
    def _shape_rewards(
        self, previous: Observations, rewards: Array, priced_rewards: Array, is_slot_end: Array
    ) -> Array:
        if "session" in previous:
            spare_units = previous["free_units"] - previous["held_units"]
        else:
            spare_units = previous["free_units"] * is_slot_end[:, None]
        # An unused unit is charged when it becomes spare, so that the step that causes the charge receives it.
        unused_charge = np.maximum(spare_units - self._action_units[self._actions], 0) @ self._unit_prices
        shaped_rewards = priced_rewards - (unused_charge - self._unused_charge)
        self._unused_charge = unused_charge * ~is_slot_end
        return np.asarray(shaped_rewards)


class QueueingEnv(ShapedEnv[QueueingFeatureExtractor]):
    """A `ShapedEnv` with a frame rate, whose rewards are shaped by the `ShapingTerms` of the fluid model."""

    def __init__(self, env_count: int, sampler: Sampler) -> None:
        extractor_class = (
            SessionQueueingFeatureExtractor if sampler.dimensions.slot_count > 1 else QueueingFeatureExtractor
        )
        super().__init__(env_count, sampler, extractor_class(Context.from_sampler(sampler)))
        self._terms = deque[ShapingTerms](maxlen=2)  # of the previous and the current observations

    @override
    def _compute_static_costs(self, observations: Observations, inputs: PriceInputs) -> tuple[Array, Array]:
        self._terms.append(ShapingTerms.from_model(self.extractor.model, observations))
        costs = self._terms[-1].static_regrets_ms / self.extractor.scale_ms
        # An EC without free units has a prohibitive price, which would dominate the regression of `SessionBuffer`.
        return np.minimum(costs, costs[:, -1:]), costs.min(axis=1)

    @override
    def _price_rewards(self, rewards: Array) -> Array:
        observations, index = self._observations, (np.arange(self.num_envs), self._actions)
        return np.asarray(
            self._min_cost - self._static_costs[index] - compute_migration_regrets(observations)[index] * self._scale
        )

    @override
    def _shape_rewards(
        self, previous: Observations, rewards: Array, priced_rewards: Array, is_slot_end: Array
    ) -> Array:
        terms, next_terms = self._terms
        regrets_ms = terms.shape_regrets(
            -rewards.astype(float) * DELAY_UNIT_MS, next_terms.cost_to_go_ms * ~is_slot_end
        )
        return -regrets_ms / self.extractor.scale_ms


class SessionBuffer(MaskableRolloutBuffer):
    """A rollout buffer that adds the expected future rewards of an action's session to its reward.

    The later requests of a session are too many steps away for GAE. Their rewards are predicted from the action's
    static regret, by a least-squares fit to the rollout.
    """

    env: PricedEnv | QueueingEnv
    discount: float

    @override
    def compute_returns_and_advantage(self, last_values: Tensor, dones: Array) -> None:
        if self.env.session_steps:
            rewards, regrets, session, age, slots_left = map(np.array, zip(*self.env.session_steps, strict=True))
            future_rewards = _compute_future_rewards(rewards, session, age, self.discount)
            horizon_weight = 1 - self.discount ** (slots_left[..., None] - 1)
            action_regret, stay_regret = regrets[:, 0], regrets[:, 1]
            action_features, stay_features = (
                horizon_weight * np.stack([np.ones(regret.shape), regret, np.log1p(regret)], axis=-1)
                for regret in (action_regret, stay_regret)
            )
            coefficients = np.linalg.lstsq(action_features.reshape(-1, 3), future_rewards.ravel())[0]
            # The value of staying is fixed before the slot, so it is a baseline that only reduces the variance.
            self.rewards += (action_features - stay_features) @ coefficients + stay_regret
            self.env.session_steps.clear()
        super().compute_returns_and_advantage(last_values, dones)


@kernel
def _encode_inputs(inputs: PriceInputs, masks: Array, scale: float, min_cost: Array) -> Array:
    """Return the observations of a `ShapedEnv` for `inputs`, whose regrets `scale` normalizes.

    The priced regrets are relative to the [B] `min_cost`, and `INVALID_ACTION_REGRET` where `masks` is false.
    """
    features, prices, regret, cloud_regret = inputs
    episode_count, ec_count, feature_count = features.shape
    input_size = ec_count * feature_count
    encoded = np.empty((episode_count, input_size + regret.shape[1] + 1), np.float32)
    for b in range(episode_count):
        for i in range(ec_count):
            for k in range(feature_count):
                encoded[b, i * feature_count + k] = features[b, i, k]
            for j in range(ec_count):
                action = encode_action(i, j, ec_count)
                cost = regret[b, action] * scale + prices[b, i, 0] + prices[b, j, 1] - min_cost[b]
                encoded[b, input_size + action] = cost if masks[b, action] else INVALID_ACTION_REGRET
        encoded[b, -1] = cloud_regret[b, 0] * scale - min_cost[b]
    return encoded


@kernel
def _compute_future_rewards(rewards: Array, session: Array, age: Array, discount: float) -> Array:
    """Return the [steps, B] discounted sum of `rewards` over the later requests of each step's `session`."""
    future_rewards = np.empty(rewards.shape)
    for b in range(rewards.shape[1]):
        returns = np.zeros(session[:, b].max() + 1)
        for step in range(len(rewards) - 1, -1, -1):
            index = session[step, b]
            future_rewards[step, b] = returns[index]
            returns[index] = discount * (rewards[step, b] + returns[index]) * (age[step, b] > 0)
    return future_rewards
