"""The public function `run_demo`, which labels episodes, trains the learners and evaluates a fixed list of agents."""

from os import PathLike

from mar_gym.benchmarks.api import Evaluation, evaluate
from mar_gym.common.parallel import Pool, resolve_pool
from mar_gym.scenarios.world import ScenarioLike, World, make_world
from mar_gym.solvers.estimates import estimate_episode_count

_SINGLE_SLOT_AGENTS = "optim fact optim-unsplit lstm-plus general price lstm-masked lstm greedy cfs util rands"
_MULTI_SLOT_AGENTS = "optim lstm-plus lookahead weighted myopic fact price greedy never always cfs"
_SINGLE_SLOT_FAMILY_AGENTS = "optim general price greedy cfs util rands"
_MULTI_SLOT_FAMILY_AGENTS = "optim weighted myopic price greedy never always"


def run_demo(
    scenario: ScenarioLike = "paper",
    out: str | PathLike[str] | None = None,
    pool: Pool | None = None,
    *,
    workers: int | None = None,
) -> Evaluation:
    """Train the learners with reduced `epochs` options, and compare them with the optimum and the baselines.

    Args:
        scenario: A preset name, a scenario file or a `World`. It determines which agents are compared.
        out: The output directory. If it is None, no files are written.
        pool: A `Pool`, to run on a Ray cluster.
        workers: The number of worker processes. By default, one per core once the work is long enough.

    Returns:
        The `Evaluation` that `evaluate` returns.
    """
    pool, world = resolve_pool(pool, workers), make_world(scenario)
    agents = list_demo_agents(world)
    if world.scenario.family:
        return evaluate(agents, world, out=out, pool=pool)
    if world.scenario.slots > 1:
        options = {"lstm-plus": {"epochs": 2, "rounds": 16}}
        return evaluate(agents, world, out=out, options=options, pool=pool)
    sampler = world.samplers["test"]
    label_count = estimate_episode_count(sampler, 30, 10, 2000)
    episode_count = estimate_episode_count(sampler, 10, 3, 400)
    options = {"lstm": {"episodes": label_count, "epochs": 60}, "lstm-plus": {"epochs": 4}}
    if sampler.network.frame_rate_hz:  # A round is slower with queueing.
        options["lstm-plus"]["fine_tuning_rounds"] = 2
    return evaluate(agents, world, episodes=episode_count, out=out, options=options, pool=pool)


def list_demo_agents(world: World) -> list[str]:
    """Return the names of the agents that `run_demo` compares on `world`."""
    if world.scenario.family:
        agents = _SINGLE_SLOT_FAMILY_AGENTS if world.scenario.slots == 1 else _MULTI_SLOT_FAMILY_AGENTS
    else:
        agents = _SINGLE_SLOT_AGENTS if world.scenario.slots == 1 else _MULTI_SLOT_AGENTS
    if any(sampler.network.frame_rate_hz for sampler in world.list_samplers("test")):
        agents = agents.replace("greedy", "greedy selfish load-blind")  # Without a frame rate, the three are equal.
    return agents.split()
