"""Windows neither renames nor deletes a file that is open or mapped, or a folder above one. Wine allows some of that.

So these run on Linux, where a stand-in refuses.
"""

import os
import sys
from pathlib import Path

import psutil
import pytest

import stillshape
from stillshape import EmbeddingPipeline, StillshapeError, TextGenerationPipeline, cache, publishing, system
from stillshape.cli import build_app
from stillshape.folder import _is_inside
from stillshape.graph_tools.source import find_source
from tests.support.encoders import save_encoder
from tests.support.exports import KEPT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in lists open files as Linux does")


def is_held(path):
    process = psutil.Process()
    held = [each.path for each in (*process.open_files(), *process.memory_maps())]
    return any(Path(name).is_relative_to(path) and not name.endswith("-lock") for name in held)


@pytest.fixture(autouse=True)
def refusals(monkeypatch, tmp_path):
    """Lists what was refused, since clean-up code may hide the error."""
    refused = []

    def strict(function, count):
        def call(*arguments, dir_fd=None, **options):
            home = Path.cwd() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").resolve()
            if held := [path for path in arguments[:count] if is_held(home / path)]:
                refused.append(held)
                raise PermissionError(13, "Access is denied")
            return function(*arguments, **options, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        return call

    for name, count in ("rename", 2), ("replace", 2), ("unlink", 1):
        monkeypatch.setattr(os, name, strict(getattr(os, name), count))
    monkeypatch.setattr(system, "exchange", lambda *_: False)
    monkeypatch.setattr(system, "is_held_open", is_held)
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return refused


def command(*words):
    build_app()(list(map(str, words)), standalone_mode=False)


@pytest.mark.parametrize(
    "words",
    [
        ("export", "MODEL", "out", "--precision", "int4", "--max-kl", "99"),
        ("export", "EMBEDDER", "out", "--measure"),
        ("generate", "MODEL", "--input", "in.csv", "--output", "out.jsonl", "--max-new-tokens", "2"),
        ("embed", "EMBEDDER", "--input", "in.csv", "--output", "out.parquet"),
        pytest.param(("rewrite", KEPT / "legacy-gpt2", "out", "--sequence-length", "32"), marks=pytest.mark.slow),
        pytest.param(("export", "MODEL", "out", "--calibration", "self", "--max-kl", "99"), marks=pytest.mark.slow),
    ],
    ids=lambda words: " ".join(map(str, words[::3])),
)
def test_a_command_closes_a_file_before_it_moves_or_deletes_it(tiny, tmp_path, refusals, words):
    (tmp_path / "in.csv").write_text("text\nan owl\n")
    models = {"MODEL": tiny("llama").folder, "EMBEDDER": save_encoder(tmp_path / "embedder")}
    for _ in range(1 if "self" in words else 2):
        command(*(models.get(word, word) for word in words))
    command("cache", "clear")
    assert refusals == [] and cache.entries() == [] and not list(tmp_path.glob(".*"))


def test_an_open_model_is_left_whole_and_nothing_is_lost(tiny, tmp_path, monkeypatch):
    out = stillshape.export(tiny("llama").folder, tmp_path / "out")
    with TextGenerationPipeline(out):
        with pytest.raises(StillshapeError, match=r"in use.*Nothing was changed"):
            stillshape.export(tiny("gpt2").folder, out)
        monkeypatch.setattr(publishing, "held_files", lambda _: [])  # as if it were opened during the export
        with pytest.raises(StillshapeError, match=r"The new export is in .*out\.new"):
            stillshape.export(tiny("gpt2").folder, out)
    assert [stillshape.inspect(tmp_path / name)["architecture"] for name in ("out", "out.new")] == ["llama", "gpt2"]
    assert stillshape.inspect(stillshape.export(tiny("gpt2").folder, out))["architecture"] == "gpt2"


def test_clearing_the_cache_passes_over_a_model_in_use(tiny, tmp_path, capsys):
    TextGenerationPipeline(tiny("llama").folder).close()
    with EmbeddingPipeline(save_encoder(tmp_path / "embedder")):
        command("cache", "clear")
    assert [path.name[:8] for path in cache.entries()] == ["embedder"] and "in use" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["D:model", "c:/models/x", r"C:\models\x", r"\\host\share\x"])
def test_a_drive_is_not_a_repository_with_a_tag(name):
    with pytest.raises(StillshapeError, match="there is no folder"):
        find_source(name)


@pytest.mark.parametrize("name", [r"..\x", r"a\..\..\x", "C:x", r"\x", "/x", "../x"])
def test_a_manifest_names_no_file_outside_its_folder_on_any_system(name):
    assert not _is_inside(name) and _is_inside("model.mlpackage/Data/x.bin")
