"""The arrays of a user's checkpoint, which are the files that the learner wrote to a directory."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.file_tracking import TEMPORARY_PREFIX
from mar_gym.common.serialization import compute_digest

type SavedFiles = Mapping[str, Array]  # The bytes of each file, by relative path.

_directories_by_digest: dict[str, Path] = {}


def collect_saved_files(save: Callable[[Path], object]) -> dict[str, Array]:
    """Call `save` with an empty directory, and return the bytes of each file that it wrote, by relative path."""
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX) as directory:
        save(Path(directory))
        paths = [path for path in Path(directory).rglob("*") if path.is_file()]
        return {path.relative_to(directory).as_posix(): np.fromfile(path, np.uint8) for path in paths}


def hash_saved_files(files: SavedFiles) -> str:
    """Return the digest of the paths and contents of `files`."""
    return compute_digest(*(part for item in sorted(files.items()) for part in item))


def write_saved_files(files: SavedFiles, directory: Path, origin: object) -> None:
    """Write `files`, which were read from `origin`, to `directory`."""
    for name, content in files.items():
        path = (directory / name).resolve()
        if not path.is_relative_to(directory.resolve()):
            raise InputError(f"{origin} is corrupt: the path {name!r} is outside its directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.tobytes())


def extract_saved_files(files: SavedFiles, origin: object) -> Path:
    """Write `files`, which were read from `origin`, to a temporary directory, and return its path.

    The directory is deleted only at process exit, since an agent may read the files lazily.
    """
    if (digest := hash_saved_files(files)) not in _directories_by_digest:
        directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        write_saved_files(files, directory, origin)
        _directories_by_digest[digest] = directory
    return _directories_by_digest[digest]
