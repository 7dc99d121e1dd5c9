"""What paging costs: decode from the pool, against a version that had no page table.

python -m benchmarks.paging BASELINE_PYTHON
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import stillshape
from benchmarks.cache import child_environment
from benchmarks.contender import WORKERS
from benchmarks.models import HEADLINE_MODEL


def turn(worker: "subprocess.Popen[str]", slots: int) -> float:
    assert worker.stdin and worker.stdout
    print(slots, file=worker.stdin, flush=True)
    return float(json.loads(worker.stdout.readline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--context", type=int, default=1500)
    parser.add_argument("--turns", type=int, default=101)
    parser.add_argument("--scattered", action="store_true", help="no two pages of a sequence are neighbours")
    arguments = parser.parse_args()
    folder = stillshape.inspect(HEADLINE_MODEL, precision=arguments.precision)["path"]
    with ExitStack() as stack:
        command = [
            WORKERS / "run_decode_steps.py",
            folder,
            str(arguments.context),
            "scattered" if arguments.scattered else "",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": child_environment()}
        workers = [
            stack.enter_context(subprocess.Popen([each, *command], **pipes))
            for each in (sys.executable, arguments.baseline)
        ]
        for slots in 1, 4:
            ratios = []
            for number in range(arguments.turns):
                seconds = {worker: turn(worker, slots) for worker in workers[:: 1 if number % 2 else -1]}
                ratios.append(seconds[workers[1]] / seconds[workers[0]])
            print(f"{slots} at {arguments.context} tokens: paged decode runs at {median(ratios):.3f} x", flush=True)


if __name__ == "__main__":
    main()
