import json

import numpy as np
import onnx
import pytest

import stillshape
from stillshape import StillshapeError
from tests.support.exports import ENGINES, KEPT, cases_of, copy_sample, edit_config, open_pipeline
from tests.support.tiny import (
    ARCHITECTURES,
    FUSED_ONLY,
    MODELS,
    assert_logits_close,
    build_model,
    random_ids,
    reference_greedy,
    reference_logits,
    save_checkpoint,
)

QUICK_ON_EVERY_ENGINE = ("gpt2", "qwen3")
# DeepSparse's AVX-512 code crashes on these models' own heads, which are narrower than any real model's.
WIDER_FOR_DEEPSPARSE = {"gemma4_text": {"head_dim": 32, "global_head_dim": 64}, "lfm3-attention": {"head_dim": 16}}


def matrix():
    for engine in ENGINES:
        in_ci = {"onnxruntime": MODELS, "openvino": ARCHITECTURES, "deepsparse": QUICK_ON_EVERY_ENGINE}[engine]
        for name in (name for name in MODELS if name not in FUSED_ONLY):
            quick = engine == "onnxruntime" or name in QUICK_ON_EVERY_ENGINE
            marks = pytest.mark.full if name not in in_ci else () if quick else pytest.mark.slow
            yield pytest.param(engine, name, marks=marks)


@pytest.mark.parametrize(("engine", "name"), list(matrix()))
def test_every_architecture_matches_transformers(tiny, engine, name, tmp_path):
    folder, model = tiny(name)
    if engine == "deepsparse" and name in WIDER_FOR_DEEPSPARSE:
        folder = save_checkpoint(model := build_model(name, **WIDER_FOR_DEEPSPARSE[name]), tmp_path / "wider")
    if engine == "onnxruntime":  # the other engines export a checkpoint in this form by themselves
        folder = stillshape.export(folder, tmp_path / "out", form="portable")
    ids = random_ids(70)
    with open_pipeline(folder, engine, 70) as pipe:
        assert pipe.precision == "float32"
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), 1e-4)
        written = pipe([ids[:35]], num_tokens_to_generate=8).generations[0].token_ids
    assert list(written) == reference_greedy(model, ids[:35], 8)


@pytest.mark.parametrize("name", FUSED_ONLY)
def test_experts_and_recurrent_layers_are_refused_by_name(tiny, tmp_path, name):
    with pytest.raises(
        StillshapeError, match=r"portable form has no (AttendLatent|Experts|ShortConv) step, which layers\.\d"
    ):
        stillshape.export(tiny(name).folder, tmp_path / "out", form="portable")
    assert not list(tmp_path.iterdir())


def test_a_batch_of_windowed_sequences(tiny, tmp_path):
    from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph

    folder, model = tiny("qwen2-window")
    out = stillshape.export(folder, tmp_path / "out", form="portable", sequence_length=40)
    (out / "prefill.onnx").write_bytes(PortableGraph(out / "decode.onnx").bind(Lengths(40, 8, batch=3)))
    prompts = [random_ids(count, seed=count) for count in (3, 20, 11)]
    generations = open_pipeline(out)(prompts, num_tokens_to_generate=6).generations
    assert [list(one.token_ids) for one in generations] == [reference_greedy(model, ids, 6) for ids in prompts]


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_files_are_valid_static_and_standard(tiny, precision, tmp_path):
    out = stillshape.export(
        tiny("qwen2").folder, tmp_path / "out", form="portable", precision=precision, sequence_length=90
    )
    for name in "decode.onnx", "prefill.onnx":
        onnx.checker.check_model(out / name, full_check=True)
        model = onnx.load(out / name)
        assert [entry.domain for entry in model.opset_import] == [""]
        values = [*model.graph.input, *model.graph.output, *model.graph.value_info]
        assert all(axis.dim_value > 0 for value in values for axis in value.type.tensor_type.shape.dim)
    parameters = sum(parameter.numel() for parameter in tiny("qwen2").model.parameters())  # the tied table counts once
    assert (out / "weights.bin").stat().st_size < 1.1 * parameters * np.dtype(precision).itemsize
    assert open_pipeline(out).sequence_length == 90


