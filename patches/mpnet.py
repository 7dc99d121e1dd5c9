"""MPNet: RoBERTa with no token types, and with a bias on each score for the distance between its two tokens."""

import numpy as np

from stillshape.patches import bert, roberta
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part

_BUCKETS, _EXACT, _FARTHEST = 32, 8, 128  # whatever the config says, as in transformers
_NAMES = bert.NAMES | {
    **{"q": "attention.attn.q", "k": "attention.attn.k", "v": "attention.attn.v"},
    **{"out": "attention.attn.o", "attention_norm": "attention.LayerNorm"},
}


def describe(config: Config) -> Description:
    config = config.replace(type_vocab_size=0, pad_token_id=1)
    plain = bert.read_architecture(config)
    reach, heads = plain.max_positions, plain.attention(0).heads
    model = roberta.name_weights(config, plain.with_attention(reach=reach), "mpnet", _NAMES)
    stored = config.count("relative_attention_num_buckets", _BUCKETS, minimum=_BUCKETS)
    name, buckets = "mpnet.encoder.relative_attention_bias.weight", _buckets(reach)
    by_head = [
        Part(name, (stored,), rows=buckets, whole_shape=(stored, heads), key=(slice(None), head))
        for head in range(heads)
    ]
    for index in range(len(plain.layers)):
        model.tensors[f"layers.{index}.attention.distance_biases"] = by_head
    return model


def _buckets(reach: int) -> list[int]:
    """For each key - query. Near tokens have a bucket each, and far ones share, by the logarithm of their distance."""
    offsets = np.arange(1 - reach, reach)
    distances, each_side = np.abs(offsets), _BUCKETS // 2
    far = np.log2(distances.clip(_EXACT) / _EXACT) / np.log2(_FARTHEST / _EXACT) * (each_side - _EXACT)
    buckets = np.where(distances < _EXACT, distances, np.minimum(_EXACT + far.astype(int), each_side - 1))
    return list(map(int, buckets + each_side * (offsets > 0)))
