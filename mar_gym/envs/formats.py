"""Conversion of observations to the formats of RL libraries, which embed the action mask in the observation."""

import functools

import numpy as np
from gymnasium import spaces

from mar_gym.common.arrays import Array
from mar_gym.envs.spaces import build_observation_space
from mar_gym.simulator.flattening import Flattener, count_flat_columns
from mar_gym.simulator.observation_schema import UNBOUNDED, Observations, ObservationSchema
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.single import SingleSimulator, SingleValues

# The keys of the flat vector and of the mask. Without a vector, the plain keys remain.
_FORMAT_KEYS = {
    "plain": ("", ""),
    "masked": ("", "action_mask"),
    "flat": ("observation", "action_mask"),
    "tianshou": ("obs", "mask"),
    "rllib": ("observations", "action_mask"),
}
OBSERVATION_FORMATS = tuple(_FORMAT_KEYS)


class ObservationFormatter:
    """A reader of the observations with the keys `schema` in the format `name`, for masks of length `mask_size`."""

    def __init__(self, name: str, schema: ObservationSchema, mask_size: int) -> None:
        self.name, self.schema, self.mask_size = name, schema, mask_size
        self._vector_key, self._mask_key = _FORMAT_KEYS[name]
        self._mask_dtype: type = np.float32 if name == "rllib" else np.bool_
        self.is_flat = bool(self._vector_key)

    @functools.cached_property
    def space(self) -> spaces.Dict:
        """The space of one formatted observation."""
        space = build_observation_space(self.schema)
        subspaces = dict(space.spaces)
        if self.is_flat:
            shape = (count_flat_columns(self.schema),)
            subspaces = {self._vector_key: spaces.Box(-UNBOUNDED, UNBOUNDED, shape, np.float32)}
        if self._mask_key:
            space = spaces.Dict(subspaces | {self._mask_key: spaces.Box(0, 1, (self.mask_size,), self._mask_dtype)})
        return space

    def read_observation(self, simulator: SingleSimulator) -> SingleValues:
        """Return a copy of the observation of `simulator`."""
        if not self._mask_key:
            return simulator.get_observation()
        values = simulator.get_flat_observation() if self.is_flat else simulator.get_observation()
        return self.add_mask(values, simulator.mask[0])

    def read_slot_observations(self, simulator: SingleSimulator) -> dict[str, SingleValues]:
        """Return the observation of each request in the current slot of `simulator` by the name of its agent."""
        return {agent: self.read_observation(simulator) for agent in simulator.iter_slot_requests()}

    def read_observations(self, simulator: Simulator) -> Observations:
        """Return a copy of the observations of all episodes of `simulator`."""
        values = simulator.get_flat_observations() if self.is_flat else simulator.get_observations()
        return self.add_mask(values, simulator.mask)

    def convert_observations(self, observations: Observations, masks: Array) -> Observations:
        """Return the batch of plain `observations` with the action `masks` in this format."""
        values = Flattener(self.schema, observations).get_vectors() if self.is_flat else observations
        return self.add_mask(values, masks)

    def add_mask(self, values: SingleValues | Array, mask: Array) -> SingleValues:
        """Return the plain keys or the flat vector `values` with a copy of `mask`, if this format includes it."""
        observation = values if isinstance(values, dict) else {self._vector_key: values}
        return observation | {self._mask_key: mask.astype(self._mask_dtype)} if self._mask_key else observation
