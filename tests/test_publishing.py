"""Exports and cached conversions appear whole or not at all."""

import json
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.folder import folder_bytes
from tests.support.exports import run_python, run_stillshape

KILLED = """
import os, sys, stillshape
from stillshape.graph_tools.fused import writer
writer.build_graph = lambda layout: os.kill(os.getpid(), 9)
stillshape.export(sys.argv[1], sys.argv[2], precision="int4")
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("mishap", ["kill", "full disk"])
def test_a_failed_export_leaves_what_was_there_and_the_next_cleans_up(tiny, tmp_path, mishap, replacing):
    source, out = tiny("llama").folder, tmp_path / "out"
    before = contents(stillshape.export(source, out)) if replacing else None
    if mishap == "kill":
        assert run_python("-c", KILLED, source, out).returncode == -9
    else:
        done = run_stillshape(
            "export", source, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30000,) * 2)
        )
        assert (done.returncode, done.stderr) == (1, f"error: Cannot write {out}: File too large.\n")
    assert (contents(out) if out.exists() else None) == before
    stillshape.export(source, out)
    assert os.listdir(tmp_path) == ["out"]


def test_processes_that_need_one_conversion_make_it_once(tiny, tmp_path):
    command = [sys.executable, "-m", "stillshape", "generate", tiny("llama").folder, "a", "--max-new-tokens", "5"]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "env": os.environ | {"STILLSHAPE_CACHE": str(tmp_path)},
    }
    results = [process.communicate() for process in [subprocess.Popen(command, **options) for _ in range(3)]]
    assert len({text for text, _ in results}) == 1 and results[0][0].strip()
    assert sum(b"converting" in notices for _, notices in results) == len(os.listdir(tmp_path / "models")) == 1


def test_exporting_again_neither_grows_the_folder_nor_disturbs_its_user(tiny, tmp_path):
    source, out = tiny("llama").folder, tmp_path / "out"
    size, pipe = folder_bytes(stillshape.export(source, out)), TextGenerationPipeline(out)
    expected = pipe.logits("an old")
    stillshape.export(source, out, form="portable")
    assert np.array_equal(pipe.logits("an old"), expected)
    assert folder_bytes(stillshape.export(source, out)) == size


@pytest.mark.parametrize("exported", [False, True])
def test_files_of_others_are_never_replaced(tiny, tmp_path, exported):
    source, out = tiny("llama").folder, tmp_path / "out"
    stillshape.export(source, out) if exported else out.mkdir()
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    for destination, message in (out, "notes.txt"), (source, "did not write"), (out / "notes.txt", "is a file"):
        with pytest.raises(StillshapeError, match=message):
            stillshape.export(source, destination)
    assert contents(out) == before


def test_an_edited_checkpoint_is_converted_again(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    weights, config = folder / "model.safetensors", folder / "config.json"
    first, stamp = TextGenerationPipeline(folder, precision="float32").logits("a"), weights.stat()
    tensors = load_file(weights)
    save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, weights, {"format": "pt"})
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert np.array_equal(TextGenerationPipeline(folder, precision="float32").logits("a"), -first)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 99}))
    assert TextGenerationPipeline(folder, precision="float32").sequence_length == 99


def test_clearing_the_cache_spares_what_is_not_ours(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    (tmp_path / "models" / "mine").mkdir(parents=True)
    TextGenerationPipeline(tiny("llama").folder)
    assert "-int8-" in run_stillshape("cache").stdout
    assert run_stillshape("cache", "clear").stdout.startswith("Removed")
    assert os.listdir(tmp_path / "models") == ["mine"]


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tiny, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "file"))
    with pytest.raises(StillshapeError, match=r"Cannot write .*STILLSHAPE_CACHE"):
        TextGenerationPipeline(tiny("llama").folder)
