"""Tests of studies: the report, the job cache, resumption and input validation."""

import errno
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fixtures import CLI_PATH, GREEDY_AGENT_SOURCE, read_csv_rows, write_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from mar_gym import InputError, Pool, make_world
from mar_gym.benchmarks import evaluate, run_study
from mar_gym.benchmarks.cli import app
from mar_gym.benchmarks.studies.definition import load_study

pytestmark = pytest.mark.usefixtures("working_directory")

OUTPUT_DIRECTORY = Path("out")
STUDY_TOML = """
name = "<b>custom</b>"
agents = ["custom.py:place", "cfs"]
episodes = 10
sweep.units = [10, 14]
"""


@pytest.fixture
def study_path(tmp_path):
    """Write `STUDY_TOML` and its agent, and return the path of the study file."""
    write_file(tmp_path / "custom.py", GREEDY_AGENT_SOURCE)
    return write_file(tmp_path / "study.toml", STUDY_TOML)


@pytest.fixture
def disabled_figure_rendering(monkeypatch):
    """Disable figure rendering, which dominates the run time of a small study."""
    monkeypatch.setattr("mar_gym.benchmarks.studies.report._write_figures", lambda *arguments: {})


def run_serial_study(path, directory=OUTPUT_DIRECTORY):
    """Run the study at `path` in this process, with its output in `directory`."""
    return run_study(path, directory, pool=Pool(1))


def read_result_rows(directory=OUTPUT_DIRECTORY):
    """Return the rows of results.csv in `directory`, without the timing columns."""
    rows = read_csv_rows(directory / "results.csv")
    return [{key: value for key, value in row.items() if "decision" not in key} for row in rows]


def read_result_column(key, directory=OUTPUT_DIRECTORY):
    """Return the column `key` of results.csv in `directory` as a list of floats."""
    return [float(row[key]) for row in read_result_rows(directory)]


def get_cache_modification_times():
    """Return the modification time of each file in the job cache, by file name."""
    return {path.name: path.stat().st_mtime_ns for path in OUTPUT_DIRECTORY.glob("cache/*.safetensors")}


def test_study_writes_csv_html_latex_and_tensorboard_output(study_path):
    experiments = """
[[experiments]]
[[experiments]]
title = "Learned"
agents = ["lstm", "lstm-masked", "custom.py:place"]
training_seeds = [4, 5]
sweep = {network_seed = [0, 1]}
options.lstm = {epochs = 2, episodes = 4, hidden = 8}
"""
    run_serial_study(write_file(study_path, STUDY_TOML + experiments))
    pooled_rows, run_rows = read_result_rows(), read_csv_rows(Path("out/runs.csv"))
    expected = evaluate(["greedy"], make_world(units=10), episodes=10)["greedy"]
    interval_ms = [float(pooled_rows[0][key]) for key in ("gap_low_ms", "gap_high_ms")]
    assert interval_ms == pytest.approx(expected["gap_ci95_ms"])
    gaps_ms = [float(row["gap_ms"]) for row in run_rows if row["agent"] == "lstm"]
    assert len(set(gaps_ms)) == 4 and float(pooled_rows[4]["gap_ms"]) == pytest.approx(sum(gaps_ms) / 4)
    assert len(list(Path("out/checkpoints").iterdir())) == 8

    page = Path("out/report.html").read_text("utf-8")
    assert "&lt;b&gt;custom" in page and "<b>" not in page and "http" not in page
    assert "training seeds 4, 5; network seeds 0, 1" in page and "Lower is better." in page
    assert "Best online agent: " in page and "controller" not in page.lower() and "lstm: epochs = 2" in page
    links = {OUTPUT_DIRECTORY / link for link in re.findall(r'href="((?:figures|tables)/.*?)"', page)}
    assert links == {*Path("out/figures").iterdir(), *Path("out/tables").iterdir()}
    assert {path.suffix for path in links} == {".svg", ".pdf", ".md", ".tex", ".csv"}
    assert "95\\% interval over 10 episodes" in Path("out/tables/01-paper-gap.tex").read_text("utf-8")

    events = EventAccumulator("out/tensorboard/results").Reload()
    assert "01-paper/gap" in events.Tags()["images"] and not events.Tags()["scalars"]
    [table_event] = events.Tensors("01-paper/gap_table/text_summary")
    assert f"{expected['gap_ms']:.2f} ±" in table_event.tensor_proto.string_val[0].decode()
    training_runs = sorted(Path("out/tensorboard/02-learned").glob("*_seed=[45]"))
    curve = EventAccumulator(str(training_runs[0])).Reload().Scalars("02-learned-training/validation/gap_ms")
    assert len(training_runs) == 8 and [point.step for point in curve] == [1, 2]


