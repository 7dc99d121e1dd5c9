"""A Parquet file of rows and their vectors. Parquet cannot be added to, so a run keeps its records beside it."""

import base64
import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.files import read_bytes
from stillshape.pipelines.commands.batch_lines import Line, Lines, parse_line
from stillshape.pipelines.commands.batch_results import Record, ResultFile, open_results, replacing
from stillshape.pipelines.commands.batch_vectors import CUT_FIELD, OWN_FIELDS, VECTOR_FIELD
from stillshape.pipelines.commands.tables import open_parquet, require_pyarrow

_MARK = b"stillshape", b"vectors"  # in the metadata of a file that we may replace
_GROUP_ROWS = 1024


def as_text(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class VectorTable:
    def __init__(self, target: Path, source: Path, lines: Lines) -> None:
        """Refuses, before any work, what could not be written at the end."""
        self._target, self._source, self._lines, self._arrow = target, source, lines, require_pyarrow()
        self._progress = target.with_name(f"{target.name}.partial")
        self._has_earlier = target.exists() and (not target.is_file() or target.stat().st_size > 0)
        if self._has_earlier and not (target.is_file() and _is_ours(target)):
            raise StillshapeError(f"{target} exists, and is not the output of `stillshape embed`. Give a new file.")
        self._is_from_parquet = source.is_file() and read_bytes(source, 4) == b"PAR1"
        self._columns = self._read_columns()

    @contextlib.contextmanager
    def results(self) -> Iterator[ResultFile]:
        """With what an earlier run had done, whether it ended or not."""
        if is_copy := self._has_earlier and not self._progress.exists():
            with replacing(self._progress, self._target) as file:
                self._copy_earlier(file)
        with open_results(self._progress, self._target if is_copy else None) as results:
            size = self._progress.stat().st_size
            try:
                yield results
            except StillshapeError:
                if self._progress.stat().st_size == (size if is_copy else 0):  # it holds nothing of its own
                    results.delete()
                raise
            results.delete()

    def write(self, records: Iterable[Record]) -> None:
        """One for each row, in order."""
        arrow, remaining = self._arrow, iter(records)
        kinds = arrow.int64(), arrow.string(), arrow.list_(arrow.float32()), arrow.int32(), arrow.string()
        own = arrow.schema(zip(OWN_FIELDS, kinds, strict=True))
        names = [*(f"input.{name}" if name in OWN_FIELDS else name for name in self._columns.names)]
        copied = [field.with_name(name) for field, name in zip(self._columns, names, strict=True)]
        schema = arrow.schema([*copied, *own], {**(self._columns.metadata or {}), _MARK[0]: _MARK[1]})
        with replacing(self._target, self._progress) as file, arrow.parquet.ParquetWriter(file, schema) as writer:
            for rows in self._rows():
                batch = [_with_array(record) for record in itertools.islice(remaining, len(rows))]
                added = arrow.RecordBatch.from_pylist(batch, own)
                writer.write_batch(arrow.RecordBatch.from_arrays([*rows.columns, *added.columns], schema=schema))

    def _rows(self) -> Iterator[Any]:
        """A Parquet file's columns keep their types."""
        if self._is_from_parquet:
            with open_parquet(self._source, self._source) as file:
                yield from file.iter_batches(_GROUP_ROWS, use_threads=False)
        else:
            kind = self._arrow.struct(self._columns)
            for rows in _in_groups(self._lines()):
                yield self._arrow.RecordBatch.from_struct_array(self._arrow.array(rows, kind))

    def _read_columns(self) -> Any:
        arrow, columns = self._arrow, self._arrow.schema([])
        if self._is_from_parquet:
            with open_parquet(self._source, self._source) as file:
                return file.schema_arrow
        try:
            for rows in _in_groups(self._lines()):
                found = arrow.schema(arrow.array(rows).type)
                columns = arrow.unify_schemas([columns, found], promote_options="permissive")
            arrow.parquet.ParquetWriter(arrow.BufferOutputStream(), columns).close()
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise StillshapeError(
                f"The fields of {self._source} do not make columns of one type each ({error}). "
                f"Give --output {self._target.with_suffix('.jsonl')}."
            ) from None
        return columns

    def _copy_earlier(self, file: BinaryIO) -> None:
        with open_parquet(self._target, self._target) as earlier:
            for batch in earlier.iter_batches(_GROUP_ROWS, columns=list(OWN_FIELDS), use_threads=False):
                vectors = batch[VECTOR_FIELD].to_numpy(zero_copy_only=False)
                for record, vector in zip(
                    batch.select(["line", "fingerprint", CUT_FIELD]).to_pylist(), vectors, strict=True
                ):
                    if vector is not None:
                        file.write(json.dumps(record | {VECTOR_FIELD: as_text(vector)}).encode() + b"\n")


def _is_ours(path: Path) -> bool:
    if read_bytes(path, 4) != b"PAR1":
        return False
    with open_parquet(path, path) as file:
        schema = file.schema_arrow
    return _MARK in (schema.metadata or {}).items() and tuple(schema.names[-len(OWN_FIELDS) :]) == OWN_FIELDS


def _in_groups(lines: Iterator[Line]) -> Iterator[list[Record]]:
    while rows := list(map(_fields, itertools.islice(lines, _GROUP_ROWS))):
        yield rows


def _fields(line: Line) -> Record:
    try:
        return parse_line(line.content)
    except StillshapeError:  # its record has the error
        return {}


def _with_array(record: Record) -> Record:
    text = record.get(VECTOR_FIELD)
    return record | {VECTOR_FIELD: np.frombuffer(base64.b64decode(text), "<f4")} if text else record
