"""`score`, `choices`, `regex` and `cache_salt`."""

import re

import pytest
import torch

from stillshape import StillshapeError, TextGenerationPipeline
from tests.server.harness import Steps
from tests.support.tiny import random_ids, reference_logits
from tests.support.tokenizers import checkpoint_with_a_tag, sentencepiece_style

HELLO = [{"role": "user", "content": "Hi"}]


def opened(folder, **options):
    return TextGenerationPipeline(folder, precision="float32", num_threads=1, slots=3, **options)


@pytest.fixture(scope="module")
def pipe(tiny):
    return opened(tiny("llama").folder)


def reference_score(model, prompt, continuation):
    scores = torch.tensor(reference_logits(model, prompt + continuation)).log_softmax(-1)
    return sum(scores[len(prompt) - 1 + index, token].item() for index, token in enumerate(continuation))


@pytest.mark.parametrize("reuse_prefix", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "qwen3_5_text"])
def test_scores_equal_transformers_and_the_prompt_is_read_once(tiny, name, reuse_prefix):
    pipe = opened(tiny(name).folder, reuse_prefix=reuse_prefix)
    steps, prompt = Steps(pipe._loop.engines[0]), random_ids(150)
    continuations = [random_ids(count, seed=count) for count in (1, 2, 30, 5, 1, 3, 40, 4, 6, 7)]
    expected = [reference_score(tiny(name).model, prompt, each) for each in continuations]
    assert pipe.score(prompt, continuations) == pytest.approx(expected, rel=2e-3, abs=2e-2)
    rows = sum(len(segment.token_ids) for step in steps.seen for segment in step)
    assert rows == len(prompt) + sum(len(each) - 1 for each in continuations)


def test_text_is_scored_as_it_follows_the_prompt(pipe, tmp_path):
    encode = pipe.tokenizer.encode
    assert pipe.score("Go", [" north", "n"]) == pipe.score(
        encode("Go"), [encode(" north"), encode("n")]
    )  # "on" is a token
    assert pipe.score(HELLO, ["yes"]) == pipe.score(pipe.tokenizer.encode_chat(HELLO), [encode("yes")])
    spaced = opened(checkpoint_with_a_tag(sentencepiece_style(), tmp_path))  # it puts a space before any text
    ids = spaced.tokenizer.require_backend().token_to_id
    assert spaced.score("x", [" red", "a"]) == spaced.score("x", [[ids("▁red")], [ids("a")]])
    assert spaced.chat(HELLO, choices=[" red"]).generations[0].text == " red"


@pytest.mark.parametrize(
    ("continuations", "reason"),
    [
        ("yes", "must be a list"),
        (["a", ""], "Continuation 1: It is empty"),
        ([[999]], "vocabulary"),
        (["x" * 400], "320"),
    ],
)
def test_bad_continuations(pipe, continuations, reason):
    with pytest.raises(StillshapeError, match=reason):
        pipe.score("a", continuations)


@pytest.mark.parametrize("prompt", ["Once", HELLO])
def test_the_text_is_one_of_the_choices(pipe, prompt):
    choices = ["yes", "yes!", 'a "b" \\ /c/\n', "é🦉", "<|endoftext|>", "(.*"]
    sampled = {"choices": choices, "deterministic": False, "sampling_temperature": 100}
    found = {pipe(prompt, seed=seed, **sampled).generations[0].text for seed in range(100)}
    assert found == set(choices)


@pytest.mark.parametrize("pattern", [r"\d{3}-[a-f]{2}", r"^(a/b|c\/d)\n?$", "x\ny", r"(?i)[é-ë]{1,3}\\", "a?"])
def test_the_text_matches_the_regex(pipe, pattern):
    for seed in range(8):
        (generation,) = pipe("Once", regex=pattern, deterministic=False, seed=seed).generations
        assert generation.finish_reason == "stop" and re.fullmatch(pattern, generation.text)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"choices": []}, "list of strings"),
        ({"choices": ["a"], "regex": "a"}, "not both"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a", "num_tokens_to_generate": 2}, "cannot be exact"),
        ({"cache_salt": 1}, "must be a string"),
    ],
)
def test_bad_options(pipe, options, reason):
    with pytest.raises(StillshapeError, match=reason):
        pipe("a", **options)


def test_a_prefix_is_shared_only_under_the_same_salt(tiny):
    pipe, prompt = opened(tiny("llama").folder, max_new_tokens=2), random_ids(100)
    generations = [pipe(prompt, cache_salt=salt).generations[0] for salt in ("a", "b", None, "a", "b", None, "c")]
    assert [each.timings.cached_tokens for each in generations] == [0, 0, 0, 99, 99, 99, 0]
    assert len({tuple(each.token_ids) for each in generations}) == 1
