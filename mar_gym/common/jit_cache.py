"""The directory of the compiled kernels, and the notice that a compilation has started."""

import contextlib
import functools
import hashlib
import multiprocessing
import shutil
import sys
from pathlib import Path

import numba

NOTICE = "mar-gym: compiling numba kernels. This happens once for each feature, and later runs load them from a cache."

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_DIGEST_LENGTH = 16
_MAX_DIRECTORY_COUNT = 8  # Several installed versions may share one NUMBA_CACHE_DIR.


def get_cache_directory(sources: list[Path]) -> Path:
    """Return the kernel cache directory, whose name contains the hash of the files `sources`.

    numba itself invalidates a cached kernel only when the file that defines the kernel changes.
    """
    contents = sorted({path.read_bytes() for path in sources})
    name = f"kernels-{_compute_short_digest(b''.join(contents))}"
    return Path(numba.config.CACHE_DIR or _PACKAGE_DIRECTORY / "__pycache__", name)


def _compute_short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


CACHE_DIRECTORY = get_cache_directory(list(_PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True)))


@functools.cache
def announce_compilation() -> None:
    """Print `NOTICE` and delete stale caches, unless another process of this program has already done so."""
    # All processes of a program inherit the random `authkey` of its main process.
    marker_path = CACHE_DIRECTORY / f"announced-{_compute_short_digest(multiprocessing.current_process().authkey)}"
    try:
        marker_path.touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:  # The directory is not writable.
        if multiprocessing.parent_process():
            return
    if sys.stderr:
        erase_line = "\r\x1b[K" if sys.stderr.isatty() else ""  # A progress bar is drawn again at its next update.
        print(erase_line + NOTICE, file=sys.stderr, flush=True)
    _delete_stale_directories()


def _delete_stale_directories() -> None:
    """Delete the kernel caches next to `CACHE_DIRECTORY`, except the `_MAX_DIRECTORY_COUNT` most recent ones."""
    directories = CACHE_DIRECTORY.parent.glob(f"kernels-{'[0-9a-f]' * _DIGEST_LENGTH}")
    with contextlib.suppress(OSError):  # Another program may delete them concurrently.
        for directory in sorted(directories, key=lambda path: path.stat().st_mtime)[:-_MAX_DIRECTORY_COUNT]:
            shutil.rmtree(directory)
