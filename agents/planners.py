"""The built-in planners, which run a solver on the whole episode."""

from dataclasses import dataclass

from mar_gym.problem.instance import Instance
from mar_gym.solvers import Solution, solve


@dataclass(frozen=True)
class Optimiser:
    """A planner whose fields are the arguments of `mar_gym.solvers.solve`."""

    solver: str = "exact"
    time_limit_s: float | None = None
    split: bool = True
    mobility: bool = True

    def plan(self, instance: Instance) -> Solution:
        """Return the solution of `instance` from the configured solver."""
        return solve(instance, self.solver, time_limit_s=self.time_limit_s, split=self.split, mobility=self.mobility)
