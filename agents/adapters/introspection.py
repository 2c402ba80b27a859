"""Detection of the `AgentKind` of a function, class or object from the signatures of its methods."""

import annotationlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mar_gym.agents.adapters.copying import make_copier
from mar_gym.agents.base import Agent, AgentError, AgentKind, Context, Policy
from mar_gym.common.arrays import Array
from mar_gym.common.errors import format_suggestion
from mar_gym.envs.formats import OBSERVATION_FORMATS, ObservationFormatter
from mar_gym.problem.action_encoding import get_cloud_action
from mar_gym.problem.episodes import Episodes
from mar_gym.problem.padding import Padding
from mar_gym.simulator.observation_schema import ObservationFlags, declare_observation
from mar_gym.simulator.simulator import Simulator

type UserObject = Any  # a function, class or instance, which is checked at run time

# The kind and the parameters of each method. Of two methods of one kind, the first takes precedence.
_METHODS: dict[str, tuple[AgentKind, tuple[str, ...]]] = {
    "train": ("learner", ("context", "run")),
    "start": ("online", ("context", "seeds")),
    "place": ("online", ("observation", "mask")),
    "decide": ("controller", ("slot",)),
    "decide_each": ("controller", ("observations",)),
    "plan": ("planner", ("instance",)),
}


@dataclass(frozen=True)
class AgentHandle:
    """An `agent` and the name of its `method`. The method of a plain function is `place`."""

    agent: UserObject
    method: str
    rebuild: Callable[[], UserObject] | None = None  # constructs the agent again, if it was given as a class

    @property
    def kind(self) -> AgentKind:
        """The `AgentKind` of `method`, or "controller" if that is "online" and `agent.observe_slot` is True."""
        kind = _METHODS[self.method][0]
        return "controller" if kind == "online" and self.observation_flags.observe_slot else kind

    @property
    def observation_flags(self) -> ObservationFlags:
        """Whether each of the agent's attributes `observe_slot`, `observe_graph` and `observe_moves` is True."""
        return ObservationFlags(*(getattr(self.agent, name, False) is True for name in ObservationFlags._fields))

    def get_padding(self, context: Context) -> Padding | None:
        """Return None unless `method` is "start" or "place" and `agent.padded` is True.

        Otherwise, return `context.padding`, or if that is None, a `Padding` of the size of `context.network`.
        """
        if getattr(self.agent, "padded", False) is not True or self.method not in ("start", "place"):
            return None
        return context.padding or Padding.from_networks([context.network], [context.dimensions])

    def make_simulator[Result: Simulator](
        self, simulator_class: type[Result], episodes: Episodes, context: Context
    ) -> Result:
        """Return a `simulator_class` of `episodes` with the observations that the agent expects in `context`."""
        return simulator_class(episodes, padding=self.get_padding(context), flags=self.observation_flags)

    def make_formatter(self, context: Context) -> ObservationFormatter:
        """Return the formatter for the agent's `observation_format` in `context`."""
        name = getattr(self.agent, "observation_format", "masked" if self.method == "decide_each" else "plain")
        if name not in OBSERVATION_FORMATS:
            hint = format_suggestion(str(name), OBSERVATION_FORMATS)
            raise AgentError(f"observation_format: unknown value {name!r}: {hint}")
        layout = self.get_padding(context) or context.network
        schema = declare_observation(layout, context.dimensions, *self.observation_flags)
        return ObservationFormatter(name, schema, get_cloud_action(layout.edge_clouds))

    @functools.cached_property
    def agent_copier(self) -> Callable[[], UserObject]:
        """A function that returns a deep copy of `agent`, or the result of `rebuild` if `agent` cannot be copied."""
        return make_copier(self.agent, self.rebuild)

    def start_policy(self, context: Context, seeds: Array) -> Policy:
        """Return the policy from calling `start` on a copy of the agent, with copies of `context` and `seeds`."""
        agent: Agent = self.agent_copier()
        return agent.start(context.copy_for_agent(), seeds.copy())

    def bind_episode(self, context: Context, seed: int) -> UserObject:
        """Return an object that exposes `self.method` of a new copy of the agent.

        If the method has the parameters `context` or `rng`, they are bound to `context` and a generator for `seed`.
        """
        method = _get_protocol_method(self.agent_copier(), self.method)
        if "context" in self._injected_parameters:
            method = functools.partial(method, context=context.copy_for_agent())
        if "rng" in self._injected_parameters:
            method = functools.partial(method, rng=np.random.default_rng(seed))
        return SimpleNamespace({self.method: method})

    @functools.cached_property
    def _injected_parameters(self) -> list[str]:
        return _list_injected_parameters(_get_protocol_method(self.agent, self.method), self.method)


