"""Stillshape beside its peers: python -m benchmarks.compare [STEP ...]

With no step, every scenario runs and then the report is written. Peers are installed and models converted on first use.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, quality, report
from benchmarks.cache import CACHE, BenchmarkError, say
from benchmarks.peers import PEERS, llama_cpp
from benchmarks.scenarios import SCENARIOS
from benchmarks.scenarios.setting import Setting
from stillshape import StillshapeError
from stillshape.resources import usable_cores

RESULTS = CACHE / "results"
PRECISIONS = ("int8", "int4")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _peers(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(dict.fromkeys(text.split(",")))
    if unknown := set(names) - set(PEERS):
        raise argparse.ArgumentTypeError(f"unknown peer {min(unknown)!r}; choose from {', '.join(PEERS)}, or none")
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


def _saves(arguments: argparse.Namespace) -> bool:
    """A ratio against other peers must not pass for one against the usual ones."""
    return arguments.peers is None and not arguments.llama_cpp and not arguments.prepare


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    steps = {name: scenario.summary for name, scenario in SCENARIOS.items()}
    steps["report"] = "write the saved results into docs/benchmarks.md"
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog="steps:\n" + "\n".join(f"  {name:<13}{summary}" for name, summary in steps.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="STEP")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: both")
    parser.add_argument("--peers", type=_peers, help=f"none, or some of {','.join(PEERS)}; such a run is not saved")
    parser.add_argument(
        "--llama-cpp",
        type=_build,
        action="append",
        default=[],
        metavar="'FOLDER [FLAG ...]'",
        help="also race this build of llama.cpp or of a fork; may be repeated; such a run is not saved",
    )
    parser.add_argument("--baseline", type=_python, metavar="PYTHON", help="another Stillshape for the kernels step")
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
            "avx2": None if "avx2" in machine.vector_features() else "this CPU has no AVX2",
            "footprint": None if sys.platform == "linux" else "it needs Linux",
            "large": None if sys.platform == "linux" else "it needs Linux",
            "report": None if _saves(arguments) else "this run saves nothing",
        }
        for step, reason in missing.items():
            if reason:
                say(f"skipping {step}: {reason}")
        arguments.steps = [step for step in steps if not missing.get(step)]
    return arguments


def run_scenario(name: str, precision: str, arguments: argparse.Namespace) -> None:
    scenario = SCENARIOS[name]
    peers = tuple(PEERS) if arguments.peers is None else arguments.peers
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
        return
    start = time.monotonic()
    result = {"cpu": machine.cpu(), "threads": setting.threads, "rounds": rounds} | scenario.measure(
        contenders, setting
    )
    say(f"{name} {precision} took {time.monotonic() - start:.0f} s")
    print(report.section(name, {precision: result}), flush=True)
    if _saves(arguments):
        RESULTS.mkdir(parents=True, exist_ok=True)
        (RESULTS / f"{name}-{precision}.json").write_text(json.dumps(result, indent=1))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    try:
        for step in arguments.steps:
            if step == "report":
                report.write(RESULTS)
                continue
            for precision in [arguments.precision] if arguments.precision else PRECISIONS:
                run_scenario(step, precision, arguments)
    except (BenchmarkError, StillshapeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
