"""The pipeline's options, results and refusals."""

import os
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.exports import run_python
from tests.support.tiny import END_TOKEN_ID, VOCABULARY, build_tokenizer, random_ids, reference_logits

LENGTH = 40
PROMPT = random_ids(6)


@pytest.fixture(scope="module")
def pipe(tiny):
    return TextGenerationPipeline(tiny("gpt2").folder, "onnxruntime", LENGTH, precision="float32", num_threads=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"sampling_temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        (
            {"sampling_temperature": 1.7, "top_k": 12, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(1.7),
                transformers.TopKLogitsWarper(12),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
        ({"top_p": 0.6, "min_p": 0.1}, [transformers.TopPLogitsWarper(0.6), transformers.MinPLogitsWarper(0.1)]),
    ],
)
def test_sampled_frequencies_match_transformers_distribution(tiny, pipe, options, warpers):
    scores = torch.tensor(reference_logits(tiny("gpt2").model, PROMPT)[-1:])
    draws = 3000
    expected = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0].numpy() * draws
    runs = (pipe(PROMPT, deterministic=False, seed=seed, max_new_tokens=1, **options) for seed in range(draws))
    counts = Counter(run.generations[0].token_ids[0] for run in runs)
    seen = np.array([counts[token] for token in range(VOCABULARY)])
    assert not seen[expected == 0].any()
    common = expected >= 10
    cells = [*zip(seen[common], expected[common], strict=True), (seen[~common].sum(), expected[~common].sum() + 1e-9)]
    chi_square = sum((count - mean) ** 2 / mean for count, mean in cells)
    assert len(cells) > 2 and chi_square < len(cells) + 4 * (2 * len(cells)) ** 0.5


def test_a_seed_repeats_and_applies_to_each_prompt_alike(pipe):
    def sample(prompts, seed):
        return pipe(prompts, deterministic=False, seed=seed, num_tokens_to_generate=20).sequences

    assert sample(["a", "b", "a"], 1) == [*sample("a", 1), *sample("b", 1), *sample("a", 1)]
    assert len({*sample("a", 1), *sample("a", 2), *sample("a", None), *sample("a", None)}) == 4


