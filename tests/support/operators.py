"""Running one of our operators alone."""

import os

import numpy as np
import onnxruntime as ort
from onnx import helper

from stillshape.graph_tools.fused.chain import INPUT_PORTS
from stillshape.graph_tools.fused.layout import CACHE_BLOCK_BYTES, OPERATOR_DOMAIN
from stillshape.graph_tools.weights.pack import pack_matrix

# Set by the sanitizer test, which runs other tests again on its own build.
OTHER_BUILD = os.environ.get("STILLSHAPE_TEST_LIBRARY")


def ints(*values):
    return np.array(values, np.int32)


def one_place(positions, position_bytes, fixed_bytes=0, pooled=False):
    """The inputs `cache` and `places`, for two slots. Place 1 follows a spare block, and stale bytes read as NaN."""
    blocks = 1 + 2 * -(-(fixed_bytes + positions * position_bytes) // CACHE_BLOCK_BYTES)
    place = [1, 2 * positions, position_bytes, 0] if pooled else [1, positions, position_bytes, 2]
    return {"cache": np.full((blocks, CACHE_BLOCK_BYTES), 255, np.uint8), "places": ints([0, 1, 1, 1], place)}


def run_operator(library, operator, inputs, attributes=None, *, threads=1, in_place=True):
    """The first output. A `cache` input is updated in place."""
    # Fresh copies end where their data ends, so that a sanitizer sees any read past it.
    arrays = {name: array if name == "cache" else array.copy() for name, array in inputs.items() if array is not None}
    ports = [name if name in arrays else "" for name in INPUT_PORTS[operator].split()]
    outputs = {"y": 1, "updated": 2} if "cache" in arrays else {"y": 1}  # name -> ONNX element type
    node = helper.make_node(operator, ports, list(outputs), domain=OPERATOR_DOMAIN)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in (attributes or {}).items())
    graph = helper.make_graph(
        [node],
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in arrays.items()
        ],
        [helper.make_tensor_value_info(name, element, None) for name, element in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(OPERATOR_DOMAIN, 1)]
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    binding.bind_output("y")
    if "cache" in arrays:
        cache = arrays["cache"] if in_place else arrays["cache"].copy()
        binding.bind_output("updated", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy().copy()


def linear(run, x, weights, outputs, encoding, attributes=None, threads=1, **inputs):
    sizes = {"inputs": x.shape[-1], "outputs": outputs, "encoding": encoding}
    return run("Linear", {"x": x, "weights": weights, **inputs}, sizes | (attributes or {}), threads=threads)


def packed(quantized, sparse=False):
    """What `linear` takes after x."""
    encoding, rows, pieces = pack_matrix([quantized], sparse=sparse)
    return np.concatenate(pieces), rows, encoding


def look_up(run, weights, entries, encoding, width, **inputs):
    """The whole table."""
    inputs |= {"ids": np.arange(entries, dtype=np.int32), "weights": weights}
    return run("Embedding", inputs, {"entries": entries, "width": width, "encoding": encoding})


def normalize(x, kind, weight, bias, epsilon):
    x = x.astype(np.float64)
    centred = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon) * weight + (0 if bias is None else bias)
