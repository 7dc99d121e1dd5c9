"""`stillshape generate --input --output`."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

from stillshape.console import notice, track
from stillshape.errors import StillshapeError
from stillshape.pipelines.commands.batch_files import answer_lines, beginnings, fingerprints, first_fingerprints
from stillshape.pipelines.commands.batch_lines import BatchSettings, Line, check_fields, read_lines
from stillshape.pipelines.commands.batch_results import open_results
from stillshape.pipelines.opening.loaded_model import LoadedModel

_SECONDS_BETWEEN_NOTICES = 10  # in a log, where there is no progress bar


def run_batch(source: Path, target: Path, load: Callable[[], LoadedModel], settings: BatchSettings) -> None:
    lines = read_lines(source)
    if target.exists() and target.samefile(source):
        raise StillshapeError("--input and --output are the same file.")
    is_new = not (target.is_file() and target.stat().st_size)
    if is_new:
        _check(source, lines, settings)
    with open_results(target) as results, contextlib.closing(load()) as model:
        own, earlier = fingerprints(model, lines, settings), first_fingerprints(model, lines, settings)
        done = results.resume(own, earlier, beginnings(lines, settings))
        left = [line for line in lines if line.number not in done]
        if not is_new:
            _check(source, left, settings)
        if done:
            notice(f"resuming: {len(done)} of {len(lines)} lines are done")
        failed = tokens = 0
        began = noticed = time.perf_counter()
        counts = track(range(len(done) + 1, len(lines) + 1), "Generating")
        for count, record in zip(counts, answer_lines(model, left, settings), strict=True):
            results.add(record)
            if "error" in record:
                failed += 1
                notice(f"{source}, line {record['line']}: {record['error']}")
            else:
                tokens += len(record["generation"]["token_ids"])
            if not sys.stderr.isatty() and time.perf_counter() - noticed > _SECONDS_BETWEEN_NOTICES:
                noticed = time.perf_counter()
                notice(f"{count} of {len(lines)} lines")
        speed = f", at {tokens / (time.perf_counter() - began):.1f} new tokens/s" if tokens else ""
        results.sort()
    notice(f"{len(lines) - failed} of {len(lines)} lines are answered in {target}{speed}")
    if failed:
        raise StillshapeError(f"{failed} of the lines failed. Correct them and run this again: only they will be run.")


def _check(source: Path, lines: list[Line], settings: BatchSettings) -> None:
    if ignored := check_fields(source, lines, settings):
        notice(f'{", ".join(ignored)} in {source}: taken as data, and only copied. Options go under "options".')
