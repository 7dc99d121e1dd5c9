"""SparseML's and ONNX Runtime GenAI's folders, against what those tools' own runtimes decoded."""

import json
import shutil

import numpy as np
import onnx
import pytest

import stillshape
from stillshape import StillshapeError
from stillshape.graph_tools.foreign import rewriting
from stillshape.graph_tools.passes import fused_attention, sparseml_inputs
from tests.support.exports import (
    ENGINES,
    FOREIGN,
    KEPT,
    assert_expected,
    assert_expected_but_for_rounding,
    copy_sample,
    edit_model,
    open_pipeline,
)

PRUNED = "sparseml-llama-pruned50-int8-used"


def runs():
    for name in FOREIGN:
        for engine in ENGINES if name.startswith("sparseml") else ENGINES[:1]:
            in_ci = name == PRUNED or (name, engine) == ("sparseml-opt-int8", "openvino")
            marks = () if engine == "onnxruntime" else pytest.mark.slow if in_ci else pytest.mark.full
            yield pytest.param(name, engine, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), list(runs()))
def test_samples_give_their_expected_answers(name, engine, capsys):
    with open_pipeline(FOREIGN[name], engine, 64) as pipe:
        if pipe.precision == "float32":
            assert_expected(pipe, FOREIGN[name])
        else:
            assert_expected_but_for_rounding(pipe, FOREIGN[name], 0.02)
    printed = capsys.readouterr().err
    assert "warning" not in printed and "a token at a time" not in printed


@pytest.mark.parametrize(
    ("name", "precision", "positions"),
    [
        (PRUNED, "int8", "SparseML's positions input"),
        ("genai-llama-int4", "int4", "inside GroupQueryAttention"),
    ],
)
def test_inspect_understands_them(name, precision, positions):
    report = json.loads(json.dumps(stillshape.inspect(FOREIGN[name])))
    assert (report["architecture"], report["precision"]) == ("llama", precision)
    assert positions in report["positions"] and report["parameters"] > 100_000
    assert report["next"].startswith("stillshape rewrite") and report["faster"].startswith("stillshape export")


@pytest.mark.parametrize("name", [PRUNED, "sparseml-mpt", "genai-gemma3-int4"])
def test_a_rewrite_has_batches_and_leaves_its_source_alone(name, tmp_path):
    folder = copy_sample(name, tmp_path / "export")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    out = stillshape.rewrite(folder, tmp_path / "out", 64, chunk_length=5, batch_size=2)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert {path.name for path in out.glob("*.onnx")} == {"decode.onnx", "prefill.onnx"}
    with open_pipeline(out, slots=3) as pipe:
        assert_expected_but_for_rounding(pipe, folder, 0.02)
    assert stillshape.verify(out, folder)["relative_error"] < 0.02


