"""The `EpisodeBlock` type, which holds the kernel inputs of episodes on one network."""

from dataclasses import dataclass

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.references import Reference
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.simulator.observation_schema import has_deadline_observation
from mar_gym.simulator.types import ProblemData


@dataclass(frozen=True, eq=False, slots=True)
class EpisodeBlock:
    """The kernel inputs of episodes on one `network`. Episode k has the rows `start_rows[k]:end_rows[k]`."""

    network: Network
    reference: Reference[ProblemData]
    start_rows: Array
    end_rows: Array
    variant: int  # a bit each for frame sizes, a timeline and queueing, which specialize the kernels

    @classmethod
    def from_episodes(cls, episodes: Episodes, dimensions: ProblemDimensions, with_moves: bool) -> EpisodeBlock:
        """Return the block of `episodes` for a simulator with `dimensions`, which observes moves if `with_moves`."""
        network = episodes.instance.network
        if network.frame_rate_hz and not dimensions.has_queueing:
            raise ValueError(f"a network with a frame rate requires dimensions with queueing, got {dimensions}")
        data = ProblemData.from_episodes(
            episodes, has_deadline_observation(dimensions), dimensions.has_queueing, with_moves
        )
        variant = (data.costs.frame_sizes is not None) + 2 * (data.timeline is not None) + 4 * dimensions.has_queueing
        start_rows = np.asarray(episodes.starts, np.int64)
        return cls(network, Reference(data, variant), start_rows, start_rows + episodes.request_counts, variant)

    @property
    def data(self) -> ProblemData:
        """The arrays to which `reference` refers."""
        return self.reference.target
