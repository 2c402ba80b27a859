"""sb3-contrib's `MaskablePPO` for a `PriceNetwork`. It samples actions in kernels, and SB3 optimizes the loss."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from mar_gym.agents.common.features import INVALID_ACTION_REGRET
from mar_gym.agents.common.inference import PackedPriceNetwork, predict_corrections
from mar_gym.agents.common.networks import PriceNetwork, export_weights
from mar_gym.agents.common.policies import AnyFeatureExtractor
from mar_gym.agents.lstm_plus.price_trainer import PAPER_SCALE_MS
from mar_gym.agents.ppo.config import PpoConfig
from mar_gym.common.arrays import Array
from mar_gym.common.errors import require_extra
from mar_gym.common.jit import kernel
from mar_gym.problem.action_encoding import encode_action
from mar_gym.solvers.prices import add_prices

with require_extra("rl", "ppo"):
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

# An action whose logit is this far below the maximum has probability 0. That also avoids subnormal numbers, for which
# arithmetic is slow.
_MIN_LOGIT = -30.0


class ActorCritic(nn.Module):
    """A replacement for SB3's `MlpExtractor` that returns the actor's logits and the critic's latent features."""

    neighbor_weights: Tensor  # [M, M] of the current environment

    def __init__(self, actor: PriceNetwork, extractor: AnyFeatureExtractor, config: PpoConfig) -> None:
        super().__init__()
        width = 2 * config.hidden
        self.actor, self.latent_dim_vf = actor, width + 1
        self.log_temperature = nn.Parameter(torch.tensor(float(np.log(config.temperature_ms / PAPER_SCALE_MS))))
        self.input_size = len(extractor.neighbor_weights) * extractor.feature_count
        self.critic = nn.Sequential(nn.Linear(self.input_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [B, M² + 1] log-probabilities of the actions, and the critic's latent features."""
        features = observations[:, : self.input_size].contiguous()
        regrets = observations[:, self.input_size :].clamp(max=INVALID_ACTION_REGRET)
        ec_features = features.view(len(features), 1, len(self.neighbor_weights), -1)
        corrections = self.actor(ec_features, self.neighbor_weights)[0][:, 0]
        logits = add_prices(regrets, *corrections.unbind(-1)) * -(-self.log_temperature).exp()
        log_probabilities = logits.log_softmax(dim=1).clamp(min=_MIN_LOGIT)
        expected_regret = (log_probabilities.detach().exp() * regrets).sum(dim=1)
        return log_probabilities, self.compute_critic_features(features, expected_regret)

    def compute_critic_features(self, features: Tensor, expected_regret: Tensor) -> Tensor:
        """Return the critic's latent features for the [B, M × F] `features`, followed by the [B] `expected_regret`.

        The current request's expected regret explains most of the variance of the value.
        """
        return torch.cat([self.critic(features), expected_regret[:, None]], dim=1)


class Sb3Policy(MaskableActorCriticPolicy):
    """The SB3 policy of `actor_critic`. An invalid action has a prohibitive regret, so it needs no action masks."""

    def __init__(self, *args: Any, actor_critic: ActorCritic, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mlp_extractor = actor_critic  # type: ignore[assignment]
        self.action_net = nn.Identity()
        self.value_net = nn.Linear(actor_critic.latent_dim_vf, 1)
        with torch.no_grad():
            self.value_net.weight[0, -1] = -1.0  # The last input is the expected regret.
        self.optimizer = torch.optim.Adam(self.parameters(), eps=1e-5, fused=True)

    @override
    def evaluate_actions(self, obs: Any, actions: Tensor, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        log_probabilities, critic_features = self.mlp_extractor(obs)
        entropy = -(log_probabilities.exp() * log_probabilities).sum(dim=1)
        return self.value_net(critic_features), log_probabilities.gather(1, actions[:, None])[:, 0], entropy

    @override
    def _build_mlp_extractor(self) -> None:
        """Build a placeholder with one output, so that SB3 does not allocate an unused layer of M² × M² weights."""
        super()._build_mlp_extractor()
        self.mlp_extractor.latent_dim_pi = 1


class PricePpo(MaskablePPO):
    """A `MaskablePPO` for an `Sb3Policy`, whose rollouts call torch only after their last step."""

    @override
    @torch.no_grad()
    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        actor_critic: Any = self.policy.mlp_extractor
        network = PackedPriceNetwork.from_arrays(export_weights(actor_critic.actor))
        neighbor_weights, state = actor_critic.neighbor_weights.cpu().numpy(), network.create_state(env.num_envs)
        temperature, input_size = actor_critic.log_temperature.exp().item(), actor_critic.input_size
        buffer, expected_regrets = rollout_buffer, np.empty((n_rollout_steps, env.num_envs), np.float32)
        buffer.reset()
        observations: Any = self._last_obs
        dones: Any = self._last_episode_starts
        uniforms = np.asarray(np.random.random(expected_regrets.shape))
        for step in range(n_rollout_steps):
            features = observations[:, :input_size].copy().reshape(env.num_envs, len(neighbor_weights), -1)
            corrections = predict_corrections(network, features, neighbor_weights, state)
            actions, buffer.log_probs[step], expected_regrets[step] = sample_actions(
                observations[:, input_size:], corrections, temperature, uniforms[step]
            )
            buffer.observations[step], buffer.episode_starts[step] = observations, dones
            observations, buffer.rewards[step], dones, _ = env.step(actions)
            buffer.actions[step, :, 0] = actions
        self._last_obs, self._last_episode_starts = observations, dones
        self.num_timesteps += expected_regrets.size

        inputs = buffer.observations[..., :input_size], expected_regrets
        chunks = (torch.from_numpy(array).flatten(0, 1).to(self.device).split(self.batch_size) for array in inputs)
        values = [
            self.policy.value_net(actor_critic.compute_critic_features(*chunk)) for chunk in zip(*chunks, strict=True)
        ]
        buffer.values[:], buffer.full = torch.cat(values).view(expected_regrets.shape).cpu().numpy(), True
        last_values = self.policy.value_net(actor_critic(buffer.to_torch(observations))[1])
        buffer.compute_returns_and_advantage(last_values, dones)
        return True


@kernel
def sample_actions(
    regrets: Array, corrections: Array, temperature: float, uniforms: Array
) -> tuple[Array, Array, Array]:
    """Sample from the distribution of `ActorCritic`, by inverting it at the [B] random numbers `uniforms`.

    Return the [B] actions, their log-probabilities and the expected regrets, for the [B, M² + 1] `regrets`, the
    [B, M, 3] price `corrections` and the softmax `temperature`.
    """
    (episode_count, action_count), ec_count = regrets.shape, corrections.shape[1]
    actions = np.empty(episode_count, np.int64)
    log_probabilities, expected_regrets = np.empty(episode_count), np.empty(episode_count)
    costs, cumulative_weights = np.empty(action_count), np.empty(action_count)
    for b in range(episode_count):
        costs[-1] = min_cost = regrets[b, -1]
        for i in range(ec_count):
            for j in range(ec_count):
                pair = encode_action(i, j, ec_count)
                price = corrections[b, i, 0] + corrections[b, j, 1] + corrections[b, i, 2] * (i == j)
                costs[pair] = regrets[b, pair] + price
                min_cost = min(min_cost, costs[pair])
        total_weight = total_regret = 0.0
        for action in range(action_count):
            logit = (min_cost - costs[action]) / temperature
            if logit > _MIN_LOGIT:
                weight = np.exp(logit)
                total_weight, total_regret = total_weight + weight, total_regret + weight * regrets[b, action]
            cumulative_weights[action] = total_weight
        action = 0
        while cumulative_weights[action] <= uniforms[b] * total_weight and action < action_count - 1:
            action += 1
        actions[b], expected_regrets[b] = action, total_regret / total_weight
        log_probabilities[b] = (min_cost - costs[action]) / temperature - np.log(total_weight)
    return actions, log_probabilities, expected_regrets
