"""`stillshape generate --input --output`."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from stillshape.console import notice, track
from stillshape.errors import StillshapeError
from stillshape.pipelines.commands.batch_files import Fingerprinter, answer_lines, beginnings
from stillshape.pipelines.commands.batch_lines import BatchSettings, Line, check_fields, open_lines
from stillshape.pipelines.commands.batch_results import Fingerprints, Record, ResultFile, open_results
from stillshape.pipelines.opening.loaded_model import LoadedModel

_SECONDS_BETWEEN_NOTICES = 10  # in a log, where there is no progress bar
_NOT_JSON = (".csv", ".tsv", ".parquet", ".xlsx")


def run_batch(source: Path, target: Path, load: Callable[[], LoadedModel], settings: BatchSettings) -> None:
    with open_lines(source, settings.template) as (lines, template):
        settings = settings._replace(template=template)
        if target.exists() and target.samefile(source):
            raise StillshapeError("--input and --output are the same file.")
        if is_new := not (target.is_file() and target.stat().st_size):
            if target.suffix.lower() in _NOT_JSON:
                raise StillshapeError(f"The results are JSON Lines. Give --output {target.with_suffix('.jsonl')}.")
            _check(source, lines(), settings)
        with open_results(target) as results, contextlib.closing(load()) as model:
            fingerprinter = Fingerprinter(model, settings)
            fingerprints = fingerprinter.of_all(lines())
            is_done = results.resume(fingerprints, beginnings(lines(), settings))
            done, total = int(is_done.sum()), len(is_done)
            if not is_new:
                _check(source, itertools.compress(lines(), ~is_done), settings)
            if done:
                notice(f"resuming: {done} of {total} lines are done")
            left = itertools.compress(_unchanged(source, lines(), fingerprinter, fingerprints), ~is_done)
            failed, speed = _record_all(
                source, answer_lines(model, left, settings), results, range(done + 1, total + 1)
            )
            results.sort()
    notice(f"{total - failed} of {total} lines are answered in {target}{speed}")
    if failed:
        raise StillshapeError(f"{failed} of the lines failed. Correct them and run this again: only they will be run.")


def _record_all(source: Path, records: Iterator[Record], results: ResultFile, counts: range) -> tuple[int, str]:
    """How many failed, and the speed in words."""
    failed = tokens = 0
    began = noticed = time.perf_counter()
    for count, record in zip(track(counts, "Generating"), records, strict=True):
        results.add(record)
        if "error" in record:
            failed += 1
            notice(f"{source}, line {record['line']}: {record['error']}")
        else:
            tokens += len(record["generation"]["token_ids"])
        if not sys.stderr.isatty() and time.perf_counter() - noticed > _SECONDS_BETWEEN_NOTICES:
            noticed = time.perf_counter()
            notice(f"{count} of {counts.stop - 1} lines")
    return failed, f", at {tokens / (time.perf_counter() - began):.1f} new tokens/s" if tokens else ""


def _unchanged(
    source: Path, lines: Iterable[Line], fingerprinter: Fingerprinter, known: Fingerprints
) -> Iterator[Line]:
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
