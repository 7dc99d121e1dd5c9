"""What models write in place of their format, and that still has one meaning."""

import pytest

from stillshape.pipelines.chat.request import read_chat
from tests.chat.schemas import TEXT, WHOLE
from tests.chat.test_every_value import QUESTION, load  # noqa: F401
from tests.chat.test_families import read_back
from tests.support.scripted import calls_of, object_of, saying, tool

# ruff: noqa: F811  (the fixture)
TOOLS = [tool("f", object_of(["v"], v=TEXT, n=WHOLE))]
CALLED = [("f", {"v": "x", "n": 1})]
JSON = '{"v": "x", "n": 1}'
V, N = "<parameter=v>\nx\n</parameter>\n", "<parameter=n>\n1\n</parameter>\n"
XML = f"<tool_call>\n<function=f>\n{V}{N}</function>\n</tool_call>"
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>'
GEMMA = '<|tool_call>call:f{v:<|"|>x<|"|>,n:1}<tool_call|>'
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>Hm", "<|end|><|start|>assistant", "<|channel|>final<|message|>Hi"
TO_F = f"<|channel|>commentary to=functions.f<|message|>{JSON}"

# The format, the reply, and its reasoning, content and calls.
SLIPS = [
    ("Qwen XML", f"So.\n\n{XML.removeprefix('<tool_call>')}", None, "So.", CALLED),
    ("Qwen XML", f"<function=f>\n{V}{N}</function>", None, "", CALLED),
    ("Qwen XML", "#include <functional> <function=g>", None, "#include <functional> <function=g>", []),
    ("Qwen XML", XML.replace("x\n</parameter>", "x"), None, "", CALLED),
    ("Qwen XML", XML.replace("1\n</parameter>", "1"), None, "", CALLED),
    ("Qwen XML", XML.replace(V + N, N + "<parameter=v>\nx\n"), None, "", [("f", {"n": 1, "v": "x"})]),
    ("Qwen XML", XML.replace(V + N, "<parameter=v>x</parameter>\n<parameter=n>1</parameter>\n"), None, "", CALLED),
    ("Qwen XML", XML.replace(N, "\n" + N), None, "", CALLED),
    ("Qwen XML", f"<think>Hm\n{XML}", "Hm", "", CALLED),
    ("Qwen XML", f"<think>Hm\n{XML}\n{XML}\n</think>\n", "Hm", "", CALLED * 2),
    ("Qwen XML", f"<think>Hm\n{XML}\n</think>No", f"Hm\n{XML}", "No", []),
    ("Qwen XML", f"<think>Hm {XML} or not", f"Hm {XML} or not", "", []),
    ("Qwen XML", f"<think>Try {XML}</think>{XML}", f"Try {XML}", "", CALLED),
    ("Qwen XML", f"<think>A <tool_call> tag: {XML}", "A <tool_call> tag:", "", CALLED),
    ("Hermes JSON", f"<think>Hm{HERMES}</think>", "Hm", "", CALLED),
    ("Hermes JSON", f"<think>{HERMES.replace(JSON, '{}')}", HERMES.replace(JSON, "{}"), "", []),
    ("Hermes JSON", "</think>\n\nHi", None, "Hi", []),
    ("Hermes JSON", "<think>Hm</think>\n</think>\nHi", "Hm", "Hi", []),
    ("Hermes JSON", f'{{"name": "f", "arguments": {JSON}}}', None, "", CALLED),
    ("Hermes JSON", f'```json\n{{\n  "name": "f",\n  "arguments": {JSON}\n}}\n```', None, "", CALLED),
    ("Hermes JSON", '{"name": "Ann", "arguments": 3}', None, '{"name": "Ann", "arguments": 3}', []),
    ("Hermes JSON", '<tool_call>{"name":"f","parameters":{"v":"x","n":1,}}', None, "", CALLED),
    ("Llama JSON", f'{{"type": "function", "name": "f", "arguments": {JSON}}}', None, "", CALLED),
    ("Mistral", f"[TOOL_CALLS]f{JSON}", None, "", CALLED),
    ("Python list", "<|tool_call_start|>[f(\n  v='x',\n  n=1,\n)]<|tool_call_end|>", None, "", CALLED),
    ("Gemma", GEMMA.replace("call:", ":"), None, "", CALLED),
    ("Gemma", f"<|channel>thought\nHm{GEMMA}", "Hm", "", CALLED),
    ("Gemma", "<|channel><|channel>thought Hm<channel|>Hi<channel|>", "Hm", "Hi", []),
    ("Gemma", "Hi<|channel>thought\n<channel|>", None, "Hi", []),
    ("Harmony", f"<|channel|>commentary?{NEXT}{ANALYSIS}{NEXT}{FINAL}", "Hm", "Hi", []),
    ("Harmony", f"<|channel|>commentary to=assistant{ANALYSIS}{NEXT}<|channel|>commentary{FINAL}", "Hm", "Hi", []),
    ("Harmony", f"{ANALYSIS}{FINAL}", "Hm", "Hi", []),
    ("Harmony", f"{ANALYSIS}<|start|>assistant{TO_F}", "Hm", "", CALLED),
    ("Harmony", f"{ANALYSIS}{NEXT}<|channel|>final Hi", "Hm", "Hi", []),
    (
        "Harmony",
        f"<|channel|>final <|constrain|>JSON<|message|>to=functions.f {JSON}",
        None,
        f"to=functions.f {JSON}",
        [],
    ),
    ("Harmony", f"<|channel|>commentary<|message|>Hi{NEXT}{TO_F.replace('commentary', 'final')}", None, "Hi", CALLED),
    ("Harmony", f" to=functions.f<|channel|>analysis code<|message|>{JSON}", None, "", CALLED),
    ("Harmony", f" to=browser.search<|channel|>commentary<|message|>Hm{NEXT}{FINAL}", "Hm", "Hi", []),
]


