"""Run the examples and the code blocks of the manual, with fewer episodes and less training."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer
from fixtures import TINY_OPTIONS, format_csv, format_sites_csv, generate_trace_rows, write_file
from typer.testing import CliRunner

import mar_gym
from mar_gym.agents import label, train
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.agents.lstm_plus.config import LstmPlusConfig
from mar_gym.benchmarks import evaluate
from mar_gym.benchmarks.cli import app
from mar_gym.benchmarks.cli.arguments import parse_assignments
from mar_gym.benchmarks.studies.definition import load_study
from mar_gym.scenarios.config import FamilySettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDY_FILES = sorted([*ROOT.glob("docs/*.toml"), *ROOT.glob("examples/*.toml")])
LIBRARY_EXAMPLES = "train_with_tianshou", "train_with_torchrl", "clone_from_minari"  # test_libraries.py runs these.
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# These commands take minutes and other tests cover them, so only their arguments are parsed.
PARSE_ONLY_COMMAND = re.compile(r"^mar-gym (demo|speed|study (paper|docs/|examples/))|--ray|networks-varied")

MAX_EPISODES = 2
SHORT_TRAINING_OPTIONS = {
    "lstm": {"epochs": 1},
    "lstm-masked": {"epochs": 1},
    "lstm-plus": {"epochs": 1, "epoch_size": 1000, "fine_tuning_rounds": 1},
    "ppo": TINY_OPTIONS["ppo"],
    "MyPPO": {"updates": 2},
}


def evaluate_with_episode_limit(agents, scenario=None, *, episodes=None, options=None, **kwargs):
    """Call `evaluate` on `scenario` with `SHORT_TRAINING_OPTIONS` merged into `options` for the learners in `agents`.

    Unless `kwargs` contains instances, `episodes` is replaced by `MAX_EPISODES` or the test network count, if larger.
    """
    options = dict(options or {})
    for name in (getattr(agent, "__name__", agent) for agent in agents):
        if name in SHORT_TRAINING_OPTIONS:
            options[name] = options.get(name, {}) | SHORT_TRAINING_OPTIONS[name]
        if name in ("lstm", "lstm-masked"):
            options[name]["episodes"] = MAX_EPISODES
    if not kwargs.get("instances"):
        scenario = mar_gym.make_world(scenario or "paper")
        episodes = max(MAX_EPISODES, len(scenario.members("test")))  # A family needs one episode per network.
    return evaluate(agents, scenario, episodes=episodes, options=options, **kwargs)


def train_with_reduced_options(agent, scenario, *, options=None, **kwargs):
    """Train `agent` on `scenario` with its `SHORT_TRAINING_OPTIONS`, if any, merged into `options`."""
    return train(agent, scenario, options=(options or {}) | SHORT_TRAINING_OPTIONS.get(agent, {}), **kwargs)


def label_with_episode_limit(scenario, episodes, **kwargs):
    """Call `label` on `scenario` with `episodes` capped at `MAX_EPISODES`."""
    return label(scenario, min(episodes, MAX_EPISODES), **kwargs)


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """Change to a temporary directory with the examples and sample CSV files, and limit episode and epoch counts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write_file(tmp_path / "sf_cell_towers.csv", format_sites_csv())
    write_file(tmp_path / "sf_taxi_cells.csv", format_csv("taxi,time,cell", generate_trace_rows(users=40)))
    monkeypatch.setattr("mar_gym.benchmarks.evaluate", evaluate_with_episode_limit)
    monkeypatch.setattr("mar_gym.agents.train", train_with_reduced_options)
    monkeypatch.setattr("mar_gym.agents.label", label_with_episode_limit)
    monkeypatch.setattr("mar_gym.agents.training.validation._VALIDATION_SIZE", 1)
    # The patches apply only to this process, so start no workers.
    monkeypatch.setenv("MAR_GYM_WORKER", "1")
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)


def run_cli_command(line):
    """Run the `mar-gym` command `line` in this process and assert exit status 0.

    A command that matches `PARSE_ONLY_COMMAND` is only parsed.
    """
    _, command, *arguments = shlex.split(line, comments=True)
    if PARSE_ONLY_COMMAND.search(line):
        typer.main.get_command(app).commands[command].make_context(command, arguments)
        return
    if command == "study":
        study_file = Path(arguments[0])
        study_file.write_text(re.sub(r"\b(episodes|epochs) = \d+", r"\1 = 2", study_file.read_text()))
    result = CliRunner().invoke(app, [command, *arguments], catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", page.read_text("utf-8")))
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@pytest.mark.usefixtures("user_directory")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))], ids=lambda path: path.name
)
def test_documentation_code_blocks_run_without_error(page):
    namespace = {}
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if file_header := re.match(r"# (\S+\.(py|toml))\n", code):
            write_file(Path(file_header[1]), code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "json":
            mar_gym.load_instance(write_file(Path("instance.json"), code))
        elif language == "sh":
            for line in re.findall(r"(?m)^mar-gym .*", code.replace("\\\n", "")):
                run_cli_command(line)
        else:
            assert language in ("text", "toml"), f"{page.name} has a code block in the untested language {language!r}"


@pytest.mark.usefixtures("user_directory")
@pytest.mark.parametrize(
    "example",
    [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in LIBRARY_EXAMPLES],
    ids=lambda path: path.name,
)
def test_example_prints_comparison_table(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name, "1"])
    runpy.run_path(str(example), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"(?m)^greedy +online", output)
    assert "failed" not in output


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_documentation_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), f"broken link to {path}"
        if anchor:
            assert anchor in list_heading_anchors(target), f"broken link to {path}#{anchor}"


@pytest.mark.parametrize("scenario", ["networks-varied", "networks-varied-queueing"])
def test_documented_training_command_matches_general_metadata(scenario):
    page_text = (ROOT / "docs/agents.md").read_text("utf-8")
    [command] = re.findall(rf"(?s)train lstm-plus --scenario {scenario} .*?```", page_text)
    config = LstmPlusConfig(**parse_assignments(re.findall(r"--option (\S+)", command)))
    metadata = load_general_checkpoint("queueing" in scenario).metadata
    assert metadata["settings"] == config.model_dump()
    assert metadata["seed"] == 0


def test_every_scenario_field_is_documented():
    documented_fields = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/scenarios.md").read_text("utf-8"))
    assert set(mar_gym.Scenario.model_fields) <= set(documented_fields)


def test_every_family_field_is_documented():
    documented_names = re.findall(r"`(\w+)`", (ROOT / "docs/families.md").read_text("utf-8"))
    assert set(FamilySettings.model_fields) <= set(documented_names)


@pytest.mark.parametrize("study_file", STUDY_FILES, ids=lambda path: path.name)
def test_study_file_has_valid_scenarios(study_file):
    study = load_study(study_file)
    points = study.list_points()
    assert points
    for scenario, fields in map(study.get_test_scenario, points):
        mar_gym.load_scenario(scenario, **fields)
