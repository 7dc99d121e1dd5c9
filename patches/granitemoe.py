"""Granite with a mixture of experts in each layer."""

from stillshape.patches import experts, granite, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Mixture


def describe(config: Config) -> Description:
    mixture = read_mixture(config)
    model = llama.name_norms_and_head(granite.read_architecture(config).with_feeds(lambda _: mixture))
    bias = config.flag("attention_bias", False)
    for layer, source in llama.layer_names(model):
        llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
        name_mixture(model, layer, source, mixture)
    return granite.scale_logits(config, model)


def read_mixture(config: Config, shared_width: int = 0) -> Mixture:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    return experts.read_mixture(config, "num_local_experts", "intermediate_size", shared_width=shared_width)


def name_mixture(model: Description, layer: str, source: str, mixture: Mixture) -> None:
    at = f"{source}.block_sparse_moe"
    experts.name_router(model, layer, mixture, f"{at}.router.layer", f"{at}.router")
    published = f"{at}.input_linear.weight", f"{at}.output_linear.weight"
    renamed = f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj"
    experts.name_experts(model, layer, mixture, stacked=[published, renamed])
