"""Loading of `file.py:name` from a user's file, in this process or on a worker without a shared file system."""

import ast
import atexit
import contextlib
import functools
import importlib.util
import re
import shutil
import sys
import tempfile
import types
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from mar_gym.common import file_tracking
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import read_bytes
from mar_gym.common.seeding import fork_global_rngs
from mar_gym.common.serialization import compute_digest

_FILE_NAME_LITERAL = re.compile(rb"""["']([\w ./-]{1,200}\.\w{1,20})(?=["'])""")
_MODULE_PREFIX = "mar_gym_user_"


def is_code_reference(text: str) -> bool:
    """Return whether `text` has the form `file.py` or `file.py:name`."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


@dataclass(frozen=True)
class UserCode:
    """A reference to the object `name` in the Python file `path`, bundled with its local imports and `DATA_FILES`.

    Attributes:
        path: The path of the Python file.
        name: The name of the object to load.
        files: The relative path and the content of each file.
        named_files_digest: The digest of the files that string literals in the sources name. It covers files that
            native code such as safetensors opens, for which Python raises no audit event.
        import_id: The key of the import cache. Each call of `from_reference` imports the file again.
    """

    path: Path
    name: str
    files: tuple[tuple[str, bytes], ...] = field(compare=False)
    named_files_digest: str
    import_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_reference(cls, reference: str) -> UserCode:
        """Read and import the file of `reference`, which has the form `file.py:name`."""
        file_name, _, name = reference.rpartition(":")
        if not file_name.endswith(".py"):
            raise InputError(f"a code reference must have the form my_file.py:name, got {reference!r}")
        path = Path(file_name).resolve()
        files: dict[str, bytes] = {}
        _collect_source_files(path, path.parent, files)
        code = cls(path, name, tuple(sorted(files.items())), _hash_file_literals(files, path.parent))
        for data_file in getattr(_import_code(code).module, "DATA_FILES", ()):
            if Path(data_file).is_absolute() or ".." in Path(data_file).parts:
                raise InputError(f"{path}: DATA_FILES must be relative paths without '..', got {data_file!r}")
            files[str(data_file)] = read_bytes(path.parent / data_file)
        return replace(code, files=tuple(sorted(files.items())))

    @property
    def fingerprint(self) -> str:
        """The digest of `name`, `named_files_digest`, and the paths and contents in `files`."""
        return compute_digest(self.name, self.named_files_digest, *(part for file in self.files for part in file))

    @property
    def source_digest(self) -> str:
        """The digest of the paths and contents of the `.py` entries in `files`."""
        return compute_digest(*(part for file in self.files if file[0].endswith(".py") for part in file))

    @property
    def imported_packages(self) -> tuple[str, ...]:
        """The sorted top-level packages that the `.py` entries in `files` import, except for the standard library."""
        packages = {
            package for name, source in self.files if name.endswith(".py") for package in _list_imports(source, name)
        }
        return tuple(sorted(packages - sys.stdlib_module_names))

    @property
    def accessed_files(self) -> file_tracking.FileDigests:
        """The digests of the files, other than `files`, that the code has imported or opened in this process."""
        imported = _import_code(self)
        bundled_paths = {str(imported.directory / name) for name, _ in self.files}
        return {path: digest for path, digest in imported.accessed_files.items() if path not in bundled_paths}

    def enter_code_context(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager in which this code's local imports resolve and its file reads are tracked."""
        return _import_code(self).enter_code_context()

    def load_object(self) -> Any:
        """Return the object `name` of the imported file."""
        namespace = vars(_import_code(self).module)
        if self.name not in namespace:
            callables = [name for name, value in namespace.items() if callable(value)]
            raise InputError(f"{self.path} does not define {self.name!r}: {format_suggestion(self.name, callables)}")
        return namespace[self.name]


def call_user_function(function: UserCode | Callable[..., Any], field: str, *arguments: object) -> Any:
    """Return `function(*arguments)`. An exception becomes an `InputError` that names the scenario field `field`."""
    context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(function, UserCode):
        context, function = function.enter_code_context(), function.load_object()
    try:
        with context:
            return function(*arguments)
    except Exception as error:
        raise InputError(f"{field} raised {type(error).__name__}: {error}") from error


