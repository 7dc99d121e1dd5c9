"""RoBERTa: BERT whose positions are counted on from the padding token's id, and pass over that token."""

import dataclasses
from collections.abc import Mapping

from stillshape.patches import bert
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.pooled import Classifier


def describe(config: Config) -> Description:
    return name_weights(config, bert.read_architecture(config), "roberta", bert.NAMES)


def name_weights(config: Config, architecture: Architecture, root: str, names: Mapping[str, str]) -> Description:
    padding, rows = config.count("pad_token_id", 1, minimum=0), architecture.max_positions
    if padding + 1 >= rows:
        config.refuse("pad_token_id", "it leaves no positions")
    architecture = dataclasses.replace(architecture, max_positions=rows - padding - 1, padding_id=padding)
    model, order = bert.name_embedding(architecture, root), [*range(padding + 1, rows), padding]
    table = Part(f"{root}.embeddings.position_embeddings.weight", (rows, architecture.hidden), rows=order)
    model.tensors["positions.weight"] = [table]
    bert.name_layers(model, root, names)
    model.classifier = Classifier.on_first_token(architecture.hidden, "classifier.dense", "classifier.out_proj")
    return model
