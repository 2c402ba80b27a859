"""The rollout buffer of a `PriceNetwork`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mar_gym.agents.common.features import FeatureExtractor, compute_masked_regrets
from mar_gym.agents.common.networks import LstmState, PriceNetwork
from mar_gym.agents.common.queueing_features import QueueingFeatureExtractor
from mar_gym.agents.common.reward_shaping import ShapingTerms
from mar_gym.agents.heuristics.pricing import compute_supply
from mar_gym.common.arrays import Array
from mar_gym.problem.episodes import Episodes
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.types import DELAY_UNIT_MS
from mar_gym.solvers.prices import add_prices

_MAX_WINDOW_LENGTH = 64  # The number of steps of truncated backpropagation through time.
_DISCOUNT = 0.85  # of shaped regrets, per step. The fluid model accounts for most of an action's later effects.


@dataclass(frozen=True)
class RolloutBuffer:
    """The rollout data of B episodes of T steps on one network, where T is a multiple of `window_count`.

    Prices and regrets are normalized by `extractor.scale_ms`.
    """

    extractor: FeatureExtractor | QueueingFeatureExtractor
    episodes: Episodes
    neighbor_weights: Tensor  # [M, M]
    window_count: int
    window_states: LstmState  # [1, B × window_count, hidden] at the start of each window
    total_cost_ms: Array  # [B]
    credited_cost_ms: Array  # [B, T] the return of each action with a frame rate, otherwise [B, 1] the total
    supply: Array  # [B, T, 2, M] free units and free cache blocks
    is_active: Tensor  # [B, T] false after the end of an episode
    features: Tensor  # [B, T, M, features]
    base_prices: Tensor  # [B, T, M, 3]
    regrets: Tensor  # [B, T, M² + 1]
    actions: Tensor  # [B, T]
    action_probabilities: Tensor  # [B, T]

    @property
    def mean_cost_ms(self) -> float:
        """The mean over the episodes of `total_cost_ms` divided by `episodes.request_counts`."""
        return float((self.total_cost_ms / self.episodes.request_counts).mean())

    def split_windows(self, values: Tensor) -> Tensor:
        """Reshape `values` from [B, T, ...] to [B × window_count, T / window_count, ...]."""
        return values.reshape(len(values) * self.window_count, -1, *values.shape[2:])

    def predict_prices(self, model: PriceNetwork, windows: Array) -> Tensor:
        """Return the prices that `model` predicts in the windows with the indices `windows`."""
        states = self.window_states
        state = states and (states[0][:, windows].contiguous(), states[1][:, windows].contiguous())
        corrections: Tensor = model(self.split_windows(self.features)[windows], self.neighbor_weights, state)[0]
        return self.split_windows(self.base_prices)[windows] + corrections


def compute_action_probabilities(regrets: Tensor, prices: Tensor, temperature: float) -> Tensor:
    """Return the [..., M² + 1] action probabilities softmax(-cost / `temperature`).

    The cost of an action is its entry in `regrets` plus the entries of the [..., M, 3] `prices` for its ECs.
    """
    return torch.softmax(add_prices(regrets, *prices.unbind(-1)) / -temperature, dim=-1)


@torch.no_grad()
def collect_rollout(
    model: PriceNetwork,
    extractor: FeatureExtractor | QueueingFeatureExtractor,
    episodes: Episodes,
    temperature: float,
    occupied_units: Array | None = None,
    expert_actions: Array | None = None,
) -> RolloutBuffer:
    """Run `episodes` with actions that are sampled at `temperature` from `model` on the features of `extractor`.

    The [B, M] `occupied_units` are reserved beforehand. The [B, R] `expert_actions` replace the sampled actions.
    """
    device, simulator = model.head.weight.device, Simulator(episodes)
    if occupied_units is not None:
        simulator.reserve_units(occupied_units)
    network, scale_ms = episodes.instance.network, extractor.scale_ms
    max_length = int(episodes.request_counts.max())
    window_count = -(-max_length // _MAX_WINDOW_LENGTH)
    window_length = -(-max_length // window_count)
    neighbor_weights = torch.tensor(extractor.neighbor_weights).float().to(device)
    transitions: list[tuple[Tensor, ...]] = []
    supplies: list[Array] = []
    shaping_terms: list[ShapingTerms] = []
    states: list[LstmState] = [None]  # The LSTM state before each step.

    def iter_actions() -> Iterator[Array]:
        for step in range(window_count * window_length):
            observations = simulator.observation_views
            inputs = extractor(observations)
            masked_regrets = compute_masked_regrets(inputs, simulator.mask, scale_ms)
            if isinstance(extractor, QueueingFeatureExtractor):
                shaping_terms.append(ShapingTerms.from_model(extractor.model, observations))
            arrays = simulator.requests_left > 0, inputs.features, inputs.base_prices, masked_regrets
            is_active, features, base_prices, regrets = (torch.as_tensor(array, device=device) for array in arrays)
            corrections, state = model(features[:, None], neighbor_weights, states[-1])
            probabilities = compute_action_probabilities(regrets, base_prices + corrections[:, 0], temperature)
            cumulative = probabilities.cumsum(dim=1)
            actions = (cumulative <= torch.rand(len(cumulative), 1, device=device) * cumulative[:, -1:]).sum(dim=1)
            action_probabilities = probabilities.gather(1, actions[:, None])[:, 0]
            transitions.append((is_active, features, base_prices, regrets, actions, action_probabilities))
            supplies.append(compute_supply(network, observations["free_units"], observations["free_cache"]))
            states.append(state)
            if expert_actions is None:
                yield actions.cpu().numpy()
            else:
                yield expert_actions[:, min(step, expert_actions.shape[1] - 1)]

    results = run_rollout(simulator, iter_actions())
    is_active = np.arange(len(results["cost_ms"]))[:, None] < episodes.request_counts
    total_cost_ms = (results["cost_ms"] * is_active).sum(axis=0)
    credited_cost_ms = total_cost_ms[:, None]
    if shaping_terms:
        credited_cost_ms = _sum_shaped_regrets(results["regret"] * is_active * DELAY_UNIT_MS, shaping_terms)
    window_states = _stack_lstm_states(states[:-1:window_length], states[-1])
    columns = (torch.stack(column, dim=1) for column in zip(*transitions, strict=True))
    supply = np.stack(supplies, axis=1)
    return RolloutBuffer(
        extractor,
        episodes,
        neighbor_weights,
        window_count,
        window_states,
        total_cost_ms,
        credited_cost_ms,
        supply,
        *columns,
    )


def _sum_shaped_regrets(regrets_ms: Array, shaping_terms: list[ShapingTerms]) -> Array:
    """Return the [B, T] discounted sums from each step on of the [T, B] `regrets_ms`, shaped by `shaping_terms`."""
    sums_ms, next_cost_to_go_ms = np.zeros((len(regrets_ms) + 1, regrets_ms.shape[1])), np.zeros(regrets_ms.shape[1])
    for step, terms in reversed(list(enumerate(shaping_terms))):
        sums_ms[step] = terms.shape_regrets(regrets_ms[step], next_cost_to_go_ms) + _DISCOUNT * sums_ms[step + 1]
        next_cost_to_go_ms = terms.cost_to_go_ms
    return sums_ms[:-1].T


def _stack_lstm_states(states: list[LstmState], last_state: LstmState) -> LstmState:
    """Stack the `states` of all windows. A None entry is replaced by zeros with the shape of `last_state`."""
    if last_state is None:
        return None
    pairs = [state or (torch.zeros_like(last_state[0]),) * 2 for state in states]
    hidden, cell = (torch.stack(tensors, dim=2).flatten(1, 2) for tensors in zip(*pairs, strict=True))
    return hidden, cell
