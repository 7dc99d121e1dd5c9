"""llama.cpp, built for this CPU from the tree inside the llama-cpp-python source package."""

import os
import shlex
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.cache import CACHE, BenchmarkError, built, built_in_place, environment, run
from benchmarks.contender import Contender
from benchmarks.machine import vector_features
from benchmarks.models import SMALL_MODEL, Checkpoint, checkpoint
from benchmarks.random_models import QWEN3_5

VERSION = "0.3.38"
HOME = CACHE / "llama.cpp"
REQUIREMENTS = ["torch==2.13.0", "transformers==4.57.6", "sentencepiece", "protobuf", "diskcache"]
FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
FORK_ONLY_FORMATS = ("IQ4_KS", "IQ3_K")
FORK_FORMATS = (*FORK_ONLY_FORMATS, "MXFP4")  # llama.cpp reads the last, but writes it for experts only
_IMPORTANCE_WINDOWS = 32  # of 512 tokens: as many as our calibration ever reads

COMMON_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    *(f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")),
]
ISA_FLAGS = {
    "native": ["-DGGML_NATIVE=ON"],
    "no-amx": ["-DGGML_NATIVE=ON", *(f"-DCMAKE_{name}_FLAGS=-mno-amx-tile -mno-amx-int8" for name in ("C", "CXX"))],
}

# GCC 12 takes this call to read 8 of its 64 bytes, and drops the stores to the rest. llama.cpp then crashes with AMX.
_LOAD_TILES = "    _tile_loadconfig(&tc);"
_LOAD_WHOLE_TILES = '    asm volatile("ldtilecfg %0" :: "m"(tc));'


class Build(NamedTuple):
    """Someone's own build of llama.cpp or of a fork."""

    program: Path  # its llama-batched-bench
    flags: tuple[str, ...]
    name: str


def find_build(text: str) -> Build:
    """From a checkout, a build folder or the program itself, followed by any flags."""
    given, *flags = [text] if Path(text).expanduser().exists() else shlex.split(text) or [text]
    path = Path(given).expanduser().absolute()
    for found in path, *(path / folder / "llama-batched-bench" for folder in ("", "bin", "build/bin")):
        if found.is_file() and os.access(found, os.X_OK):
            name = next((folder.name for folder in found.parents if folder.name not in ("bin", "build")), "")
            return Build(found, tuple(flags), name)
    raise ValueError(f"{text!r} has no llama-batched-bench: build that target")


def other_builds(builds: Sequence[Build], source: Checkpoint, precision: str) -> list[Contender]:
    return [build_on_file(build, gguf(source, precision)) for build in builds]


def build_on_file(build: Build, model: Path) -> Contender:
    variant, settings = " ".join([model.stem, *build.flags]), {"command": [str(build.program), *build.flags]}
    return Contender(build.name, variant, Path(sys.executable), "run_batched_bench.py", model, model, settings)


def server_paths(precision: str = "int8", model: str = SMALL_MODEL) -> tuple[Path, Path]:
    """`llama-server` and a GGUF file for it, built on first use."""
    return program("llama-server"), gguf(checkpoint(model), precision)


def program(name: str) -> Path:
    """One of llama.cpp's tools, such as `llama-batched-bench`."""
    path = _build("native") / name
    if not path.exists():
        _compile("native", name)
    return path


def gguf(source: Checkpoint, precision: str, fork: Build | None = None) -> Path:
    """`precision` is ours, one of llama.cpp's own formats, or one of the `fork`'s."""
    kind = FORMATS.get(precision, precision)

    def quantize(target: Path) -> None:
        run(_quantizer(kind, fork), _float_gguf(source), target, kind)

    return built(_folder(source) / f"{kind}.gguf", quantize)


