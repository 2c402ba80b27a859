"""Validation and writing of an evaluation's output directory: JSON, CSV, checkpoint and TensorBoard files."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.reporting.file_names import make_file_stems
from mar_gym.benchmarks.reporting.request_rows import write_request_rows
from mar_gym.benchmarks.reporting.resource_rows import write_resource_rows
from mar_gym.benchmarks.reporting.tables import Table, format_csv
from mar_gym.common.atomic_output import require_writable_file_path, write_file_atomically, write_output_directory
from mar_gym.common.errors import InputError
from mar_gym.simulator.record import Record

_OPTIONAL_ENTRIES = "edge_clouds.csv", "links.csv", "requests.csv", "requests.parquet", "tensorboard"


class EvaluationOutput(NamedTuple):
    """The data that `save_evaluation` writes. `summary` is the content of summary.json."""

    summary: dict[str, Any]
    episodes: EpisodeSet
    optimum: Record | None
    agent_results: Sequence[AgentResult]
    table: Table


def check_evaluation_directory(directory: Path) -> None:
    """Raise `InputError` if `directory` cannot be written or contains a study."""
    require_writable_file_path(directory / "summary.json")
    if (directory / "study.json").exists():
        raise InputError(f"{directory} contains a study: pass a different directory as --out")


def save_evaluation(output: EvaluationOutput, directory: Path, request_format: str | None) -> None:
    """Write `output` into `directory`. A `request_format` of "csv" or "parquet" adds a row for each request."""
    from mar_gym.benchmarks.reporting.tensorboard import log_evaluation  # TensorBoard and matplotlib import slowly.

    check_evaluation_directory(directory)
    episodes, results = output.episodes, output.agent_results
    with write_output_directory(directory, _OPTIONAL_ENTRIES) as staging_directory:
        write_file_atomically(staging_directory / "summary.json", json.dumps(output.summary, indent=2) + "\n")
        write_file_atomically(staging_directory / "episodes.csv", _format_episodes_csv(output))
        if len(episodes.groups) == 1:
            write_resource_rows(episodes, results, staging_directory)
        if results and request_format:
            write_request_rows(episodes, results, staging_directory / f"requests.{request_format}")
        stems = make_file_stems(result.name for result in results)
        for result in results:
            if result.training and (checkpoint := result.training.checkpoint):
                write_file_atomically(
                    staging_directory / "checkpoints" / f"{stems[result.name]}.safetensors",
                    checkpoint.to_bytes(directory / "checkpoints"),
                )
        log_evaluation(episodes, results, output.table, staging_directory / "tensorboard", directory / "tensorboard")


def _format_episodes_csv(output: EvaluationOutput) -> str:
    summary, episodes, optimum, results, _ = output
    shared_columns: dict[str, Iterable[object]] = {"episode": range(len(episodes))}
    if "instances" in summary:
        shared_columns["instance"] = summary["instances"]
    if networks := episodes.features.networks:
        shared_columns["network"] = np.arange(len(networks)).repeat([network.episodes for network in networks]).tolist()
    if optimum is not None:
        shared_columns["gap_reference"] = np.where(optimum.proven, "optimum", "bound").tolist()
    if not results:
        return format_csv(["agent", *shared_columns], [])
    record = results[0].record
    shared_columns["requests"] = record.request_counts.tolist()
    if not np.isnan(record.time_s).any():
        shared_columns["time_s"] = record.time_s.tolist()
    rows = (
        (result.name, *row)
        for result in results
        for row in zip(*shared_columns.values(), *result.episode_metric_lists.values(), strict=True)
    )
    return format_csv(["agent", *shared_columns, *results[0].episode_metrics], rows)
