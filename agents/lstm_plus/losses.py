"""The losses of a `PriceNetwork`: regression on the expert's prices, and a policy gradient on the cost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mar_gym.agents.common.buffers import RolloutBuffer, compute_action_probabilities
from mar_gym.agents.common.features import CACHE_DEMAND_FEATURE, CACHE_DEMAND_SCALE, FeatureExtractor
from mar_gym.agents.common.networks import PriceNetwork
from mar_gym.agents.common.training_loop import apply_gradient_step
from mar_gym.agents.heuristics.pricing import DemandSample, are_prices_stale, estimate_cache_demand, update_prices
from mar_gym.common.arrays import Array
from mar_gym.solvers.bounds.unit_relaxation import compute_cost_scale

ROLLOUTS_PER_EPISODE = 8  # In fine-tuning.
_CLIP_RANGE, _MAX_RATIO = 0.3, 5.0
_NETWORKS_PER_BATCH = 6
_MIN_OFFSET_WEIGHT = 0.02  # An offset of all prices only affects the choice of the cloud, so it has a low weight.


class BufferLoss(NamedTuple):
    """A loss on the windows of one rollout buffer."""

    window_groups: Array  # [N, ...] the indices of windows that must be in the same minibatch
    compute_loss: Callable[[Array], Tensor]  # Takes window indices.


def minimize_losses(
    optimizer: torch.optim.Optimizer, losses: Sequence[BufferLoss], batch_count: int, rng: np.random.Generator
) -> float:
    """Run one pass of `optimizer` over `losses` in `batch_count` minibatches, shuffled across buffers with `rng`.

    Return the mean loss.
    """
    chunks_per_buffer = -(-batch_count * min(len(losses), _NETWORKS_PER_BATCH) // len(losses))
    chunks = [
        (compute_loss, windows.ravel())
        for window_groups, compute_loss in losses
        for windows in np.array_split(rng.permutation(window_groups), min(chunks_per_buffer, len(window_groups)))
    ]
    batch_losses = []
    for indices in np.array_split(rng.permutation(len(chunks)), min(batch_count, len(chunks))):
        chunk_losses = [compute_loss(windows) for compute_loss, windows in (chunks[index] for index in indices)]
        batch_losses.append(apply_gradient_step(optimizer, torch.stack(chunk_losses).mean()))
    return float(np.mean(batch_losses))


def create_imitation_loss(model: PriceNetwork, buffer: RolloutBuffer, weight: float = 1.0) -> BufferLoss:
    """Return the Huber loss between the prices of `model` and of the expert on `buffer`, scaled by `weight`.

    Unlike action labels, prices do not penalize a choice between actions of equal cost.
    """
    assert isinstance(buffer.extractor, FeatureExtractor)
    device = buffer.is_active.device
    expert_prices = torch.as_tensor(_compute_expert_prices(buffer) / buffer.extractor.scale_ms, device=device)
    unit_price, block_price = expert_prices.unbind(dim=2)
    storage_price = unit_price + block_price * buffer.features[..., CACHE_DEMAND_FEATURE] * CACHE_DEMAND_SCALE
    targets = buffer.split_windows(torch.stack([unit_price, storage_price, torch.zeros_like(unit_price)], dim=-1))
    has_free_unit = torch.as_tensor(buffer.supply[:, :, 0] > 0, device=device)
    masks = buffer.split_windows(has_free_unit & buffer.is_active[..., None])[..., None]
    has_offset = torch.tensor([1, 1, 0], device=device)  # The colocation surcharge has no common offset.
    cloud_usage = buffer.extractor.statistics.unit_usage[-1]
    offset_weight = float(np.clip(5 * cloud_usage, _MIN_OFFSET_WEIGHT, 1))

    def compute_loss(windows: Array) -> Tensor:
        mask = masks[windows]
        error = torch.where(mask, buffer.predict_prices(model, windows) - targets[windows], 0)
        offset = has_offset * error.sum(dim=2, keepdim=True) / mask.sum(dim=2, keepdim=True).clamp(min=1)
        losses = _compute_huber_loss(error - offset) + offset_weight * _compute_huber_loss(offset)
        return weight * ((losses * mask).sum() / mask.sum().clamp(min=1))

    return BufferLoss(np.arange(len(masks)), compute_loss)


def create_policy_gradient_loss(model: PriceNetwork, buffer: RolloutBuffer, temperature: float) -> BufferLoss:
    """Return PPO's clipped loss for `model` on `buffer`, which was sampled at `temperature`.

    The baseline of an action is the mean `credited_cost_ms` of the `ROLLOUTS_PER_EPISODE` rollouts of the same episode.
    """
    totals_ms = buffer.credited_cost_ms.reshape(-1, ROLLOUTS_PER_EPISODE, buffer.credited_cost_ms.shape[1])
    excess_ms = totals_ms - totals_ms.mean(axis=1, keepdims=True)
    excess = torch.as_tensor(excess_ms.reshape(buffer.credited_cost_ms.shape) / (excess_ms.std() + 1e-6)).to(
        buffer.base_prices
    )
    columns = excess * buffer.is_active, buffer.regrets, buffer.actions, buffer.action_probabilities
    weights, regrets, actions, old_probabilities = map(buffer.split_windows, columns)

    def compute_loss(windows: Array) -> Tensor:
        prices = buffer.predict_prices(model, windows)
        probabilities = compute_action_probabilities(regrets[windows], prices, temperature)
        ratio = probabilities.gather(-1, actions[windows][..., None])[..., 0] / old_probabilities[windows]
        unclipped_loss = weights[windows] * ratio.clamp(max=_MAX_RATIO)
        clipped_loss = weights[windows] * ratio.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE)
        return torch.maximum(unclipped_loss, clipped_loss).mean()

    indices = np.arange(len(weights)).reshape(len(totals_ms), ROLLOUTS_PER_EPISODE, buffer.window_count)
    return BufferLoss(indices.swapaxes(1, 2).reshape(-1, ROLLOUTS_PER_EPISODE), compute_loss)


def _compute_huber_loss(error: Tensor) -> Tensor:
    """Return the elementwise Huber loss of `error`.

    It bounds the gradient, since the expert's prices are discontinuous where a request overflows to the cloud.
    """
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), "none", delta=2.0)


def _compute_expert_prices(buffer: RolloutBuffer) -> Array:
    """Return the [B, T, 2, M] prices in ms of an expert that knows the remaining requests of each episode."""
    episodes, instance = buffer.episodes, buffer.episodes.instance
    prices_ms = np.zeros(buffer.supply.shape, np.float32)
    cache_demand = estimate_cache_demand(instance, episodes.request_counts.mean())
    cost_scale_ms = compute_cost_scale(instance.costs)
    for b, (start, length) in enumerate(zip(episodes.starts.tolist(), episodes.request_counts.tolist(), strict=True)):
        rows = slice(start, start + length)
        costs = instance.costs.select_rows(rows).precompute_pair_costs()
        current_ms, priced_at = np.zeros(buffer.supply.shape[2:]), 0
        for step, requests_left in enumerate(range(length, 0, -1)):
            if are_prices_stale(requests_left, priced_at):
                remaining = DemandSample(
                    costs.select_rows(slice(step, None)), cache_demand[rows][step:], cost_scale_ms, None
                )
                priced_at = update_prices(remaining, requests_left, priced_at, buffer.supply[b, step], current_ms)
            prices_ms[b, step] = current_ms
    return prices_ms
