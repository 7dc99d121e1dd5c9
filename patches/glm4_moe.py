"""GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek-V3's experts."""

from stillshape.patches import deepseek_v3, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description

_DEFAULTS = {
    **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    **{"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    plain = llama.read_architecture(config, partial_rotary=True)
    plain = plain.with_attention(qk_norm="each_head" if config.flag("use_qk_norm", False) else None)
    model = llama.name_norms_and_head(deepseek_v3.with_mixtures(config, plain))
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        llama.name_attention(model, layer, source, qkv_bias=config.flag("attention_bias", False))
        deepseek_v3.name_feed(model, index)
    return model
