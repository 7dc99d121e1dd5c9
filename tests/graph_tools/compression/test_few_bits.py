"""int3, int2 and `bits`: what they store, and where the bits go."""

import numpy as np
import pytest
import torch

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.graph_tools.compression.test_export import divergence
from tests.support.marks import full_except
from tests.support.tiny import ARCHITECTURES, build_model, random_ids, save_checkpoint
from tests.support.weights import manifest_of, relative_error, stored_matrix

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 3}


def gentle(name, **changes):
    """With weights as small as a trained model's, so that two bits leave something to compare."""
    model = build_model(name, **changes)
    for weight in model.parameters():
        weight.data *= 0.2 if weight.ndim > 1 else 1
    return model


def export(source, out, **options):
    return stillshape.export(source, out, measure=False, **options)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = gentle("llama", **WIDE)
    return save_checkpoint(model, tmp_path_factory.mktemp("wide")), model


@pytest.mark.parametrize("name", full_except(["gpt2", "qwen3_moe"], ["deepseek_v3", "nemotron_h"], [*ARCHITECTURES]))
def test_each_bit_fewer_is_smaller_and_loses_more(tmp_path, name):
    source = save_checkpoint(model := gentle(name), tmp_path / "source")
    folders = [export(source, tmp_path / each, precision=each) for each in ("int4", "int3", "int2")]
    sizes = [stillshape.inspect(folder)["weights_bytes"] for folder in folders]
    losses = [divergence(folder, model, random_ids(60)) for folder in folders]
    assert sizes[0] > sizes[1] > sizes[2] and 1.5 * losses[0] < losses[1] < losses[2] / 1.5 < 0.3


@pytest.mark.parametrize("is_calibrated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_bits_is_a_size_that_is_nearly_filled_and_never_passed(wide, tmp_path, corpus, is_calibrated):
    (source, model), losses = wide, []
    for bits, precision in (2.5, "int2"), (3.4, "int3"), (4.3, "int4"), (6.1, "int4"):
        out = export(source, tmp_path / "out", bits=bits, calibration=corpus if is_calibrated else None)
        found = 8 * (out / "weights.bin").stat().st_size / sum(each.numel() for each in model.parameters())
        assert bits - 0.1 < found <= bits and manifest_of(out)["precision"] == precision
        losses.append(divergence(out, model, random_ids(100)))
    assert losses == sorted(losses, reverse=True)
    with pytest.raises(StillshapeError, match=r"at least 2\.\d+ bits a weight"):
        export(source, tmp_path / "out", bits=2, calibration=corpus if is_calibrated else None)


@pytest.mark.parametrize("loud", [0, 1, 2])
def test_bits_go_to_the_layer_that_matters_wherever_it_is(tmp_path, loud):
    model = gentle("llama", **WIDE)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.down_proj.weight.data *= 1 if index == loud else 0.03
    out = export(save_checkpoint(model, tmp_path / "source"), tmp_path / "out", bits=3.4)
    tensors = manifest_of(out)["details"]["tensors"]
    sizes = [tensors[f"layers.{index}.down.weight"]["length"] for index in range(3)]
    assert sizes.pop(loud) > max(sizes)


def test_a_matrix_that_the_text_never_uses_keeps_nearly_the_usual_bits(tmp_path):
    model = gentle("llama", **WIDE | {"num_hidden_layers": 1})
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    out = export(save_checkpoint(model, tmp_path / "source"), tmp_path / "out", precision="int4")
    assert stored_matrix(out, "layers.0.up")[0] == "table3"


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_checkpoint_with_two_of_four_zeros_takes_3_bits_and_keeps_them(tmp_path, corpus, is_calibrated):
    model = gentle("llama", **WIDE | {"num_hidden_layers": 1})
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim > 1):
        fours = weight.data.view(-1, 4)
        fours.scatter_(1, fours.abs().argsort()[:, :2], torch.zeros(len(fours), 2))
    source = save_checkpoint(model, tmp_path / "source")
    out = export(source, tmp_path / "out", precision="int4", calibration=corpus if is_calibrated else None)
    pruned = model.model.layers[0].mlp.down_proj.weight.detach().numpy()
    encoding, found = stored_matrix(out, "layers.0.down")
    assert encoding == "two_of_four" and not found[pruned == 0].any() and relative_error(found, pruned) < 0.15
    assert 8 * manifest_of(out)["details"]["tensors"]["layers.0.down.weight"]["length"] / pruned.size <= 3.3
    assert divergence(out, model, random_ids(60)) < 0.02


def test_pruning_to_two_of_four_in_int4_uses_that_encoding(tiny, tmp_path, corpus):
    out = export(tiny("mixtral").folder, tmp_path / "out", precision="int4", sparsity="2:4", calibration=corpus)
    assert stillshape.inspect(out)["matrices"]["two_of_four"] == 10
    assert np.isfinite(TextGenerationPipeline(out).logits(random_ids(9))).all()
