"""Functions that read input files, with a size limit, gzip support and errors that name the file."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from mar_gym.common import limits
from mar_gym.common.errors import InputError


def read_bytes(path: Path, max_bytes: int = limits.MAX_FILE_BYTES) -> bytes:
    """Return the content of `path`, decompressed if its suffix is `.gz`.

    Raise `InputError` if the file is unreadable or its content exceeds `max_bytes`.
    """
    try:
        limits.check_limit(f"bytes in {path}", path.stat().st_size, max_bytes)
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            if file.seek(max_bytes + 1) > max_bytes:  # Seeking decompresses without keeping the data in memory.
                raise InputError(f"the decompressed size of {path} exceeds the limit of {max_bytes:,} bytes")
            file.rewind()
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: Path) -> str:
    """Return the text of `path`, which must be encoded in UTF-8, UTF-16 or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    # A byte-order mark takes precedence. Latin-1 accepts any bytes, so no optional detector library is ever called.
    decoded = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "windows-1252", "latin-1"])
    if decoded.unicode_markup is None or decoded.original_encoding == "latin-1":
        raise InputError(f"{path} is not encoded in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return decoded.unicode_markup


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Raise `InputError` if it is unreadable or invalid."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
