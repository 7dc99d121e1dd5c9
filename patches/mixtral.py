"""Mixtral: Mistral with a mixture of experts in each layer."""

from stillshape.patches import experts, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import read_windows

_DEFAULTS = {
    **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    **{"num_local_experts": 8, "num_experts_per_tok": 2},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(num_local_experts="num_experts")
    plain = llama.read_architecture(config).with_windows(read_windows(config.replace(layer_types=None)))
    mixture = experts.read_mixture(config, "num_local_experts", "intermediate_size")
    model = llama.name_norms_and_head(plain.with_feeds(lambda _: mixture))
    for layer, source in llama.layer_names(model):
        llama.name_attention(model, layer, source)
        experts.name_router(model, layer, mixture, f"{source}.block_sparse_moe.gate", f"{source}.mlp.gate")
        names = experts.usual_names(f"{source}.mlp.experts", ("w1", "w3", "w2"), f"{source}.block_sparse_moe.experts")
        experts.name_experts(model, layer, mixture, **names)
    return model