def test_study_rerun_recomputes_only_changed_jobs(study_path, disabled_figure_rendering):
    write_file("helper.py", "ACTION = 0")
    write_file("custom.py", "import helper\ndef place(observation, mask):\n    return helper.ACTION")
    write_file("city.toml", "mobility = 1")
    run_serial_study(write_file(study_path, STUDY_TOML + 'scenarios = ["city.toml"]'))
    first_delays_ms, first_cache = read_result_column("mean_delay_ms"), get_cache_modification_times()

    write_file("helper.py", "ACTION = 14")
    run_serial_study(study_path)
    second_delays_ms = read_result_column("mean_delay_ms")
    assert get_cache_modification_times() == first_cache
    is_unchanged = [first == second for first, second in zip(first_delays_ms, second_delays_ms, strict=True)]
    assert is_unchanged == [False, False, True, True]

    write_file("city.toml", "mobility = 0")
    run_serial_study(study_path)
    assert not set(read_result_column("mean_delay_ms")) & set(second_delays_ms)
    assert read_result_column("mean_delay_ms", Path("out/previous/1")) == first_delays_ms


def test_agent_data_file_change_updates_study_results(study_path, disabled_figure_rendering):
    source = "import pathlib\nACTION = int(pathlib.Path(__file__).with_name('action.txt').read_text())\n"
    write_file("custom.py", source + "def place(observation, mask):\n    return ACTION")
    delays_ms = []
    for action in "0", "14":
        write_file("action.txt", action)
        run_serial_study(study_path)
        delays_ms.append(read_result_column("mean_delay_ms")[0])
    assert delays_ms[0] != delays_ms[1]


def test_killed_study_resumes_with_identical_results(study_path, disabled_figure_rendering):
    sleeping_agent = """
import os, time
def sleep_and_place(observation, mask):
    time.sleep(float(os.getenv("SLEEP_S", 0)))
    return 0
"""
    write_file("custom.py", GREEDY_AGENT_SOURCE + sleeping_agent)
    write_file(study_path, STUDY_TOML.replace('"cfs"]', '"rands", "custom.py:sleep_and_place"]'))
    arguments = ["study", str(study_path), "--out", "out"]
    with subprocess.Popen([CLI_PATH, *arguments, "--workers", "2"], env=os.environ | {"SLEEP_S": "99"}) as process:
        try:
            deadline = time.monotonic() + 120
            while len(get_cache_modification_times()) < 4:
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.1)
            with pytest.raises(InputError, match="already running"):
                run_serial_study(study_path)
        finally:
            process.kill()
    cache_before_resume = get_cache_modification_times()
    assert not Path("out/report.html").exists()
    assert CliRunner().invoke(app, [*arguments, "--workers", "1"], catch_exceptions=False).exit_code == 0
    assert cache_before_resume.items() < get_cache_modification_times().items()
    run_serial_study(study_path, Path("uninterrupted"))
    assert read_result_rows() == read_result_rows(Path("uninterrupted"))


def test_study_preserves_results_on_corrupt_cache_and_full_disk(
    study_path, disabled_figure_rendering, monkeypatch, caplog
):
    def raise_disk_full_error(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_serial_study(study_path)
    expected = read_result_rows()
    next(Path("out/cache").glob("*.safetensors")).write_bytes(b"invalid")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full_error)
        with pytest.raises(InputError, match="No space left"):
            run_serial_study(study_path)
    assert read_result_rows() == expected and "corrupt" in caplog.text
    run_serial_study(study_path)
    assert read_result_rows() == expected


