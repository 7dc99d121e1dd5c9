import contextlib
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stillshape
from stillshape import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph
from tests.support.exports import ENGINES, KEPT, assert_expected, open_pipeline, run_python
from tests.support.tiny import assert_logits_close, build_model, random_ids, reference_logits, save_checkpoint

FORMAT_1 = KEPT.parent / "portable-format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "model")


def test_a_folder_of_format_version_1_still_opens():
    assert_expected(open_pipeline(FORMAT_1), KEPT / "current-gemma")


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 2**20), st.integers(1, 300), st.integers(1, 200))
def test_binding_changes_the_dimensions_and_nothing_else(past, tokens, batch):
    before = onnx.load(FORMAT_1 / "decode.onnx", load_external_data=False)
    after = onnx.load_from_string(PortableGraph(FORMAT_1 / "decode.onnx").bind(Lengths(past + tokens, tokens, batch)))
    ports = [*after.graph.input, *after.graph.output]
    shapes = {port.name: [axis.dim_value for axis in port.type.tensor_type.shape.dim] for port in ports}
    assert shapes["attention_mask"] == [batch, past + tokens]
    assert (shapes["past_key_values.1.key"], shapes["present.1.key"]) == ([batch, 2, past, 8], [batch, 2, tokens, 8])
    for port in (*ports, *before.graph.input, *before.graph.output):
        port.type.tensor_type.ClearField("shape")
    assert after == before


def test_opening_imports_no_graph_library():
    code = (
        "import sys, stillshape\n"
        "stillshape.TextGenerationPipeline(sys.argv[1], sequence_length=100)([[1, 2]], max_new_tokens=2)\n"
        "print({'onnx', 'onnx_graphsurgeon', 'ml_dtypes', 'huggingface_hub', 'torch'} & set(sys.modules))"
    )
    assert run_python("-c", code, FORMAT_1).stdout == "set()\n"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_folder_of_links_as_in_the_hub_cache(engine, tmp_path):
    # DeepSparse's AVX-512 code crashes on heads of 8, which no real model has.
    checkpoint = save_checkpoint(model := build_model("llama", head_dim=64), tmp_path / "checkpoint")
    original = stillshape.export(
        checkpoint, tmp_path / "model", form="portable", precision="float32", sequence_length=48
    )
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "é snapshot").mkdir()
    for index, path in enumerate(original.iterdir()):
        (snapshot / path.name).symlink_to(shutil.copyfile(path, blobs / str(index)))
    with open_pipeline(snapshot, engine) as pipe:
        assert_logits_close(pipe.logits(random_ids(30)), reference_logits(model, random_ids(30)))


@pytest.mark.parametrize("name", ["decode.onnx", "prefill.onnx", "weights.bin"])
def test_truncated_and_missing_files_are_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(StillshapeError, match=f"{name} is truncated"):
        open_pipeline(folder)
    (folder / name).unlink()
    with pytest.raises(StillshapeError, match=f"{name} is missing"):
        open_pipeline(folder)


def test_weights_cannot_lie_outside_the_folder(folder):
    path = folder / "decode.onnx"
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin"))
    with pytest.raises(StillshapeError, match="names the file"):
        open_pipeline(folder)


def test_mutated_graphs_give_errors_only(folder):
    path, random = folder / "decode.onnx", np.random.default_rng(0)
    data, opened = path.read_bytes(), 0
    for _ in range(200):
        mutated = bytearray(data)
        mutated[-random.integers(1, 1500)] = random.integers(256)  # the inputs and outputs are at the end
        path.write_bytes(mutated)
        with contextlib.suppress(StillshapeError):
            stillshape.inspect(folder)
            opened += 1
    assert 0 < opened < 200
