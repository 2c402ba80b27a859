"""The argument `workers`, and the results as mappings, in notebooks and in pandas."""

import sys
from collections.abc import Mapping
from functools import partial

import pytest
from bs4 import BeautifulSoup
from fixtures import write_file

from mar_gym import InputError, Pool
from mar_gym.benchmarks import evaluate, run_benchmark, run_demo, run_study, save_replay
from mar_gym.common.parallel import resolve_pool

MARKUP_NAME = "<b>a</b> & $b$"


def raise_markup_error(observation, mask):
    raise ValueError("<i>no action</i>")


@pytest.fixture(scope="module")
def evaluation():
    agents = {"cfs": "cfs", "failing": raise_markup_error, MARKUP_NAME: "greedy"}
    return evaluate(agents, episodes=3, optimum=False, workers=1)


def test_evaluation_maps_finished_agents_to_metrics(evaluation):
    assert isinstance(evaluation, Mapping)
    assert list(evaluation) == ["cfs", MARKUP_NAME]
    assert len(evaluation) == 2
    assert evaluation == {entry["name"]: entry for entry in evaluation.summary["agents"] if "error" not in entry}
    assert "failing" not in evaluation
    assert evaluation.get("failing") is None


def test_evaluation_has_short_repr(evaluation):
    assert repr(evaluation) == f"<Evaluation agents=['cfs', '{MARKUP_NAME}'], failed=['failing'], episodes=3>"
    assert len(repr(evaluation.agent_results)) < 200


def test_evaluation_html_has_printed_cells_and_escapes_user_text(evaluation):
    page = BeautifulSoup(evaluation._repr_html_(), "html.parser")
    table = evaluation.build_table()
    assert [[cell.text for cell in row] for row in page.table("tr")] == [table.header, *table.rows]
    assert table.rows[1][0] == MARKUP_NAME
    assert "<i>no action</i>" in page.text
    assert "Paired differences" in page.text
    assert not page(["b", "i"])


def test_evaluation_data_frame_has_numeric_metrics(evaluation):
    frame = evaluation.to_pandas()
    assert frame["mean_delay_ms"].to_dict() == {name: metrics["mean_delay_ms"] for name, metrics in evaluation.items()}
    assert list(frame.loc["cfs", ["mean_cost_low_ms", "mean_cost_high_ms"]]) == list(
        evaluation["cfs"]["mean_cost_ci95_ms"]
    )
    assert frame["gap_ms"].dtype == float
    assert frame["gap_ms"].isna().all()


def test_evaluation_without_finished_agent_is_empty():
    evaluation = evaluate([raise_markup_error], episodes=1, optimum=False, workers=1)
    assert evaluation.to_pandas().empty
    assert "raise_markup_error failed" in evaluation._repr_html_()


def test_to_pandas_names_missing_extra(evaluation, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match=r"to_pandas requires pandas.*\[pandas\]"):
        evaluation.to_pandas()


def test_benchmark_results_have_interface_of_evaluation():
    results = run_benchmark({MARKUP_NAME: "cfs"}, tasks=["paper"], workers=1)
    assert dict(results) == {MARKUP_NAME: results.summary["agents"][0]}
    assert len(repr(results)) < 100
    assert BeautifulSoup(results._repr_html_(), "html.parser").td.text == f"{MARKUP_NAME} *"
    row = results.to_pandas().loc[MARKUP_NAME]
    assert [row["paper"]] == results[MARKUP_NAME]["tasks"]["paper"]["scores"]
    assert row[["score", "sessions"]].isna().all()


def test_resolve_pool_merges_arguments():
    assert resolve_pool(None, None) == Pool()
    assert resolve_pool(None, 3) == resolve_pool(Pool(3), None) == resolve_pool(Pool(3), 3) == Pool(3)
    assert resolve_pool(Pool(ray="cluster"), 3) == Pool(3, "cluster")


@pytest.mark.parametrize(
    ("pool", "workers", "message"),
    [
        (None, 0, "workers must be >= 1, got 0"),
        (None, "2", "workers must be an integer or None, got '2'"),
        (None, True, "workers must be an integer or None, got True"),
        (2, None, "pool must be a mar_gym.Pool, got 2"),
        (Pool(1), 2, "workers=2 differs from pool.workers=1"),
    ],
)
def test_resolve_pool_rejects_invalid_arguments(pool, workers, message):
    with pytest.raises(InputError, match=message):
        resolve_pool(pool, workers)


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (evaluate, [["greedy"]]),
        (partial(run_benchmark, tasks=["paper"]), [["greedy"]]),
        (run_demo, []),
        (run_study, ["study.toml", "out"]),
        (save_replay, [["greedy"], "replay.gif"]),
    ],
    ids=["evaluate", "run_benchmark", "run_demo", "run_study", "save_replay"],
)
def test_workers_argument_reaches_pool(function, arguments, tmp_path, monkeypatch):
    def raise_pool(pool, *_):
        raise InterruptedError(pool)

    write_file(tmp_path / "study.toml", 'agents = ["greedy"]\nepisodes = 2')
    monkeypatch.setattr(Pool, "run_tasks", raise_pool)
    with pytest.raises(InterruptedError, match="workers=3"):
        function(*arguments, workers=3)
