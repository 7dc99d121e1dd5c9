import shutil

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

import stillshape
from stillshape import StillshapeError, graph_tools
from stillshape.graph_tools.foreign import rewriting
from stillshape.graph_tools.passes import position_offsets
from tests.support.exports import (
    ENGINES,
    KEPT,
    SAMPLES,
    assert_expected,
    cases_of,
    copy_sample,
    edit_config,
    edit_model,
    open_pipeline,
)

# The other two count positions from the mask, so they are right as they are, a token at a time.
LEGACY = [name for name in SAMPLES if name.startswith("legacy") and name != "legacy-opt" and "patched" not in name]


def with_external_data(tmp_path, **options):
    folder = copy_sample("current-llama", tmp_path / "export")
    path = folder / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data", **options)
    return folder


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    def make(name, chunk):
        folder = tmp_path_factory.getbasetemp() / f"rewritten-{name}-{chunk}"
        chosen = None if name == "legacy-opt" else chunk
        return folder if folder.exists() else stillshape.rewrite(SAMPLES[name], folder, 48, chunk_length=chosen)

    return make


def matrix():
    """Every combination. The other engines take long to compile a graph, so the quick run has few of theirs."""
    for engine in ENGINES:
        for name in SAMPLES:
            for length, chunk in (48, 8), (77, 1), (48, 1), (77, 8):
                usual = (length, chunk) == (48, 8) or ((length, chunk) == (77, 1) and engine != "deepsparse")
                quick = engine == "onnxruntime" or (chunk == 8 and name in ("current-llama", "legacy427-codegen"))
                marks = pytest.mark.full if not usual else () if quick else pytest.mark.slow
                yield pytest.param(engine, name, length, chunk, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "name", "length", "chunk"), list(matrix()))
def test_samples_give_their_expected_answers(rewritten, engine, name, length, chunk, capsys):
    with open_pipeline(rewritten(name, chunk), engine, length) as pipe:
        assert_expected(pipe, SAMPLES[name])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", LEGACY)
def test_without_injection_the_self_check_refuses(name, tmp_path, monkeypatch):
    passes = [
        position_offsets.add_position_input if one is graph_tools.inject_positions else one for one in rewriting.PASSES
    ]
    monkeypatch.setattr(rewriting, "PASSES", passes)
    with pytest.raises(StillshapeError, match="self-check refused"):
        stillshape.rewrite(SAMPLES[name], tmp_path / "out", 48)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["legacy-gpt2", "legacy427patched-codegen", "current-gemma"])
def test_output_is_valid_and_static(name, tmp_path):
    out = stillshape.rewrite(KEPT / name, tmp_path / "out", 50, chunk_length=6, batch_size=2)
    assert {path.name for path in out.glob("*.onnx")} == {"decode.onnx", "prefill.onnx"}
    for file, tokens in ("decode.onnx", 1), ("prefill.onnx", 6):
        onnx.checker.check_model(out / file, full_check=True)
        graph = onnx.load(out / file, load_external_data=False).graph
        values = [*graph.input, *graph.output, *graph.value_info]
        assert all(axis.dim_value > 0 for value in values for axis in value.type.tensor_type.shape.dim)
        assert {node.domain for node in graph.node} == {""}
        assert {tensor.external_data[0].value for tensor in graph.initializer if tensor.external_data} == {
            "weights.bin"
        }
        session = onnxruntime.InferenceSession(out / file)
        feeds = {port.name: np.ones(port.shape, "i8" if "int" in port.type else "f4") for port in session.get_inputs()}
        assert feeds["attention_mask"].shape == (2, 50)
        assert session.run(["logits"], feeds)[0].shape == (2, tokens, 320)
    with open_pipeline(out, slots=3) as pipe:
        assert_expected(pipe, KEPT / name)


@pytest.mark.parametrize(("length", "chunk"), [(2, None), (3, 2), (9, 8), (256, 255)])
def test_the_whole_length_is_usable(length, chunk, tmp_path):
    out = stillshape.rewrite(KEPT / "legacy-gpt2", tmp_path / "out", length, chunk_length=chunk)
    ids = np.random.default_rng(0).integers(320, size=length).tolist()
    expected = open_pipeline(KEPT / "legacy-gpt2", sequence_length=256).logits(ids)
    np.testing.assert_allclose(open_pipeline(out).logits(ids), expected, atol=1e-4)


