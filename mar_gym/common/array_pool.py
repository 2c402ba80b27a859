"""Reuse of large output arrays, whose memory the allocator would return to the system and fault in at every step."""

import collections
import sys
from collections.abc import Callable, Sequence

from mar_gym.common.arrays import Array

_POOL_SIZE = 3  # A training loop holds up to two outputs while the next one is written.


class ArrayPool[Output]:
    """A source of outputs, which reuses one as soon as no caller refers to its arrays, or to a view of them."""

    def __init__(self) -> None:
        self._entries = collections.deque[tuple[Output, Sequence[Array], int]](maxlen=_POOL_SIZE)

    def acquire_output(self, allocate: Callable[[], tuple[Output, Sequence[Array]]]) -> Output:
        """Return an unused output, or else a new one. `allocate` returns one, and its arrays that own data.

        The output is a container of the arrays. Give callers new views of the arrays, never the container.
        """
        for output, arrays, unused_count in self._entries:
            if _count_references(arrays) == unused_count:
                return output
        output, arrays = allocate()
        self._entries.append((output, arrays, _count_references(arrays)))
        return output


def _count_references(arrays: Sequence[Array]) -> int:
    return sum(map(sys.getrefcount, arrays))
