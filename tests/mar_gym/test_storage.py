"""Atomic writes, and the checksummed file format."""

import errno
import os

import numpy as np
import pytest

from mar_gym import InputError
from mar_gym.common.atomic_output import write_file_atomically
from mar_gym.common.serialization import deserialize_arrays, serialize_arrays


def test_write_atomically_preserves_previous_file_on_full_disk(tmp_path, monkeypatch):
    def raise_disk_full_error(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_file_atomically(tmp_path / "output", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full_error)
    with pytest.raises(InputError, match=r"cannot write .*No space left"):
        write_file_atomically(tmp_path / "output", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_deserialize_arrays_detects_truncation_and_bit_flips():
    content = serialize_arrays("example/1", {"seed": 1}, {"values": np.arange(3)})
    header, arrays = deserialize_arrays("example/1", content, "origin")
    assert (header, arrays["values"].tolist()) == ({"seed": 1}, [0, 1, 2])
    for offset in range(len(content)):
        for corrupt in content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]:
            with pytest.raises(InputError, match=r"^origin (is corrupt|has the format)"):
                deserialize_arrays("example/1", corrupt, "origin")


def test_deserialize_arrays_accepts_older_and_rejects_newer_format_version():
    content = serialize_arrays("example/2", {"seed": 1}, {"values": np.zeros(1)})
    assert deserialize_arrays("example/3", content, "origin")[0] == {"seed": 1}
    with pytest.raises(InputError, match="has the format example/2"):
        deserialize_arrays("example/1", content, "origin")