def test_run_study_rejects_output_directory_of_different_study(study_path):
    write_file("out/study.json", json.dumps({"name": "different"}))
    with pytest.raises(InputError, match="the study 'different'"):
        run_serial_study(study_path)


def test_study_and_other_output_cannot_share_directory(study_path, disabled_figure_rendering):
    write_file("thesis/figures/plot.pdf", "")
    with pytest.raises(InputError, match=r"already \w+ figures"):
        run_serial_study(study_path, Path("thesis"))
    run_serial_study(study_path)
    with pytest.raises(InputError, match="contains a study"):
        evaluate(["cfs"], out=OUTPUT_DIRECTORY)


def test_source_change_invalidates_job_cache(study_path, disabled_figure_rendering, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr("mar_gym.agents.evaluation.jobs._PACKAGES", ["stub_package"])
    file_counts = []
    for source in "", "", "edited = True":
        write_file("site/stub_package/__init__.py", source)
        run_serial_study(study_path)
        file_counts.append(len(get_cache_modification_times()))
    assert file_counts[0] > 0 and file_counts == [file_counts[0], file_counts[0], 2 * file_counts[0]]


def test_registered_agent_takes_precedence_over_file(study_path):
    write_file("cfs", "This file has the name of a registered agent.")
    assert load_study(study_path).resolve_agent_reference("cfs") == "cfs"


def test_quick_table_overrides_scenario_fields(study_path):
    study = load_study(write_file(study_path, STUDY_TOML + "set.mobility = 0\nquick.set.requests = 5"), quick=True)
    assert study.experiments[0].set == {"mobility": 0, "requests": 5}


def test_study_reports_agent_failure_and_keeps_other_results(study_path, disabled_figure_rendering):
    write_file("custom.py", "def place(observation, mask):\n    return 99 * int(observation['free_units'][5] == 14)")
    results = run_serial_study(study_path)
    assert results.failures[0].startswith("custom.py:place on paper units=14: episode 0, step 0")
    points = [(row["agent"], row["units"]) for row in read_result_rows()]
    assert points == [("custom.py:place", "10"), ("cfs", "10"), ("cfs", "14")]
    assert ">failed<" in results.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("episode = 3", "did you mean 'episodes'"),
        ("sweep.unit = [1]", "did you mean 'units'"),
        ("training_seeds = [1, 1]", "duplicate values"),
        ("metrics = ['gap']", "did you mean 'gap_ms'"),
        ("options.cfs.foo = 1", "cfs is not a learner"),
        ("options.lstm.epochs = 1", "'lstm' is not among the agents"),
    ],
)
def test_invalid_study_is_rejected_before_any_output(line, message, study_path):
    with pytest.raises(InputError, match=message):
        run_serial_study(write_file(study_path, STUDY_TOML + line))
    assert not OUTPUT_DIRECTORY.exists()


@pytest.mark.parametrize("quick", [False, True])
def test_paper_study_defines_valid_scenarios(quick):
    study = load_study("paper", quick)
    worlds = [make_world(preset, **fields) for preset, fields in map(study.get_test_scenario, study.list_points())]
    assert {world.scenario.units for world in worlds} == {10, 11, 12, 13, 14}
    experiments = {experiment.title: experiment for experiment in study.experiments}
    assert experiments["Five simulations"].options["lstm"]["episodes"] == 5


LEARNER_SOURCE = """
import os, pathlib, sys
DIRECTORY = pathlib.Path(__file__).parent
sys.path.insert(0, str(DIRECTORY.parent / "lib"))
import sibling
IMPORT_TIME_OFFSET = int((DIRECTORY / "tables" / ("größe" + "." + "txt")).read_text())

class Learner:
    def train(self, context, run):
        with open(os.environ["TRAINING_LOG"], "a") as log:
            log.write("x")
        training_time_offset = sum(int(file.read_text()) for file in (DIRECTORY / "offsets").iterdir())
        return lambda observation, mask: sibling.OFFSET + IMPORT_TIME_OFFSET + training_time_offset

def place(observation, mask):
    return int(os.environ["ACTION"])
"""


