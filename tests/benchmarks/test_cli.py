"""Tests of the command line interface."""

import errno
import json
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures import GREEDY_AGENT_SOURCE, TINY_OPTIONS, read_csv_rows, run_cli_subprocess, write_file
from oracle import ANSWERS, KNOWN_ANSWERS_DIRECTORY, get_known_instance_path

import mar_gym
from mar_gym.benchmarks.cli import main

pytestmark = pytest.mark.usefixtures("working_directory")

PAPER_INSTANCE = shlex.quote(str(get_known_instance_path("paper")))


@pytest.fixture
def cli_runner(monkeypatch, capsys):
    """Yield a function that runs a command line in this process, asserts its exit status and returns its output."""
    logger = logging.getLogger("mar_gym")
    original_level = logger.level
    monkeypatch.setattr(logger, "propagate", logger.propagate)

    def run_command(command_line, expected_status=0):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["mar-gym", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == expected_status, output.err
        return output

    yield run_command
    logger.setLevel(original_level)


@pytest.fixture
def small_demo_runner(cli_runner, monkeypatch):
    """Return a function that runs the demo with 20 episodes and option overrides, and returns each agent's gap."""

    def evaluate_with_overrides(agents, world, options, **arguments):
        options = {name: options.get(name, {}) | overrides.get(name, {}) for name in options | overrides}
        return mar_gym.benchmarks.evaluate(agents, world, options=options, **arguments | {"episodes": 20})

    def run_demo(arguments, option_overrides):
        overrides.update(option_overrides)
        assert "tensorboard --logdir out" in cli_runner(f"demo {arguments} --workers 1 --out out").out
        return {agent["name"]: agent["gap_ms"] for agent in json.loads(Path("out/summary.json").read_text())["agents"]}

    overrides = {}
    monkeypatch.setattr("mar_gym.benchmarks.demo.evaluate", evaluate_with_overrides)
    return run_demo


def test_evaluate_command_reproduces_known_answers(cli_runner):
    agents = ["optim", "optim-unsplit", "cfs", "util", "greedy"]
    instances = str(KNOWN_ANSWERS_DIRECTORY / "instances")
    output = cli_runner(shlex.join(["evaluate", *agents, "--instances", instances, "--out", "out", "--json"]))
    assert [agent["name"] for agent in json.loads(output.out)["agents"]] == agents
    rows = read_csv_rows(Path("out/episodes.csv"))
    actual = {(row["instance"], row["agent"]): float(row["mean_delay_ms"]) for row in rows}
    expected = {(f"{name}.json", agent): ANSWERS[name][agent] for name in ANSWERS for agent in agents}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_single_slot_workflow_from_scenario_file_to_evaluation(cli_runner):
    cli_runner("scenario init small.toml --preset congested")
    scenario = "small.toml --set requests=[4,8] --set hot_spots.3=5"
    assert "12 units requested of 60 available" in cli_runner(f"scenario show {scenario} --map map.png").out
    assert Path("map.png").read_bytes().startswith(b"\x89PNG")

    cli_runner(f"instances --scenario {scenario} --count 2 --seed 1 --out instances")
    solution = json.loads(cli_runner("solve instances/instance-0000.json --json").out)
    assert set(solution) == {"actions", "cached_objects", "mean_delay_ms", "mean_cost_ms", "lower_bound_ms", "status"}
    output = cli_runner("solve instances/instance-0000.json --solver scipy")
    assert f"{solution['mean_delay_ms']:.6f} ms: optimal" in output.out

    assert "20 proven optimal" in cli_runner(f"label --scenario {scenario} --episodes 20 --out labels").out
    output = cli_runner(f"train lstm --scenario {scenario} --labels labels --option epochs=2 --out agent")
    assert "validation gap" in output.out
    assert {path.name for path in Path("agent.tensorboard").iterdir()} == {"lstm", "cfs", "util", "greedy", "price"}

    output = cli_runner(f"evaluate agent agent:lstm-masked optim --scenario {scenario} --episodes 1 --seed 1 --json")
    agents = json.loads(output.out)["agents"]
    assert [agent["name"] for agent in agents] == ["lstm", "lstm-masked", "optim"]
    assert agents[2]["mean_delay_ms"] == pytest.approx(solution["mean_delay_ms"])


def test_multi_slot_workflow_from_instances_to_evaluation(cli_runner):
    scenario = "sessions-failing --set slots=4 --set requests=5 --set units=3"
    assert "time: 4 slots" in cli_runner(f"scenario show {scenario}").out
    cli_runner(f"instances --scenario {scenario} --count 1 --out instances")
    assert "mean cost" in cli_runner("solve instances/instance-0000.json").out
    assert "mean cost" in cli_runner(f"label --scenario {scenario} --episodes 5 --out labels").out
    output = cli_runner(f"train lstm-masked --scenario {scenario} --labels labels --option epochs=1 --out lstm")
    assert "validation gap" in output.out
    output = cli_runner(f"train weighted --scenario {scenario} --option episodes=2 --out weighted")
    assert "Wrote weighted: weight " in output.out
    options = "--option lstm.epochs=1 --option lstm.episodes=3 --option weighted.episodes=2"
    assert "migration" in cli_runner(f"evaluate lstm weighted ./lstm ./weighted --instances instances {options}").out


def test_agents_command_lists_agents_and_options(cli_runner):
    assert "lstm-plus" in cli_runner("agents").out
    assert "gae_lambda" in cli_runner("agents ppo").out
    assert "caution" in cli_runner("agents lstm-plus").out.partition("With more than one slot")[2]


def test_evaluate_command_isolates_agent_stdout_and_failures():
    """This test uses a subprocess, because it checks the real stdout and exit status of the installed program."""
    write_file("custom.py", GREEDY_AGENT_SOURCE + "print('hello')\ndef fail(observation, mask):\n    return 99\n")
    result = run_cli_subprocess("evaluate", "custom.py:fail", "custom.py:place", "--episodes", 3, "--json")
    failed, succeeded = json.loads(result.stdout)["agents"]
    assert result.returncode == 2 and "custom.py:fail: episode 0, step 0" in result.stderr
    assert "99" in failed["error"]
    expected = mar_gym.benchmarks.evaluate(["greedy"], episodes=3)["greedy"]
    assert succeeded["gap_ms"] == pytest.approx(expected["gap_ms"])


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("evaluate gredy", "did you mean 'greedy'"),
        ("evaluate greedy --set unit=3", "did you mean 'units'"),
        ("evaluate greedy --set units", "NAME=VALUE"),
        pytest.param(f"evaluate lstm --instances {PAPER_INSTANCE}", "must be trained first", id="untrained-learner"),
        ("evaluate greedy --set requests=20,30", "write a list as"),
        ("evaluate lstm --option lstm.epoch=1", "did you mean 'epochs'"),
        ("evaluate lstm --option epochs=1", "such as lstm.epochs=VALUE"),
        ("evaluate ppo --scenario networks --set family.test_networks=1", "ppo is network-specific"),
        ("solve missing.json", "cannot read missing.json"),
        pytest.param(f"train lstm --labels {PAPER_INSTANCE} --out agent", "is corrupt, or is not", id="invalid-labels"),
        ("study missing.toml --out out", "cannot read missing.toml"),
        ("replay greedy --out replay.png", "must have the suffix .gif"),
        ("speed --only solver", "did you mean 'solvers'"),
        ("agents greedy", "must be a learner with options"),
    ],
)
def test_cli_exits_with_status_2_and_no_output_on_invalid_input(command_line, message, cli_runner):
    output = cli_runner(command_line, expected_status=2)
    assert message in output.err and "Traceback" not in output.err
    assert output.out == "" and list(Path().iterdir()) == []