@pytest.mark.parametrize(("name", "script", "reasoning", "content", "calls"), SLIPS, ids=range(len(SLIPS)))
def test_a_slip_loses_nothing(load, name, script, reasoning, content, calls):
    pipe = load(name)
    with saying(pipe.tokenizer, script):
        tokens = list(pipe.stream(QUESTION, tools=TOOLS, max_new_tokens=500))
    message = tokens[-1].generation.message
    assert (message.get("reasoning_content"), message["content"], calls_of(message)) == (reasoning, content, calls)
    assert tokens[-1].generation.text == pipe.tokenizer.decode(pipe.tokenizer.encode(script), skip_special_tokens=True)
    plan = pipe.tokenizer.renderer.render(read_chat(QUESTION, {"tools": TOOLS})).plan
    assert read_back(plan, list(marked := plan.marks.mark(script))) == read_back(plan, [marked])


def test_a_call_in_reasoning_that_the_limit_cuts_off_is_not_run(load):
    pipe = load("Qwen XML")
    with saying(pipe.tokenizer, script := f"<think>{XML}"):
        (generation,) = pipe.chat(QUESTION, tools=TOOLS, max_new_tokens=len(pipe.tokenizer.encode(script))).generations
    assert generation.message == {"role": "assistant", "content": "", "reasoning_content": XML}


def test_reasoning_that_mentions_a_tag_goes_on_streaming(load):
    pipe = load("Qwen XML")
    with saying(pipe.tokenizer, "<think>A <tool_call> tag is what " + "x" * 60):
        tokens = list(pipe.stream(QUESTION, tools=TOOLS))
    assert all(token.parts for token in tokens[-40:-1])


@pytest.mark.parametrize("slip", ["</parameter>\n", "\n</parameter>", "</parameter>", "\n"])
@pytest.mark.parametrize("end", ["\n", "</parameter>"])
def test_a_slip_does_not_let_its_own_characters_count_towards_a_length(load, slip, end):
    pipe, schema = load("Qwen XML"), object_of(v={"type": "string", "minLength": 3})
    with saying(pipe.tokenizer, f"<tool_call>\n<function=f>\n<parameter=v>\nab{end}{slip}</function>\n</tool_call>"):
        (generation,) = pipe.chat(QUESTION, tools=[tool("f", schema)], max_new_tokens=120).generations
    assert all(len(arguments["v"]) >= 3 for _, arguments in calls_of(generation.message))


@pytest.mark.parametrize("value", [1e21, 2.0, 2.5])
def test_a_listed_float_beside_a_string_stays_a_number(load, value):
    pipe, schema = load("Qwen XML"), object_of(v={"anyOf": [{"type": "string", "maxLength": 1}, {"enum": [value]}]})
    with saying(pipe.tokenizer, XML.replace(V + N, V.replace("x", str(value)))):
        (generation,) = pipe.chat(QUESTION, tools=[tool("f", schema)]).generations
    assert calls_of(generation.message) == [("f", {"v": value})]
