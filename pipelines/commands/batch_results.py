"""A batch's output file, which is also the record of what is done: a run that was killed goes on from it."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from stillshape.errors import StillshapeError

Record = dict[str, Any]

OWN_FIELDS = ("line", "fingerprint", "generation", "error")

_NUMBERED = re.compile(rb'\{"line": \d+')


class ResultFile:
    """Records are appended as they come, and sorted by line at the end. Lines that failed are tried again."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._fingerprints: Mapping[int, str] = {}
        self._offsets: dict[int, int] = {}  # by line number

    def resume(
        self, fingerprints: Mapping[int, str], earlier: Mapping[int, str], beginnings: Iterable[Record]
    ) -> set[int]:
        """The lines that have their answers. A file that belongs to anything else is refused, and left as it is.

        An answer is matched by its fingerprint, or by an `earlier` one, so lines may have been moved, added or removed.
        `beginnings` are how the lines' records begin.
        """
        self._fingerprints = fingerprints
        answers, end = self._read_answers(beginnings)
        unanswered: dict[str, list[int]] = {}  # by fingerprint: line numbers, the first last
        for number in reversed(list(fingerprints)):
            numbers = unanswered.setdefault(fingerprints[number], [])
            numbers.append(number)
            if number in earlier:
                unanswered[earlier[number]] = numbers
        for recorded_number, fingerprint, offset in sorted(answers):
            if not unanswered.get(fingerprint):
                raise StillshapeError(
                    f"{self._path} answers line {recorded_number} for another prompt, model or options, for a line "
                    "that has been removed, or for a model that it knows by name only. Give a new file, or delete "
                    "that answer."
                )
            self._offsets[unanswered[fingerprint].pop()] = offset
        self._file.truncate(end)
        self._file.seek(max(end - 1, 0))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")
        return set(self._offsets)

    def _read_answers(self, beginnings: Iterable[Record]) -> tuple[list[tuple[int, str, int]], int]:
        """Each answer's line number, fingerprint and offset, and where the last whole record ends."""
        answers, end = [], self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            try:
                record = json.loads(text)
                answer = int(record["line"]), str(record["fingerprint"]), end
                has_failed = "error" in record or record["generation"].get("finish_reason") == "capacity"
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                if isinstance(error, ValueError) and _is_cut_short(text, beginnings, is_first=not end):
                    break
                raise StillshapeError(
                    f"{self._path} exists and is not a batch's output: see its line {number}. Give a new file."
                ) from None
            if not has_failed:
                answers.append(answer)
            end += len(text)
        return answers, end

    def add(self, record: Record) -> None:
        self._offsets[record["line"]] = self._file.seek(0, os.SEEK_END)
        self._file.write(_encode({**record, "fingerprint": self._fingerprints[record["line"]]}))
        self._file.flush()

    def sort(self) -> None:
        ordered = self._path.with_name(f".{self._path.name}.partial")
        try:
            with ordered.open("wb") as file:
                shutil.copymode(self._path, ordered)
                for number, offset in sorted(self._offsets.items()):
                    self._file.seek(offset)
                    record = json.loads(text := self._file.readline())
                    own = {"line": number, "fingerprint": self._fingerprints[number]}
                    file.write(text if own.items() <= record.items() else _encode(record | own))
                file.flush()
                os.fsync(file.fileno())
            ordered.replace(self._path)
        finally:
            ordered.unlink(missing_ok=True)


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
def open_results(path: Path) -> Iterator[ResultFile]:
    if path.exists() and not path.is_file():
        raise StillshapeError(f"{path} is not an ordinary file, so a batch could not be resumed from it.")
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield ResultFile(path.resolve(), file)
    except BlockingIOError:
        raise StillshapeError(f"Another run is writing to {path}.") from None
    except OSError as error:
        raise StillshapeError(f"Cannot write {path}: {error.strerror}. The same command will resume.") from None
