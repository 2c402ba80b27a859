"""Speed benchmarks of new processes, with compiled kernels and with the empty kernel cache of a new installation."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mar_gym.benchmarks.performance.timing import BenchmarkConfig, Row, format_duration, measure_call_duration


def _format_cli_program(arguments: str) -> str:
    return f"import sys; sys.argv[1:] = {arguments.split()}; from mar_gym.benchmarks.cli import main; main()"


_BASELINE = "import gymnasium"
_FIRST_STEP, _EVALUATE = "first step of an env", "evaluate price greedy --episodes 20"
_PROGRAMS = {
    _BASELINE: "import gymnasium",
    "import mar_gym": "import mar_gym",
    "mar-gym --help": _format_cli_program("--help"),
    _FIRST_STEP: "import gymnasium; e = gymnasium.make('mar_gym:MarPlacement-v0'); e.reset(); e.step(0)",
    _EVALUATE: _format_cli_program(f"{_EVALUATE} --out results"),
}


def benchmark_startup(config: BenchmarkConfig) -> Iterator[Row]:
    """Yield the CPU time of each program with compiled kernels, and unless `config.quick`, of the first runs."""
    round_count = config.scale_workload_size(5)
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | ({} if config.quick else {"NUMBA_CACHE_DIR": str(Path(directory, "kernels"))})
        # `evaluate` runs second, so its time excludes the compilation of the environment's kernels.
        first_run_s = {name: _measure_cpu_time_s(name, directory, environment) for name in (_FIRST_STEP, _EVALUATE)}
        rounds = [[_measure_cpu_time_s(name, directory, environment) for name in _PROGRAMS] for _ in range(round_count)]
    warm_s = dict(zip(_PROGRAMS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    baseline = f"{_BASELINE} {format_duration(warm_s.pop(_BASELINE))}"
    for name, duration_s in warm_s.items():
        yield Row(f"{name}, CPU time", format_duration(duration_s), baseline)
    if not config.quick:
        for name, duration_s in first_run_s.items():
            yield Row(f"{name}, CPU time after installing", format_duration(duration_s), baseline)


def _measure_cpu_time_s(name: str, directory: str, environment: dict[str, str]) -> float:
    """Run the program `name` in the working directory `directory` with `environment`, and return its CPU time."""
    command, start = [sys.executable, "-c", _PROGRAMS[name]], os.times()
    _, elapsed_s = measure_call_duration(
        lambda: subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    )
    end = os.times()
    # Windows does not report the CPU time of child processes.
    return end.children_user - start.children_user + end.children_system - start.children_system or elapsed_s
