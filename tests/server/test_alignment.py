"""Logprobs line up with the text that is returned. The model's choices are scripted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.harness import CHAT, COMPLETIONS, HELLO, in_process, run_plainly
from tests.support.tiny import build_tokenizer
from tests.support.tokenizers import checkpoint_with_a_tag, sentencepiece_style

TEXTS = st.lists(st.sampled_from([*"abxy ,\n", "red", " red", "on", "🦉", "é", "<|tag|>"]), min_size=1, max_size=9)


@pytest.fixture(scope="module", params=[build_tokenizer, sentencepiece_style])
def say(request, tmp_path_factory):
    tokenizer = request.param()
    folder = checkpoint_with_a_tag(tokenizer, tmp_path_factory.mktemp("aligned"))
    with in_process(folder) as api:
        run_plainly(api)

        def ask(path, text, **body):
            """The choice, once it is known that a stream gives the same."""
            first, joined = (tokenizer.encode(each, add_special_tokens=False) for each in ("|", f"|{text}"))
            script = [*joined[len(first) :], tokenizer.eos_token_id]

            def call(**more):
                def spell(segments, logits):
                    ((_, start, token_ids, wanted, *_),) = segments
                    if wanted and start + len(token_ids) >= prompt_tokens:
                        logits[-1, script[start + len(token_ids) - prompt_tokens]] = 30
                    return logits

                api.steps.tamper = spell
                return api.call(path, body | {"temperature": 0, "max_tokens": 99} | more)

            prompt = body.get("prompt") or tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
            prompt_tokens = len(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
            reply, parts = call().json, [chunk["choices"][0] for chunk in call(stream=True).events[:-1]]
            for field, entries in reply["choices"][0]["logprobs"].items():
                assert [x for part in parts if part["logprobs"] for x in part["logprobs"][field] or ()] == (
                    entries or []
                )
            return reply["choices"][0], reply["usage"]["total_tokens"]

        ask.tokenizer = tokenizer
        yield ask


def as_bytes(token):
    return bytes.fromhex(token[6:].replace("\\x", "")) if token.startswith("bytes:") else token.encode()


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(TEXTS.map("".join), TEXTS.map("".join), st.integers(0, 9), st.sampled_from([None, "text", "ids"]))
def test_completion_tokens_spell_the_text_at_their_offsets(say, prompt, text, cut, echo):
    given = say.tokenizer.encode(prompt) if echo == "ids" else prompt
    choice, tokens = say(COMPLETIONS, text, prompt=given, stop=text[cut : cut + 2], logprobs=1, echo=bool(echo))
    scores, whole = choice["logprobs"], choice["text"] if echo else prompt + choice["text"]
    spelled = b"" if echo else prompt.encode()
    for token, offset, top in zip(scores["tokens"], scores["text_offset"], scores["top_logprobs"], strict=True):
        assert not token or offset == len(spelled.decode(errors="ignore"))
        assert (token or echo) and offset <= len(whole) and (top is None or token in top)
        spelled += as_bytes(token)
    assert spelled == whole.encode()
    assert not echo or len(scores["tokens"]) == tokens  # scorers count on it


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(TEXTS.map("".join), st.integers(0, 9))
def test_chat_tokens_spell_the_message(say, text, cut):
    choice, _ = say(CHAT, text, messages=HELLO, stop=text[cut : cut + 2], logprobs=True)
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == choice["message"]["content"].encode()
    assert all(entry["logprob"] > -0.01 for entry in entries)


def test_a_token_that_a_stop_string_cuts_keeps_its_score(say):
    scores = say(COMPLETIONS, " r r", prompt="a", stop="r", logprobs=0)[0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == ([" "], [1]) and scores["token_logprobs"][0] > -0.01
