"""The peers' forms of an embedder that pools by the mean. CTranslate2 and llama.cpp do not run MPNet."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import WORKERS, Contender
from benchmarks.models import Checkpoint
from benchmarks.peers import llama_cpp

REQUIREMENTS = ["torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0", "openvino", "nncf", "ctranslate2==4.9.4"]
_WORKER = "run_embedders.py"


def ours(source: Checkpoint) -> Contender:
    return Contender(
        "Stillshape", "int8", Path(sys.executable), _WORKER, source.path, source.path, {"runtime": "stillshape"}
    )


def candidates(source: Checkpoint, calibration: list[str]) -> list[Contender]:
    python, home = environment("embedders", REQUIREMENTS), CACHE / "embedders" / "models" / source.key

    def export(target: Path) -> None:
        task = "--library", "transformers", "--task", "feature-extraction"
        run(python.with_name("optimum-cli"), "export", "onnx", "--model", source.path, *task, target)

    def converted(kind: str, name: str) -> Path:
        script, exported = WORKERS / "convert_embedder.py", built(home / "float32", export)
        return built(home / name, lambda target: run(python, script, kind, exported, json.dumps(calibration), target))

    def to_ctranslate2(target: Path) -> None:
        converter = python.with_name("ct2-transformers-converter")
        run(converter, "--model", source.path, "--quantization", "int8", "--output_dir", target)

    def contender(name: str, variant: str, runtime: str, model: Path) -> Contender:
        return Contender(
            name, variant, python, _WORKER, model, model, {"runtime": runtime, "checkpoint": str(source.path)}
        )

    found = [
        contender("ONNX Runtime", "int8", "onnxruntime", converted("plain", "int8.onnx")),
        contender("ONNX Runtime", "int8, fused", "onnxruntime", converted("fused", "fused-int8.onnx")),
        contender("OpenVINO", "int8", "openvino", converted("openvino", "openvino") / "model.xml"),
    ]
    if json.loads((source.path / "config.json").read_text())["model_type"] == "bert":
        found.append(contender("CTranslate2", "int8", "ctranslate2", built(home / "ctranslate2", to_ctranslate2)))
        own = {"runtime": "llama_cpp", "version": llama_cpp.VERSION}
        with_flash_attention, _ = llama_cpp.on_file(llama_cpp.gguf(source, "int8"))  # without, it is far slower
        found.append(replace(with_flash_attention, worker=_WORKER, settings=with_flash_attention.settings | own))
    return found
