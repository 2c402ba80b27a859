"""Train TorchRL's PPO with one policy that all sessions share, and compare it with a random valid action.

Usage: python examples/train_multi_agent.py [EPISODES]
"""

import sys

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

import mar_gym
from mar_gym.agents import from_pettingzoo
from mar_gym.benchmarks import evaluate

SLOTS_PER_EPISODE = 40
OBSERVATION_KEY = "observation", "observation"

episode_count = int(sys.argv[1]) if len(sys.argv) > 1 else 25
torch.set_num_threads(1)
torch.manual_seed(0)

sessions_env = mar_gym.SessionsEnv("sessions", "flat", fixed_agents=True)
env = PettingZooWrapper(sessions_env, seed=0)  # The data of all agents is in the group "agent".
observation_size = sessions_env.observation_space("agent_0")["observation"].shape[0]
network = MLP(observation_size, int(sessions_env.action_space("agent_0").n), num_cells=[128])
actor = ProbabilisticActor(
    TensorDictModule(network, [OBSERVATION_KEY], ["logits"]),
    in_keys={"logits": "logits", "mask": "action_mask"},
    distribution_class=MaskedCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(observation_size, 1, num_cells=[64]), [OBSERVATION_KEY])
loss_module = ClipPPOLoss(actor, critic, normalize_advantage=True)
optimizer = torch.optim.Adam(loss_module.parameters(), 2e-3)


def sample_actions(step):
    """Sample an action for each agent of `step`."""
    actor(step["agent"])
    return step


total_slots = SLOTS_PER_EPISODE * episode_count
for episode in Collector(
    env, sample_actions, frames_per_batch=SLOTS_PER_EPISODE, total_frames=total_slots, trust_policy=True
):
    is_active = episode["agent", "info", "is_active"].bool()
    batch = episode["agent"][is_active]  # one row per request
    # The discount is 0: a session learns to minimise the cost of its request, which includes the migration.
    batch["value_target"] = episode["next", "agent", "reward"][is_active]
    with torch.no_grad():
        batch["advantage"] = batch["value_target"] - critic(batch)["state_value"]
    # Optimise for four epochs of eight minibatches.
    for indices in torch.cat([torch.randperm(len(batch)) for _ in range(4)]).chunk(32):
        losses = loss_module(batch[indices])
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_entropy"] + losses["loss_critic"]).backward()
        optimizer.step()
    print(f"{len(batch)} requests, mean cost {episode['next', 'agent', 'info', 'cost_ms'][is_active].mean():.2f} ms")


def select_action(observation):
    """Return the valid action with the highest logit for one session's `observation`."""
    with torch.no_grad():
        logits = network(torch.from_numpy(observation["observation"])).numpy()
    return int(np.where(observation["action_mask"], logits, -np.inf).argmax())


def select_random_action(observation, mask, rng):
    """Return a random action from `rng` that is valid in `mask`, given all earlier placements of the slot."""
    return rng.choice(np.flatnonzero(mask))


agents = {"shared-ppo": from_pettingzoo(select_action, env=sessions_env), "random-valid": select_random_action}
print(evaluate(agents | {"greedy": "greedy"}, "sessions", episodes=20))
