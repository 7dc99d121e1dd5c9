"""GLM-4.7-Flash: DeepSeek-V3 in other sizes, whose config lists the layers that have experts."""

from stillshape.patches import deepseek_v3
from stillshape.patches.config import Config
from stillshape.patches.description import Description

_DEFAULTS = {
    **{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "intermediate_size": 10240},
    **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8},
}


def describe(config: Config) -> Description:
    layers = config.count("num_hidden_layers")
    kinds = config.get("mlp_layer_types", ["dense"] + ["sparse"] * (layers - 1))
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in ("dense", "sparse") for kind in kinds):
        config.refuse("mlp_layer_types", f"each of the {layers} layers must be dense or sparse")
    dense = [index for index, kind in enumerate(kinds) if kind == "dense"]
    return deepseek_v3.describe(config.with_defaults(**_DEFAULTS), dense)
