"""BERT: attention that sees the whole text, learned positions, token types, and a norm after each sum."""

from collections.abc import Mapping

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import plain_layers
from stillshape.patches.pooled import Classifier

NAMES = {
    **{"q": "attention.self.query", "k": "attention.self.key", "v": "attention.self.value"},
    **{"out": "attention.output.dense", "attention_norm": "attention.output.LayerNorm"},
    **{"up": "intermediate.dense", "down": "output.dense", "mlp_norm": "output.LayerNorm"},
}


def describe(config: Config) -> Description:
    model = name_embedding(read_architecture(config), "bert")
    model.table("positions", "bert.embeddings.position_embeddings", *_positions_shape(config))
    name_layers(model, "bert", NAMES)
    model.classifier = Classifier.on_first_token(model.architecture.hidden, "bert.pooler.dense", "classifier")
    return model


def read_architecture(config: Config) -> Architecture:
    for name in "is_decoder", "add_cross_attention":
        if config.flag(name, False):
            config.refuse(name, "only the encoder is run")
    if config.get("position_embedding_type", "absolute") != "absolute":
        config.refuse("position_embedding_type", "positions must be absolute")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    architecture = Architecture(
        name=config.get("model_type"),
        vocabulary=config.count("vocab_size"),
        max_positions=_positions_shape(config)[0],
        hidden=hidden,
        layers=plain_layers(
            config.count("num_hidden_layers"),
            heads=heads,
            head_size=config.head_size(hidden, heads),
            width=config.count("intermediate_size"),
        ),
        activation=config.activation("hidden_act", "gelu"),
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-12),
        tied_head=False,
        output="hidden",
        block="post_norm",
        final_norm=False,
        learned_positions=True,
        token_types=config.count("type_vocab_size", 2, minimum=0),
        embedding_norm=True,
    )
    return architecture.with_attention(both_ways=True)


def name_embedding(architecture: Architecture, root: str) -> Description:
    """All of it but the positions."""
    model, hidden = Description(architecture), architecture.hidden
    model.table("embedding", f"{root}.embeddings.word_embeddings", architecture.vocabulary, hidden)
    if architecture.token_types:
        model.table("token_types", f"{root}.embeddings.token_type_embeddings", architecture.token_types, hidden)
    _name_norm(model, "embedding_norm", f"{root}.embeddings.LayerNorm")
    return model


def name_layers(model: Description, root: str, names: Mapping[str, str]) -> None:
    hidden = model.architecture.hidden
    for index in range(len(model.architecture.layers)):
        layer, source = f"layers.{index}", f"{root}.encoder.layer.{index}"
        for letter in "qkv":
            model.stack(f"{layer}.qkv", f"{source}.{names[letter]}", (hidden, hidden), bias=True)
        for role in "out", "up", "down":
            model.linear(f"{layer}.{role}", f"{source}.{names[role]}", bias=True)
        for role in "attention_norm", "mlp_norm":
            _name_norm(model, f"{layer}.{role}", f"{source}.{names[role]}")


def _name_norm(model: Description, module: str, source: str) -> None:
    """The first checkpoints have TensorFlow's names."""
    shape = (model.architecture.hidden,)
    for part, older in ("weight", "gamma"), ("bias", "beta"):
        model.tensors[f"{module}.{part}"] = [
            Part(f"{source}.{older}", shape, otherwise=Part(f"{source}.{part}", shape))
        ]


def _positions_shape(config: Config) -> tuple[int, int]:
    return config.count("max_position_embeddings", 512), config.count("hidden_size")
