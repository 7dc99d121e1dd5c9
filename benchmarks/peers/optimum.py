"""optimum-onnx, with its dynamic int8 quantization. Its quantizer has no 4-bit format."""

from pathlib import Path

from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

REQUIREMENTS = ["torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0"]


def candidates(source: Checkpoint, precision: str) -> list[Contender]:
    if precision != "int8":
        return []
    python = environment("optimum", REQUIREMENTS)
    cli = python.with_name("optimum-cli")

    def convert(target: Path) -> None:
        exported = target.parent / "float32"
        run(cli, "export", "onnx", "--model", source.path, "--task", "text-generation-with-past", exported)
        run(cli, "onnxruntime", "quantize", "--onnx_model", exported, "--avx2", "--per_channel", "-o", target)

    model = built(CACHE / "optimum" / "models" / source.key / precision, convert)
    weights = model / "model_quantized.onnx"
    return [
        Contender("optimum", precision + note, python, "run_optimum.py", model, weights, {"use_io_binding": binding})
        for note, binding in (("", False), (", IO binding", True))
    ]
