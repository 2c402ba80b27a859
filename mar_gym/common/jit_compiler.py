"""A numba compiler that optimizes each kernel, and generates its machine code, only once.

By default, numba does both for every function, and again for each of its callers, after linking it into them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.targetconfig import ConfigStack

from mar_gym.common.garbage_collection import pause_garbage_collector
from mar_gym.common.jit_cache import announce_compilation

_WRAPPER_PREFIX = "_ZN7cpython"  # The symbol prefix of the wrappers through which Python calls a function.


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The LLVM module of one function. Without a Python wrapper, it is only linked into the modules of its callers."""

    _has_wrapper = False
    _unoptimized_module: llvm.ModuleRef | None = None

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        """Simplify the functions of `module` for inlining. `_optimize_final_module` does the rest."""
        self._has_wrapper |= any(function.name.startswith(_WRAPPER_PREFIX) for function in module.functions)
        module.data_layout = str(self.codegen.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_refprune_pass()
        passes.run(module, self.codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        if self._has_wrapper:
            super()._optimize_final_module()
            return
        self._unoptimized_module = self._final_module.clone()
        _set_linkage(self._unoptimized_module, "linkonce_odr")
        _set_linkage(self._final_module, "available_externally")  # LLVM generates no code for such functions.

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        self._ensure_finalized()
        return super()._get_module_for_linking() if self._unoptimized_module is None else self._unoptimized_module


def _set_linkage(module: llvm.ModuleRef, linkage: str) -> None:
    for function in module.functions:
        if not function.is_declaration and function.linkage != llvm.Linkage.internal:
            function.linkage = linkage


# `_KernelLibrary` extends private methods. If a numba release lacks one, its default library is used instead.
_EXTENDED_METHODS = "_optimize_functions", "_optimize_final_module", "_get_module_for_linking", "_ensure_finalized"
IS_SUPPORTED = all(hasattr(JITCodeLibrary, name) for name in _EXTENDED_METHODS)


@contextlib.contextmanager
def _use_kernel_libraries(codegen: Any) -> Iterator[None]:
    """Make `codegen` create `_KernelLibrary` objects. numba's compiler lock keeps other threads from using it."""
    if not IS_SUPPORTED:
        yield
        return
    default_class, codegen._library_class = codegen._library_class, _KernelLibrary
    try:
        yield
    finally:
        codegen._library_class = default_class


class KernelCompiler(Compiler):  # type: ignore[misc]
    """numba's default compiler with a `_KernelLibrary` for the kernel and each callee. It is a `pipeline_class`."""

    def compile_extra(self, function: Callable[..., object]) -> Any:
        """Compile `function`, and return numba's `CompileResult`."""
        announce_compilation()
        with pause_garbage_collector(), _use_kernel_libraries(self.state.targetctx.codegen()):
            return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        """Return numba's default passes."""
        # numba compiles a callee again for each value of its caller's flags, although these two do not affect it.
        caller_flags = ConfigStack().top()
        caller_flags.no_cpython_wrapper, caller_flags.release_gil = True, False
        return super().define_pipelines()
