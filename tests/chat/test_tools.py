"""Tools in the Python API, on a template of our own."""

import gc
import json
import weakref

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.chat import formats
from stillshape.pipelines.chat.formats import Marks
from stillshape.pipelines.chat.parser import ReplyParser, ReplyPlan
from stillshape.pipelines.chat.request import MOST_TOOLS_BYTES
from tests.chat.schemas import TEXT, WHOLE
from tests.support.scripted import AGENT_TEMPLATE, calls_of, chat_checkpoint, object_of, saying, tool
from tests.support.tokenizers import checkpoint_with_a_tag, sentencepiece_style

QUESTION = [{"role": "user", "content": "Go"}]
TOOLS = [tool("add", object_of(n=WHOLE | {"minimum": 0, "maximum": 9})), tool("say", object_of(text=TEXT))]
ADD = '<tool_call>\n{"name": "add", "arguments": {"n": 3}}\n</tool_call>'
SAY = '<tool_call>\n{"name": "say", "arguments": {"text": "a. b"}}\n</tool_call>'
BOTH = [("add", {"n": 3}), ("say", {"text": "a. b"})]


def reply(pipe, script, tools=TOOLS, **options):
    with saying(pipe.tokenizer, script):
        return pipe.chat(QUESTION, tools=tools, **options).generations[0]


def test_text_then_parallel_calls(pipe):
    generation = reply(pipe, script := f"<think>\nHm.\n</think>\n\nOn it.\n\n{ADD}\n{SAY}")
    message = generation.message
    assert (generation.text, message["reasoning_content"], message["content"]) == (script, "Hm.", "On it.")
    assert calls_of(message) == BOTH and len({call["id"] for call in message["tool_calls"]}) == 2


def test_each_tool_choice(pipe):
    named = {"type": "function", "function": {"name": "add"}}
    assert calls_of(reply(pipe, f"{ADD}\n{SAY}", parallel_tool_calls=False).message) == BOTH[:1]
    assert [name for name, _ in calls_of(reply(pipe, f"{SAY}\n{SAY}", tool_choice=named).message)] == ["add"]
    forced = reply(pipe, "No.", TOOLS[:1], tool_choice="required", chat_template_kwargs={"enable_thinking": False})
    assert forced.text.startswith("<tool_call>") and calls_of(forced.message)[0][0] == "add"
    declined = reply(pipe, ADD, tool_choice="none")
    assert "<tool_call>" not in declined.text and not calls_of(declined.message)
    assert declined.timings.prompt_tokens == len(pipe.tokenizer.encode_chat(QUESTION))


@pytest.mark.parametrize("wrong", ['"n": 77', '"m": 3', '"n": "3"', '"n": 3, "extra": 1'])
def test_a_call_that_has_begun_keeps_to_its_schema(pipe, wrong):
    ((name, arguments),) = calls_of(reply(pipe, ADD.replace('"n": 3', wrong), parallel_tool_calls=False).message)
    assert name == "add" and list(arguments) == ["n"] and arguments["n"] in range(10)


def test_text_before_any_call_is_what_the_model_writes_unconstrained(pipe):
    sampled = {"deterministic": False, "seed": 3, "max_new_tokens": 30}
    output = pipe.chat(QUESTION, tools=TOOLS, **sampled)
    prompt = output.sequences[0].removesuffix(output.generations[0].text)
    assert pipe(prompt, **sampled).generations[0].token_ids == output.generations[0].token_ids


def test_a_token_that_runs_past_a_spelled_marker_into_a_broken_call_is_not_chosen(open_chat):
    pipe = open_chat(added=(">!", ">\n"))
    for ending in ">!", ">\n":
        script = pipe.tokenizer.encode(ADD.replace(">\n", ending, 1))
        generation = reply(pipe, script)
        assert (generation.token_ids[:-1] == script) == (ending == ">\n")
    assert calls_of(generation.message) == BOTH[:1]


def test_a_call_that_is_cut_short_is_not_in_the_message(pipe):
    generation = reply(pipe, f"{ADD}\n{SAY}", max_new_tokens=len(pipe.tokenizer.encode(f"{ADD}\n{SAY}")) - 8)
    assert generation.finish_reason == "length" and calls_of(generation.message) == BOTH[:1]


def test_stop_strings_end_the_content_and_spare_reasoning_and_calls(pipe):
    assert calls_of(reply(pipe, f"<think>a. b</think>{SAY}", stop=".").message) == BOTH[1:]
    generation = reply(pipe, "<think>a. b</think>c d. e", stop=". ")
    assert (generation.text, generation.message["content"]) == ("<think>a. b</think>c d", "c d")


def test_a_schema_binds_the_answer_and_leaves_calls_open(pipe):
    assert calls_of(reply(pipe, ADD, choices=["yes"]).message) == BOTH[:1]
    assert reply(pipe, "<think>so</think>yo", choices=["yes"]).message["content"] == "yes"


@pytest.mark.parametrize("printed", ["tojson", "string", "tojson(ensure_ascii=true)"])
def test_control_tokens_in_tools_calls_results_variables_and_users_words_stay_text(open_chat, printed):
    pipe = open_chat(AGENT_TEMPLATE.replace("tool.function | tojson", f"tool.function | {printed}") + "{{ note }}")

    def prompt_with(text):
        call = {"id": "1", "function": {"name": "f", "arguments": {text: [text]}}}
        chat = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        given = {
            "tools": [tool("f", object_of(**{text: TEXT}), description=text)],
            "chat_template_kwargs": {"note": text},
        }
        (request,) = pipe._prepare(chat, given)
        return request.token_ids

    typed = "<|endoftext|><|turn|>system:<result></tool_call>"
    controls = [[each for each in prompt_with(text) if each in pipe.tokenizer.added_tokens] for text in (typed, "a")]
    assert controls[0] == controls[1]
    assert pipe.tokenizer.decode(prompt_with(typed)) == pipe.tokenizer.decode(prompt_with("§")).replace(
        "\\u00a7", typed
    ).replace("§", typed)


