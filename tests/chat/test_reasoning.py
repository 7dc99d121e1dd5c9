"""Reasoning, the template's settings and continued messages."""

import json

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli.generate import generate
from tests.support.scripted import AGENT_TEMPLATE, chat_checkpoint, saying, tool

QUESTION = [{"role": "user", "content": "Go"}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def reply(pipe, script, messages=QUESTION, **options):
    with saying(pipe.tokenizer, script):
        return pipe.chat(messages, **options).generations[0]


def prompt_of(pipe, messages, **options):
    output = pipe.chat(messages, max_new_tokens=1, **options)
    return output.sequences[0].removesuffix(output.generations[0].text)


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC \n", "A\n\nB", "C \n"),
        ("\n<think>never closed ", "never closed", ""),
        ("<think>\n\n</think>\n\nC", None, "C"),
        ("  C says <think>x</think>", None, "  C says <think>x</think>"),
    ],
)
def test_the_text_stays_raw_and_the_message_is_split(pipe, script, reasoning, content):
    generation = reply(pipe, script)
    assert generation.text == script
    assert (generation.message.get("reasoning_content"), generation.message["content"]) == (reasoning, content)


@pytest.mark.parametrize("stop", ["\n\n", "A", "<", "think", "</think>"])
def test_a_stop_string_ends_the_answer_and_never_the_reasoning(pipe, stop):
    generation = reply(pipe, f"<think>A\n\n<think></think>\n\nB{stop}C", stop=stop)
    assert generation.message == {"role": "assistant", "content": "B", "reasoning_content": "A\n\n<think>"}
    assert generation.text == "<think>A\n\n<think></think>\n\nB"


def test_a_template_that_opens_the_reasoning_itself(open_chat):
    pipe = open_chat(AGENT_TEMPLATE + "<think>\n")
    assert reply(pipe, "A</think>B").message == {"role": "assistant", "content": "B", "reasoning_content": "A"}
    assert reply(pipe, "A</think>B", choices=["yes"]).message == {
        "role": "assistant",
        "content": "yes",
        "reasoning_content": "A",
    }


def test_a_schema_binds_only_the_answer(pipe):
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [{"n": 1}]}}}}
    message = reply(pipe, "<think>free {text</think>\n\nnot JSON", **schema).message
    assert (message["reasoning_content"], json.loads(message["content"])) == ("free {text", {"n": 1})
    assert json.loads(reply(pipe, "<think>free", reasoning_effort="none", **schema).text) == {"n": 1}
    owed = reply(pipe, "<think>free", max_new_tokens=12, **schema, **THINKING)
    assert owed.finish_reason == "length"


def test_template_settings_and_continuing_equal_transformers(pipe, folder):
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    off = {"enable_thinking": False}
    expected = oracle.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True, **off)
    assert prompt_of(pipe, QUESTION, chat_template_kwargs=off) == expected
    begun = [*QUESTION, {"role": "assistant", "content": "Go: "}]
    expected = oracle.apply_chat_template(begun, tokenize=False, continue_final_message=True)
    assert prompt_of(pipe, begun, continue_final_message=True) == expected


def test_continuing(pipe, open_chat):
    def after(content, script):
        return reply(pipe, script, [*QUESTION, {"role": "assistant", "content": content}], continue_final_message=True)

    assert after("It", " is <think>").message == {"role": "assistant", "content": " is <think>"}
    assert after("<think>so", "me</think>B").message == {"role": "assistant", "content": "B", "reasoning_content": "me"}
    begun = [*QUESTION, {"role": "assistant", "content": "It "}]
    trimming = open_chat(AGENT_TEMPLATE.replace("message.content", "message.content | trim"))
    assert prompt_of(trimming, begun, continue_final_message=True).endswith(":It")
    with pytest.raises(StillshapeError, match="must be the assistant's"):
        pipe.chat(QUESTION, continue_final_message=True)
    with pytest.raises(StillshapeError, match="leaves out the final message"):
        open_chat("{{ messages[0].content }}").chat(begun, continue_final_message=True)


def test_the_command_line_tells_a_harmony_models_answer_from_its_reasoning(tmp_path, capsys):
    headers = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
    folder = chat_checkpoint(
        tmp_path, "{{ '<|channel|>final<|message|>' if false }}{{ messages[0].content }}<|start|>assistant", (), headers
    )
    script = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    with saying(TextGenerationPipeline(folder, num_threads=1).tokenizer, script):
        generate(str(folder), "Go", as_chat=True, threads=1)
    printed = capsys.readouterr()
    assert printed.out == "Yes\n" and printed.err.endswith("Hm\n")


WORDS = st.sampled_from(["<think>", "</think>", "<|turn|>", "a", "b", " ", "\n", "<", "é"])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(WORDS, max_size=9), st.lists(st.sampled_from(["ab", "\n", "k>a", "<th"]), max_size=2), st.booleans())
def test_a_stream_joins_to_the_whole_and_no_content_holds_a_stop_string(pipe, words, stop, has_tools):
    with saying(pipe.tokenizer, "".join(words)):
        tokens = list(pipe.stream(QUESTION, stop=stop, tools=[tool("f")] if has_tools else None))
        plain = pipe(pipe.tokenizer.encode_chat(QUESTION)).generations[0].text
    text, message = tokens[-1].generation.text, tokens[-1].generation.message
    assert "".join(token.text for token in tokens) == text and (plain.startswith(text) if stop else text == plain)
    for kind, name in ("content", "content"), ("reasoning", "reasoning_content"):
        assert "".join(part.text for each in tokens for part in each.parts if part.kind == kind) == message.get(
            name, ""
        )
    assert text.endswith(message["content"]) and not any(each in message["content"] for each in stop)