@dataclass
class _ImportedCode:
    """An imported user `module`, whose `local_modules` are isolated from those of other user files."""

    module: types.ModuleType
    directory: Path
    local_module_names: set[str]  # The modules in `directory` that the file may import.
    local_modules: dict[str, types.ModuleType] = field(default_factory=dict)
    accessed_files: file_tracking.FileDigests = field(default_factory=dict)

    @contextlib.contextmanager
    def enter_code_context(self) -> Iterator[None]:
        """Replace user modules in `sys.modules` with this file's local modules during the `with` block."""
        names = self.local_module_names | self.local_modules.keys()
        shadowed_modules = {name: sys.modules.pop(name) for name in names if _is_user_module(sys.modules.get(name))}
        initial_modules = sys.modules.copy()
        sys.modules.update(self.local_modules)
        sys.path.append(str(self.directory))  # As the last entry, it shadows no installed package.
        try:
            with file_tracking.track_reads(self.accessed_files):
                yield
        finally:
            with contextlib.suppress(ValueError):  # Remove the last occurrence, unless the user code already has.
                del sys.path[-1 - sys.path[::-1].index(str(self.directory))]
            if len(sys.modules) != len(initial_modules):
                for name in sys.modules.keys() - initial_modules.keys():
                    if _is_user_module(sys.modules[name]):
                        self.local_modules[name] = sys.modules.pop(name)
            sys.modules.update(shadowed_modules)


@functools.lru_cache(maxsize=256)
def _import_code(code: UserCode) -> _ImportedCode:
    """Import `code` from its directory, or from a temporary copy if the files there are missing or have changed."""
    directory = code.path.parent
    if not all((directory / name).is_file() and (directory / name).read_bytes() == data for name, data in code.files):
        directory = _write_temporary_copy(code)
    module = importlib.util.module_from_spec(ModuleSpec(_MODULE_PREFIX + code.import_id, None))
    module.__file__ = file_name = str(directory / code.path.name)
    sys.modules[module.__name__] = module
    module_names = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name, _ in code.files}
    imported = _ImportedCode(module, directory, module_names)
    importlib.invalidate_caches()
    if any(b"import torch" in source or b"from torch" in source for _, source in code.files):
        importlib.import_module("torch")  # Import it first, so that its generator is seeded before the first use.
    sys.path.insert(0, str(directory))
    try:
        with imported.enter_code_context(), fork_global_rngs(0):
            exec(compile(dict(code.files)[code.path.name], file_name, "exec"), vars(module))
            # A module that the user's program has already imported is used without an audit event.
            for name, loaded_module in sys.modules.copy().items():
                if name != "__main__" and _is_user_module(loaded_module) and not name.startswith(_MODULE_PREFIX):
                    file_tracking.record_path_access(getattr(loaded_module, "__file__", None) or file_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{code.path} failed on import: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(directory))
    return imported


def _is_user_module(module: object) -> bool:
    if not (spec := getattr(module, "__dict__", {}).get("__spec__")):
        return False
    paths = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(isinstance(p, str) and Path(p).is_absolute() and file_tracking.is_user_path(p) for p in paths)


def _collect_source_files(path: Path, directory: Path, sources: dict[str, bytes]) -> None:
    """Add the file `path` to `sources`, and recursively the modules in `directory` that it imports."""
    name = path.relative_to(directory).as_posix()
    if name in sources:
        return
    sources[name] = read_bytes(path)
    for package in _list_imports(sources[name], str(path)):
        for module_path in [*directory.glob(f"{package}.py"), *directory.glob(f"{package}/**/*.py")]:
            _collect_source_files(module_path, directory, sources)


def _list_imports(source: bytes, path: str) -> set[str]:
    """Return the top-level packages other than `mar_gym` that `source`, the content of the file `path`, imports."""
    try:
        nodes = list(ast.walk(ast.parse(source, path)))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from None
    module_names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    module_names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module_name.partition(".")[0] for module_name in module_names} - {"mar_gym"}


def _hash_file_literals(sources: dict[str, bytes], directory: Path) -> str:
    """Return the digest of the files that string literals in `sources` refer to.

    Each literal is resolved relative to both `directory` and the working directory.
    """
    names = {name.decode() for source in sources.values() for name in _FILE_NAME_LITERAL.findall(source)}
    paths = (parent / name for name in names for parent in (directory, Path.cwd()))
    return compute_digest(sorted({file_tracking.hash_path(path) for path in paths if path.is_file()}))


def _write_temporary_copy(code: UserCode) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=file_tracking.TEMPORARY_PREFIX))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    for name, content in code.files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory
