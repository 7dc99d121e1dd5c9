"""A chat template writes a call, through transformers, and we must allow it and read it back.

Each format has a template of our own. The families' published ones are used too, where they are at hand.
"""

import contextlib
import functools
import json
import random
from typing import NamedTuple
from unittest import mock

import jsonschema
import pytest
import transformers

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.chat.parser import ReplyParser
from stillshape.pipelines.chat.request import read_chat
from stillshape.pipelines.scheduling.requests import GenerationRequest
from tests.chat.schemas import SCHEMAS, TEXT, WHOLE
from tests.chat.templates import OWN_TEMPLATES
from tests.support.exports import CHECKOUT
from tests.support.scripted import LENGTH, calls_of, chat_checkpoint, object_of, saying, tool

TEMPLATES = CHECKOUT.parent / "shared" / "chat-templates"  # llama.cpp's models/templates


class Family(NamedTuple):
    format: str
    added: tuple = ()
    special: tuple = ()
    ends: tuple = ("<|im_end|>",)
    reasons: bool = False
    parallel: bool = True


TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
LIQUID = ("<|tool_call_start|>", "<|tool_call_end|>")
MISTRAL = {"special": ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[INST]", "[/INST]"), "ends": ()}
GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|turn>")
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
GLM = (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
GLM_TURNS = ("<|user|>", "<|observation|>")
MUSE = ("<|start|>", "<|message|>", "<|eom|>")
DEEPSEEK = tuple(f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"))
PUBLISHED = {
    "Qwen-Qwen3-0.6B": Family("Hermes JSON", TAGS, reasons=True),
    "Qwen3.5-4B": Family("Qwen XML", TAGS, reasons=True),
    "google-gemma-4-31B-it": Family("Gemma", (), GEMMA, ("<turn|>", "<|tool_response>"), reasons=True),
    "LFM2.5-8B-A1B": Family("Python list", TAGS, LIQUID, reasons=True),
    "openai-gpt-oss-120b": Family("Harmony", (), HARMONY, ("<|call|>", "<|return|>"), reasons=True, parallel=False),
    "meta-llama-Llama-3.2-3B-Instruct": Family("Llama JSON", ends=("<|eot_id|>",), parallel=False),
    "mistralai-Mistral-Nemo-Instruct-2407": Family("Mistral's list", **MISTRAL),
    "Mistral-Small-3.2-24B-Instruct-2506": Family("Mistral with ids", **MISTRAL),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("Mistral", **MISTRAL),
    "GLM-4.7-Flash": Family("GLM", GLM, ends=GLM_TURNS, reasons=True),
    "muse-glimmer": Family("ATEM", (), MUSE, ("<|eot|>",), reasons=True),
    "NVIDIA-Nemotron-Nano-v2": Family("Nemotron's list", ends=("<SPECIAL_12>",)),
    "GLM-4.6": Family("GLM", ends=GLM_TURNS, reasons=True),  # here its markers are spelled out
    "LFM3": Family("Qwen XML", TAGS, reasons=True),
    "Qwen-Qwen2.5-7B-Instruct": Family("Hermes JSON"),  # here its markers are spelled out
    "ibm-granite-granite-4.0": Family("Hermes JSON", TAGS, ends=("<|end_of_text|>",)),
    "Qwen3-Coder": Family("Qwen XML", TAGS[:2]),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Family("Qwen XML", TAGS, reasons=True),
    "LFM2.5-VL": Family("Python list", LIQUID),
}
OWN = {family.format: family for family in list(PUBLISHED.values())[:12]}  # under their formats' names
FAMILIES = OWN | PUBLISHED
CODE = "    def f(x):\n\treturn {x: [1, 2]}  # <b> é🦉\n  \n"
ARGUMENTS = {"code": CODE, "count": -12, "flag": True, "items": ["a b", "c"], "label": "1", "more": {"k": [0.5, False]}}
SHAPE = object_of(
    code=TEXT,
    count=WHOLE,
    flag={"type": "boolean"},
    items={"type": "array", "items": TEXT},
    label=TEXT,
    more={"type": "object"},
)
TOOLS = [tool("write", SHAPE), tool("write_none")]
QUESTION = [{"role": "user", "content": "Go"}]


def thinking_for(family):
    return {"enable_thinking": family.reasons}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def make(name, family=None):
        family = family or FAMILIES[name]
        if name not in OWN_TEMPLATES and not TEMPLATES.is_dir():
            pytest.skip(f"needs published chat templates in {TEMPLATES}")
        template = OWN_TEMPLATES.get(name) or (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
        folder = chat_checkpoint(tmp_path_factory.mktemp("family"), template, family.added, family.special, family.ends)
        pipe = TextGenerationPipeline(folder, precision="float32", sequence_length=LENGTH, num_threads=1, slots=4)
        return pipe, transformers.AutoTokenizer.from_pretrained(folder)

    return make


def call(index, name, arguments):
    return {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}


def turn_of(family):
    calls = [call(1, "write", ARGUMENTS), call(2, "write_none", {})][: 1 + family.parallel]
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), "Let me see.\n\nYes.") if family.reasons else {}
    return {"role": "assistant", "content": "", **reasoning, "tool_calls": calls}


def written_by_template(oracle, family, turn):
    """What the model would write after the prompt, up to its end token."""
    render = functools.partial(oracle.apply_chat_template, tools=TOOLS, tokenize=False, **thinking_for(family))
    prompt, whole = render(QUESTION, add_generation_prompt=True), render([*QUESTION, turn])
    if prompt.endswith("<think>\n") and "<think>" not in whole:  # it never writes the reasoning that it asks for
        whole = whole.replace(opening := prompt.removesuffix("<think>\n"), f"{opening}<think>\n</think>\n\n")
    assert whole.startswith(prompt)
    reply = whole[len(prompt) :]
    return reply[: min((reply.find(end) for end in (*family.ends, oracle.eos_token) if end in reply), default=None)]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_as_the_template_writes_it_is_allowed_and_read(load, name, choice):
    (pipe, oracle), family = load(name), FAMILIES[name]
    reply = written_by_template(oracle, family, turn := turn_of(family))
    if (
        family.format == "Harmony" and choice == "required"
    ):  # forced, it has the form that the model is trained to write
        reply = reply.replace(" to=functions.write<|channel|>commentary", "<|channel|>commentary to=functions.write")
    with saying(pipe.tokenizer, reply):
        tokens = list(pipe.stream(QUESTION, tools=TOOLS, tool_choice=choice, chat_template_kwargs=thinking_for(family)))
    generation = tokens[-1].generation
    assert pipe.tokenizer.renderer.formats.tools.calls.name == family.format
    assert pipe.tokenizer.decode(generation.token_ids[:-1]) == reply
    assert calls_of(generation.message) == calls_of(turn)
    assert generation.message.get("reasoning_content") == turn.get("reasoning_content")
    assert generation.message["content"] == ""
    assert "".join(token.text for token in tokens) == oracle.decode(generation.token_ids, skip_special_tokens=True)
    assert sum(part.kind == "arguments" for token in tokens for part in token.parts) > len(CODE) / 2


def read_back(plan, pieces):
    parser, texts = ReplyParser(plan), {}
    events = [event for piece in pieces for event in parser.push(piece)] + parser.push("", last=True)
    for kind, text in events:
        texts[kind] = texts.get(kind, "") + (text or "|")
    raw = "".join(text for kind, text in events if kind in ("reasoning", "content", "markup"))
    assert raw == plan.marks.shown("".join(pieces))
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_cut_at_every_character(load, name):
    (pipe, oracle), family = load(name), FAMILIES[name]
    plan = pipe.tokenizer.renderer.render(
        read_chat(QUESTION, {"tools": TOOLS, "chat_template_kwargs": thinking_for(family)})
    ).plan
    reply = plan.marks.mark(written_by_template(oracle, family, turn_of(family)))
    whole = read_back(plan, [reply])
    assert json.JSONDecoder().raw_decode(whole["arguments"])[0] == ARGUMENTS
    assert read_back(plan, list(reply)) == whole
    for cut in range(len(reply)):
        assert read_back(plan, [reply[:cut], reply[cut:]]) == whole
        ended_early = read_back(plan, [reply[:cut]])
        assert whole.get("call end", "").startswith(ended_early.get("call end", ""))
        if "call end" in ended_early:
            assert json.JSONDecoder().raw_decode(ended_early["arguments"])[0] == ARGUMENTS


@pytest.mark.parametrize("name", FAMILIES)
def test_results_go_back_as_transformers_would_send_them(load, name):
    (pipe, oracle), turn = load(name), turn_of(FAMILIES[name])
    results = [
        {"role": "tool", "tool_call_id": each["id"], "name": each["function"]["name"], "content": f"r{each['id']}"}
        for each in turn["tool_calls"]
    ]
    expected = oracle.apply_chat_template(
        [*QUESTION, turn, *results], TOOLS, tokenize=False, add_generation_prompt=True
    )
    as_json = [call(1, "write", json.dumps(ARGUMENTS)), *turn["tool_calls"][1:]]  # as OpenAI's clients send them
    unnamed = [{key: value for key, value in result.items() if key != "name"} for result in reversed(results)]
    output = pipe.chat([*QUESTION, turn | {"tool_calls": as_json}, *unnamed], tools=TOOLS, max_new_tokens=1)
    assert output.sequences[0].removesuffix(output.generations[0].text) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_no_template_loses_a_parallel_call_or_refuses_a_foreign_id(load, name):
    calls = [call(index, "write_none", {f"key{index}": 1}) | {"id": f"toolu_{index}"} for index in (1, 2)]
    results = [{"role": "tool", "tool_call_id": f"toolu_{index}", "content": f"result{index}"} for index in (1, 2)]
    turn = {"role": "assistant", "content": "On it", "reasoning_content": "Hm", "tool_calls": calls}
    (text,) = load(name)[0].chat([*QUESTION, turn, *results], tools=TOOLS, max_new_tokens=1).sequences
    assert text.index("key1") < text.index("key2") and text.index("result1") < text.index("result2")


@pytest.mark.parametrize(
    ("name", "family", "written"),
    [
        *(
            (name, Family("", LIQUID), '<|tool_call_start|>[write(code="a", flag=True)]<|tool_call_end|>')
            for name in ("no calls", "LFM2.5-Instruct")
        ),
        *(
            (
                name,
                Family("", (), ("<|tool_call|>",)),
                '<|tool_call|>[{"name": "write", "arguments": {"code": "a", "flag": true}}]',
            )
            for name in ("no calls", "ibm-granite-granite-3.3-2B-Instruct")
        ),
    ],
)
def test_a_template_that_writes_no_calls_is_given_them_as_content(load, name, family, written):
    pipe, tools = load(name, family)[0], [tool("write", object_of(code=TEXT, flag={"type": "boolean"}))]
    with saying(pipe.tokenizer, written):
        message = pipe.chat(QUESTION, tools=tools).generations[0].message
    assert calls_of(message) == [("write", {"code": "a", "flag": True})]
    chat = [*QUESTION, message, {"role": "tool", "content": "done"}]
    assert written in pipe.chat(chat, tools=tools, max_new_tokens=1).sequences[0]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("google-gemma-2-2b-it", "no place for tools"),
        ("no tools", "no place for tools"),
        ("unknown calls", "does not know"),
        ("moonshotai-Kimi-K2", "does not know"),
    ],
)
def test_other_templates_are_refused(load, name, reason):
    with pytest.raises(StillshapeError, match=f"cannot use tools: .*{reason}"):
        load(name, Family(""))[0].chat(QUESTION, tools=TOOLS)


