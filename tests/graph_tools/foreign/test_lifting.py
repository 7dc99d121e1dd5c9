"""`export` of an ONNX folder, against what the exporters' own runtimes and transformers decoded."""

import json
import textwrap

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnxruntime.quantization import quantize_dynamic

import stillshape
from stillshape import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.foreign.onnx_export import open_export
from stillshape.graph_tools.lifting import skeleton
from stillshape.graph_tools.lifting.reader import OnnxReader
from stillshape.pipelines.commands import exporting
from tests.support.exports import (
    FOREIGN,
    KEPT,
    SAMPLES,
    assert_expected,
    assert_expected_but_for_rounding,
    cases_of,
    copy_sample,
    edit_config,
    edit_model,
    open_pipeline,
    run_python,
)

PRUNED = "sparseml-llama-pruned50-int8-used"
LIFTABLE = {name: path for name, path in (SAMPLES | FOREIGN).items() if name not in ("current-gemma", "sparseml-mpt")}
QUANTIZED = [name for name in LIFTABLE if "-int" in name]


def lift(folder, out, **options):
    return stillshape.export(folder, out, num_threads=1, **options)


@pytest.mark.parametrize("name", [name for name in LIFTABLE if name not in QUANTIZED])
def test_float_samples_give_their_expected_answers(name, tmp_path):
    with open_pipeline(lift(LIFTABLE[name], tmp_path / "out", precision="float32")) as pipe:
        assert_expected(pipe, LIFTABLE[name])


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_samples_give_theirs_but_for_the_rounding_of_activations(name, tmp_path, capsys):
    out = lift(LIFTABLE[name], tmp_path / "out")
    assert "rounds its activations" in capsys.readouterr().err
    report = stillshape.inspect(out)
    assert report["form"] == "fused" and f"-{report['precision']}" in name
    with open_pipeline(out) as pipe:
        assert_expected_but_for_rounding(pipe, LIFTABLE[name], 0.1)


def test_zeros_stay_zeros_and_codes_stay_codes(tmp_path):
    model = onnx.load(FOREIGN[PRUNED] / "model.onnx")
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    (codes,) = (values for name, values in stored.items() if "layers.1/mlp/up_proj" in name and values.ndim == 2)
    checkpoint = Checkpoint(FOREIGN[PRUNED], PRUNED, OnnxReader(open_export(FOREIGN[PRUNED])))
    (lifted,) = checkpoint.read_codes("layers.1.up.weight", 0, codes.shape[1])
    np.testing.assert_array_equal(lifted.codes - lifted.zeros, codes.T.astype(int) - 128)

    report = stillshape.inspect(lift(FOREIGN[PRUNED], tmp_path / "out"))
    assert report["sparsity"] >= 0.5 and report["matrices"]["sparse_int8"] >= 8
    assert stillshape.inspect(lift(FOREIGN["genai-llama-int4"], tmp_path / "out"))["matrices"] == {
        "int4": 11,
        "int8": 1,
    }


def test_weights_are_found_without_names_or_order(tmp_path):
    folder = copy_sample("current-llama", tmp_path / "export")
    expected = (lift(folder, tmp_path / "named") / "weights.bin").read_bytes()
    graph = gs.import_onnx(onnx.load(folder / "model.onnx"))
    public = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    for index, item in enumerate([*graph.nodes, *graph.tensors().values()]):
        item.name = item.name if item.name in public else f"n{index}"
    graph.nodes.reverse()
    onnx.save(gs.export_onnx(graph.toposort()), folder / "model.onnx", save_as_external_data=True, location="data")
    assert (lift(folder, tmp_path / "out") / "weights.bin").read_bytes() == expected


def test_a_graph_with_no_cache_is_lifted_too(tmp_path):
    def drop_cache(model):
        for value in [value for value in model.graph.input if "past" in value.name]:
            model.graph.input.remove(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 2, 0, 16), "f4"), value.name))

    edit_model((folder := copy_sample("current-llama", tmp_path / "export")) / "model.onnx", drop_cache)
    assert "stillshape export" in stillshape.inspect(folder)["faster"]
    assert_expected(open_pipeline(lift(folder, tmp_path / "out", precision="float32")), folder)


