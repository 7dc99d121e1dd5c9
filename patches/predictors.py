"""Prediction heads: one more layer, which guesses the token after the next from a hidden state and the next token.

It shares the model's embedding and head. Where a model has several, the first one guesses again and again.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Layer
from stillshape.patches.steps import PREDICTOR
from stillshape.patches.windows import FULL


class _Names(NamedTuple):
    """In a checkpoint. {} stands for the model's count of layers."""

    layer: str  # where it is two layers of one branch each, this is the first
    embedding_norm: str
    hidden_norm: str
    project: str
    final_norm: str


_QWEN = _Names("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_DEEPSEEK = _Names(*(f"model.layers.{{}}{end}" for end in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")))
_NEMOTRON = _Names(*(f"mtp.layers.{end}" for end in ("0", "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")))
_NAMES = {
    "nemotron_h": _NEMOTRON,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _QWEN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
}
# Its layer has attention, and experts if the model has any.
_AS_TWO_BRANCHES = {"layer_types": [FULL, "moe"]}
_AS_ONE_LAYER = {
    **{"num_hidden_layers": 1, "layer_types": [FULL], "mlp_layer_types": ["sparse"]},
    **{"first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1},
}


class Predictor(NamedTuple):
    layer: Layer
    tensors: dict[str, list[Part]]

    @property
    def first_part(self) -> Part:
        """A config may promise a head that the checkpoint has lost, or not mention one that it has. So this tells."""
        return self.tensors[f"{PREDICTOR}.project.weight"][0]


def describe(config: Config, patch: Callable[[Config], Description]) -> Predictor | None:
    """The head that a model of this type may have."""
    if config.get("model_type") not in _NAMES:
        return None
    names = _Names(*(name.format(config.get("num_hidden_layers")) for name in _NAMES[config.get("model_type")]))
    alone = patch(config.replace(**(_AS_TWO_BRANCHES if names == _NEMOTRON else _AS_ONE_LAYER)))

    def moved(part: Part) -> Part:
        name = part.name.replace("model.layers.1.", "mtp.layers.1.").replace("model.layers.0", names.layer)
        return dataclasses.replace(part, name=name, otherwise=part.otherwise and moved(part.otherwise))

    hidden, (norm,) = alone.architecture.hidden, alone.tensors["final_norm.weight"]
    tensors = {f"{PREDICTOR}.project.weight": [Part(f"{names.project}.weight", (hidden, 2 * hidden))]}
    for role in "embedding_norm", "hidden_norm", "final_norm":
        tensors[f"{PREDICTOR}.{role}.weight"] = [dataclasses.replace(norm, name=f"{getattr(names, role)}.weight")]
    for name, parts in alone.tensors.items():
        if name.startswith("layers."):
            tensors[f"{PREDICTOR}.{name.split('.', 2)[2]}"] = [*map(moved, parts)]
    layers = alone.architecture.layers
    return Predictor(Layer(layers[0].mixer, layers[-1].feed), tensors)
