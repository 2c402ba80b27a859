"""Paired tests between agents, and the selection of settings on validation episodes."""

import numpy as np
import pytest
from fixtures import read_csv_rows, write_file
from scipy import stats

from mar_gym import InputError, Pool, make_world
from mar_gym.benchmarks import evaluate, run_study
from mar_gym.benchmarks.evaluation.statistics import EpisodeLayout, apply_holm_correction, estimate_difference

pytestmark = pytest.mark.usefixtures("working_directory")

PENALTY_AGENT_SOURCE = """
import numpy as np

class Penalty:
    def __init__(self, weight):
        self.weight = weight

    def place(self, observation, mask):
        penalty = 1 / self.weight / (1 + observation["free_units"])
        return int(np.where(mask, observation["regret"] + np.add.outer(penalty, penalty).ravel(), np.inf).argmin())
"""
AGENTS_TOML = 'agents = [{ name = "Penalty", agent = "penalty.py:Penalty" }, "greedy"]\nepisodes = 20\n'


@pytest.fixture
def run_toml_study(tmp_path, monkeypatch):
    """Return a function that runs a study of the agent `Penalty` without figures, and returns its results."""
    monkeypatch.setattr("mar_gym.benchmarks.studies.report._write_figures", lambda *arguments: {})
    write_file(tmp_path / "penalty.py", PENALTY_AGENT_SOURCE)
    return lambda text: run_study(write_file(tmp_path / "study.toml", AGENTS_TOML + text), "out", pool=Pool(1))


def test_evaluation_comparisons_equal_paired_t_tests_with_holm_correction():
    evaluation = evaluate(["cfs", "greedy", "util", "never"], episodes=15, optimum=False, pool=Pool(1))
    costs_ms = {result.name: result.episode_metrics["mean_cost_ms"] for result in evaluation.agent_results}
    tie, *entries = evaluation.summary["comparisons"]
    assert (tie["agent"], tie["other"], tie["difference_ms"], tie["holm_p_value"]) == ("greedy", "never", 0, 1)
    for entry in entries:
        expected = stats.ttest_rel(costs_ms[entry["other"]], costs_ms[entry["agent"]])
        assert entry["p_value"] == pytest.approx(expected.pvalue)
        assert entry["difference_ci95_ms"] == pytest.approx(list(expected.confidence_interval()))
    best = min(entries, key=lambda entry: entry["p_value"])
    assert best["holm_p_value"] == pytest.approx(6 * best["p_value"])
    assert len(str(evaluation).partition("Holm p")[2].split("\n")) == 2 + 3


def test_single_episode_has_no_p_value():
    [entry] = evaluate(["cfs", "greedy"], episodes=1, optimum=False, pool=Pool(1)).summary["comparisons"]
    assert entry["p_value"] is entry["holm_p_value"] is entry["difference_ci95_ms"] is None


def test_holm_correction_is_monotonic_and_capped():
    corrected = apply_holm_correction(np.array([0.04, 0.01, 0.7, 0.03, 0.6]))
    assert corrected == pytest.approx([0.12, 0.05, 1, 0.12, 1])


@pytest.mark.parametrize("network_index", [None, np.arange(8).repeat(5)])
def test_false_positive_rate_is_controlled_with_training_seeds_and_networks(network_index):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(500):
        episodes, seeds = rng.normal(0, 5, 40), rng.normal(0, 0.3, (4, 1))
        networks = 0 if network_index is None else rng.normal(0, 1, 8)[network_index]
        learner, baseline = episodes + seeds + networks + rng.normal(size=(4, 40)), episodes + rng.normal(size=(1, 40))
        p_values.append(estimate_difference([learner], [baseline], [EpisodeLayout(None, network_index)])[1])
    assert 0.02 < np.mean(np.less(p_values, 0.05)) < 0.08


def test_study_reports_significant_difference_despite_overlapping_intervals(run_toml_study, tmp_path):
    results = run_toml_study("sweep.args.Penalty.weight = [5]")
    first, second = read_csv_rows(tmp_path / "out/results.csv")
    assert float(first["gap_high_ms"]) > float(second["gap_low_ms"])
    page = results.report.read_text("utf-8")
    assert "The differences are significant" in page and "Compared on the test episodes: weight of Penalty" in page
    rows = read_csv_rows(tmp_path / "out/episodes.csv")
    costs_ms = np.reshape([float(row["mean_cost_ms"]) for row in rows], (2, 20))
    [comparison] = read_csv_rows(tmp_path / "out/comparisons.csv")
    assert float(comparison["holm_p_value"]) == pytest.approx(stats.ttest_rel(*costs_ms).pvalue)


def test_study_selects_on_validation_episodes_and_tests_only_the_selected_candidate(run_toml_study, tmp_path):
    results = run_toml_study("sweep.units = [11, 14]\ntune.args.Penalty.weight = [100, 0, 0.5]")
    trials = read_csv_rows(tmp_path / "out/tuning.csv")
    assert [row["selected"] for row in trials] == ["False", "False", "True"] * 2
    assert trials[1]["validation_cost_ms"] == "" and "ZeroDivisionError" in results.failures[0]
    namespace = {}
    exec(PENALTY_AGENT_SOURCE, namespace)
    selected = {"selected": namespace["Penalty"](0.5)}
    test_cost_ms = evaluate(selected, episodes=20, optimum=False, pool=Pool(1))["selected"]["mean_cost_ms"]
    validation_instances = list(make_world().samplers["validation"].episodes(20))
    validation = evaluate(selected, instances=validation_instances, optimum=False, pool=Pool(1))
    assert float(trials[-1]["validation_cost_ms"]) == pytest.approx(validation["selected"]["mean_cost_ms"])
    rows = [row for row in read_csv_rows(tmp_path / "out/runs.csv") if row["agent"] == "Penalty"]
    assert len(rows) == 2 and float(rows[1]["mean_cost_ms"]) == pytest.approx(test_cost_ms)
    assert "Selected on 20 validation episodes: weight of Penalty" in results.report.read_text("utf-8")


def test_learner_is_tuned_on_the_validation_split_of_its_training_trace(city_scenario_fields, tmp_path, monkeypatch):
    monkeypatch.setattr("mar_gym.benchmarks.studies.report._write_figures", lambda *arguments: {})
    fields = "\n".join(f"set.{name} = '{value}'" for name, value in city_scenario_fields.items() if name[0] == "t")
    text = 'agents = ["weighted"]\nscenarios = ["sessions"]\nepisodes = 2\nset.slots = 3\nset.requests = 8\n'
    path = write_file(tmp_path / "study.toml", f"{text}{fields}\ntune.options.weighted.weight = [0.3, 1]")
    assert not run_study(path, "out", pool=Pool(1)).failures
    assert sorted(row["selected"] for row in read_csv_rows(tmp_path / "out/tuning.csv")) == ["False", "True"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tune.units = [10]", "tune.units must have the form tune.args.AGENT.NAME"),
        ("tune.args.Penalty.weight = [1]\nsweep.args.Penalty.weight = [1]", "in both sweep and tune"),
        ("tune.args.Penalty.weight = [1, 1]", "must not contain duplicate values"),
        ("tune.args.Penalty.weight = [1]\ninstances = 'x'", "no validation split"),
        ("tune.options.greedy.epochs = [1]", "greedy is not a learner"),
    ],
)
def test_invalid_tune_table_is_rejected_with_cause(run_toml_study, text, message):
    with pytest.raises(InputError, match=message):
        run_toml_study(text)
