"""A fused folder's matrices as its kernels read them."""

import json

import numpy as np

from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.kernel_library import library_path
from tests.support.operators import linear, look_up, run_operator


def manifest_of(folder):
    return json.loads((folder / "stillshape.json").read_text())


def stored_matrix(folder, module):
    """Its parts' encodings, and float32 [outputs, inputs], with its columns' scales and order undone."""
    tensors, data = manifest_of(folder)["details"]["tensors"], np.fromfile(folder / "weights.bin", np.uint8)

    def part(name):
        entry = tensors.get(f"{module if name == 'weight' else module.replace('.gate', '.up')}.{name}")
        return entry and data[entry["offset"] :][: entry["length"]]

    def run(*arguments, **options):
        return run_operator(library_path(), *arguments, **options)

    stored = tensors[f"{module}.weight"]
    (rows, width), weights = stored["shape"], part("weight")
    columns = {
        name: part(name).view(np.float32) for name in ("column_scale", "column_offset") if part(name) is not None
    }
    parts, values = stored.get("parts", [(stored["encoding"], rows)]), []
    for encoding, count in parts:
        if encoding in ENCODINGS:
            own, weights = np.split(weights, [ENCODINGS[encoding].matrix_bytes(count, width)])
            values.append(look_up(run, own, count, encoding, width, **columns))
        else:  # it has a bitmask, and is read to within the rounding of an input
            values.append(linear(run, np.eye(width, dtype=np.float32), weights, count, encoding, **columns).T)
    encoding, values = " ".join(encoding for encoding, _ in parts), np.concatenate(values)
    order = part("column_order")
    return encoding, values if order is None else values[:, np.argsort(order.view(np.float32))]


def llama_matrices(by_name, names=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")):
    """The first layer's, by our names, from a function that gives each by its own."""
    q, k, v, out, gate, up, down = map(by_name, names)
    roles = {"qkv": np.concatenate([q, k, v]), "out": out, "gate": gate, "up": up, "down": down}
    return {f"layers.0.{role}": matrix for role, matrix in roles.items()}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
