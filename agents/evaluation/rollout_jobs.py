"""The jobs that run one agent on an episode set."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mar_gym.agents.adapters.introspection import AgentHandle
from mar_gym.agents.base import AgentKind, Context
from mar_gym.agents.builtin import BUILTIN_AGENTS, OPTIMUM
from mar_gym.agents.evaluation.episode_sets import EpisodeLoader, EpisodeSet
from mar_gym.agents.evaluation.jobs import Job, JobRunner
from mar_gym.agents.evaluation.request_types import reindex_request_types
from mar_gym.agents.evaluation.rollout import run_episodes
from mar_gym.agents.spec import AgentSpec
from mar_gym.common.serialization import compute_digest
from mar_gym.generators.rng import derive_agent_seeds
from mar_gym.problem.episodes import Episodes
from mar_gym.simulator.record import Record
from mar_gym.solvers import check_solver

_TIMED_DECISIONS = 300
OUTAGE = "outage_ms"  # The column of a record with each request's cost minus its cost in a run without outages.
_WARM_UP_DECISIONS = 3
_MAX_TIMED_GROUPS = 25  # The timed decisions are divided among at most this many networks.


def make_optimum_spec(solver: str = "exact", time_limit_s: float | None = None) -> AgentSpec:
    """Return the spec of the optimal planner that uses `solver`, with `time_limit_s` for each episode."""
    check_solver(solver, time_limit_s)
    if solver == "exact" and time_limit_s is None:  # The jobs then have the same keys as those of the agent `optim`.
        return BUILTIN_AGENTS[OPTIMUM]
    arguments = {"solver": solver, "time_limit_s": time_limit_s}
    return replace(BUILTIN_AGENTS[OPTIMUM], arguments=arguments, fingerprint=compute_digest(OPTIMUM, arguments))


@dataclass(frozen=True)
class RolloutJobs:
    """The jobs that run an agent: one per chunk of episodes, and separate ones that time an online agent."""

    kind: AgentKind
    chunk_jobs: list[Job[Record]]
    timing_jobs: list[Job[Record]]
    control_jobs: list[Job[Record]]  # the same chunks without outages

    @classmethod
    def from_spec(
        cls, agent: AgentSpec, episodes: EpisodeSet, timed: bool = False, with_outage_cost: bool = False
    ) -> RolloutJobs:
        """Return the jobs that run `agent` on `episodes`. If `timed` is true, add jobs that measure its latency.

        If `with_outage_cost` is true and `episodes` have outages, add jobs that run it without them.
        """
        handle = agent.select_implementation(episodes.group_with_max_slot_count.context.dimensions).load_handle()
        uses_solver = handle.method not in ("start", "place")
        timing_jobs = list(_iter_timing_jobs(agent, episodes)) if timed and not uses_solver else []
        has_control = with_outage_cost and episodes.features.has_outages
        control_jobs = list(_iter_chunk_jobs(agent, episodes.remove_outages(), uses_solver)) if has_control else []
        return cls(handle.kind, list(_iter_chunk_jobs(agent, episodes, uses_solver)), timing_jobs, control_jobs)

    @property
    def jobs(self) -> list[Job[Record]]:
        """The concatenation of `chunk_jobs`, `timing_jobs` and `control_jobs`, in that order."""
        return self.chunk_jobs + self.timing_jobs + self.control_jobs

    def collect_record(self, runner: JobRunner) -> Record:
        """Concatenate the jobs' results in `runner`, or raise the first job's `AgentError`."""
        record = Record.concatenate([runner.get_result(job) for job in self.chunk_jobs])
        if self.control_jobs:
            control_ms = np.concatenate([runner.get_result(job).cost_ms for job in self.control_jobs])
            record = replace(record, optional_columns={**record.optional_columns, OUTAGE: record.cost_ms - control_ms})
        decision_s = [runner.get_result(job).decision_s for job in self.timing_jobs]
        return replace(record, decision_s=np.concatenate(decision_s)) if decision_s else record

    def run_rollouts(self, runner: JobRunner, description: str) -> Record:
        """Run the jobs on `runner` and return their record. `description` labels the progress bar."""
        runner.run_jobs(self.jobs, description)
        return self.collect_record(runner)


def _iter_chunk_jobs(agent: AgentSpec, episodes: EpisodeSet, uses_solver: bool) -> Iterator[Job[Record]]:
    for group in episodes.groups:
        spec = agent.select_implementation(group.context.dimensions)
        context = replace(group.context, demand=None) if spec.kind == "planner" else group.context
        for start, episode_count in group.iter_chunk_ranges(uses_solver):
            first_index = group.first_index + start
            loader = group.make_loader(start, episode_count)
            task = functools.partial(_run_chunk, spec, loader, context, episodes.seed, first_index)
            yield _make_rollout_job(spec, episodes, task, first_index, episode_count)


def _iter_timing_jobs(agent: AgentSpec, episodes: EpisodeSet) -> Iterator[Job[Record]]:
    groups = episodes.groups[:: math.ceil(len(episodes.groups) / _MAX_TIMED_GROUPS)]
    max_steps = _TIMED_DECISIONS // len(groups)
    for index, group in enumerate(groups):
        spec = agent.select_implementation(group.context.dimensions)
        episode_count = min(math.ceil(max_steps / group.largest_source.episode_requests), group.episode_count)
        loader = group.make_loader(0, episode_count)
        task = functools.partial(_time_decisions, spec, loader, group.context, episodes.seed, max_steps)
        yield _make_rollout_job(spec, episodes, task, "timing", index, episode_count)


def _make_rollout_job(
    spec: AgentSpec, episodes: EpisodeSet, task: Callable[[], Record], *key_parts: object
) -> Job[Record]:
    key = compute_digest(spec.fingerprint or id(spec), episodes.fingerprint, *key_parts)
    # The rollouts of user code are not cached: they are cheap, and their inputs cannot all be tracked.
    result_type = None if spec.code else Record
    return Job(key, task, result_type, episodes.user_code, is_portable=spec.fingerprint is not None)


def _run_chunk(spec: AgentSpec, load_episodes: EpisodeLoader, context: Context, seed: int, first_index: int) -> Record:
    episodes = load_episodes()
    record = _run_agent(spec, spec.load_handle(), episodes, context, seed, first_index)
    requests = episodes.instance.requests
    if requests.request_type is None:
        return record
    # The record must have the request type indices of the episodes, not those of the agent's training.
    columns = {**record.optional_columns, "request_type": requests.request_type[episodes.rows]}
    return replace(record, optional_columns=columns, type_names=requests.type_names)


def _time_decisions(
    spec: AgentSpec, load_episodes: EpisodeLoader, context: Context, seed: int, max_steps: int
) -> Record:
    """Run `spec` unbatched for up to `max_steps` requests per episode, and return a record with the decision times."""
    run_batch = functools.partial(_run_agent, spec, spec.load_handle())
    batches = [Episodes.from_instances([instance], context.dimensions) for instance in load_episodes()]
    run_batch(batches[0], context, seed, 0, _WARM_UP_DECISIONS)
    records = [run_batch(batch, context, seed, index, max_steps) for index, batch in enumerate(batches)]
    return Record.concatenate(records)


def _run_agent(
    spec: AgentSpec,
    handle: AgentHandle,
    episodes: Episodes,
    context: Context,
    seed: int,
    first_index: int,
    max_steps: int | None = None,
) -> Record:
    """Run `handle` on `episodes`, with the request type indices remapped to the order of `spec.request_types`."""
    instance = reindex_request_types(spec, episodes.instance)
    if instance is not episodes.instance:
        dimensions = replace(episodes.dimensions, type_count=len(instance.requests.type_names))
        episodes = replace(episodes, instance=instance, dimensions=dimensions)
        context = replace(context, dimensions=dimensions)
    seeds = derive_agent_seeds(seed, first_index + np.arange(len(episodes)))
    with spec.enter_code_context():
        return run_episodes(handle, episodes, context, seeds, first_index, max_steps)