def inspect_agent(agent: UserObject, trained: bool = False) -> AgentHandle:
    """Return a handle with the protocol method that `agent` implements, or raise an `AgentError`.

    If `trained` is true, the method `train` is ignored, since a learner may return itself as the trained agent.
    """
    candidates = [name for name in _METHODS if not (trained and name == "train")]
    methods = [name for name in candidates if _matches_signature(getattr(agent, name, None), name)]
    methods_by_kind = {_METHODS[name][0]: name for name in reversed(methods)}
    declared_kind = getattr(agent, "kind", None)
    if isinstance(declared_kind, str) and declared_kind in methods_by_kind:
        return AgentHandle(agent, methods_by_kind[declared_kind])
    if "learner" in methods_by_kind and {"context", "run"} & set(get_signature(agent.train).parameters):
        return AgentHandle(agent, "train")
    if len(methods_by_kind) > 1:
        choices = " or ".join(f'kind = "{kind}" for {name}' for kind, name in sorted(methods_by_kind.items()))
        raise AgentError(f"{get_agent_name(agent)} matches more than one kind of agent: in its class, set {choices}")
    if methods:
        return AgentHandle(agent, methods[0])
    if _matches_signature(agent, "place") and not inspect.isclass(agent):
        return AgentHandle(agent, "place")
    expected = ", ".join(f"{name}({', '.join(parameters)})" for name, (_, parameters) in _METHODS.items())
    raise AgentError(
        f"{get_agent_name(agent)!r:.80} is not an agent: expected a function place(observation, mask), or an object "
        f"with one of the methods {expected}. Wrap a Stable-Baselines3 model in from_sb3"
    )


def instantiate_agent(factory: UserObject, arguments: dict[str, object]) -> UserObject:
    """Construct the class `factory` with `arguments`, or bind them to the function `factory`."""
    if arguments:
        _check_factory_arguments(factory, arguments)
    if inspect.isclass(factory):
        try:
            return factory(**arguments)
        except Exception as error:
            raise AgentError(f"{factory.__name__}() raised {type(error).__name__}: {error}") from error
    if not arguments:
        return factory
    function = functools.partial(factory, **arguments)
    vars(function).update(vars(factory))  # attributes such as `observe_slot`
    return function


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function` without evaluating annotations, which may exist only for type checkers."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def get_agent_name(agent: object) -> str:
    """Return the `name` attribute of `agent`, or else the name of its function or class."""
    return str(getattr(agent, "name", None) or getattr(agent, "__name__", type(agent).__name__))


def _check_factory_arguments(factory: UserObject, arguments: dict[str, object]) -> None:
    if not (inspect.isclass(factory) or inspect.isfunction(factory)):
        raise AgentError(
            f"{get_agent_name(factory)} is an instance, so it takes no arguments, got {list(arguments)}: pass its class"
        )
    parameters = get_signature(factory).parameters
    unknown = [name for name in arguments if name not in parameters]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        hint = format_suggestion(unknown[0], parameters)
        raise AgentError(f"{get_agent_name(factory)} has no argument {unknown[0]!r}: {hint}")


def _get_protocol_method(agent: UserObject, name: str) -> UserObject:
    return getattr(agent, name) if _matches_signature(getattr(agent, name, None), name) else agent


def _list_injected_parameters(function: UserObject, method: str) -> list[str]:
    parameters = get_signature(function).parameters if method in ("place", "decide", "decide_each") else ()
    return [name for name in ("context", "rng") if name in parameters]


def _matches_signature(function: UserObject, method: str) -> bool:
    try:
        get_signature(function).bind(*_METHODS[method][1], **dict.fromkeys(_list_injected_parameters(function, method)))
    except TypeError, ValueError:
        return False
    return True
