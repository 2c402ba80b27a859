"""A stateful agent that raises an edge cloud's price when its units are used faster than the episode progresses.

Run this file, or: mar-gym evaluate examples/add_an_agent.py:Pacer greedy
"""

import numpy as np

from mar_gym.agents import check_agent
from mar_gym.benchmarks import evaluate


class Pacer:
    """A pacing agent. Each episode has its own copy, so the attributes store per-episode state."""

    def __init__(self, gain: float = 1.5) -> None:
        self.gain = gain
        self.request_count = None

    def place(self, observation, mask, context) -> int:
        """Return the action that minimises regret plus price for `observation`, among those that `mask` allows."""
        if self.request_count is None:
            self.request_count = observation["requests_left"]
        remaining_fraction = observation["requests_left"] / self.request_count
        free_fraction = observation["free_units"] / np.maximum(context.network.units, 1)
        price = self.gain * (remaining_fraction - free_fraction)
        cost = observation["regret"] + np.add.outer(price, price).ravel()
        return int(np.where(mask, cost, np.inf).argmin())


if __name__ == "__main__":
    check_agent(Pacer)
    print(evaluate([Pacer, "greedy", "price"], "paper"))
