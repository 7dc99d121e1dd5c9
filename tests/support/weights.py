"""A fused folder's matrices as its kernels read them."""

import json

import numpy as np

from stillshape.kernel_library import library_path
from tests.support.operators import linear, run_operator


def manifest_of(folder):
    return json.loads((folder / "stillshape.json").read_text())


def stored_matrix(folder, module):
    """Its encoding, and float32 [outputs, inputs], with its columns' scales and order undone."""
    tensors, data = manifest_of(folder)["details"]["tensors"], np.fromfile(folder / "weights.bin", np.uint8)

    def part(name):
        entry = tensors.get(f"{module if name == 'weight' else module.replace('.gate', '.up')}.{name}")
        return entry and data[entry["offset"] :][: entry["length"]]

    def run(*arguments, **options):
        return run_operator(library_path(), *arguments, **options)

    (rows, width), encoding = (tensors[f"{module}.weight"][field] for field in ("shape", "encoding"))
    columns = {
        name: part(name).view(np.float32) for name in ("column_scale", "column_offset") if part(name) is not None
    }
    if encoding.startswith("sparse"):  # to within the rounding of an input
        values = linear(run, np.eye(width, dtype=np.float32), part("weight"), rows, encoding, **columns).T
    else:
        inputs = {"ids": np.arange(rows, dtype=np.int32), "weights": part("weight"), **columns}
        values = run("Embedding", inputs, {"entries": rows, "width": width, "encoding": encoding})
    order = part("column_order")
    return encoding, values if order is None else values[:, np.argsort(order.view(np.float32))]


def llama_matrices(by_name, names=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")):
    """The first layer's, by our names, from a function that gives each by its own."""
    q, k, v, out, gate, up, down = map(by_name, names)
    roles = {"qkv": np.concatenate([q, k, v]), "out": out, "gate": gate, "up": up, "down": down}
    return {f"layers.0.{role}": matrix for role, matrix in roles.items()}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
