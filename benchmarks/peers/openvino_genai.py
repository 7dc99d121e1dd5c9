"""OpenVINO GenAI, with models from optimum-intel and NNCF."""

from pathlib import Path

from benchmarks.cache import CACHE, built, environment, run
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

REQUIREMENTS = ["torch==2.13.0", "openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf"]
EXPORT_OPTIONS = {
    "int8": ["--weight-format", "int8"],
    # The default group of 128 does not divide SmolLM2's 960 columns.
    "int4": ["--weight-format", "int4", "--group-size", "64", "--ratio", "1.0", "--sym"],
}
ATTENTION = {"": {}, ", SDPA": {"ATTENTION_BACKEND": "SDPA"}}
ACTIVATIONS = {
    "": {},
    ", activation groups of 64": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64},
    ", activation groups of 320": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 320},  # the most that divides 960 and 2560
    ", float activations": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
}
SETTINGS = {
    first + second: attention | activations
    for first, attention in ATTENTION.items()
    for second, activations in ACTIVATIONS.items()
}


def candidates(source: Checkpoint, precision: str) -> list[Contender]:
    # The exporter pulls in torchvision, which text models never use and which fails to import beside a CPU-only torch.
    python = environment("openvino-genai", REQUIREMENTS, without=["torchvision"])

    def convert(target: Path) -> None:
        export = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--task", "text-generation-with-past"]
        run(python, *export, "--model", source.path, *EXPORT_OPTIONS[precision], target)

    model = built(CACHE / "openvino-genai" / "models" / source.key / precision, convert)
    weights = model / "openvino_model.bin"
    return [
        Contender("OpenVINO GenAI", precision + note, python, "run_openvino_genai.py", model, weights, settings)
        for note, settings in SETTINGS.items()
    ]