def test_positions_are_found_without_names(tmp_path):
    folder = copy_sample("legacy427-codegen", tmp_path / "export")
    path = folder / "decoder_with_past_model.onnx"
    graph = gs.import_onnx(onnx.load(path))
    public = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    for index, item in enumerate([*graph.nodes, *graph.tensors().values()]):
        item.name = item.name if item.name in public else f"n{index}"
    onnx.save(gs.export_onnx(graph), path)
    edit_config(folder, model_type="unheard_of", architectures=None)
    assert_expected(open_pipeline(folder, sequence_length=48), folder)


def test_passes_work_alone_on_a_plain_graph():
    sample = KEPT / "legacy-gpt2"
    graph = gs.import_onnx(onnx.load(sample / "decoder_model_merged.onnx"))
    passes = graph_tools.drop_cache_branch, graph_tools.inject_positions, graph_tools.trim_cache_outputs
    assert [apply(graph).count for apply in passes] == [1, 1, 4]
    assert [apply(graph).count for apply in (*passes, graph_tools.multiply_outer_products)] == [0, 0, 0, 0]
    assert "sequence length of 30" in str(graph_tools.fix_shapes(graph, 30, chunk_length=7))
    session = onnxruntime.InferenceSession(gs.export_onnx(graph).SerializeToString())
    case = cases_of(sample)[1]
    feeds = {port.name: np.zeros(port.shape, "i8" if "int" in port.type else "f4") for port in session.get_inputs()}
    feeds["input_ids"][0], feeds["position_ids"][0], feeds["attention_mask"][0, -7:] = case["prompt_ids"], range(7), 1
    np.testing.assert_allclose(session.run(["logits"], feeds)[0][0, -1], case["first_logits"], atol=2e-4)


def test_fix_shapes_alone_keeps_whole_cache_outputs():
    graph = gs.import_onnx(onnx.load(KEPT / "current-llama" / "model.onnx"))
    graph_tools.fix_shapes(graph, 30, chunk_length=4, batch_size=2)
    model = gs.export_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    assert onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()[1].shape == [2, 2, 30, 16]


def test_a_graph_traced_for_one_token_is_never_given_chunks(tmp_path, capsys):
    with pytest.raises(StillshapeError, match="use a chunk length of 1"):
        stillshape.rewrite(KEPT / "legacy-opt", tmp_path / "out", 48, chunk_length=8)
    out = stillshape.rewrite(KEPT / "legacy-opt", tmp_path / "out", 48)
    assert "one token at a time" in capsys.readouterr().err
    assert stillshape.inspect(out, sequence_length=100)["chunk_length"] == 1


def test_alibi_is_refused(tmp_path):
    with pytest.raises(StillshapeError, match="ALiBi"):
        stillshape.rewrite(KEPT / "current-mpt", tmp_path / "out", 48)


def test_a_sliding_window_bounds_the_length(tmp_path):
    sample = KEPT / "current-mistral"
    with pytest.raises(StillshapeError, match="sliding window of 20"):
        stillshape.rewrite(sample, tmp_path / "out", 21)
    with pytest.raises(StillshapeError, match="sliding window of 20"):
        open_pipeline(sample, sequence_length=21)
    out = stillshape.rewrite(sample, tmp_path / "out", 20)
    with pytest.raises(StillshapeError, match="limit of 20"):
        open_pipeline(out, sequence_length=21)


def test_a_window_that_the_config_hides_is_caught(tmp_path):
    folder = copy_sample("current-mistral", tmp_path / "export")
    edit_config(folder, sliding_window=None)
    with pytest.raises(StillshapeError, match=r"self-check refused.*sliding window"):
        stillshape.rewrite(folder, tmp_path / "out", 21)
    out = stillshape.rewrite(folder, tmp_path / "out", 16)
    with pytest.raises(StillshapeError, match="limit of 16"):
        open_pipeline(out, sequence_length=48)


def drop_cache(model):
    past = [value for value in model.graph.input if "past" in value.name]
    for value in past:
        model.graph.input.remove(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 2, 0, 16), "f4"), value.name))


