"""The Windows wheel under Wine against this install, after `make wheel-windows`: python -m benchmarks.windows"""

import argparse
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import machine, ours, report
from benchmarks.models import DRAFT_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.timing import race, ratio
from stillshape.resources import usable_cores
from tests.windows import wine


def write_launcher(path: Path) -> Path:
    """Under Wine, Python can write only to a pipe. Linux's own Python settings are of no use to it."""
    python = shlex.quote(str(wine.PYTHON / "python.exe"))
    path.write_text(f'#!/bin/bash\nunset PYTHONPATH\nexec wine {python} "$@" 2> >(cat >&2)\n')
    path.chmod(0o755)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds, threads = parser.parse_args().rounds, usable_cores()
    wine.set_up()
    linux = ours.contender(checkpoint(DRAFT_MODEL), "int8")
    with tempfile.TemporaryDirectory() as folder:
        python = write_launcher(Path(folder, "python"))
        windows = replace(linux, variant="under Wine", python=python, environment=wine.VARIABLES)
        own, native = race([windows, linux], STANDARD, threads, rounds)
    cells = [
        [
            speed.capitalize(),
            *(f"{median(row[speed]):.0f}" for row in (own, native)),
            f"{ratio(own[speed], native[speed]):.2f} x",
        ]
        for speed in report.SPEEDS
    ]
    print(f"{DRAFT_MODEL} in int8, with {threads} threads on {machine.cpu()}, rounds: {rounds}.\n")
    print(report.table(["Tokens a second", "Under Wine", "Linux", "Ratio"], cells))


if __name__ == "__main__":
    main()
