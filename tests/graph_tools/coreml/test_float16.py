"""Models whose values float16 cannot hold."""

import numpy as np
import pytest
import torch

from stillshape import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml import writer
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.program import build_program
from stillshape.graph_tools.coreml.ranges import Ranges
from stillshape.graph_tools.coreml.weights import Weights
from stillshape.pipelines.engines.protocol import Segment
from tests.support import coreml
from tests.support.marks import slow_except
from tests.support.tiny import assert_logits_close, build_model, random_ids, reference_logits, save_checkpoint

IDS, ROWS = random_ids(80), 10

# name -> (factors for the parameters of a Phi model, an operator that must then be float32)
OVERFLOWS = {
    "mlp": ({"fc1": 100, "fc2": 1000}, "layers_0_down"),
    "scores": ({"0.self_attn.q_proj": 256, "0.self_attn.k_proj": 256}, "layers_0_scores"),
    "cached keys": ({"q_proj": 1e-5, "k_proj": 1e5}, "layers_1_qkv"),
    "cached values": ({"v_proj": 3e4, "dense.weight": 1 / 3e4}, "layers_0_mixed"),
    "logits": ({"final_layernorm": 100, "lm_head": 1000}, "head"),
    "weights": ({"fc1": 1e6, "fc2.weight": 1e-6}, "layers_1_up"),
}


def scaled_phi(factors, folder):
    model = build_model("phi").half().float()  # Phi-2 is published in float16
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= next((factor for part, factor in factors.items() if part in name), 1)
    return save_checkpoint(model, folder), reference_logits(model, IDS)[-ROWS:]


def convert_plainly(checkpoint, like, out):
    """The float32 program, put into float16 by the pass that `coremltools.convert` applies by default."""
    program, _ = build_program(Weights(Checkpoint(checkpoint), "float32", Ranges()), Ranges(), coreml.LENGTH, 64)
    passes = coremltools("converters.mil.mil.passes.pass_registry").PASS_REGISTRY
    with np.errstate(over="ignore"):
        for name in "add_fp16_cast", "const_elimination", "dead_code_elimination":
            passes[f"common::{name}"](program)
    out.mkdir()
    writer.save_package(program, out, {})
    return ModelFolder(out, like.manifest)


def test_plain_conversion_overflows_and_ours_does_not(tmp_path, capsys):
    checkpoint, expected = scaled_phi(OVERFLOWS["mlp"][0], tmp_path / "phi")
    ours = coreml.export(checkpoint, tmp_path / "ours", "float16")
    assert "kept in float32 for their range: layers_0_down" in capsys.readouterr().err
    assert_logits_close(coreml.last_logits(ours, IDS, ROWS), expected, 2e-3)
    with pytest.raises(StillshapeError, match="overflowed float16"):
        coreml.last_logits(convert_plainly(checkpoint, ours, tmp_path / "plain"), IDS, ROWS)

    # The plain conversion fails because of the scaling: without it, it works.
    checkpoint, expected = scaled_phi({}, tmp_path / "unscaled")
    plain = convert_plainly(checkpoint, ours, tmp_path / "plain-unscaled")
    assert_logits_close(coreml.last_logits(plain, IDS, ROWS), expected, 5e-3)


@pytest.mark.parametrize("case", slow_except(["weights"], OVERFLOWS))
def test_each_kind_of_overflow_is_found(tmp_path, monkeypatch, case):
    factors, operator = OVERFLOWS[case]
    checkpoint, expected = scaled_phi(factors, tmp_path / "phi")
    for precision, tolerance in ("float16", 3e-3), ("float32", 1e-4):
        folder = coreml.export(checkpoint, tmp_path / precision, precision)
        assert (operator in folder.manifest.details["float32_operators"]) == (precision == "float16")
        assert_logits_close(coreml.last_logits(folder, IDS, ROWS), expected, tolerance)

    monkeypatch.setattr(writer, "measure_ranges", lambda *_: Ranges())
    with pytest.raises(StillshapeError, match="overflowed float16"):
        coreml.last_logits(coreml.export(checkpoint, tmp_path / "unmeasured", "float16"), IDS, ROWS)


def test_quantized_weights_get_the_same_protection(tmp_path):
    checkpoint, expected = scaled_phi(OVERFLOWS["weights"][0], tmp_path / "phi")
    assert_logits_close(
        coreml.last_logits(coreml.export(checkpoint, tmp_path / "out", "int8"), IDS, ROWS), expected, 0.02
    )


def test_the_mask_hides_the_future_when_every_score_is_below_float16(tmp_path):
    model = build_model("gpt2")
    with torch.no_grad():
        for block in model.transformer.h:  # one feature of each head adds about -10^5 to all its scores
            for first, value in (0, 650.0), (72, -650.0):
                block.attn.c_attn.weight[:, first : first + 72 : 18] = 0
                block.attn.c_attn.bias[first : first + 72 : 18] = value
    folder = coreml.export(save_checkpoint(model, tmp_path / "gpt2"), tmp_path / "out", "float16")
    assert_logits_close(coreml.last_logits(folder, IDS[:5], 3), reference_logits(model, IDS[:5])[-3:], 0.01)


def test_an_ordinary_model_is_float16_but_for_norms_softmax_and_residual_sums(tiny, tmp_path):
    folder = coreml.export(tiny("phi").folder, tmp_path / "out", "float16")
    assert folder.manifest.details["float32_operators"] == []
    float16 = coremltools("converters.mil.mil").types.fp16
    for function in coreml.load_program(folder).functions.values():
        narrow = {op.op_type for op in function.operations if op.outputs and op.outputs[0].dtype == float16}
        wide = {op.op_type for op in function.operations if op.outputs and op.outputs[0].dtype != float16}
        assert {"linear", "matmul", "gelu"} <= narrow - wide
        assert {"layer_norm", "softmax"} <= wide - narrow
        for constant in function.find_ops(op_type="const"):
            value = np.asarray(constant.outputs[0].val)
            assert value.dtype.kind != "f" or np.abs(value).max() <= np.finfo(np.float16).max, constant.name


def test_an_overflow_does_not_poison_the_next_sequence(tmp_path, monkeypatch):
    model = build_model("opt-350m", tie_word_embeddings=False)  # no norm stands between its embedding and its cache
    with torch.no_grad():
        model.model.decoder.embed_tokens.weight[300] = 8000.0
        model.model.decoder.project_in.weight.abs_().mul_(2)
    monkeypatch.setattr(writer, "measure_ranges", lambda *_: Ranges())
    folder = coreml.export(save_checkpoint(model, tmp_path / "opt"), tmp_path / "out", "float16")
    engine = coreml.replay(folder)
    with pytest.raises(StillshapeError, match="overflowed float16"):
        engine.step([Segment(0, 0, [*IDS, 300], 1)])
    np.testing.assert_array_equal(engine.step([Segment(0, 0, IDS[:9], 4)]), coreml.last_logits(folder, IDS[:9], 4))
