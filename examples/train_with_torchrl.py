"""Train TorchRL's PPO on the native vector environment, and compare it with the baselines.

Usage: python examples/train_with_torchrl.py [STEPS]
"""

import sys

import gymnasium
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, MaskedCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mar_gym.benchmarks import evaluate

STEPS_PER_BATCH = 1920

total_steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300_000
torch.set_num_threads(1)
torch.manual_seed(0)

envs = gymnasium.make_vec("mar_gym:MarPlacement-v0", 64, observation_format="flat", autoreset_mode="Disabled")
env = GymWrapper(envs, categorical_action_encoding=True)
env.set_seed(0)
observation_size = envs.single_observation_space["observation"].shape[0]
network = MLP(observation_size, int(envs.single_action_space.n), num_cells=[64, 64])
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["logits"]),
    in_keys={"logits": "logits", "mask": "action_mask"},
    distribution_class=MaskedCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(observation_size, 1, num_cells=[64, 64]), ["observation"])
loss_module = ClipPPOLoss(actor, critic, normalize_advantage=True)
advantage_module = GAE(gamma=1.0, lmbda=0.8, value_network=critic)
optimizer = torch.optim.Adam(loss_module.parameters(), 2e-3)
batch_count = max(total_steps // STEPS_PER_BATCH, 1)
for batch in Collector(env, actor, frames_per_batch=STEPS_PER_BATCH, total_frames=STEPS_PER_BATCH * batch_count):
    with torch.no_grad():
        batch = advantage_module(batch).reshape(-1)
    # Optimise for three epochs of four minibatches.
    for indices in torch.cat([torch.randperm(len(batch)) for _ in range(3)]).chunk(12):
        losses = loss_module(batch[indices])
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()


def place(observation, mask):
    """Return the action with the highest logit for `observation`, among those that `mask` allows."""
    with torch.no_grad():
        logits = network(torch.from_numpy(observation["observation"]))
    return int(logits.masked_fill(~torch.from_numpy(mask), -1e9).argmax())


place.observation_format = "flat"
print(evaluate({"torchrl": place, "greedy": "greedy", "price": "price"}, "paper"))