def test_single_slot_demo_learners_outperform_random_placement(small_demo_runner):
    overrides = {"lstm-plus": TINY_OPTIONS["lstm-plus"]}
    gaps_ms = small_demo_runner("--topology sndlib/polska --set requests=4 --set units=2", overrides)
    assert max(gaps_ms["lstm"], gaps_ms["lstm-plus"], gaps_ms["price"]) < gaps_ms["rands"] / 3
    assert {path.stem for path in Path("out/checkpoints").iterdir()} == {"lstm", "lstm-masked", "lstm-plus"}


def test_sessions_demo_ranks_trained_agents_between_optimum_and_baselines(small_demo_runner):
    overrides = {
        "lstm-plus": {"rounds": 2, "round_size": 1000, "hidden": 8},
        "lookahead": {"episodes": 4},
        "weighted": {"episodes": 4},
    }
    gaps_ms = small_demo_runner("--scenario sessions --set slots=6 --set requests=6 --set units=3", overrides)
    assert min(gaps_ms, key=gaps_ms.get) == "optim"
    assert max(gaps_ms["lstm-plus"], gaps_ms["lookahead"], gaps_ms["weighted"]) < gaps_ms["cfs"] / 2
    assert max(gaps_ms["lookahead"], gaps_ms["weighted"]) < min(gaps_ms["never"], gaps_ms["always"])


def test_speed_command_reports_measurements_and_baselines(cli_runner, monkeypatch):
    def train_tiny_agent(name, world, options, labels, **arguments):
        options = TINY_OPTIONS[name] | options
        options.pop("episodes", None)  # The labels determine the episodes.
        return mar_gym.agents.train(name, world, options=options, labels=labels, **arguments)

    monkeypatch.setattr("mar_gym.benchmarks.performance.timing._QUICK_DIVISOR", 400)
    monkeypatch.setattr("mar_gym.benchmarks.performance.learning.train", train_tiny_agent)
    table = cli_runner("speed --quick --only envs --only evaluation --only solvers --only agents --seed 0").out
    for expected in "CartPole", "evaluate greedy", "exact, paper", "decision of ppo":
        assert expected in table
    assert table.count("equal optima") == 9


@pytest.mark.parametrize("agent_name", ["custom.py:Learner", "my.directory/custom.py:Learner"])
def test_evaluate_command_passes_option_to_user_learner(agent_name, cli_runner):
    source = """
class Learner:
    def train(self, context, run):
        return lambda observation, mask: int(360 * run.options["rate"])
"""
    write_file("my.directory/custom.py", source)
    output = cli_runner(f"evaluate my.directory/custom.py:Learner --option {agent_name}.rate=0.1 --episodes 1 --json")
    assert json.loads(output.out)["agents"][0]["share_cloud"] == 1


def test_evaluate_command_prints_table_when_disk_is_full(cli_runner, monkeypatch):
    def raise_disk_full_error(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full_error)
    output = cli_runner("evaluate greedy --episodes 2 --out out", expected_status=2)
    assert "greedy  online" in output.out and "No space left" in output.err


def test_help_and_rule_based_evaluation_import_neither_torch_nor_cvxpy():
    program = """
import sys
from mar_gym.benchmarks.cli import app
app(["--help"], standalone_mode=False)
app("evaluate optim greedy cfs util rands price --episodes 2 --workers 1 --out out".split(), standalone_mode=False)
print("Imported:", sorted({"torch", "cvxpy"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.endswith("Imported: []\n"), result.stdout + result.stderr
    assert list(Path("out/tensorboard/greedy").glob("events.*"))
