"""`Job` and `JobRunner`: tasks whose results are cached by a digest of their inputs, so that a run can resume."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, cast

from mar_gym.agents.base import AgentError
from mar_gym.agents.spec import TrackedCode
from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import write_file_atomically
from mar_gym.common.errors import InputError
from mar_gym.common.file_io import read_bytes
from mar_gym.common.file_tracking import FileDigests, are_files_unchanged, hash_library_versions, hash_packages
from mar_gym.common.parallel import Pool
from mar_gym.common.serialization import compute_digest, deserialize_arrays, serialize_arrays

log = logging.getLogger(__name__)

_FORMAT = "mar-gym-result/1"
# In a source checkout these packages are four separate directories.
_PACKAGES = ("mar_gym", "mar_gym.solvers", "mar_gym.agents", "mar_gym.benchmarks")


class Storable(Protocol):
    """A job result that can be cached as a JSON header and named arrays."""

    @classmethod
    def from_header_and_arrays(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """Rebuild the result from the `header` and `arrays` that `to_header_and_arrays` returned."""

    def to_header_and_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the result as a JSON header and named arrays."""


@dataclass(frozen=True)
class Job[Result: Storable]:
    """A task with its cache key and scheduling attributes."""

    key: str  # A digest of all inputs, except the files that `user_code` reads.
    task: Callable[[], Result]
    result_type: type[Result] | None  # None disables the disk cache.
    user_code: Sequence[TrackedCode] = ()  # The user code that `task` calls.
    is_portable: bool = True  # Whether `task` can be sent to another process.
    is_long: bool = False  # Whether `task` is certain to take many seconds.


class JobRunner:
    """Runs jobs on `pool`, once per key. With a `cache_directory`, each result is cached on disk and reused."""

    def __init__(self, pool: Pool | None = None, cache_directory: Path | None = None) -> None:
        self._pool = pool or Pool()
        self._cache_directory = cache_directory
        self._results: dict[str, Storable | AgentError] = {}
        self._source_digest = hash_packages(*_PACKAGES) if cache_directory else ""
        self._library_digest = hash_library_versions() if cache_directory else ""

    @property
    def has_cache(self) -> bool:
        """Whether the results are kept on disk for later runs."""
        return self._cache_directory is not None

    def run_jobs(self, jobs: Iterable[Job[Storable]], description: str) -> None:
        """Run each job in `jobs` that has no result yet, in order. `description` labels the progress bar."""
        new_jobs = {job.key: job for job in jobs if job.key not in self._results}
        cached = {key: result for key, job in new_jobs.items() if (result := self._load_cached_result(job)) is not None}
        if cached:
            log.info("reusing the results of %d of %d jobs from %s", len(cached), len(new_jobs), self._cache_directory)
            self._results |= cached
        pending = [job for key, job in new_jobs.items() if key not in cached]
        self._run_jobs_on_pool(self._pool, [job for job in pending if job.is_portable], description)
        self._run_jobs_on_pool(Pool(workers=1), [job for job in pending if not job.is_portable], description)

    def get_result[Result: Storable](self, job: Job[Result]) -> Result:
        """Return the result of `job`, which must have run, or raise the `AgentError` that it failed with."""
        if isinstance(result := self._results[job.key], AgentError):
            raise result
        return cast(Result, result)

    def delete_cached_results(self, jobs: Iterable[Job[Storable]]) -> None:
        """Delete the cache files of `jobs`, and the cache directory if it is then empty."""
        for path in filter(None, map(self._get_cache_path, jobs)):
            path.unlink(missing_ok=True)
        if self._cache_directory and self._cache_directory.exists() and not any(self._cache_directory.iterdir()):
            self._cache_directory.rmdir()

    def get_resume_directory(self, key: str) -> Path | None:
        """Return the directory for the intermediate state of the job with the key `key`.

        Return None if there is no cache directory, or if the pool uses Ray, whose workers may not share a file system.
        """
        if self._cache_directory is None or self._pool.ray:
            return None
        return self._cache_directory / f"unfinished-{compute_digest(key, self._source_digest)}"

    def _run_jobs_on_pool(self, pool: Pool, jobs: Sequence[Job[Storable]], description: str) -> None:
        if not jobs:
            return
        tasks = [functools.partial(_run_task, job.task, job.user_code) for job in jobs]
        needs_workers = sum(job.is_long for job in jobs) > 1
        for index, (result, accessed_files) in pool.run_tasks(tasks, description, needs_workers):
            self._results[jobs[index].key] = result
            if (path := self._get_cache_path(jobs[index])) and not isinstance(result, AgentError):
                header, arrays = result.to_header_and_arrays()
                write_file_atomically(path, serialize_arrays(_FORMAT, header | {"reads": accessed_files}, arrays))

    def _get_cache_path(self, job: Job[Storable]) -> Path | None:
        if not (self._cache_directory and job.result_type and job.is_portable):
            return None
        digest = compute_digest(job.key, self._source_digest, self._library_digest if job.user_code else "")
        return self._cache_directory / f"{digest}.safetensors"

    def _load_cached_result(self, job: Job[Storable]) -> Storable | None:
        if not (job.result_type and (path := self._get_cache_path(job)) and path.exists()):
            return None
        try:
            header, arrays = deserialize_arrays(_FORMAT, read_bytes(path, limits.MAX_SERIALIZED_BYTES), path)
        except InputError:
            log.warning("the cache file %s is corrupt, so its job runs again", path)
            return None
        return job.result_type.from_header_and_arrays(header, arrays) if are_files_unchanged(header["reads"]) else None


def _run_task(
    task: Callable[[], Storable], user_code: Sequence[TrackedCode]
) -> tuple[Storable | AgentError, FileDigests]:
    """Return the result of `task` or its `AgentError`, and the digests of the files that `user_code` has read."""
    try:
        return task(), {path: digest for code in user_code for path, digest in code.accessed_files.items()}
    except AgentError as error:
        return AgentError(str(error)), {}  # The original traceback would keep the agent in memory.
