"""Calibrated and pruned exports, run on the real kernels and judged by transformers."""

import json
import math
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli import build_app
from tests.support.marks import full_except, slow_except
from tests.support.tiny import ARCHITECTURES, build_model, build_tokenizer, reference_logits, save_checkpoint

# One model for each way in which a layer's matrices are joined.
BLOCKS = ["llama-biased", "gpt2", "gpt_neox", "phi", "opt-350m", "qwen2_moe", "granitemoehybrid"]


@pytest.fixture(scope="module")
def unseen(corpus):
    words = corpus.read_text().split()
    return build_tokenizer().encode(" ".join(np.random.default_rng(1).choice(words, 100)))[:300]


def divergence(folder, model, ids):
    with TextGenerationPipeline(folder, num_threads=1, slots=1) as pipe:
        ours = torch.tensor(pipe.logits(ids)).log_softmax(-1)
    theirs = torch.tensor(reference_logits(model, ids)).log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def prune_by_magnitude(name, share):
    model = build_model(name)
    for key, weight in model.named_parameters():
        is_router = key.endswith(("gate.weight", "router.weight"))
        if weight.ndim > 1 and weight.shape[1] > 1 and not is_router and any(map(str.isdigit, key.split("."))):
            weight.data[weight.abs() <= weight.abs().quantile(share)] = 0
    return model


@pytest.mark.parametrize(
    "name",
    full_except(
        ["llama", "gpt2", "qwen2_moe"], [*BLOCKS[2:], "deepseek_v3", "gemma4_text"], [*ARCHITECTURES, "opt-350m"]
    ),
)
def test_calibrated_int4_beats_plain_int4(tiny, tmp_path, corpus, unseen, name):
    folder, model = tiny(name)
    plain = stillshape.export(folder, tmp_path / "plain", precision="int4", max_kl=math.inf)
    calibrated = stillshape.export(folder, tmp_path / "calibrated", calibration=corpus, max_kl=math.inf)
    # In a random mixture, a few tokens that change experts make much of the loss, and which ones do is chance.
    most = 1.15 if any("expert" in key for key in model.state_dict()) else 0.9
    assert divergence(calibrated, model, unseen) < most * divergence(plain, model, unseen)
    assert stillshape.inspect(calibrated)["precision"] == "int4"


@pytest.mark.parametrize("name", slow_except(BLOCKS[:2], BLOCKS))
def test_pruning_beats_pruning_by_magnitude(tiny, tmp_path, corpus, unseen, name):
    folder, model = tiny(name)
    ours = stillshape.export(folder, tmp_path / "ours", sparsity=0.5, calibration=corpus)
    naive = stillshape.export(save_checkpoint(prune_by_magnitude(name, 0.5), tmp_path / "pruned"), tmp_path / "naive")
    assert divergence(ours, model, unseen) < 0.5 * divergence(naive, model, unseen)
    for report in map(stillshape.inspect, (ours, naive)):
        assert report["precision"] == "int8" and report["sparsity"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5}, {"sparsity": 0.5, "form": "portable"}], ids=str)
def test_memory_does_not_grow_with_the_layers(tmp_path, corpus, options, monkeypatch):
    # One batch of writes, whose size is fixed, would hold all of so small a model.
    monkeypatch.setattr("stillshape.graph_tools.weights.hashed_file._BATCH_BYTES", 1 << 16)
    (text := tmp_path / "short.txt").write_text(corpus.read_text()[:2000])
    peaks = []
    for layers in 1, 2, 10:  # the first export is for the imports
        model = build_model("llama", hidden_size=384, intermediate_size=1024, num_hidden_layers=layers)
        folder = save_checkpoint(model, tmp_path / f"checkpoint-{len(peaks)}")
        tracemalloc.start()
        try:
            stillshape.export(folder, tmp_path / "out", calibration=text, max_kl=math.inf, **options)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # Keeping the added layers' codes alone would take a byte a weight. Threads move a peak by up to 4 MB.
    assert peaks[2] - peaks[1] < 8 * sum(weight.numel() for weight in model.model.layers[0].parameters()) / 2, peaks


