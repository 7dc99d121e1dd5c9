"""The routes, through the official client."""

import json

import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers

import stillshape
from tests.server.harness import CHAT, COMPLETIONS, HELLO
from tests.support.tiny import (
    END_TOKEN,
    END_TOKEN_ID,
    MAX_POSITIONS,
    build_tokenizer,
    random_ids,
    reference_greedy,
    reference_logits,
)

GREEDY = {"model": "tiny", "temperature": 0}
NO_END = {"logit_bias": {str(END_TOKEN_ID): -100}}
LETTERS = {"logit_bias": {str(token): 100 for token in range(257, 301)}}


def reference_logprobs(tiny, token_ids):
    return torch.tensor(reference_logits(tiny("llama").model, token_ids)).log_softmax(-1).numpy()


def test_completion_is_transformers_greedy_text(api, tiny):
    tokenizer = build_tokenizer()
    prompt = tokenizer.encode("Once upon")
    reply = api.client.completions.create(prompt="Once upon", **GREEDY, **NO_END)
    assert reply.choices[0].text == tokenizer.decode(reference_greedy(tiny("llama").model, prompt, 16))
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 16)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_chat_is_transformers_greedy_text(api, tiny, limit):
    tokenizer = build_tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    reply = api.client.chat.completions.create(messages=HELLO, **{limit: 9}, **GREEDY, **NO_END)
    assert reply.choices[0].message.content == tokenizer.decode(reference_greedy(tiny("llama").model, prompt, 9))
    assert reply.usage.prompt_tokens == len(prompt)


def test_content_parts_developer_role_and_a_returned_message(api, pipe):
    earlier = api.client.chat.completions.create(messages=HELLO, max_tokens=3, **GREEDY).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [{"role": "developer", "content": "Be brief"}, earlier.model_dump(), {"role": "user", "content": parts}]
    meant = [("system", "Be brief"), ("assistant", earlier.content), ("user", "a\nb")]
    expected = pipe.chat([{"role": role, "content": text} for role, text in meant], max_new_tokens=12)
    reply = api.client.chat.completions.create(messages=sent, max_tokens=12, **GREEDY)
    assert reply.choices[0].message.content == expected.generations[0].text


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({"temperature": 1.5, "top_p": 0.7}, {"sampling_temperature": 1.5, "top_p": 0.7}),
        ({"top_k": 3}, {"top_k": 3}),
        ({"min_p": 0.4}, {"min_p": 0.4}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -2}, {"frequency_penalty": -2}),
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"logit_bias": {"70": 9}}, {"logit_bias": {70: 9}}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"response_format": {"type": "json_object"}}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_each_parameter_does_what_the_library_does(api, pipe, sent, options):
    def ask(**fields):
        return api.call(COMPLETIONS, {"prompt": "abc", "max_tokens": 30, "seed": 5} | fields).json["choices"][0]["text"]

    expected = pipe("abc", **{"deterministic": False, "seed": 5, "max_new_tokens": 30} | options).generations[0].text
    assert ask(**sent) == expected != ask()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("chat", [False, True])
def test_streams_join_to_the_whole_reply(api, chat, seed):
    create = api.client.chat.completions.create if chat else api.client.completions.create
    given = {"messages": HELLO, "logprobs": True} if chat else {"prompt": ["é", "b"], "logprobs": 1, "echo": True}
    given |= {"model": "tiny", "n": 3, "seed": seed, "max_tokens": 90, "stop": ["ts", "ol"]}
    whole = create(**given)
    *chunks, last = create(**given, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        text = "".join((part.delta.content or "") if chat else part.text for part in parts)
        assert text == (choice.message.content if chat else choice.text)
        for field in ["content"] if chat else ["tokens", "token_logprobs", "top_logprobs", "text_offset"]:
            joined = [item for part in parts if part.logprobs for item in getattr(part.logprobs, field)]
            assert joined == getattr(choice.logprobs, field)


def test_a_stream_is_events_and_then_done(api):
    answer = api.call(CHAT, {"messages": HELLO, "stream": True, "max_tokens": 5, **LETTERS})
    assert answer.headers["content-type"].startswith("text/event-stream")
    first, *tokens, last, done = answer.events
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert (len(tokens), last["choices"][0]["finish_reason"], done) == (5, "length", "[DONE]")
    assert "usage" not in last


def test_choices_differ_repeat_with_a_seed_and_follow_their_prompts(api):
    def ask(prompt, **given):
        return [choice.text for choice in api.client.completions.create(model="tiny", prompt=prompt, **given).choices]

    texts = ask([[1, 2], [3, 4, 5]], n=3, seed=7)
    assert len(set(texts)) == 6
    assert texts == ask([1, 2], n=3, seed=7) + ask([3, 4, 5], n=3, seed=7)
    assert ask([1, 2], **NO_END) != ask([1, 2], **NO_END)
    usage = api.client.completions.create(prompt=[[1, 2], [3, 4, 5]], n=3, max_tokens=2, **GREEDY, **NO_END).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (5, 12)


def test_every_way_to_finish(api):
    def ask(**given):
        reply = api.call(COMPLETIONS, {"prompt": "abc", "temperature": 0, **given}).json
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    text = ask(**LETTERS)[0]
    assert ask(stop=text[9:12], **LETTERS)[:2] == (text[: text.index(text[9:12])], "stop")
    assert ask(logit_bias={END_TOKEN_ID: 100}) == ("", "stop", 1)
    assert ask(logit_bias={END_TOKEN_ID: 100}, ignore_eos=True, max_tokens=7)[1:] == ("length", 7)
    assert ask(max_tokens=10**30, **NO_END)[1:] == ("length", MAX_POSITIONS - 3)
    assert ask(max_tokens=0) == ("", "length", 0)


@pytest.mark.parametrize(("length", "new"), [(1, 0), (1, 2), (100, 1), (MAX_POSITIONS, 0)])
def test_echo_scores_the_prompt_as_transformers_does(api, tiny, length, new):
    prompt = random_ids(length)
    api.client.completions.create(prompt=prompt, max_tokens=0, **GREEDY)  # a cached prefix must not hide rows
    reply = api.client.completions.create(prompt=prompt, max_tokens=new, echo=True, logprobs=2, **GREEDY)
    scores = reply.choices[0].logprobs
    sequence = prompt + reference_greedy(tiny("llama").model, prompt, new, masked=())
    expected = reference_logprobs(tiny, sequence)[:-1]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], expected[np.arange(len(expected)), sequence[1:]], atol=2e-3)
    np.testing.assert_allclose([max(top.values()) for top in scores.top_logprobs[1:]], expected.max(-1), atol=2e-3)
    assert all(token in top for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True))


