"""Parallel execution of tasks, in local worker processes through joblib or on a Ray cluster."""

import collections
import contextlib
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Never
from urllib.parse import urlsplit

from tqdm import tqdm

from mar_gym.common.errors import InputError, require_extra

type Task[Result] = Callable[[], Result]

_WORKER_STARTUP_S = 2.0  # The approximate time that it takes to start local workers.
_MAX_ATTEMPTS = 4
_CONNECT_TIMEOUT_S = 10
_WORKER_VARIABLE = "MAR_GYM_WORKER"  # This environment variable is set in worker processes.


@dataclass(frozen=True)
class Pool:
    """The configuration of the worker processes that run tasks. Task results do not depend on it.

    Args:
        workers: The number of processes. By default, tasks run in the calling process, and move to one worker per
            core once the estimated remaining time exceeds the cost of starting the workers.
        ray: The address of a running Ray cluster, to use instead of local processes.
    """

    workers: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.workers, bool) or not isinstance(self.workers, Integral | None):
            raise InputError(f"workers must be an integer or None, got {self.workers!r}")
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be >= 1, got {self.workers}")
        address = os.environ.get("RAY_ADDRESS") if self.ray == "auto" else self.ray
        if address == "local":
            raise InputError(
                "ray: 'local' would start a cluster, whose dashboard contacts cloud metadata addresses: give the "
                "address of a running cluster, or use --workers for this machine's cores"
            )

    def run_tasks[Result](
        self, tasks: Sequence[Task[Result]], description: str, is_long: bool = False
    ) -> Iterator[tuple[int, Result]]:
        """Yield the index and result of each task as it finishes. The tasks of a killed worker are retried.

        Args:
            tasks: Picklable functions without arguments.
            description: The label of the progress bar.
            is_long: Whether the tasks are known to take long enough to start the workers at once.
        """
        if self.ray:
            results = _run_ray_tasks(tasks, self.ray, self.workers)
        else:
            results = _run_local_tasks(tasks, self.workers or (_count_cores() if is_long else None))
        with make_progress_bar(description, len(tasks)) as progress_bar:
            if is_long:  # Long tasks come first, so an estimate of the remaining time would be far too high.
                progress_bar.bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
            for result in results:
                yield result
                progress_bar.update()


def resolve_pool(pool: Pool | None, workers: int | None) -> Pool:
    """Return the `Pool` that the arguments `pool` and `workers` of a public function describe together.

    Raises:
        InputError: If either argument is invalid, or `workers` differs from `pool.workers`.
    """
    if not isinstance(pool, Pool | None):
        raise InputError(f"pool must be a mar_gym.Pool, got {pool!r}: pass a number of processes as workers")
    pool = pool or Pool()
    if workers is None:
        return pool
    if pool.workers not in (None, workers):
        raise InputError(f"workers={workers!r} differs from pool.workers={pool.workers}: pass only one of them")
    return replace(pool, workers=workers)


def _count_cores() -> int:
    import joblib  # Most short commands start no workers, and skip this slow import.

    return int(joblib.cpu_count())


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """A progress bar with a thread lock. The default lock between processes would start a resource tracker process."""

    _lock = threading.RLock()


def make_progress_bar(description: str, total: int, initial: int = 0) -> tqdm[Never]:
    """Return a progress bar on standard error, labelled `description`, that counts from `initial` to `total`.

    It appears after 1 s on a terminal. A log file gets a line every 10 s, and a worker process prints nothing.
    """
    style: dict[str, Any] = {"delay": 1} if sys.stderr.isatty() else {"delay": 10, "mininterval": 10, "position": 0}
    is_worker = _WORKER_VARIABLE in os.environ
    return _ProgressBar(
        desc=description, total=total, initial=initial, leave=False, miniters=0, disable=is_worker, **style
    )


