"""The public function `run_study`, which evaluates every point of a study and writes its report."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from mar_gym.agents.evaluation.jobs import JobRunner
from mar_gym.benchmarks.evaluation.evaluator import EvaluationConfig, run_evaluations
from mar_gym.benchmarks.evaluation.metrics import list_metrics
from mar_gym.benchmarks.reporting.agent_metrics import DataFrame, build_data_frame
from mar_gym.benchmarks.studies.csv_export import build_csv_rows
from mar_gym.benchmarks.studies.definition import Experiment, Study, load_study
from mar_gym.benchmarks.studies.evaluation_configs import EvaluationConfigBuilder
from mar_gym.benchmarks.studies.panels import Panel, PointResults, build_panels
from mar_gym.benchmarks.studies.tuning import ValidationSearch, apply_selected_values
from mar_gym.common.atomic_output import acquire_write_lock, write_file_atomically
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import read_json
from mar_gym.common.parallel import Pool, resolve_pool

_FORMAT = "mar-gym-study/1"


@dataclass(frozen=True)
class StudyResults:
    """The result of `run_study`: the `study` definition, its `panels`, agent `failures` and the `report` path."""

    study: Study
    panels: list[Panel]
    failures: list[str]  # One message for each agent and point where the agent failed.
    report: Path  # The HTML page.

    def __repr__(self) -> str:
        counts = f"panels={len(self.panels)}, failures={len(self.failures)}"
        return f"<StudyResults study={self.study.name!r}, {counts}, report={str(self.report)!r}>"

    def to_pandas(self) -> DataFrame:
        """Return the rows of `results.csv`, one for each agent and point. It requires the extra `[pandas]`."""
        return build_data_frame(build_csv_rows(self.study, self.panels)["results"])


def run_study(
    study: str | PathLike[str],
    out: str | PathLike[str],
    *,
    quick: bool = False,
    workers: int | None = None,
    pool: Pool | None = None,
) -> StudyResults:
    """Label, train and evaluate each point of a study, and write the report.

    The result of each job is cached in `out/cache` under a digest of its inputs. The same call therefore resumes
    after an interruption, and after a change it reruns only the affected jobs.

    Args:
        study: The built-in study `paper`, or the path of a TOML file.
        out: The output directory. An earlier report in it moves to `out/previous`.
        quick: Whether to use 50 episodes, one training seed and the study's `quick` table.
        workers: The number of worker processes. By default, one per core once the work is long enough.
        pool: A `Pool`, to run on a Ray cluster.

    Returns:
        The results of each panel, the agents' failures, and the path of the report.

    Raises:
        InputError: If the study is invalid, or `out` is locked or contains other output.
    """
    # The report needs matplotlib, which is slow to import.
    from mar_gym.benchmarks.studies.report import REPORT_ENTRIES, write_report

    pool = resolve_pool(pool, workers)
    definition, directory = load_study(str(study), quick), Path(out)
    points = definition.list_points()
    builder = EvaluationConfigBuilder(definition)
    search = ValidationSearch(points, builder)
    # Until the search has run, the first candidates are placeholders for the selected values.
    configs = [
        builder.build_config(
            replace(point, tuned_values={key: values[0] for key, values in point.experiment.tune.items()})
        )
        for point in points
    ]
    for experiment in definition.experiments:
        indices = [index for index, point in enumerate(points) if point.experiment is experiment]
        builder.reject_ineffective_fields([points[index] for index in indices])
        _check_metric_keys(definition.name, experiment, [configs[index] for index in indices])
    _initialize_study_directory(directory, definition.name, REPORT_ENTRIES)
    with acquire_write_lock(directory / "study.json"):
        runner, point_results, failures = JobRunner(pool, directory / "cache"), [], []
        trials_by_point = search.run_trials(runner)
        for index, trials in enumerate(trials_by_point):
            if trials:
                configs[index] = builder.build_config(apply_selected_values(points[index], trials))
        for point, trials, results in zip(points, trials_by_point, run_evaluations(configs, runner), strict=True):
            failed_names = {name for name, _ in results.errors}
            features, overrides = results.episodes.features, builder.get_scenario_overrides(point)
            point_results.append(PointResults(point, features, results.agent_results, failed_names, overrides, trials))
            label = " ".join([point.scenario, *(f"{name}={value}" for name, value in point.values.items())])
            failures += [f"{name} on {label}: {error}" for name, error in results.errors]
            failures += [f"{item.agent} with {item.values} on {label}: {item.error}" for item in trials if item.error]
        panels, failures = build_panels(point_results), list(dict.fromkeys(failures))
        write_report(definition, panels, failures, directory)
    return StudyResults(definition, panels, failures, directory / "report.html")


def _check_metric_keys(study_name: str, experiment: Experiment, configs: Sequence[EvaluationConfig]) -> None:
    """Raise an `InputError` if none of `configs` defines a key of `experiment.metrics` or `experiment.trade_offs`."""
    metrics_by_point = [list_metrics(config.episodes.features, has_unproven_optimum=False) for config in configs]
    known_keys = list(dict.fromkeys(metric.key for metrics in metrics_by_point for metric in metrics))
    for key in (*experiment.metrics, *itertools.chain(*experiment.trade_offs)):
        if key not in known_keys:
            hint = format_suggestion(key, known_keys)
            raise InputError(f"{study_name}: {key!r} is not a metric of these scenarios: {hint}")
    for pair in experiment.trade_offs:
        if not any(set(pair) <= {metric.key for metric in metrics} for metrics in metrics_by_point):
            raise InputError(f"{study_name}: trade_offs: no scenario defines both metrics {pair[0]!r} and {pair[1]!r}")


def _initialize_study_directory(directory: Path, study_name: str, report_entries: Sequence[str]) -> None:
    """Write `study.json` in `directory`, or raise an `InputError` if the report would replace other output there."""
    marker = directory / "study.json"
    if marker.exists():
        document = read_json(marker)
        if (stored_name := document.get("name") if isinstance(document, dict) else None) != study_name:
            raise InputError(
                f"{directory} contains the study {stored_name!r}, expected {study_name!r}: "
                "pass a different directory as --out"
            )
    elif existing := [entry for entry in report_entries if (directory / entry).exists()]:
        raise InputError(
            f"{directory} already contains {', '.join(existing)} but no study.json: pass a different directory as --out"
        )
    else:
        write_file_atomically(marker, json.dumps({"format": _FORMAT, "name": study_name}) + "\n")