@pytest.mark.slow
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("name", "file"), [("current-llama", "model.onnx"), ("legacy-opt", "decoder_with_past_model.onnx")]
)
def test_onnx_runtimes_dynamic_quantization(name, file, per_channel, tmp_path):
    folder = copy_sample(name, tmp_path / "export")
    quantize_dynamic(KEPT / name / file, folder / file, per_channel=per_channel)
    case = cases_of(folder)[1]
    logits = open_pipeline(lift(folder, tmp_path / "out")).logits(case["prompt_ids"])[-1]
    np.testing.assert_allclose(logits, case["first_logits"], atol=0.06 * np.ptp(logits))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("current-llama", {"rope_theta": 9000.0}, "self-check refused"),
        ("current-llama", {"rms_norm_eps": 1e-3}, "self-check refused"),
        ("current-llama", {"hidden_act": "gelu"}, "self-check refused.*From step 1"),
        ("current-llama", {"num_hidden_layers": 1}, "2 layers of attention"),
        ("current-llama", {"num_hidden_layers": 2**30}, "damaged"),
        ("current-llama", {"intermediate_size": 96}, "config implies 192"),
        ("current-llama", {"model_type": "qwen3", "head_dim": 16}, "no norms in the place of layers.0.q_norm"),
        ("current-llama", {"model_type": "mixtral", "num_local_experts": 4}, "more than attention and one MLP"),
        ("current-mistral", {"sliding_window": 5}, "self-check refused.*From step 6"),
        ("legacy427-codegen", {"rotary_dim": 2}, "self-check refused"),
        ("sparseml-opt-int8", {"enable_bias": False}, "adds a bias"),
        ("sparseml-opt-int8", {"activation_function": "gelu"}, "self-check refused"),
        (PRUNED, {"rope_theta": 9000.0}, "self-check refused"),
        ("current-mpt", {}, "'mpt'.*--form portable"),
    ],
)
def test_a_graph_that_is_not_its_configs_model_is_refused(name, changes, cause, tmp_path):
    edit_config(folder := copy_sample(name, tmp_path / "export"), **changes)
    with pytest.raises(StillshapeError, match=cause):
        lift(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_window_that_no_short_run_would_show_is_not_lost(tmp_path):
    def add_window(model):
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == "local_window_size":
                attribute.i = 100

    edit_model((folder := copy_sample("genai-llama-int4", tmp_path / "export")) / "model.onnx", add_window)
    assert stillshape.inspect(lift(folder, tmp_path / "out"))["max_positions"] == 100
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["type"] = "granite"
    (folder / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(StillshapeError, match="window of its layer 0"):
        lift(folder, tmp_path / "out")


def test_a_fault_in_finding_the_weights_is_caught_at_four_bits(tmp_path, monkeypatch):
    in_order = skeleton._gate_first
    monkeypatch.setattr(skeleton, "_gate_first", lambda *arguments: in_order(*arguments)[::-1])
    with pytest.raises(StillshapeError, match="self-check refused"):
        lift(FOREIGN["genai-llama-int4"], tmp_path / "out")


def test_a_fault_in_writing_them_is_caught(tmp_path, monkeypatch):
    def write_another(checkpoint, *arguments):
        other = FOREIGN["genai-llama-int4"]
        return write(Checkpoint(other, "other", OnnxReader(open_export(other))), *arguments)

    write = exporting.write_checkpoint
    monkeypatch.setattr(exporting, "write_checkpoint", write_another)
    with pytest.raises(StillshapeError, match=r"self-check refused.*In int4"):
        lift(FOREIGN[PRUNED], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_lifted_weights_can_be_calibrated(tmp_path):
    letters = np.random.default_rng(0).choice(list("abcdefgh   "), 40_000)
    (text := tmp_path / "text.txt").write_text("".join(letters))
    report = stillshape.inspect(lift(KEPT / "current-llama", tmp_path / "out", calibration=text))
    assert report["precision"] == "int4" and not report["quality"]["ruined"]


DAMAGE = """
    import resource, shutil, sys
    from pathlib import Path
    import numpy as np, onnx, stillshape

    folder, out, rounds = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    stillshape.export(folder, out + "-whole", num_threads=1)
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    whole, random = (folder / "model.onnx").read_bytes(), np.random.default_rng(0)

    def damaged():
        for path in sorted(folder.glob("model.onnx*")):
            yield path, path.read_bytes()[:-1000], True
        for change in range(rounds):
            model = onnx.load_from_string(whole)
            nodes, tensors = model.graph.node, [each for each in model.graph.initializer if each.dims]
            node = nodes[random.integers(len(nodes))]
            if change % 4 == 0:
                tensors[random.integers(len(tensors))].dims[0] = 2**31
            elif change % 4 == 1:
                del node.input[random.integers(len(node.input) + 1) :]
            elif change % 4 == 2:
                counts = [each for node in nodes for each in node.attribute if each.type == each.INT]
                counts[random.integers(len(counts))].i = random.choice([-1, 0, 2**31 - 1])
            elif node.input:
                node.input[0] = nodes[random.integers(len(nodes))].output[0]
            yield folder / "model.onnx", model.SerializeToString(), change % 4 == 0

    for path, content, must_fail in damaged():
        before = path.read_bytes()
        path.write_bytes(content)
        for form in "fused", "portable":
            try:
                stillshape.export(folder, out, form=form, sequence_length=16, num_threads=1)
            except stillshape.StillshapeError as error:
                assert not Path(out).exists() and "alloc" not in str(error), error
                print(error)
            else:
                assert not must_fail
                shutil.rmtree(out)
        path.write_bytes(before)
    assert not {"torch", "transformers"} & set(sys.modules)
"""


@pytest.mark.parametrize("rounds", [4, pytest.param(200, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["genai-llama-int4", PRUNED])
def test_damage_gives_errors_only_under_a_memory_cap_and_without_torch(name, rounds, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(cache := tmp_path / "cache"))
    folder = copy_sample(name, tmp_path / "export")
    done = run_python("-c", textwrap.dedent(DAMAGE), folder, tmp_path / "out", rounds, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "truncated" in done.stdout.splitlines()[0]
    (folder / "model.onnx").write_bytes((folder / "model.onnx").read_bytes()[:-1000])
    with pytest.raises(StillshapeError, match="truncated"):
        open_pipeline(folder)
    assert not list(cache.glob("models/*"))
