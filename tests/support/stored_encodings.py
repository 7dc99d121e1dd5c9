"""Writes a folder for tests/data that holds these encodings: python -m tests.support.stored_encodings OUT NAME ...

It is a tiny Llama of random codes. Beside it goes what transformers and numpy make of the same weights as floats.
"""

import itertools
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from stillshape.folder import Manifest, write_manifest
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns
from stillshape.graph_tools.compression.fitting import Compressed
from stillshape.graph_tools.fused import writer
from tests.support.encodings import random_codes
from tests.support.tiny import build_model, reference_logits

TOKEN_IDS = list(range(0, 32, 3))
_WIDTH = 288  # a whole superblock and a short one
_PARTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "gate": ("mlp.gate_proj",),
    "up": ("mlp.up_proj",),
}


def projection(matrix):
    """A number for each row, to which every weight matters."""
    return matrix.astype(np.float64) @ np.cos(np.arange(matrix.shape[1]))


def write(out, names):
    layers, wanted = -(-len(names) // 5), enumerate(itertools.cycle(names))
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 32, "tie_word_embeddings": True}
    model, fitted, expected = build_model("llama", **sizes, bos_token_id=0, eos_token_id=0), {}, {}
    for layer, (role, sources) in itertools.product(range(layers), _PARTS.items()):
        module, parts = f"layers.{layer}.{role}", []
        for source, (seed, name) in zip(sources, wanted, strict=False):
            parts.append(part := _of_usual_size(random_codes(name, 16, _WIDTH, seed)))
            model.get_parameter(f"model.layers.{layer}.{source}.weight").data = torch.tensor(part.dequantize(_WIDTH))
        fitted[module] = Compressed(parts, Columns())
        expected[module] = np.concatenate([projection(part.dequantize(_WIDTH)) for part in parts])
    (folder := out / "model").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        model.save_pretrained(home)
        compressor = SimpleNamespace(take=fitted.get, plan={}, sparsity=0.0)
        details = writer.write(Checkpoint(Path(home)), folder, "int8", None, compressor)
    (folder / "model.onnx").unlink()  # it is derived again, and would be most of the folder
    checksums = details.pop("checksums")
    write_manifest(folder, Manifest("fused", "int4", "random", 32, 320, None, [0], details, checksums=checksums))
    np.savez(out / "expected.npz", logits=reference_logits(model, TOKEN_IDS), **expected)


def _of_usual_size(part):
    """Its outermost scales are divided by the power of two that leaves its weights about 1/32 in size."""
    halvings = round(float(np.log2(32 * part.dequantize(_WIDTH).std())))
    if part.encoding.name == "mxfp4":
        return part._replace(scales=part.scales - np.uint8(halvings))
    field = next(name for name in ("row_scales", "super_scales", "scales") if getattr(part, name) is not None)
    return part._replace(**{field: np.ldexp(getattr(part, field), -halvings)})


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2:])
