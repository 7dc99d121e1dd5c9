"""ModernBERT: norms before the branches, rotary positions, a gated MLP, and a window in most layers."""

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import plain_layers
from stillshape.patches.pooled import Classifier, StoredStep, VectorStep
from stillshape.patches.rotary import read_rotary, rope_of_kind
from stillshape.patches.windows import FULL, SLIDING, read_layer_types

_DEFAULTS = {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0, "local_attention": 128}


def describe(config: Config) -> Description:
    model = Description(architecture := _read_architecture(config.with_defaults(**_DEFAULTS)))
    hidden, width = architecture.hidden, architecture.intermediate
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)

    def norm(module: str, source: str) -> None:
        for part in ("weight", "bias") if config.flag("norm_bias", False) else ("weight",):
            model.tensors[f"{module}.{part}"] = [Part(f"{source}.{part}", (hidden,))]

    model.table("embedding", "model.embeddings.tok_embeddings", architecture.vocabulary, hidden)
    norm("embedding_norm", "model.embeddings.norm")
    norm("final_norm", "model.final_norm")
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"model.layers.{index}"
        if index:
            norm(f"{layer}.attention_norm", f"{source}.attn_norm")
        norm(f"{layer}.mlp_norm", f"{source}.mlp_norm")
        model.linear(f"{layer}.qkv", f"{source}.attn.Wqkv", bias=attention_bias)
        model.linear(f"{layer}.out", f"{source}.attn.Wo", bias=attention_bias)
        for role, rows in ("gate", range(width)), ("up", range(width, 2 * width)):
            model.stack(f"{layer}.{role}", f"{source}.mlp.Wi", (2 * width, hidden), bias=mlp_bias, rows=rows)
        model.linear(f"{layer}.down", f"{source}.mlp.Wo", bias=mlp_bias)
    model.classifier = _read_classifier(config, architecture)
    return model


def _read_architecture(config: Config) -> Architecture:
    hidden, heads, count = (config.count(name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    head_size, longest = config.head_size(hidden, heads), config.count("max_position_embeddings", 8192)
    if config.get("rope_scaling"):
        config.refuse("rope_scaling", "give each kind of layer its scaling under rope_parameters")
    full, full_limit = read_rotary(
        rope_of_kind(config, FULL, config.get("global_rope_theta")), head_size, longest, partial=False
    )
    local_theta = config.get("local_rope_theta", config.get("global_rope_theta"))
    local, local_limit = read_rotary(rope_of_kind(config, SLIDING, local_theta), head_size, longest, partial=False)
    period, window = config.count("global_attn_every_n_layers", 3), config.count("local_attention") // 2 + 1
    kinds = read_layer_types(config, (FULL, SLIDING), [SLIDING if index % period else FULL for index in range(count)])
    plain = Architecture(
        name="modernbert",
        vocabulary=config.count("vocab_size"),
        max_positions=min(full_limit, local_limit),
        hidden=hidden,
        layers=plain_layers(
            count, heads=heads, head_size=head_size, width=config.count("intermediate_size"), rotary=full
        ),
        activation=config.activation("hidden_activation", "gelu"),
        norm="layer",
        norm_epsilon=config.number("norm_eps", 1e-5),
        tied_head=False,
        output="hidden",
        gated=True,
        embedding_norm=True,
    )
    windowed = plain.with_attention(both_ways=True).with_windows([window * (kind == SLIDING) for kind in kinds])
    return windowed.with_window_rotary(local)


def _read_classifier(config: Config, architecture: Architecture) -> Classifier:
    if (mode := config.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        config.refuse("classifier_pooling", "it must be cls or mean")
    dense = VectorStep("dense", config.activation("classifier_activation", "gelu"))
    norm = VectorStep("norm", epsilon=architecture.norm_epsilon)
    steps = [
        StoredStep(dense, "head.dense", architecture.hidden, config.flag("classifier_bias", False)),
        StoredStep(norm, "head.norm", architecture.hidden, config.flag("norm_bias", False)),
        StoredStep(VectorStep("dense"), "classifier", 1),
    ]
    return Classifier(mode, steps)
