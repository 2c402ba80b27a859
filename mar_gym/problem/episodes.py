"""The `Episodes` type, which stores a batch of episodes as row ranges of one `Instance`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mar_gym.common.arrays import Array, compute_segment_positions, compute_segment_starts
from mar_gym.problem.delays import Delays
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.problem.requests import Requests
from mar_gym.problem.sessions import Sessions


@dataclass(frozen=True, eq=False)
class Episodes:
    """B episodes on one network. Episode b is the `request_counts[b]` requests of `instance` from row `starts[b]`."""

    instance: Instance
    starts: Array  # [B]
    request_counts: Array  # [B]
    time_s: Array  # [B], NaN unless the episode is from a trace
    dimensions: ProblemDimensions

    @classmethod
    def from_instances(cls, instances: Sequence[Instance], dimensions: ProblemDimensions | None = None) -> Episodes:
        """Batch `instances` that share a network and an objective.

        `dimensions` defaults to `get_max_dimensions(instances)`.
        """
        instance = _concatenate_instances(instances) if len(instances) > 1 else instances[0].to_writable()
        request_counts = np.array([len(episode.requests) for episode in instances])
        time_s = np.array([episode.time_s for episode in instances], dtype=float)
        starts = compute_segment_starts(request_counts)
        return cls(instance, starts, request_counts, time_s, dimensions or get_max_dimensions(instances))

    def __len__(self) -> int:
        return len(self.request_counts)

    def __getitem__(self, index: int) -> Instance:
        start, time_s = self.starts[index], float(self.time_s[index])
        rows = slice(start, start + self.request_counts[index])
        return self.instance.select_episode_rows(rows, None if np.isnan(time_s) else time_s)

    def __iter__(self) -> Iterator[Instance]:
        return (self[index] for index in range(len(self)))

    def compute_request_indices(self, request_counts: Array | None = None) -> tuple[Array, Array]:
        """Return the episode index and the step index of each request.

        Only the first `request_counts[b]` requests of episode b are included, or all if `request_counts` is None.
        """
        request_counts = self.request_counts if request_counts is None else request_counts
        return np.repeat(np.arange(len(request_counts)), request_counts), compute_segment_positions(request_counts)

    @cached_property
    def rows(self) -> Array:
        """The rows of `instance` that the episodes use, in episode order."""
        episode, step = self.compute_request_indices()
        return np.asarray(self.starts[episode] + step)


def get_max_dimensions(instances: Sequence[Instance]) -> ProblemDimensions:
    """Return the elementwise maximum of the dimensions of `instances`."""
    return functools.reduce(ProblemDimensions.compute_fieldwise_max, (instance.dimensions for instance in instances))


def _concatenate_instances(instances: Sequence[Instance]) -> Instance:
    first = instances[0]
    requests = Requests.concatenate([replace(part.requests, deadline_ms=part.deadline_ms) for part in instances])
    tables = {
        (name, view): Delays.concatenate([part.get_cost_table(name, view) for part in instances])
        for name in first.table_names
        if not all(part.is_standard_table(name) for part in instances)
        for view in first.mobility_views
    }
    parts = [part.sessions for part in instances if part.sessions is not None]
    sessions = Sessions(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
    return Instance(first.network, requests, explicit_tables=tables, objective=first.objective, sessions=sessions)
