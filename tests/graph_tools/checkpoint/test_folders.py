"""Checkpoints as people really have them: each works, or is named for what it is."""

import json
import os
import re
import shutil

import pytest
import torch

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.exports import edit_config
from tests.support.tiny import assert_logits_close, build_model, random_ids, reference_logits, save_checkpoint

IDS = random_ids(30)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def assert_runs_as(folder, model):
    pipe = TextGenerationPipeline(folder, precision="float32", num_threads=1, slots=1)
    assert_logits_close(pipe.logits(IDS), reference_logits(model, IDS), 1e-4)


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda name="llama": shutil.copytree(tiny(name).folder, tmp_path / name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["safetensors shards", "bin", "bin shards", "old bin"])
@pytest.mark.parametrize("name", ["codegen", "opt"])
def test_every_way_of_storing_weights(tmp_path, name, layout, dtype):
    model = build_model(name).to(dtype)
    save_checkpoint(model, tmp_path, max_shard_size="60KB")
    if layout != "safetensors shards":
        for path in tmp_path.glob("model*"):
            path.unlink()
        tensors = model.state_dict()
        files = {key: f"pytorch_model-0000{index % 2}.bin" for index, key in enumerate(tensors)}
        if layout == "bin shards":
            (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
            for file in set(files.values()):
                torch.save({key: tensors[key] for key in tensors if files[key] == file}, tmp_path / file)
        else:
            torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "bin")
    rounded = build_model(name)
    rounded.load_state_dict(model.state_dict())
    assert_runs_as(tmp_path, rounded)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(copy, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder := copy()).joinpath("model.safetensors").unlink()
    torch.save({"a": Trap()}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(StillshapeError, match="mkdir"):
        TextGenerationPipeline(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["llama3", "llama-linear", "qwen3-yarn", "qwen2-window", "phi", "gpt_neox-sequential"])
def test_configs_as_transformers_4_writes_them(tiny, copy, name):
    folder = copy(name)
    rope = dict(tiny(name).model.config.rope_parameters)
    theta, share = rope.pop("rope_theta"), rope.pop("partial_rotary_factor", 1.0)
    if name.startswith("gpt_neox"):
        fields = {"rotary_emb_base": theta, "rotary_pct": share}
    else:
        fields = {"rope_theta": theta, "partial_rotary_factor": share}
    rope["type"] = rope.pop("rope_type")
    scaling = None if rope["type"] == "default" else rope
    edit_config(
        folder, ["rope_parameters", "dtype", "layer_types"], rope_scaling=scaling, torch_dtype="float32", **fields
    )
    assert_runs_as(folder, tiny(name).model)


def test_paths_of_every_kind(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "my modèles [1]" / "終")
    (links := tmp_path / "snapshot").mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(file)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    out = stillshape.export(".", "~/sortie à part", precision="float32")
    before = {path: sorted(os.listdir(path)) for path in (folder, out)}
    for path in before:
        path.chmod(0o555)
    for path in folder, f"{folder}/", "~/my modèles [1]/終", ".", links, "~/sortie à part":
        assert_runs_as(path, tiny("llama").model)
    assert before == {path: sorted(os.listdir(path)) for path in before}


def overwrite(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size)


def missing_shard(folder):
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"a": "model-00002-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def only_gguf(folder):
    (folder / "model.safetensors").rename(folder / "model.gguf")


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "Model not found"),
        (missing_shard, "model-00002-of-00002.safetensors is missing"),
        (only_gguf, "not a GGUF file"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (overwrite("model.safetensors", LFS), "Git LFS pointer"),
        (overwrite("tokenizer.json", LFS), "Git LFS pointer"),
        *((cut("model.safetensors", size), "model.safetensors is truncated") for size in (0, 5, 200, 90000)),
        (cut("config.json", 40), "config.json is truncated"),
        (cut("tokenizer.json", 400), "tokenizer .* is truncated"),
        (configured(model_type="bert", architectures=["BertForMaskedLM"]), "an embedder. Use EmbeddingPipeline"),
        (configured(model_type="t5", architectures=["T5Model"], is_encoder_decoder=True), "encoder-decoder"),
        (configured(model_type="mine", auto_map={"AutoModelForCausalLM": "m.M"}), "remote code"),
        (configured(architectures=["LlamaForSequenceClassification"]), "not trained to generate"),
        (configured(hidden_act="mish"), "hidden_act"),
        (configured(rope_parameters={"rope_type": "novel"}), "novel"),
        (configured(intermediate_size=99), "config.json implies"),
        (configured(num_hidden_layers=3), "has no tensor"),
        (configured(num_hidden_layers=2**30), "the limit is 1024"),
        (configured(hidden_size="72"), "hidden_size"),
    ],
)
def test_what_cannot_run_is_named(copy, damage, message):
    damage(folder := copy())
    with pytest.raises(StillshapeError, match=message):
        TextGenerationPipeline(folder)


def with_layers_rounded(name, levels):
    """The model with its layers' matrices rounded plainly, to so many levels each side of zero in a block of 32."""
    model = build_model(name)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim == 2 and re.search(r"\.\d+\.", key):
                for block in (weight.T if name == "gpt2" else weight).split(32, dim=1):
                    step = block.abs().amax(1, keepdim=True) / levels
                    block.copy_((block / step).round() * step)
    return model


@pytest.mark.parametrize("name", ["gpt2", "phi", "qwen3", "opt-350m", "gemma3_text"])
def test_int4_loses_less_than_four_plain_bits_lose_in_transformers(tiny, name):
    (folder, model), ids = tiny(name), random_ids(300)
    expected = reference_logits(model, ids)
    ours = TextGenerationPipeline(folder, precision="int4").logits(ids) - expected
    plain = reference_logits(with_layers_rounded(name, 7), ids) - expected
    assert 0.3 < ours.std() / plain.std() < 0.75  # plain rounding to five bits would give 0.5, and to six 0.25


@pytest.mark.parametrize("precision", ["float16", "int8"])
@pytest.mark.parametrize("name", ["gpt2", "phi", "qwen3", "opt-350m", "gemma3_text"])
def test_each_precision_stays_close_in_each_kind_of_block(tiny, name, precision):
    folder, model = tiny(name)
    logits = TextGenerationPipeline(folder, precision=precision).logits(IDS)
    expected = reference_logits(model, IDS)
    assert 0 < (logits - expected).std() / expected.std() < {"float16": 0.005, "int8": 0.08}[precision]


def test_float16_weights_never_mean_float16_activations(tmp_path):
    model = build_model("phi")
    with torch.no_grad():
        for name in "fc1", "fc2":
            getattr(model.model.layers[0].mlp, name).weight *= 2000
    model = model.half().float()
    pipe = TextGenerationPipeline(save_checkpoint(model, tmp_path), precision="float16")
    assert_logits_close(pipe.logits(IDS), reference_logits(model, IDS), 5e-3)
    assert not torch.isfinite(model.half()(torch.tensor([IDS])).logits).all()
