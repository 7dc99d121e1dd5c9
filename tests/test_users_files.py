"""No command loses a file that a user wrote or edited."""

import json
import os
import shutil

import pytest
from typer.testing import CliRunner

import stillshape
from stillshape import StillshapeError, cache
from stillshape.cli import build_app
from stillshape.folder import list_files
from stillshape.pipelines.commands import exporting
from tests.support.exports import KEPT, copy_sample

RELEASED = KEPT.with_name("fused-formats-2-to-4") / "format-2"  # release 0.1's export of tiny("gemma3_text")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in list_files(folder)}


def edit(file):
    """So that it still opens."""
    if file.name == "stillshape.json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"end_token_ids": [7]}))
    else:
        file.write_bytes(file.read_bytes() + b" ")
    return file.read_bytes()


def run(*words):
    return CliRunner().invoke(build_app(), list(map(str, words)))


@pytest.mark.parametrize("form", ["fused", "portable", "coreml", "rewritten"])
def test_no_file_of_an_export_is_lost_once_it_is_edited(tiny, tmp_path, capsys, form):
    def write(out):
        if form == "rewritten":
            return stillshape.rewrite(KEPT / "legacy-gpt2", out, 16)
        return stillshape.export(tiny("gpt2").folder, out, form=form, sequence_length=8)

    original = write(write(tmp_path / "original"))
    assert os.listdir(tmp_path) == ["original"]
    weights = json.loads((original / "stillshape.json").read_text())["checksums"]
    settings = set(list_files(original)) - set(weights)
    assert {"stillshape.json", "tokenizer.json", "tokenizer_config.json"} <= settings
    for name in settings:
        out = shutil.copytree(original, tmp_path / f"with {name}")
        edit(out / name)
        before = contents(out)
        with pytest.raises(StillshapeError, match=rf"edited after the export \({name}\)"):
            write(out)
        assert contents(out) == before

    # These may only be damaged, and exporting again is the remedy for that.
    edited = {name: edit(original / name) for name in weights}
    assert stillshape.verify(write(original))["ok"]
    assert contents(tmp_path / "original.kept") == edited and "original.kept" in capsys.readouterr().err


def test_an_edit_is_not_damage_and_a_deleted_file_is_no_edit(tiny, tmp_path):
    out = stillshape.export(tiny("llama").folder, tmp_path / "out")
    edit(out / "chat_template.jinja")
    assert stillshape.verify(out)["ok"]
    (out / "chat_template.jinja").unlink()
    assert (stillshape.export(tiny("llama").folder, out) / "chat_template.jinja").exists()


def test_an_edit_during_the_export_is_seen(tiny, tmp_path, monkeypatch):
    out = stillshape.export(tiny("llama").folder, tmp_path / "out")
    monkeypatch.setattr(exporting, "appraise_if_lossy", lambda *_: edit(out / "tokenizer.json"))
    with pytest.raises(StillshapeError, match="edited after the export"):
        stillshape.export(tiny("llama").folder, out)


def test_a_link_to_a_folder_and_a_broken_manifest_are_refused(tiny, tmp_path):
    out = stillshape.export(tiny("llama").folder, tmp_path / "out")
    (out / "source").symlink_to(tiny("llama").folder)
    with pytest.raises(StillshapeError, match=r"did not write \(source\)"):
        stillshape.export(tiny("llama").folder, out)
    (out / "stillshape.json").write_text("{")
    with pytest.raises(StillshapeError, match="Delete it, or give a new folder"):
        stillshape.export(tiny("llama").folder, out)


def test_an_untouched_export_of_the_release_is_replaced(tiny, tmp_path):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    stillshape.export(shutil.copytree(tiny("gemma3_text").folder, tmp_path / "gemma3_text"), out, precision="float16")
    assert stillshape.inspect(out)["precision"] == "float16"
    # Another version of the tokenizers library may spell the same tokenizer in other bytes.
    assert set(list_files(tmp_path / "out.kept")) <= {"tokenizer.json"}


@pytest.mark.parametrize("name", list_files(RELEASED))
def test_an_edit_to_an_export_of_the_release_is_kept(tiny, tmp_path, capsys, name):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    (tmp_path / "out.kept").write_text("mine")
    edited = edit(out / name)
    stillshape.export(tiny("gemma3_text").folder, out)
    assert (tmp_path / "out.kept-2" / name).read_bytes() == edited and "out.kept-2" in capsys.readouterr().err
    assert (tmp_path / "out.kept").read_text() == "mine"


@pytest.mark.parametrize("exchanges", [True, False])
def test_files_beside_the_output_are_not_mistaken_for_an_exports_own(tiny, tmp_path, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr("stillshape.system._RENAME_EXCHANGE", -1)
    for name in ".out.lock", ".out.partial/notes", ".out.replaced/notes", ".out.progress/notes":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (text := tmp_path / "text").write_text("the old sea and the sand on its shore\n" * 20)
    before = contents(tmp_path)
    stillshape.export(tiny("llama").folder, tmp_path / "out")
    shutil.rmtree(stillshape.export(tiny("llama").folder, tmp_path / "out", precision="int8", calibration=text))
    assert contents(tmp_path) == before


def test_the_graph_for_viewing_overwrites_nothing(tiny, tmp_path):
    source = shutil.copytree(tiny("llama").folder, tmp_path / "source")
    other = copy_sample("current-llama", tmp_path / "other") / "model.onnx"
    (link := tmp_path / "link.onnx").symlink_to(other)
    before = contents(tmp_path)
    for target in source / "model.safetensors", source / "config.json", other, link:
        assert "exists, and is not this graph" in str(run("inspect", source, "--graph", target).exception)
    assert contents(tmp_path) == before
    (empty := tmp_path / "empty.onnx").touch()
    for target in tmp_path / "new.onnx", tmp_path / "new.onnx", empty:
        assert run("inspect", source, "--graph", target).exit_code == 0
    assert empty.read_bytes() == (tmp_path / "new.onnx").read_bytes() != b""


@pytest.fixture
def entry(tiny, tmp_path, monkeypatch):
    """The one conversion in a new cache."""
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    stillshape.inspect(tiny("llama").folder)
    return cache.entries()[0]


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "stillshape.json", "notes.txt"])
def test_clearing_the_cache_keeps_what_was_edited_in_it(entry, tmp_path, name):
    (entry / name).touch()
    edited = edit(entry / name)
    assert str(tmp_path / "kept") in run("cache", "clear").stderr
    assert not cache.entries() and contents(tmp_path / "kept") == {f"{entry.name}/{name}": edited}


def test_in_an_entry_of_the_release_an_edit_is_told_by_its_date(entry, tmp_path):
    old = shutil.copytree(RELEASED, entry.with_name(f"old-int8-{'0' * 20}"))
    for name in list_files(old):
        os.utime(old / name, (1000, 1000))
    edited = edit(old / "chat_template.jinja")
    cache.clear()
    assert contents(tmp_path / "kept") == {f"{old.name}/chat_template.jinja": edited}


def test_a_new_conversion_names_the_edits_that_it_leaves_behind(entry, tiny, monkeypatch, capsys):
    edited = edit(entry / "chat_template.jinja")
    monkeypatch.setattr(cache, "CONVERTER_REVISION", cache.CONVERTER_REVISION + 1)
    stillshape.inspect(tiny("llama").folder)
    assert f"your changes to chat_template.jinja in {entry}" in capsys.readouterr().err
    assert (entry / "chat_template.jinja").read_bytes() == edited
