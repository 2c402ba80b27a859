"""TensorBoard and study reports with ties, outages, failures and many agents."""

import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from fixtures import read_csv_rows, write_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mar_gym import make_world
from mar_gym.agents import list_agents, train
from mar_gym.benchmarks import evaluate, run_study
from mar_gym.benchmarks.evaluation.metrics import Metric
from mar_gym.benchmarks.evaluation.statistics import Estimate
from mar_gym.benchmarks.reporting.agent_styles import make_agent_styles
from mar_gym.benchmarks.reporting.comparison_plots import plot_outages, plot_ranking
from mar_gym.benchmarks.reporting.figures import resize_for_tensorboard
from mar_gym.benchmarks.reporting.latex import escape_latex
from mar_gym.benchmarks.reporting.tables import Table
from mar_gym.benchmarks.studies.plots import iter_result_figures
from mar_gym.benchmarks.studies.tables import iter_panel_tables
from mar_gym.benchmarks.studies.training_plots import iter_training_figures
from mar_gym.rendering.layout import CARD_LAYOUT
from mar_gym.rendering.scene import Scene
from mar_gym.rendering.viewer import plot_scene

pytestmark = pytest.mark.usefixtures("working_directory")

OUTAGES = {"failure_rate": 0.15, "slots": 10}
AGENT_SOURCE = """
import time

def place_slowly(observation, mask):
    time.sleep(2e-4)
    return int((observation["regret"] + 1e9 * ~mask).argmin())

def fail(observation, mask):
    raise ValueError("no action")

class Learner:
    def train(self, context, run):
        for step, self.action in enumerate([0, None, 7], 1):
            run.report(step, {"validation/gap_ms": run.validate(self)})
        return self

    def place(self, observation, mask):
        return int((observation["regret"] + 1e9 * ~mask).argmin()) if self.action is None else self.action

    def save(self, directory):
        (directory / "action").write_text(repr(self.action))

    def load(self, directory):
        text = (directory / "action").read_text()
        self.action = None if text == "None" else int(text)
"""


@pytest.fixture(autouse=True)
def small_validation_set(monkeypatch):
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 3000)
    monkeypatch.setattr("mar_gym.agents.training.baselines._gaps_by_world", {})


def run_study_text(text):
    write_file("custom.py", AGENT_SOURCE)
    results = run_study(write_file("study.toml", text), "out", workers=1)
    return results.panels[0], results.report.read_text("utf-8")


def list_bold_agents(table, column):
    return {table.rows[row][0] for row, bold_column in table.bold_cells if table.header[bold_column] == column}


def read_curve(run, tag):
    return {event.step: event.value for event in EventAccumulator(f"out/tensorboard/{run}").Reload().Scalars(tag)}


def read_table(run, tag):
    [event] = EventAccumulator(f"out/tensorboard/{run}").Reload().Tensors(f"{tag}/text_summary")
    return event.tensor_proto.string_val[0].decode()


def test_slot_curves_show_outages_and_count_slots_as_the_request_rows_do():
    world = make_world("sessions-failing", **OUTAGES)
    evaluation = evaluate(["greedy"], world, episodes=1, optimum=False, out="out", requests="csv", workers=1)
    sessions, rows = world.instance().sessions, read_csv_rows(Path("out/requests.csv"))
    load, down_counts = read_curve("greedy", "each_slot/load"), read_curve("greedy", "each_slot/edge_clouds_down")
    assert down_counts == dict(zip(sessions.slot.tolist(), sessions.down.sum(axis=1).tolist(), strict=True))
    full_slots = {int(row["slot"]) for row in rows if row["outcome"] == "cloud"}
    assert len(full_slots) > 2 and all(load[slot] > 0.9 for slot in full_slots)
    for tag, column in ("forced_migrations_per_request", "forced"), ("migration_ms",) * 2, ("outage_ms",) * 2:
        groups = itertools.groupby(rows, lambda row: int(row["slot"]))
        expected = {slot: np.mean([float(row[column]) for row in group]) for slot, group in groups}
        assert read_curve("greedy", f"each_slot/{tag}") == pytest.approx(expected) and max(expected.values()) > 0
    down_axes, cost_axes, _ = plot_outages(evaluation.agent_results).axes
    assert down_axes.images[0].get_array().sum(axis=0).tolist() == list(down_counts.values())
    assert cost_axes.images[0].get_array()[0].tolist() == pytest.approx(list(expected.values()))