def add_input(name):
    return lambda model: model.graph.input.append(onnx.helper.make_tensor_value_info(name, 7, [1, 1]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (drop_cache, "no cache inputs"),
        (add_input("token_type_ids"), "cannot fill: token_type_ids"),
        (add_input("encoder_attention_mask"), "encoder"),
        (lambda model: model.graph.output.pop(), "no present.1.value"),
    ],
)
def test_other_graphs_are_named_for_what_they_are(change, cause, tmp_path):
    folder = copy_sample("current-llama", tmp_path / "export")
    edit_model(folder / "model.onnx", change)
    with pytest.raises(StillshapeError, match=cause):
        stillshape.rewrite(folder, tmp_path / "out", 48)
    assert cause in stillshape.inspect(folder)["next"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sequence_length": 257}, "limit of 256"),
        ({"sequence_length": 1}, "at least 2"),
        ({"sequence_length": "48"}, "integer"),
        ({"sequence_length": 8, "chunk_length": 8}, "no room"),
        ({"sequence_length": 8, "batch_size": 0}, "batch_size"),
        ({"sequence_length": 200, "batch_size": 10**9}, "memory"),
    ],
)
def test_bad_lengths_are_refused(options, cause, tmp_path):
    with pytest.raises(StillshapeError, match=cause):
        stillshape.rewrite(KEPT / "current-llama", tmp_path / "out", **options)


@pytest.mark.parametrize("options", [{}, {"size_threshold": 200, "convert_attribute": True}])
def test_external_data_and_the_source_left_alone(options, tmp_path):
    folder = with_external_data(tmp_path, **options)

    def snapshot():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}

    before = snapshot()
    out = stillshape.rewrite(folder, tmp_path / "ünï out", 48)
    with pytest.raises(StillshapeError, match="did not write"):
        stillshape.rewrite(folder, folder, 48)
    assert snapshot() == before
    shutil.rmtree(folder)
    assert_expected(open_pipeline(out), KEPT / "current-llama")


def test_the_layout_of_a_hub_repository_in_the_hub_cache(tmp_path):
    blobs, snapshot = with_external_data(tmp_path), tmp_path / "snapshots" / "main"
    (snapshot / "onnx").mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / ("onnx" if "onnx" in path.name else "") / path.name).symlink_to(path)
    for given in snapshot, snapshot / "onnx":
        pipe = open_pipeline(given, sequence_length=48)
        assert_expected(pipe, blobs)
        assert pipe.tokenizer.encode("def") == cases_of(blobs)[0]["prompt_ids"]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_cannot_lie_outside_the_folder(way, tmp_path):
    folder, outside = with_external_data(tmp_path), tmp_path / "outside"
    (folder / "model.onnx_data").rename(outside)
    (folder / "link").symlink_to(outside)

    def relocate(model):
        for tensor in model.graph.initializer:
            for entry in tensor.external_data[:1]:
                entry.value = {"relative": "../outside", "absolute": str(outside), "link": "link"}[way]

    edit_model(folder / "model.onnx", relocate)
    with pytest.raises(StillshapeError, match="outside its folder"):
        stillshape.rewrite(folder, tmp_path / "out", 48)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("model.onnx", lambda data: b"", "not an ONNX model"),
        ("model.onnx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.onnx", None, "no ONNX file"),
        ("model.onnx_data", lambda data: data[:-1], "truncated"),
        ("model.onnx_data", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.onnx_data", None, "missing"),
        ("config.json", None, "no config.json"),
    ],
)
def test_damaged_sources_are_named(name, content, cause, tmp_path):
    path = with_external_data(tmp_path) / name
    path.write_bytes(content(path.read_bytes())) if content else path.unlink()
    with pytest.raises(StillshapeError, match=cause):
        stillshape.rewrite(path.parent, tmp_path / "out", 48)


def test_mutated_sources_give_errors_only(tmp_path):
    path = with_external_data(tmp_path) / "model.onnx"
    data, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(20):
        mutated = bytearray(data)
        for place in random.integers(len(data), size=2):
            mutated[place] = random.integers(256)
        path.write_bytes(mutated)
        try:
            stillshape.rewrite(path.parent, tmp_path / "out", 16)
        except StillshapeError:
            refused += 1
    assert refused