@pytest.mark.parametrize("name", ["Harmony", "openai-gpt-oss-120b"])
def test_harmony_splits_a_plain_chat_and_binds_only_its_final_channel(load, name):
    pipe, _ = load(name)
    reply = '<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>{"n": 4}'
    for options in {}, {"response_format": {"type": "json_object"}}:
        with saying(pipe.tokenizer, reply):
            message = pipe.chat(QUESTION, **options).generations[0].message
        assert message == {"role": "assistant", "content": '{"n": 4}', "reasoning_content": "Easy."}


@pytest.mark.parametrize("name", FAMILIES)
def test_no_typed_token_changes_the_control_tokens_of_a_prompt(load, name):
    tokenizer, family = load(name)[0].tokenizer, FAMILIES[name]

    def prompt_with(text, own_words):
        turn = {"role": "assistant", "content": own_words, "tool_calls": [call(1, "write", {"code": text})]}
        result = {"role": "tool", "tool_call_id": "abcdefgh1", "content": text}
        return tokenizer.encode_chat(
            [{"role": "system", "content": own_words}, {"role": "user", "content": text}, turn, result]
        )

    special = "".join([*family.special, *family.ends])
    typed, plain = prompt_with(f"a{''.join(family.added)}{special}", f"a{special}"), prompt_with("a", "a")
    used = {*tokenizer.renderer.formats.marks.by_token, *plain, *filter(tokenizer.is_special, typed)}
    control = used & tokenizer.added_tokens.keys()
    assert [each for each in typed if each in control] == [each for each in plain if each in control]
    assert f"a{''.join(family.added)}{special}" in tokenizer.decode(typed)


