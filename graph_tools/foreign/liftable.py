"""Which ONNX exports can be lifted onto our kernels, as far as their config tells."""

import shlex
from pathlib import Path
from typing import Any

from stillshape import patches
from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.genai_config import is_genai
from stillshape.patches.config import LAYER_FIELDS, MOST_LAYERS
from stillshape.patches.layers import Attention, Layer, Mlp

# GenAI's name for an architecture -> the patch that describes such a graph.
GENAI_TYPES = {
    **{name: name for name in ("gemma2", "gemma3_text", "granite", "llama", "mistral", "phi", "phi3", "qwen2")},
    **{"qwen3": "qwen3", "granitemoehybrid": "granite"},
}


def check_liftable(config: dict[str, Any]) -> None:
    model_type = config.get("model_type")
    if is_genai(config):
        if model_type not in GENAI_TYPES:
            raise StillshapeError(f"Its architecture {model_type!r} is not one of {', '.join(sorted(GENAI_TYPES))}.")
        return
    if not patches.has_patch(config):
        raise StillshapeError(f"Stillshape's kernels do not run its architecture, {model_type!r}.")
    for name in LAYER_FIELDS:  # a description takes memory for each layer
        if isinstance(config.get(name), int) and config[name] > MOST_LAYERS:
            raise StillshapeError(f"Its config.json is damaged: it has {name} = {config[name]}.")
    model = patches.describe(config).architecture
    if not all(map(_is_plain, model.layers)):
        raise StillshapeError(f"The layers of {model_type} are more than attention and one MLP. Give the checkpoint.")


def lift_command(folder: Path, config: dict[str, Any]) -> str | None:
    """The command, if it is likely to work."""
    try:
        check_liftable(config)
    except StillshapeError:
        return None
    return f"stillshape export {shlex.quote(str(folder))} OUT"


def _is_plain(layer: Layer) -> bool:
    mixer = layer.mixer
    if not isinstance(mixer, Attention) or not isinstance(layer.feed, Mlp):
        return False
    return not (layer.own_input or layer.scaled or mixer.gated or mixer.head_gates or mixer.sinks or mixer.v_norm)
