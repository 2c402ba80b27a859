"""Seeding of the global random number generators, so that user code that draws from them is reproducible."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def seed_global_rngs(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and, if it is imported, torch with `seed`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _list_torch_generators():
        generator.manual_seed(seed)


@contextlib.contextmanager
def fork_global_rngs(seed: int) -> Iterator[None]:
    """Seed the global generators with `seed` during the `with` block, and restore their states afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in _list_torch_generators():
            stack.callback(generator.set_state, generator.get_state())
        seed_global_rngs(seed)
        yield


def _list_torch_generators() -> list[Any]:
    """Return the global generators of the CPU and of each GPU, without importing torch or initializing CUDA."""
    if not (torch := sys.modules.get("torch")):
        return []
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
