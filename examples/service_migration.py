"""Reproduce the optimal service migration policies of Wang et al., IEEE/ACM Transactions on Networking 27(3), 2019.

A user walks on a line, here a ring. Serving it from `y` hops away costs `1 - 0.8**y`, and migrating its service by `x`
hops costs `1 + beta * (1 - 0.8**x)`. Pass a number of episodes to change the default of 10.
"""

import sys
from functools import partial
from typing import NamedTuple

import networkx
import numpy as np
from numpy.typing import NDArray

import mar_gym
from mar_gym.agents import Placer, train
from mar_gym.benchmarks import evaluate

ROUTER_COUNT = 21  # The largest distance is then 10 hops, at which the published model forces a migration.
DECAY = 0.8
PROHIBITIVE_MS = 100.0


class Setting(NamedTuple):
    """The parameters of a published row, its optimal mean cost, and the distance from which its policy migrates."""

    discount: float
    beta: float
    step_probability: float
    optimal_cost: float
    migration_distance: int


SETTINGS = (
    Setting(0.9, 1, 0.2, 0.180186, 3),
    Setting(0.9, 4, 0.2, 0.208241, 5),
    Setting(0.99, 4, 0.2, 0.291136, 3),
)


def compute_delays(network: mar_gym.Network, requests: mar_gym.Requests) -> mar_gym.Delays:
    """Return the transmission costs of `requests` on `network`. Both functions must share an EC, as one service."""
    transmission_ms = 1 - DECAY ** network.to_ec_ms[requests.source]
    between_ms = PROHIBITIVE_MS * (1 - np.eye(network.edge_clouds))
    return mar_gym.Delays(transmission_ms, between_ms, 0 * transmission_ms, np.full(len(requests), PROHIBITIVE_MS))


def compute_migration_costs(beta: float, network: mar_gym.Network) -> NDArray[np.float64]:
    """Return half of the service's migration cost with `beta` for each function, between the locations of `network`."""
    return np.asarray((1 + beta * (1 - DECAY**network.between_locations_ms)) / 2)


def make_ring_world(setting: Setting, slots: int) -> mar_gym.World:
    """Return the world of `setting` with `slots` slots. A session ends with probability 1 - `setting.discount`."""
    return mar_gym.make_world(
        "sessions",
        topology=networkx.cycle_graph(ROUTER_COUNT),
        edge_clouds=list(range(ROUTER_COUNT)),
        units=1000,
        requests=60,
        slots=slots,
        session_slots=1 / (1 - setting.discount),
        mobility=0,
        prediction_error=2 * setting.step_probability,
        objects_per_request=0,
        delay_model=compute_delays,
        migration_model=partial(compute_migration_costs, setting.beta),
    )


def find_migration_distance(agent: object, world: mar_gym.World) -> int | None:
    """Return the distance at which `agent` first migrates the service of a user who walks away from it in `world`."""
    placer = Placer(agent, world)
    for distance in range(ROUTER_COUNT // 2 + 1):
        if placer.decide({"user": {"source": distance, "compute_mcycles": 32, "storage_mcycles": 2}}).migrations:
            return distance
    return None


def train_lookahead(setting: Setting) -> object:
    """Return `lookahead` for `setting`. Sessions do not interact, so its cost-to-go needs no tuned weight."""
    return train("lookahead", make_ring_world(setting, slots=40), options={"trust": 1, "episodes": 1})


if __name__ == "__main__":
    episode_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    for setting in SETTINGS:
        world, lookahead = make_ring_world(setting, slots=100 * episode_count), train_lookahead(setting)
        evaluation = evaluate([lookahead, "greedy", "never", "always"], world, episodes=episode_count, optimum=False)
        costs = {name: round(evaluation[name]["mean_cost_ms"], 4) for name in ("lookahead", "never", "always")}
        print(f"{setting}\n{evaluation}\nMean costs: {costs}")
        print(f"lookahead migrates from distance {find_migration_distance(lookahead, world)}\n")
