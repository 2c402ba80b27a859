"""The training of `lstm`: cross-entropy on the optimum's actions, given only source and destination."""

import numpy as np
import torch
from torch import Tensor

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.common.training_loop import TrainingLoop, apply_gradient_step, configure_torch
from mar_gym.agents.lstm.config import LstmConfig
from mar_gym.agents.lstm.policy import LstmPolicy, RouteLstm
from mar_gym.common.arrays import Array
from mar_gym.common.schema import validate_model

_MAX_BATCH_LOGITS = 10_000_000


class LstmLearner:
    """The learner of `lstm` and `lstm-masked`, which trains a `RouteLstm` to predict the labelled actions."""

    def train(self, context: Context, run: Run) -> LstmPolicy:
        """Train on the labels of `run` for the network of `context`, and return the best epoch's agent."""
        config = validate_model(LstmConfig, run.options, "options")
        template = Checkpoint(create_metadata("lstm", config, run.seed, context), {})
        cloud_action = context.network.cloud_action
        with configure_torch(run) as device:
            model = LstmPolicy.create_model(template).to(device)
            optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)

            # Each row is one slot. Padding and the requests of the other split have the target `cloud_action`.
            labels = run.labels(config.episodes)
            source = torch.tensor(labels.pad_values_by_slot(labels.source, 0), device=device)
            destination = torch.tensor(labels.pad_values_by_slot(labels.destination, 0), device=device)
            batch_size = min(config.batch_episodes, max(_MAX_BATCH_LOGITS // (source.shape[1] * cloud_action), 1))
            is_held_out = _compute_validation_mask(labels.counts, config.held_out)

            loop = TrainingLoop(
                context, run, LstmPolicy, template, model, optimizer, keep_last=not config.early_stopping
            )
            for _, rng in loop.iter_epochs(config.epochs, config.patience):
                metrics: dict[str, float] = {}
                for split, is_selected in ("train", ~is_held_out), ("validation", is_held_out):
                    padded = labels.pad_values_by_slot(
                        np.where(is_selected, labels.actions, cloud_action), cloud_action
                    )
                    targets = torch.tensor(padded, device=device)
                    rows = rng.permutation(np.flatnonzero(labels.pad_values_by_slot(is_selected, 0).any(axis=1)))
                    batch_rows = np.split(rows, range(batch_size, len(rows), batch_size)) if len(rows) else []
                    batches = [(source[batch], destination[batch], targets[batch]) for batch in batch_rows]
                    model.train(split == "train")
                    loss, accuracy = _run_epoch_batches(model, optimizer, batches, cloud_action)
                    metrics |= {f"{split}/loss": loss, f"{split}/accuracy": accuracy}
                loop.finish_epoch(metrics)
        return loop.finish_training()


def _run_epoch_batches(
    model: RouteLstm, optimizer: torch.optim.Optimizer, batches: list[tuple[Tensor, Tensor, Tensor]], ignore_index: int
) -> tuple[float, float]:
    """Return the mean loss and the accuracy on `batches`. In training mode, also update `model` after each batch."""
    total_loss, correct_count, total_count = 0.0, 0, 0
    for source, destination, padded_targets in batches:
        with torch.set_grad_enabled(model.training):
            logits, targets = model(source, destination)[0].flatten(0, 1), padded_targets.flatten()
            target_count = int((targets != ignore_index).sum())
            loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum")
            if model.training:
                apply_gradient_step(optimizer, loss / max(target_count, 1))
        total_loss += loss.item()
        total_count += target_count
        correct_count += int((logits.argmax(dim=1) == targets).sum())
    return total_loss / max(total_count, 1), correct_count / max(total_count, 1)


def _compute_validation_mask(request_counts: Array, fraction: float) -> Array:
    """Return an [N] boolean mask that is true for the requests in the last `fraction` of the episodes.

    `request_counts` has one entry per episode. If `fraction` is less than one episode, it applies to the requests.
    """
    total_count = request_counts.sum()
    episode_count = min(int(len(request_counts) * fraction + 1e-9), len(request_counts) - 1)
    held_out_count = request_counts[-episode_count:].sum() if episode_count else np.ceil(total_count * fraction - 1e-9)
    return np.asarray(np.arange(total_count) >= total_count - held_out_count)
