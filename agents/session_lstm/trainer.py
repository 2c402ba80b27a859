"""The training of `lstm-plus` with several slots: the hindsight cost-to-go, then on-policy value iteration."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.common.training_loop import TrainingLoop, anneal_learning_rate, apply_gradient_step, configure_torch
from mar_gym.agents.session_lstm.config import SessionLstmConfig
from mar_gym.agents.session_lstm.features import NormalizationConstants, SessionInputs, SessionTimeline
from mar_gym.agents.session_lstm.policy import SessionLstmPolicy, SessionNetwork
from mar_gym.common.arrays import Array
from mar_gym.common.schema import validate_model
from mar_gym.problem.instance import Instance
from mar_gym.problem.requests import NONE
from mar_gym.problem.sessions import Migration
from mar_gym.solvers import HindsightLabels
from mar_gym.solvers.bounds.queueing_relaxation import add_busy_prices
from mar_gym.solvers.multi_slot.hindsight import solve_slot_sequence
from mar_gym.solvers.multi_slot.shortest_paths import compute_bellman_backup
from mar_gym.solvers.prices import add_prices
from mar_gym.solvers.problem import Problem, SolverOptions

_PRICING_ITERATIONS = 60
_REQUESTS_PER_BATCH = 1000
_QUEUEING_REQUEST_WEIGHT = 4  # in `round_size`
_LOSS_TEMPERATURE = 3.0  # The normalized temperature of the softmax that weights each action in the loss.


class SessionLstmLearner:
    """The learner of `lstm-plus` with several slots, which fits a `SessionNetwork` to cost-to-go targets."""

    def train(self, context: Context, run: Run) -> SessionLstmPolicy:
        """Train on the network of `context` with `run.options`, and return the best epoch's controller."""
        config, sampler = validate_model(SessionLstmConfig, run.options, "options"), context.demand
        assert sampler is not None
        round_size = config.round_size // (_QUEUEING_REQUEST_WEIGHT if context.dimensions.has_queueing else 1)
        episode_count = max(round_size // (sampler.episode_requests * context.network.edge_clouds), 1)
        imitation_epochs = math.ceil(config.epochs * config.imitation_share)
        constants = NormalizationConstants.from_context(context)
        metadata = create_metadata("lstm-plus", config, run.seed, context, reads_request_types=True)
        template = Checkpoint(metadata, constants.to_arrays())
        with configure_torch(run) as device:
            model = SessionLstmPolicy.create_model(template).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)

            loop = TrainingLoop(context, run, SessionLstmPolicy, template, model, optimizer)
            for epoch, rng in loop.iter_epochs(config.epochs):
                is_imitation, losses, costs_ms = epoch < imitation_epochs, [], []
                for round_index in range(config.rounds):
                    progress = (epoch + round_index / config.rounds) / config.epochs
                    anneal_learning_rate(optimizer, config.learning_rate, progress)
                    episodes = sampler.episodes(episode_count, int(rng.integers(2**63)))
                    examples = [
                        _create_training_example(model, constants, instance, is_imitation, config.caution)
                        for instance in episodes
                    ]
                    losses += _train_on_examples(model, optimizer, examples, rng)
                    costs_ms += [example.cost_ms for example in examples]
                metrics = {"train/to_come_error_ms": float(np.sqrt(np.mean(losses)) * constants.scale_ms.item())}
                if not is_imitation:
                    metrics["train/cost_ms"] = float(np.mean(costs_ms))
                loop.finish_epoch(metrics)
        return loop.finish_training()


class _Example(NamedTuple):
    """The inputs and the regression targets of one episode."""

    inputs: SessionInputs
    targets: Tensor  # [R, M² + 1] the normalized cost-to-go
    weights: Tensor  # [R, M² + 1]
    session: Array  # [R]
    age: Array  # [R]
    cost_ms: float  # The policy's mean cost, or NaN in imitation.