def test_the_pipeline_rewrites_an_export_once_and_again_when_it_is_edited(tmp_path, capsys):
    folder = with_external_data(tmp_path)
    edit_config(folder, note="a config that no other test has")
    before = open_pipeline(folder, sequence_length=48).logits([1, 2])
    assert "converting" in capsys.readouterr().err
    assert open_pipeline(folder, sequence_length=128).precision == "float32"
    assert "converting" not in capsys.readouterr().err
    weights = folder / "model.onnx_data"
    (np.fromfile(weights, np.float32) * 0.5).tofile(weights)
    assert not np.allclose(open_pipeline(folder, sequence_length=48).logits([1, 2]), before, atol=0.01)


def test_a_hub_repository_that_has_only_onnx(tmp_path, monkeypatch):
    from types import SimpleNamespace

    import huggingface_hub.constants

    files = ["config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx", "tokenizer.json"]
    export, snapshot, fetched = (
        with_external_data(tmp_path),
        tmp_path / "models--someone--onnx-only" / "snapshots" / ("a" * 40),
        [],
    )

    def download(name, revision, allow_patterns):
        (snapshot / "onnx").mkdir(parents=True, exist_ok=True)
        for file in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            fetched.append(file)
            shutil.copyfile(export / file.removeprefix("onnx/"), snapshot / file)
        return snapshot

    info = SimpleNamespace(sha=snapshot.name, siblings=[SimpleNamespace(rfilename=file) for file in files])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *arguments, **options: info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: snapshot / file)
    assert_expected(open_pipeline("someone/onnx-only", sequence_length=48), export)
    assert set(fetched) == set(files) - {"onnx/model_q4.onnx"}


@pytest.mark.parametrize(
    ("meant", "refusal"),
    [
        ({"rope_type": "default", "rope_theta": 10000.0}, None),
        ({"rope_type": "default", "rope_theta": 50.0}, "rope_theta = 50.0, but"),
        ({"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}, "rope_scaling"),
        ({"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}, "differ by layer"),
    ],
)
def test_an_export_that_ignored_its_checkpoints_rope_parameters_is_refused(tmp_path, meant, refusal):
    folder = copy_sample("current-llama", tmp_path / "export")
    edit_config(folder, rope_parameters=meant, rope_theta=10000.0, rope_scaling=None, transformers_version="4.57.6")
    if refusal:
        with pytest.raises(StillshapeError, match=refusal):
            stillshape.rewrite(folder, tmp_path / "out", 48)
    else:
        assert_expected(open_pipeline(folder, sequence_length=48), folder)


def test_a_dynamically_quantized_export_is_told_why_it_gets_no_chunks(tmp_path, capsys):
    folder = copy_sample("current-llama", tmp_path / "export")
    quantize_dynamic(KEPT / "current-llama" / "model.onnx", folder / "model.onnx")
    assert stillshape.verify(folder, folder)["relative_error"] < 0.01
    assert "a token at a time, which is slow: it is dynamically quantized" in capsys.readouterr().err
    for lengths in {"chunk_length": 8}, {"batch_size": 2}:
        with pytest.raises(StillshapeError, match="The cause: it is dynamically quantized"):
            stillshape.rewrite(folder, tmp_path / "out", 48, **lengths)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {"type": "longrope", "long_factor": [2]}, "original_max_position_embeddings": 32},
        {"rope_scaling": {"type": "su", "long_factor": [2]}, "original_max_position_embeddings": 32},
        {"rope_scaling": {"rope_type": "longrope", "long_factor": [2], "original_max_position_embeddings": 32}},
        {"rope_parameters": {"rope_type": "longrope", "long_factor": [2], "original_max_position_embeddings": 32}},
    ],
)
def test_a_longrope_export_ends_at_its_original_length(fields, tmp_path):
    source = copy_sample("current-llama", tmp_path / "source")
    edit_config(source, transformers_version="5.0.0", **fields)
    with pytest.raises(StillshapeError, match=r"LongRoPE.*at most 32"):
        stillshape.rewrite(source, tmp_path / "out", 33)
    assert open_pipeline(source).sequence_length == 32
    for model in source, stillshape.rewrite(source, tmp_path / "out", 16):
        with pytest.raises(StillshapeError, match="32"):
            open_pipeline(model, sequence_length=33)


def test_a_scaling_that_is_the_same_at_every_length_sets_no_limit(tmp_path):
    source = copy_sample("current-llama", tmp_path / "source")
    edit_config(source, rope_scaling={"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32})
    assert open_pipeline(source).sequence_length > 32