def test_file_dependency_change_invalidates_cached_training(disabled_figure_rendering, tmp_path, monkeypatch):
    write_file("lib/sibling.py", "OFFSET = 0")
    write_file("project/tables/größe.txt", "0")
    write_file("project/offsets/a", "0")
    write_file("project/custom.py", LEARNER_SOURCE)
    study_toml = 'agents = ["custom.py:Learner", "custom.py:place"]\nepisodes = 2\ntraining_seeds = [0]'
    study_path = write_file(tmp_path / "project/study.toml", study_toml)
    monkeypatch.setenv("TRAINING_LOG", str(tmp_path / "training.log"))
    monkeypatch.setattr("sys.path", list(sys.path))
    edits = [  # Each entry has a file, its new text, and the expected number of trainings so far.
        ("project/unrelated", "", 1),
        ("project/notes", "", 1),
        ("lib/sibling.py", "OFFSET = 1", 2),
        ("project/tables/größe.txt", "1", 3),
        ("project/offsets/a", "1", 4),
        ("project/offsets/b", "1", 5),
    ]
    for action, (path, text, expected_training_count) in enumerate(edits):
        write_file(path, text)
        monkeypatch.setenv("ACTION", str(action))
        [panel] = run_serial_study(study_path).panels
        assert len(Path("training.log").read_text()) == expected_training_count, path
        assert [result.record.final_action[0] for result in panel.results] == [expected_training_count - 1, action]


def test_change_to_delay_model_data_file_invalidates_cache(disabled_figure_rendering, tmp_path):
    """The factor in data/factor applies only to rare requests, so sampling the model output cannot detect a change."""
    model_source = """
import pathlib, mar_gym
def compute_delays(network, requests):
    delays = mar_gym.standard_delays(network, requests)
    factor = float(next(pathlib.Path(__file__).parent.glob("data/*")).read_text())
    return delays._replace(compute_ms=delays.compute_ms * factor ** (requests.compute_mcycles > 47.9)[:, None])
"""
    write_file("model.py", model_source)
    fields = 'set = {delay_model = "model.py:compute_delays", requests = 1, compute_mcycles = [16, 48]}'
    study_path = write_file(tmp_path / "study.toml", f'agents = ["cfs"]\nepisodes = 1500\n{fields}')
    delays_ms = []
    for factor in "1", "9":
        write_file("data/factor", factor)
        run_serial_study(study_path)
        delays_ms += read_result_column("mean_delay_ms")
    assert delays_ms[1] > delays_ms[0] + 0.2


def test_study_cleanup_deletes_only_its_own_temporary_directories(study_path, disabled_figure_rendering):
    user_file = write_file("out/.draft-thesis/text", "")
    stale_draft_file = write_file("out/.mar-gym-draft-x/text", "")
    run_serial_study(study_path)
    assert user_file.exists() and not stale_draft_file.exists()


def test_cost_weight_sweep_produces_pareto_front(tmp_path):
    energy_model_path = Path(__file__).parents[2] / "examples/energy_cost.py"
    study_toml = f"""
agents = ["optim"]
episodes = 10
set.costs.energy.model = '{energy_model_path}:energy'
sweep.costs.energy.weight = [0, 0.5, 2]
metrics = ["mean_energy", "mean_delay_ms"]
trade_offs = [["mean_energy", "mean_delay_ms"]]
"""
    run_serial_study(write_file(tmp_path / "study.toml", study_toml))
    energies, delays_ms = read_result_column("mean_energy"), read_result_column("mean_delay_ms")
    assert energies[0] > energies[1] > energies[2] and delays_ms[0] < delays_ms[1] < delays_ms[2]
    assert Path("out/figures/01-paper-delay-against-energy.svg").exists()


def test_panel_selects_best_agent_per_kind_and_sweep_point(disabled_figure_rendering, tmp_path):
    study_toml = 'agents = ["fact", "greedy"]\nepisodes = 2\nscenarios = ["sessions"]\nsweep.slots = [1, 3]'
    [panel] = run_serial_study(write_file(tmp_path / "study.toml", study_toml)).panels
    best_agents = [panel.select_best_agents(panel.ranking_metric, index) for index in range(2)]
    assert best_agents == [{"online": ["greedy"]}, {"online": ["greedy"], "controller": ["fact"]}]