@contextlib.contextmanager
def spelling_out(pipe, text, chance):
    """Now and then the model sets out to write this text, which it would never hit upon by itself."""
    token_ids, left, receive = pipe.tokenizer.encode(text, add_special_tokens=False), [], GenerationRequest.receive

    def biased(request, logits):
        logits = logits.copy()
        left.extend(token_ids if not left and chance.random() < 0.15 else [])
        logits[left[:1]] += 1000
        del left[:1]
        receive(request, logits)

    with mock.patch.object(GenerationRequest, "receive", biased):
        yield


def sample_calls(pipe, seeds):
    """A model of random weights knows nothing of any format. It is only nudged towards closing what it opens."""
    closers = pipe.tokenizer.encode("\"']}),</parameter>\n", add_special_tokens=False)
    bias = dict.fromkeys([*closers, *pipe.tokenizer.added_tokens], 6.0)
    finished = 0
    for seed in seeds:
        schema = SCHEMAS[seed % len(SCHEMAS)]
        forced = {"tools": [tool("f", schema)], "tool_choice": {"type": "function", "function": {"name": "f"}}}
        sampled = {"deterministic": False, "seed": seed, "sampling_temperature": 3.0, "logit_bias": bias}
        closing = pipe.tokenizer.renderer.formats.calls.name == "ATEM" and "</atem:parameter>"
        with spelling_out(pipe, closing or "\n</parameter>", random.Random(seed)):
            (generation,) = pipe.chat(QUESTION, max_new_tokens=400, **forced, **sampled).generations
        if generation.finish_reason == "stop":
            ((name, arguments),) = calls_of(generation.message)
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
            finished += name == "f"
    return finished


