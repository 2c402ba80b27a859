"""The common size to which the observations and actions of several networks are padded."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mar_gym.problem.instance import ProblemDimensions
from mar_gym.problem.network import Network


@dataclass(frozen=True)
class Padding:
    """The maxima of `edge_clouds`, `routers`, one EC's `units`, `dimensions` and `directed_links` over networks."""

    edge_clouds: int
    routers: int
    units: int
    dimensions: ProblemDimensions
    directed_links: int = 0

    @classmethod
    def from_networks(cls, networks: Sequence[Network], dimensions: Sequence[ProblemDimensions]) -> Padding:
        """Return the smallest padding that fits all `networks` and all `dimensions`."""
        return cls(
            max(network.edge_clouds for network in networks),
            max(network.topology.routers for network in networks),
            max(int(network.units.max()) for network in networks),
            functools.reduce(ProblemDimensions.compute_fieldwise_max, dimensions),
            max(network.directed_links for network in networks),
        )
