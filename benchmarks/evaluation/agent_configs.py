"""Resolution of the `agents` and `options` arguments of `evaluate` into an `AgentSpec` and options per agent."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike

from mar_gym.agents.registry import find_agent
from mar_gym.agents.spec import AgentSpec
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.scenarios.world import World

type AgentsLike = Sequence[object] | Mapping[str, object]
type OptionsByAgent = Mapping[str, Mapping[str, object]]


@dataclass(frozen=True, eq=False)
class AgentRunConfig:
    """The display `name` and the `spec` of an evaluated agent, with its training `options`, `seed` and `world`."""

    name: str
    spec: AgentSpec
    options: Mapping[str, object] = field(default_factory=dict)
    seed: int | None = None  # The training seed of a learner or of a checkpoint.
    world: World | None = None  # The scenario that a learner trains on.


def resolve_agents(agents: AgentsLike) -> dict[str, AgentSpec]:
    """Return the specs of `agents` by unique display name. If `agents` is a mapping, its keys are the names."""
    if isinstance(agents, str) or not isinstance(agents, Sequence | Mapping) or not agents:
        raise InputError(f'agents must be a non-empty list or mapping, such as ["greedy"], got {agents!r}')
    references = list(agents.values() if isinstance(agents, Mapping) else agents)
    specs = [find_agent(reference) for reference in references]
    names = list(map(str, agents)) if isinstance(agents, Mapping) else [spec.name for spec in specs]
    # Agents with equal names are distinguished by their paths, and then by a number.
    specs_by_name, name_counts = {}, Counter[str]()
    for name, reference, spec in zip(names, references, specs, strict=True):
        if names.count(name) > 1 and isinstance(reference, str | PathLike):
            name = str(reference)
        name_counts[name] += 1
        specs_by_name[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = spec
    return specs_by_name


def get_agent_options(
    name: str, spec: AgentSpec, options: OptionsByAgent, overrides: Mapping[str, object] | None = None
) -> Mapping[str, object]:
    """Return the entry of `options` for the agent `name`, updated with `overrides`.

    Raises:
        InputError: If the result is not empty and `spec` is not a learner.
    """
    entry = next((options[key] for key in _list_option_keys(name, spec) if key in options), {})
    agent_options = {**entry, **(overrides or {})}
    if agent_options and spec.with_options(agent_options).kind != "learner":
        raise InputError(f"options: {name} is not a learner and accepts no options, got {', '.join(agent_options)}")
    return agent_options


def check_option_agent_names(
    options: OptionsByAgent, specs: Iterable[tuple[str, AgentSpec]], location: str = "options"
) -> None:
    """Raise an `InputError` that starts with `location` if a key of `options` matches none of the named `specs`."""
    known_keys = [key for name, spec in specs for key in _list_option_keys(name, spec)]
    for key in options:
        if key not in known_keys:
            raise InputError(f"{location}: {key!r} is not among the agents: {format_suggestion(key, known_keys)}")


def _list_option_keys(name: str, spec: AgentSpec) -> list[str]:
    """Return the keys under which to look up an agent's options: `name`, then the base learner's name in `spec`."""
    return [name, spec.base_learner.name] if spec.base_learner else [name]
