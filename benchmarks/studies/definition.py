"""The schema of a study's TOML file, and the expansion of its sweeps into `StudyPoint` objects."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from mar_gym.agents.registry import is_registered
from mar_gym.common import limits
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.schema import PositiveInt, Schema, Seed, read_toml, validate_model
from mar_gym.scenarios.overrides import expand_dotted_keys, merge_fields, merge_tables, resolve_paths
from mar_gym.scenarios.presets import PRESETS

POOLED_FIELD = "network_seed"  # A sweep of this field widens the confidence intervals instead of adding an axis.
_MAX_POINTS = 10_000
_AGENT_PREFIXES = "args.", "options."
_QUICK_DEFAULTS = {"episodes": 50, "training_seeds": [0]}


def _flatten_toml_table(table: Any) -> Any:
    """Join the keys of the nested TOML `table` with dots, so that `sweep.costs.energy.weight` is one swept field."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": values for key, values in _flatten_toml_table(value).items()}
        else:
            flat[name] = value
    return flat


_Sweep = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_flatten_toml_table)]


class AgentEntry(Schema):
    """An entry of `Experiment.agents`: an agent or checkpoint, with its display name, arguments and `train_on`."""

    name: str = ""
    """The display name. The default is the value of `agent`, or of `checkpoint` if `agent` is empty."""
    agent: str = ""
    """A registered name, a checkpoint, or file.py:name."""
    args: dict[str, JsonValue] = Field(default={})
    """The constructor's arguments. `{seed}` in a string is replaced by each training seed."""
    checkpoint: str = ""
    """A checkpoint to evaluate instead of training. `{seed}` is replaced by each training seed."""
    train_on: str | dict[str, Any] | None = None
    """The training scenario of this agent, which overrides `Experiment.train_on`."""

    @model_validator(mode="before")
    @classmethod
    def _add_default_name(cls, entry: object) -> object:
        entry = {"agent": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or not (default_name := entry.get("agent") or entry.get("checkpoint")):
            raise ValueError(f"must be an agent name, or a table with the key agent or checkpoint, got {entry!r}")
        return {"name": default_name} | entry


class Experiment(Schema):
    """A comparison of `agents` on each of `scenarios`, for each combination of the values in `sweep`."""

    title: str = ""
    """The heading of the experiment's section in the report."""
    description: str = ""
    """The paragraph that the report shows below the title."""
    scenarios: Annotated[list[str], Field(min_length=1)] = Field(default=["paper"])
    """The preset names or scenario files to evaluate on."""
    set: dict[str, Any] = Field(default={})
    """Scenario field overrides, by field name, that apply to every point of the experiment."""
    sweep: _Sweep = Field(default={})
    """Swept values by scenario field, `args.AGENT.NAME` or `options.AGENT.NAME`. The first key is the x-axis."""
    tune: _Sweep = Field(default={})
    """Candidate values by `args.AGENT.NAME` or `options.AGENT.NAME`. Only the best on validation episodes is tested."""
    instances: str | None = None
    """An instance file or a directory of them, to use instead of a scenario's episodes."""
    train_on: str | dict[str, Any] | None = None
    """A scenario, or a table of `scenario` and fields, to train on once for all points."""
    agents: list[AgentEntry] = Field(default=[])
    """The agents to compare. Each is a registered name, a checkpoint path, file.py:name, or a TOML table."""
    zoom: list[str] = Field(default=[])
    """The names of the entries of `agents` that are also plotted in a separate figure."""
    metrics: list[str] = Field(default=[])
    """The keys of the metrics to plot. The default is the gap, the cost or delay, and any queueing metrics."""
    trade_offs: list[tuple[str, str]] = Field(default=[])
    """Pairs of metrics to plot against each other, along the sweep."""
    training_seeds: Annotated[list[Seed], Field(min_length=1)] = Field(default=[0, 1, 2])
    """The random seeds for training. Each learner is trained once per seed."""
    options: dict[str, dict[str, Any]] = Field(default={})
    """The training options by agent name, such as `options.lstm.epochs = 10`."""
    episodes: PositiveInt | None = None
    """The number of test episodes per point. The default is 400 (100 if `slots` > 1), or fewer if solving is slow."""
    seed: Seed = 0
    """The seed of the test episodes."""

    @property
    def has_scenario(self) -> bool:
        """True if `instances` is unset, or if `scenarios` is set explicitly to provide their demand model."""
        return not self.instances or "scenarios" in self.model_fields_set

    @property
    def agent_names(self) -> list[str]:
        """The display `name` of each entry of `agents`, in the same order."""
        return [entry.name for entry in self.agents]

    def list_tuning_candidates(self) -> dict[str, list[dict[str, Any]]]:
        """Return, by agent name, each combination of the values of that agent's keys in `tune`."""
        candidates = {}
        for name in self.agent_names:
            if grid := {key: values for key, values in self.tune.items() if _get_agent_name(key) == name}:
                candidates[name] = [
                    dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
                ]
        return candidates

    @property
    def swept_agent_keys(self) -> list[str]:
        """The keys of `sweep` that set an argument or an option of an agent."""
        return [key for key in self.sweep if key.startswith(_AGENT_PREFIXES)]


def _get_agent_name(key: str) -> str:
    """Return AGENT of the `key` args.AGENT.NAME or options.AGENT.NAME, or "" for any other key."""
    return key.partition(".")[2].rpartition(".")[0] if key.startswith(_AGENT_PREFIXES) else ""


class _StudyFile(Experiment):
    name: str = ""
    experiments: list[Experiment] = Field(default=[])
    quick: Experiment = Experiment()


@dataclass(frozen=True)
class StudyPoint:
    """One `scenario` of `experiment`, with `values` containing one value for each key of `experiment.sweep`."""

    experiment: Experiment
    scenario: str
    values: dict[str, Any]
    tuned_values: dict[str, Any] = field(default_factory=dict)  # for the keys of `experiment.tune`

    @property
    def scenario_fields(self) -> dict[str, Any]:
        """The entries of `values` whose keys do not start with "args." or "options."."""
        return {name: value for name, value in self.values.items() if not name.startswith(_AGENT_PREFIXES)}

    def get_swept_values(self, table: str, agent_name: str) -> dict[str, Any]:
        """Return the swept and tuned values of `agent_name` in `table`, which is "args" or "options"."""
        items = ((*name.rpartition("."), value) for name, value in (self.values | self.tuned_values).items())
        return {key: value for prefix, _, key, value in items if prefix == f"{table}.{agent_name}"}


@dataclass(frozen=True)
class Study:
    """A validated study file, with its top-level defaults merged into each of `experiments`."""

    name: str
    description: str
    directory: Path  # Relative paths in the study start here.
    experiments: list[Experiment]

    def list_points(self) -> list[StudyPoint]:
        """Return a `StudyPoint` for each of `experiments`, each of its `scenarios` and each `sweep` combination."""
        all_points = (
            StudyPoint(experiment, scenario, dict(zip(experiment.sweep, values, strict=True)))
            for experiment in self.experiments
            for scenario in (experiment.scenarios if experiment.has_scenario else [str(experiment.instances)])
            for values in itertools.product(*experiment.sweep.values())
        )
        points = list(itertools.islice(all_points, _MAX_POINTS + 1))
        limits.check_limit(f"points in the study {self.name}", len(points), _MAX_POINTS)
        trial_count = sum(math.prod(map(len, point.experiment.tune.values())) for point in points)
        limits.check_limit(f"points × combinations of tune in the study {self.name}", trial_count, _MAX_POINTS)
        return points

    def get_test_scenario(self, point: StudyPoint) -> tuple[str, dict[str, Any]]:
        """Return the scenario and the fields of `point`, as arguments for `make_world`."""
        fields = merge_fields(point.experiment.set, expand_dotted_keys(point.scenario_fields))
        return self._resolve_scenario(point.scenario, fields)

    def get_training_scenario(self, point: StudyPoint, train_on: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the scenario and the fields of `train_on`, as arguments for `make_world`.

        If `train_on` is a dict without the key `scenario`, its fields override the scenario of `point`, without the
        swept values.
        """
        fields = {"scenario": train_on} if isinstance(train_on, str) else dict(train_on)
        if "scenario" in fields:
            return self._resolve_scenario(fields.pop("scenario"), fields)
        scenario = point.scenario if point.experiment.has_scenario else "paper"
        return self._resolve_scenario(scenario, merge_fields(point.experiment.set, fields))

    def resolve_agent_reference(self, reference: str) -> str:
        """Resolve `reference` against `directory` if it names a file there and is not a registered agent name.

        Any other `reference` is returned unchanged.
        """
        is_file = any((self.directory / name).is_file() for name in (reference, reference.rpartition(":")[0]))
        return str(self.directory / reference) if is_file and not is_registered(reference) else reference

    def _resolve_scenario(self, scenario: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        source = scenario if scenario in PRESETS else str(self.directory / scenario)
        return source, resolve_paths(self.directory, fields)


def load_study(source: str | Path, quick: bool = False) -> Study:
    """Load `source`, which is the built-in study `paper` or a TOML file. With `quick`, apply its `quick` table."""
    path = Path(str(resources.files(__package__) / "paper.toml")) if source == "paper" else Path(source)
    file = validate_model(_StudyFile, read_toml(path), path)
    experiments = [
        _apply_experiment_defaults(experiment, file, quick) for experiment in file.experiments or [Experiment()]
    ]
    for index, experiment in enumerate(experiments):
        _check_experiment(experiment, f"{path}: experiments[{index}]" if file.experiments else str(path), quick)
    name = file.name or path.stem
    return Study(f"{name} (quick)" if quick else name, file.description, path.parent, experiments)


def _apply_experiment_defaults(experiment: Experiment, file: _StudyFile, quick: bool) -> Experiment:
    """Return `experiment` with defaults from the top level of `file`. If `quick` is set, apply `file.quick` too."""
    quick_table = file.quick if quick else Experiment()
    values = file.model_dump(exclude_unset=True, exclude={"name", "experiments", "quick", "description"})
    values |= experiment.model_dump(exclude_unset=True)
    if quick:
        values |= _QUICK_DEFAULTS | quick_table.model_dump(exclude_unset=True)
    values["set"] = functools.reduce(merge_fields, [file.set, experiment.set, quick_table.set])
    values["options"] = functools.reduce(merge_tables, [file.options, quick_table.options, experiment.options])
    return Experiment.model_validate(values)


def _check_experiment(experiment: Experiment, location: str, quick: bool) -> None:
    """Raise an `InputError` that starts with `location` if the fields of `experiment` are inconsistent."""
    names = experiment.agent_names
    if not names:
        raise InputError(f"{location}: agents must list at least one agent, got []")
    for name in experiment.zoom:
        if name not in names:
            raise InputError(f"{location}: zoom: {name!r} is not among the agents: {format_suggestion(name, names)}")
    agent_keys = experiment.swept_agent_keys
    for table, key in [*(("sweep", key) for key in agent_keys), *(("tune", key) for key in experiment.tune)]:
        if (name := _get_agent_name(key)) not in names:
            raise InputError(
                f"{location}: {table}.{key} must have the form {table}.args.AGENT.NAME or {table}.options.AGENT.NAME, "
                f"where AGENT is in agents, got {name!r}: {format_suggestion(name, names)}"
            )
    if repeated := experiment.sweep.keys() & experiment.tune.keys():
        raise InputError(f"{location}: {min(repeated)} is in both sweep and tune: remove it from one of them")
    if experiment.instances and experiment.tune:
        raise InputError(f"{location}: tune cannot be combined with instances, which have no validation split")
    if experiment.instances and experiment.episodes and not quick:
        raise InputError(f"{location}: episodes = {experiment.episodes} cannot be combined with instances: omit it")
    if experiment.instances and (fields := [*experiment.set, *(experiment.sweep.keys() - agent_keys)]):
        raise InputError(f"{location}: instances are used unmodified, so {fields[0]!r} cannot be set or swept: omit it")
    lists: dict[str, list[Any]] = {"scenarios": experiment.scenarios, "training_seeds": experiment.training_seeds}
    for key, values in (*lists.items(), ("agents", names), *(experiment.sweep | experiment.tune).items()):
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"{location}: {key} must not contain duplicate values, got {values}")
