"""OPT: learned positions that start at row 2. OPT-350m also has a narrow embedding and its norms after the sums."""

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import plain_layers


def describe(config: Config) -> Description:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    embedding = config.count("word_embed_proj_dim", hidden)
    norm_first = config.flag("do_layer_norm_before", True)
    architecture = Architecture(
        name="opt",
        vocabulary=config.count("vocab_size"),
        max_positions=config.count("max_position_embeddings", 2048),
        hidden=hidden,
        layers=plain_layers(
            config.count("num_hidden_layers"),
            heads=heads,
            head_size=config.head_size(hidden, heads),
            width=config.count("ffn_dim"),
        ),
        activation=config.activation("activation_function", "relu"),
        norm="layer",
        norm_epsilon=1e-5,
        tied_head=config.flag("tie_word_embeddings", True),
        block="sequential" if norm_first else "post_norm",
        final_norm=norm_first and not config.flag("_remove_final_layer_norm", False),
        learned_positions=True,
        projected_embedding=embedding if embedding != hidden else None,
    )
    bias, learned = config.flag("enable_bias", True), config.flag("layer_norm_elementwise_affine", True)
    model = Description(architecture)
    model.embedding_and_head("model.decoder.embed_tokens", "lm_head")
    model.table("positions", "model.decoder.embed_positions", architecture.max_positions, hidden, skip=2)
    for name in ("project_in", "project_out") if architecture.projected_embedding else ():
        model.linear(name, f"model.decoder.{name}", bias=False)
    if architecture.final_norm:
        model.norm("final_norm", "model.decoder.final_layer_norm", learned=learned)
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"model.decoder.layers.{index}"
        model.norm(f"{layer}.attention_norm", f"{source}.self_attn_layer_norm", learned=learned)
        model.norm(f"{layer}.mlp_norm", f"{source}.final_layer_norm", learned=learned)
        model.separate_qkv(layer, f"{source}.self_attn", bias=bias)
        for name, stored in ("out", "self_attn.out_proj"), ("up", "fc1"), ("down", "fc2"):
            model.linear(f"{layer}.{name}", f"{source}.{stored}", bias=bias)
    return model
