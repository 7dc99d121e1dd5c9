"""Gemma 4's assistant: a few narrow layers that read the large model's hidden state, embedding, keys and values.

Its clusters of tokens are left out. They only make its head cheaper, which a draft's shortlist does here.
"""

import dataclasses

from stillshape.errors import StillshapeError
from stillshape.patches import gemma4_text
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Attention


def describe(config: Config) -> Description:
    if not isinstance(inner := config.get("text_config"), dict):
        config.refuse("text_config", "it must be the config of a Gemma 4 text model")
    text = Config({**inner, "model_type": config.get("model_type")})
    for name in "hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp":
        if text.get(name):
            text.refuse(name, "an assistant has none")
    text.layers("num_hidden_layers")
    text = text.replace(hidden_size_per_layer_input=0, num_kv_shared_layers=0, final_logit_softcapping=None)
    plain = gemma4_text.read_architecture(text)
    architecture = dataclasses.replace(
        plain.with_attention(keys_of=0),  # which of the large model's layers is settled by seat_assistant
        tied_head=config.flag("tie_word_embeddings", True),
        assists=(outer := config.count("backbone_hidden_size", 1536)),
    )
    model = gemma4_text.name_weights(text, architecture)
    if not architecture.tied_head:
        del model.tensors["embedding.weight"]
    model.stack("project_in", "pre_projection", (plain.hidden, 2 * outer))
    model.stack("project_out", "post_projection", (outer, plain.hidden))
    return model


def seat_assistant(assistant: Architecture, model: Architecture) -> Architecture:
    """Each of its layers reads the keys of the model's last layer with the same window, and sees one more of them."""
    if (assistant.assists, assistant.vocabulary) != (model.hidden, model.vocabulary) or not model.name.startswith(
        "gemma4"
    ):
        raise StillshapeError(
            f"This assistant drafts for a Gemma 4 of width {assistant.assists} with {assistant.vocabulary} tokens, "
            f"and the model is a {model.name} of width {model.hidden} with {model.vocabulary}."
        )
    owners = [index for index in range(len(model.layers)) if model.attention(index).keys_of is None]

    def seated(index: int) -> Attention:
        own = assistant.attention(index)
        owner = max((each for each in owners if model.attention(each).window == own.window), default=None)
        if owner is None or _cached_heads(model.attention(owner)) != _cached_heads(own):
            raise StillshapeError(f"The model has no keys and values that fit layer {index} of this assistant.")
        return dataclasses.replace(own, keys_of=owner, window=own.window and own.window + 1)

    return assistant.with_mixers(seated)


def _cached_heads(attention: Attention) -> tuple[int, int]:
    return attention.kv_heads, attention.head_size
