"""Labels: a solver's actions for training episodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import RolloutJobs, make_optimum_spec
from mar_gym.common import limits
from mar_gym.common.arrays import Array, compute_segment_starts
from mar_gym.common.atomic_output import (
    acquire_write_lock,
    replace_output,
    require_writable_file_path,
    write_output_file,
)
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import read_bytes
from mar_gym.common.parallel import Pool, resolve_pool
from mar_gym.common.schema import validate_model
from mar_gym.common.serialization import compute_digest, deserialize_arrays, serialize_arrays
from mar_gym.generators.sampler import Sampler
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.network_io import NetworkDocument, parse_network, serialize_network
from mar_gym.scenarios.config import SOURCE_FIELDS, Scenario
from mar_gym.scenarios.ineffective_fields import find_ineffective_fields
from mar_gym.scenarios.loader import serialize_parameters, serialize_scenario
from mar_gym.scenarios.world import ScenarioLike, World, make_world
from mar_gym.simulator.record import Record
from mar_gym.solvers.estimates import estimate_episode_count
from mar_gym.solvers.problem import Problem

_FORMAT = "mar-gym-labels/1"
_VERIFIED_EPISODE_COUNT = 64


@dataclass(frozen=True, repr=False)
class Labels:
    """A solver's actions for the first E training episodes of a seed, which contain N requests.

    Attributes:
        metadata: The scenario, the network, the seed, the solver, its time limit and the sampler's fingerprint.
        counts: [E] the number of requests in each episode.
        source: [N] the source router of each request.
        destination: [N] the destination router of each request.
        actions: [N] the solver's action for each request, where M² is the cloud.
        mean_delay_ms: [E] the mean delay of each episode.
        lower_bound_ms: [E] a lower bound on the mean cost of each episode.
        proven: [E] whether the actions of each episode are proven optimal.
        mean_cost_ms: [E] the mean cost of each episode, or None if it equals `mean_delay_ms`.
        slot: [N] the slot of each request, or None with one slot.
    """

    metadata: dict[str, Any]
    counts: Array
    source: Array
    destination: Array
    actions: Array
    mean_delay_ms: Array
    lower_bound_ms: Array
    proven: Array
    mean_cost_ms: Array | None = None
    slot: Array | None = None

    def __repr__(self) -> str:
        return f"<Labels episodes={len(self.counts)}, requests={len(self.actions)}, solver={self.metadata['solver']!r}>"

    @classmethod
    def from_record(
        cls, record: Record, world: World, seed: int, solver: str = "exact", time_limit_s: float | None = None
    ) -> Labels:
        """Return the labels in `record`, the result of `solver` on the training episodes of `world` and `seed`.

        `solver` and `time_limit_s` are stored in the metadata.
        """
        sampler = world.samplers["train"]
        metadata: dict[str, Any] = {"scenario": serialize_scenario(world.scenario), "demand": sampler.fingerprint}
        metadata["network"] = serialize_network(world.network)
        metadata |= {"seed": seed, "solver": solver, "time_limit_s": time_limit_s}
        episodes = sampler.episodes(len(record.request_counts), seed)
        requests = episodes.instance.requests.select_rows(episodes.rows)
        return cls(
            metadata,
            record.request_counts,
            requests.source.astype(np.int32),
            requests.destination.astype(np.int32),
            record.final_action,
            record.compute_episode_means(record.delay_ms),
            record.bound_ms,
            record.proven,
            None if np.array_equal(record.cost_ms, record.delay_ms) else record.compute_episode_means(record.cost_ms),
            record.optional_columns.get("slot"),
        )

    @property
    def fingerprint(self) -> str:
        """The digest of `metadata["demand"]`, `metadata["seed"]` and `actions`."""
        return compute_digest(self.metadata["demand"], self.metadata["seed"], self.actions)

    @property
    def slot_counts(self) -> Array:
        """A flat array of the request count of each non-empty slot of each episode, or `counts` if `slot` is None."""
        if self.slot is None:
            return self.counts
        starts = np.union1d(compute_segment_starts(self.counts), np.flatnonzero(np.diff(self.slot)) + 1)
        return np.asarray(np.diff(starts, append=len(self.slot)))

    def pad_values_by_slot(self, values: Array, fill_value: int) -> Array:
        """Arrange the [N] integer `values` as one row per slot, padded with `fill_value`."""
        counts = self.slot_counts
        rows = np.full((len(counts), counts.max()), fill_value, np.int64)
        rows[np.arange(rows.shape[1]) < counts[:, None]] = values
        return rows

    def draw_episodes(self, sampler: Sampler, indices: Array) -> Episodes:
        """Regenerate the labelled episodes with the given `indices` from `sampler`."""
        return sampler.draw_episodes(np.full(len(indices), self.metadata["seed"], np.uint64), indices)

    def require_same_scenario(self, world: World) -> None:
        """Raise an `InputError` unless the labels are for the training episodes of `world`, up to rounding errors."""
        stored = self.metadata["scenario"]
        differences = _list_scenario_differences(stored, world)
        if not differences:
            if self._matches_network(world) and self._matches_episodes(world.samplers["train"]):
                return
            current = serialize_scenario(world.scenario)
            sources = sorted(stored.keys() & SOURCE_FIELDS)
            differences = [f"{name}={stored[name]}" for name in sources if stored[name] != current.get(name)]
        cause = ", ".join(differences) or "its input files or their parser changed, see the changelog"
        raise InputError(f"the labels are for another scenario ({cause}): train on that scenario, or label this one")

    def _matches_network(self, world: World) -> bool:
        if "network" not in self.metadata:  # The key is optional in this format.
            return True
        network = parse_network(validate_model(NetworkDocument, self.metadata["network"], "labels"))
        return network.has_same_layout(world.network)

    def _matches_episodes(self, sampler: Sampler) -> bool:
        """Return whether the first episodes of `sampler` reproduce the stored request sources and mean costs."""
        costs_ms = self.mean_delay_ms if self.mean_cost_ms is None else self.mean_cost_ms
        for index, start in enumerate(compute_segment_starts(self.counts)[:_VERIFIED_EPISODE_COUNT]):
            instance = sampler.episodes(1, self.metadata["seed"], index)[0]
            rows = slice(start, start + self.counts[index])
            if not np.array_equal(instance.requests.source, self.source[rows]):
                return False
            total_ms = Problem.from_instance(instance).compute_total_cost(self.actions[rows])
            if not np.isclose(total_ms / self.counts[index], costs_ms[index], rtol=1e-7):
                return False
        return True

    def to_bytes(self) -> bytes:
        """Serialize the labels as a safetensors file."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return serialize_arrays(_FORMAT, self.metadata, arrays)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the labels to `path`, from which `load_labels` reads them."""
        write_output_file(Path(path), self.to_bytes())


