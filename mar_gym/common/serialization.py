"""Content digests, and the pickle-free file format of labels, checkpoints and cached results."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError


def compute_digest(*parts: object) -> str:
    """Return a 24-character hash of `parts`, each of which is an array, bytes or a JSON value."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = f"{part.dtype}{part.shape}".encode() + part.tobytes()
        elif not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True).encode()
        hasher.update(hashlib.sha256(part).digest())
    return hasher.hexdigest()[:24]


def serialize_arrays(file_format: str, header: Mapping[str, object], arrays: Mapping[str, Array]) -> bytes:
    """Return a safetensors file of `arrays`, with the JSON `header`, a checksum and `file_format` ("name/version")."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    document = {"format": file_format, "header": header, "checksum": _compute_checksum(header, arrays)}
    return bytes(safetensors.numpy.save(arrays, {"mar-gym": json.dumps(document, sort_keys=True)}))


def deserialize_arrays(file_format: str, content: bytes, origin: object) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and arrays in `content`, which has `file_format` or an earlier version of it.

    Raises:
        InputError: If `content` is corrupt or has another format. The message starts with `origin`.
    """
    corruption_error = InputError(f"{origin} is corrupt, or is not a {file_format} file: regenerate it")
    try:
        arrays = safetensors.numpy.load(content)
        safetensors_header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        document = json.loads(safetensors_header["__metadata__"]["mar-gym"])
        actual_format, header, checksum = document["format"], document["header"], document["checksum"]
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise corruption_error from None
    name, _, latest_version = file_format.partition("/")
    if actual_format not in [f"{name}/{version}" for version in range(1, int(latest_version) + 1)]:
        raise InputError(f"{origin} has the format {actual_format}, but {file_format} is expected")
    if checksum != _compute_checksum(header, arrays):
        raise corruption_error
    return header, arrays


def _compute_checksum(header: Mapping[str, object], arrays: Mapping[str, Array]) -> str:
    return compute_digest(header, sorted(arrays), *(arrays[name] for name in sorted(arrays)))
