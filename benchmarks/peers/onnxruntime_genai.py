"""ONNX Runtime GenAI, with models from its own builder."""

from dataclasses import replace
from pathlib import Path

from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

RUNTIME = "ONNX Runtime GenAI"
REQUIREMENTS = ["torch==2.13.0", "onnxruntime-genai==0.18.0", "transformers", "onnx", "onnx-ir"]
BLOCK_SIZES = (32, 64)


def candidates(source: Checkpoint, precision: str) -> list[Contender]:
    return [_contender(source, precision, block_size, last_row_only=True) for block_size in BLOCK_SIZES]


def with_all_logits(contender: Contender, source: Checkpoint) -> Contender:
    """The timed graphs compute the last row's logits only. Scoring needs a twin with the same weights and every row."""
    precision, block_size = contender.model.name.split("-block")
    twin = _contender(source, precision, int(block_size), last_row_only=False)
    return replace(contender, model=twin.model)


def _contender(source: Checkpoint, precision: str, block_size: int, last_row_only: bool) -> Contender:
    python = environment("onnxruntime-genai", REQUIREMENTS)

    def convert(target: Path) -> None:
        options = ["accuracy_level=4", f"block_size={block_size}", f"prune_lm_head={str(last_row_only).lower()}"]
        arguments = ["-i", source.path, "-o", target, "-c", target.parent / "scratch", "-p", precision, "-e", "cpu"]
        run(python, "-m", "onnxruntime_genai.models.builder", *arguments, "--extra_options", "hf_token=false", *options)

    name = f"{precision}-block{block_size}" + ("" if last_row_only else "-all-logits")
    model = built(CACHE / "onnxruntime-genai" / "models" / source.key / name, convert)
    variant = f"{precision}, blocks of {block_size}"
    return Contender(RUNTIME, variant, python, "run_onnxruntime_genai.py", model, model / "model.onnx.data")
