"""Running functions that release the GIL in several threads."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`, each from its own thread. The calling thread takes the first."""
    if len(items) == 1:
        return [function(items[0])]
    futures = [_get_executor(index).submit(function, item) for index, item in enumerate(items[1:])]
    try:
        first_result = function(items[0])
    finally:
        for future in futures:
            future.exception()  # This waits, so that no thread still writes when an exception propagates.
    return [first_result, *(future.result() for future in futures)]


@functools.cache
def _get_executor(index: int) -> ThreadPoolExecutor:
    """Return the executor of thread `index`. An item keeps its thread between calls, and so its data stays cached."""
    return ThreadPoolExecutor(1, f"mar-gym-{index}")


if hasattr(os, "register_at_fork"):  # A forked process inherits the executors, but not their threads.
    os.register_at_fork(after_in_child=_get_executor.cache_clear)
