"""A rewritten ONNX export on each engine, against optimum's own runtime on the original.

Usage: python -m benchmarks.portable [--model ID] [--engines onnxruntime,openvino,deepsparse]
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import stillshape
from benchmarks import machine
from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import Contender
from benchmarks.models import checkpoint
from benchmarks.peers.optimum import REQUIREMENTS
from benchmarks.report import table
from benchmarks.timing import Workload, fastest, race, ratio

SEQUENCE_LENGTH = 128


class StaticWorkload(Workload):
    @property
    def sequence_length(self) -> int:
        return SEQUENCE_LENGTH


def contenders(model: str, engines: list[str]) -> list[Contender]:
    source, python = checkpoint(model), environment("optimum", REQUIREMENTS)
    export = [python.with_name("optimum-cli"), "export", "onnx", "--task", "text-generation-with-past"]
    home = CACHE / "optimum" / "models" / source.key
    exported = built(home / "float32", lambda target: run(*export, "--model", source.path, target))
    static = stillshape.rewrite(exported, home / "static", SEQUENCE_LENGTH)
    original = max(exported.iterdir(), key=lambda file: file.stat().st_size)
    theirs = [
        Contender("optimum", "float32" + note, python, "run_optimum.py", exported, original, {"use_io_binding": bound})
        for note, bound in (("", False), (", IO binding", True))
    ]
    ours = Path(sys.executable), "run_stillshape.py", static, static / "weights.bin"
    return theirs + [
        Contender("Stillshape", f"{engine} {precision}", *ours, {"engine_type": engine, "precision": precision})
        for engine in engines
        for precision in ("float32", "int8")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--engines", default="onnxruntime,openvino,deepsparse")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    entrants = contenders(arguments.model, arguments.engines.split(","))
    rows = race(entrants, StaticWorkload(prompt_tokens=64, new_tokens=64), arguments.threads, arguments.rounds)
    peer = fastest([row for row in rows if row["runtime"] == "optimum"], "decode")
    leads = {row["label"]: ratio(row["decode"], peer["decode"]) for row in rows}
    cells = [
        [row["label"], f"{median(row['prefill']):.0f}", f"{median(row['decode']):.1f}", f"{leads[row['label']]:.2f}"]
        for row in rows
    ]
    heading = f"{arguments.model}. {machine.conditions(arguments.threads, arguments.rounds)}"
    results = table(["", "Prefill, tokens/s", "Decode, tokens/s", "Decode, times optimum's"], cells)
    print(f"{heading}\n\n{results}")


if __name__ == "__main__":
    main()
