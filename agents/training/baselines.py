"""The baselines whose validation gaps are reported with every learning curve."""

from collections.abc import Callable

from mar_gym.agents.builtin import BUILTIN_AGENTS
from mar_gym.agents.spec import AgentSpec
from mar_gym.agents.training.validation import Validator
from mar_gym.common.serialization import compute_digest
from mar_gym.scenarios.world import World

BASELINES = "cfs", "util", "greedy", "price"
SESSION_BASELINES = *BASELINES, "myopic", "weighted"

_gaps_by_world: dict[str, dict[str, float]] = {}  # All trainings of a process on one world share the gaps.


def compute_baseline_gaps_ms(
    world: World, validator: Validator, train_learner: Callable[[AgentSpec], object]
) -> dict[str, float]:
    """Return the gap of each baseline of `world` in `validator`. `train_learner` tunes those that are learners."""
    key = compute_digest(
        world.compute_fingerprint("train"), world.compute_fingerprint("validation"), repr(world.padding)
    )
    if key not in _gaps_by_world:
        specs = (BUILTIN_AGENTS[name] for name in (SESSION_BASELINES if world.dimensions.slot_count > 1 else BASELINES))
        _gaps_by_world[key] = {
            spec.name: validator.compute_gap(train_learner(spec) if spec.kind == "learner" else spec.name)
            for spec in specs
        }
    return _gaps_by_world[key]
