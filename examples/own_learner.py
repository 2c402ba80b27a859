"""PPO in one file of plain torch, as a custom learner that mar-gym trains, saves and evaluates like a built-in one.

mar-gym train examples/own_learner.py:MyPPO --out my_ppo.safetensors
mar-gym train examples/own_learner.py:MyPPO --out my_ppo.safetensors --device cuda --option num_envs=4096
mar-gym study examples/own_learner.toml --out runs/custom

The checkpoint has the best validated agent. After Ctrl-C, the same command resumes, and ends with the same result.
"""

import functools

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.distributions import Categorical

from mar_gym.benchmarks import evaluate

GAE_LAMBDA = 0.8
CLIP_RANGE = 0.2
UPDATES_PER_EPOCH = 10  # Each epoch ends with a validation, and saves the training state.


class ActorCritic(nn.Module):
    """An actor-critic network that computes a price for each edge cloud.

    The logit of an action decreases with its regret and with the prices of its compute and storage edge clouds.
    """

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
        self.price = nn.Linear(width, 1)
        self.value = nn.Linear(width, 1)

    def forward(self, free_units, requests_left, regret, mask):
        """Return the action distribution and the value for a batch of inputs from `convert_to_tensors`."""
        demand = (2 * requests_left[:, None] / free_units.shape[1]).expand_as(free_units)  # units per edge cloud
        features = self.body(torch.stack([free_units / 10, demand / 10, (free_units - demand) / 4], dim=-1))
        price = self.price(features)
        logits = -10 * (regret + (price + price.transpose(1, 2)).flatten(1))
        return Categorical(logits=logits.masked_fill(~mask, -1e8)), self.value(features).sum(dim=(1, 2))


def convert_to_tensors(observations, masks, device):
    """Copy batched `observations` and `masks` to `device`, as the arguments of `ActorCritic.forward`."""
    arrays = observations["free_units"], observations["requests_left"], observations["regret"]
    return *(torch.tensor(array, device=device).float() for array in arrays), torch.tensor(masks, device=device)


class MyPPO:
    """A PPO learner. `train` returns `self`, so the same object is also the trained agent."""

    def __init__(self, width=32, updates=60, learning_rate=0.003, num_envs=128, num_steps=32):
        self.network = ActorCritic(width)
        self.device = "cpu"  # `train` moves the network to `run.device`. A loaded checkpoint runs on the CPU.
        self.updates = updates
        self.learning_rate = learning_rate
        self.num_envs = num_envs
        self.num_steps = num_steps

    def train(self, context, run):
        """Train on the environments of `context`, log the metrics to `run`, and return the trained agent."""
        torch.set_num_threads(1)
        self.device = device = run.device
        self.network.to(device)
        envs = context.make_vec(self.num_envs, autoreset_mode="SameStep")
        optimizer = torch.optim.Adam(self.network.parameters(), self.learning_rate)
        finished_updates = self.load_state(run.resume_directory, optimizer) if run.resume_directory else 0
        for update in range(finished_updates + 1, self.updates + 1):
            if (update - 1) % UPDATES_PER_EPOCH == 0:  # An epoch has its own seed, so resuming changes nothing.
                seed = int(np.random.default_rng([run.seed, update]).integers(2**62))
                torch.manual_seed(seed)
                observations, info = envs.reset(seed=seed)
            optimizer.param_groups[0]["lr"] = self.learning_rate * (1 - (update - 1) / self.updates)

            # Collect a rollout.
            samples, transitions = [], []
            with torch.no_grad():
                for _ in range(self.num_steps):
                    inputs = convert_to_tensors(observations, info["action_mask"], device)
                    distribution, value = self.network(*inputs)
                    action = distribution.sample()
                    observations, reward, terminated, _, info = envs.step(action.cpu().numpy())
                    samples.append((*inputs, action, distribution.log_prob(action), value))
                    reward = torch.tensor(reward, dtype=torch.float32, device=device)
                    transitions.append((reward, torch.tensor(~terminated, device=device), value))
                _, next_value = self.network(*convert_to_tensors(observations, info["action_mask"], device))

            # Compute the generalised advantage estimates, without discounting.
            advantage, reversed_advantages = torch.zeros(self.num_envs, device=device), []
            for reward, non_terminal, value in reversed(transitions):
                advantage = reward + non_terminal * (next_value + GAE_LAMBDA * advantage) - value
                reversed_advantages.append(advantage)
                next_value = value
            advantages = torch.cat(reversed_advantages[::-1])
            *inputs, actions, old_log_probs, old_values = map(torch.cat, zip(*samples, strict=True))

            # Optimise for two epochs of eight minibatches.
            for indices in torch.cat([torch.randperm(len(actions), device=device) for _ in range(2)]).chunk(16):
                distribution, values = self.network(*(tensor[indices] for tensor in inputs))
                ratio = (distribution.log_prob(actions[indices]) - old_log_probs[indices]).exp()
                clipped_ratio = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
                normalized_advantages = (advantages[indices] - advantages.mean()) / (advantages.std() + 1e-8)
                policy_loss = -torch.min(ratio * normalized_advantages, clipped_ratio * normalized_advantages).mean()
                value_loss = ((values - old_values[indices] - advantages[indices]) ** 2).mean()
                optimizer.zero_grad()
                (policy_loss + 0.5 * value_loss).backward()
                nn.utils.clip_grad_norm_(self.network.parameters(), 0.5)
                optimizer.step()

            if update % UPDATES_PER_EPOCH == 0 or update == self.updates:
                total_steps = update * self.num_envs * self.num_steps
                metrics = {"validation/gap_ms": run.validate(self), "train/value_loss": value_loss.item()}
                run.report(total_steps, metrics)
                run.save_state(functools.partial(self.save_state, optimizer=optimizer, update=update))
        return self

    def save_state(self, directory, optimizer, update):
        """Write the training state after `update` to `directory`."""
        state = {"network": self.network.state_dict(), "optimizer": optimizer.state_dict(), "update": update}
        torch.save(state, directory / "state.pt")

    def load_state(self, directory, optimizer):
        """Restore the network and `optimizer` from `directory`, and return the number of finished updates."""
        state = torch.load(directory / "state.pt", map_location="cpu")
        self.network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        return state["update"]

    def start(self, context, seeds):
        """Return the policy for a batch of episodes. It is deterministic, so it ignores `context` and `seeds`."""

        @torch.no_grad()
        def policy(observations, masks):
            distribution, _ = self.network(*convert_to_tensors(observations, masks, self.device))
            return distribution.mode.cpu().numpy()

        return policy

    def save(self, directory):
        """Write the network weights to `directory`."""
        safetensors.torch.save_model(self.network, directory / "network.safetensors")

    def load(self, directory):
        """Read the network weights from `directory`."""
        safetensors.torch.load_model(self.network, directory / "network.safetensors")


if __name__ == "__main__":
    print(evaluate([MyPPO, "price", "greedy"], "paper"))
