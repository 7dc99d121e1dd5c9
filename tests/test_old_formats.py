"""Folders of every earlier format version open as they are. A new one has the current version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.folder import FORMAT_VERSION, open_folder
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.graph_tools.weights.encodings import ENCODINGS
from tests.support.stored_encodings import TOKEN_IDS, projection
from tests.support.tiny import assert_logits_close
from tests.support.weights import manifest_of, relative_error, stored_matrix

KEPT = Path(__file__).parent / "data" / "fused-format-1"
FOLDERS = sorted(path.parent.name for path in KEPT.glob("*/stillshape.json"))


# Of a row's range. Instruction sets round a layer's inputs differently, and differ by up to two thirds of these.
ROUNDING = {"calibrated": 0.042, "int8": 0.023, "sparse-int8": 0.011, "int4": 0.01, "sparse-int4": 0.006}


def assert_unchanged(folder, name):
    pipe = TextGenerationPipeline(folder)
    logits = pipe.logits("the old sea🦉 and the sand on its shore")
    assert_logits_close(logits, np.load(KEPT / "released.npz")[name], ROUNDING.get(name, 2e-6))
    if name.startswith("float"):
        assert_logits_close(
            pipe.logits("the old sea🦉")[-3:], np.load(KEPT / "expected.npz")[f"{name} transformers"], 2e-3
        )
    assert pipe.chat([{"role": "user", "content": "Hi"}], max_new_tokens=2).sequences[0].startswith("[user] Hi")


@pytest.mark.parametrize("name", FOLDERS)
def test_it_opens_as_it_is_and_with_its_graph_derived_again(name, tmp_path):
    assert_unchanged(KEPT / name, name)
    manifest = shutil.copytree(KEPT / name, tmp_path / name) / "stillshape.json"
    manifest.write_text(manifest.read_text().replace("ai.stillshape.v1", "ai.stillshape.v0"))
    (tmp_path / name / "model.onnx").write_bytes(b"for other operators")
    assert_unchanged(tmp_path / name, name)


def test_every_encoding_is_kept():
    folders = [path.parent for path in KEPT.parent.glob("fused-format*/*/stillshape.json")]
    encodings = {encoding for folder in folders for encoding in stillshape.inspect(folder)["matrices"]}
    assert encodings == {*ENCODINGS, "sparse_int8", "sparse_int4"}


@pytest.mark.parametrize("version", [2, 3, 4])
def test_versions_2_to_4(version, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_ISA", "portable")  # so narrow a model feels how each set rounds its inputs
    home, name = KEPT.with_name("fused-formats-2-to-4"), f"format-{version}"
    report = stillshape.inspect(home / name)
    assert (report["format_version"], report["damaged_files"]) == (version, [])
    logits = TextGenerationPipeline(home / name).logits(list(range(3, 100, 6)))
    assert_logits_close(logits, np.load(home / "released.npz")[name], 0.02)


@pytest.mark.parametrize("name", ["plain", "mixture"])
def test_version_5(name):
    home = KEPT.with_name("fused-format-5")
    report = stillshape.inspect(home / name)
    assert {"compact_int4", "compact_int5", "compact_int6"} <= set(report["matrices"])
    assert report["damaged_files"] == [] and report["quality"]["loss"] == "heavy"
    logits = TextGenerationPipeline(home / name).logits("the old sea🦉 and the sand")
    assert_logits_close(logits, np.load(home / "released.npz")[name], 0.02)  # an input may round the other way


def test_version_6():
    home = KEPT.with_name("fused-format-6")
    expected = dict(np.load(home / "expected.npz"))
    assert stillshape.inspect(home / "model")["damaged_files"] == []
    assert_logits_close(TextGenerationPipeline(home / "model").logits(TOKEN_IDS), expected.pop("logits"), 0.02)
    for module, rows in expected.items():
        assert relative_error(projection(stored_matrix(home / "model", module)[1]), rows) < 1e-5, module


@pytest.mark.parametrize(("name", "released"), [("gemma3_text", "format-2"), ("lfm2", "format-3")])
def test_a_new_export_is_the_same_model_as_the_released_one(tiny, tmp_path, name, released):
    old, new = KEPT.with_name("fused-formats-2-to-4") / released, stillshape.export(tiny(name).folder, tmp_path / "out")
    assert FusedLayout.of(open_folder(new)).architecture == FusedLayout.of(open_folder(old)).architecture
    assert manifest_of(new)["format_version"] == FORMAT_VERSION


def test_a_copy_of_an_old_folder_has_the_current_version():
    report = stillshape.inspect(KEPT.with_name("portable-format-1"), precision="int8")
    assert report["format_version"] == FORMAT_VERSION


def test_a_newer_format_says_to_upgrade(tmp_path):
    (tmp_path / "stillshape.json").write_text(json.dumps({"format_version": 1000}))
    with pytest.raises(StillshapeError, match="Upgrade Stillshape"):
        TextGenerationPipeline(tmp_path)
