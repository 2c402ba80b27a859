"""Running an agent of any kind on a batch of episodes."""

import numpy as np

from mar_gym.agents.adapters.action_sources import ACTION_SOURCES, BATCHED_METHODS, RolloutState
from mar_gym.agents.adapters.introspection import AgentHandle, inspect_agent
from mar_gym.agents.base import Context
from mar_gym.agents.evaluation.errors import make_agent_error
from mar_gym.common.arrays import Array
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.problem.action_encoding import convert_action
from mar_gym.problem.episodes import Episodes
from mar_gym.simulator.errors import InvalidActionError
from mar_gym.simulator.record import Record
from mar_gym.simulator.rollout import run_rollout
from mar_gym.simulator.simulator import Simulator
from mar_gym.simulator.single import SingleSimulator
from mar_gym.solvers.problem import SolverBugError


def run_episodes(
    agent: object, episodes: Episodes, context: Context, seeds: Array, first: int = 0, max_steps: int | None = None
) -> Record:
    """Run `agent` in `context` on `episodes`, and return their record.

    Episode b uses `seeds[b]`. An online agent stops after `max_steps` steps. Error messages number the episodes from
    `first`.

    Raises:
        AgentError: If the agent raises an exception or returns an action that is out of range.
    """
    handle = agent if isinstance(agent, AgentHandle) else inspect_agent(agent, trained=True)
    is_batched, padding = handle.method in BATCHED_METHODS, handle.get_padding(context)
    simulator = handle.make_simulator(Simulator if is_batched else SingleSimulator, episodes, context)
    step_counts = episodes.request_counts if max_steps is None else np.minimum(episodes.request_counts, max_steps)
    state = RolloutState(handle, context, episodes, seeds, step_counts, simulator)
    try:
        with fork_global_rngs(int(seeds[0])):
            results = run_rollout(simulator, ACTION_SOURCES[handle.method](state))
    except SolverBugError:
        raise
    except (Exception, SystemExit) as error:
        failed = error.episode if isinstance(error, InvalidActionError) and state.episode is None else state.episode
        numbers = first + (np.arange(len(episodes)) if failed is None else np.array([failed]))
        # A generator converts the agent's StopIteration to a RuntimeError.
        cause = error.__cause__ if isinstance(error.__cause__, StopIteration) and type(error) is RuntimeError else error
        raise make_agent_error(cause, numbers, state.step) from error

    episode, step = episodes.compute_request_indices(step_counts)
    log_rows = step * len(episodes) + episode if is_batched else slice(None)
    results = {name: results[name].reshape(-1)[log_rows] for name in Record.RESULT_KEYS if name in results}
    if padding:
        edge_cloud_count = context.network.edge_clouds
        results["final_action"] = convert_action(results["final_action"], padding.edge_clouds, edge_cloud_count)
    record = Record.from_results(episodes, step_counts, episodes.starts[episode] + step, results, state.decision_s)
    for index, solution in state.solutions.items():
        record.bound_ms[index], record.proven[index] = solution.lower_bound_ms, solution.status == "optimal"
    return record
