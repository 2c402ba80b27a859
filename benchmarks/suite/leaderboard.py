"""The tables of the leaderboard, for the terminal and for the generated page of the manual."""

import statistics
from collections.abc import Iterator, Sequence

from mar_gym.benchmarks.reporting.tables import Section, Table
from mar_gym.benchmarks.suite.entries import RANKING_KINDS, AgentSummary
from mar_gym.benchmarks.suite.references import load_references
from mar_gym.benchmarks.suite.tasks import SUITE_NAME

_TITLES = {"online": "Online agents", "controller": "Controllers", "planner": "Planners, which observe the future"}
UNSELECTED_TASK = "not selected"  # the entry of `AgentSummary.errors` for a task that did not run
_SCORE_NOTE = f"Suite {SUITE_NAME}. A score is 0 for greedy and 1 at the hindsight bound. * marks this submission."
_PAGE_HEADER = f"""# Leaderboard

These are the verified submissions to [the suite](benchmark.md) `{SUITE_NAME}`. A score is 0 for `greedy` and 1 at the
hindsight bound. Training steps and seconds are sums over the tasks, for one seed. This page is
[generated](benchmark.md#adding-to-the-leaderboard).
"""


def build_comparison(summaries: Sequence[AgentSummary], shipped: Sequence[AgentSummary]) -> list[Section]:
    """Return the sections that rank `summaries` among the `shipped` ones, followed by their task scores."""
    if unselected := {task for task, cause in summaries[0].errors.items() if cause == UNSELECTED_TASK}:
        tasks = [task for task in load_references() if task not in unselected]
        return [Section(table=_build_partial_comparison(summaries, shipped, tasks))]
    identities = {(summary.name, summary.actions_digest) for summary in summaries}
    others = [summary for summary in shipped if (summary.name, summary.actions_digest) not in identities]
    sections = [
        Section(title, _build_ranking_table(ranked, summaries))
        for title, ranked in _iter_rankings([*summaries, *others])
        if any(summary in summaries for summary in ranked)
    ]
    sections.append(Section("Task scores", _build_task_table(summaries)))
    if errors := [f"{name} on {tasks}: {cause}" for name, tasks, cause in _build_error_table(summaries).rows]:
        sections.append(Section("\n".join(["No result, and so no total score:", *errors])))
    return [*sections, Section(_SCORE_NOTE)]


def _build_partial_comparison(
    summaries: Sequence[AgentSummary], shipped: Sequence[AgentSummary], tasks: Sequence[str]
) -> Table:
    """Return the table with the scores on `tasks` of `summaries`, and of the `shipped` ones of their kinds."""
    kinds = {summary.kind for summary in summaries}
    listed = [*summaries, *(summary for summary in shipped if summary.kind in kinds)]
    rows = [
        [
            summary.name + (" *" if index < len(summaries) else ""),
            *(_format_task_score(summary, task) for task in tasks),
        ]
        for index, summary in enumerate(listed)
    ]
    errors = _build_error_table(summaries).rows
    notes = [f"{name} on {names}: {cause}" for name, names, cause in errors if cause != UNSELECTED_TASK]
    for summary in summaries:
        if any(task.trainings for task in summary.tasks.values()):
            steps, duration_s = _format_training_cells(summary)
            notes.append(f"{summary.name} trained for {steps} steps and {duration_s} s with each seed.")
    return Table(["agent", *tasks], rows, [*notes, _SCORE_NOTE, "A total score and a rank require all tasks."])


def format_leaderboard_page(summaries: Sequence[AgentSummary]) -> str:
    """Return the Markdown page that ranks `summaries`."""
    sections = [_PAGE_HEADER]
    for title, ranked in _iter_rankings(summaries):
        tables = _build_ranking_table(ranked), _build_task_table(ranked)
        sections += [f"## {title}\n", *(table.to_markdown() for table in tables)]
    if (errors := _build_error_table(summaries)).rows:
        sections += ["## Tasks without a result\n", errors.to_markdown()]
    return "\n".join(sections)


def _iter_rankings(summaries: Sequence[AgentSummary]) -> Iterator[tuple[str, list[AgentSummary]]]:
    """Yield the title and the `summaries` of each kind, by descending score. Those without a score come last."""
    ranked = sorted(summaries, key=lambda summary: (summary.score is None, -_round_score(summary), summary.name))
    for kind in RANKING_KINDS:
        if members := [summary for summary in ranked if summary.kind == kind]:
            yield _TITLES[kind], members


def _round_score(summary: AgentSummary) -> float:
    """Return the score of `summary` as the tables show it, so that equal cells have equal ranks."""
    return round(summary.score or 0, 3)


def _build_ranking_table(ranked: Sequence[AgentSummary], marked: Sequence[AgentSummary] = ()) -> Table:
    scores, rows = [_round_score(summary) for summary in ranked], []
    for summary in ranked:
        rank = score = interval = "–"
        if summary.score is not None and summary.score_interval:
            rank, score = str(scores.index(_round_score(summary)) + 1), f"{summary.score:z.3f}"
            interval = "{:z.3f} to {:z.3f}".format(*summary.score_interval)
        rank += " *" if summary in marked else ""
        rows.append([rank, summary.name, score, interval, *_format_training_cells(summary), summary.actions_digest[:8]])
    header = "rank", "agent", "score", "95% interval", "training steps", "training s", "actions"
    return Table(header, rows, text_columns=2)


def _format_training_cells(summary: AgentSummary) -> tuple[str, str]:
    """Return the training steps and seconds of `summary`: the sum over the tasks of the mean over the seeds."""
    trained = [task.trainings for task in summary.tasks.values() if task.trainings]
    steps = sum(statistics.mean(training.steps or 0 for training in trainings) for trainings in trained)
    duration_s = sum(statistics.mean(training.duration_s for training in trainings) for trainings in trained)
    return f"{steps:,.0f}" if steps else "–", f"{duration_s:,.0f}" if trained else "–"


def _build_task_table(summaries: Sequence[AgentSummary]) -> Table:
    rows = [[task, *(_format_task_score(summary, task) for summary in summaries)] for task in load_references()]
    return Table(["task", *(summary.name for summary in summaries)], rows)


def _format_task_score(summary: AgentSummary, task: str) -> str:
    return f"{statistics.mean(summary.tasks[task].scores):z.3f}" if task in summary.tasks else "no result"


def _build_error_table(summaries: Sequence[AgentSummary]) -> Table:
    """Return a table with a row for each agent of `summaries` and each distinct cause in its `errors`."""
    rows = [
        [summary.name, ", ".join(task for task in load_references() if summary.errors.get(task) == cause), cause]
        for summary in summaries
        for cause in dict.fromkeys(summary.errors.values())
    ]
    return Table(["agent", "tasks", "cause"], rows, text_columns=3)