@pytest.mark.parametrize("options", [{}, {"sparsity": "2:4"}], ids=str)
def test_an_expert_that_the_text_never_reaches_is_rounded_plainly(tmp_path, corpus, options):
    model = build_model("gpt_oss")
    model.model.layers[0].mlp.router.bias.data[0] = -1e4
    folder = save_checkpoint(model, tmp_path / "checkpoint")
    options = options or {"precision": "int8"}
    exports = (
        stillshape.export(folder, tmp_path / "a", calibration=corpus, **options),
        stillshape.export(folder, tmp_path / "b"),
    )

    def expert_bytes(out, role, index):
        stack = json.loads((out / "stillshape.json").read_text())["details"]["tensors"][
            f"layers.0.experts.{role}.weight"
        ]
        data = np.fromfile(out / "weights.bin", np.uint8, stack["length"], offset=stack["offset"])
        return np.split(data, data[-8 * stack["shape"][0] :].copy().view(np.int64))[index].tobytes()

    for role in "gate", "up", "down":
        assert [len({expert_bytes(out, role, index) for out in exports}) for index in (0, 1)] == [1, 2]


def test_routers_stay_float32_and_a_token_reads_only_its_experts(tiny, tmp_path, corpus):
    folder = tiny("mixtral").folder
    for options in {"precision": "int4"}, {"precision": "float16"}, {"calibration": corpus}:
        report = stillshape.inspect(stillshape.export(folder, tmp_path / "out", **options))
        assert report["matrices"]["float32"] == 2
        assert report["parameters"] == sum(each.numel() for each in tiny("mixtral").model.parameters())
        assert 0.45 < report["weights_bytes_per_token"] / report["weights_bytes"] < 0.6


def test_bits_is_a_size_limit_that_buys_quality(tmp_path, corpus, unseen):
    model = build_model("llama", hidden_size=96, intermediate_size=256, vocab_size=2048, tie_word_embeddings=True)
    folder = save_checkpoint(model, tmp_path / "checkpoint")
    plain = stillshape.inspect(stillshape.export(folder, tmp_path / "plain", precision="int4"))
    losses = []
    for bits in 6.0, None, 7.5:
        out = stillshape.export(folder, tmp_path / "out", calibration=corpus, bits=bits)
        limit = bits or plain["bits_per_weight"] + 2 * 2048 * 96 / plain["parameters"]  # as with an 8-bit head
        assert limit - 0.3 < stillshape.inspect(out)["bits_per_weight"] <= limit + 0.01  # which is rounded
        losses.append(divergence(out, model, unseen))
    assert losses == sorted(losses, reverse=True)
    with pytest.raises(StillshapeError, match=r"at least 2\.\d+ bits a weight"):
        stillshape.export(folder, tmp_path / "out", calibration=corpus, bits=2)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_calibrating_a_pruned_checkpoint_keeps_it_sparse(tmp_path, corpus, precision):
    folder = save_checkpoint(prune_by_magnitude("llama", 0.7), tmp_path / "pruned")
    report = stillshape.inspect(stillshape.export(folder, tmp_path / "out", calibration=corpus, precision=precision))
    assert report["sparsity"] == pytest.approx(0.7, abs=0.01)
    assert sum(count for encoding, count in report["matrices"].items() if "sparse" in encoding) == 10


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_portable_form_holds_the_same_pruned_model(tiny, tmp_path, corpus, unseen, name):
    folder, model = tiny(name)
    fused, portable = (
        stillshape.export(folder, tmp_path / form, form=form, sparsity="2:4", calibration=corpus)
        for form in ("fused", "portable")
    )
    assert divergence(portable, model, unseen) == pytest.approx(divergence(fused, model, unseen), rel=0.1)
    graph = onnx.load(min(portable.glob("*.onnx"))).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = [stored[node.input[1]].T for node in graph.node if node.op_type == "MatMulInteger"]
    assert len(matrices) == {"llama": 10, "gpt2": 8}[name]
    assert all(((matrix.reshape(-1, 4) == 128).sum(1) >= 2).all() for matrix in matrices)


