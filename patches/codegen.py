"""CodeGen: GPT-J with one qkv matrix, cut into four shards that each hold queries, then values, then keys."""

import numpy as np

from stillshape.patches import gptj
from stillshape.patches.config import Config
from stillshape.patches.description import Description

_SHARDS = 4


def describe(config: Config) -> Description:
    if config.get("auto_map"):
        # CodeGen2 has this model type and these weight names, but eight shards in code of its own.
        config.refuse("auto_map", "this CodeGen variant needs remote code")
    model, rotated_rows = gptj.describe_without_qkv(config)
    if model.architecture.attention(0).heads % _SHARDS:
        config.refuse("n_head", f"it must be a multiple of {_SHARDS}")
    stored = np.arange(3 * model.architecture.hidden).reshape(_SHARDS, 3, -1)
    queries, values, keys = (stored[:, part].ravel() for part in range(3))
    rows = np.concatenate([queries[rotated_rows], keys[rotated_rows], values]).tolist()
    for index in range(len(model.architecture.layers)):
        model.linear(f"layers.{index}.qkv", f"transformer.h.{index}.attn.qkv_proj", bias=False, rows=rows)
    return model
