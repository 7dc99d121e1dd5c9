"""`stillshape generate --input --output`."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

from stillshape.console import notice, track
from stillshape.errors import StillshapeError
from stillshape.pipelines.commands.batch_files import answer_lines, fingerprints, fingerprints_by_name
from stillshape.pipelines.commands.batch_lines import read_lines
from stillshape.pipelines.commands.batch_results import open_results
from stillshape.pipelines.opening.loaded_model import LoadedModel

_SECONDS_BETWEEN_NOTICES = 10  # in a log, where there is no progress bar


def run_batch(source: Path, target: Path, load: Callable[[], LoadedModel], as_chat: bool) -> None:
    lines = read_lines(source)
    if target.exists() and target.samefile(source):
        raise StillshapeError("--input and --output are the same file.")
    with open_results(target) as results, contextlib.closing(load()) as model:
        done = results.resume(
            fingerprints(model, lines, as_chat), {} if as_chat else fingerprints_by_name(model, lines)
        )
        if done:
            notice(f"resuming: {len(done)} of {len(lines)} lines are done")
        if results.matched_by_name:
            notice(f"{target} records its model by name only. If that name meant other weights, give a new file")
        left = [line for line in lines if line.number not in done]
        failed = tokens = 0
        began = noticed = time.perf_counter()
        counts = track(range(len(done) + 1, len(lines) + 1), "Generating")
        for count, record in zip(counts, answer_lines(model, left, as_chat), strict=True):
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
