"""A batch's output file, which is also the record of what is done: a run that was killed goes on from it."""

import contextlib
import json
import os
import re
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stillshape import system
from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.publishing import locked

Record = dict[str, Any]

OWN_FIELDS = ("line", "fingerprint", "generation", "error")

_NUMBERED = re.compile(rb'\{"line": \d+')


class Fingerprints(NamedTuple):
    """Of each line, as 64-bit numbers, so that a long file takes little memory."""

    numbers: Array  # rising
    own: Array
    earlier: Array  # as an earlier release wrote them


class ResultFile:
    """Records are appended as they come, and sorted by line at the end. Lines that failed are tried again."""

    def __init__(self, path: Path, file: BinaryIO, name: Path) -> None:
        self._path, self._name = path, name
        self._file = file
        self._lines = Fingerprints(*np.zeros((3, 0), np.uint64))
        self._offsets = np.zeros(0, np.int64)  # of each line's record, or -1

    def resume(self, lines: Fingerprints, beginnings: Iterable[Record], is_answer: Callable[[Record], bool]) -> Array:
        """Whether each line has its answer. A file that belongs to anything else is refused, and left as it is.

        An answer is matched by its fingerprint, so lines may have been moved, added or removed. Equal lines take their
        answers in order. `beginnings` are how the lines' records begin. A record that fails `is_answer` is made again.
        """
        self._lines, self._offsets = lines, np.full(len(lines.numbers), -1)
        answers, end = self._read_answers(beginnings, is_answer)
        numbers, recorded, offsets = np.frombuffer(answers, np.uint64).reshape(-1, 3).T
        by_earlier, by_own = np.argsort(lines.earlier), np.argsort(lines.own, kind="stable")
        nearest = by_earlier[np.searchsorted(lines.earlier[by_earlier], recorded).clip(max=len(by_earlier) - 1)]
        recorded = np.where(lines.earlier[nearest] == recorded, lines.own[nearest], recorded)
        order = np.lexsort((numbers, recorded))
        numbers, recorded, offsets = numbers[order], recorded[order], offsets[order]
        repeats = np.arange(len(recorded)) - np.searchsorted(recorded, recorded)
        places = np.searchsorted(lines.own[by_own], recorded) + repeats
        if (strays := numbers[places >= np.searchsorted(lines.own[by_own], recorded, "right")]).size:
            raise StillshapeError(
                f"{self._name} answers line {strays.min()} for another prompt, model or options, for a line "
                "that has been removed, or for a model that it knows by name only. Give a new file, or delete "
                "that answer."
            )
        self._offsets[by_own[places]] = offsets
        self._file.truncate(end)
        self._file.seek(max(end - 1, 0))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")
        return self._offsets >= 0

    def _read_answers(
        self, beginnings: Iterable[Record], is_answer: Callable[[Record], bool]
    ) -> tuple["array[int]", int]:
        """Each answer's line number, fingerprint and offset, and where the last whole record ends."""
        answers, end = array("Q"), self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                record = json.loads(text)
                answer = array("Q", [record["line"], int(record["fingerprint"], 16), end])
                has_failed = "error" in record or not is_answer(record)
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                if isinstance(error, ValueError) and _is_cut_short(text, beginnings, is_first=not end):
                    break
                raise StillshapeError(
                    f"{self._name} exists and is not a batch's output: see its line {number}. Give a new file."
                ) from None
            if not has_failed:
                answers += answer
            end += len(text)
        return answers, end

    def add(self, record: Record) -> None:
        index = np.searchsorted(self._lines.numbers, np.uint64(record["line"]))
        self._offsets[index] = self._file.seek(0, os.SEEK_END)
        self._file.write(_encode({**record, "fingerprint": f"{self._lines.own[index]:016x}"}))
        self._file.flush()

    def in_order(self) -> Iterator[Record]:
        """Each line's record, under the number and the fingerprint that the line has now."""
        for number, fingerprint, offset in zip(self._lines.numbers, self._lines.own, self._offsets, strict=True):
            self._file.seek(int(offset))
            yield json.loads(self._file.readline()) | {"line": int(number), "fingerprint": f"{fingerprint:016x}"}

    def sort(self) -> None:
        with replacing(self._path, self._path) as file:
            file.writelines(map(_encode, self.in_order()))
            self._file.close()  # Windows replaces no file that is open

    def delete(self) -> None:
        self._file.close()
        self._path.unlink()


@contextlib.contextmanager
def replacing(path: Path, permissions_of: Path) -> Iterator[BinaryIO]:
    """A file that takes this path's place when it is whole."""
    draft = (path := path.resolve()).with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            shutil.copymode(permissions_of, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        system.rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _is_cut_short(text: bytes, beginnings: Iterable[Record], *, is_first: bool) -> bool:
    """Whether this is part of a record that we were writing, whatever number its line had then."""
    if text.endswith(b"\n") or (is_first and not _NUMBERED.match(text)):
        return False
    text = _NUMBERED.sub(b'{"line": 0', text, count=1)
    ours = (_encode(record | {"line": 0}).rstrip(b'"}\n') for record in beginnings)
    return any(text.startswith(beginning) or beginning.startswith(text) for beginning in ours)


def _encode(record: Record) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    return text.encode(errors="backslashreplace") + b"\n"  # for a lone surrogate, JSON's own escape


@contextlib.contextmanager
def open_results(path: Path, name: Path | None = None) -> Iterator[ResultFile]:
    """`name` is the file that messages blame for its content."""
    if path.exists() and not path.is_file():
        raise StillshapeError(f"{path} is not an ordinary file, so a batch could not be resumed from it.")
    try:
        with locked(path.resolve(), wait=False), path.open("a+b") as file:
            yield ResultFile(path.resolve(), file, name or path.resolve())
    except BlockingIOError:
        raise StillshapeError(f"Another run is writing to {path}.") from None
    except OSError as error:
        raise StillshapeError(f"Cannot write {path}: {error.strerror}. The same command will resume.") from None
