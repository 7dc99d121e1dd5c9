"""What zeros buy in speed: python -m benchmarks.sparsity

Two comparisons on random weights: a Llama against our own dense formats, and a stack of matrices against DeepSparse.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import stillshape
from benchmarks import machine, ours, report, sparse_stack
from benchmarks.cache import CACHE, built
from benchmarks.random_models import llama_config, write_weights
from benchmarks.timing import Workload, race, ratio
from stillshape.pipelines.engines.native import kernel_name
from stillshape.resources import usable_cores

FORMATS = ("int8", 0), ("int8", 0.5), ("int8", 0.7), ("int4", 0), ("int4", "2:4"), ("int4", 0.7)  # and their zeros


def llama(precision: str, zeros: float | str) -> Path:
    def export(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as source:
            write_weights(llama_config(layers=16, hidden=2048, inner=5632, kv_heads=4), Path(source), zeros)
            stillshape.export(source, target, precision=precision, measure=False)

    return built(CACHE / "sparsity" / f"llama-{precision}-{zeros}", export)


def _label(precision: str, zeros: float | str) -> str:
    return f"{precision}, {zeros}" if isinstance(zeros, str) else f"{precision}, {zeros:.0%} zeros"


def llama_table(threads: int, rounds: int) -> str:
    entrants = [ours.of_folder(llama(precision, zeros), _label(precision, zeros)) for precision, zeros in FORMATS]
    rows = dict(zip(FORMATS, race(entrants, Workload(128, 32), threads, rounds), strict=True))
    cells = []
    for (precision, zeros), row in rows.items():
        prefill, decode = (ratio(row[speed], rows[precision, 0][speed]) for speed in ("prefill", "decode"))
        speeds = f"{median(row['prefill']):.0f} ({prefill:.2f} x)", f"{median(row['decode']):.1f} ({decode:.2f} x)"
        cells.append([_label(precision, zeros), f"{row['bytes_per_token'] / 1e6:.0f} MB", *speeds])
    return report.table(["Llama", "Read for a token", "Prefill, tokens/s", "Decode, tokens/s"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds, threads = parser.parse_args().rounds, usable_cores()
    stack = sparse_stack.table(threads, rounds)  # first, since it fails at once without DeepSparse
    heading = f"{machine.conditions(threads, rounds)} Kernels: {kernel_name()}."
    print(f"{heading}\n\n{llama_table(threads, rounds)}\n\n{stack}")


if __name__ == "__main__":
    main()
