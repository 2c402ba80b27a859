"""The public function `evaluate`, which compares agents on the same episodes, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from mar_gym.agents.builtin import BUILTIN_AGENTS, OPTIMUM
from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.agents.evaluation.rollout_jobs import make_optimum_spec
from mar_gym.benchmarks.evaluation import agent_configs
from mar_gym.benchmarks.evaluation.agent_configs import AgentRunConfig, AgentsLike, OptionsByAgent
from mar_gym.benchmarks.evaluation.comparisons import Comparison, compare_agents, select_adjacent_comparisons
from mar_gym.benchmarks.evaluation.episode_selection import InstancesLike, draw_test_episodes, load_stored_episodes
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig, run_evaluations
from mar_gym.benchmarks.evaluation.metrics import Metric
from mar_gym.benchmarks.evaluation.online_bounds import add_online_bounds, check_online_bound
from mar_gym.benchmarks.evaluation.results import EvaluationResults
from mar_gym.benchmarks.reporting.agent_metrics import (
    AgentMetrics,
    DataFrame,
    build_data_frame,
    flatten_summary,
    format_short_repr,
)
from mar_gym.benchmarks.reporting.evaluation_directory import (
    EvaluationOutput,
    check_evaluation_directory,
    save_evaluation,
)
from mar_gym.benchmarks.reporting.score_tables import (
    build_comparison_table,
    build_difference_table,
    iter_breakdown_tables,
)
from mar_gym.benchmarks.reporting.tables import Section, Table
from mar_gym.common.errors import InputError
from mar_gym.common.parallel import Pool, resolve_pool
from mar_gym.common.versions import get_package_versions
from mar_gym.scenarios.loader import serialize_scenario
from mar_gym.scenarios.world import ScenarioLike, make_world

type RowFormat = Literal["parquet", "csv"]


class SaveError(InputError):
    """Raised when the results cannot be written to disk. They remain available in the attribute `evaluation`."""

    def __init__(self, message: str, evaluation: Evaluation) -> None:
        super().__init__(message)
        self.evaluation = evaluation


@dataclass(frozen=True, eq=False)
class Evaluation(AgentMetrics, EvaluationResults):
    """The result of `evaluate`: a mapping from the name of each agent that finished to its metrics.

    `evaluation["greedy"]` is that agent's entry in `summary.json`. `print(evaluation)` and notebooks show the tables.

    Attributes:
        episodes: The test episodes.
        optimum: The record of the optimal planner, or None if it was skipped.
        agent_results: The record and the metrics of each agent that finished.
        errors: The name and the error message of each agent that failed.
        online_bound_ms: The estimated lower bound on the expected cost of online agents and controllers, or None.
        names: The names of all agents, in the order given.
        metadata: The scenario or the instance names, the seed and the solver settings.
    """

    names: list[str]
    metadata: dict[str, Any]

    def __repr__(self) -> str:
        failed = f", failed={format_short_repr(list(self.failures))}" if self.errors else ""
        return f"<Evaluation agents={format_short_repr(list(self))}{failed}, episodes={len(self.episodes)}>"

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each agent that raised an exception or returned an invalid action, by agent name."""
        return dict(self.errors)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The paired difference in mean cost of each pair of `agent_results`, with its interval and p-values."""
        return compare_agents({result.name: [[result]] for result in self.agent_results})

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The dict that `save` writes to `summary.json`. A failed agent has only the keys "name" and "error"."""
        failed_entries = {name: {"name": name, "error": error} for name, error in self.errors}
        return {
            "format": "mar-gym-evaluation/1",
            **self.metadata,
            "episodes": len(self.episodes),
            "proven_episodes": self.optimum and int(self.optimum.proven.sum()),
            **({} if self.online_bound_ms is None else {"online_bound_ms": self.online_bound_ms}),
            "versions": get_package_versions(),
            "agents": [failed_entries.get(name) or self[name] for name in self.names],
            "comparisons": [comparison.to_json() for comparison in self.comparisons],
        }

    def build_table(self) -> Table:
        """Return the comparison `Table`, with one row for each entry of `agent_results` and a note for each error."""
        quantities = "Costs and delays" if self.episodes.features.has_costs else "Delays"
        sample, interval = (
            f"{len(self.episodes):,} episode{'s' if len(self.episodes) > 1 else ''}",
            "the paired 95% interval of the gap",
        )
        if network_count := len(self.episodes.features.networks):
            sample += " on 1 network" if network_count == 1 else f" on {network_count:,} networks"
            interval += ", over networks"
        notes = [f"{sample}. {quantities} in ms; ± is {interval}."]
        if self.optimum is not None and (unproven_count := (~self.optimum.proven).sum()):
            notes.append(f"The optimum is unproven in {unproven_count} of them; there the gap is to a lower bound.")
        if self.online_bound_ms is not None:
            notes.append(
                f"The online bound is {self.online_bound_ms:.2f} ms. It holds in expectation, except for planners."
            )
        notes += [f"{name} failed: {error}" for name, error in self.errors]
        return build_comparison_table(list(self.values()), self._metrics, notes)

    def to_pandas(self) -> DataFrame:
        """Return a `DataFrame` with a row for each agent that finished, indexed by name, and a column for each metric.

        An interval such as `gap_ci95_ms` becomes `gap_low_ms` and `gap_high_ms`. It requires the extra `[pandas]`.
        """
        return build_data_frame([flatten_summary(summary) for summary in self.values()], list(self))

    def save(self, out: str | PathLike[str], requests: RowFormat | None = None) -> None:
        """Write `summary.json`, the CSV files, the checkpoints and the TensorBoard runs.

        Args:
            out: The output directory. Earlier results in it move to `out/previous`.
            requests: "parquet" or "csv" to also write one row per agent and request.

        Raises:
            SaveError: If the files cannot be written.
        """
        try:
            output = EvaluationOutput(self.summary, self.episodes, self.optimum, self.agent_results, self.build_table())
            save_evaluation(output, Path(out), requests)
        except (InputError, OSError) as error:
            raise SaveError(str(error), self) from None

    def _build_sections(self) -> list[Section]:
        breakdowns = list(iter_breakdown_tables(list(self.values()), self._metrics))
        if self.comparisons:
            breakdowns.append(build_difference_table(select_adjacent_comparisons(self.comparisons)))
        return [Section(table=self.build_table()), *(Section(caption, table) for _, caption, table in breakdowns)]

    @cached_property
    def _metrics_by_agent(self) -> dict[str, dict[str, Any]]:
        return {result.name: result.summary for result in self.agent_results}

    @property
    def _metrics(self) -> Sequence[Metric]:
        return self.agent_results[0].metrics if self.agent_results else ()


