"""Tuning one scalar parameter of a controller on validation episodes."""

import math
from collections.abc import Callable

from scipy import optimize

from mar_gym.agents.base import Context, Controller, Run
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.common.atomic_output import replace_output
from mar_gym.solvers.estimates import estimate_episode_count

# The estimated time of the exact solver on the tuning episodes. With queueing, it is mostly spent on a search across
# slots, which tuning does not run.
_BUDGET_S, _QUEUEING_BUDGET_S = 6, 24


def estimate_tuning_episode_count(context: Context) -> int:
    """Return the default number of tuning episodes in `context`, from 1 to 24 by estimated solver time."""
    assert context.demand is not None
    budget_s = _QUEUEING_BUDGET_S if context.dimensions.has_queueing else _BUDGET_S
    return estimate_episode_count(context.demand, budget_s, 1, 24)


def tune_parameter(
    run: Run,
    create_controller: Callable[[float], Controller],
    bounds: tuple[float, float],
    episode_count: int,
    trial_count: int = 8,
) -> float:
    """Return the value within `bounds` for which `create_controller(value)` has the minimum mean cost.

    Brent's method runs `trial_count` trials on a log scale, each on `episode_count` validation episodes of `run`.
    """
    costs_ms: dict[float, float] = {}

    def compute_validation_cost_ms(log_value: float) -> float:
        value = math.exp(log_value)
        record = run.validate.record_episodes(create_controller(value), episode_count)
        costs_ms[value] = float(record.compute_episode_means(record.cost_ms).mean())
        run.report(len(costs_ms), {"validation/cost_ms": costs_ms[value], "validation/tried_value": value})
        return costs_ms[value]

    log_bounds, options = (math.log(bounds[0]), math.log(bounds[1])), {"maxiter": trial_count, "xatol": 0.05}
    optimize.minimize_scalar(compute_validation_cost_ms, bounds=log_bounds, method="bounded", options=options)
    return min(costs_ms, key=costs_ms.__getitem__)


def save_controller[T: CheckpointPolicy](controller: T, run: Run) -> T:
    """Write the checkpoint of `controller` to `run.out` if that is set, and return `controller`."""
    if run.out:
        replace_output(run.out, controller.checkpoint.to_bytes(run.out.parent))
    return controller
