"""Our Arm inner loops beside llama.cpp's, counted and not timed: python -m benchmarks.arm

qemu lists every instruction that one product executes, and llvm-mca schedules that list on a Neoverse core, with all
data in the first-level cache. It needs Debian's qemu-user, g++-aarch64-linux-gnu, clang-19 and llvm-19.
"""

import argparse
import functools
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import report
from benchmarks.cache import CACHE, CHECKOUT, built, run
from benchmarks.peers import llama_cpp

HERE, KERNELS = Path(__file__).parent, CHECKOUT / "kernels"
OUTPUTS, INPUTS = 32, 2048
COMPILERS = {"gcc": ["aarch64-linux-gnu-gcc"], "clang": ["clang-19", "--target=aarch64-linux-gnu"]}
FEATURES = {"neon_i8mm": "+dotprod+i8mm", "neon": "+dotprod"}
# Our encoding of each, and the shapes of llama.cpp's kernels with the dot product alone and with i8mm.
FORMATS = {
    "Q4_0": ("int4", "q4_0_{}_q8_0", "4x4", "4x8"),
    "Q4_K": ("q4_k", "q4_K_{}_q8_K", "8x4", "8x8"),
    "Q8_0": ("int8", "q8_0_{}_q8_0", "4x4", "4x8"),
}
_SIZES = [f"-DOUTPUTS={OUTPUTS}", f"-DINPUTS={INPUTS}", "-static"]


class Count(NamedTuple):
    """For each row, and each block of 16 outputs and 32 inputs."""

    instructions: float
    cycles: float


def count(program: Path, *arguments: str, rows: int, core: str) -> Count:
    listing = run("llvm-objdump-19", "-d", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm", program)
    # With no labels left, every jump goes to 0. llvm-mca would charge a call 100 cycles.
    listing = re.sub(r"0x\w+ <.*", "0", re.sub(r"\tbl(r?)\t", r"\tb\1\t", listing))
    text = {int(address, 16): line for address, line in re.findall(r"^ +(\w+):\s+(.*)", listing, re.MULTILINE)}
    log, source = program.with_suffix(".log"), program.with_suffix(".s")
    run(
        "qemu-aarch64",
        "-cpu",
        "max,sve=off",
        "-singlestep",
        "-d",
        "exec,nochain",
        "-D",
        log,
        program,
        *arguments,
        str(rows),
    )
    trace = re.findall(r"^Trace .*\[\w+/(\w+)/.*\] ?(.*)", log.read_text(), re.MULTILINE)
    marks = [index for index, (_, function) in enumerate(trace) if function == "mark"]
    executed = [text[int(address, 16)] for address, _ in trace[marks[0] + 1 : marks[-1]]]
    source.write_text("\n".join(executed) + "\n")
    quiet = "-instruction-info=0", "-resource-pressure=0"
    summary = run("llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1", *quiet, source)
    blocks = rows * OUTPUTS * INPUTS / (16 * 32)
    return Count(len(executed) / blocks, int(re.search(r"Total Cycles: +(\d+)", summary)[1]) / blocks)


def _flags(compiler: str, kernels: str) -> list[str]:
    return [*COMPILERS[compiler], "-O3", f"-march=armv8.2-a{FEATURES[kernels]}"]


def own_program(folder: Path, compiler: str, kernels: str) -> Path:
    """With the flags of CMakeLists.txt."""
    flags = ["-ffp-contract=off", "-fno-math-errno", *["-fno-schedule-insns"] * (compiler == "gcc"), *_SIZES]
    sources = HERE / "ours.c", KERNELS / "encodings.c", f'-DSET="isa/{kernels}.c"', "-I", KERNELS
    run(*_flags(compiler, kernels), *flags, *sources, "-lm", "-o", folder / "ours")
    return folder / "ours"


def peer_count(kernel: str, kernels: str, rows: int, core: str) -> Count:
    """With the better compiler for each figure."""
    ggml = llama_cpp.source_folder() / "ggml"

    def compile_kernels(compiler: str, target: Path) -> None:
        folders = (f"-I{ggml / each}" for each in ("include", "src", "src/ggml-cpu"))
        source = "-xc++", "-std=c++17", "-c", ggml / "src/ggml-cpu/arch/arm/repack.cpp"
        run(*_flags(compiler, kernels), "-DNDEBUG", "-ffunction-sections", *folders, *source, "-o", target)

    def measure(compiler: str, target: Path) -> None:
        library = built(target.parents[1] / "kernels.o", functools.partial(compile_kernels, compiler))
        sources = HERE / "peer.c", f"-DKERNEL={kernel}", library, "-Wl,--gc-sections"
        run(*_flags(compiler, kernels), *_SIZES, *sources, "-o", program := target.with_name("peer"))
        target.write_text(" ".join(map(str, count(program, rows=rows, core=core))))

    home = CACHE / "arm" / llama_cpp.VERSION / kernels
    saved = (built(home / each / f"{kernel}-{core}", functools.partial(measure, each)) for each in COMPILERS)
    return _least([Count(*map(float, file.read_text().split())) for file in saved])


def _least(counts: list[Count]) -> Count:
    return Count(*map(min, zip(*counts, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", choices=FEATURES, default="neon_i8mm")
    parser.add_argument(
        "--compiler", choices=COMPILERS, default="clang", help="ours. The cross-built wheels have Clang"
    )
    parser.add_argument("--core", default="neoverse-v2")
    arguments, table = parser.parse_args(), []
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        program = own_program(Path(folder), arguments.compiler, arguments.kernels)
        for name, (encoding, pattern, *shapes) in FORMATS.items():
            for rows, kind in (1, "gemv"), (64, "gemm"):
                own, usable = count(program, encoding, rows=rows, core=arguments.core), shapes
                if arguments.kernels == "neon":
                    usable = shapes[:1]
                kernels = (f"ggml_{kind}_{pattern.format(shape)}" for shape in usable)
                peer = _least([peer_count(each, arguments.kernels, rows, arguments.core) for each in kernels])
                cells = (f"{a:.1f} / {b:.1f} = {a / b:.2f}" for a, b in zip(own, peer, strict=True))
                table.append([name, str(rows), *cells])
    print(report.table(["Format", "Rows", "Instructions", f"Cycles on {arguments.core}"], table))


if __name__ == "__main__":
    main()