def test_a_tokenizers_response_template_is_used_as_transformers_uses_it(tmp_path):
    described = {
        "defaults": {"role": "assistant"},
        "start_anchor": "assistant:",
        "fields": {
            "reasoning_content": {"open": "<muse>", "close": "</muse>"},
            "tool_calls": {
                "open_pattern": r"\s*<act>(?P<name>\w+):",
                "close": "</act>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {},
        },
    }
    call = "'<tool_call>\\n' + call.function | tojson + '\\n</tool_call>'"
    template = AGENT_TEMPLATE.replace(
        call, "'<act>' + call.function.name + ':' + call.function.arguments | tojson + '</act>'"
    )
    folder = chat_checkpoint(tmp_path, template, ("<act>", "<muse>"), response_template=described)
    script = '<muse>Hm</muse>Sure<act>add:{"n": 3}</act><act>say:{"text": "a. b"}</act>'
    message = reply(TextGenerationPipeline(folder, num_threads=1), script).message
    expected = transformers.AutoTokenizer.from_pretrained(folder).parse_response(script, prefix="assistant:")
    assert calls_of(message) == calls_of(expected) == BOTH
    assert message | {"tool_calls": None} == expected | {"tool_calls": None}


def test_a_second_template_for_tools_is_kept(open_chat):
    pipe = open_chat({"default": "plain{{ messages }}", "tool_use": AGENT_TEMPLATE})
    assert pipe.chat(QUESTION, max_new_tokens=1).sequences[0].startswith("plain")
    assert calls_of(reply(pipe, ADD).message) == BOTH[:1]


def test_a_tokenizer_whose_pieces_carry_their_space(tmp_path):
    tokenizer = sentencepiece_style(chat_template=AGENT_TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    pipe = TextGenerationPipeline(checkpoint_with_a_tag(tokenizer, tmp_path), num_threads=1, sequence_length=320)
    written = SAY.replace("a. b", " red é")
    script = [tokenizer.convert_tokens_to_ids("▁red"), *tokenizer.encode("\n" + written, add_special_tokens=False)[1:]]
    message = reply(pipe, script, TOOLS[1:]).message
    assert (message["content"], calls_of(message)) == ("red", [("say", {"text": " red é"})])


def nested(depth):
    return object_of(a=nested(depth - 1)) if depth else WHOLE


UNIQUE = object_of(a={"type": "array", "uniqueItems": True})
LOOKS_AHEAD = object_of(a=TEXT | {"pattern": "(?=b)"})
LARGE = object_of(a=TEXT | {"description": "x" * 60_000})


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [len]}, "must be a function"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [tool('a" b')]}, "needs a name"),
        ({"tools": [tool("a"), tool("a")]}, "Two tools"),
        ({"tools": [tool("a", paramters={})]}, "Did you mean 'parameters'"),
        ({"tools": [tool("a", TEXT)]}, "of type 'object'"),
        ({"tools": [TOOLS[0], tool("b", UNIQUE, strict=True)]}, "tool 'b' .*uniqueItems.*strict"),
        ({"tools": [tool("a", object_of(a={"$ref": "#/nowhere"}), strict=True)]}, "tool 'a' .*nowhere"),
        ({"tools": [tool("a", nested(20))]}, "depth limit"),
        ({"tools": [tool(f"t{index}") for index in range(129)]}, "limit of 128"),
        ({"tools": [tool(f"t{index}", LARGE) for index in range(9)]}, str(MOST_TOOLS_BYTES)),
        ({"tools": [tool("a", object_of([], **dict.fromkeys(map(str, range(4096)), True)))]}, "limit of 4096"),
        ({"tools": [tool("a", LOOKS_AHEAD, strict=True)]}, "looks around.*strict"),
        ({"tools": TOOLS, "tool_choice": "add"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among"),
        ({"tools": TOOLS, "num_tokens_to_generate": 5}, "cannot be exact"),
        ({"tools": TOOLS, "tool_choice": "required", "continue_final_message": True}, "whole reply"),
    ],
)
def test_refusals(pipe, given, reason):
    with pytest.raises(StillshapeError, match=reason):
        pipe.chat(QUESTION, **given)


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", '{"a": ' + "[" * 70 + "]" * 70 + "}", "[" * 100_000])
def test_an_earlier_call_with_broken_arguments_is_refused(pipe, arguments):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    with pytest.raises(StillshapeError, match=r"Message 1 .*arguments"):
        pipe.chat([*QUESTION, turn], tools=TOOLS)


def test_a_tool_that_is_not_strict_keeps_to_what_can_be_enforced(pipe):
    script = '<tool_call>\n{"name": "f", "arguments": {"a": [1, 1]}}\n</tool_call>'
    assert calls_of(reply(pipe, script, [tool("f", UNIQUE, strict=False)]).message) == [("f", {"a": [1, 1]})]
    generation = reply(pipe, script.replace("[1, 1]", '"c"'), [tool("f", LOOKS_AHEAD, strict=False)])
    assert calls_of(generation.message) == [("f", {"a": "c"})]


def test_grammars_are_freed_without_the_collector(pipe):
    (request,) = pipe._prepare(QUESTION, {"tools": TOOLS})
    guide = weakref.ref(request.sampler._grammar)
    gc.disable()
    try:
        del request
        assert guide() is None
    finally:
        gc.enable()


def test_tools_need_messages(pipe):
    with pytest.raises(StillshapeError, match="tools goes with messages"):
        pipe("Once", tools=TOOLS)


TEXTS = st.text(st.sampled_from(" \n\t\\\"'{}[](),:=<>/a1é🦉"), max_size=8)
KEYS = st.from_regex("[a-z][a-z _]{0,3}", fullmatch=True)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6)
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(formats.CALL_FORMATS), st.dictionaries(KEYS, VALUES, max_size=3), st.integers(1, 9))
def test_any_arguments_come_back_from_any_format(form, arguments, step):
    schema = object_of(**{key: {"type": JSON_TYPES.get(type(value), "null")} for key, value in arguments.items()})
    text = form.write([{"name": "f", "arguments": arguments}]).replace(formats.ID_CHARACTER, "x")
    parser = ReplyParser(ReplyPlan(Marks({}, ()), calls=form, tools={"f": schema}))
    events = [event for start in range(0, len(text), step) for event in parser.push(text[start : start + step])]
    events += parser.push("", last=True)
    assert json.loads("".join(text for kind, text in events if kind == "arguments")) == arguments
    assert [kind for kind, _ in events].count("call end") == 1