@torch.no_grad()
def _create_training_example(
    model: SessionNetwork, constants: NormalizationConstants, instance: Instance, is_imitation: bool, caution: float
) -> _Example:
    """Compute the targets of `instance`: the hindsight cost-to-go if `is_imitation`, or else one Bellman backup."""
    problem, sessions, source = Problem.from_instance(instance), instance.sessions, instance.requests.source
    slots, scale_ms = problem.slot_structure, constants.scale_ms.item()
    assert sessions is not None and slots is not None
    has_moved = (slots.previous != NONE) & (source != source[slots.previous])
    timeline = SessionTimeline(sessions.age, sessions.slots_left, has_moved, slots.starts, slots.units)
    inputs = SessionInputs.from_instance(instance, timeline, constants)
    inputs = SessionInputs(*(tensor.to(model.mix.bias.device) for tensor in inputs))
    predicted_ms = (model(inputs, sessions.session, sessions.age)[0].cpu().numpy() * scale_ms).astype(float)

    if is_imitation:
        labels = HindsightLabels(instance, _PRICING_ITERATIONS)
        values_ms, targets_ms, cost_ms = labels.priced_cost_ms + predicted_ms, labels.cost_to_go_ms, np.nan
    else:
        # These arrays receive the prices that the policy's slots result in.
        price_ms, busy_price = np.empty(slots.units.shape), np.empty((len(slots.units), problem.resource_count))
        actions = solve_slot_sequence(problem, predicted_ms.__getitem__, SolverOptions(), price_ms, busy_price)
        cost_ms = problem.compute_total_cost(actions) / len(actions)
        costs_ms = add_busy_prices(problem, busy_price).to_table()
        values_ms = add_prices(costs_ms, price_ms[slots.slot], price_ms[slots.slot]) + predicted_ms
        backup_ms = compute_bellman_backup(values_ms, Migration(*(caution * costs for costs in slots.migration)))
        targets_ms = backup_ms[slots.following] * (slots.following != NONE)[:, None]
    targets = torch.as_tensor((targets_ms - targets_ms.min(axis=1, keepdims=True)) / scale_ms).to(inputs.features)
    weights = torch.softmax(torch.as_tensor(values_ms).to(targets) / (-_LOSS_TEMPERATURE * scale_ms), dim=1)
    return _Example(inputs, targets, weights, sessions.session, sessions.age, cost_ms)


def _train_on_examples(
    model: SessionNetwork, optimizer: torch.optim.Optimizer, examples: list[_Example], rng: np.random.Generator
) -> list[float]:
    """Train `model` for one pass over `examples` in minibatches of whole sessions; return the minibatch losses."""
    inputs = SessionInputs(*map(torch.cat, zip(*(example.inputs for example in examples), strict=True)))
    targets = torch.cat([example.targets for example in examples])
    weights = torch.cat([example.weights for example in examples])
    age = np.concatenate([example.age for example in examples])
    session = np.concatenate(
        [example.session.astype(np.int64) * len(examples) + k for k, example in enumerate(examples)]
    )
    batch_count = max(len(session) // _REQUESTS_PER_BATCH, 1)
    batch_indices, losses = rng.integers(batch_count, size=session.max() + 1)[session], []
    for batch_index in np.unique(batch_indices):
        rows = np.flatnonzero(batch_indices == batch_index)
        sequence = np.unique(session[rows], return_inverse=True)[1]
        index = torch.as_tensor(rows, device=targets.device)
        *batch_inputs, batch_targets, batch_weights = (
            tensor.index_select(0, index) for tensor in (*inputs, targets, weights)
        )
        error = model(SessionInputs(*batch_inputs), sequence, age[rows])[0] - batch_targets
        error = error - (error * batch_weights).sum(dim=1, keepdim=True)  # A common offset changes no decision.
        losses.append(apply_gradient_step(optimizer, (batch_weights * error**2).sum() / len(rows)))
    return losses
