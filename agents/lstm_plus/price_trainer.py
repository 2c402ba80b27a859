"""The imitation and fine-tuning epochs of a `PriceNetwork`."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from mar_gym.agents.base import Context, Run
from mar_gym.agents.common.buffers import RolloutBuffer, collect_rollout
from mar_gym.agents.common.config import QUEUEING_STEP_WEIGHT
from mar_gym.agents.common.features import FeatureExtractor
from mar_gym.agents.common.networks import PriceNetwork
from mar_gym.agents.common.queueing_features import QueueingFeatureExtractor
from mar_gym.agents.common.training_loop import anneal_learning_rate
from mar_gym.agents.lstm_plus.config import LstmPlusConfig
from mar_gym.agents.lstm_plus.losses import (
    ROLLOUTS_PER_EPISODE,
    create_imitation_loss,
    create_policy_gradient_loss,
    minimize_losses,
)
from mar_gym.common.arrays import Array
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.episodes import Episodes

NO_IMITATION_REASON = "with frame_rate_hz > 0, where the policy starts from the fluid model instead of imitation"
PAPER_SCALE_MS = 2.0  # The cost scale of `paper`, which normalizes the option `temperature_ms`.
_MAX_POLICY_GRADIENT_REQUESTS = 300  # In longer episodes, the variance of the unshaped cost hides a single action.
# These sizes are in requests × edge clouds.
_ROUND_SIZE_PER_NETWORK, _IMITATION_BATCH_SIZE, _FINE_TUNING_BATCH_SIZE = 25_000, 4700, 37_500
_IMITATION_PASSES = 2
_IMITATION_WEIGHT = 0.3  # The weight of the imitation loss on long episodes during fine-tuning.


@dataclass
class PriceNetworkTrainer:
    """Trains `model` on the network of `context`, or in each round on a random subset of its family."""

    model: PriceNetwork
    optimizer: torch.optim.Optimizer
    context: Context
    run: Run
    config: LstmPlusConfig

    def __post_init__(self) -> None:
        self._has_queueing = self.context.dimensions.has_queueing
        extractor_class = QueueingFeatureExtractor if self._has_queueing else FeatureExtractor
        self._get_extractor = functools.cache(lambda sampler: extractor_class(Context.from_sampler(sampler)))

    def run_imitation_epoch(self, progress: float, rng: np.random.Generator) -> dict[str, float]:
        """Run the DAgger epoch at `progress` in [0, 1) with `rng`, and return its metrics.

        If `run.has_labels` is true, the first epoch replays the labelled actions instead of sampling from the model.
        """
        anneal_learning_rate(self.optimizer, self.config.learning_rate, progress)
        temperature = self.config.temperature_ms / PAPER_SCALE_MS
        collect = self._replay_labels if progress == 0 and self.run.has_labels else self._collect_rollout
        buffers = [collect(sampler, episodes, temperature, rng) for sampler, episodes in self._draw_round_samplers(rng)]
        losses = [create_imitation_loss(self.model, buffer) for buffer in buffers]
        batch_count = self._compute_batch_count(_IMITATION_BATCH_SIZE)
        mean_losses = [minimize_losses(self.optimizer, losses, batch_count, rng) for _ in range(_IMITATION_PASSES)]
        error_ms = np.sqrt(2 * np.mean(mean_losses)) * np.mean([buffer.extractor.scale_ms for buffer in buffers])
        cost_ms = np.mean([buffer.mean_cost_ms for buffer in buffers])
        return {"train/price_error_ms": float(error_ms), "train/cost_ms": float(cost_ms)}

    def run_fine_tuning_epoch(self, progress: float, rng: np.random.Generator) -> dict[str, float]:
        """Run the policy gradient epoch at `progress` in [0, 1) with `rng`, and return its metrics."""
        anneal_learning_rate(self.optimizer, self.config.fine_tuning_rate, progress)
        temperature = self.config.temperature_ms * self.config.cooling**progress / PAPER_SCALE_MS
        round_costs_ms = []
        for _ in range(self.config.fine_tuning_rounds):
            losses, costs_ms = [], []
            for sampler, episode_count in self._draw_round_samplers(rng):
                if self._has_queueing or sampler.episode_requests <= _MAX_POLICY_GRADIENT_REQUESTS:
                    group_count = max(episode_count // ROLLOUTS_PER_EPISODE, 1)
                    buffer = self._collect_rollout(sampler, group_count, temperature, rng, ROLLOUTS_PER_EPISODE)
                    losses.append(create_policy_gradient_loss(self.model, buffer, temperature))
                else:
                    buffer = self._collect_rollout(sampler, episode_count, temperature / 10, rng)
                    losses.append(create_imitation_loss(self.model, buffer, _IMITATION_WEIGHT))
                costs_ms.append(buffer.mean_cost_ms)
            minimize_losses(self.optimizer, losses, self._compute_batch_count(_FINE_TUNING_BATCH_SIZE), rng)
            round_costs_ms.append(np.mean(costs_ms))
        return {"train/cost_ms": float(np.mean(round_costs_ms))}

    def _compute_batch_count(self, batch_size: int) -> int:
        return max(round(self.config.epoch_size / batch_size), 4)

    def _draw_round_samplers(self, rng: np.random.Generator) -> list[tuple[Sampler, int]]:
        """Select the networks of one round, and return the sampler and the episode count of each."""
        round_size = -(-self.config.epoch_size // (QUEUEING_STEP_WEIGHT if self._has_queueing else 1))
        max_network_count = -(-round_size // _ROUND_SIZE_PER_NETWORK)
        indices = rng.permutation(len(self.context.samplers))[:max_network_count]
        samplers, size = [self.context.samplers[index] for index in indices], round_size // len(indices)
        return [
            (sampler, max(size // (sampler.episode_requests * sampler.network.edge_clouds), 1)) for sampler in samplers
        ]

    def _collect_rollout(
        self, sampler: Sampler, episode_count: int, temperature: float, rng: np.random.Generator, repeats: int = 1
    ) -> RolloutBuffer:
        indices = np.arange(episode_count).repeat(repeats)
        episodes = sampler.draw_episodes(np.full(len(indices), rng.integers(2**63), np.uint64), indices)
        occupied_units = _draw_occupied_units(episodes, self.config.crowded_share, rng)[indices * repeats]
        return collect_rollout(self.model, self._get_extractor(sampler), episodes, temperature, occupied_units)

    def _replay_labels(
        self, sampler: Sampler, episode_count: int, temperature: float, rng: np.random.Generator
    ) -> RolloutBuffer:
        labels = self.run.labels(None)
        indices = rng.permutation(len(labels.counts))[:episode_count]
        episodes, actions = (
            labels.draw_episodes(sampler, indices),
            labels.pad_values_by_slot(labels.actions, 0)[indices],
        )
        return collect_rollout(self.model, self._get_extractor(sampler), episodes, temperature, expert_actions=actions)


def _draw_occupied_units(episodes: Episodes, probability: float, rng: np.random.Generator) -> Array:
    """Draw the [B, M] numbers of initially occupied units for `episodes` from `rng`.

    With probability `probability`, a fraction drawn from U(0, 1) of an episode's spare units is occupied. Otherwise,
    no unit is occupied.
    """
    units, episode_count = episodes.instance.network.units, len(episodes)
    spare_fraction = np.maximum(1 - 2 * episodes.request_counts / max(units.sum(), 1), 0)
    fraction = spare_fraction * rng.random(episode_count) * (rng.random(episode_count) < probability)
    return np.asarray(np.outer(fraction, units) + rng.random((episode_count, len(units)))).astype(np.int64)
