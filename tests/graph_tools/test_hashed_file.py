import errno
import hashlib
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from stillshape.graph_tools.weights import hashed_file
from stillshape.graph_tools.weights.hashed_file import HashedFile


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(hashed_file, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(hashed_file, "_FLUSH_BYTES", 4000)
    monkeypatch.setattr(hashed_file, "_HUGE_PAGE_BYTES", 512)


@pytest.mark.parametrize("seed", range(5))
def test_it_holds_and_hashes_what_was_written(tmp_path, seed):
    random = np.random.default_rng(seed)
    pieces = [random.random(size, np.float32) for size in random.integers(700, size=40 * seed)]
    expected = b"".join(piece.tobytes() for piece in pieces)
    with HashedFile(tmp_path / "file") as file:
        for piece in pieces:
            file.write(piece.data)
        assert file.tell() == len(expected)
    assert (tmp_path / "file").read_bytes() == expected and file.sha256 == hashlib.sha256(expected).hexdigest()


@pytest.mark.parametrize("sizes", [[512], [0, 511, 1, 0], [100] * 30, [5000, 3, 2000]], ids=str)
def test_every_write_but_the_last_is_one_huge_page(tmp_path, monkeypatch, sizes):
    written = []

    class Recording(io.FileIO):
        def write(self, data):
            written.append(len(data))
            return super().write(data)

    monkeypatch.setattr(Path, "open", lambda path, mode: Recording(path, mode))
    with HashedFile(tmp_path / "file") as file:
        for size in sizes:
            file.write(memoryview(bytes(size)))
    assert written == [512] * (sum(sizes) // 512) + [sum(sizes) % 512]


@pytest.mark.parametrize("pieces", [1, 100])
def test_a_failed_flush_is_raised_even_if_later_ones_succeed(tmp_path, monkeypatch, pieces):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(file):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output"), HashedFile(tmp_path / "file") as file:
        for _ in range(pieces):
            file.write(memoryview(bytes(5000)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("pieces", [1, 100])
@pytest.mark.parametrize("size", [10, 100_000])
def test_a_full_disk_is_raised(tmp_path, pieces, size):
    (tmp_path / "file").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"), HashedFile(tmp_path / "file") as file:
        for _ in range(pieces):
            file.write(memoryview(bytes(size)))
