"""The protocol of each `AgentKind`, and the `Context` and `Run` objects that are passed to agents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.envs.vector import PlacementVectorEnv
from mar_gym.generators.sampler import FamilySampler, Sampler
from mar_gym.problem.instance import Instance, ProblemDimensions
from mar_gym.problem.network import Network
from mar_gym.problem.padding import Padding
from mar_gym.problem.slot import Slot
from mar_gym.scenarios.world import World
from mar_gym.simulator.observation_schema import Observations
from mar_gym.simulator.record import Record
from mar_gym.simulator.single import SingleValues
from mar_gym.solvers import Solution

type AgentKind = Literal["online", "controller", "planner", "learner"]

# Maps batched observations and masks to one action for each episode, and holds the state of those episodes.
# An episode that has ended has `requests_left == 0`, and its action is ignored.
type Policy = Callable[[Observations, Array], Array]


class AgentError(InputError):
    """An agent raised an exception, violated its protocol, or does not support a scenario."""


@dataclass(frozen=True)
class Context:
    """The information that an agent has before an episode starts.

    Attributes:
        network: The network. For a learner on a family, it is the largest one, also for `between_ms` and `demand`.
        between_ms: The [M, M] delay between edge clouds under the delay model.
        demand: The sampler of training episodes, or None for instances that are given without their scenario.
        dimensions: The maximum dimensions of an episode.
        family: For a learner on a family, the sampler of the episodes of all training networks.
        padding: In a family, the size to which its environments pad observations and actions.
        checkpoint_metadata: For a learner, the scenario and the versions that its checkpoint records.
    """

    network: Network
    between_ms: Array
    demand: Sampler | None
    dimensions: ProblemDimensions
    family: FamilySampler | None = None
    padding: Padding | None = None
    checkpoint_metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_world(cls, world: World) -> Context:
        """Return the `Context` whose `demand` (and `family`, for a family) samples the "train" split of `world`."""
        if isinstance(source := world.get_episode_source("train"), Sampler):
            return cls.from_sampler(source)
        context = cls.from_sampler(source.largest_sampler)
        return replace(context, dimensions=world.dimensions, family=source, padding=source.padding)

    @classmethod
    def from_sampler(cls, demand: Sampler) -> Context:
        """Return a `Context` with the sampler `demand`, and with its network, inter-EC delays and dimensions."""
        between_ms = demand.episodes(1).instance.select_episode_rows(slice(1)).delays.between_ms
        return cls(demand.network, between_ms, demand, demand.dimensions)

    @property
    def samplers(self) -> Sequence[Sampler]:
        """`family.samplers` if `family` is set, otherwise `[demand]`, or an empty list if `demand` is None."""
        if self.family:
            return self.family.samplers
        return [self.demand] if self.demand else []

    def make_vec(self, num_envs: int, **arguments: Any) -> PlacementVectorEnv:
        """Return a vector environment on the training split.

        Args:
            num_envs: The number of sub-environments.
            **arguments: The arguments of `gymnasium.make_vec`, except for the scenario and its fields.
        """
        if self.demand is None:
            raise InputError("make_vec requires context.demand, got None: pass scenario together with instances")
        return PlacementVectorEnv(num_envs, scenario=self.family or self.demand, **arguments)

    def copy_for_agent(self) -> Context:
        """Return a copy that shares only read-only data with this context."""
        demand, family = self.demand and self.demand.copy_for_agent(), self.family and self.family.copy_for_agent()
        return replace(self, between_ms=self.between_ms.copy(), demand=demand, family=family)


@runtime_checkable
class Agent(Protocol):
    """An online agent for a batch of episodes. At each step, it observes one request per episode."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return a policy for `len(seeds)` new episodes in `context`. The randomness of episode b uses `seeds[b]`."""


class SingleEpisodeAgent(Protocol):
    """An online agent for a single episode. Each episode runs on a separate copy of the agent."""

    def place(self, observation: SingleValues, mask: Array) -> int:
        """Return the action for the request in `observation`. `mask` is true for each valid action."""


@runtime_checkable
class Controller(Protocol):
    """An agent that observes all requests of the current slot. Each episode has its own copy."""

    def decide(self, slot: Slot) -> ArrayLike | Solution:
        """Return a `Solution`, or one action per request of `slot`. With M ECs, action M² selects the cloud."""


class MultiAgentController(Protocol):
    """A controller in which each session acts on its own observation, as in `SessionsEnv`."""

    def decide_each(self, observations: Mapping[str, SingleValues]) -> Mapping[str, int]:
        """Return the action of each agent in `observations`."""


@runtime_checkable
class Planner(Protocol):
    """An agent that observes the whole episode in advance."""

    def plan(self, instance: Instance) -> ArrayLike | Solution:
        """Return a `Solution`, or one action per request of `instance`. With M ECs, action M² selects the cloud."""


class Validation(Protocol):
    """The protocol of `Run.validate`, which evaluates an agent on the validation episodes."""

    def __call__(self, agent: object) -> float:
        """Return the mean cost of `agent` minus that of the optimum on the validation episodes, in ms."""

    def record_episodes(self, agent: object, episodes: int) -> Record:
        """Return the record of `agent` on the first `episodes` validation episodes.

        In a family, the episodes are divided equally among the networks.
        """


def _discard_state(save: Callable[[Path], object]) -> None:
    """Do not call `save`, because the training has no checkpoint from which it could resume."""


@dataclass(frozen=True)
class Run:
    """The inputs of one training run.

    Attributes:
        seed: The training seed.
        validate: Returns an agent's mean gap in ms on the validation episodes. A user's learner that has `save` and
            `load` is saved at each new minimum.
        report: Takes a step number and its metrics, and logs them to TensorBoard.
        labels: Returns the user's `Labels`, or else computes labels for the given number of episodes.
        has_labels: Whether the user passed labels.
        options: The values of `--option`.
        device: The torch device.
        out: The path of the best checkpoint. A built-in learner writes it, and mar-gym does so for a user's learner.
        variants: The names of the agents that share the trained weights. The learner returns the first.
        save_state: Takes a function that writes a user's training state to a directory, and stores those files.
        resume_directory: The files of the last `save_state` of an interrupted training, or None in a new one.
    """

    seed: int
    validate: Validation
    report: Callable[[int, Mapping[str, float]], None]
    labels: Callable[[int | None], Any]
    has_labels: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    out: Path | None = None
    variants: tuple[str, ...] = ()
    save_state: Callable[[Callable[[Path], object]], None] = _discard_state
    resume_directory: Path | None = None


@runtime_checkable
class Learner(Protocol):
    """The protocol of a training algorithm, whose `train` method returns a trained agent."""

    def train(self, context: Context, run: Run) -> object:
        """Train on `context.demand` with the inputs of `run`, and return an online agent, controller or planner."""
