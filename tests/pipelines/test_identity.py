"""An open pipeline keeps the model that it opened, and weights can be checked against their export."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline, cache
from stillshape.folder import open_folder
from stillshape.identity import folder_identity
from stillshape.pipelines.opening import loaded_model
from tests.support.exports import KEPT, run_python, run_stillshape
from tests.support.tiny import build_model, save_checkpoint

HELLO = [{"role": "user", "content": "Hi"}]
OLD_FOLDER = KEPT.parent / "fused-format-1" / "int8"


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    """The tiny Llama with other weights of the same sizes, and another chat template."""
    model = build_model("llama")
    with torch.no_grad():
        model.lm_head.weight.neg_()
    folder = save_checkpoint(model, tmp_path_factory.mktemp("retrained"))
    (folder / "chat_template.jinja").write_text("another {{ messages[0].content }}")
    return folder


@pytest.fixture
def exported(tiny, tmp_path):
    return stillshape.export(tiny("llama").folder, tmp_path / "model")


def test_identity_follows_content_and_nothing_else(tiny, retrained, tmp_path):
    def identity(source, name, **options):
        return folder_identity(open_folder(stillshape.export(source, tmp_path / name, **options)))

    renamed = shutil.copytree(tiny("llama").folder, tmp_path / "renamed")
    first = identity(tiny("llama").folder, "a")
    assert identity(renamed, "b") == first
    (renamed / "chat_template.jinja").write_text("{{ messages }}")
    assert len({first, identity(renamed, "b"), identity(retrained, "a"), identity(renamed, "b", precision="int4")}) == 4


FORK_AFTER_A_CHANGE = """
import multiprocessing, shutil, sys, stillshape
folder, other, change, engine, form, *draft = sys.argv[1:]
def answer(_=None):
    return pipe.chat([{"role": "user", "content": "Hi"}], num_tokens_to_generate=8).generations[0].token_ids
settings = {"num_threads": 1, "draft_model": folder if draft else None}
with stillshape.TextGenerationPipeline(folder, engine, 48, **settings) as pipe:
    expected = answer()
pipe = stillshape.TextGenerationPipeline(folder, engine, 48, **settings)
stillshape.export(other, folder, form=form) if change == "export" else shutil.rmtree(folder)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(answer, range(2)) == [expected] * 2, answer() == expected)
"""


@pytest.mark.parametrize(
    "case",
    [
        ("export", "onnxruntime", "fused"),
        ("delete", "onnxruntime", "fused", "draft"),
        ("export", "onnxruntime", "portable"),
    ],
    ids="-".join,
)
def test_a_fork_and_a_first_chat_use_the_model_that_was_opened(tiny, retrained, tmp_path, case):
    folder = stillshape.export(tiny("llama").folder, tmp_path / "model", form=case[2])
    done = run_python("-W", "ignore::DeprecationWarning", "-c", FORK_AFTER_A_CHANGE, folder, retrained, *case)
    assert done.stdout == "True True\n", done.stderr


def test_clearing_the_cache_spares_an_open_pipeline(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path))
    first, second = (TextGenerationPipeline(tiny("llama").folder, num_threads=1, max_new_tokens=9) for _ in range(2))
    options = {"response_format": {"type": "json_object"}}
    expected = first.chat(HELLO, **options).sequences
    cache.clear()
    assert second.chat(HELLO, **options).sequences == expected


@pytest.mark.parametrize("moment", ["choose_settings", "ChatTokenizer", "open_engine"])
def test_a_folder_that_is_replaced_while_it_opens_is_never_mixed(exported, retrained, monkeypatch, moment):
    real = getattr(loaded_model, moment)

    def replacing(*arguments):
        stillshape.export(retrained, exported)
        return real(*arguments)

    monkeypatch.setattr(loaded_model, moment, replacing)
    with pytest.raises(StillshapeError, match="replaced while it was being opened"):
        TextGenerationPipeline(exported, num_threads=1)


def test_weights_that_are_overwritten_in_place_are_refused_but_touched_ones_run(exported, retrained, tmp_path):
    pipe = TextGenerationPipeline(exported, num_threads=1, max_new_tokens=4)
    expected = pipe("a").sequences
    os.utime(exported / "weights.bin", (1, 1))
    assert pipe("a").sequences == expected
    shutil.copyfile(stillshape.export(retrained, tmp_path / "other") / "weights.bin", exported / "weights.bin")
    for _ in range(2):
        with pytest.raises(StillshapeError, match=r"weights\.bin was overwritten while in use"):
            pipe("a")


@pytest.mark.parametrize("form", ["fused", "portable", "coreml"])
def test_one_changed_bit_is_found_without_a_reference(tiny, tmp_path, form):
    folder = stillshape.export(tiny("llama").folder, tmp_path / "model", form=form, sequence_length=32)
    (folder / "chat_template.jinja").write_text("users may edit this")
    assert stillshape.verify(folder)["ok"] and stillshape.inspect(folder)["damaged_files"] == []
    (weights,) = folder.rglob("weight*.bin")
    data, name = bytearray(weights.read_bytes()), weights.relative_to(folder).as_posix()
    data[-70] ^= 1
    weights.write_bytes(data)
    assert stillshape.verify(folder)["damaged_files"] == stillshape.inspect(folder)["damaged_files"] == [name]
    assert not stillshape.verify(folder, folder)["ok"]
    for command in ("verify", "inspect") if form == "fused" else ():
        done = run_stillshape(command, folder)
        assert done.returncode == 1 and f"{name} changed after the model was exported" in done.stderr


def test_a_folder_with_no_checksums_is_not_called_intact():
    assert stillshape.inspect(OLD_FOLDER)["damaged_files"] is None
    with pytest.raises(StillshapeError, match="without checksums"):
        stillshape.verify(OLD_FOLDER)


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "a/../../b", ""])
def test_a_manifest_names_only_files_of_its_folder(exported, name):
    manifest = json.loads((exported / "stillshape.json").read_text())
    (exported / "stillshape.json").write_text(json.dumps(manifest | {"files": [*manifest["files"], name]}))
    with pytest.raises(StillshapeError, match="'files' is missing or invalid"):
        TextGenerationPipeline(exported)


def test_shards_of_any_name_are_part_of_a_checkpoints_identity(tiny, retrained, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    index = dict.fromkeys(safetensors.torch.load_file(folder / "model.safetensors"), "part.safetensors")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    before = TextGenerationPipeline(folder, num_threads=1).logits([1])
    shutil.copyfile(retrained / "model.safetensors", folder / "part.safetensors")
    assert TextGenerationPipeline(folder, num_threads=1).logits([1]).argmax() == before.argmin()


@pytest.mark.parametrize("where", ["beside", "inside"])
def test_an_adapter_is_never_ignored(tiny, tmp_path, where):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    TextGenerationPipeline(folder, num_threads=1)  # a conversion of the base is in the cache
    if where == "beside":
        (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    else:
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        tensors["model.layers.0.self_attn.q_proj.lora_A.weight"] = torch.ones(2, 72)
        safetensors.torch.save_file(tensors, tmp_path / "new")
        (tmp_path / "new").replace(folder / "model.safetensors")
    for use in TextGenerationPipeline, stillshape.inspect, lambda model: stillshape.export(model, tmp_path / "out"):
        with pytest.raises(StillshapeError, match="adapter"):
            use(folder)
