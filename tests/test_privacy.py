"""What is made from a private model is private too."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import stillshape
from stillshape import StillshapeError, cache
from stillshape.graph_tools.compression.progress import Progress
from stillshape.graph_tools.fused import writer
from tests.graph_tools.checkpoint import test_lora
from tests.graph_tools.checkpoint.gguf_samples.make import HERE as GGUF_SAMPLES
from tests.support.exports import KEPT, open_pipeline


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def modes(folder):
    return {mode(path) for path in (folder, *folder.rglob("*"))}


def public_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile).chmod(0o755)
    return target


def test_every_kind_of_cache_entry_is_its_owners_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(root := tmp_path / "cache"))
    stillshape.inspect(tiny("llama").folder)
    stillshape.inspect(KEPT.with_name("fused-format-1") / "int8")
    stillshape.inspect(KEPT / "legacy-gpt2", precision="int8")
    open_pipeline(KEPT.with_name("portable-format-1"), "openvino").close()
    cache.remember("a key", "a note")
    assert {path.name.split("-")[-2] for path in cache.entries()} == {"int8", "graph", "static", "compiled"}
    assert {mode(path) for path in (root, *root.glob("*"), *root.glob("*/*"))} == {0o700, 0o600}


@pytest.mark.parametrize("chosen", [False, True])
def test_a_cache_of_the_release_is_closed_and_the_users_own_folders_are_not(tiny, tmp_path, monkeypatch, chosen):
    root = tmp_path / "stillshape"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("STILLSHAPE_CACHE", str(root) if chosen else "")
    models = root / "models"
    old = [public_copy(tiny("llama").folder, models / name.format("0" * 20)) for name in ("a-{}", ".b-{}.partial")]
    mine = public_copy(tiny("llama").folder, models / "mine")
    (models / f"linked-{'0' * 20}").symlink_to(mine)
    stillshape.inspect(tiny("llama").folder)
    assert [modes(folder) for folder in old] == [{0o700, 0o600}] * 2
    assert modes(mine) == {0o755, 0o644} and (mode(root), mode(models)) == (0o755 if chosen else 0o700, 0o755)


def test_another_users_entry_is_refused_with_the_remedy(tiny, monkeypatch):
    entry, access = stillshape.inspect(tiny("llama").folder)["path"], os.access
    monkeypatch.setattr(os, "access", lambda path, how: str(path) != entry and access(path, how))
    with pytest.raises(StillshapeError, match=r"another user's.*STILLSHAPE_CACHE"):
        stillshape.inspect(tiny("llama").folder)


def test_work_in_progress_is_closed(tiny, tmp_path, monkeypatch):
    """A kill leaves these behind."""
    seen, write, save = {}, writer.write, Progress.save

    def writing(checkpoint, folder, *rest, **options):
        seen[folder] = mode(folder)
        return write(checkpoint, folder, *rest, **options)

    def saving(progress, *rest):
        seen[progress.folder] = mode(progress.folder)
        return save(progress, *rest)

    monkeypatch.setattr(writer, "write", writing)
    monkeypatch.setattr(Progress, "save", saving)
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    (text := tmp_path / "text").write_text("the old sea and the sand on its shore\n" * 20)
    stillshape.inspect(tiny("llama").folder)
    stillshape.export(tiny("llama").folder, tmp_path / "out", precision="int8", calibration=text)
    assert list(seen.values()) == [0o700] * 3


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("config.json", 0o644, {0o755, 0o644}),
        ("model.safetensors", 0o600, {0o700, 0o600}),
        ("model.safetensors", 0o640, {0o750, 0o640}),
        ("chat_template.jinja", 0o600, {0o700, 0o600}),
        (".", 0o700, {0o700, 0o600}),
    ],
)
def test_an_export_is_as_open_as_its_checkpoint(tiny, tmp_path, name, given, expected):
    source = public_copy(tiny("llama").folder, tmp_path / "source")
    (source / name).chmod(given)
    assert modes(stillshape.export(source, tmp_path / "out")) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["gguf", "adapter", "lifted", "rewritten", "coreml"])
def test_every_kind_of_private_source_gives_a_private_export(tiny, tmp_path, kind):
    source, out, options = tmp_path / "source", tmp_path / "out", {}
    if kind == "gguf":
        source.mkdir()
        secret = Path(shutil.copyfile(GGUF_SAMPLES / "llama.gguf", source / "llama.gguf"))
    elif kind in ("lifted", "rewritten"):
        secret = public_copy(KEPT / "current-llama", source) / "model.onnx"
    elif kind == "adapter":
        test_lora.save_adapter(public_copy(tiny("llama").folder, source), tmp_path / "adapter")
        secret, options = tmp_path / "adapter" / "adapter_model.safetensors", {"adapter": tmp_path / "adapter"}
    else:
        secret = public_copy(tiny("gpt2").folder, source) / "model.safetensors"
        options = {"form": "coreml", "sequence_length": 8}
    secret.chmod(0o600)
    stillshape.rewrite(source, out, 16) if kind == "rewritten" else stillshape.export(source, out, **options)
    assert modes(out) == {0o700, 0o600}


def test_an_export_that_its_owner_closed_stays_closed(tiny, tmp_path):
    source = public_copy(tiny("llama").folder, tmp_path / "source")
    stillshape.export(source, tmp_path / "out").chmod(0o700)
    assert modes(stillshape.export(source, tmp_path / "out")) == {0o700, 0o600}
