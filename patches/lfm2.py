"""LFM2: most layers have a gated short convolution in place of attention."""

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Convolution
from stillshape.patches.windows import FULL, read_layer_types

_DEFAULTS = {
    **{"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True},
    **{"conv_L_cache": 3},
}
NORMS = {"attention_norm": "operator_norm", "mlp_norm": "ffn_norm"}
MLP_NAMES = "w1", "w3", "w2"


def describe(config: Config) -> Description:
    model = name_mixers(config, read_architecture(config.replace(intermediate_size=_mlp_width(config))))
    for layer, source in llama.layer_names(model):
        llama.name_mlp(model, layer, f"{source}.feed_forward", names=MLP_NAMES)
    return model


def _mlp_width(config: Config) -> int:
    config = config.with_defaults(block_ffn_dim_multiplier=1.0).with_aliases(intermediate_size="block_ff_dim")
    width, step = config.count("intermediate_size", 12288), config.count("block_multiple_of", 256)
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    if config.get("block_ffn_dim_multiplier") is None:
        return 2 * width // 3
    return -(-int(config.number("block_ffn_dim_multiplier") * (2 * width // 3)) // step) * step


def read_architecture(config: Config) -> Architecture:
    config = config.with_defaults(**_DEFAULTS).with_aliases(tie_word_embeddings="tie_embedding")
    plain = llama.read_architecture(config.replace(rms_norm_eps=config.number("norm_eps", 1e-5), hidden_act="silu"))
    plain = plain.with_attention(qk_norm="each_head")
    attending = config.get("full_attn_idxs", list(range(len(plain.layers))))
    if not isinstance(attending, list):
        config.refuse("full_attn_idxs", "it must be a list of layers")
    kinds = read_layer_types(
        config, (FULL, "conv"), [FULL if i in attending else "conv" for i in range(len(plain.layers))]
    )
    convolution = Convolution(config.taps("conv_L_cache"))
    return plain.with_mixers(lambda index: plain.attention(index) if kinds[index] == FULL else convolution)


def name_mixers(config: Config, architecture: Architecture) -> Description:
    """And the norms and the head."""
    model = llama.name_norms_and_head(architecture, NORMS)
    model.norm("final_norm", "model.embedding_norm")
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        if isinstance(mixer := architecture.layers[index].mixer, Convolution):
            name_convolution(config, model, layer, source, mixer)
        else:
            model.separate_qkv(layer, f"{source}.self_attn", bias=False)
            model.linear(f"{layer}.out", f"{source}.self_attn.out_proj", bias=False)
            for letter in "qk":
                stored = f"{source}.self_attn.{letter}_layernorm"
                model.norm(f"{layer}.{letter}_norm", stored, width=architecture.attention(index).head_size)
    return model


def name_convolution(config: Config, model: Description, layer: str, source: str, mixer: Convolution) -> None:
    hidden, bias = model.architecture.hidden, config.flag("conv_bias", False)
    for third, role in enumerate(("conv_input.gate", "output_gate", "conv_input")):
        rows = range(third * hidden, (third + 1) * hidden)
        model.stack(f"{layer}.{role}", f"{source}.conv.in_proj", (3 * hidden, hidden), bias=bias, rows=rows)
    model.convolution(f"{layer}.conv", f"{source}.conv.conv", hidden, mixer.taps)
    if bias:
        model.vector(f"{layer}.conv.bias", f"{source}.conv.conv.bias", hidden)
    model.stack(f"{layer}.out", f"{source}.conv.out_proj", (hidden, hidden), bias=bias)
