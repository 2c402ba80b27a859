"""The policy of `lstm` and `lstm-masked`."""

from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from mar_gym.agents.base import Context, Policy
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.common.networks import LstmState, use_single_thread
from mar_gym.agents.common.policies import NeuralPolicy
from mar_gym.agents.heuristics.slot_tracker import SlotTracker
from mar_gym.common.arrays import Array
from mar_gym.simulator.observation_schema import Observations


class RouteLstm(nn.Module):
    """The paper's model: router embeddings, two LSTM layers with dropout, and one logit per edge action."""

    def __init__(self, router_count: int, action_count: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.source, self.destination = nn.Embedding(router_count, hidden_size), nn.Embedding(router_count, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers=2, dropout=dropout, batch_first=True)
        self.classify = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden_size, action_count))

    def forward(self, source: Tensor, destination: Tensor, state: LstmState = None) -> tuple[Tensor, LstmState]:
        """Map the [B, T] routers `source` and `destination` to [B, T, M²] logits and the new `state`."""
        outputs, state = self.lstm(self.source(source) + self.destination(destination), state)
        return self.classify(outputs), state


class LstmPolicy(NeuralPolicy[RouteLstm]):
    """An online agent that selects the action with the maximum logit. `lstm-masked` excludes invalid actions."""

    @classmethod
    @override
    def create_model(cls, checkpoint: Checkpoint) -> RouteLstm:
        config, network = checkpoint.metadata["settings"], checkpoint.network
        return RouteLstm(network.topology.routers, network.cloud_action, config["hidden"], config["dropout"])

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for a batch of episodes in `context`. It is deterministic, so it ignores `seeds`."""
        self.require_network(context.network)
        slot_tracker = SlotTracker()
        state: LstmState = None

        def select_actions(observations: Observations, masks: Array) -> Array:
            nonlocal state
            routers = (torch.from_numpy(observations[name][:, None]) for name in ("source", "destination"))
            is_new_slot = slot_tracker.detect_new_slots(observations)
            with torch.inference_mode(), use_single_thread():
                if is_new_slot is not None and state is not None:
                    is_same_slot = torch.from_numpy(~is_new_slot)[:, None]
                    state = state[0] * is_same_slot, state[1] * is_same_slot
                logits, state = self.model(*routers, state)
            scores = logits[:, 0].numpy()
            if self.name == "lstm-masked":
                scores = np.where(masks, scores, -np.inf)
            return np.asarray(scores.argmax(axis=1))

        return select_actions
