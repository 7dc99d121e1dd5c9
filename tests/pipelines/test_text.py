"""Tokens to text. The model's choices are scripted, so that each test spells exactly what it needs."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape import TextGenerationPipeline
from tests.support.tiny import VOCABULARY, build_tokenizer
from tests.support.tokenizers import sentencepiece_style, with_tokenizer

TEXTS = st.lists(st.sampled_from([*"abxy ,?\n", "red", " blue", "🦉", "終", "é"]), min_size=1, max_size=12).map("".join)


class Speller:
    def __init__(self, folder, tokenizer):
        self.tokenizer = tokenizer
        self.pipe = TextGenerationPipeline(folder, num_threads=1, slots=1, speculate=False)
        self.pipe._loop._engine.step = lambda segments: np.eye(1, VOCABULARY, self._script.pop(0), np.float32)

    def ids(self, text):
        """As they follow other text: with no space of the tokenizer's own in front."""
        first, joined = (self.tokenizer.encode(each, add_special_tokens=False) for each in ("|", f"|{text}"))
        return joined[len(first) :]

    def say(self, token_ids, prompt="x", **options):
        """The result, once it is known that a stream gives the same."""
        self._script = list(token_ids) * 2
        items = list(self.pipe.stream(prompt, max_new_tokens=len(token_ids), **options))
        self._script = list(token_ids)
        output = self.pipe(prompt, max_new_tokens=len(token_ids), **options)
        assert "".join(item.text for item in items) == output.generations[0].text
        assert [item.token_id for item in items] == output.generations[0].token_ids
        return output


@pytest.fixture(scope="module", params=[build_tokenizer, sentencepiece_style])
def speller(request, tiny, tmp_path_factory):
    tokenizer = request.param()
    folder = with_tokenizer(tiny("llama").folder, tokenizer, tmp_path_factory.mktemp("text") / "model")
    ends = [tokenizer.eos_token_id, VOCABULARY - 1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return Speller(folder, tokenizer)


@pytest.mark.parametrize("text", [" red", "red", " x , y ?", "  x", "🦉", "a🦉b終c", "\n\n x"])
@pytest.mark.parametrize("prompt", ["x", "x ", "終"])
def test_the_continuation_is_spelled_exactly(speller, prompt, text):
    output = speller.say(speller.ids(text), prompt)
    assert (output.sequences[0], output.generations[0].text) == (prompt + text, text)


@pytest.mark.parametrize(
    ("text", "stop", "expected", "reason"),
    [
        ("a🦉b終c", "終", "a🦉b", "stop"),
        ("red green blue", "blue sky", "red green blue", "length"),
        ("red green blue", ["blue", "een b"], "red gr", "stop"),
        ("aaab", "aab", "a", "stop"),
        ("red", "red", "", "stop"),
        ("y", "xy", "y", "length"),  # the prompt is no part of a stop string
    ],
)
def test_stop_strings(speller, text, stop, expected, reason):
    generation = speller.say(speller.ids(text), stop=stop).generations[0]
    assert (generation.text, generation.finish_reason) == (expected, reason)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(prompt=TEXTS, text=TEXTS, stop=TEXTS)
def test_any_text_ends_before_its_stop_string(speller, prompt, text, stop):
    assert speller.say(speller.ids(text), prompt, stop=stop[:3]).sequences[0] == prompt + text.partition(stop[:3])[0]


def test_a_character_that_is_cut_off_is_marked_once(speller):
    text = speller.say(speller.ids("a🦉")[:-1]).generations[0].text
    assert text.rstrip("\ufffd") == "a" != text


def test_every_end_token_ends_the_text(speller):
    for end in speller.tokenizer.eos_token_id, VOCABULARY - 1:
        generation = speller.say([*speller.ids("ab"), end, *speller.ids("c")]).generations[0]
        assert (generation.text, generation.finish_reason, generation.token_ids[-1]) == ("ab", "stop", end)