@pytest.mark.parametrize("engine", ENGINES)
def test_int8_stays_close(tiny, engine, tmp_path):
    folder, model = tiny("gpt2")
    out, ids = stillshape.export(folder, tmp_path / "out", form="portable", precision="int8"), random_ids(20)
    with open_pipeline(out, engine, 20) as pipe:
        assert pipe.precision == "int8"
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), 0.05)


@pytest.mark.parametrize("name", ["legacy-gpt2", "current-llama", "current-gemma"])
@pytest.mark.parametrize(
    ("engine", "precision", "least", "most"),
    [("onnxruntime", "int8", 1e-4, 0.08), ("onnxruntime", "int4", 0.01, 0.35), ("openvino", "int8", 1e-4, 0.05)],
)
def test_an_export_is_quantized_into_the_cache(name, engine, precision, least, most):
    case = cases_of(KEPT / name)[2]
    pipe = open_pipeline(KEPT / name, engine, 48, precision=precision)
    assert pipe.precision == precision
    assert (
        least
        < np.abs(pipe.logits(case["prompt_ids"])[-1] - case["first_logits"]).max() / np.ptp(case["first_logits"])
        < most
    )


def test_the_kernel_pass_lists_what_it_skipped(tmp_path, capsys):
    path = copy_sample("current-llama", tmp_path / "export") / "model.onnx"
    model = onnx.load(path)
    node = next(node for node in model.graph.node if "down_proj" in node.name)
    next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1]).dims.insert(0, 1)
    onnx.save(model, path)
    report = stillshape.inspect(path.parent, precision="int8")
    assert f"moved 14 weights to int8 kernels; skipped 1: {node.name} (its weight is not" in capsys.readouterr().err
    assert report["engines"] == ["onnxruntime"] and report["damaged_files"] == []
    operators = [node.op_type for node in onnx.load(f"{report['path']}/decode.onnx").graph.node]
    assert operators.count("Linear") == 14


def test_export_takes_an_onnx_export_to_standard_int8(tmp_path):
    out = stillshape.export(KEPT / "legacy-gpt2", tmp_path / "out", form="portable", precision="int8")
    assert {path.name for path in out.iterdir()} == set(json.loads((out / "stillshape.json").read_text())["files"])
    onnx.checker.check_model(out / "prefill.onnx", full_check=True)
    assert stillshape.verify(out, KEPT / "legacy-gpt2")["ok"] and stillshape.inspect(out)["damaged_files"] == []


def test_precisions_that_a_form_lacks_are_refused(tiny, tmp_path):
    with pytest.raises(StillshapeError, match="float32 or int8, not int4"):
        stillshape.export(tiny("gpt2").folder, tmp_path / "out", form="portable", precision="int4")
    with pytest.raises(StillshapeError, match="float32 or int8, not int4"):
        open_pipeline(KEPT / "current-llama", "openvino", precision="int4")
    with pytest.raises(StillshapeError, match="not float16"):
        open_pipeline(KEPT / "current-llama", precision="float16")


def test_an_architecture_with_no_patch_asks_for_optimum(tmp_path, monkeypatch):
    from stillshape.graph_tools.foreign import optimum_export

    (folder := tmp_path / "gemma").mkdir()
    (folder / "config.json").write_bytes((KEPT / "current-gemma" / "config.json").read_bytes())
    (folder / "model.safetensors").touch()
    monkeypatch.setattr(optimum_export, "_find_optimum", lambda: None)
    with pytest.raises(
        StillshapeError, match=r"'gemma' is not supported.*runs more slowly through optimum.*\[optimum\]"
    ):
        open_pipeline(folder)
    with pytest.raises(StillshapeError, match=r"--form portable.*optimum"):
        stillshape.export(folder, tmp_path / "out")
    edit_config(folder, model_type="jamba")
    with pytest.raises(StillshapeError, match=r"'jamba' is not supported.*not known to export this one"):
        open_pipeline(folder)
