"""A controller whose cost-to-go is a graph neural network in plain torch, trained on hindsight labels.

mar-gym train examples/gnn_controller.py:GnnController --scenario sessions --out gnn.safetensors
mar-gym evaluate gnn.safetensors weighted --scenario sessions

As a script, it trains and evaluates on `sessions`. Pass a number of training episodes to change the default of 300.
"""

import sys

import numpy as np
import safetensors.torch
import torch
from torch import nn

from mar_gym.benchmarks import evaluate
from mar_gym.solvers import HindsightLabels, solve

SCALE_MS = 5.0  # The unit of the network's inputs and outputs.
TEMPERATURE_MS = 5.0  # of the softmax that weights each action in the loss
FEATURE_COUNT = 11
SLOTS_PER_BATCH = 16


def build_features(slot):
    """Return the [R, M, FEATURE_COUNT] features of the edges between the requests and the edge clouds of `slot`."""
    network, requests = slot.network, slot.requests
    costs = slot.weighted(migration=0).costs
    delay_ms = network.to_ec_ms[requests.source]
    next_delay_ms = requests.mobility.end_probabilities[requests.pattern] @ network.to_ec_ms
    costs_ms = np.stack([costs.compute_ms, costs.storage_ms, delay_ms, next_delay_ms])
    features = np.broadcast_arrays(
        *(costs_ms - costs_ms.min(axis=2, keepdims=True)) / SCALE_MS,
        (next_delay_ms - delay_ms) / SCALE_MS,
        slot.migration_costs.objects_ms[:, None] / SCALE_MS,
        network.units / network.units.max(initial=1),
        network.compute_ghz / network.compute_ghz.mean() - 1,
        network.between_ms.mean(axis=1) / SCALE_MS,
        4 * min(2 * len(requests) / max(network.units.sum(), 1), 1.5) - 3,  # the load
        2 / slot.slots_left,
    )
    return torch.tensor(np.stack(features, axis=-1), dtype=torch.float32)


class GraphLayer(nn.Module):
    """One round of message passing on the complete bipartite graph of each slot's requests and edge clouds."""

    def __init__(self, width):
        super().__init__()
        self.from_edge, self.from_request, self.from_edge_cloud, self.output = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, edges, slot_index):
        """Update the [R, M, width] states `edges`, in which request r belongs to the slot `slot_index[r]`."""
        request_counts = torch.bincount(slot_index)
        totals = edges.new_zeros(len(request_counts), *edges.shape[1:]).index_add(0, slot_index, edges)
        edge_clouds = self.from_edge_cloud(totals / request_counts[:, None, None]).index_select(0, slot_index)
        requests = self.from_request(edges.mean(dim=1, keepdim=True))
        return edges + self.output(torch.relu(self.from_edge(edges) + requests + edge_clouds))


class CostToGoNetwork(nn.Module):
    """A graph network that predicts the cost-to-go of each action, up to a constant for each request."""

    def __init__(self, width, depth):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURE_COUNT, width), nn.ReLU())
        self.layers = nn.ModuleList(GraphLayer(width) for _ in range(depth))
        self.decoder = nn.Linear(width, 4)

    def forward(self, features, slot_index):
        """Return the [R, M² + 1] costs-to-go in ms for the `features` of the slots `slot_index`."""
        edges = self.encoder(features)
        for layer in self.layers:
            edges = layer(edges, slot_index)
        compute, storage, colocation, cloud = self.decoder(edges).unbind(-1)
        pairs = compute[:, :, None] + storage[:, None, :] + torch.diag_embed(colocation)
        return SCALE_MS * torch.cat([pairs.flatten(1), cloud.mean(dim=1, keepdim=True)], dim=1)


def label_episode(instance):
    """Return the features, the costs-to-go and the priced costs of each slot of `instance` but the last."""
    return [
        (
            build_features(labels.slot),
            torch.tensor(labels.cost_to_go_ms).float(),
            torch.tensor(labels.priced_cost_ms).float(),
        )
        for labels in HindsightLabels(instance, step_count=60).iter_slots()
        if labels.slot.slots_left > 1
    ]


class GnnController:
    """A learner that regresses the hindsight cost-to-go. `train` returns `self`, which is then the controller."""

    def __init__(self, episodes=300, epochs=8, width=32, depth=2, learning_rate=0.005):
        self.network = CostToGoNetwork(width, depth)
        self.episodes = episodes
        self.epochs = epochs
        self.learning_rate = learning_rate

    def train(self, context, run):
        """Label training episodes of `context`, fit the network, log the loss to `run`, and return the controller."""
        torch.set_num_threads(1)
        episodes = context.demand.episodes(self.episodes, seed=run.seed)
        examples = [example for instance in episodes for example in label_episode(instance)]
        optimizer = torch.optim.AdamW(self.network.parameters())
        batch_count = -(-len(examples) // SLOTS_PER_BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, self.epochs * batch_count)
        for epoch in range(1, self.epochs + 1):
            total_loss = 0.0
            for indices in torch.randperm(len(examples)).split(SLOTS_PER_BATCH):
                loss = self.compute_loss([examples[index] for index in indices])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total_loss += loss.item()
            run.report(epoch, {"train/loss": total_loss / batch_count})
        return self

    def compute_loss(self, examples):
        """Return the squared error on `examples`, weighted toward the actions that the controller is likely to take."""
        features, target_ms, priced_cost_ms = map(torch.cat, zip(*examples, strict=True))
        slot_index = torch.repeat_interleave(torch.tensor([len(example[0]) for example in examples]))
        predicted_ms = self.network(features, slot_index)
        weights = torch.softmax(-(priced_cost_ms + predicted_ms.detach()) / TEMPERATURE_MS, dim=1)
        error_ms = predicted_ms - target_ms
        error_ms = error_ms - (weights * error_ms).sum(dim=1, keepdim=True)  # A common offset changes no decision.
        return (weights * error_ms**2).sum(dim=1).mean()

    @torch.no_grad()
    def decide(self, slot):
        """Return the plan that minimizes the cost of `slot` plus the predicted cost-to-go."""
        if slot.slots_left == 1:
            return solve(slot, quick=True, verify=False)
        cost_to_go_ms = self.network(build_features(slot), torch.zeros(len(slot.requests), dtype=torch.long))
        return solve(slot, extra_costs_ms=cost_to_go_ms, quick=True, verify=False)

    def save(self, directory):
        """Write the network weights to `directory`."""
        safetensors.torch.save_model(self.network, directory / "network.safetensors")

    def load(self, directory):
        """Read the network weights from `directory`."""
        safetensors.torch.load_model(self.network, directory / "network.safetensors")


if __name__ == "__main__":
    episode_count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    options = {"GnnController": {"episodes": episode_count}, "weighted": {"episodes": min(episode_count, 24)}}
    print(evaluate([GnnController, "weighted", "greedy"], "sessions", options=options))
