"""`PriceNetwork`, and utilities for torch modules. The attribute names of a module are checkpoint keys."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from mar_gym.agents.common.features import CACHE_DEMAND_FEATURE, COMPUTE_MIGRATION_FEATURE, STORAGE_MIGRATION_FEATURE
from mar_gym.common.arrays import Array

type LstmState = tuple[Tensor, Tensor] | None


class PriceNetwork(nn.Module):
    """A graph neural network that predicts corrections to the compute, storage and colocation price of each EC.

    All ECs use the same weights. Each receives its features, those of its neighbors, and the mean over all ECs.

    Args:
        feature_count: The number of input features per EC.
        hidden_size: The width of all layers.
        layer_count: The number of message-passing layers.
        embedding_count: The number of ECs that get a learned embedding, or 0 for a model that runs on any network.
        is_recurrent: Whether the mean over all ECs passes through an LSTM.
        has_migration: Whether the model also predicts weights for the two migration features.
    """

    def __init__(
        self,
        feature_count: int,
        hidden_size: int,
        layer_count: int,
        embedding_count: int,
        is_recurrent: bool = False,
        has_migration: bool = False,
    ) -> None:
        super().__init__()
        self.identity = nn.Parameter(torch.zeros(embedding_count, hidden_size)) if embedding_count else None
        self.encode, self.mix = nn.Linear(feature_count, hidden_size), nn.Linear(2 * hidden_size, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, batch_first=True) if is_recurrent else None
        self.further = nn.ModuleList(nn.Linear(2 * hidden_size, hidden_size) for _ in range(layer_count - 1))
        self.spread, self.head = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, 6 if has_migration else 4)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # The initial corrections are 0.
        if self.lstm is not None:
            # With a zero cell gate the LSTM outputs 0, so that the weights of a model without an LSTM can be loaded.
            for parameter in self.lstm.parameters():
                nn.init.zeros_(parameter[2 * hidden_size : 3 * hidden_size])

    def forward(self, features: Tensor, neighbor_weights: Tensor, state: LstmState = None) -> tuple[Tensor, LstmState]:
        """Map [B, T, M, F] `features` and [M, M] `neighbor_weights` to [B, T, M, 3] corrections and the new `state`."""
        hidden = self.encode(features)
        hidden = (hidden if self.identity is None else hidden + self.identity).relu_()
        pooled = hidden.mean(dim=2)
        if self.lstm is not None:
            lstm_output, state = self.lstm(pooled, state)
            pooled = pooled + lstm_output
        hidden = self.mix(torch.cat([hidden, neighbor_weights @ hidden], dim=-1))
        hidden = hidden.add_(self.spread(pooled)[:, :, None]).relu_()
        for layer in self.further:
            hidden = hidden + layer(torch.cat([hidden, neighbor_weights @ hidden], dim=-1)).relu_()
        compute, storage_surcharge, cache, colocation, *migration = self.head(hidden).unbind(dim=-1)
        storage = compute + storage_surcharge + cache * features[..., CACHE_DEMAND_FEATURE]
        if migration:
            compute = compute + migration[0] * features[..., COMPUTE_MIGRATION_FEATURE]
            storage = storage + migration[1] * features[..., STORAGE_MIGRATION_FEATURE]
        return torch.stack([compute, storage, colocation], dim=-1), state


@contextlib.contextmanager
def use_single_thread() -> Iterator[None]:
    """Run torch on one thread, which suffices for these models and makes sums independent of the core count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def export_weights(module: nn.Module) -> dict[str, Array]:
    """Return a NumPy copy of the state dict of `module`."""
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def load_weights(module: nn.Module, arrays: Mapping[str, Array]) -> None:
    """Load the state dict of `module` from `arrays`, which may also have other keys."""
    module.load_state_dict({name: torch.tensor(arrays[name]) for name in module.state_dict()})
