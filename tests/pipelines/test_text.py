"""Tokens to text. The model's choices are scripted, so that each test spells exactly what it needs."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape import TextGenerationPipeline
from stillshape.pipelines.text.output import Detokenizer
from tests.support.tiny import END_TOKEN_ID, build_model, build_tokenizer, save_checkpoint
from tests.support.tokenizers import checkpoint_with_a_tag, sentencepiece_style

VOCABULARY = 320
TEXTS = st.lists(st.sampled_from([*"abxy ,?\n", "red", " blue", "🦉", "終", "é"]), min_size=1, max_size=12).map("".join)


class Speller:
    def __init__(self, folder, tokenizer):
        self.tokenizer = tokenizer
        self.pipe = TextGenerationPipeline(folder, num_threads=1, slots=1, speculate=False)
        self.pipe._loop.engines[0].step = lambda segments: np.eye(1, VOCABULARY, self._script.pop(0), np.float32)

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
def speller(request, tmp_path_factory):
    tokenizer = request.param()
    folder = checkpoint_with_a_tag(tokenizer, tmp_path_factory.mktemp("text"))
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


def test_a_chats_reply_is_decoded_on_its_own_as_transformers_does(speller):
    token_ids = speller.ids(" red x")
    reply = speller.say(token_ids, [{"role": "user", "content": "x"}]).generations[0].text
    assert reply == speller.tokenizer.decode(token_ids)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|tag|>", "ab"), ("b<|tag|>x", "a"), ("tag", "ab"), ("bx", "a"), ("b<|tag|>y", "abxy"), ("y{end}", "abx")],
)
def test_a_stop_string_may_spell_special_tokens(speller, stop, expected):
    end = speller.tokenizer.eos_token
    generation = speller.say(speller.ids(f"ab<|tag|>xy{end}"), stop=stop.format(end=end)).generations[0]
    assert (generation.text, generation.finish_reason) == (expected, "stop")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([b"a", b"\xe2", b"\x82", b"\xac", b"\xf0", b"\x9f", b"\xff", "\ufffd".encode()]), min_size=1
    )
)
def test_any_bytes_give_their_characters_and_mark_the_rest(speller, pieces):
    data, ours = b"".join(pieces)[:200], speller.pipe.tokenizer
    token_of = {ours.token_bytes(token_id): token_id for token_id in range(259)}
    text = speller.say([token_of[bytes([byte])] for byte in data]).generations[0].text
    assert re.sub("\ufffd+", "?", text) == re.sub("\ufffd+", "?", data.decode(errors="replace"))


@pytest.mark.parametrize("data", ["\ufffd".encode(), b"\xe2", b"\x80"])
def test_a_run_of_broken_characters_is_streamed_as_it_comes(speller, data):
    ours = speller.pipe.tokenizer
    token_of, detokenizer = {ours.token_bytes(token_id): token_id for token_id in range(259)}, Detokenizer(ours)
    assert len("".join(detokenizer.push(token_of[bytes([byte])], last=False) for byte in data * 99)) >= 98


def test_with_no_end_token_in_the_config_the_tokenizers_ends_the_text(tmp_path):
    folder = save_checkpoint(build_model("phi", eos_token_id=None), tmp_path)
    pipe = TextGenerationPipeline(folder, num_threads=1, max_new_tokens=5, logit_bias={END_TOKEN_ID: 100})
    assert pipe("a").generations[0].token_ids == [END_TOKEN_ID]
    assert END_TOKEN_ID not in pipe("a", num_tokens_to_generate=3).generations[0].token_ids
