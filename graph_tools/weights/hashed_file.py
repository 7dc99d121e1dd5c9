"""A file that is written, hashed and flushed on threads of its own, while the next matrices are rounded."""

import collections
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from stillshape.arrays import Array

_MOST_WAITING = 4  # batches, which bounds the memory when the disk is slow
_BATCH_BYTES = 1 << 22
_FLUSH_BYTES = 1 << 25  # so that little is left to wait for when the folder is published
# Linux caches a file in pieces as large as its writes. Only whole, aligned ones can be mapped as huge pages, which
# makes decoding several percent faster.
_HUGE_PAGE_BYTES = 1 << 21


class HashedFile:
    def __init__(self, path: Path) -> None:
        self._file, self._hash, self._size = path.open("wb"), hashlib.sha256(), 0
        self._writer, self._flusher = (ThreadPoolExecutor(1, "stillshape") for _ in range(2))
        self._flushing = self._flusher.submit(lambda: None)
        self._waiting: collections.deque[Future[None]] = collections.deque()
        self._batch: list[memoryview] = []
        self._batch_start = self._flushed = 0
        self._page, self._filled = np.empty(_HUGE_PAGE_BYTES, np.uint8), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._file, self._flusher, self._writer:
            if kind is None:
                self._hand_over(0)
                self._file.write(self._page[: self._filled].data)
                self._flushing.result()

    def write(self, data: memoryview) -> None:
        """The data must not change afterwards. An error is raised by a later call."""
        self._batch.append(data)
        self._size += data.nbytes
        if self._size - self._batch_start >= _BATCH_BYTES:
            self._hand_over(_MOST_WAITING)

    def tell(self) -> int:
        return self._size

    @property
    def sha256(self) -> str:
        """Once it is closed."""
        return self._hash.hexdigest()

    def _hand_over(self, most_waiting: int) -> None:
        self._waiting.append(self._writer.submit(self._store, self._batch))
        self._batch, self._batch_start = [], self._size
        while len(self._waiting) > most_waiting:
            self._waiting.popleft().result()

    def _store(self, batch: list[memoryview]) -> None:
        for data in batch:
            self._hash.update(data)
            self._write_whole_pages(np.frombuffer(data, np.uint8))
        if self._file.tell() - self._flushed >= _FLUSH_BYTES and self._flushing.done():
            self._flushing.result()
            self._flushing, self._flushed = self._flusher.submit(os.fsync, self._file), self._file.tell()

    def _write_whole_pages(self, data: Array) -> None:
        while len(data):
            count = min(len(data), len(self._page) - self._filled)
            self._page[self._filled : self._filled + count], data = data[:count], data[count:]
            self._filled = (self._filled + count) % len(self._page)
            if not self._filled:
                self._file.write(self._page.data)
