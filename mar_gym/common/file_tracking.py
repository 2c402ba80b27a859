"""Tracking of the files that user code reads, so that a cached result is reused only while they are unchanged."""

import contextlib
import functools
import glob
import hashlib
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mar_gym.common.serialization import compute_digest

type FileDigests = dict[str, str]  # The digest of each file or directory listing, by path.

TEMPORARY_PREFIX = "mar-gym-user-"  # Marks a temporary directory whose content a fingerprint already covers.

_MAX_NAMED_FILES = 10_000  # The limit is per string, which may name a large directory.

_active_trackers: list[FileDigests] = []
_written_paths: set[str] = set()  # A file that the code wrote itself does not count as an input.


@contextlib.contextmanager
def track_reads(digests: FileDigests) -> Iterator[None]:
    """Add to `digests` the user files and directories that the `with` block opens, imports or lists."""
    _install_audit_hook()
    _active_trackers.append(digests)
    # Cached bytecode would hide the read of a module's source, and misses an edit made within the same second.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_setting
        _active_trackers.pop()
        if not _active_trackers:
            _written_paths.clear()


def record_path_access(path: str) -> None:
    """Record the file or directory `path` as read in all active `track_reads` blocks."""
    path = os.path.abspath(path)  # noqa: PTH100
    trackers = [digests for digests in _active_trackers if path not in digests]
    if not trackers or not is_user_path(path) or path in _written_paths or TEMPORARY_PREFIX in path:
        return
    for digests in trackers:
        digests[path] = ""  # The placeholder prevents recursion, because hashing opens the file.
    path_digest = hash_path(path)
    for digests in trackers:
        digests[path] = path_digest


def are_files_unchanged(digests: Mapping[str, str]) -> bool:
    """Return whether each path in `digests` still has its recorded digest."""
    return all(hash_path(path) == path_digest for path, path_digest in digests.items())


def hash_path(path: str | Path) -> str:
    """Return the digest of the file content or directory listing at `path`, or "unreadable"."""
    path = Path(path)
    with contextlib.suppress(OSError):
        if path.is_dir():
            return compute_digest(sorted(entry.name for entry in path.iterdir()))
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return "unreadable"


def hash_named_files(value: object) -> list[str]:
    """Return the digests of the files and directories whose path or stem is a string in the JSON-like `value`.

    Native code, such as safetensors, opens files without the audit event that `track_reads` relies on.
    """
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [path_digest for item in items for path_digest in hash_named_files(item)]
    if not isinstance(value, str | os.PathLike) or not (name := os.path.expanduser(value)).strip("/."):  # noqa: PTH111
        return []
    patterns = name, *(glob.escape(name) + suffix for suffix in ("", ".*", "/**"))
    paths = (path for pattern in patterns for path in glob.iglob(pattern, recursive=True))  # noqa: PTH207
    return [f"{path}: {hash_path(path)}" for path in sorted(set(itertools.islice(paths, _MAX_NAMED_FILES)))]


def hash_packages(*names: str) -> str:
    """Return the digest of the `.py` and `.safetensors` files of the modules `names`.

    These files can change while the package version stays the same.
    """
    paths: set[Path] = set()
    for name in names:
        spec = importlib.util.find_spec(name)
        assert spec is not None
        searches = itertools.product(spec.submodule_search_locations or (), ("*.py", "*.safetensors"))
        package_paths = [path for directory, pattern in searches for path in Path(directory).rglob(pattern)]
        paths.update(path.resolve() for path in package_paths or [Path(str(spec.origin))])
    return compute_digest(*sorted(path.read_bytes() for path in paths))


def hash_library_versions() -> str:
    """Return the digest of the versions of all installed libraries, any of which user code may import."""
    directories = map(Path, _list_library_directories())
    return compute_digest(sorted(path.name for directory in directories for path in directory.glob("*.dist-info")))


def is_user_path(path: str) -> bool:
    """Return whether `path` is outside the system, the installed libraries, mar-gym and compiler caches."""
    is_cache = "__pycache__" in path or path.endswith((".nbi", ".nbc"))
    return not is_cache and not path.startswith(_list_excluded_path_prefixes())


@functools.cache
def _list_excluded_path_prefixes() -> tuple[str, ...]:
    package = Path(__file__).parents[1]
    subpackages = [(package / name).resolve() for name in ("solvers", "agents", "benchmarks")]
    directories = package, *subpackages, *_list_library_directories(), "/proc", "/sys", "/dev"
    return tuple(f"{directory}{os.sep}" for directory in directories)


def _list_library_directories() -> list[str]:
    return [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active_trackers or event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0] or ".")
    if event != "open":
        if "importlib" not in sys._getframe(1).f_code.co_filename:  # importlib lists every directory on sys.path.
            record_path_access(path)
    elif arguments[2] & (os.O_TRUNC | os.O_EXCL | os.O_WRONLY):
        _written_paths.add(os.path.abspath(path))  # noqa: PTH100
    else:
        record_path_access(path)
