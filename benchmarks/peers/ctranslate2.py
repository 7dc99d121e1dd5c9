"""CTranslate2. It has no 4-bit format for CPUs."""

from pathlib import Path

from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

REQUIREMENTS = ["torch==2.13.0", "ctranslate2==4.9.4", "transformers"]


def candidates(source: Checkpoint, precision: str) -> list[Contender]:
    if precision != "int8":
        return []
    python = environment("ctranslate2", REQUIREMENTS)

    def convert(target: Path) -> None:
        converter = python.with_name("ct2-transformers-converter")
        run(converter, "--model", source.path, "--quantization", "int8", "--output_dir", target)

    model = built(CACHE / "ctranslate2" / "models" / source.key / precision, convert)
    # It picks its own back end: MKL on Intel and oneDNN on AMD, where forcing MKL is several times slower.
    return [Contender("CTranslate2", precision, python, "run_ctranslate2.py", model, model / "model.bin")]
