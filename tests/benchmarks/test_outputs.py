"""Tests that outputs are written atomically, and that the files they replace are backed up."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from fixtures import CLI_PATH, run_cli_subprocess

import mar_gym
from mar_gym import InputError, make_world, write_instances
from mar_gym.benchmarks import evaluate

pytestmark = pytest.mark.usefixtures("working_directory")


def list_request_counts():
    """Return the number of requests in each instance file in `out`."""
    return [len(json.loads(path.read_text())["requests"]) for path in Path("out").glob("*.json")]


def test_running_or_killed_instances_command_preserves_previous_instances():
    write_instances(make_world(requests=2), 3, "out")
    with subprocess.Popen([CLI_PATH, "instances", "--count", "100000", "--out", "out"]) as process:
        try:
            while process.poll() is None and len(list(Path("out").rglob("*.json"))) <= 3:
                time.sleep(0.02)
            with pytest.raises(InputError, match="already running"):
                write_instances(make_world(requests=4), 2, "out")
        finally:
            process.kill()
    assert list_request_counts() == [2, 2, 2]
    assert len(evaluate(["greedy"], instances="out", optimum=False).episodes) == 3
    write_instances(make_world(requests=4), 2, "out")
    assert list_request_counts() == [4, 4]
    assert len(list(Path("out").rglob("*.json"))) == 5  # This includes the backup, but not the stale draft.


def test_partially_published_instance_directory_is_rejected(monkeypatch):
    def interrupt_second_rename(path, target, rename=Path.rename):
        if list_request_counts():
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt_second_rename)
        write_instances(make_world(requests=2), 3, "out")
    with pytest.raises(InputError, match="is incomplete"):
        evaluate(["greedy"], instances="out")


def test_save_map_backs_up_existing_file():
    Path("map.svg").write_text("earlier")
    mar_gym.save_map(make_world(), "map.svg")
    assert "<svg" in Path("map.svg").read_text()
    assert Path("previous/1/map.svg").read_text() == "earlier"


@pytest.mark.parametrize("limit_bytes", [100_000, 12_000_000])
def test_dataset_over_file_size_limit_fails_and_leaves_no_file(limit_bytes):
    pytest.importorskip("minari")
    resource = pytest.importorskip("resource")
    arguments = "dataset", "greedy", "--episodes", 1000, "--out", "out", "--workers", 1
    result = run_cli_subprocess(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes,) * 2)
    )
    assert result.returncode == 2 and "cannot write" in result.stderr
    assert not [path for path in Path("out").rglob("*") if path.is_file()]
