"""The Windows wheel under Wine against this install, after `make wheel-windows`: python -m benchmarks.windows"""

import argparse
import shlex
import sys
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

# Under Wine, Python can write only to a pipe. Linux's own Python settings are of no use to it.
_UNDER_WINE = f"""#!/bin/bash
unset PYTHONPATH
exec wine {shlex.quote(str(wine.PYTHON / "python.exe"))} "$@" 2> >(cat >&2)
"""
# Linux may map the weights in pages of 2 MB. Wine maps them in pages of 4 kB.
_WITH_SMALL_PAGES = f"""#!{sys.executable}
import ctypes, os, sys
PR_SET_THP_DISABLE = 41
assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def write_program(path: Path, text: str) -> Path:
    path.write_text(text)
    path.chmod(0o755)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds, threads = parser.parse_args().rounds, usable_cores()
    wine.set_up()
    linux = ours.contender(checkpoint(DRAFT_MODEL), "int8")
    with tempfile.TemporaryDirectory() as folder:
        python = write_program(Path(folder, "wine"), _UNDER_WINE)
        windows = replace(linux, variant="under Wine", python=python, environment=wine.VARIABLES)
        small = replace(
            linux, variant="with small pages", python=write_program(Path(folder, "small"), _WITH_SMALL_PAGES)
        )
        own, *others = race([windows, linux, small], STANDARD, threads, rounds)
    cells = [
        [
            speed.capitalize(),
            f"{median(own[speed]):.0f}",
            *(f"{median(row[speed]):.0f} ({ratio(own[speed], row[speed]):.2f} x)" for row in others),
        ]
        for speed in report.SPEEDS
    ]
    print(f"{DRAFT_MODEL} in int8. {machine.conditions(threads, rounds)}\n")
    print(report.table(["Tokens a second", "Under Wine", "Linux, and Wine over it", "The same with 4 kB pages"], cells))


if __name__ == "__main__":
    main()