def test_repetition_penalty_and_logprobs_match_transformers(tiny, pipe):
    model = tiny("gpt2").model
    expected = model.generate(torch.tensor([PROMPT]), repetition_penalty=1.6, min_new_tokens=20, max_new_tokens=20)
    generation = pipe(PROMPT, repetition_penalty=1.6, num_tokens_to_generate=20, logprobs=3).generations[0]
    assert PROMPT + generation.token_ids == expected[0].tolist()
    rows = torch.tensor(reference_logits(model, expected[0].tolist())).log_softmax(-1)[len(PROMPT) - 1 : -1]
    for row, token, entry in zip(rows, generation.token_ids, generation.logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert list(entry.top) == row.topk(3).indices.tolist()


@pytest.mark.parametrize(
    ("bias", "options", "count", "reason"),
    [
        (100, {}, 1, "stop"),
        (100, {"num_tokens_to_generate": 7}, 7, "length"),
        (100, {"num_tokens_to_generate": LENGTH - 6}, LENGTH - 6, "length"),
        (-100, {"max_new_tokens": 7}, 7, "length"),
        (-100, {"max_new_tokens": 999}, LENGTH - 6, "capacity"),
        (-100, {}, LENGTH - 6, "capacity"),
    ],
)
def test_each_way_to_finish(pipe, bias, options, count, reason):
    generation = pipe(PROMPT, logit_bias={END_TOKEN_ID: bias}, **options).generations[0]
    assert (len(generation.token_ids), generation.finish_reason) == (count, reason)
    assert generation.timings.prompt_tokens == len(PROMPT) and generation.timings.prompt_seconds > 0


def test_text_ids_and_chat_are_one_thing(pipe):
    tokenizer, messages = build_tokenizer(), [{"role": "user", "content": "Hi"}]
    output = pipe(sequences="an old", max_new_tokens=9)
    assert output.sequences == ["an old" + output.generations[0].text]
    assert pipe(np.array(tokenizer.encode("an old")), max_new_tokens=9).sequences == output.sequences
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = pipe(ids, max_new_tokens=9).generations[0].token_ids
    assert pipe.chat(messages, max_new_tokens=9).generations[0].token_ids == expected
    assert [token.token_id for token in pipe.stream(messages, max_new_tokens=9)] == expected


def test_a_call_overrides_the_constructors_options(tiny):
    pipe = TextGenerationPipeline(tiny("gpt2").folder, num_tokens_to_generate=3, deterministic=False, seed=1)
    assert len(pipe("a").generations[0].token_ids) == 3
    assert len(pipe("a", max_new_tokens=1).generations[0].token_ids) == 1
    assert pipe("a", deterministic=True).sequences == pipe("a", top_k=1).sequences != pipe("a").sequences


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (["a", ""], {}, "Prompt 1: The prompt is empty"),
        (None, {}, "text or a list of token ids"),
        (b"a", {}, "text or a list of token ids"),
        ([1.5], {}, "must be an integer"),
        ([VOCABULARY], {}, "outside the model's vocabulary"),
        ([-1], {}, "outside the model's vocabulary"),
        ("\ud800", {}, "not valid Unicode"),
        ([1] * 41, {}, r"41 tokens.*sequence_length is 40"),
        ([1] * 40, {}, r"40 tokens.*sequence_length is 40"),
        ([1] * 30, {"num_tokens_to_generate": 11}, r"30 tokens.*41.*sequence_length is 40"),
        ("a", {"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ("a", {"max_new_tokens": 0}, "at least 1"),
        ("a", {"max_new_tokens": 2, "num_tokens_to_generate": 2}, "not both"),
        ("a", {"top_p": 0.5}, "deterministic=False"),
        ("a", {"deterministic": False, "sampling_temperature": 0}, "above 0"),
        ("a", {"deterministic": False, "top_p": float("nan")}, "from 0 to 1"),
        ("a", {"deterministic": "no"}, "True or False"),
        ("a", {"stop": [""]}, "none empty"),
    ],
)
def test_a_bad_call_is_named_and_the_pipeline_still_works(pipe, prompt, options, message):
    before = pipe("a", max_new_tokens=5).sequences
    for call in pipe, pipe.stream:
        with pytest.raises(StillshapeError, match=message if call is pipe else None):
            call(prompt, **options)
    assert pipe("a", max_new_tokens=5).sequences == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_length": 321}, "321 is past this model's limit of 320"),
        ({"sequence_length": 0}, "at least 1"),
        ({"engine_type": "onnx"}, "Unknown engine"),
        ({"precision": "int7"}, "Unknown precision"),
        ({"num_threads": 0}, "num_threads"),
        ({"slots": 10**9}, r"1000000000 slots of sequence_length 320 need [\d.]+ TB .* may use"),
        ({"engine_options": {"cache": 1}}, "Unknown engine option"),
        ({"sampling_temprature": 1}, "sampling_temperature"),
    ],
)
def test_a_bad_setting_is_named(tiny, options, message):
    with pytest.raises(StillshapeError, match=message):
        TextGenerationPipeline(tiny("gpt2").folder, **options)


def test_an_instruction_set_that_is_not_here_is_named(tiny, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_ISA", "sse2")
    with pytest.raises(StillshapeError, match=r"'sse2', but this processor runs only: .*portable"):
        TextGenerationPipeline(tiny("gpt2").folder)


LIGHT_AND_OFFLINE = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
import stillshape
stillshape.TextGenerationPipeline(sys.argv[1]).chat([{"role": "user", "content": "Hi"}], max_new_tokens=2)
print(os.environ["ORT_DISABLE_TELEMETRY"], *sys.modules)
"""


def test_converting_and_running_need_no_network_and_few_libraries(tiny, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    variables["STILLSHAPE_CACHE"] = str(tmp_path)
    first, second = (run_python("-c", LIGHT_AND_OFFLINE, tiny("llama").folder, env=variables) for _ in range(2))
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert re.search("converting .* to int8", first.stderr) and not second.stderr
    assert first.stdout.startswith("1 ") and not {"torch", "transformers"} & set(first.stdout.split())
    assert not {"onnx", "onnx_graphsurgeon", "ml_dtypes", "huggingface_hub"} & set(second.stdout.split())
