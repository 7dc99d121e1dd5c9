"""Folders that the first release wrote must open in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.tiny import assert_logits_close

KEPT = Path(__file__).parent / "data" / "fused-format-1"
FOLDERS = sorted(path.parent.name for path in KEPT.glob("*/stillshape.json"))


def assert_unchanged(folder, name):
    pipe, expected = TextGenerationPipeline(folder), np.load(KEPT / "expected.npz")
    logits, is_float = pipe.logits("the old sea🦉")[-3:], name.startswith("float")
    assert_logits_close(
        logits, expected[f"{name} released"], 1e-5 if is_float else 0.02
    )  # kernels round inputs differently
    assert_logits_close(logits, expected[f"{name} transformers"], 2e-3 if is_float else 0.2)
    assert pipe.chat([{"role": "user", "content": "Hi"}], max_new_tokens=2).sequences[0].startswith("[user] Hi")


@pytest.mark.parametrize("name", FOLDERS)
def test_it_opens_as_it_is_and_with_its_graph_derived_again(name, tmp_path):
    assert_unchanged(KEPT / name, name)
    manifest = shutil.copytree(KEPT / name, tmp_path / name) / "stillshape.json"
    manifest.write_text(manifest.read_text().replace("ai.stillshape.v1", "ai.stillshape.v0"))
    (tmp_path / name / "model.onnx").write_bytes(b"for other operators")
    assert_unchanged(tmp_path / name, name)


def test_every_encoding_is_kept():
    encodings = {encoding for name in FOLDERS for encoding in stillshape.inspect(KEPT / name)["matrices"]}
    assert encodings == {"float32", "float16", "int8", "int6", "int5", "int4", "sparse_int8", "sparse_int4"}


def test_a_newer_format_says_to_upgrade(tmp_path):
    (tmp_path / "stillshape.json").write_text(json.dumps({"format_version": 1000}))
    with pytest.raises(StillshapeError, match="Upgrade Stillshape"):
        TextGenerationPipeline(tmp_path)
