"""Export time, and the folders' speed, beside another release's: python -m benchmarks.conversion BASELINE_PYTHON

Each export is the whole command, with its imports. Both releases' folders then decode on this checkout's kernels.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import machine, ours, quality, report
from benchmarks.cache import CACHE, run, say
from benchmarks.models import HEADLINE_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.targets import ratio
from benchmarks.timing import race
from stillshape.resources import usable_cores


def time_export(python: Path, source: Path, out: Path, flags: list[str]) -> float:
    shutil.rmtree(out, ignore_errors=True)
    began = time.perf_counter()
    run(python, "-m", "stillshape", "export", source, out, *flags)
    say(f"{out.name:<24}{(seconds := time.perf_counter() - began):7.2f} s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="a Python in which the other release is installed")
    parser.add_argument("--model", default=HEADLINE_MODEL)
    parser.add_argument("--calibration", type=Path, default=quality.DEFAULT_CALIBRATION)
    parser.add_argument("--rounds", type=int, default=5, help="calibration is timed once, and decoding thrice as often")
    parser.add_argument("--no-calibration", action="store_true")
    arguments = parser.parse_args()
    source, pythons = (
        checkpoint(arguments.model).path,
        {"baseline": arguments.baseline.absolute(), "ours": Path(sys.executable)},
    )
    kinds = {precision: (["--precision", precision], arguments.rounds) for precision in ("int8", "int4")}
    if not arguments.no_calibration:
        kinds["calibrated"] = ["--calibration", str(arguments.calibration.absolute())], 1
    CACHE.mkdir(parents=True, exist_ok=True)
    cells = []
    with tempfile.TemporaryDirectory(dir=CACHE) as home:
        for kind, (flags, rounds) in kinds.items():
            folders = {name: Path(home, f"{kind}, {name}") for name in pythons}
            times = [
                [time_export(pythons[name], source, folders[name], flags) for name in pythons] for _ in range(rounds)
            ]
            theirs, own = map(list, zip(*times, strict=True))
            contenders = [ours.of_folder(folder, folder.name) for folder in folders.values()]
            old, new = race(contenders, STANDARD, usable_cores(), 3 * arguments.rounds)
            speeds = [f"{ratio(new[speed], old[speed]):.2f} x" for speed in ("decode", "prefill")]
            cells.append(
                [kind, f"{median(theirs):.1f} s", f"{median(own):.1f} s", f"{ratio(theirs, own):.2f} x", *speeds]
            )
    print(f"{arguments.model}, with {usable_cores()} threads on {machine.cpu()}.\n")
    print(report.table(["Export", "Baseline", "Ours", "As fast", "Decode", "Prefill"], cells))


if __name__ == "__main__":
    main()
