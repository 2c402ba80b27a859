"""Train Tianshou's DQN on the registered environment, and compare it with the baselines.

Usage: python examples/train_with_tianshou.py [STEPS]
"""

import sys

import gymnasium
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from mar_gym.benchmarks import evaluate

total_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000
torch.set_num_threads(1)
torch.manual_seed(0)

envs = DummyVectorEnv([lambda: gymnasium.make("mar_gym:MarPlacement-v0", observation_format="tianshou")] * 8)
envs.seed(0)
observation_space, action_space = envs.observation_space[0], envs.action_space[0]
network = Net(state_shape=observation_space["obs"].shape, action_shape=int(action_space.n), hidden_sizes=[128, 128])
policy = DiscreteQLearningPolicy(model=network, action_space=action_space, eps_training=0.1)
dqn = DQN(
    policy=policy, optim=AdamOptimizerFactory(lr=5e-4), gamma=1.0, n_step_return_horizon=3, target_update_freq=200
)
collector = Collector(dqn, envs, VectorReplayBuffer(50_000, len(envs)), exploration_noise=True)
dqn.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=total_steps,
        collection_step_num_env_steps=16,
        update_step_num_gradient_steps_per_sample=0.25,
        batch_size=128,
        show_progress=False,
    )
)


class TianshouAgent:
    """A batched agent that runs the trained policy."""

    observation_format = "tianshou"

    def start(self, context, seeds):
        """Return the policy for a batch of episodes. It is deterministic, so it ignores `context` and `seeds`."""
        return lambda observations, masks: policy(Batch(obs=observations, info={})).act


print(evaluate({"tianshou": TianshouAgent, "greedy": "greedy", "price": "price"}, "paper"))
