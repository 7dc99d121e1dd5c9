import numpy as np
import pytest
import torch

import stillshape
from stillshape import StillshapeError
from stillshape.graph_tools.running.stepping import Step
from stillshape.pipelines.engines import padded
from tests.support.exports import KEPT
from tests.support.tiny import build_model, build_tokenizer, reference_logits, save_checkpoint


def test_two_engines_and_forms_agree(tiny):
    report = stillshape.verify(tiny("llama").folder, tiny("llama").folder, engine_type="openvino")
    assert report["ok"] and report["relative_error"] < 1e-4
    assert (report["model"]["form"], report["reference"]["form"]) == ("portable", "fused")
    assert report["reference"]["precision"] == "float32"
    assert report["greedy_tokens_matching"] == report["greedy_tokens"] == 24
    assert report["model"]["greedy_text"] == report["reference"]["greedy_text"]


@pytest.mark.parametrize("precision", ["float16", "int8", "int4"])
def test_rounding_passes_and_another_model_fails(tiny, precision):
    folder = tiny("llama").folder
    assert stillshape.verify(folder, folder, precision=precision)["ok"]
    other = stillshape.verify(tiny("gpt2").folder, folder, precision=precision)
    assert not other["ok"] and other["greedy_tokens_matching"] < 24
    assert other["model"]["greedy_ids"] != other["reference"]["greedy_ids"]


def test_a_small_change_fails_in_float32(tiny, tmp_path):
    model = build_model("llama")
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 1.03
    assert not stillshape.verify(save_checkpoint(model, tmp_path), tiny("llama").folder, precision="float32")["ok"]


def test_a_fault_of_decode_steps_alone_is_seen(tiny, monkeypatch, tmp_path):
    real = padded.copy_rows
    monkeypatch.setattr(
        padded, "copy_rows", lambda source, target, count, *at: count == 1 or real(source, target, count, *at)
    )
    out = stillshape.export(tiny("llama").folder, tmp_path / "out", form="portable")
    assert not stillshape.verify(out, tiny("llama").folder)["ok"]


def test_perplexity_and_kl_on_a_text(tiny, tmp_path):
    (folder, model), text = tiny("llama"), "Then the tide came in and the harbour filled. " * 5
    (tmp_path / "text.txt").write_text(text, encoding="utf-16")
    scores = stillshape.verify(folder, folder, precision="int4", sequence_length=40, text=tmp_path / "text.txt")

    ids, pipe = build_tokenizer().encode(text), stillshape.TextGenerationPipeline(folder, precision="int4")
    windows = [ids[start : start + 40] for start in range(0, len(ids) - 39, 40)]
    targets = torch.tensor([token for window in windows for token in window[21:]])
    ours, theirs = (
        torch.tensor(np.concatenate([run(window)[20:-1] for window in windows])).log_softmax(-1)
        for run in (pipe.logits, lambda window: reference_logits(model, window))
    )
    functional = torch.nn.functional
    assert scores["tokens"] == len(targets)
    assert scores["perplexity"] == pytest.approx(functional.nll_loss(ours, targets).exp().item(), rel=1e-3)
    assert scores["reference_perplexity"] == pytest.approx(functional.nll_loss(theirs, targets).exp().item(), rel=1e-3)
    assert scores["kl"] == pytest.approx(functional.kl_div(ours, theirs.exp(), reduction="batchmean").item(), rel=1e-2)


def test_what_cannot_be_compared_is_refused(tiny, tmp_path):
    folder = tiny("llama").folder
    with pytest.raises(StillshapeError, match="vocabularies"):
        stillshape.verify(KEPT / "current-llama", folder)
    (tmp_path / "short.txt").write_text("a")
    with pytest.raises(StillshapeError, match="too few"):
        stillshape.verify(folder, folder, text=tmp_path / "short.txt")


@pytest.mark.parametrize("name", ["current-llama", "legacy-gpt2", "legacy427patched-codegen"])
def test_an_onnx_reference_runs_as_exported_so_a_bad_rewrite_is_found(name, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("def f(x): return x + 1\n" * 9)
    report = stillshape.verify(KEPT / name, KEPT / name, sequence_length=32, text=tmp_path / "text.txt", num_threads=1)
    assert report["ok"] and report["reference"]["form"] == "onnx" and report["kl"] < 1e-6
    real = Step.run
    monkeypatch.setattr(Step, "run", lambda step, rows: real(step, {row: (0, ids) for row, (_, ids) in rows.items()}))
    assert not stillshape.verify(KEPT / name, KEPT / name, sequence_length=32)["ok"]
