"""References from a checkpoint to the user's files. They are absolute in memory, and relative in a checkpoint file."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mar_gym.common.user_code import is_code_reference

_PATH_KEY = "$path"


def tag_path(reference: str) -> dict[str, str]:
    """Return the JSON value that marks `reference` as a path, a glob pattern or a `file.py:name` reference."""
    return {_PATH_KEY: reference}


def tag_absolute_paths(value: Any) -> Any:
    """Return a copy of the JSON `value` in which each absolute path below a top-level directory is tagged."""
    if isinstance(value, list | tuple):
        return list(map(tag_absolute_paths, value))
    if isinstance(value, dict):
        return {key: tag_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, str) and Path(value).is_absolute() and len(Path(value).parts) > 2:
        return tag_path(value) if os.path.isdir(Path(*Path(value).parts[:2])) else value  # noqa: PTH112
    return value


def map_tagged_paths(value: Any, convert: Callable[[str], object]) -> Any:
    """Return a copy of the JSON `value` in which each `tag_path(reference)` is replaced by `convert(reference)`."""
    if isinstance(value, list | tuple):
        return [map_tagged_paths(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_PATH_KEY}:
        return convert(value[_PATH_KEY])
    return {key: map_tagged_paths(item, convert) for key, item in value.items()}


def normalize_path(path: str | Path) -> Path:
    """Return `path` as an absolute path without `..`. Symbolic links are not followed."""
    return Path(os.path.normpath(Path(path).absolute()))


def make_relative_reference(reference: str, directory: Path | None) -> str:
    """Return `reference` as it is stored in a checkpoint in `directory`.

    If the two paths have only the root in common, a relative path would contain the absolute one. The result is then
    relative to the working directory if that contains the file, and otherwise it is the file's name.
    """
    path = Path(reference)
    if not path.is_absolute():
        return reference
    path, directory = normalize_path(path), directory and normalize_path(directory)
    if directory and directory.parts[:2] == path.parts[:2]:
        return path.relative_to(directory, walk_up=True).as_posix()
    if Path.cwd().parents and Path.cwd() in path.parents:
        return path.relative_to(Path.cwd()).as_posix()
    return _list_path_suffixes(path)[-1].as_posix()


def find_reference(reference: str, directory: Path | None) -> str | None:
    """Return the absolute form of `reference` for a checkpoint in `directory`, or None if there is no such file.

    The search order is: for code, the file's name in `directory`; the stored path; and its suffixes, from the longest
    to the shortest, in `directory` and then in the working directory.
    """
    path, is_code = Path(reference), is_code_reference(reference)
    bases = [directory, Path.cwd()] if directory else [Path.cwd()]
    candidates = [directory / path.name] if directory and is_code else []
    candidates += [bases[0] / path, *(base / suffix for base in bases for suffix in _list_path_suffixes(path))]
    for candidate in map(str, map(normalize_path, candidates)):
        file = candidate.rpartition(":")[0] if is_code else candidate
        if Path(file).exists() or any(glob.iglob(file, recursive=True)):  # noqa: PTH207
            return candidate
    return None


def _list_path_suffixes(path: Path) -> list[Path]:
    """Return the suffixes of `path` without its root and `..`, longest first. A pattern keeps one directory name."""
    parts = [part for part in path.parts if part not in (path.anchor, "..")]
    first_pattern = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return [Path(*parts[start:]) for start in range(max(first_pattern, 1))]
