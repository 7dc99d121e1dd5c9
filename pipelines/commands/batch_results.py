"""A batch's output file, which is also the record of what is done: a run that was killed goes on from it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from stillshape.errors import StillshapeError

Record = dict[str, Any]

_RECORD_START = b'{"line": '


class ResultFile:
    """Records are appended as they come, and sorted by line at the end. Lines that failed are tried again."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._fingerprints: Mapping[int, str] = {}
        self._offsets: dict[int, int] = {}  # by line number
        self.matched_by_name = False

    def resume(self, fingerprints: Mapping[int, str], by_name: Mapping[int, str]) -> set[int]:
        """The lines that have their answers. A file that belongs to anything else is refused, and left as it is.

        An answer is matched by its fingerprint, so lines may have been moved, added or removed around it.
        """
        self._fingerprints = fingerprints
        answers, end = self._read_answers()
        unanswered: dict[str, list[int]] = {}  # by fingerprint: line numbers, the first last
        for number in reversed(list(fingerprints)):
            numbers = unanswered.setdefault(fingerprints[number], [])
            numbers.append(number)
            if number in by_name:
                unanswered[by_name[number]] = numbers
        for recorded_number, fingerprint, offset in sorted(answers):
            if not unanswered.get(fingerprint):
                raise StillshapeError(
                    f"{self._path} answers line {recorded_number} for another prompt, model or options, or for a line "
                    "that has been removed. Give a new file, or delete that answer."
                )
            self._offsets[number := unanswered[fingerprint].pop()] = offset
            self.matched_by_name |= fingerprint != fingerprints[number]
        self._file.truncate(end)
        return set(self._offsets)

    def _read_answers(self) -> tuple[list[tuple[int, str, int]], int]:
        """Each answer's line number, fingerprint and offset, and where the last whole record ends."""
        answers, end = [], self._file.seek(0)
        for text in self._file:
            if not text.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                break  # a write that was cut short
            try:
                record = json.loads(text)
                answer = int(record["line"]), str(record["fingerprint"]), end
            except (ValueError, LookupError, TypeError, RecursionError):
                raise StillshapeError(f"{self._path} exists and is not a batch's output. Give a new file.") from None
            if "error" not in record:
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
                for number, offset in sorted(self._offsets.items()):
                    self._file.seek(offset)
                    record = json.loads(text := self._file.readline())
                    file.write(text if record["line"] == number else _encode(record | {"line": number}))
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(self._path, ordered)
            ordered.replace(self._path)
        finally:
            ordered.unlink(missing_ok=True)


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
