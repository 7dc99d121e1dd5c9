"""Our reading of ONNX Runtime's operators, with random settings, against ONNX Runtime running them."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
import transformers
from onnx_graphsurgeon.ir.tensor import LazyValues
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stillshape import StillshapeError
from stillshape.graph_tools.lifting.matrices import stacked
from stillshape.graph_tools.lifting.operations import Operations, Product
from stillshape.graph_tools.lifting.rotary_tables import read_rope_parameters
from stillshape.graph_tools.onnx_files.reading import read_graph
from stillshape.graph_tools.passes.editing import Builder
from stillshape.graph_tools.passes.fused_attention import expand_fused_attention
from stillshape.patches.config import Config
from stillshape.patches.rotary import read_rotary

MICROSOFT = "com.microsoft"
CACHES = ["past_key_values.0.key", "past_key_values.0.value"]


def new_graph(*inputs):
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(MICROSOFT, 1)]
    graph = gs.Graph(inputs=list(inputs), opset=21, import_domains=opsets)
    graph.ir_version = 10
    return graph, Builder(graph, "test")


def run(graph, **feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(gs.export_onnx(graph).SerializeToString(), options).run(None, feeds)


def attention_graph(random):
    """One GroupQueryAttention, whose input is looked up by token. Its result stands in for logits."""
    kv_heads, size, pairs = int(random.integers(1, 3)), 32, int(random.choice([8, 16]))
    heads = kv_heads * int(random.integers(1, 4))
    ids, mask = (gs.Variable(name, np.int64, [1, None]) for name in ("input_ids", "attention_mask"))
    pasts = [gs.Variable(name, np.float32, [1, kv_heads, None, size]) for name in CACHES]
    graph, build = new_graph(ids, mask, *pasts)
    widths = np.array([heads, kv_heads, kv_heads]) * size
    widths = [widths.sum()] if random.random() < 0.5 else widths
    qkv = [build("Gather", random.standard_normal((50, width), "f4"), ids) for width in widths]
    angles, nothing = np.outer(np.arange(40), random.random(pairs)).astype("f4"), gs.Variable.empty()
    total = build.cast(build.size(mask, 1), np.int32)
    last = build.cast(build("Sub", build.size(mask, [1]), 1), np.int32)
    settings = {"do_rotary": int(random.random() < 0.8), "rotary_interleaved": int(random.integers(2))}
    choices = {"scale": 0.3, "softcap": 2.0, "local_window_size": int(random.integers(1, 7)), "smooth_softmax": 1}
    settings |= {name: value for name, value in choices.items() if random.random() < 0.5}
    tables = [np.cos(angles), np.sin(angles)] if settings["do_rotary"] else [nothing, nothing]
    sinks = [nothing, nothing, random.standard_normal(heads, "f4")] if random.random() < 0.4 else []
    operands = [*[*qkv, nothing, nothing][:3], *pasts, last, total, *tables, *sinks]
    result = build(
        "GroupQueryAttention", *operands, domain=MICROSOFT, num_heads=heads, kv_num_heads=kv_heads, **settings
    )
    result.name, result.dtype = "logits", np.float32
    presents = [gs.Variable(f"present.0.{part}", np.float32) for part in ("key", "value")]
    result.inputs[0].outputs += presents
    graph.outputs = [result, *presents]
    return graph, np.zeros((1, kv_heads, 0, size), "f4")


@pytest.mark.parametrize("seed", range(30))
def test_expanded_attention_under_padding_is_the_operator_without(seed):
    random = np.random.default_rng(seed)
    graph, empty = attention_graph(random)
    ids, start = random.integers(50, size=(1, 12)), int(random.integers(10))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), **dict.fromkeys(CACHES, empty)}
    expected, *caches = run(graph, **feeds)

    assert expand_fused_attention(graph).count == 1
    count, unused = 12 - start, ((0, 0), (0, 0), (0, 20 - start), (0, 0))
    padded = {
        name: np.pad(rows[:, :, :start], unused, constant_values=9) for name, rows in zip(CACHES, caches, strict=True)
    }
    mask = np.concatenate([np.arange(20) < start, np.arange(count + 3) < count])[None].astype(np.int64)
    new = {"input_ids": ids[:, start:], "position_ids": np.arange(start, 12)[None]}
    new = {name: np.pad(values, ((0, 0), (0, 3))) for name, values in new.items()}
    actual, keys, _ = run(graph, attention_mask=mask, **new, **padded)
    np.testing.assert_allclose(actual[:, :count], expected[:, start:], atol=2e-5)
    np.testing.assert_allclose(keys[:, :, 20 : 20 + count], caches[0][:, :, start:], atol=2e-5)


def packed_product(build, x, outputs, inputs, random):
    bits, block = int(random.choice([4, 8])), int(random.choice([16, 32, 128]))
    groups = -(-inputs // block)
    codes = random.integers(256, size=(outputs, groups, block * bits // 8), dtype="u1")
    choices = [[], [random.integers(256, size=(outputs, -(-groups * bits // 8)), dtype="u1")]]
    choices += [[random.random((outputs, groups), "f4") * 15]] if bits == 4 else []
    scales, zeros = random.standard_normal((outputs, groups), "f4"), choices[random.integers(len(choices))]
    settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    return build("MatMulNBits", x, codes, scales, *zeros, domain=MICROSOFT, **settings)


def dequantized_product(build, x, outputs, inputs, random):
    dtype = [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4][random.integers(4)]
    lowest, by_input, axis = ml_dtypes.iinfo(dtype).min, random.random() < 0.5, int(random.integers(2))
    shape = [inputs, outputs] if by_input else [outputs, inputs]
    blocked = [-(-size // 16) if index == axis else size for index, size in enumerate(shape)]
    scaled, block = [([], 0), ([shape[axis]], 0), (blocked, 16)][random.integers(3)]
    codes, zeros = (
        np.asarray(random.integers(lowest, lowest + 16, size=size)).astype(dtype) for size in (shape, scaled)
    )
    scales = np.asarray(random.random(scaled), "f4")
    codes, zeros = (
        gs.Constant(name, LazyValues(onnx.numpy_helper.from_array(values, name)))  # packed as onnx packs them
        for name, values in (("codes", codes), ("zeros", zeros))
    )
    weights = build("DequantizeLinear", codes, scales, zeros, axis=axis, block_size=block)
    return build("Gemm", x, weights, random.standard_normal(outputs, "f4"), transB=int(not by_input))


def integer_product(build, x, outputs, inputs, random):
    """Its input is rounded, so it is given whole numbers of its steps."""
    size, step, zero = [outputs] if random.random() < 0.5 else [], np.array(0.25, "f4"), np.array(100, "u1")
    codes, zeros = (np.asarray(random.integers(256, size=shape), "u1") for shape in ((inputs, outputs), size))
    sums = build("MatMulInteger", build("QuantizeLinear", x, step, zero), codes, zero, zeros)
    biased = build("Add", sums, random.integers(-900, 900, outputs, "i4"))
    return build("Mul", build.cast(biased, np.float32), np.asarray(random.random(size), "f4"))


def trained_product(build, x, outputs, inputs, random):
    scales, zeros = random.random(outputs, "f4") / 50 + 0.01, random.integers(-9, 9, outputs, "i1")
    codes = build("QuantizeLinear", random.standard_normal((outputs, inputs), "f4"), scales, zeros, axis=0)
    return build("MatMul", x, build("Transpose", build("DequantizeLinear", codes, scales, zeros, axis=0)))


@pytest.mark.parametrize("make", [packed_product, dequantized_product, integer_product, trained_product])
@pytest.mark.parametrize("seed", range(12))
def test_a_quantized_product_is_read_as_it_runs(make, seed, tmp_path):
    random = np.random.default_rng(seed)
    outputs, inputs = random.integers(20, 150, 2).tolist()
    graph, build = new_graph(x := gs.Variable("input_ids", np.float32, [None, inputs]))
    graph.outputs = [make(build, x, outputs, inputs, random)]
    graph.outputs[0].dtype = np.float32
    probes = np.eye(inputs + 1, inputs, dtype="f4")  # each input alone, and then none
    (expected,) = run(graph, input_ids=probes)

    onnx.save(gs.export_onnx(graph), path := Path(tmp_path, "model.onnx"))
    (product,) = Operations(read_graph(path), path).of_kind(Product)
    order = random.permutation(2 * outputs)
    twice = stacked([product.matrix, product.matrix]).read(order)[np.argsort(order)]
    for matrix in product.matrix.read(np.arange(outputs)), twice[outputs:]:
        actual = probes @ matrix.T + (0 if product.bias is None else product.bias)
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


ROPES = [
    {"rope_type": "default", "rope_theta": 500000.0},
    {"rope_type": "default", "rope_theta": 283461213.0},
    {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192},
    {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 4096}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rope", ROPES)
def test_a_rotation_is_recovered_from_its_tables(rope, dtype):
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=32768, rope_parameters=dict(rope))
    default = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding.compute_default_rope_parameters
    frequencies, scale = ROPE_INIT_FUNCTIONS.get(rope["rope_type"], default)(config)
    angles = np.outer(np.arange(32768, dtype="f4"), frequencies.numpy())
    found = read_rope_parameters(*((turn(angles) * scale).astype(dtype) for turn in (np.cos, np.sin)), 64)
    rotary, _ = read_rotary(Config({"rope_parameters": found}), 64, 32768, partial=False)
    assert np.abs(np.array(rotary.frequencies) - frequencies.numpy()).max() * 32768 < 0.02  # radians, at the end
    assert rotary.scale == pytest.approx(scale, rel=1e-3)
    assert found["rope_theta"] == 500000 or rope is not ROPES[0]


def test_tables_of_no_steady_rotation_are_refused():
    angles = np.outer(np.arange(300.0) ** 1.01, [0.5, 0.01]).astype("f4")
    with pytest.raises(StillshapeError, match="steady rate"):
        read_rope_parameters(np.cos(angles), np.sin(angles), 4)
