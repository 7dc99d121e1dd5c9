"""The replay against coremltools' own reader and value inference, which share no code with it."""

import numpy as np
import pytest

from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.operators import OPERATORS
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.coreml.replay import Replay
from tests.support import coreml
from tests.support.tiny import assert_logits_close, build_model, random_ids, save_checkpoint

# Together they use every operator.
CASES = [
    ("mistral", "float32", 1e-5),
    ("gpt_neox", "float32", 1e-5),
    ("gpt2-scales", "float32", 1e-5),
    ("opt", "int8", 5e-3),
    ("phi", "int4", 5e-3),
]
WITHOUT_VALUE_INFERENCE = {"silu": lambda x: x / (1 + np.exp(-x))}


def infer(function, inputs, state):
    """Rebuild each operator on constant inputs, so that MIL computes its value."""
    mil = coremltools("converters.mil.mil")
    values = dict(inputs)
    with mil.Function({}, opset_version=coremltools().target.iOS18):
        for op in function.operations:
            if op.op_type == "const":
                result = op.outputs[0].val
            elif op.op_type.startswith("constexpr_"):
                result = op.materialized_val_inference()
            elif op.op_type == "read_state":
                result = state.get(op.input.name, np.zeros(op.outputs[0].shape, np.float16))
            elif op.op_type == "coreml_update_state":
                result = state[op.state.name] = values[op.value.name]
            else:
                arguments = {
                    key: [values[item.name] for item in var] if isinstance(var, list | tuple) else values[var.name]
                    for key, var in op.inputs.items()
                }
                stand_in = WITHOUT_VALUE_INFERENCE.get(op.op_type)
                result = stand_in(**arguments) if stand_in else getattr(mil.Builder, op.op_type)(**arguments).val
            assert result is not None, op.op_type
            values[op.outputs[0].name] = bool(result) if isinstance(result, np.bool_) else result
    return values["logits"]


def compare(folder, tolerance):
    program, replay = coreml.load_program(folder), Replay(Package(folder))
    ours, theirs = replay.new_state(), {}
    ids, positions = np.array(random_ids(65), np.int32), np.arange(65, dtype=np.int32)
    for function, inputs in (
        ("prefill", {"input_ids": ids[:64], "positions": positions[:64], "logit_row": positions[40:41]}),
        ("decode", {"input_ids": ids[64:], "positions": positions[64:]}),
    ):
        expected = infer(program.functions[function], inputs, theirs)
        assert_logits_close(replay.predict(function, inputs, ours)["logits"], expected, tolerance)
    return {op.op_type for op in program.functions["prefill"].operations}


@pytest.mark.slow
def test_replay_agrees_with_value_inference_on_every_operator(tiny, tmp_path):
    used = set()
    for name, precision, tolerance in CASES:
        used |= compare(coreml.export(tiny(name).folder, tmp_path / name, precision), tolerance)
    assert set(OPERATORS) <= used


def test_constants_too_small_for_the_weights_file_are_read_too(tmp_path):
    model = build_model(
        "llama", hidden_size=3, num_attention_heads=1, num_key_value_heads=1, head_dim=2, intermediate_size=3
    )
    compare(coreml.export(save_checkpoint(model, tmp_path / "llama"), tmp_path / "out", "int4"), 5e-3)


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_results_are_rounded_to_their_stated_type(tiny, tmp_path, precision):
    logits = coreml.last_logits(coreml.export(tiny("phi").folder, tmp_path / "out", precision), random_ids(5), 2)
    assert np.array_equal(logits, logits.astype(np.float16)) == (precision == "float16")
