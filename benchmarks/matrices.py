"""One row times a large matrix in each encoding, as in decoding: python -m benchmarks.matrices [ENCODING ...]

Each thread has a matrix of its own, far larger than the processor's cache. Ratios are to the first encoding.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np

from benchmarks import machine, report
from benchmarks.timing import ratio
from stillshape import kernel_library
from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.resources import usable_cores

OUTPUTS, INPUTS = 65536, 4096
_X, _ONES = np.random.default_rng(0).standard_normal((1, INPUTS), np.float32), np.ones(INPUTS, np.float32)


def multiply(name: str, weights: np.ndarray) -> None:
    y = np.empty(OUTPUTS, np.float32)
    matrix = OUTPUTS, weights, name.encode(), _ONES
    kernel_library.functions().stillshape_multiply(_X, 1, INPUTS, *matrix, y.ctypes.data, OUTPUTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["table4", "compact_int4", "int4", "two_of_four"])
    parser.add_argument("--rounds", type=int, default=41)
    arguments, threads = parser.parse_args(), usable_cores()
    sizes = {name: ENCODINGS[name].matrix_bytes(OUTPUTS, INPUTS) for name in arguments.names}
    # Speed does not depend on the codes, and this byte makes an ordinary scale of every kind.
    matrices = [np.full(max(sizes.values()), 0x3C, np.uint8) for _ in range(threads)]
    speeds: dict[str, list[float]] = {name: [] for name in sizes}
    with ThreadPoolExecutor(threads) as pool:
        for name in arguments.rounds * [*sizes]:
            started = time.perf_counter()
            list(pool.map(partial(multiply, name), matrices))
            speeds[name].append(threads / (time.perf_counter() - started))
    first, rows = speeds[arguments.names[0]], []
    for name, size in sizes.items():
        bits, read = 8 * size / (OUTPUTS * INPUTS), size * median(speeds[name]) / 1e9
        rows.append([name, f"{bits:.2f}", f"{read:.1f}", f"{ratio(speeds[name], first):.2f} x"])
    print(f"{machine.conditions(threads)}\n")
    print(report.table(["Encoding", "Bits a weight", "GB/s", "Speed"], rows))


if __name__ == "__main__":
    main()
