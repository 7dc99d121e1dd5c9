"""Sixteen int8 layers of 4096 x 4096, on our kernels and on DeepSparse, which has one scale for each tensor."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks import report
from benchmarks.timing import ratio
from stillshape import kernel_library
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.weights.encodings import BLOCK, EVEN
from stillshape.graph_tools.weights.pack import pack_matrix
from stillshape.graph_tools.weights.quantized import Quantized
from stillshape.pipelines.engines import deepsparse, deepsparse_install
from stillshape.pipelines.engines.deepsparse_process import WorkerProcess

LAYERS, WIDTH, WEIGHT_STEP, INPUT_STEP = 16, 4096, 2.5e-4, 0.04
SHARES_OF_ZEROS = 0, 0.5, 0.7

Run = Callable[[], object]


def model(nodes: list[onnx.NodeProto], constants: dict[str, np.ndarray], rows: int, *domains: str) -> onnx.ModelProto:
    x, y = (helper.make_tensor_value_info(f"x{index}", onnx.TensorProto.FLOAT, [rows, WIDTH]) for index in (0, LAYERS))
    graph = helper.make_graph(nodes, "stack", [x], [y], [numpy_helper.from_array(v, k) for k, v in constants.items()])
    opsets = [helper.make_opsetid("", 13), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=7)


def on_our_kernels(codes: np.ndarray, x: np.ndarray, threads: int) -> Run:
    scales = np.full((WIDTH, WIDTH // BLOCK), WEIGHT_STEP, np.float16)
    encoding, _, pieces = pack_matrix([Quantized(EVEN[8], codes.reshape(WIDTH, -1, BLOCK), scales)])
    nodes = [
        helper.make_node("Linear", [f"x{i}", f"w{i}"], [f"x{i + 1}"], domain=OPERATOR_DOMAIN) for i in range(LAYERS)
    ]
    for node in nodes:
        node.attribute.extend(map(helper.make_attribute, ("inputs", "outputs", "encoding"), (WIDTH, WIDTH, encoding)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # keeps equal weights apart
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(kernel_library.library_path())
    weights = {f"w{index}": np.concatenate(pieces) for index in range(LAYERS)}
    session = onnxruntime.InferenceSession(model(nodes, weights, len(x), OPERATOR_DOMAIN).SerializeToString(), options)
    return lambda: session.run(None, {"x0": x})


def on_deepsparse(worker: WorkerProcess, codes: np.ndarray, x: np.ndarray, threads: int) -> Run:
    nodes, constants = [], {"zero": np.uint8(128), "step": np.float32(INPUT_STEP)}
    constants |= {"rescale": np.float32(INPUT_STEP * WEIGHT_STEP), "bias": np.zeros(WIDTH, np.int32)}
    for i in range(LAYERS):
        constants[f"w{i}"] = np.roll(codes.T, i, 0).view(np.uint8) ^ np.uint8(
            128
        )  # unlike each other, so none is shared
        nodes += [
            helper.make_node("QuantizeLinear", [f"x{i}", "step", "zero"], [f"q{i}"]),
            helper.make_node("MatMulInteger", [f"q{i}", f"w{i}", "zero", "zero"], [f"p{i}"]),
            helper.make_node("Add", [f"p{i}", "bias"], [f"s{i}"]),
            helper.make_node("Cast", [f"s{i}"], [f"f{i}"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"f{i}", "rescale"], [f"x{i + 1}"]),
        ]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model(nodes, constants, len(x)), path := str(Path(folder, "stack.onnx")))
        if worker.ask("compile", path, threads) < 0.9:
            raise RuntimeError("DeepSparse did not optimize the stack, so this would be no fair comparison")
    os.pwrite(worker.memory, x.tobytes() * 2, 0)
    places = {"x0": ("float32", x.shape, 0), f"x{LAYERS}": ("float32", x.shape, x.nbytes)}
    binding = worker.ask("bind", path, 0, 2 * x.nbytes, places)
    return lambda: worker.ask("run", binding)


def milliseconds(run: Run, repeats: int) -> float:
    time.sleep(0.3)  # for the other's threads to stop spinning
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - began))
    return median(times)


def table(threads: int, rounds: int) -> str:
    deepsparse.require_available()
    random, cells = np.random.default_rng(0), []
    for zeros in SHARES_OF_ZEROS:
        codes = random.integers(-127, 128, (WIDTH, WIDTH), np.int8) * (random.random((WIDTH, WIDTH)) >= zeros)
        cells.append([f"{zeros:.0%} zeros"])
        for rows, repeats in (1, 15), (64, 3):
            x = random.standard_normal((rows, WIDTH), np.float32)
            with contextlib.closing(WorkerProcess(deepsparse_install.interpreter())) as worker:
                runs = on_our_kernels(codes, x, threads), on_deepsparse(worker, codes, x, threads)
                ours, theirs = zip(*([milliseconds(run, repeats) for run in runs] for _ in range(rounds)), strict=True)
            cells[-1] += [f"{median(theirs):.1f} ms", f"{median(ours):.1f} ms ({ratio(theirs, ours):.2f} x)"]
    header = ["Stack", "DeepSparse, 1 row", "Ours, 1 row", "DeepSparse, 64 rows", "Ours, 64 rows"]
    return report.table(header, cells)
