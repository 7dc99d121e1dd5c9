"""Whole steps of a model, where the threads meet, under ThreadSanitizer."""

import numpy as np
import onnx
import pytest

import stillshape
from stillshape.folder import open_folder
from stillshape.pipelines.engines.onnxruntime_fused import FusedEngine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment
from tests.kernels import building
from tests.support.tiny import random_ids

STEPS = [  # a prompt, a prompt beside decoding, and decoding with a draft past the first span of the context
    [Segment(0, 0, random_ids(140), 1)],
    [Segment(0, 140, [5], 1), Segment(1, 0, random_ids(9, 1), 2)],
    [Segment(0, 141, [6, 7, 8], 3, uncommitted=2), Segment(1, 9, [9], 1)],
]


@pytest.mark.full
@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize(
    ("name", "precision"),
    [("gemma3_text", "int4"), ("opt-350m", "float32"), ("granitemoehybrid", "int8"), ("gemma4_text", "int8")],
)
def test_no_two_threads_race_and_the_bits_are_those_of_one_thread(
    tiny, tmp_path, build, monkeypatch, name, precision, threads
):
    monkeypatch.setenv("STILLSHAPE_ISA", "portable")
    folder = stillshape.export(tiny(name).folder, tmp_path / "model", precision=precision)
    engine, graph = FusedEngine(open_folder(folder), EngineSettings(160, 1, 2)), onnx.load(folder / "model.onnx").graph
    (chain,), weights = graph.node, {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    values = {each.name: onnx.helper.get_attribute_value(each) for each in chain.attribute}
    attributes = {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}
    cache = engine._buffers["cache"].copy()
    for segments in STEPS:
        expected = engine.step(segments)
        inputs = {port: (weights | engine._buffers | {"cache": cache})[port] for port in chain.input}
        command = build(building.host_command, "portable")
        logits = building.run_in_host(
            command, "Chain", inputs, attributes | {"expected_threads": threads}, threads=threads
        )
        assert np.array_equal(logits[: len(expected)], expected)
