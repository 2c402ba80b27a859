"""Evaluating agents on the validation split, for model selection."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mar_gym.agents.adapters.introspection import inspect_agent
from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import Job, JobRunner, Storable
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs, make_optimum_spec
from mar_gym.agents.registry import find_agent
from mar_gym.agents.spec import AgentSpec
from mar_gym.common.arrays import Array
from mar_gym.common.parallel import Pool
from mar_gym.common.serialization import compute_digest
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.padding import Padding
from mar_gym.scenarios.world import World
from mar_gym.simulator.record import Record
from mar_gym.solvers.bounds.queueing_relaxation import relax_slot
from mar_gym.solvers.estimates import estimate_episode_count
from mar_gym.solvers.problem import Problem

log = logging.getLogger(__name__)

_VALIDATION_SIZE = 400_000  # requests × edge clouds
_QUEUEING_STEP_WEIGHT = 4  # An agent that solves a fluid model takes about this many times as long per request.


class Validator:
    """The `run.validate` of a training on `world`. All validation networks of a family have equal weight.

    `references_ms` is an earlier result of `collect_references_ms`. Without it, the first call solves the validation
    episodes on `pool`. Each call passes the agent and its gap to the attribute `on_validation`.
    """

    def __init__(self, world: World, pool: Pool | None, references_ms: Sequence[float] | None = None) -> None:
        self.on_validation: Callable[[object, float], None] = lambda agent, gap_ms: None
        self._world, members = world, world.members("validation")
        known_ms: Sequence[float | None] = [None] * len(members) if references_ms is None else references_ms
        self._network_validators = [
            _NetworkValidator(member, pool, 1 / len(members) ** 0.5, world.padding, reference_ms)
            for member, reference_ms in zip(members, known_ms, strict=True)
        ]

    def list_reference_jobs(self) -> list[Job[Storable]]:
        """Return the jobs that solve the validation episodes."""
        return [job for validator in self._network_validators for job in validator.list_reference_jobs()]

    def collect_references_ms(self, runner: JobRunner) -> list[float]:
        """Return for each network the mean cost at which the gap is 0. `runner` must have run `list_reference_jobs`."""
        return [validator.collect_reference_ms(runner) for validator in self._network_validators]

    def __call__(self, agent: object) -> float:
        """Return the mean gap of `agent` in ms to the optimum, or to its lower bound where it is unproven."""
        gap_ms = self.compute_gap(agent)
        self.on_validation(agent, gap_ms)
        return gap_ms

    def compute_gap(self, agent: object) -> float:
        """Return the mean gap of `agent` in ms, without calling `on_validation`."""
        return float(np.mean([validator.compute_gap(agent) for validator in self._network_validators]))

    def record_episodes(self, agent: object, episodes: int) -> Record:
        """Run `agent` on the first `episodes` validation episodes, rounded to an equal count per network."""
        network_count = len(self._network_validators)
        episode_count = max(episodes // network_count, 1) * network_count
        return _run_agent(agent, EpisodeSet.from_world(self._world, "validation", episode_count, 0))


class _NetworkValidator:
    """Validation on the network of `world`, with a `fraction` of the episodes of a single-network scenario."""

    def __init__(
        self, world: World, pool: Pool | None, fraction: float, padding: Padding | None, reference_ms: float | None
    ) -> None:
        self._world, self._pool, self._padding = world, pool, padding
        self._precomputed_reference_ms = reference_ms
        self._sampler = world.samplers["validation"]
        step_size = world.network.edge_clouds * (_QUEUEING_STEP_WEIGHT if world.network.frame_rate_hz else 1)
        episode_size = self._sampler.episode_requests * step_size
        max_count = int(np.clip(fraction * _VALIDATION_SIZE // episode_size, np.ceil(4 * fraction), 1000 * fraction))
        self._solved_episode_count = estimate_episode_count(
            self._sampler, 10 * fraction**2, min(2, max_count), max_count
        )
        # With several slots there is no fast bound, so every episode must be solved.
        self._episode_count = max_count if self._sampler.dimensions.slot_count == 1 else self._solved_episode_count

    def compute_gap(self, agent: object) -> float:
        record = _run_agent(agent, self._create_episode_set(self._episode_count))
        return float(np.mean(record.compute_episode_means(record.cost_ms))) - self._reference_ms

    def _create_episode_set(self, episode_count: int) -> EpisodeSet:
        return EpisodeSet.from_world(self._world, "validation", episode_count, 0, self._padding)

    def list_reference_jobs(self) -> list[Job[Storable]]:
        return [*self._optimum_jobs.jobs, *filter(None, [self._relaxation_job])]

    def collect_reference_ms(self, runner: JobRunner) -> float:
        optimum = self._optimum_jobs.collect_record(runner)
        if optimum.proven.sum() < self._episode_count and not self._padding:
            log.info("validation gaps are relative to a lower bound, since not every optimum is proven")
        if self._relaxation_job is None:
            return float(optimum.bound_ms.mean())
        # Use the relaxation's bound on all episodes, corrected by its mean error on the solved episodes.
        relaxed_ms = runner.get_result(self._relaxation_job).bound_ms
        return float(relaxed_ms.mean() + (optimum.bound_ms - relaxed_ms[: self._solved_episode_count]).mean())

    @functools.cached_property
    def _reference_ms(self) -> float:
        if self._precomputed_reference_ms is not None:
            return self._precomputed_reference_ms
        runner = JobRunner(self._pool)
        runner.run_jobs(self.list_reference_jobs(), "Solving validation episodes")
        return self.collect_reference_ms(runner)

    @functools.cached_property
    def _optimum_jobs(self) -> RolloutJobs:
        return RolloutJobs.from_spec(make_optimum_spec(), self._create_episode_set(self._solved_episode_count))

    @functools.cached_property
    def _relaxation_job(self) -> Job[_RelaxedBounds] | None:
        if self._solved_episode_count == self._episode_count:
            return None
        episodes = self._create_episode_set(self._episode_count)
        task = functools.partial(_relax_episodes, self._sampler, len(episodes))
        key = compute_digest("relaxation", episodes.fingerprint, len(episodes))
        return Job(key, task, _RelaxedBounds, episodes.user_code)


class _RelaxedBounds(NamedTuple):
    """The relaxation's bound on the mean cost of each episode, as a `Storable`."""

    bound_ms: Array

    @classmethod
    def from_header_and_arrays(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> _RelaxedBounds:
        return cls(arrays["bound_ms"])

    def to_header_and_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {}, self._asdict()


def _relax_episodes(sampler: Sampler, episode_count: int) -> _RelaxedBounds:
    problems = map(Problem.from_instance, sampler.episodes(episode_count))
    return _RelaxedBounds(np.array([relax_slot(problem).bound_ms / len(problem.objects) for problem in problems]))


def _run_agent(agent: object, episodes: EpisodeSet) -> Record:
    if isinstance(agent, str):
        spec = find_agent(agent)
    else:
        spec = AgentSpec.from_object("", agent if isinstance(agent, type) else inspect_agent(agent, trained=True))
    return RolloutJobs.from_spec(spec, episodes).run_rollouts(JobRunner(Pool(workers=1)), "Validating")
