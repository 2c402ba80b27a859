"""The output directory of a study: an HTML report, figures, tables, CSV files, checkpoints and TensorBoard runs."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jinja2

from mar_gym.benchmarks.reporting.agent_styles import AgentStyles, make_agent_styles
from mar_gym.benchmarks.reporting.event_writer import EventWriter
from mar_gym.benchmarks.reporting.figures import render_figure
from mar_gym.benchmarks.reporting.file_names import make_file_stems
from mar_gym.benchmarks.reporting.score_tables import NamedTable
from mar_gym.benchmarks.reporting.tables import Table
from mar_gym.benchmarks.studies import report_text
from mar_gym.benchmarks.studies.csv_export import write_csv_files
from mar_gym.benchmarks.studies.definition import Study
from mar_gym.benchmarks.studies.panels import Panel
from mar_gym.benchmarks.studies.plots import iter_result_figures
from mar_gym.benchmarks.studies.tables import iter_panel_tables
from mar_gym.benchmarks.studies.training_plots import iter_training_figures
from mar_gym.common.atomic_output import write_file_atomically, write_output_directory
from mar_gym.common.versions import get_package_versions

_OPTIONAL_ENTRIES = "checkpoints", "figures", "tables", "tensorboard", "networks.csv", "comparisons.csv", "tuning.csv"
REPORT_ENTRIES = *_OPTIONAL_ENTRIES, "report.html", "results.csv", "runs.csv", "episodes.csv", "settings.json"


def write_report(study: Study, panels: Sequence[Panel], failures: Sequence[str], directory: Path) -> None:
    """Write the report of `study` with its `panels` and `failures`. An earlier report moves to `directory/previous`."""
    titles = [f"{number:02} {panel.experiment.title or panel.label}".lower() for number, panel in enumerate(panels, 1)]
    stems = [stem.replace("_", "-") for stem in make_file_stems(titles).values()]
    agent_kinds = {name: kind for panel in panels for name, kind in panel.agent_kinds.items()}
    styles, versions = make_agent_styles(agent_kinds), get_package_versions()
    sections, table_texts = [], []
    with (
        write_output_directory(directory, _OPTIONAL_ENTRIES) as staging_directory,
        EventWriter(staging_directory / "tensorboard", directory / "tensorboard") as writer,
    ):
        for panel, stem in zip(panels, stems, strict=True):
            images = _write_figures(panel, styles, stem, staging_directory / "figures", writer)
            tables = _write_tables(panel, stem, staging_directory / "tables", writer)
            _log_training_curves(panel, stem, writer)
            sections.append({"panel": panel, "stem": stem, "images": images, "tables": tables})
            table_texts += [text for _, caption, table in tables for text in (caption, *table.header)]
        _write_checkpoints(
            dict(zip(stems, panels, strict=True)), staging_directory / "checkpoints", directory / "checkpoints"
        )
        template_source = resources.read_text(__package__, "report.html.jinja")
        page = jinja2.Template(template_source, autoescape=True).render(
            study=study,
            sections=sections,
            agent_results={result.name: result for panel in panels for result in panel.results},
            glossary=report_text.select_glossary_terms([*table_texts, *agent_kinds.values()]),
            failures=failures,
            versions=versions,
            report_text=report_text,
        )
        write_file_atomically(staging_directory / "report.html", page)
        write_csv_files(study, panels, staging_directory)
        experiments = [experiment.model_dump(mode="json") for experiment in study.experiments]
        settings = {"experiments": experiments, "versions": versions}
        write_file_atomically(staging_directory / "settings.json", json.dumps(settings, indent=2) + "\n")


def _write_figures(
    panel: Panel, styles: AgentStyles, stem: str, directory: Path, writer: EventWriter
) -> dict[str, str]:
    """Write the figures of `panel` as SVG and PDF, and return the base64-encoded SVG images by name.

    TensorBoard gets the result figures as images, because it would smooth scalars across the swept values.
    """
    result_figures = dict(iter_result_figures(panel, styles))
    figures, images = result_figures | dict(iter_training_figures(panel)), {}
    for name, suffix in make_file_stems(figures).items():
        svg = render_figure(figures[name], "svg")
        write_file_atomically(directory / f"{stem}-{suffix}.svg", svg)
        write_file_atomically(directory / f"{stem}-{suffix}.pdf", render_figure(figures[name], "pdf"))
        images[suffix] = base64.b64encode(svg).decode()
    for name, figure in result_figures.items():
        writer.add_figure("results", f"{stem}/{name}", figure)
    return images


def _write_tables(panel: Panel, stem: str, directory: Path, writer: EventWriter) -> list[NamedTable]:
    """Write the tables of `panel` as Markdown, LaTeX and CSV, log them to `writer`, and return them."""
    tables, sweep_description = list(iter_panel_tables(panel)), report_text.describe_sweep(panel)
    coverage = [f"Means and 95% intervals over {report_text.describe_interval_coverage(panel)}."] if tables else []
    failures = [f"Failed: {', '.join(panel.failed_agents)}. The report has the errors."] if panel.failed_agents else []
    notes = [sweep_description, *coverage, *failures]
    for name, caption, table in tables:
        latex_caption = f"{caption[0].upper()}{caption[1:]}. {sweep_description}"
        if selection := report_text.describe_selection(panel):
            latex_caption += f" {selection}"
        if any("±" in cell for row in table.rows for cell in row):
            latex_caption += f" ± is the 95% interval over {report_text.describe_interval_coverage(panel)}."
        if table.bold_cells:
            latex_caption += " Bold: the best value in its column among the agents of one kind, excluding planners."
        for suffix, text in (
            ("md", table.to_markdown()),
            ("tex", table.to_latex(latex_caption)),
            ("csv", table.to_csv()),
        ):
            write_file_atomically(directory / f"{stem}-{name}.{suffix}", text)
        writer.add_table("results", f"{stem}/{name}_table", replace(table, notes=[caption, *notes]))
    if failures and not tables:
        writer.add_table("results", f"{stem}/comparison_table", Table(["agent"], [], notes))
    return tables


def _write_checkpoints(panels_by_stem: dict[str, Panel], directory: Path, final_directory: Path) -> None:
    checkpoints = {
        f"{stem} {name}": training.checkpoint
        for stem, panel in panels_by_stem.items()
        for name, training in panel.trainings.items()
        if training.checkpoint
    }
    for name, stem in make_file_stems(checkpoints).items():
        write_file_atomically(directory / f"{stem}.safetensors", checkpoints[name].to_bytes(final_directory))


def _log_training_curves(panel: Panel, stem: str, writer: EventWriter) -> None:
    """Log each training of `panel` to `writer` as one run, named by its point, learner and seed.

    Each baseline is one run for each point, and the tag `kept/…` has the validation metrics of the kept checkpoint.
    """
    curves: dict[str, dict[int, dict[str, float]]] = {}
    for name, training in panel.trainings.items():
        curves[name] = defaultdict(dict)
        for step, metrics in training.curve:
            curves[name][step] |= metrics
        if training.selected_step in curves[name]:
            metrics = curves[name][training.selected_step]
            metrics |= {f"kept/{tag}": value for tag, value in metrics.items() if tag.startswith("validation/")}
    for entry in panel.point_results:
        for training in filter(None, (result.training for result in entry.agent_results)):
            for name, curve in training.baselines.items():
                curves.setdefault(" ".join([*entry.assignments, name, "baseline"]), {}).update(curve)
    for name, run in make_file_stems(curves).items():
        for step, metrics in sorted(curves[name].items()):
            values_by_tag = {f"{stem}-training/{tag}": value for tag, value in metrics.items()}
            writer.add_scalars(f"{stem}/{run}", step, values_by_tag)