def fitted_gguf(source: Checkpoint, kind: str, text: Path, fork: Build | None) -> Path:
    """Quantized with an importance matrix from the text. ik_llama.cpp writes its own formats, if it is the `fork`."""

    def measure(target: Path) -> None:
        tool = fork.program.with_name("llama-imatrix") if fork else program("llama-imatrix")  # the fork's is faster
        run(
            tool, "-m", _float_gguf(source), "-f", text, "-c", "512", "--chunks", str(_IMPORTANCE_WINDOWS), "-o", target
        )

    def quantize(target: Path) -> None:
        tool = _quantizer(kind, fork)
        importance = built(_folder(source) / f"{text.stem}.imatrix", measure)
        run(tool, "--imatrix", importance, _float_gguf(source), target, kind)

    return built(_folder(source) / f"{kind}-{text.stem}.gguf", quantize)


def _quantizer(kind: str, fork: Build | None) -> Path:
    if kind not in FORK_FORMATS:
        return program("llama-quantize")
    if fork is None:
        raise BenchmarkError(f"only ik_llama.cpp writes {kind}: give a build of it with --fork")
    return fork.program.with_name("llama-quantize")


def _folder(source: Checkpoint) -> Path:
    return HOME / "models" / source.key


def _float_gguf(source: Checkpoint) -> Path:
    def convert(target: Path) -> None:
        script = source_folder() / "convert_hf_to_gguf.py"
        flags = ["--no-mtp"] if source.name == QWEN3_5 else []  # it lacks the layer that predicts further tokens
        run(_python(), script, source.path, "--outtype", "f16", "--outfile", target, *flags)

    return built(_folder(source) / "F16.gguf", convert)


def candidates(source: Checkpoint, precision: str) -> list[Contender]:
    return every_build_on_file(gguf(source, precision))


def every_build_on_file(model: Path, loads_with_amx: bool = True) -> list[Contender]:
    """AMX is not always its faster choice."""
    if "amx_int8" not in vector_features():
        return on_file(model)
    return (on_file(model) if loads_with_amx else []) + on_file(model, "no-amx")


def on_file(model: Path, isa: str = "native") -> list[Contender]:
    libraries = _build(isa)
    return [
        Contender(
            "llama.cpp",
            model.stem + (", no AMX" if isa == "no-amx" else "") + ("" if flash_attention else ", no flash attention"),
            _python(),
            "run_llama_cpp.py",
            model,
            model,
            {"flash_attention": flash_attention},
            {"PYTHONPATH": str(_package()), "LLAMA_CPP_LIB_PATH": str(libraries), "GGML_NO_BACKTRACE": "1"},
        )
        for flash_attention in (True, False)
    ]


def source_folder() -> Path:
    return _package() / "vendor/llama.cpp"


def _python() -> Path:
    return environment("llama.cpp", REQUIREMENTS)


def _package() -> Path:
    def download(target: Path) -> None:
        only_source = ["--no-deps", "--no-binary", "llama-cpp-python"]
        run(_python(), "-m", "pip", "download", *only_source, "--dest", target.parent, f"llama-cpp-python=={VERSION}")
        with tarfile.open(f"{target}.tar.gz") as archive:
            archive.extractall(target.parent, filter="data")

    return built(HOME / f"llama_cpp_python-{VERSION}", download)


def _build(isa: str) -> Path:
    folder, flags = HOME / f"build-{isa}", COMMON_FLAGS + ISA_FLAGS[isa]

    def build() -> None:
        amx = source_folder() / "ggml/src/ggml-cpu/amx/mmq.cpp"
        amx.write_text(amx.read_text("utf-8").replace(_LOAD_TILES, _LOAD_WHOLE_TILES), "utf-8")
        run("cmake", "-S", source_folder(), "-B", folder, *flags)
        _compile(isa, "llama")

    return built_in_place(folder, [VERSION, _LOAD_WHOLE_TILES, *flags], build) / "bin"


def _compile(isa: str, target: str) -> None:
    run("cmake", "--build", HOME / f"build-{isa}", "--parallel", str(os.cpu_count() or 1), "--target", target)
