"""Atomic output: lock the path, write a staging copy, rename it into place, and back up the output that it replaces."""

import contextlib
import itertools
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from mar_gym.common.errors import InputError

log = logging.getLogger(__name__)

_STAGING_PREFIX = ".mar-gym-draft-"
_INCOMPLETE_MARKER = ".mar-gym-incomplete"  # This file exists while the staged entries are being moved.


def write_output_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically. An existing file with other content is backed up in `previous/`."""
    with acquire_write_lock(path):
        replace_output(path, content.encode() if isinstance(content, str) else content)


def replace_output(path: Path, content: bytes, last_content: bytes | None = None) -> None:
    """Write `content` to `path` like `write_output_file`, for a caller that already holds the lock.

    A file whose content is `last_content`, the caller's previous output, is overwritten without a backup.
    """
    if not _is_file_content_equal(path, content):
        with _create_temporary_file(path, content) as staging_path:
            if last_content is None or not _is_file_content_equal(path, last_content):
                move_to_backup([path])
            staging_path.replace(path)


@contextlib.contextmanager
def write_output_directory(directory: Path, stale_patterns: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a temporary directory, whose entries move into `directory` when the `with` block completes.

    Existing entries that are replaced or that match `stale_patterns` move to `directory/previous`. If the block
    raises an exception, `directory` is unchanged.
    """
    with (
        _translate_os_errors(directory),
        _remove_new_directory_if_empty(directory),
        acquire_write_lock(directory / "results"),
    ):
        for leftover in directory.glob(f"{_STAGING_PREFIX}*"):  # A killed process leaves its staging directory behind.
            shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as staging_path:
            yield Path(staging_path)
            entries = sorted(Path(staging_path).iterdir())
            stale = {path for pattern in stale_patterns for path in directory.glob(pattern)}
            (directory / _INCOMPLETE_MARKER).touch()
            move_to_backup(stale | {directory / entry.name for entry in entries})
            for entry in entries:
                entry.rename(directory / entry.name)
            (directory / _INCOMPLETE_MARKER).unlink()


def require_complete_directory(directory: Path) -> None:
    """Raise `InputError` if a `write_output_directory` call for `directory` is in progress or was interrupted."""
    if (directory / _INCOMPLETE_MARKER).exists():
        raise InputError(f"{directory} is incomplete: the command that writes it is running, or was interrupted")


def write_file_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically, without a lock or a backup, as for cache and temporary files."""
    with _create_temporary_file(path, content.encode() if isinstance(content, str) else content) as staging_path:
        staging_path.replace(path)


def move_to_backup(paths: Iterable[Path]) -> None:
    """Move the existing entries of `paths` to a new directory `previous/N` in their parent directory."""
    if existing := [path for path in paths if path.exists()]:
        candidates = (existing[0].parent / "previous" / str(number) for number in itertools.count(1))
        backup_directory = next(directory for directory in candidates if not directory.exists())
        backup_directory.mkdir(parents=True, exist_ok=True)
        for path in existing:
            path.rename(backup_directory / path.name)
        log.info("moved the earlier output to %s", backup_directory)


def require_writable_file_path(path: Path) -> None:
    """Raise `InputError` if `path` is a directory, or its nearest existing ancestor is not a writable directory."""
    if path.is_dir():
        raise InputError(f"{path} is a directory: specify the path of an output file")
    ancestor = next(directory for directory in path.absolute().parents if directory.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise InputError(f"cannot write {path}: {ancestor} is not a writable directory")


def require_free_space(path: Path, byte_count: int) -> None:
    """Raise `OSError` if the file at `path` cannot grow by `byte_count` bytes."""
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        probe.seek(path.stat().st_size if path.exists() else 0)  # This makes a file size limit apply too.
        probe.write(bytes(byte_count))


@contextlib.contextmanager
def acquire_write_lock(path: Path) -> Iterator[None]:
    """Hold the write lock of `path` during the `with` block. Raise `InputError` if another process holds it."""
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        with _translate_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(lock_path, blocking=False).acquire()
    except filelock.Timeout:
        raise InputError(f"another command is already running for {path}: wait, or choose another --out") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # On Windows, releasing the lock removes the file.
                lock_path.unlink()


@contextlib.contextmanager
def _create_temporary_file(path: Path, content: bytes) -> Iterator[Path]:
    """Yield the path of a temporary file with `content` in the directory of `path`. Delete it unless renamed."""
    staging_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with _translate_os_errors(path):
        require_writable_file_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staging_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield staging_path
        finally:
            staging_path.unlink(missing_ok=True)


@contextlib.contextmanager
def _remove_new_directory_if_empty(directory: Path) -> Iterator[None]:
    """Remove `directory` if the `with` block creates it and leaves it empty."""
    is_new = not directory.exists()
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()


@contextlib.contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:  # This subclass of OSError is handled by the caller.
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _is_file_content_equal(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
