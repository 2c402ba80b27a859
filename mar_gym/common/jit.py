"""Decorators that JIT-compile functions with numba, using one disk cache for all kernels."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

from mar_gym.common.jit_cache import CACHE_DIRECTORY
from mar_gym.common.jit_compiler import KernelCompiler

_OPTIONS: dict[str, Any] = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    """A compiled function. Other kernels link to a variant of it without a Python wrapper and without machine code."""

    @property
    def _numba_type_(self) -> Any:
        return self.typingctx.resolve_value_type(self.py_func)


def kernel[Function: Callable[..., object]](function: Function, **options: bool | set[str]) -> Function:
    """Compile `function` on first use with numba's `options`, and cache it on disk. Calls release the GIL."""
    if numba.config.DISABLE_JIT:
        return function
    register_callee(function, **options)
    dispatcher = _Kernel(function, {}, _OPTIONS | {"nogil": True} | options, KernelCompiler)
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE_DIRECTORY)
    try:
        with contextlib.suppress(RuntimeError):  # No cache directory is writable.
            dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = previous_directory
    return cast(Function, dispatcher)


def register_callee[Function: Callable[..., object]](function: Function, **options: bool | set[str]) -> Function:
    """Let kernels call `function`, which is compiled into them with numba's `options`. Python runs it uncompiled."""
    return cast(Function, register_jitable(**_OPTIONS, **options)(function))


def non_allocating_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` as a `kernel` without reference counting, which reduces the overhead per array argument."""
    return kernel(function, _nrt=False, forceinline=True)


def inline_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Register `function`, which must not allocate, for inlining in kernels. Python calls run it uncompiled.

    The inlined code has no reference counting and no Python wrapper, which reduces run time and compile time.
    """
    return register_callee(function, _nrt=False, forceinline=True)


def compile_for_arguments(function: Any, *arguments: object) -> Callable[..., Any]:
    """Return the entry point of the kernel `function` for the types of `arguments`.

    Calling the entry point skips numba's type dispatch, which takes longer than a step of one episode.
    """
    if numba.config.DISABLE_JIT:
        return cast(Callable[..., Any], function)
    return cast(Callable[..., Any], function.compile(tuple(map(numba.typeof, arguments))))
