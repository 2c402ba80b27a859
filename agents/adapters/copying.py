"""Deep copies of agents, which isolate episodes and training runs from each other and from the user's object."""

import copy
import gc
import io
import types
from collections.abc import Callable, Iterator

from mar_gym.agents.base import AgentError


def make_copier(agent: object, rebuild: Callable[[], object] | None = None) -> Callable[[], object]:
    """Return a function that makes an independent deep copy of `agent`.

    The copies share the resources that cannot be copied, such as locks and native handles. An iterator has
    state and must not be shared, so an agent with an uncopyable iterator is constructed again by `rebuild`.

    Raises:
        AgentError: If `agent` can be neither copied nor constructed again.
    """
    try:
        copy.deepcopy(agent)
    except Exception as error:
        cause = str(error)
    else:
        return lambda: copy.deepcopy(agent)
    uncopyable_objects = _iter_uncopyable_objects(agent)
    resources = {
        id(value): value for value in uncopyable_objects if value is not agent and _is_shareable_resource(value)
    }
    try:
        copy.deepcopy(agent, dict(resources))
    except Exception:
        if rebuild is None:
            raise AgentError(
                f"{type(agent).__name__} cannot be copied for each episode ({cause}): pass its class instead of the "
                "object, or define __deepcopy__"
            ) from None
        return rebuild
    return lambda: copy.deepcopy(agent, dict(resources))


def _is_shareable_resource(value: object) -> bool:
    return not isinstance(value, Iterator) or (isinstance(value, io.IOBase) and (value.closed or value.writable()))


def _iter_uncopyable_objects(root: object) -> Iterator[object]:
    """Yield the objects that are reachable from `root` and for which `copy.deepcopy` raises an exception."""
    pending, visited = [root], set[int]()
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            continue
        visited.add(id(value))
        try:
            if hasattr(type(value), "__deepcopy__"):
                copy.deepcopy(value)
            else:
                value.__reduce_ex__(4)
                pending += gc.get_referents(value)
        except Exception:
            yield value