def test_weights_in_a_file_of_their_own_behind_links(tmp_path):
    """As a large SparseML model lies in the Hugging Face cache."""
    blobs, snapshot = copy_sample(PRUNED, tmp_path / "blobs"), tmp_path / "snapshot"
    onnx.save(onnx.load(blobs / "model.onnx"), blobs / "model.onnx", save_as_external_data=True, location="model.data")
    snapshot.mkdir()
    for index, path in enumerate(sorted(blobs.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(blobs / str(index)))
    assert_expected_but_for_rounding(open_pipeline(snapshot, sequence_length=64), snapshot, 0.02)
    assert_expected_but_for_rounding(open_pipeline(stillshape.export(snapshot, tmp_path / "out")), snapshot, 0.1)


def test_a_portable_export_keeps_the_graphs_precision(tmp_path):
    target = tmp_path / "target"
    copy_sample(PRUNED, target / "deployment")
    out = stillshape.export(target, tmp_path / "out", form="portable", sequence_length=32)
    assert stillshape.inspect(out)["precision"] == "int8"


def test_the_faster_route_is_mentioned_once_and_only_where_there_is_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    for folder, mentions in (FOREIGN["genai-llama-int4"], 1), (KEPT / "current-gemma", 0):
        for _ in range(2):
            open_pipeline(folder, sequence_length=16).close()
        assert capsys.readouterr().err.count(f"stillshape export {folder} OUT") == mentions


def test_the_self_check_sees_a_wrong_mask_through_quantization(tmp_path, monkeypatch):
    def not_causal(build, ids, mask, dtype):
        return build.cast(build("Reshape", mask, [0, 1, 1, -1]), dtype)

    monkeypatch.setattr(sparseml_inputs, "_causal_mask", not_causal)
    with pytest.raises(StillshapeError, match="tokens of a chunk see each other wrongly"):
        stillshape.rewrite(FOREIGN[PRUNED], tmp_path / "out", 32, chunk_length=8)


def test_fused_attention_that_is_left_in_place_is_refused(tmp_path, monkeypatch):
    passes = [one for one in rewriting.PASSES if one is not fused_attention.expand_fused_attention]
    monkeypatch.setattr(rewriting, "PASSES", passes)
    with pytest.raises(StillshapeError):
        stillshape.rewrite(FOREIGN["genai-llama-int4"], tmp_path / "out", 32)


def test_longrope_ends_where_its_tables_change(tmp_path):
    sample = FOREIGN["genai-phi3-longrope-int4"]  # the change comes after 64 of its 256 positions
    with pytest.raises(StillshapeError, match="limit of 64"):
        stillshape.rewrite(sample, tmp_path / "out", 65)
    for folder in sample, stillshape.export(sample, tmp_path / "lifted"):
        with pytest.raises(StillshapeError, match="limit of 64"):
            open_pipeline(folder, sequence_length=65)


def edit_genai_config(folder, change):
    config = json.loads((folder / "genai_config.json").read_text())
    change(config["model"])
    (folder / "genai_config.json").write_text(json.dumps(config))


def test_genai_config_names_the_graph_and_the_end_tokens(tmp_path):
    folder = copy_sample("genai-llama-int4", tmp_path / "export")
    (folder / "model.onnx").rename(folder / "cpu-int4.onnx")
    for name in "model.onnx", "config.json":
        shutil.copyfile(KEPT / "current-gemma" / name, folder / name)
    edit_genai_config(folder, lambda model: model.update(eos_token_id=[7, 3]))
    edit_genai_config(folder, lambda model: model["decoder"].update(filename="cpu-int4.onnx"))
    for out in stillshape.rewrite(folder, tmp_path / "static", 64), stillshape.export(folder, tmp_path / "lifted"):
        manifest = json.loads((out / "stillshape.json").read_text())
        assert (manifest["precision"], manifest["end_token_ids"]) == ("int4", [3, 7])


def test_genais_graph_with_a_config_of_transformers(tmp_path):
    """Hub repositories for transformers.js are like this."""
    folder = copy_sample("genai-llama-int4", tmp_path / "export")
    (folder / "genai_config.json").unlink()
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
    config = {"model_type": "llama", "vocab_size": 320, "num_hidden_layers": 2, "max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    assert_expected_but_for_rounding(open_pipeline(folder, sequence_length=64), folder, 0.02)
    assert_expected_but_for_rounding(open_pipeline(stillshape.export(folder, tmp_path / "out")), folder, 0.05)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.pop("decoder"), "no model.decoder"),
        (lambda model: model.update(context_length="long"), "context_length"),
        (lambda model: model.update(eos_token_id="</s>"), "eos_token_id"),
        (lambda model: model["decoder"].update(filename="../model.onnx"), "not a file in its folder"),
        (lambda model: model["decoder"].update(filename="gone.onnx"), "gone.onnx"),
        (lambda model: model["decoder"].update(pipeline=[{}]), "pipeline of graphs"),
        (lambda model: model["decoder"].update(head_size=0), "head_size"),
    ],
)
def test_a_bad_genai_config_is_named(change, cause, tmp_path):
    edit_genai_config(folder := copy_sample("genai-llama-int4", tmp_path / "export"), change)
    with pytest.raises(StillshapeError, match=cause):
        open_pipeline(folder)


def attention_of(model):
    return next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")


def add_state(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("past.0.conv", 1, [1, 64, 2]))


def add_cache_scale(model):
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, "f4"), "scale"))
    attention_of(model).input.extend(["scale", "scale"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_state, "recurrent state"),
        (add_cache_scale, "a quantized cache"),
        (lambda model: attention_of(model).attribute.append(onnx.helper.make_attribute("causal", 0)), "causal = 0"),
        (lambda model: attention_of(model).input.__setitem__(9, "position_ids"), "nothing gives it"),
        (lambda model: attention_of(model).input.__setitem__(0, "logits"), "depends on itself"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, cause, tmp_path):
    edit_model((folder := copy_sample("genai-llama-int4", tmp_path / "export")) / "model.onnx", change)
    with pytest.raises(StillshapeError, match=cause):
        stillshape.rewrite(folder, tmp_path / "out", 32)


def test_deepsparse_says_that_it_lacks_genais_operators():
    with pytest.raises(StillshapeError, match="ONNX Runtime's own operators"):
        open_pipeline(FOREIGN["genai-llama-int4"], "deepsparse", 16)
