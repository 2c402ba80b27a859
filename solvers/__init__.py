"""Offline optimization of an instance: an exact method, a metaheuristic and the MILP."""

from mar_gym.solvers.api import SOLVERS, Solution, check_solver, solve
from mar_gym.solvers.hindsight_labels import HindsightLabels, SlotLabels

__all__ = ["SOLVERS", "HindsightLabels", "SlotLabels", "Solution", "check_solver", "solve"]
