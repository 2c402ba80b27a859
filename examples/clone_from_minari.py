"""Train a policy by behaviour cloning on a Minari data set of optimal plans, and compare it with the baselines.

Usage: python examples/clone_from_minari.py [STEPS]
"""

import sys
import tempfile

import numpy as np
import torch
from torch import nn

from mar_gym.agents import write_dataset
from mar_gym.benchmarks import evaluate

STEPS_PER_EPISODE = 30

total_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000
torch.set_num_threads(1)
torch.manual_seed(0)

# Alternatively, run `mar-gym dataset optim` and call minari.load_dataset("mar-gym/optim-v0").
with tempfile.TemporaryDirectory() as directory:
    episodes = list(write_dataset("optim", "paper", max(total_steps // STEPS_PER_EPISODE, 1), out=directory))
features, masks = (
    torch.from_numpy(np.concatenate([episode.observations[key][:-1] for episode in episodes]))
    for key in ("observation", "action_mask")
)
actions = torch.from_numpy(np.concatenate([episode.actions for episode in episodes]))

network = nn.Sequential(nn.Linear(features.shape[1], 128), nn.ReLU(), nn.Linear(128, masks.shape[1]))
optimizer = torch.optim.Adam(network.parameters(), 2e-3)
for _ in range(10):
    for indices in torch.randperm(len(actions)).split(128):
        logits = network(features[indices]).masked_fill(~masks[indices], -1e9)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, actions[indices]).backward()
        optimizer.step()


class ClonedAgent:
    """A batched agent that selects the valid action with the highest logit."""

    observation_format = "flat"

    def start(self, context, seeds):
        """Return the policy for a batch of episodes. It is deterministic, so it ignores `context` and `seeds`."""

        def policy(observations, masks):
            logits = network(torch.from_numpy(observations["observation"])).detach().numpy()
            # The data set has one more action than `masks`: the cloud, which is always valid.
            is_valid = np.column_stack([masks, np.ones(len(masks), bool)])
            return np.where(is_valid, logits, -np.inf).argmax(axis=1)

        return policy


print(evaluate({"clone": ClonedAgent, "greedy": "greedy", "price": "price"}, "paper"))