def evaluate(
    agents: AgentsLike,
    scenario: ScenarioLike | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    instances: InstancesLike | None = None,
    out: str | PathLike[str] | None = None,
    requests: RowFormat | None = None,
    optimum: bool = True,
    online_bound: bool = False,
    solver: str = "exact",
    time_limit_s: float | None = None,
    options: OptionsByAgent | None = None,
    workers: int | None = None,
    pool: Pool | None = None,
) -> Evaluation:
    """Run each agent on the same test episodes, and compare it with the optimum. Learners are trained first.

    Args:
        agents: A list of agents, or a mapping from display names to agents. An agent is a registered name, the path
            of a checkpoint, `file.py:name` or a Python object.
        scenario: A preset name, a scenario file, or `make_world(scenario, field=value)` to override fields. The
            default is `paper`. With `instances`, it provides their demand model.
        episodes: The number of test episodes. The default is 400 (100 if `slots` > 1), reduced if the estimated
            total solve time exceeds 30 s.
        seed: The seed of the test episodes and of the agents.
        instances: An instance file, a directory of them, or a list of instances or files, which replace the episodes.
        out: The directory to write the results to. See `Evaluation.save`.
        requests: "parquet" or "csv" to also write one row per agent and request to `out`.
        optimum: Whether to solve each episode. Without the optimum there is no gap.
        online_bound: Whether to add `gap_to_online_bound_ms`, the gap to a lower bound on the expected cost of every
            agent that cannot observe later slots. It requires `slots` > 1, and neither a trace nor `instances`.
        solver: The solver that computes the optimum.
        time_limit_s: The solver's time limit for each episode.
        options: The training options of each learner, by agent name.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.

    Returns:
        The results. An agent that fails is listed in `failures`, and the other agents are still evaluated.

    Raises:
        InputError: If an argument is invalid, or an agent cannot run on the episodes.
    """
    pool = resolve_pool(pool, workers)
    optimum_spec = make_optimum_spec(solver, time_limit_s)
    specs, options = agent_configs.resolve_agents(agents), options or {}
    agent_configs.check_option_agent_names(options, specs.items())
    if not (optimum or BUILTIN_AGENTS[OPTIMUM] in specs.values()) and (solver != "exact" or time_limit_s):
        raise InputError(
            f"solver and time_limit_s have no effect without the optimum, got solver={solver!r} and "
            f"time_limit_s={time_limit_s}: omit them, or set optimum=True"
        )
    if requests not in (None, "parquet", "csv"):
        raise InputError(
            f"requests must be 'parquet' or 'csv', got {requests!r}. "
            "To set the number of requests, pass make_world(requests=N) as the scenario"
        )
    if requests and out is None:
        raise InputError(f"requests={requests!r} requires an output directory, got out=None")
    if instances is not None and episodes is not None:
        raise InputError(f"episodes={episodes} cannot be combined with instances: pass only one of the two arguments")

    metadata: dict[str, Any] = {"seed": seed, "solver": solver, "time_limit_s": time_limit_s}
    if instances is not None:
        world = None if scenario is None else make_world(scenario)
        episode_set, metadata["instances"], world = load_stored_episodes(instances, seed, world)
    else:
        world = make_world(scenario or "paper")
        episode_set = draw_test_episodes(world, episodes, seed)
        metadata["split"] = "test"
    if online_bound:
        check_online_bound(episode_set)
    if world:
        metadata["scenario"] = serialize_scenario(world.scenario)
    if out is not None:
        check_evaluation_directory(Path(out))

    run_configs = []
    for name, spec in specs.items():
        spec = optimum_spec if spec is BUILTIN_AGENTS[OPTIMUM] else spec
        agent_options = agent_configs.get_agent_options(name, spec, options)
        if world:
            spec.select_implementation(world.dimensions).reject_ineffective_options(agent_options)
        run_configs.append(AgentRunConfig(name, spec.with_options(agent_options), agent_options, world=world))
    config = EvaluationConfig(episode_set, run_configs, optimum_spec if optimum else None)
    [results] = run_evaluations([config], JobRunner(pool))
    if online_bound:
        results = add_online_bounds(results, pool)
    evaluation = Evaluation(**vars(results), names=list(specs), metadata=metadata)
    if out is not None:
        evaluation.save(out, requests)
    return evaluation
