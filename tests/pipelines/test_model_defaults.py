"""What a call gets from the model itself: its end tokens, its sampling settings and its length."""

import json
import shutil

import psutil
import pytest
import torch
import transformers

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.engines import memory
from stillshape.pipelines.opening import loaded_model
from tests.server.harness import COMPLETIONS, in_process
from tests.support.exports import edit_config
from tests.support.scripted import saying
from tests.support.tiny import END_TOKEN_ID, random_ids

SETTINGS = {"temperature": 0.4, "top_k": 7, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}
SPELLED_OUT = {"sampling_temperature" if name == "temperature" else name: value for name, value in SETTINGS.items()}
NEUTRAL = {"sampling_temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@pytest.fixture
def copy(tiny, tmp_path):
    def make(generation=None, name="llama", **config):
        folder = shutil.copytree(tiny(name).folder, tmp_path / f"model{len(list(tmp_path.iterdir()))}")
        edit_config(folder, **config)
        (folder / "generation_config.json").unlink()
        if generation is not None:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder

    return make


def ids(pipe, **options):
    return pipe("a", max_new_tokens=40, **options).generations[0].token_ids


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 7}])
@pytest.mark.parametrize("form", ["fused", "portable"])
def test_the_tokenizers_end_token_always_counts(copy, tmp_path, generation, form):
    folder = stillshape.export(copy(generation, eos_token_id=7), tmp_path / "out", form=form)
    assert json.loads((folder / "stillshape.json").read_text())["end_token_ids"] == [7]  # as folders have always had it
    pipe = TextGenerationPipeline(folder, num_threads=1, max_new_tokens=9)
    for end in END_TOKEN_ID, 7:
        with saying(pipe.tokenizer, [65, end, 66]):
            assert pipe("a").generations[0].token_ids == [65, end]
            assert pipe.chat([{"role": "user", "content": "a"}]).generations[0].token_ids == [65, end]


def test_the_models_settings_fill_what_a_sampling_call_leaves_out(copy):
    plain, pipe = (TextGenerationPipeline(copy(each), num_threads=1) for each in (None, SETTINGS | {"do_sample": True}))
    assert ids(pipe) == ids(plain)  # Python stays greedy
    sampled = {"deterministic": False, "seed": 1}
    assert ids(pipe, **sampled) == ids(plain, **sampled, **SPELLED_OUT) != ids(plain, **sampled)
    for name, value in NEUTRAL.items():
        assert ids(pipe, **sampled, **{name: value}) == ids(plain, **sampled, **SPELLED_OUT | {name: value})


def test_the_server_takes_them_too(copy):
    folder = copy(SETTINGS)
    expected = TextGenerationPipeline(copy(), precision="float32")(
        "a", deterministic=False, seed=1, max_new_tokens=16, **SPELLED_OUT
    )
    with in_process(folder) as api:
        assert (
            api.call(COMPLETIONS, {"prompt": "a", "seed": 1}).json["choices"][0]["text"] == expected.generations[0].text
        )


def test_a_setting_that_is_not_valid_is_named_only_where_it_would_count(copy):
    pipe = TextGenerationPipeline(copy({"top_p": 7, "temperature": 0}), num_threads=1)
    with pytest.raises(StillshapeError, match=r"generation_config\.json, top_p must be"):
        ids(pipe, deterministic=False)
    assert ids(pipe, deterministic=False, top_p=1) == ids(pipe)  # a temperature of 0 is greedy


def test_suppressed_tokens_are_as_in_transformers(copy, tiny):
    prompt = random_ids(5)
    free = TextGenerationPipeline(copy(), precision="float32")(prompt, max_new_tokens=20).generations[0].token_ids
    settings = {"suppress_tokens": free[2:8], "begin_suppress_tokens": [free[0], 10**6], "eos_token_id": END_TOKEN_ID}
    config = transformers.GenerationConfig(max_new_tokens=20, pad_token_id=0, **settings)
    expected = tiny("llama").model.generate(torch.tensor([prompt]), generation_config=config)[0, 5:].tolist()
    pipe = TextGenerationPipeline(copy(settings), precision="float32", max_new_tokens=20)
    assert pipe(prompt).generations[0].token_ids == expected != free
    assert not {*ids(pipe, deterministic=False, sampling_temperature=5)} & {*free[2:8]}


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_the_default_length_is_the_models_own_as_far_as_memory_allows(copy, monkeypatch, name):
    folder = copy(name=name, max_position_embeddings=200_000)
    assert TextGenerationPipeline(folder, num_threads=1).sequence_length == 200_000
    for size in 4_000_000, 12_000_000:
        pipe = TextGenerationPipeline(folder, num_threads=1, engine_options={"cache_memory": size})
        assert 0.9 * size < pipe._loop.capacity.cache_bytes <= size and 2048 < pipe.sequence_length < 200_000
    monkeypatch.setattr(memory, "usable_memory", lambda: 24_000_000)
    pipe = TextGenerationPipeline(folder, num_threads=1, draft_model=folder)
    assert pipe._loop.capacity.cache_bytes <= 12_000_000 and 2048 < pipe.sequence_length < 200_000
    assert stillshape.inspect(folder)["sequence_length"] == pipe.sequence_length


def test_a_servers_cache_takes_memory_only_as_it_fills(copy):
    folder = copy(max_position_embeddings=1_000_000)
    TextGenerationPipeline(folder, precision="float32").close()  # converts it
    before = psutil.Process().memory_info().rss
    with in_process(folder) as api:
        assert api.call(COMPLETIONS, {"prompt": "a"}).status == 200
        assert psutil.Process().memory_info().rss - before < api.model.capacity.cache_bytes / 10


def test_a_call_with_no_token_limit_still_ends(copy, monkeypatch):
    monkeypatch.setattr(loaded_model, "MOST_NEW_TOKENS", 30)
    folder, endless = copy(), {"logit_bias": {END_TOKEN_ID: -100}}
    for length, limit, expected in (
        (None, None, (30, "capacity")),
        (None, 50, (50, "length")),
        (61, None, (60, "capacity")),
    ):
        (generation,) = TextGenerationPipeline(folder, sequence_length=length)(
            "a", max_new_tokens=limit, **endless
        ).generations
        assert (len(generation.token_ids), generation.finish_reason) == expected
