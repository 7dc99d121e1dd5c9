"""A lossy export says what it lost."""

from importlib import resources

import pytest
import torch
from typer.testing import CliRunner

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline, cache
from stillshape.cli import build_app
from stillshape.pipelines.quality import appraisal
from tests.support.exports import KEPT
from tests.support.tiny import build_model, build_tokenizer, reference_logits, save_checkpoint


@pytest.mark.parametrize(("name", "precision"), [("llama", "int4"), ("gpt2", "int4"), ("mixtral", "int8")])
def test_the_figures_are_those_against_transformers(tiny, tmp_path, capsys, name, precision):
    folder, model = tiny(name)
    out = stillshape.export(folder, tmp_path / "out", precision=precision, measure=True)
    text = resources.files("stillshape.graph_tools.compression").joinpath("measured.txt").read_text(encoding="utf-8")
    ids = build_tokenizer().encode(text)[:192]
    with TextGenerationPipeline(out) as pipe:
        ours = torch.tensor(pipe.logits(ids))[24:-1].log_softmax(-1)
    theirs = torch.tensor(reference_logits(model, ids))[24:-1].log_softmax(-1)
    quality = stillshape.inspect(out)["quality"]
    assert quality["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=1e-2)
    assert quality["same_top_token"] == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).double().mean().item())
    assert f"the loss is {quality['loss']}: KL {quality['kl']:.2g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kl", "word", "advised"),
    [
        (0.002, "negligible", False),
        (0.03, "slight", False),
        (0.1, "noticeable", True),
        (0.5, "heavy", True),
        (2, "ruinous", True),
    ],
)
def test_each_loss_has_a_word(tiny, tmp_path, monkeypatch, capsys, kl, word, advised):
    measure = appraisal._measure
    monkeypatch.setattr(appraisal, "_measure", lambda *arguments: measure(*arguments) | {"kl": kl})
    out = stillshape.export(tiny("llama").folder, tmp_path / "out", precision="int4", max_kl=2)
    quality = stillshape.inspect(out)["quality"]
    assert (quality["loss"], quality["ruined"]) == (word, word == "ruinous")
    assert ("--calibration self" in capsys.readouterr().err) == advised


@pytest.mark.parametrize(
    ("flags", "measured"),
    [
        ("", False),
        ("--measure", True),
        ("--max-kl 0.5", True),
        ("--precision int4", True),
        ("--precision int4 --no-measure", False),
        ("--precision int8 --calibration TEXT", True),
        ("--calibration TEXT --no-measure", False),
        ("--form portable --precision int8 --measure", True),
    ],
)
def test_which_exports_are_measured(tiny, tmp_path, corpus, flags, measured):
    words = [str(corpus) if word == "TEXT" else word for word in flags.split()]
    done = CliRunner().invoke(build_app(), ["export", str(tiny("llama").folder), str(tmp_path / "out"), *words])
    assert done.exit_code == 0 and ("the loss is" in done.stderr) == measured
    assert ("quality" in stillshape.inspect(tmp_path / "out")) == measured


def test_opening_pays_for_it_only_in_int4_and_only_once(tmp_path, capsys):
    folder = save_checkpoint(build_model("llama"), tmp_path / "opened once")
    for precision, measured in (None, False), ("int4", True), ("int4", False):
        TextGenerationPipeline(folder, precision=precision).close()
        assert ("the loss is" in capsys.readouterr().err) == measured
    assert "quality" in stillshape.inspect(folder, precision="int4")


def test_what_cannot_be_measured_is_still_exported(tiny, tmp_path, capsys, monkeypatch):
    build_model("llama").save_pretrained(tmp_path / "bare")
    outs = [stillshape.export(tmp_path / "bare", tmp_path / "a", precision="int4")]
    assert "not measured, since that needs the model's tokenizer" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setenv("STILLSHAPE_ISA", "one that cannot run")
        outs.append(stillshape.export(tiny("llama").folder, tmp_path / "b", precision="int4"))
    assert "not measured, since the model cannot run here" in capsys.readouterr().err
    assert not any("quality" in stillshape.inspect(out) for out in outs)
    with pytest.raises(StillshapeError, match="cannot be held to max_kl"):
        stillshape.export(tmp_path / "bare", tmp_path / "c", max_kl=1)


def test_what_measure_cannot_mean_is_refused(tiny, tmp_path):
    with pytest.raises(StillshapeError, match="True, False or None"):
        stillshape.export(tiny("llama").folder, tmp_path / "out", measure="no")
    for options in {"max_kl": -1}, {"max_kl": float("nan")}, {"max_kl": "2"}, {"max_kl": 1, "measure": False}:
        with pytest.raises(StillshapeError, match="max_kl"):
            stillshape.export(tiny("llama").folder, tmp_path / "out", **options)
    with pytest.raises(StillshapeError, match="Measuring needs a checkpoint"):
        stillshape.export(KEPT / "legacy-gpt2", tmp_path / "out", form="portable", measure=True)


@pytest.mark.parametrize("route", ["int4", "calibrated", "portable", "lifted"])
def test_a_ruinous_export_replaces_nothing_unless_it_is_allowed(tiny, tmp_path, corpus, monkeypatch, route):
    source, options = {
        "int4": (tiny("llama").folder, {"precision": "int4"}),
        "calibrated": (tiny("llama").folder, {"calibration": corpus}),
        "portable": (tiny("llama").folder, {"form": "portable", "measure": True}),
        "lifted": (KEPT / "current-llama", {"measure": True}),
    }[route]
    out, measure = stillshape.export(source, tmp_path / "out", precision="float16"), appraisal._measure
    monkeypatch.setattr(appraisal, "_measure", lambda *arguments: measure(*arguments) | {"kl": 0.71})
    for limit in None, 0.7:
        with pytest.raises(StillshapeError, match=r"KL of 0.71 is past the limit of 0.7,.*--max-kl"):
            stillshape.export(source, out, max_kl=limit, **options)
    assert stillshape.inspect(out)["precision"] == "float16"
    assert stillshape.inspect(stillshape.export(source, out, max_kl=0.71, **options))["quality"]["loss"] == "ruinous"


@pytest.mark.parametrize("precision", ["int3", "int2"])
def test_a_ruinous_conversion_is_neither_run_nor_cached(tiny, tmp_path, monkeypatch, precision):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    with pytest.raises(StillshapeError, match=r"past the limit of 0.7.*use int8.*stillshape export"):
        TextGenerationPipeline(tiny("qwen3_5_text").folder, precision=precision)  # its random scans amplify any error
    assert not cache.entries()