def _list_scenario_differences(stored_fields: Mapping[str, Any], world: World) -> list[str]:
    """Return the `stored_fields` that differ from those of `world` and can change the optimal actions."""
    ignored = find_ineffective_fields(world.scenario)
    if not world.scenario.late_penalty_ms:
        ignored |= {"deadline_ms"}
    stored, current = serialize_parameters(stored_fields), serialize_parameters(world.scenario.to_json())
    defaults = Scenario().to_json()
    names = [name for name in stored | current if name not in ignored and stored.get(name) != current.get(name)]
    return [f"{name}={stored.get(name, defaults.get(name))}" for name in names]


def load_labels(path: str | PathLike[str]) -> Labels:
    """Read the labels that `label` or `Labels.save` wrote to `path`."""
    metadata, arrays = deserialize_arrays(_FORMAT, read_bytes(Path(path), limits.MAX_SERIALIZED_BYTES), path)
    return Labels(metadata, **arrays)


def create_labelling_jobs(
    world: World, episodes: int | None, seed: int, solver: str = "exact", time_limit_s: float | None = None
) -> RolloutJobs:
    """Return the jobs that run `solver` with `time_limit_s` on `episodes` training episodes of `world` and `seed`."""
    if episodes is None:
        episodes = estimate_episode_count(world.samplers["train"], 100, 10, 2000)
    spec = make_optimum_spec(solver, time_limit_s)
    return RolloutJobs.from_spec(spec, EpisodeSet.from_world(world, "train", episodes, seed))


def label(
    scenario: ScenarioLike = "paper",
    episodes: int | None = None,
    *,
    solver: str = "exact",
    time_limit_s: float | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    pool: Pool | None = None,
) -> Labels:
    """Solve training episodes, and return the solver's actions as labels.

    Args:
        scenario: The scenario whose training split is labelled.
        episodes: The number of episodes. By default 2,000, or fewer where solving is slow.
        solver: The name of a solver of `mar_gym.solvers.solve`.
        time_limit_s: The solver's time limit per episode.
        seed: The seed of the episodes.
        out: The path of the labels file. Finished chunks are cached in `{out}.chunks`, so that a call can resume.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.
    """
    pool = resolve_pool(pool, workers)
    world = make_world(scenario)
    labelling = create_labelling_jobs(world, episodes, seed, solver, time_limit_s)
    if out is None:
        return Labels.from_record(
            labelling.run_rollouts(JobRunner(pool), "Labelling"), world, seed, solver, time_limit_s
        )
    require_writable_file_path(Path(out))
    with acquire_write_lock(Path(out)):
        runner = JobRunner(pool, Path(f"{out}.chunks"))
        labels = Labels.from_record(labelling.run_rollouts(runner, "Labelling"), world, seed, solver, time_limit_s)
        replace_output(Path(out), labels.to_bytes())
        runner.delete_cached_results(labelling.jobs)
    return labels
