"""Train MaskablePPO with its default hyperparameters on the registered environment, and compare it with the baselines.

Usage: python examples/train_with_sb3.py [STEPS]
"""

import sys

import gymnasium
import torch
from sb3_contrib import MaskablePPO

from mar_gym.agents import from_sb3
from mar_gym.benchmarks import evaluate

total_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 196_608  # 96 rollouts of 2,048 steps
torch.set_num_threads(1)  # More threads slow down a neural network this small.

env = gymnasium.make("mar_gym:MarPlacement-v0", scenario="paper")
model = MaskablePPO("MultiInputPolicy", env, seed=0, verbose=1).learn(total_steps)
print(evaluate({"maskable-ppo": from_sb3(model), "greedy": "greedy", "price": "price"}, "paper"))
