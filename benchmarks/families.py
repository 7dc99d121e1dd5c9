"""A few layers of large mixtures, from one GGUF file, against llama.cpp: python -m benchmarks.families [MODEL ...]"""

import argparse

from benchmarks import machine, ours, report
from benchmarks.gguf_files import speed_cell
from benchmarks.peers import llama_cpp
from benchmarks.random_gguf import MODELS, random_gguf
from benchmarks.timing import Workload, race
from stillshape.resources import usable_cores

_NEW_TOKENS = 48
_FAILS_WITH_AMX = "glm-4.7-flash"  # llama.cpp then stops at an assertion of its scheduler, as it loads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 4096], help="in a prompt")
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the files")
    arguments, threads = parser.parse_args(), usable_cores()
    print(f"{machine.conditions(threads, arguments.rounds)}\n")
    print(report.table(["Layers of", "Prompt tokens", "Prefill", "Decode"], []))
    for name in arguments.models:
        file = random_gguf(name)
        contenders = [ours.of_file(file, "Q4_0"), *llama_cpp.every_build_on_file(file, name != _FAILS_WITH_AMX)]
        for tokens in arguments.tokens if arguments.rounds else ():
            own, *peers = race(contenders, Workload(tokens, _NEW_TOKENS), threads, arguments.rounds)
            cells = (speed_cell(own, peers, speed) for speed in ("prefill", "decode"))
            print(f"| {name} | {tokens:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
