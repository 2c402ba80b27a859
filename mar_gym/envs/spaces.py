"""The action and observation spaces. Saved Stable-Baselines3 models pickle `Classes` and `_PlainSums` by name."""

from collections.abc import Iterator
from typing import Any, override

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from mar_gym.common.arrays import Array
from mar_gym.simulator.observation_schema import ObservationKey, ObservationSchema


class Classes(spaces.Discrete[np.int64]):
    """The action space: a `Discrete` whose `sample` also accepts a boolean mask."""

    @override
    def sample(self, mask: Array | None = None, probability: Array | None = None) -> np.int64:
        return super().sample(None if mask is None else np.asarray(mask, np.int8), probability)


class BatchedActionSpace(spaces.MultiDiscrete):
    """A `MultiDiscrete` whose `sample` also accepts boolean masks, as a tuple of rows or as one array."""

    @override
    def sample(self, mask: Array | tuple[Array, ...] | None = None, probability: Any = None) -> Array:
        return super().sample(None if mask is None else tuple(np.asarray(mask, np.int8)), probability)


@batch_space.register(Classes)
def _batch_action_space(space: Classes, n: int = 1) -> BatchedActionSpace:
    batched = batch_space.dispatch(spaces.Discrete)(space, n)
    assert isinstance(batched, spaces.MultiDiscrete)
    return BatchedActionSpace(batched.nvec, seed=batched.np_random)


class _PlainSums(np.ndarray):
    """An array whose iterator yields Python integers.

    SB3 computes its input size with `sum`, and the LSTM of RecurrentPPO rejects a NumPy integer as that size.
    """

    def __iter__(self) -> Iterator[object]:  # type: ignore[override]
        return iter(self.tolist()) if self.ndim == 1 else super().__iter__()


def build_observation_space(schema: ObservationSchema) -> spaces.Dict:
    """Return the space of the plain observations with the keys `schema`."""
    return spaces.Dict([(name, _build_space(key)) for name, key in schema.items() if key.is_observed])


def _build_space(key: ObservationKey) -> spaces.Space[Any]:
    if key.dtype is not np.int64:
        return spaces.Box(key.low, key.high, key.shape, key.dtype)
    if not key.shape:
        return spaces.Discrete(int(key.high) + 1)
    space = spaces.MultiDiscrete(np.asarray(key.high) + 1)
    space.nvec = space.nvec.view(_PlainSums)
    return space