def _run_local_tasks[Result](tasks: Sequence[Task[Result]], worker_count: int | None) -> Iterator[tuple[int, Result]]:
    """Yield the index and result of each of `tasks`, which run in this process or in `worker_count` workers.

    If `worker_count` is None, workers start once the estimated remaining time exceeds their startup time.
    """
    from numba.core.event import install_timer

    pending, start_s, compilation_s = dict(enumerate(tasks)), time.monotonic(), list[float]()
    for index in range(len(tasks)):
        # Compiling and loading kernels happens once per process, so it does not predict the time of further tasks.
        elapsed_s = time.monotonic() - start_s - sum(compilation_s)
        if _should_start_workers(worker_count, elapsed_s, index, len(pending)):
            break
        with install_timer("numba:compiler_lock", compilation_s.append):
            result = pending.pop(index)()
        yield index, result
    for _ in range(_MAX_ATTEMPTS):
        if not pending:
            return
        with contextlib.suppress(BrokenExecutor):
            for index, result in _submit_worker_tasks(pending, worker_count or -1):
                del pending[index]
                yield index, result
    if pending:
        raise InputError(f"a worker process crashed {_MAX_ATTEMPTS} times: check the free memory, or use one worker")


def _should_start_workers(worker_count: int | None, elapsed_s: float, finished_count: int, pending_count: int) -> bool:
    if worker_count is not None:
        return worker_count > 1
    if pending_count == 1 or _WORKER_VARIABLE in os.environ or elapsed_s < _WORKER_STARTUP_S / 2:
        return False
    return elapsed_s / max(finished_count, 1) * pending_count > 2 * _WORKER_STARTUP_S


def _submit_worker_tasks[Result](tasks: dict[int, Task[Result]], worker_count: int) -> Iterator[tuple[int, Result]]:
    import joblib

    with joblib.parallel_config("loky", inner_max_num_threads=1, initializer=_init_worker, initargs=(os.getpid(),)):
        parallel = joblib.Parallel(worker_count, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        results = parallel([joblib.delayed(_run_indexed_task)(index, task) for index, task in tasks.items()])
    yield from results


def _run_indexed_task[Result](index: int, task: Task[Result]) -> tuple[int, Result]:
    return index, task()


def _init_worker(driver_pid: int) -> None:
    os.environ[_WORKER_VARIABLE] = "1"
    parent_pid = driver_pid if os.name == "posix" else os.getppid()
    threading.Thread(target=_watch_parent_process, args=(parent_pid,), daemon=True).start()


def _watch_parent_process(parent_pid: int) -> None:
    """Exit this worker when the process `parent_pid` terminates, because a killed parent cannot stop its workers."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _run_ray_tasks[Result](
    tasks: Sequence[Task[Result]], address: str, worker_count: int | None
) -> Iterator[tuple[int, Result]]:
    """Yield the index and result of each of `tasks`, which run on the Ray cluster at `address`.

    At most `worker_count` tasks are submitted concurrently, or two per CPU if it is None.
    """
    with require_extra("ray", "--ray"):
        import ray
    if not ray.is_initialized():
        try:
            url = urlsplit(address if "://" in address else f"//{address}")
            if url.port:  # Ray itself would retry a wrong address for many minutes.
                socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
            ray.init(address=address, logging_level=logging.ERROR, runtime_env={"env_vars": {_WORKER_VARIABLE: "1"}})
        except (OSError, ValueError) as error:
            raise InputError(f"cannot connect to Ray at {address}: {error}") from None
    remote_function: Any = ray.remote(max_retries=_MAX_ATTEMPTS - 1)(_run_indexed_task)
    pending, running = collections.deque(enumerate(tasks)), list[Any]()
    while pending or running:
        while pending and len(running) < (worker_count or 2 * max(ray.cluster_resources().get("CPU", 1), 1)):
            running.append(remote_function.remote(*pending.popleft()))
        [finished], running = ray.wait(running)
        try:
            yield ray.get(finished)
        except ray.exceptions.RayError as error:
            raise translate_ray_error(error) from None


def translate_ray_error(error: Exception) -> Exception:
    """Return an `InputError` with a hint if `error` is a failure of the cluster, and `error` itself otherwise."""
    from ray import exceptions

    messages: dict[type[Exception], str] = {
        exceptions.OutOfMemoryError: "a Ray node ran out of memory: lower --workers, or use nodes with more memory",
        exceptions.WorkerCrashedError: f"a Ray worker crashed {_MAX_ATTEMPTS} times on one task: check its memory",
        exceptions.NodeDiedError: "a Ray node failed while running a task: check the cluster, and run again",
        exceptions.LocalRayletDiedError: "the Ray node of this process failed: check the cluster, and run again",
        exceptions.ObjectLostError: "a Ray node failed and a task result was lost: check the cluster, and run again",
    }
    return next((InputError(text) for error_type, text in messages.items() if isinstance(error, error_type)), error)
