"""The training of `lstm-plus` with one slot: imitation of the expert's prices, then a policy gradient on the cost."""

import math

import torch

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.agents.common.demand_statistics import DemandStatistics
from mar_gym.agents.common.training_loop import TrainingLoop, configure_torch
from mar_gym.agents.lstm_plus.config import LstmPlusConfig
from mar_gym.agents.lstm_plus.policy import LstmPlusPolicy
from mar_gym.agents.lstm_plus.price_trainer import NO_IMITATION_REASON, PriceNetworkTrainer
from mar_gym.common.errors import InputError
from mar_gym.common.schema import validate_model

_DEFAULT_IMITATION_FRACTION = 0.2


class LstmPlusLearner:
    """The learner of `lstm-plus` with one slot, which trains a `PriceNetwork` by imitation and policy gradient."""

    def train(self, context: Context, run: Run) -> LstmPlusPolicy:
        """Train on the network or the family of `context` with `run.options`, and return the best epoch's agent."""
        config = validate_model(LstmPlusConfig, run.options, "options")
        has_queueing = context.dimensions.has_queueing
        initial_weights = _load_initial_weights(config, has_queueing)
        if has_queueing:
            _require_queueing_support(context, config, run.has_labels)
        imitation_epochs = 0 if has_queueing else _count_imitation_epochs(config, bool(initial_weights), run.has_labels)
        # The agent uses the stored statistics where it runs without a sampler.
        statistics = {} if context.family or has_queueing else DemandStatistics.from_context(context).to_arrays()
        template = Checkpoint(create_metadata("lstm-plus", config, run.seed, context), statistics)
        with configure_torch(run) as device:
            model = LstmPlusPolicy.create_model(template).to(device)
            model.load_state_dict(initial_weights, strict=False)
            optimizer = torch.optim.Adam(model.parameters(), fused=True)
            trainer = PriceNetworkTrainer(model, optimizer, context, run, config)

            loop = TrainingLoop(context, run, LstmPlusPolicy, template, model, optimizer)
            for epoch, rng in loop.iter_epochs(config.epochs):
                if epoch < imitation_epochs:
                    loop.finish_epoch(trainer.run_imitation_epoch(epoch / imitation_epochs, rng))
                    continue
                if epoch == imitation_epochs:
                    optimizer.state.clear()  # The gradients of the new loss have a different scale.
                progress = (epoch - imitation_epochs) / (config.epochs - imitation_epochs)
                loop.finish_epoch(trainer.run_fine_tuning_epoch(progress, rng))
        return loop.finish_training()


def _require_queueing_support(context: Context, config: LstmPlusConfig, has_labels: bool) -> None:
    """Raise an `InputError` if a network of `context` has no frame rate, or `config` or labels request imitation."""
    if zero_rate_count := sum(not sampler.network.frame_rate_hz for sampler in context.samplers):
        raise InputError(
            "lstm-plus requires frame_rate_hz > 0 on all networks or on none, got frame_rate_hz=0 on "
            f"{zero_rate_count} of {len(context.samplers)}: its inputs differ with and without queueing"
        )
    if has_labels:
        raise InputError(f"lstm-plus does not use labels {NO_IMITATION_REASON}: omit the labels")
    for name in "imitation_share", "learning_rate":
        if (value := getattr(config, name)) and value != getattr(LstmPlusConfig(), name):
            raise InputError(f"options: {name}={value:g} has no effect {NO_IMITATION_REASON}")


def _count_imitation_epochs(config: LstmPlusConfig, is_warm_start: bool, has_labels: bool) -> int:
    fraction = config.imitation_share
    if fraction is None:
        if is_warm_start and config.learning_rate == LstmPlusConfig().learning_rate:
            return 1 if has_labels else 0
        fraction = _DEFAULT_IMITATION_FRACTION
    return math.ceil(config.epochs * fraction - 1e-9)


def _load_initial_weights(config: LstmPlusConfig, has_queueing: bool) -> dict[str, torch.Tensor]:
    """Return the weights of `general` for `has_queueing`, or an empty dict unless `config` implies a warm start."""
    if config.warm_start is False:
        return {}
    general = load_general_checkpoint(has_queueing)
    hidden, layers = general.metadata["settings"]["hidden"], general.metadata["settings"]["layers"]
    if (config.hidden, config.layers) == (hidden, layers):
        return {name: torch.tensor(array) for name, array in general.arrays.items()}
    if config.warm_start:
        raise InputError(
            f"options: warm_start requires hidden={hidden} and layers={layers} as in general, "
            f"got hidden={config.hidden} and layers={config.layers}"
        )
    return {}
