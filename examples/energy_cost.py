"""Energy as a named term of the cost. It is quadratic in the speed, so it shifts work to the slower edge clouds.

Run this file to print a table. To plot the trade-off between delay and energy, run:

    mar-gym study examples/energy_front.toml --out runs/energy
"""

import numpy as np

import mar_gym
from mar_gym.benchmarks import evaluate

MJ_PER_MCYCLE_AT_1_GHZ = 1.0


def energy(network: mar_gym.Network, requests: mar_gym.Requests) -> mar_gym.Delays:
    """Return the energy in mJ of `requests` on `network`, as the four arrays of a delay model."""
    compute = np.outer(requests.compute_mcycles, network.compute_ghz**2)
    storage = np.outer(requests.storage_mcycles, network.storage_ghz**2)
    cloud = (requests.compute_mcycles + requests.storage_mcycles) * network.cloud_ghz**2
    between = np.zeros((network.edge_clouds, network.edge_clouds))
    return mar_gym.Delays(*(MJ_PER_MCYCLE_AT_1_GHZ * array for array in (compute, between, storage, cloud)))


if __name__ == "__main__":
    world = mar_gym.make_world("paper", costs={"energy": {"model": energy, "weight": 0.2}})
    print(evaluate(["optim", "price", "greedy", "cfs"], world))
