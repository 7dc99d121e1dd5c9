"""Calibration on text that the model writes."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import stillshape
from stillshape import StillshapeError
from stillshape.cli import build_app
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.pipelines.commands.own_text import write_own_text
from tests.support.tiny import build_model, build_tokenizer, save_checkpoint


@pytest.mark.slow
def test_the_same_command_gives_the_same_folder_with_any_threads(tiny, tmp_path):
    first, second = (
        stillshape.export(tiny("llama").folder, tmp_path / str(threads), calibration="self", num_threads=threads)
        for threads in (1, 3)
    )
    assert all(file.read_bytes() == (second / file.name).read_bytes() for file in first.iterdir())
    assert stillshape.inspect(first)["calibration"]["text"] == "the model's own"
    assert {path.name for path in tmp_path.iterdir()} == {"1", "3"}


@pytest.mark.parametrize("has_template", [True, False])
def test_it_has_prose_code_and_chats(tmp_path, has_template):
    folder = save_checkpoint(build_model("llama"), tmp_path / "checkpoint")
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    text = write_own_text(Checkpoint(folder), 1500, tmp_path / "scratch")
    assert len(build_tokenizer().encode(text)) >= 1500 and not (tmp_path / "scratch").exists()
    assert "Born in" in text and "import os" in text
    assert ("[user] Explain how vaccines" if has_template else "Question: Explain how vaccines") in text


def test_a_model_with_few_positions_writes_shorter_pieces(tmp_path):
    folder = save_checkpoint(build_model("llama", max_position_embeddings=24), tmp_path / "checkpoint")
    assert len(write_own_text(Checkpoint(folder), 400, tmp_path / "scratch")) > 200


@pytest.mark.slow
def test_a_file_named_self_is_dot_slash_self(tiny, tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("self").write_text(corpus.read_text())
    for word, text in ("./self", "a file"), ("self", "the model's own"):
        done = CliRunner().invoke(build_app(), ["export", str(tiny("gpt2").folder), "out", "--calibration", word])
        assert stillshape.inspect("out")["calibration"]["text"] == text
        assert ("give ./self" in done.stderr) == (word == "self")
    stillshape.export(tiny("gpt2").folder, "out", calibration=Path("self"))
    assert stillshape.inspect("out")["calibration"]["text"] == "a file"


def test_it_needs_a_tokenizer(tmp_path):
    build_model("llama").save_pretrained(tmp_path / "bare")
    with pytest.raises(StillshapeError, match="needs the model's tokenizer"):
        stillshape.export(tmp_path / "bare", tmp_path / "out", calibration="self")
    assert [path.name for path in tmp_path.iterdir()] == ["bare"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 1}, "needs at least"),
        ({"sparsity": "2:4"}, "4 divides"),
        ({"sequence_length": 10**6}, "1000000|1,000"),
    ],
)
def test_a_refusal_does_not_wait_for_the_text(tmp_path, capsys, options, cause):
    source = save_checkpoint(build_model("llama", intermediate_size=42), tmp_path / "source")
    with pytest.raises(StillshapeError, match=cause):
        stillshape.export(source, tmp_path / "out", calibration="self", **options)
    assert "is writing" not in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["source"]