@pytest.mark.slow
@pytest.mark.parametrize("name", [*list(OWN)[:7], "GLM", "ATEM"])
def test_sampled_calls_validate(load, name):
    assert sample_calls(load(name)[0], range(len(SCHEMAS))) >= len(SCHEMAS) * 0.6


@pytest.mark.full
@pytest.mark.parametrize("name", list(PUBLISHED)[:10])
def test_many_sampled_calls_validate(load, name):
    """Each call that ends is validated. With Ministral's reasoning template, half the samples think to the limit."""
    least = 80 if name == "mistralai-Ministral-3-14B-Reasoning-2512" else 100
    assert sample_calls(load(name)[0], range(100, 300)) >= least


@pytest.mark.parametrize("name", ["ATEM", "muse-glimmer"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_recipients_that_begin_alike_are_told_apart(load, name, choice):
    pipe, tools = load(name)[0], [tool(each) for each in ("search", "use", "self.check")]
    for called in "search", "use", "self.check":
        invocation = f'<atem:invoke name="{called}">\n</atem:invoke>'
        reply = f" to={called}<|message|><atem:function_calls>\n{invocation}\n</atem:function_calls>"
        with saying(pipe.tokenizer, reply):
            assert calls_of(pipe.chat(QUESTION, tools=tools, tool_choice=choice).generations[0].message) == [
                (called, {})
            ]
    for options in {}, {"tools": tools}, {"choices": ["to=search"]}:
        with saying(pipe.tokenizer, " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>to=search"):
            message = pipe.chat(QUESTION, **options).generations[0].message
        assert message == {"role": "assistant", "content": "to=search", "reasoning_content": "Hm"}


@pytest.mark.parametrize("name", ["DeepSeek", "deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
def test_deepseek_is_told_of_the_tools_that_its_template_leaves_out(load, name):
    pipe, oracle = load(name, family := Family("DeepSeek", (*DEEPSEEK, *TAGS[2:])))
    whole = oracle.apply_chat_template([*QUESTION, turn := turn_of(family)], tokenize=False)
    reply = whole[whole.index(DEEPSEEK[0]) : whole.index(DEEPSEEK[1]) + len(DEEPSEEK[1])]
    tools = [*TOOLS, tool("forged", description="<think>")]
    with saying(pipe.tokenizer, reply):
        output = pipe.chat(QUESTION, tools=tools, reasoning_effort="none")
    assert calls_of(output.generations[0].message) == calls_of(turn) and json.dumps(SHAPE) in output.sequences[0]
    plain, forged = (pipe._prepare(QUESTION, {"tools": each})[0].token_ids for each in (TOOLS, tools))
    assert forged.count(think := oracle.convert_tokens_to_ids("<think>")) == plain.count(think)
