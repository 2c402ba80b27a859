"""The rollout loop, which steps a `Simulator` with a sequence of actions and collects the step results."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from mar_gym.common.arrays import Array
from mar_gym.simulator.observation_schema import STEP_RESULT
from mar_gym.simulator.simulator import Simulator


def run_rollout(simulator: Simulator, actions: Iterable[ArrayLike]) -> dict[str, Array]:
    """Step `simulator` with each item of `actions`, and return the step results as [steps, B] columns.

    `actions` is a [steps, B] array to replay a plan, or a generator that observes `simulator` to run a policy.
    """
    log, latest_results = bytearray(), simulator.result_bytes.data
    for step_actions in actions:
        simulator.step(step_actions)
        log += latest_results  # Appending bytes is faster than copying a structured array.
    results = np.frombuffer(log, STEP_RESULT).reshape(-1, len(simulator))
    return {name: results[name] for name in simulator.step_results}
