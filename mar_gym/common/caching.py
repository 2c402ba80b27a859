"""A cache whose entries live as long as their arguments, for values that are derived from a network."""

import functools
import weakref
from collections.abc import Callable


def cache_by_identity[*Arguments, Result](function: Callable[[*Arguments], Result]) -> Callable[[*Arguments], Result]:
    """Cache the result of `function` until one of its arguments is deleted. The result must not refer to them.

    A cache of fixed size would miss at every draw from a family that has more networks than the cache has entries.
    """
    results: dict[tuple[weakref.ref[object], ...], Result] = {}

    @functools.wraps(function)
    def get_result(*arguments: *Arguments) -> Result:
        if (result := results.get(tuple(weakref.ref(argument) for argument in arguments))) is None:
            key = tuple(weakref.ref(argument, lambda _: results.pop(key, None)) for argument in arguments)
            result = results[key] = function(*arguments)
        return result

    return get_result
