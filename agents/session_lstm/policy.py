"""The controller of `lstm-plus` with several slots."""

import math
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.common.networks import LstmState, use_single_thread
from mar_gym.agents.common.policies import NeuralPolicy
from mar_gym.agents.controllers.lookahead import require_training_conditions
from mar_gym.agents.session_lstm.features import (
    EC_FEATURE_COUNT,
    HEURISTIC_HORIZONS,
    REQUEST_FEATURE_COUNT,
    NormalizationConstants,
    SessionInputs,
    SessionTimeline,
)
from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.problem.requests import NONE
from mar_gym.problem.slot import Slot
from mar_gym.solvers import solve
from mar_gym.solvers.prices import add_prices


class SessionNetwork(nn.Module):
    """An LSTM over each session's history that predicts its cost-to-go. The attribute names are checkpoint keys."""

    def __init__(self, ec_count: int, hidden_size: int) -> None:
        super().__init__()
        horizon_count = len(HEURISTIC_HORIZONS)
        self.encode = nn.Linear(REQUEST_FEATURE_COUNT + EC_FEATURE_COUNT * ec_count, hidden_size)
        self.types = nn.Embedding.from_pretrained(torch.zeros(limits.MAX_REQUEST_TYPES, hidden_size), freeze=False)
        self.lstm = nn.LSTM(hidden_size, -(-hidden_size // 2))
        self.think = nn.Sequential(nn.Linear(hidden_size + self.lstm.hidden_size, 2 * hidden_size), nn.ReLU())
        self.places = nn.Linear(2 * hidden_size, 3 * ec_count)  # Outputs three prices per EC.
        self.mix = nn.Linear(2 * hidden_size, 1 + horizon_count)  # Outputs the weights of the heuristics.
        with torch.no_grad():
            for parameter in *self.places.parameters(), self.mix.weight:
                parameter.zero_()
            self.mix.bias.copy_(torch.tensor([0.0] + [0.6 / horizon_count] * horizon_count))

    def forward(
        self, inputs: SessionInputs, sequence: Array, step: Array, state: LstmState = None
    ) -> tuple[Tensor, LstmState]:
        """Return the normalized [R, M² + 1] cost-to-go and the new `state`.

        Row r of `inputs` is element `step[r]` of the sequence `sequence[r]`. The sequences are padded to one length,
        which is faster than a `PackedSequence`, so the new `state` is valid only for the longest ones.
        """
        encoded = torch.relu(self.encode(inputs.features) + self.types(inputs.request_type))
        shape = int(step.max()) + 1, int(sequence.max()) + 1
        index = torch.as_tensor(np.ravel_multi_index((step, sequence), shape), device=encoded.device)
        padded = encoded.new_zeros(math.prod(shape), encoded.shape[1]).index_copy_(0, index, encoded)
        lstm_output, state = self.lstm(padded.view(*shape, -1), state)
        hidden = self.think(torch.cat([encoded, lstm_output.flatten(0, 1).index_select(0, index)], dim=1))
        estimate = (self.mix(hidden)[:, :, None] * inputs.heuristics).sum(dim=1)
        prices = self.places(hidden).unflatten(1, (-1, 3))
        return add_prices(estimate, *prices.unbind(-1)) * inputs.horizon_weight, state


class SessionLstmPolicy(NeuralPolicy[SessionNetwork]):
    """A controller that minimizes each slot's cost plus the cost-to-go that a `SessionNetwork` predicts."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._constants = NormalizationConstants.from_arrays(checkpoint.arrays)
        self._previous_slot: dict[int, tuple[int, int]] = {}  # The row and the source of each session.
        self._state: LstmState = None

    @classmethod
    @override
    def create_model(cls, checkpoint: Checkpoint) -> SessionNetwork:
        return SessionNetwork(checkpoint.network.edge_clouds, checkpoint.metadata["settings"]["hidden"])

    def decide(self, slot: Slot) -> Array:
        """Return the actions that minimize the cost of `slot` plus the predicted cost-to-go."""
        require_training_conditions(self, slot.network)
        sources, sessions, request_count = slot.requests.source.tolist(), slot.session.tolist(), len(slot.requests)
        previous = [self._previous_slot.get(key, (NONE, source)) for key, source in zip(sessions, sources, strict=True)]
        rows, previous_sources = np.array(previous).T
        has_moved, slots_left = (previous_sources != sources) & (slot.age > 0), np.full(request_count, slot.slots_left)
        starts = np.array([0, request_count])
        timeline = SessionTimeline(slot.age, slots_left, has_moved, starts, slot.network.units[None])
        inputs = SessionInputs.from_instance(slot.weighted(migration=0).to_writable(), timeline, self._constants)
        with torch.inference_mode(), use_single_thread():
            is_continued = torch.from_numpy((rows != NONE) & (slot.age > 0))[:, None]
            state = self._state and (self._state[0][:, rows] * is_continued, self._state[1][:, rows] * is_continued)
            cost_to_go, self._state = self.model(inputs, np.arange(request_count), np.zeros_like(rows), state)
        self._previous_slot = dict(zip(sessions, enumerate(sources), strict=True))
        return solve(
            slot, extra_costs_ms=cost_to_go.numpy() * self._constants.scale_ms, quick=True, verify=False
        ).actions
