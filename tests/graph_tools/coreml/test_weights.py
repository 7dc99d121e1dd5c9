import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.coreml.ranges import Ranges
from stillshape.graph_tools.coreml.weights import Weights
from tests.support import coreml
from tests.support.tiny import assert_logits_close, build_model, random_ids, reference_logits, save_checkpoint


@pytest.mark.slow
def test_packages_are_a_half_a_quarter_and_a_seventh_of_float32(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 8000}
    model = build_model("qwen2", **sizes)  # its embedding is tied
    checkpoint = save_checkpoint(model, tmp_path / "model")
    whole = coreml.package_bytes(coreml.export(checkpoint, tmp_path / "float32"))
    assert whole == pytest.approx(4 * model.num_parameters(), rel=0.02)  # two functions, and one copy of each weight
    for precision, share in ("float16", 1 / 2), ("int8", 1 / 4), ("int4", 1 / 7):
        size = coreml.package_bytes(coreml.export(checkpoint, tmp_path / precision, precision))
        assert size / whole == pytest.approx(share, rel=0.1), precision


@pytest.mark.parametrize(("precision", "highest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_weights_that_integers_can_hold_lose_nothing(tmp_path, name, precision, highest):
    model = build_model(name, tie_word_embeddings=name == "gpt2")
    generator = torch.Generator().manual_seed(0)
    step = 2.0 ** -(highest.bit_length() + 2)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 2:
                matrix = parameter.T if ".c_" in key else parameter  # GPT-2 stores these transposed
                matrix.copy_(torch.randint(-highest, highest + 1, matrix.shape, generator=generator) * step)
                matrix[:, ::12] = highest * step  # in every block, so that its scale is the step
    folder, ids = coreml.export(save_checkpoint(model, tmp_path / name), tmp_path / "out", precision), random_ids(70)
    assert precision in {blob.dtype for blob in Package(folder).blobs.values()}
    assert_logits_close(coreml.last_logits(folder, ids, 5), reference_logits(model, ids)[-5:], 5e-3)


def test_a_large_constant_feature_does_not_multiply_the_rounding_error(tmp_path):
    model = build_model("phi")
    with torch.no_grad():  # as in GPT-2 and Pythia, the head's input has a feature that hardly varies
        model.model.final_layernorm.bias[5] = 500.0
        model.lm_head.weight[:, 5] *= 0.01
    folder, ids = coreml.export(save_checkpoint(model, tmp_path / "phi"), tmp_path / "out", "int8"), random_ids(40)
    assert_logits_close(coreml.last_logits(folder, ids, 5), reference_logits(model, ids)[-5:], 0.015)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(1, 100), st.sampled_from([("int8", 0.01), ("int4", 0.12)]), st.integers(-8, 8))
def test_core_ml_restores_a_matrix_of_any_width_and_magnitude(tmp_path_factory, width, case, exponent):
    model, (precision, tolerance) = build_model("llama", intermediate_size=width, num_hidden_layers=1), case
    original = model.model.layers[0].mlp.down_proj.weight.detach().mul_(10.0**exponent).numpy()
    checkpoint = Checkpoint(save_checkpoint(model, tmp_path_factory.mktemp("llama")))
    matrix = Weights(checkpoint, precision, Ranges()).matrix("layers.0.down")
    dequantizer = coremltools("converters.mil.mil.ops.defs.iOS18.compression").constexpr_blockwise_shift_scale
    restored = dequantizer.decompress(matrix.data, matrix.scale, None)
    assert np.linalg.norm(restored - original) <= tolerance * np.linalg.norm(original)
