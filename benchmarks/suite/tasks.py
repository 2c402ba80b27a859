"""The tasks of the suite: their scenarios, their test episodes, and the digests that freeze those episodes."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.schema import PositiveInt, Schema, Seed, read_toml, validate_model
from mar_gym.common.serialization import compute_digest
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.instance import Instance
from mar_gym.problem.instance_io import serialize_instance
from mar_gym.scenarios.world import World, make_world

SUITE_NAME = "v1"
SUITE_DIRECTORY = Path(__file__).with_name(SUITE_NAME)


class _TaskEntry(Schema):
    episodes: PositiveInt
    test_seed: Seed
    scenario: dict[str, Any] = Field(default={})


class _SuiteDocument(Schema):
    training_seeds: tuple[Seed, ...]
    scenario: dict[str, Any]
    tasks: dict[str, _TaskEntry]


@dataclass(frozen=True, eq=False)
class Task:
    """The first `episode_count` test episodes of `test_seed` in the scenario that has `scenario_fields`."""

    name: str
    scenario_fields: Mapping[str, Any]
    episode_count: int
    test_seed: int
    training_seeds: tuple[int, ...]

    @cached_property
    def world(self) -> World:
        """The `World` of `scenario_fields`, on which learners train."""
        return make_world(**self.scenario_fields)

    @cached_property
    def episodes(self) -> EpisodeSet:
        """The `EpisodeSet` of the test episodes."""
        return EpisodeSet.from_world(self.world, "test", self.episode_count, self.test_seed)

    @cached_property
    def batches(self) -> list[Episodes]:
        """The loaded test episodes, with one `Episodes` for each network."""
        return [group.make_loader(0, group.episode_count)() for group in self.episodes.groups]

    @cached_property
    def digest(self) -> str:
        """The digest of the networks, objectives and requests of `batches`, which is the same on every CPU."""
        return compute_digest(*(part for batch in self.batches for part in _iter_digest_parts(batch)))

    def require_digest(self, expected_digest: str) -> None:
        """Raise an `InputError` unless `digest` equals `expected_digest`."""
        if self.digest != expected_digest:
            raise InputError(
                f"the episodes of the task {self.name} have the digest {self.digest}, but the suite {SUITE_NAME} has "
                f"{expected_digest}: install an unmodified mar-gym with the dependency versions in constraints.txt"
            )


@functools.cache
def load_tasks() -> dict[str, Task]:
    """Return the tasks of the suite by name, in the order of `tasks.toml`."""
    path = SUITE_DIRECTORY / "tasks.toml"
    suite = validate_model(_SuiteDocument, read_toml(path), path)
    return {
        name: Task(name, suite.scenario | entry.scenario, entry.episodes, entry.test_seed, suite.training_seeds)
        for name, entry in suite.tasks.items()
    }


def _iter_digest_parts(batch: Episodes) -> Iterator[object]:
    """Yield the content of `batch`. Floats are rounded to single precision, which removes CPU-dependent digits."""
    # The instance file of one episode contains the network and the objective, which all episodes share.
    yield json.loads(json.dumps(serialize_instance(batch[0])), parse_float=lambda text: float(np.float32(text)))
    yield batch.request_counts.tolist()
    for column in _list_request_columns(batch.instance.select_episode_rows(batch.rows)):
        yield None if column is None else np.ascontiguousarray(column, "<f4")


def _list_request_columns(instance: Instance) -> list[Array | None]:
    requests, sessions = instance.requests, instance.sessions
    return [
        requests.source,
        requests.mobility.moves[requests.pattern].toarray(),
        requests.moved_to,
        requests.compute_mcycles,
        requests.storage_mcycles,
        requests.objects,
        requests.request_type,
        instance.deadline_ms,
        *((sessions.slot, sessions.session, sessions.down) if sessions else ()),
    ]
