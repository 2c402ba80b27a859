"""The kernel compiler, the kernel cache and the notice of a compilation."""

import os
import subprocess
import sys
import time

import numba
import numpy as np
import pytest

from mar_gym import Pool
from mar_gym.common import jit, jit_cache
from mar_gym.common.jit_cache import NOTICE

PROGRAM = """
import mar_gym
from mar_gym.common.jit import kernel

@kernel
def add_one(value):
    return value + 1

def run_int_kernel():
    return add_one(1)

def run_float_kernel():
    return add_one(1.5)

def run_in_workers():
    return sorted(mar_gym.Pool(2).run_tasks([run_int_kernel, run_float_kernel], "Running"))
"""


@pytest.fixture
def make_kernel(monkeypatch):
    """Return the decorator `kernel`, without a disk cache."""
    monkeypatch.setattr(jit._Kernel, "enable_caching", lambda self: None)
    return jit.kernel


def test_only_the_called_kernel_is_optimized_and_exceptions_propagate(make_kernel, monkeypatch):
    @make_kernel
    def create_range(size):
        if size < 0:
            raise ValueError("size must be >= 0")
        return np.arange(size)

    @make_kernel
    def sum_range(size):
        return create_range(size).sum()

    library_class, optimized_names = numba.core.codegen.JITCodeLibrary, []
    optimize_module = library_class._optimize_final_module

    def record_optimization(library):
        optimized_names.append(library.name.rpartition(".")[2])
        optimize_module(library)

    numba.core.registry.cpu_target.target_context.refresh()  # This compiles numba's runtime.
    monkeypatch.setattr(library_class, "_optimize_final_module", record_optimization)
    assert sum_range(5) == 10
    assert (optimized_names, create_range.signatures) == (["sum_range"], [])
    with pytest.raises(ValueError, match="size must be >= 0"):
        sum_range(-1)
    assert create_range(3).tolist() == [0, 1, 2]
    assert numba.njit(lambda size: create_range(size).sum())(4) == 6  # A user's kernel has numba's default compiler.


def test_notice_is_printed_once_by_workers_and_not_with_a_warm_cache(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run_program(function_name):
        command = [sys.executable, "-c", f"import program; print(program.{function_name}())"]
        paths = [str(jit_cache._PACKAGE_DIRECTORY.parent), str(tmp_path)]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(paths)}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return result.stdout, result.stderr.count(NOTICE)

    assert run_program("run_in_workers") == ("[(0, 2), (1, 2.5)]\n", 1)
    run_program("run_int_kernel")  # Of two concurrent writers of numba's cache index, only one may succeed.
    assert run_program("run_int_kernel") == ("2\n", 0)


def test_first_compilation_deletes_only_the_oldest_kernel_caches(tmp_path, monkeypatch, capsys):
    directories = [tmp_path / name for name in ("kernels-of-user", *(f"kernels-{index:016x}" for index in range(11)))]
    for index, directory in enumerate(directories):
        directory.mkdir()
        os.utime(directory, (index, index))
    monkeypatch.setattr(jit_cache, "CACHE_DIRECTORY", directories[1])
    for _ in range(2):
        jit_cache.announce_compilation.__wrapped__()
    assert capsys.readouterr().err == NOTICE + "\n"
    assert set(tmp_path.iterdir()) == {*directories[:2], *directories[-7:]}


def test_compilation_time_does_not_start_workers(monkeypatch):
    def compile_slowly():
        with numba.core.compiler_lock.global_compiler_lock:
            time.sleep(0.2)
        return os.getpid()

    monkeypatch.setattr("mar_gym.common.parallel._WORKER_STARTUP_S", 0.1)
    results = Pool().run_tasks([compile_slowly, *[os.getpid] * 3], "Running")
    assert {pid for _, pid in results} == {os.getpid()}
