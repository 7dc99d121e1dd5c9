"""Nomic's BERT: rotary positions, a gated MLP and no biases. Its own files name fields and tensors otherwise."""

import dataclasses

from stillshape.patches import bert
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.pooled import Classifier
from stillshape.patches.rotary import read_rotary

_ROOT = "nomic_bert"
_OWN_FIELDS = {
    **{"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    **{"intermediate_size": "n_inner", "layer_norm_eps": "layer_norm_epsilon", "rope_theta": "rotary_emb_base"},
    "max_position_embeddings": "max_trained_positions",
}
# Only Nomic's own code reads these. Other values make another model.
_FIXED_FIELDS = {
    **dict.fromkeys(("prenorm", "parallel_block", "causal", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"), False),
    **{"rotary_emb_fraction": 1, "rotary_emb_scale_base": None, "moe_every_n_layers": 0, "num_heads_kv": None},
    "activation_function": "swiglu",
}
_MATRICES = {  # its own names, and transformers'
    "out": ("attn.out_proj", "self_attn.o_proj"),
    "up": ("mlp.fc11", "mlp.up_proj"),
    "gate": ("mlp.fc12", "mlp.gate_proj"),
    "down": ("mlp.fc2", "mlp.down_proj"),
}
_NORMS = {"attention_norm": ("norm1", "post_attention_layernorm"), "mlp_norm": ("norm2", "post_mlp_layernorm")}


def describe(config: Config) -> Description:
    model = bert.name_embedding(architecture := _read_architecture(config), _ROOT)
    hidden = architecture.hidden
    for part in "weight", "bias":
        own, theirs = f"{_ROOT}.emb_ln.{part}", f"{_ROOT}.embeddings.LayerNorm.{part}"
        model.tensors[f"embedding_norm.{part}"] = [Part(theirs, (hidden,), otherwise=Part(own, (hidden,)))]
    for index in range(len(architecture.layers)):
        _name_layer(model, f"layers.{index}")
    model.classifier = Classifier.on_first_token(hidden, f"{_ROOT}.pooler.dense", "classifier")
    return model


def _name_layer(model: Description, layer: str) -> None:
    hidden, own_root, their_root = model.architecture.hidden, f"{_ROOT}.encoder.{layer}", f"{_ROOT}.{layer}"

    def either(own: str, theirs: str, part: str, shape: tuple[int, ...]) -> list[Part]:
        return [Part(f"{their_root}.{theirs}.{part}", shape, otherwise=Part(f"{own_root}.{own}.{part}", shape))]

    model.tensors[f"{layer}.qkv.weight"] = [
        Part(
            f"{their_root}.self_attn.{letter}_proj.weight",
            (hidden, hidden),
            otherwise=Part(f"{own_root}.attn.Wqkv.weight", (3 * hidden, hidden), rows=range(start, start + hidden)),
        )
        for letter, start in zip("qkv", range(0, 3 * hidden, hidden), strict=True)
    ]
    for role, names in _MATRICES.items():
        model.tensors[f"{layer}.{role}.weight"] = either(*names, "weight", model.matrix_shape(f"{layer}.{role}"))
    for role, names in _NORMS.items():
        for part in "weight", "bias":
            model.tensors[f"{layer}.{role}.{part}"] = either(*names, part, (hidden,))


def _read_architecture(config: Config) -> Architecture:
    for name, value in _FIXED_FIELDS.items():
        if config.get(name, value) != value:
            config.refuse(name, f"it must be {value}")
    config = config.with_defaults(**{name: config.get(own) for name, own in _OWN_FIELDS.items() if config.get(own)})
    config = config.with_defaults(hidden_act="silu", max_position_embeddings=2048, rope_theta=1000.0)
    plain = bert.read_architecture(config.replace(num_hidden_layers=config.layers("num_hidden_layers")))
    if config.count("head_dim", head_size := plain.attention(0).head_size) != head_size:
        config.refuse("head_dim", f"it must be {head_size}")
    rotary, limit = read_rotary(config, head_size, plain.max_positions, partial=False)
    return dataclasses.replace(
        plain.with_attention(rotary=rotary), max_positions=limit, learned_positions=False, gated=True
    )
