"""A source's generation settings reach the converted folder. transformers reads both."""

import json
import shutil

import gguf
import pytest
import transformers

import stillshape
from stillshape import StillshapeError
from tests.graph_tools.checkpoint import test_lora
from tests.graph_tools.checkpoint.test_gguf import LLAMA, rewritten
from tests.support.exports import copy_sample, edit_config
from tests.support.weights import manifest_of

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
SETTINGS = SAMPLING | {"suppress_tokens": [3, 5], "begin_suppress_tokens": [7]}
FILE = "generation_config.json"


def settings_in(config):
    return {name: getattr(config, name) for name in SETTINGS if getattr(config, name) is not None}


def settings_of(folder):
    return settings_in(transformers.GenerationConfig.from_pretrained(folder))


def with_settings(folder, settings=SETTINGS):
    transformers.GenerationConfig(do_sample=True, **settings).save_pretrained(folder)
    return folder


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny("gpt2").folder, tmp_path / "checkpoint")


@pytest.mark.parametrize("form", ["fused", "portable", "coreml", "calibrated"])
def test_every_form_of_a_checkpoint(checkpoint, tmp_path, form):
    (text := tmp_path / "text").write_text("the old sea and the sand on its shore\n" * 20)
    options = {"calibration": text} if form == "calibrated" else {"form": form, "sequence_length": 8}
    assert settings_of(stillshape.export(with_settings(checkpoint), tmp_path / "out", **options)) == SETTINGS


def test_the_caches_copies_follow_an_edit(checkpoint, tmp_path):
    portable = stillshape.export(checkpoint, tmp_path / "portable", form="portable")
    for settings in SETTINGS, {"top_k": 3}:
        for source in checkpoint, portable:
            assert (
                settings_of(stillshape.inspect(with_settings(source, settings), precision="int8")["path"]) == settings
            )


@pytest.mark.parametrize("place", ["outer", "both", "beside the file"])
def test_settings_in_an_old_config_json(checkpoint, tmp_path, place):
    edit_config(checkpoint, do_sample=True, **SAMPLING)
    if place == "both":
        edit_config(checkpoint, top_k=None, text_config={"top_k": 9, "top_p": 0.5, "suppress_tokens": [4]})
    if place == "beside the file":
        expected = settings_of(with_settings(checkpoint, {"top_k": 3}))
    else:
        (checkpoint / FILE).unlink()
        config = json.loads((checkpoint / "config.json").read_text())
        expected = settings_in(transformers.GenerationConfig.from_model_config(config))
    assert expected and settings_of(stillshape.export(checkpoint, tmp_path / "out")) == expected


def test_a_source_with_no_settings_gets_no_file(checkpoint, tmp_path):
    (checkpoint / FILE).unlink()
    for source in checkpoint, LLAMA:
        assert not (stillshape.export(source, tmp_path / "out") / FILE).exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_settings_go_over_its_bases(tiny, tmp_path):
    base, adapter = with_settings(shutil.copytree(tiny("llama").folder, tmp_path / "base")), tmp_path / "adapter"
    test_lora.save_adapter(base, adapter)
    assert settings_of(stillshape.export(adapter, tmp_path / "out")) == SETTINGS
    with_settings(adapter, {"top_k": 3})
    assert settings_of(stillshape.export(adapter, tmp_path / "out")) == SETTINGS | {"top_k": 3}


@pytest.mark.parametrize("route", ["lifted", "portable", "rewritten"])
def test_an_onnx_export(tmp_path, route):
    source, out = with_settings(copy_sample("current-llama", tmp_path / "source")), tmp_path / "out"
    if route == "rewritten":
        stillshape.rewrite(source, out, 16)
    else:
        stillshape.export(source, out, precision="int8", form="fused" if route == "lifted" else route)
    assert settings_of(out) == SETTINGS


@pytest.mark.parametrize(
    ("form", "search", "expected"),
    [
        ("fused", {"do_sample": True, "temperature": 0.6, "top_k": 1}, {"temperature": 0.6, "top_k": 1}),
        ("fused", {"do_sample": False, "temperature": 0.6, "top_k": 1, "top_p": 0}, {"temperature": 0.6}),
        ("portable", {"top_p": 0.9, "repetition_penalty": 1.1}, {"top_p": 0.9, "repetition_penalty": 1.1}),
    ],
)
def test_genais_search_section(tmp_path, form, search, expected):
    file = copy_sample("genai-llama-int4", tmp_path / "source") / "genai_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"search": search}))
    assert settings_of(stillshape.export(file.parent, tmp_path / "out", form=form)) == expected


def test_a_gguf_files_keys(tmp_path):
    keys = gguf.Keys.General
    names = keys.SAMPLING_TEMP, keys.SAMPLING_TOP_K, keys.SAMPLING_TOP_P, keys.SAMPLING_MIN_P
    given = dict(zip((*names, keys.SAMPLING_PENALTY_REPEAT), SAMPLING.values(), strict=True))

    def converted(changes):
        return settings_of(stillshape.export(rewritten(LLAMA, tmp_path / "a.gguf", changes), tmp_path / "out"))

    suppressed = {"tokenizer.ggml.suppress_tokens": [3, -1, 5, 10**6]}
    assert converted(given | suppressed) == SAMPLING | {"suppress_tokens": [3, 5]}
    turned_off = {keys.SAMPLING_TOP_K: -1, keys.SAMPLING_PENALTY_REPEAT: 1.1, keys.SAMPLING_PENALTY_LAST_N: 0}
    assert converted(turned_off) == {"top_k": 0}
    for key in keys.SAMPLING_TEMP, *suppressed:
        with pytest.raises(StillshapeError, match=f"{key} is 'warm'"):
            converted({key: "warm"})


def test_a_gguf_files_end_tokens(tmp_path):
    keys = gguf.Keys.Tokenizer
    tokens = gguf.GGUFReader(LLAMA).fields[keys.LIST].contents()
    file = rewritten(LLAMA, tmp_path / "a.gguf", {keys.EOS_ID: 70, keys.EOT_ID: 71, keys.EOM_ID: 72})
    out = stillshape.export(file, tmp_path / "out")
    assert {70, 71, 72} <= set(manifest_of(out)["end_token_ids"])
    assert json.loads((out / "tokenizer_config.json").read_text())["eos_token"] == tokens[70]
