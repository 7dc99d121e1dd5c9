"""Other builds of the kernels: emulated, cross-compiled and sanitized."""

import hashlib
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from stillshape.graph_tools.fused.chain import INPUT_PORTS
from stillshape.publishing import locked
from stillshape.resources import usable_cores

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "kernels"
BUILDS = ROOT / "build" / "emulated"
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"]
BEYOND_AVX2 = ("avx_vnni", "avx512bw", "avx512", "avx512_vbmi2")
ARM_CORES = {"neon": "neoverse-n1", "neon_i8mm": "max,sve=off"}  # qemu's, whose best kernels these are
HOST_SOURCES, HOST = [Path(__file__).with_name("host.c")], ["-pthread", "-Wno-unused-result"]


def require_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def compile_kernels(target, *flags, compiler="cc", extra=(), without=(), instead=None):
    """The files in `without` are left out. Where they are instruction sets, the one named `instead` runs."""
    aliases = [f"-D{name}_kernels={instead}_kernels" for name in without]
    sources = [path for path in KERNELS.rglob("*.c") if path.stem not in without]
    command = [require_program(compiler), "-O1", "-ffp-contract=off", "-fvisibility=hidden", "-I", KERNELS, *flags]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(usable_cores()) as pool:

        def compile_one(source):
            made = Path(scratch, f"{source.parent.name}-{source.stem}.o")
            subprocess.run([*command, *aliases, "-c", source, "-o", made], check=True)
            return made

        subprocess.run([*command, *pool.map(compile_one, [*sources, *extra]), "-o", target, "-lm"], check=True)
    return target


def emulated_library():
    """The AVX-512 and VNNI paths compiled for AVX2. The other paths are left out, to build quickly.

    It takes most of a minute, so workers share one build, which is kept until a source or the compiler changes.
    """
    header, processor = (Path(__file__).with_name(name) for name in ("emulated_avx512.h", "emulated_processor.c"))
    inputs = [path.read_bytes() for path in (*sorted(KERNELS.rglob("*.[ch]")), header, processor, Path(__file__))]
    inputs.append(subprocess.check_output([require_program("cc"), "--version"]))
    library = BUILDS / f"{hashlib.sha256(b''.join(inputs)).hexdigest()[:20]}.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with locked(BUILDS):
        if not library.exists():
            for stale in BUILDS.iterdir():
                stale.unlink()
            flags = ["-shared", "-fPIC", *AVX2, "-Wno-psabi", "-include", header, "-DUNROLL="]
            others = {"extra": [processor], "without": ("avx2", "portable", "processor"), "instead": "avx512"}
            compile_kernels(BUILDS / "partial", *flags, **others).rename(library)
    return library


def host_command(folder, kind):
    """A program that runs one operator: on Arm under qemu, or here under ThreadSanitizer."""
    if kind == "arm":
        flags = [*HOST, "-O3", "-fno-schedule-insns", "-static", "-march=armv8.2-a+dotprod+i8mm"]
        others = {"without": ["portable"], "instead": "neon", "compiler": "aarch64-linux-gnu-gcc"}
        return [require_program("qemu-aarch64"), compile_kernels(folder / "host", *flags, extra=HOST_SOURCES, **others)]
    vector = ("avx2", *BEYOND_AVX2)
    flags = [*HOST, "-fsanitize=thread", "-DUNROLL="]
    # Without -R, older sanitizers fail under the address randomization of newer kernels.
    return [
        require_program("setarch"),
        "-R",
        compile_kernels(folder / "host", *flags, extra=HOST_SOURCES, without=vector, instead="portable"),
    ]


def avx2_host(target, compiler):
    """That program with the AVX2 kernels alone, optimized as in a release."""
    others = (*BEYOND_AVX2, "portable")
    flags = [*HOST, *AVX2, "-mbmi", "-mbmi2", "-O3"]
    return compile_kernels(target, *flags, compiler=compiler, extra=HOST_SOURCES, without=others, instead="avx2")


def run_in_host(command, operator, inputs, attributes=None, *, threads=1, in_place=True):
    """As `tests.support.operators.run_operator`. host.c gives the format."""
    ports = list(inputs) if operator == "Chain" else INPUT_PORTS[operator].split()
    attributes, arrays = attributes or {}, [inputs.get(port) for port in ports]
    lines = [f"{operator} {threads} {in_place:d} {len(attributes)} {len(arrays)}\n"]
    lines += [f"{name} {type(value).__name__[0]} {value}\n" for name, value in attributes.items()]
    request = "".join(lines).encode()
    for array in arrays:
        head = (0, 0) if array is None else (helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim, *array.shape)
        request += f"{' '.join(map(str, head))}\n".encode() + (b"" if array is None else array.tobytes())
    done = subprocess.run(command, input=request, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    head, _, data = done.stdout.partition(b"\n")
    shape = tuple(map(int, head.split()[1:]))
    y = np.ndarray(shape, np.float32, data)
    if "cache" in inputs:
        inputs["cache"][:] = np.ndarray(inputs["cache"].shape, np.uint8, data, y.nbytes)
    return y