def test_offsets_point_at_their_tokens(api):
    prompt = f"on the{END_TOKEN} 終 sand"
    choice = api.client.completions.create(prompt=prompt, echo=True, logprobs=0, **GREEDY, **LETTERS).choices[0]
    assert choice.text.startswith(prompt)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith("終" if token.startswith("bytes:") else token, offset)


def test_chat_logprobs_spell_the_message(api, tiny):
    given = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "max_tokens": 60}
    choice = api.client.chat.completions.create(**given, **GREEDY).choices[0]
    entries = choice.logprobs.content
    assert any(entry.token.startswith("bytes:") for entry in entries)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    prompt = build_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = np.sort(reference_logprobs(tiny, prompt)[-1])[::-1][:20]
    np.testing.assert_allclose([top.logprob for top in entries[0].top_logprobs], expected, atol=2e-3)


def test_token_bytes_of_a_sentencepiece_style_vocabulary(serve, tiny, tmp_path):
    from tokenizers import Tokenizer, decoders, models, normalizers

    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), END_TOKEN, "▁", "a", "▁a"]  # fewer than the model has
    backend = Tokenizer(
        models.BPE({name: index for index, name in enumerate(symbols)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tiny("llama").model.save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_TOKEN).save_pretrained(tmp_path)
    client = serve(tmp_path).client
    reply = client.completions.create(prompt=[259, 257, 0xC3, 0xA9, 0x41, 300], echo=True, logprobs=0, **GREEDY)
    assert reply.choices[0].logprobs.tokens[:6] == ["a", " ", "bytes:\\xc3", "bytes:\\xa9", "A", ""]
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": {"a a": "é"}}}}
    padding = {"299": 100}
    reply = client.completions.create(
        prompt="a", max_tokens=40, logit_bias=padding, extra_body={"response_format": shape}, **GREEDY
    )
    assert json.loads(reply.choices[0].text) == {"a a": "é"}


def test_the_clients_parse_helper_gets_its_type(api):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=6)
        legs: int = pydantic.Field(ge=0, le=8)
        tame: bool

    reply = api.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet, n=3, seed=1)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Pet] * 3


def test_models(api, tiny):
    assert [model.id for model in api.client.models.list()] == ["tiny"]
    assert api.client.models.retrieve(tiny("llama").folder.name).id == "tiny"
    with pytest.raises(openai.NotFoundError, match=r"cannot load 'some/other'\. Ask for 'tiny'") as refusal:
        api.client.completions.create(model="some/other", prompt="a")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_tokenize_and_detokenize(api):
    tokenizer, text = build_tokenizer(), "on the 🦉"
    counted = api.call("/tokenize", {"prompt": text}).json
    assert (counted["tokens"], counted["count"]) == (tokenizer.encode(text), len(tokenizer.encode(text)))
    assert api.call("/detokenize", {"tokens": counted["tokens"]}).json == {"prompt": text}
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert api.call("/tokenize", {"messages": HELLO}).json["tokens"] == expected


def test_a_portable_model_is_served(serve, tiny, pipe, tmp_path):
    stillshape.export(tiny("llama").folder, tmp_path / "out", form="portable", precision="float32", sequence_length=64)
    prompts = ["one", "and another", "three"]
    reply = serve(tmp_path / "out", slots=2).client.completions.create(prompt=prompts, **GREEDY)
    expected = pipe(prompts, max_new_tokens=16).generations
    assert [choice.text for choice in reply.choices] == [generation.text for generation in expected]
