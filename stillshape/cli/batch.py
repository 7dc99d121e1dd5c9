"""`--input` and `--output`, of `stillshape generate` and `stillshape embed`."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from stillshape.arrays import Array
from stillshape.console import notice, track
from stillshape.errors import StillshapeError
from stillshape.pipelines.commands import batch_files, batch_vectors
from stillshape.pipelines.commands.batch_files import LineDigests
from stillshape.pipelines.commands.batch_lines import BatchSettings, Line, check_fields, open_lines
from stillshape.pipelines.commands.batch_results import Fingerprints, Record, ResultFile, open_results
from stillshape.pipelines.commands.batch_vectors import EmbeddingSettings
from stillshape.pipelines.commands.vector_tables import VectorTable, as_text
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder
from stillshape.pipelines.opening.loaded_model import LoadedModel

_SECONDS_BETWEEN_NOTICES = 10  # in a log, where there is no progress bar
_PARQUET, _JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_NOT_JSON = (".csv", ".tsv", ".parquet", ".xlsx")


def run_batch(source: Path, target: Path, load: Callable[[], LoadedModel], settings: BatchSettings) -> None:
    with open_lines(source, settings.template) as (lines, template):
        settings = settings._replace(template=template)
        if is_new := _is_new(source, target):
            if target.suffix.lower() in _NOT_JSON:
                raise StillshapeError(f"The results are JSON Lines. Give --output {target.with_suffix('.jsonl')}.")
            _check(source, lines(), settings)
        with open_results(target) as results, contextlib.closing(load()) as model:
            fingerprinter = batch_files.Fingerprinter(model, settings)
            fingerprints = fingerprinter.of_all(lines())
            is_done = results.resume(fingerprints, batch_files.beginnings(lines(), settings), batch_files.is_answer)
            if not is_new:
                _check(source, itertools.compress(lines(), ~is_done), settings)
            left = itertools.compress(_unchanged(source, lines(), fingerprinter, fingerprints), ~is_done)
            records = batch_files.answer_lines(model, left, settings)
            tally = _record_all(
                source, records, results, is_done, "Generating", lambda record: len(record["generation"]["token_ids"])
            )
            results.sort()
    speed = f", at {tally.new_tokens / tally.seconds:.1f} new tokens/s" if tally.new_tokens else ""
    _conclude(tally.failed, len(is_done), f"answered in {target}{speed}")


def run_embedding(source: Path, target: Path, load: Callable[[], LoadedEncoder], settings: EmbeddingSettings) -> None:
    with open_lines(source, settings.template) as (lines, template):
        settings, suffix = settings._replace(template=template), target.suffix.lower()
        if _is_new(source, target) and suffix not in (*_PARQUET, *_JSON_LINES):
            raise StillshapeError(
                f"Vectors are written as Parquet or as JSON Lines. Give --output {target.stem}.parquet or .jsonl."
            )
        table = VectorTable(target, source, lines) if suffix in _PARQUET else None
        with table.results() if table else open_results(target) as results, contextlib.closing(load()) as model:
            fingerprinter = batch_vectors.fingerprinter(model, settings)
            fingerprints = fingerprinter.of_all(lines())
            is_current = functools.partial(batch_vectors.is_current, model, settings)
            is_done = results.resume(fingerprints, batch_vectors.beginnings(lines()), is_current)
            left = itertools.compress(_unchanged(source, lines(), fingerprinter, fingerprints), ~is_done)
            records = batch_vectors.embed_lines(model, left, settings, as_text if table else batch_vectors.as_numbers)
            tally = _record_all(source, records, results, is_done, "Embedding")
            if table:  # its rows are read again as it is written, so they are checked again
                checked = _unchanged(source, lines(), fingerprinter, fingerprints)
                table.write(record for record, _ in zip(results.in_order(), checked, strict=True))
            else:
                results.sort()
    _conclude(tally.failed, len(is_done), f"embedded in {target}")


def _is_new(source: Path, target: Path) -> bool:
    if target.exists() and target.samefile(source):
        raise StillshapeError("--input and --output are the same file.")
    return not (target.is_file() and target.stat().st_size)


class _Tally(NamedTuple):
    failed: int
    new_tokens: int
    seconds: float


def _record_all(
    source: Path,
    records: Iterator[Record],
    results: ResultFile,
    is_done: Array,
    work: str,
    count_tokens: Callable[[Record], int] = lambda _: 0,
) -> _Tally:
    done, total = int(is_done.sum()), len(is_done)
    if done:
        notice(f"resuming: {done} of {total} lines are done")
    failed = tokens = 0
    began = noticed = time.perf_counter()
    for count, record in zip(track(range(done + 1, total + 1), work), records, strict=True):
        results.add(record)
        if "error" in record:
            failed += 1
            notice(f"{source}, line {record['line']}: {record['error']}")
        else:
            tokens += count_tokens(record)
        if not sys.stderr.isatty() and time.perf_counter() - noticed > _SECONDS_BETWEEN_NOTICES:
            noticed = time.perf_counter()
            notice(f"{count} of {total} lines")
    return _Tally(failed, tokens, time.perf_counter() - began)


def _conclude(failed: int, total: int, outcome: str) -> None:
    notice(f"{total - failed} of {total} lines are {outcome}")
    if failed:
        raise StillshapeError(f"{failed} of the lines failed. Correct them and run this again: only they will be run.")


def _unchanged(source: Path, lines: Iterable[Line], fingerprinter: LineDigests, known: Fingerprints) -> Iterator[Line]:
    """The file is read as the work goes on, and an answer must never be filed under another line's fingerprint."""
    for line, number, fingerprint in zip(itertools.chain(lines, [None]), known.numbers, known.own, strict=False):
        if line is None or (line.number, fingerprinter.of(line)) != (int(number), int(fingerprint)):
            raise StillshapeError(f"{source} changed while it was being run. Run this again to go on.")
        yield line


def _check(source: Path, lines: Iterable[Line], settings: BatchSettings) -> None:
    if settings.template:
        return
    if ignored := check_fields(source, lines, settings):
        notice(f'{", ".join(ignored)} in {source}: taken as data, and only copied. Options go under "options".')
