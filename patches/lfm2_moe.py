"""LFM2 with mixtures of experts after its first layers. Their scores are sigmoids, and a bias joins in the choice."""

from stillshape.patches import experts, lfm2, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Mlp

_DEFAULTS = {"intermediate_size": 7168, "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    mixture = experts.read_mixture(
        config,
        "num_experts",
        "moe_intermediate_size",
        scoring="sigmoid",
        renormalized=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
    )
    plain, dense = lfm2.read_architecture(config), config.count("num_dense_layers", 2, minimum=0)
    model = lfm2.name_mixers(
        config, plain.with_feeds(lambda index: Mlp(plain.intermediate) if index < dense else mixture)
    )
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        feed = f"{source}.feed_forward"
        if index < dense:
            llama.name_mlp(model, layer, feed, names=lfm2.MLP_NAMES)
            continue
        experts.name_router(model, layer, mixture, f"{feed}.gate")
        experts.name_experts(model, layer, mixture, **experts.usual_names(f"{feed}.experts", lfm2.MLP_NAMES))
        if config.flag("use_expert_bias", True):
            model.vector(f"{layer}.experts.choice_bias", f"{feed}.expert_bias", mixture.experts)
    return model