def test_outage_cost_is_the_difference_from_the_same_episodes_without_outages():
    agents, arguments = ["greedy", "myopic", "rands"], {"episodes": 3, "optimum": False, "workers": 1}
    actual = evaluate(agents, make_world("sessions", **OUTAGES), **arguments)
    control = evaluate(agents, make_world("sessions", slots=10), **arguments)
    for agent in agents:
        expected_ms = actual[agent]["mean_cost_ms"] - control[agent]["mean_cost_ms"]
        assert actual[agent]["outage_ms"] == pytest.approx(expected_ms) and expected_ms > 1
    assert "outage" in actual.build_table().header and "outage_ms" not in control["greedy"]


def test_equal_results_are_a_tie():
    panel, page = run_study_text('agents = ["greedy", "never", "rands"]\nepisodes = 5')
    assert "Best online agent: a tie between greedy and never, with a gap" in page
    assert list_bold_agents(next(iter_panel_tables(panel)).table, "gap") == {"greedy", "never"}


@pytest.mark.parametrize("sweep", ["", "sweep.units = [14]"])
def test_fastest_agent_is_marked_for_decision_time(sweep):
    agents = 'agents = [{name = "slow", agent = "custom.py:place_slowly"}, "rands"]'
    panel, page = run_study_text(f'{agents}\nepisodes = 2\nmetrics = ["decision_us"]\n{sweep}')
    table = next(iter_panel_tables(panel)).table
    assert list_bold_agents(table, "14" if sweep else "µs/decision") == {"rands"} and len(table.bold_cells) == 1
    assert "Best online agent by decision time: rands" in page
    assert [row[table.header.index("kind")] for row in table.rows] == ["online"] * 2


@pytest.mark.parametrize("sweep", ["", "sweep.units = [12, 14]"])
def test_negative_values_are_inside_the_axes(sweep):
    panel, _ = run_study_text(f'agents = ["rands", "optim"]\nepisodes = 3\nmetrics = ["r2_class"]\n{sweep}')
    axes = dict(iter_result_figures(panel, make_agent_styles(panel.agent_kinds)))["r2_class"].axes[0]
    low, high = axes.get_ylim() if sweep else axes.get_xlim()
    assert all(low < pooled.summary["r2_class"] < 0 for pooled in panel.agents["rands"].values()) and high > 1


def test_gap_curve_of_a_family_ends_at_the_value_in_the_table():
    world = make_world(family={"edge_clouds": (3, 6), "networks": 2, "test_networks": 3})
    evaluation = evaluate(["greedy"], world, episodes=7, out="out", workers=1)  # The networks have 3, 2 and 2 episodes.
    assert read_curve("greedy", "comparison/gap_ms")[7] == pytest.approx(evaluation["greedy"]["gap_ms"])
    assert evaluation.agent_results[0].episode_metrics["gap_ms"].mean() != pytest.approx(evaluation["greedy"]["gap_ms"])


def test_baselines_on_sessions_include_the_strong_rules():
    gaps_ms, world = {}, make_world("sessions", slots=4, requests=10)
    write_file("custom.py", AGENT_SOURCE)
    train(
        "custom.py:Learner", world, report=lambda name, _, metrics: gaps_ms.update({name: metrics["validation/gap_ms"]})
    )
    assert list(gaps_ms)[1:] == ["cfs", "util", "greedy", "price", "myopic", "weighted"]
    assert gaps_ms["weighted"] < gaps_ms["greedy"]


def test_training_curves_of_a_study_have_baselines_and_mark_the_kept_step():
    panel, _ = run_study_text('agents = ["custom.py:Learner"]\nepisodes = 2\ntraining_seeds = [0]\nset.requests = 12')
    [(_, figure)] = iter_training_figures(panel)
    curve, *baselines, kept = figure.axes[0].lines
    assert (*kept.get_xdata(), *kept.get_ydata()) == (2, min(curve.get_ydata()))
    assert {"price", "greedy", "kept checkpoint"} < {text.get_text() for text in figure.legends[0].get_texts()}
    [run] = Path("out/tensorboard/01-paper").glob("*Learner*")
    assert list(read_curve(f"01-paper/{run.name}", "01-paper-training/kept/validation/gap_ms")) == [2]
    [run] = Path("out/tensorboard/01-paper").glob("price*")
    assert read_curve(f"01-paper/{run.name}", "01-paper-training/validation/gap_ms")[3] == pytest.approx(
        min(line.get_ydata()[0] for line in baselines), abs=0.05
    )


@pytest.mark.parametrize("others", [["greedy"], []])
def test_tensorboard_table_names_failed_agent_units_and_episode_count(others):
    write_file("custom.py", AGENT_SOURCE)
    evaluate(["custom.py:fail", *others], episodes=3, optimum=False, out="out", workers=1)
    text = read_table(others[0] if others else "summary", "summary/table")
    assert "fail failed: episode 0" in text and "no action" in text and "3 episodes. Delays in ms" in text


