"""The hindsight bound of an episode on its penalized costs, which bounds online agents in expectation."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.generators.next_slot import NextSlotModel
from mar_gym.generators.random_walk import RandomWalkUsers
from mar_gym.generators.rng import SPLITS, Key, derive_episode_keys
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.instance import Instance
from mar_gym.solvers.multi_slot.hindsight import compute_slot_prices, solve_multi_slot_problem
from mar_gym.solvers.online_bound.penalties import PenaltyModel
from mar_gym.solvers.online_bound.value_tables import ValueTables
from mar_gym.solvers.problem import Problem, SolverOptions

_MAX_PENALTIES = 200_000_000
_MAX_MILP_PENALTIES = 3000  # With few units, the Lagrangian bound is loose, and the restricted MILP tightens it.

_get_value_tables = functools.lru_cache(maxsize=1)(ValueTables.from_sampler)


class EpisodeBound(NamedTuple):
    """The lower bound `bound_ms` on the mean of cost plus penalty per request, for any plan of one episode."""

    bound_ms: float
    penalty_ms: Array  # [R, M² + 1]

    @classmethod
    def from_index(cls, sampler: Sampler, seed: int, index: int) -> EpisodeBound:
        """Compute the bound of the episode `index` of `seed` in `sampler`."""
        [key] = derive_episode_keys(SPLITS.index(sampler.split), np.full(1, seed, np.uint64), np.array([index]))
        return cls.from_instance(sampler, sampler.episodes(1, seed, index)[0], key)

    @classmethod
    def from_instance(cls, sampler: Sampler, instance: Instance, key: Key) -> EpisodeBound:
        """Compute the bound of `instance`, the episode that `sampler` draws from `key`."""
        assert instance.sessions is not None
        dynamics = NextSlotModel(sampler.demand, key, instance.requests, instance.sessions)
        penalty_ms = PenaltyModel(instance, dynamics, _get_value_tables(sampler)).compute_penalties()
        problem = Problem.from_instance(instance)
        problem = replace(problem, costs=problem.costs.add_cost_table(penalty_ms))
        if penalty_ms.size <= _MAX_MILP_PENALTIES:
            bound_ms = solve_multi_slot_problem(problem, SolverOptions(), close_gap=True).bound_ms
        else:
            bound_ms = compute_slot_prices(problem, SolverOptions()).bound_ms
        return cls(bound_ms / len(penalty_ms), penalty_ms)

    def compute_mean_penalty(self, actions: Array) -> float:
        """Return the mean penalty in ms of the [R] `actions`."""
        return float(self.penalty_ms[np.arange(len(actions)), actions].mean())


def check_sampler(sampler: Sampler) -> None:
    """Raise an `InputError` unless the episodes of `sampler` have an online bound."""
    if sampler.demand.slot_count == 1:
        raise InputError(
            "online_bound requires slots > 1, got slots=1: it penalizes the knowledge of later slots, and a controller "
            "observes the whole current slot. Use the gap to the optimum"
        )
    if not isinstance(sampler.demand.users, RandomWalkUsers):
        raise InputError(
            "online_bound requires a known movement model, but the scenario has a trace, whose true distribution of "
            "moves and arrivals is unknown. Use the gap to the hindsight bound"
        )
    penalty_count = sampler.mean_episode_requests * (sampler.network.cloud_action + 1)
    limits.check_limit("online_bound: requests per episode × actions", penalty_count, _MAX_PENALTIES)