@pytest.mark.parametrize(("sparsity", "ruined"), [("0.1", False), ("0.97", True)])
def test_the_export_measures_itself_and_verify_agrees(tiny, tmp_path, corpus, sparsity, ruined):
    def run(*words):
        return CliRunner().invoke(build_app(), [str(word) for word in words])

    folder, out = tiny("llama").folder, tmp_path / "out"
    export = "export", folder, out, "--sparsity", sparsity, "--calibration", corpus
    assert bool(run(*export).exit_code) == ruined != out.exists()
    if ruined:
        assert "resuming an interrupted calibration after layer 2 of 2" in run(*export, "--max-kl", 9).stderr
    recorded = json.loads(run("inspect", out, "--json").stdout)["quality"]
    assert recorded["ruined"] == ruined and "perplexity" in run("inspect", out).stdout

    verify = "verify", out, "--reference", folder, "--text", corpus
    verified = run(*verify, "--json")
    report = json.loads(verified.stdout)
    assert bool(verified.exit_code) == ruined
    assert report["kl"] == pytest.approx(recorded["kl"], rel=0.5)
    assert report["model"]["bytes"] < report["reference"]["bytes"] and report["model"]["decode_tokens_per_second"] > 0
    assert run(*verify, "--max-kl", report["kl"] * 1.01).exit_code == 0
    assert run(*verify, "--max-kl", report["kl"] * 0.99).exit_code != 0


def test_verify_gives_transformers_perplexity(tiny, corpus):
    folder, model = tiny("gpt2")
    report = stillshape.verify(folder, folder, text=corpus, precision="int4", sequence_length=64)
    windows = torch.tensor(build_tokenizer().encode(corpus.read_text())[: 16 * 64]).view(16, 64)
    loss = model(windows, labels=windows.masked_fill(torch.arange(64) <= 32, -100)).loss.item()
    assert report["reference_perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)
    assert report["kl"] > 0 and report["perplexity"] != report["reference_perplexity"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 0.5, "calibration": None}, "needs calibration text"),
        ({"bits": 3.4, "precision": "int4"}, "size of an int3 model"),
        ({"bits": 6, "form": "portable", "calibration": None}, "for the fused form"),
        ({"sparsity": "2:4", "precision": "int3"}, "int4 or int8, not int3"),
        ({"calibration": "absent.txt"}, "Cannot read"),
        ({"calibration": ["some text"]}, "must name a text file"),
        ({"precision": "float16"}, "int2 or int8, not float16"),
        ({"form": "portable", "precision": "int4"}, "int8, not int4"),
        ({"bits": 6, "sparsity": 0.5}, "no sparsity"),
        ({"bits": math.nan}, "must be a number"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_model_is_looked_for(tmp_path, corpus, options, message):
    with pytest.raises(StillshapeError, match=message):
        stillshape.export(tmp_path / "no model", tmp_path / "out", **{"calibration": corpus, **options})


def test_what_the_model_rules_out_is_refused_and_leaves_nothing(tiny, tmp_path, corpus):
    (short := tmp_path / "short.txt").write_text("Too short.")
    odd = save_checkpoint(build_model("llama", intermediate_size=50), tmp_path / "odd")
    build_model("llama").save_pretrained(bare := tmp_path / "bare")
    for folder, text, message in (
        (tiny("llama").folder, short, "too few"),
        (odd, corpus, "50 inputs"),
        (bare, corpus, "tokenizer"),
    ):
        with pytest.raises(StillshapeError, match=message):
            stillshape.export(folder, tmp_path / "out", sparsity="2:4", calibration=text)
    assert {path.name for path in tmp_path.iterdir()} == {"short.txt", "odd", "bare"}
