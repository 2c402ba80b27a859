"""The training of `ppo`: sb3-contrib's MaskablePPO with a `PriceNetwork` as its actor."""

from dataclasses import replace

import numpy as np
import torch

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.common.config import QUEUEING_STEP_WEIGHT
from mar_gym.agents.common.training_loop import TrainingLoop, anneal_learning_rate, configure_torch
from mar_gym.agents.lstm_plus.config import LstmPlusConfig
from mar_gym.agents.lstm_plus.price_trainer import NO_IMITATION_REASON, PriceNetworkTrainer
from mar_gym.agents.ppo.algorithm import ActorCritic, PricePpo, Sb3Policy
from mar_gym.agents.ppo.config import PpoConfig, SessionPpoConfig
from mar_gym.agents.ppo.env import PricedEnv, QueueingEnv, SessionBuffer
from mar_gym.agents.ppo.policy import PpoPolicy
from mar_gym.common.errors import InputError, require_extra
from mar_gym.common.schema import validate_model
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.generators.sampler import Sampler

with require_extra("rl", "ppo"):
    from stable_baselines3.common.logger import Logger

_DEFAULT_WARM_START_EPOCHS = 5
_MAX_SLOTS_PER_ROLLOUT, _MAX_SLOTS_PER_UPDATE = 40, 10
_LOAD_RANGE = 0.45, 1.05
_SB3_TAGS = "train/value_loss", "train/approx_kl", "train/entropy_loss"
_REPORTED_TAGS = "train/value_loss", "train/kl", "train/entropy_loss", "train/return"


class PpoLearner:
    """The learner of `ppo`, which trains a `PriceNetwork` with `MaskablePPO` in a `ShapedEnv`."""

    def train(self, context: Context, run: Run) -> PpoPolicy:
        """Train on the network of `context` with `run.options`, and return the best epoch's agent."""
        sampler, slot_count = context.demand, context.dimensions.slot_count
        assert sampler is not None
        config = validate_model(SessionPpoConfig if slot_count > 1 else PpoConfig, run.options, "options")
        warm_start_epochs = _DEFAULT_WARM_START_EPOCHS if config.warm_start is True else int(config.warm_start)
        has_queueing = context.dimensions.has_queueing
        if has_queueing and warm_start_epochs:
            raise InputError(f"options: warm_start={config.warm_start} has no effect {NO_IMITATION_REASON}")
        rollout_size = config.rollout_size // (QUEUEING_STEP_WEIGHT if has_queueing else 1)
        rollout_steps = sampler.requests_per_slot * min(slot_count, _MAX_SLOTS_PER_ROLLOUT)
        update_steps = sampler.requests_per_slot * min(slot_count, _MAX_SLOTS_PER_UPDATE)
        env_count = max(rollout_size // (rollout_steps * context.network.edge_clouds), 2)
        env_class = QueueingEnv if has_queueing else PricedEnv
        env = env_class(env_count, sampler)
        statistics = env.extractor.statistics.to_arrays() if isinstance(env, PricedEnv) else {}
        template = Checkpoint(create_metadata("ppo", config, run.seed, context), statistics)

        with configure_torch(run) as device:
            actor = PpoPolicy.create_model(template).to(device)
            actor_critic = ActorCritic(actor, env.extractor, config)
            ppo = PricePpo(
                Sb3Policy,
                env,
                n_steps=update_steps,
                batch_size=max(env_count * update_steps // config.minibatches, 2),
                n_epochs=config.passes,
                gamma=1.0,
                gae_lambda=config.gae_lambda,
                clip_range=config.clip_range,
                ent_coef=config.entropy,
                rollout_buffer_class=SessionBuffer,
                policy_kwargs={"actor_critic": actor_critic, "net_arch": [], "ortho_init": False},
                device=device,
            )
            ppo.set_logger(Logger(None, []))
            optimizer, buffer = ppo.policy.optimizer, ppo.rollout_buffer
            ppo.lr_schedule = lambda _: optimizer.param_groups[0]["lr"]  # The loop below sets the learning rate.
            assert isinstance(buffer, SessionBuffer)
            buffer.discount = config.session_discount if isinstance(config, SessionPpoConfig) else 0.0
            imitation_config = LstmPlusConfig(epoch_size=config.rollouts * config.rollout_size)
            imitation = PriceNetworkTrainer(actor, optimizer, context, run, imitation_config)

            loop = TrainingLoop(context, run, PpoPolicy, template, actor, optimizer, trained_module=ppo.policy)
            for epoch, rng in loop.iter_epochs(warm_start_epochs + config.epochs):
                if epoch < warm_start_epochs:
                    loop.finish_epoch(imitation.run_imitation_epoch(epoch / warm_start_epochs, rng))
                    continue
                if epoch == warm_start_epochs:
                    optimizer.state.clear()  # The gradients of the new loss have a different scale.
                anneal_learning_rate(optimizer, config.learning_rate, (epoch - warm_start_epochs) / config.epochs)
                metrics = []
                for _ in range(config.rollouts):
                    is_rescaled = rng.random() < config.other_loads
                    env_sampler = _rescale_units(sampler, rng.uniform(*_LOAD_RANGE)) if is_rescaled else sampler
                    buffer.env = env = env_class(env_count, env_sampler)
                    env.seed(int(rng.integers(2**62)))
                    ppo.set_env(env)
                    actor_critic.neighbor_weights = torch.tensor(env.extractor.neighbor_weights).float().to(device)
                    with fork_global_rngs(int(rng.integers(2**62))):  # SB3 shuffles with NumPy's global generator.
                        ppo.learn(env_count * rollout_steps)
                    sb3_metrics = [ppo.logger.name_to_value[tag] for tag in _SB3_TAGS]
                    metrics.append([*sb3_metrics, env.total_reward / env_count])
                loop.finish_epoch(dict(zip(_REPORTED_TAGS, np.mean(metrics, axis=0).tolist(), strict=True)))
        return loop.finish_training()


def _rescale_units(sampler: Sampler, load: float) -> Sampler:
    """Return `sampler` on a network whose units are scaled so that the requests use the fraction `load` of them."""
    units = sampler.network.units
    scaled = np.ceil(units * 2 * sampler.requests_per_slot / (load * max(units.sum(), 1)) - 1e-9).astype(units.dtype)
    return replace(sampler, network=replace(sampler.network, units=scaled))