def test_tensorboard_table_of_a_study_names_failed_agent():
    run_study_text('agents = [{name = "broken", agent = "custom.py:fail"}, "greedy"]\nepisodes = 3')
    text = read_table("results", "01-paper/comparison_table")
    assert "Failed: broken" in text and "over 3 episodes" in text and "(ms)" in text


def test_builtin_agents_have_fixed_distinct_colors():
    kinds = dict.fromkeys([*(agent.name for agent in list_agents()), "custom"], "online")
    styles = make_agent_styles(kinds)
    assert len({style["color"] for style in styles.values()}) == len(kinds) > 22
    assert all(make_agent_styles({name: "online"})[name] == styles[name] for name in kinds)


def test_ranking_of_twenty_agents_is_ordered_labelled_and_legible():
    means = [*np.random.default_rng(0).uniform(0.2, 2, 19), 40]
    estimates = {f"agent {index}": Estimate(mean, 0.1) for index, mean in enumerate(means)}
    kinds = dict.fromkeys(estimates, "online")
    figure = plot_ranking(Metric("gap_ms", "gap", "gap", len), estimates, kinds, make_agent_styles(kinds))
    resize_for_tensorboard(figure)
    figure.draw_without_rendering()
    [axes] = figure.axes
    labels, values = axes.get_yticklabels(), axes.child_axes[0].get_yticklabels()
    assert [text.get_text() for text in values] == [f"{mean:.2f} ± 0.10" for mean in sorted(means)]
    assert [text.get_text() for text in labels if text.get_fontweight() == "bold"] == [f"agent {np.argmin(means)}"]
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in itertools.pairwise(labels))
    assert axes.get_xlim()[1] < 3


def test_sweep_of_many_agents_has_a_figure_of_its_leaders():
    agents = ["optim", "price", "general", "greedy", "always", "never", "cfs", "util", "rands"]
    panel, _ = run_study_text(f'agents = {agents}\nepisodes = 8\nmetrics = ["gap_ms"]\nsweep.units = [14, 30]')
    figures = dict(iter_result_figures(panel, make_agent_styles(panel.agent_kinds)))
    all_labels, leader_labels = ([text.get_text() for text in item.legends[0].get_texts()] for item in figures.values())
    assert (
        len(all_labels) == 9
        and all_labels[-1].startswith("rands")
        and leader_labels == all_labels[: len(leader_labels)]
    )
    assert figures["gap-leaders"].axes[0].get_ylim()[1] < figures["gap"].axes[0].get_ylim()[1] / 2


def test_placement_picture_for_tensorboard_has_a_legend():
    network = make_world().network
    [legend] = plot_scene(Scene(network, 0 * network.units, 0 * network.units), 100, CARD_LAYOUT).legends
    assert "EC: units taken" in [text.get_text() for text in legend.get_texts()]


def test_escape_latex_spells_symbols_accents_and_other_characters_in_ascii():
    assert escape_latex("λ ≥ 2 Zürich 中 a_b") == r"$\lambda$ $\geq$ 2 Z\"{u}rich (U+4E2D) a\_b"


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("kpsewhich"), reason="requires LaTeX")
def test_exported_tables_compile_with_ieeetran(monkeypatch):
    monkeypatch.setattr("mar_gym.benchmarks.studies.report.iter_result_figures", lambda panel, styles: ())
    if subprocess.run(["kpsewhich", "IEEEtran.cls"], capture_output=True).returncode:
        pytest.skip("requires the IEEEtran class")
    names = "λ ≥ 0.5", "[a] 50% & $x_1$ #2 \\\\ ~^ Łódź 中文 😀"
    agents = ", ".join(
        f'{{name = "{name}", agent = "{agent}"}}' for name, agent in zip(names, ("greedy", "cfs"), strict=True)
    )
    experiments = '[[experiments]]\nsweep.units = [12, 14]\n[[experiments]]\nscenarios = ["queueing"]\nset.requests = 6'
    run_study_text(f"agents = [{agents}]\nepisodes = 2\n{experiments}")
    characters = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300)]))
    rows = [[characters[start : start + 32]] for start in range(0, len(characters), 32)]
    write_file("out/tables/characters.tex", Table(["characters"], rows).to_latex(characters[0x390:0x3D0]))
    inputs = [rf"\input{{{path.as_posix()}}}\clearpage" for path in sorted(Path("out/tables").glob("*.tex"))]
    preamble = r"\documentclass{IEEEtran}", r"\usepackage{booktabs,graphicx}", r"\begin{document}"
    write_file("paper.tex", "\n".join([*preamble, "Tables", *inputs, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and len(inputs) > 7, result.stdout[-2000:]
    assert "Missing character" not in Path("paper.log").read_text("latin-1")
