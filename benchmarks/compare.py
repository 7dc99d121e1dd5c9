"""Stillshape beside its peers: python -m benchmarks.compare [STEP ...]

With no step, every scenario runs. Peers are installed and models converted on first use.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, quality, report
from benchmarks.cache import BenchmarkError, say
from benchmarks.peers import NAMES, llama_cpp
from benchmarks.scenarios import SCENARIOS
from benchmarks.scenarios.setting import PRECISIONS, Setting
from benchmarks.timing import Result
from stillshape import StillshapeError
from stillshape.resources import usable_cores


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _peers(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(dict.fromkeys(text.split(",")))
    if unknown := set(names) - set(NAMES):
        raise argparse.ArgumentTypeError(f"unknown peer {min(unknown)!r}; choose from {', '.join(NAMES)}, or none")
    return names


def _build(text: str) -> llama_cpp.Build:
    try:
        return llama_cpp.find_build(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _python(text: str) -> Path:
    if not (found := shutil.which(Path(text).expanduser())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return Path(found).absolute()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    steps = {name: scenario.summary for name, scenario in SCENARIOS.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="steps:\n" + "\n".join(f"  {name:<13}{summary}" for name, summary in steps.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="STEP")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: both. The headline has its own")
    parser.add_argument("--peers", type=_peers, help=f"none, or some of {','.join(NAMES)}")
    parser.add_argument(
        "--llama-cpp",
        type=_build,
        action="append",
        default=[],
        metavar="'FOLDER [FLAG ...]'",
        help="also race this build of llama.cpp or of a fork; may be repeated",
    )
    parser.add_argument("--baseline", type=_python, metavar="PYTHON", help="another Stillshape for the kernels step")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draws the headline there")
    parser.add_argument("--rounds", type=_positive, help="default: the scenario's own")
    parser.add_argument("--threads", type=_positive, default=usable_cores())
    parser.add_argument("--prepare", action="store_true", help="install, convert and tune, and measure nothing")
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT, help="WikiText-2's test set, for KL")
    parser.add_argument("--humaneval", type=Path, default=quality.DEFAULT_TEXT.with_name("humaneval.jsonl"))
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.steps) - set(steps):
        parser.error(f"unknown step {min(unknown)!r}; choose from {', '.join(steps)}")
    if not arguments.steps:
        missing = {
            "quality": None if arguments.text.is_file() else "it needs --text",
            "speculation": None if arguments.humaneval.is_file() else "it needs --humaneval",
            "footprint": None if sys.platform == "linux" else "it needs Linux",
            "large": None if sys.platform == "linux" else "it needs Linux",
        }
        for step, reason in missing.items():
            if reason:
                say(f"skipping {step}: {reason}")
        arguments.steps = [step for step in steps if not missing.get(step)]
    return arguments


def run_scenario(name: str, precision: str, arguments: argparse.Namespace) -> Result:
    scenario = SCENARIOS[name]
    peers = NAMES if arguments.peers is None else arguments.peers
    rounds = arguments.rounds or scenario.rounds
    setting = Setting(
        precision,
        peers,
        arguments.threads,
        rounds,
        arguments.text,
        arguments.humaneval,
        tuple(arguments.llama_cpp),
        arguments.baseline,
    )
    contenders = scenario.contenders(setting)
    if arguments.prepare:
        return {}
    start = time.monotonic()
    result = {"cpu": machine.cpu(), "threads": setting.threads, "rounds": rounds} | scenario.measure(
        contenders, setting
    )
    say(f"{name} {precision} took {time.monotonic() - start:.0f} s")
    return result


def run_step(name: str, arguments: argparse.Namespace) -> None:
    precisions = SCENARIOS[name].precisions
    if arguments.precision in precisions:
        precisions = (arguments.precision,)
    results = {precision: run_scenario(name, precision, arguments) for precision in precisions}
    if arguments.prepare:
        return
    print(report.section(name, results), flush=True)
    if arguments.chart and name == "headline":
        from benchmarks.chart import draw

        draw(results, arguments.chart)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    try:
        for step in arguments.steps:
            run_step(step, arguments)
    except (BenchmarkError, StillshapeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
