"""Pausing the cyclic garbage collector during imports and compilations, in which it takes over 10% of the time."""

import contextlib
import gc
import importlib
from collections.abc import Iterator


@contextlib.contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the cyclic garbage collector inside the `with` block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def preload_modules(*names: str) -> None:
    """Import the modules `names`, and exclude all existing objects from later garbage collections."""
    with pause_garbage_collector():
        for name in names:
            importlib.import_module(name)
        gc.freeze()
