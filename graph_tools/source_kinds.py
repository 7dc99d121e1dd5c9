"""What kind of model a source is, and whether it can run, told from its config alone."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from stillshape import cache, patches
from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.folder import is_model_folder
from stillshape.graph_tools.gguf_names import is_gguf
from stillshape.graph_tools.quantization_config import read_quantization
from stillshape.graph_tools.sentence_files import read_task
from stillshape.graph_tools.source import LocalSource, Source
from stillshape.graph_tools.source_files import Outline, require_config
from stillshape.patches.pooled import Task

# The kinds of source. Only the first can be written in every form; the others become portable folders.
CHECKPOINT, UNPATCHED, ONNX_EXPORT = "checkpoint", "checkpoint of another architecture", "ONNX export"


def source_kind(source: Source) -> str:
    return _remembered("kind", source, classify)


def source_task(source: Source) -> Task:
    return cast(Task, _remembered("task", source, lambda outline: read_task(outline.folder)))


def is_assistant(source: Source) -> bool:
    """Of a checkpoint."""

    def tell(outline: Outline) -> str:
        config = {} if is_gguf(outline.folder) else read_json(outline.folder / "config.json", optional=True)
        return str(config.get("model_type") in patches.ASSISTANT_TYPES)

    return _remembered("assistant", source, tell) == str(True)


def may_have_codes(source: Source) -> bool:
    """Of a checkpoint. A GGUF file counts, since its types are known only once it is here."""

    def tell(outline: Outline) -> str:
        return str(is_gguf(outline.folder) or read_quantization(outline.folder) is not None)

    return _remembered("quantized", source, tell) == str(True)


def _remembered(question: str, source: Source, answer: Callable[[Outline], str]) -> str:
    """A hub model's answers are kept, so that its conversion still opens when its download has been deleted."""
    if isinstance(source, LocalSource):
        return answer(source.outline())
    key = [question, source.identity(), patches.MODEL_TYPES, cache.CONVERTER_REVISION]
    if (known := cache.recall(key)) is None:
        cache.remember(key, known := answer(source.outline()))
    return known


def describe_unsupported(checkpoint: Path) -> str:
    name = read_json(checkpoint / "config.json").get("model_type")
    supported = ", ".join(patches.MODEL_TYPES)
    return f"The architecture {name!r} is not supported by Stillshape's kernels, which run {supported}."


def check_length(sequence_length: int, max_positions: int) -> None:
    if sequence_length > max_positions:
        raise StillshapeError(
            f"sequence_length {sequence_length} is past this model's limit of {max_positions} positions."
        )


def classify(outline: Outline) -> str:
    """The kind of source, or its refusal. Neither needs the weights, which may be a long download."""
    folder = outline.folder
    if is_gguf(folder):
        return CHECKPOINT
    if is_model_folder(folder):
        raise StillshapeError(f"{folder} is already converted. Export from the original checkpoint.")
    if outline.has_onnx and not outline.has_checkpoint:
        return ONNX_EXPORT
    require_config(folder)
    config = read_json(folder / "config.json")
    generates = any(name in str(config.get("architectures")) for name in ("ForCausalLM", "LMHeadModel"))
    if (
        (task := read_task(folder)) == "generate"
        and generates
        and not (patches.has_patch(config) or config.get("auto_map"))
    ):
        return UNPATCHED
    patches.describe(config, task)
    read_quantization(folder)
    return CHECKPOINT
