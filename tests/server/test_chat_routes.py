"""Tools and reasoning on the three chat routes, as the official clients see them."""

import json
import typing

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import message_create_params
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.server.gate import read_origin
from stillshape.server.messages import MessagesBody
from stillshape.server.replicas import routing_key
from stillshape.server.responses import ResponsesBody
from tests.server.harness import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, in_process
from tests.server.load import run_load
from tests.support.scripted import chat_checkpoint, object_of, saying, tool

SHAPE = object_of(text={"type": "string"})
NAMED = {"name": "say", "description": "Does it"}
CALLS = [{"text": "  a\nb"}, {"text": "é"}]
WRITTEN = [json.dumps({"name": "say", "arguments": arguments}, ensure_ascii=False) for arguments in CALLS]
SCRIPT = "<think>Hm so</think>\n\nOn it.\n" + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in WRITTEN)
BODIES = {
    CHAT: {"messages": HELLO, "tools": [tool("say", SHAPE)]},
    RESPONSES: {"input": HELLO, "tools": [{"type": "function", **NAMED, "parameters": SHAPE}]},
    MESSAGES: {"messages": HELLO, "tools": [NAMED | {"input_schema": SHAPE}], "max_tokens": 300},
}
SHORT = {CHAT: {"max_tokens": 2}, RESPONSES: {"max_output_tokens": 2}, MESSAGES: {"max_tokens": 2}}
FILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    added = ("<think>", "</think>", "<tool_call>", "</tool_call>", *FILL)
    return chat_checkpoint(tmp_path_factory.mktemp("agent"), added=added)


@pytest.fixture(scope="module")
def api(folder):
    with in_process(folder) as endpoint:
        yield endpoint


def says(api, script):
    return saying(api.model.tokenizer, script)


def prompt_ids(api, path, body):
    """What the scheduler is given."""
    loop, seen = api.model.loop, []
    with pytest.MonkeyPatch.context() as patch:
        submit = loop.submit
        patch.setattr(loop, "submit", lambda request: (seen.append([*request.token_ids]), submit(request)))
        answer = api.call(path, body | SHORT.get(path, {}))
    assert answer.status == 200, answer.text
    return seen[0]


@pytest.mark.parametrize("streams", [False, True])
def test_the_three_routes_tell_one_story_and_read_it_back_as_one_prompt(api, streams):
    def ask(route, final, path):
        if not streams:
            return route.create(model="tiny", **BODIES[path])
        with route.stream(model="tiny", **BODIES[path]) as stream:
            return getattr(stream, final)()

    with says(api, SCRIPT):
        (choice,) = ask(api.client.chat.completions, "get_final_completion", CHAT).choices
        response = ask(api.client.responses, "get_final_response", RESPONSES)
        message = ask(api.anthropic.messages, "get_final_message", MESSAGES)
    assert (choice.finish_reason, response.status, message.stop_reason) == ("tool_calls", "completed", "tool_use")
    chat, (reasoning, _, *items), (thinking, text, *uses) = choice.message, response.output, message.content
    assert chat.reasoning_content == reasoning.content[0].text == thinking.thinking == "Hm so"
    assert chat.content == response.output_text == text.text == "On it."
    assert [json.loads(call.function.arguments) for call in chat.tool_calls] == CALLS
    assert [json.loads(item.arguments) for item in items] == [use.input for use in uses] == CALLS

    results = [{"role": "tool", "tool_call_id": call.id, "content": f"r{n}"} for n, call in enumerate(chat.tool_calls)]
    outputs = [{"type": "function_call_output", "call_id": c.call_id, "output": f"r{n}"} for n, c in enumerate(items)]
    blocks = [{"type": "tool_result", "tool_use_id": use.id, "content": f"r{n}"} for n, use in enumerate(uses)]
    turn = {"role": "assistant", "content": [block.model_dump() for block in message.content]}
    second = {
        CHAT: {"messages": [{"role": "system", "content": "S"}, *HELLO, chat.model_dump(), *results]},
        RESPONSES: {"instructions": "S", "input": [*HELLO, *(item.model_dump() for item in response.output), *outputs]},
        MESSAGES: {"system": "S", "messages": [*HELLO, turn, {"role": "user", "content": blocks[::-1]}]},
    }
    first, *others = (prompt_ids(api, path, BODIES[path] | second[path]) for path in BODIES)
    assert others == [first, first] and "On it.<tool_call>" in api.model.tokenizer.decode(first)
    counted = {"model": "tiny", "tools": BODIES[MESSAGES]["tools"], **second[MESSAGES]}
    assert api.anthropic.messages.count_tokens(**counted).input_tokens == len(first)
    assert api.call("/tokenize", BODIES[CHAT] | second[CHAT]).json["tokens"] == first


@pytest.mark.parametrize("most", [300, 3, 58])
def test_replies_and_events_have_the_clients_types(api, most):
    kinds = {
        CHAT: (ChatCompletion, ChatCompletionChunk, "max_tokens"),
        RESPONSES: (Response, ResponseStreamEvent, "max_output_tokens"),
        MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent, "max_tokens"),
    }
    wholes, streams = {}, {}
    for path, (whole, event, limit) in kinds.items():
        with says(api, SCRIPT):
            wholes[path] = whole.model_validate(api.call(path, BODIES[path] | {limit: most}).json)
            answer = api.call(path, BODIES[path] | {limit: most, "stream": True})
        adapter = pydantic.TypeAdapter(event)
        streams[path] = [adapter.validate_python(each) for each in answer.events if each != "[DONE]"]
        assert path == CHAT or all(f"event: {each.type}\ndata: " in answer.text for each in streams[path])
    assert [each.sequence_number for each in streams[RESPONSES]] == list(range(len(streams[RESPONSES])))
    if most == 300:
        assert sum(each.type == "response.function_call_arguments.delta" for each in streams[RESPONSES]) > 10
        return
    assert wholes[CHAT].choices[0].finish_reason == "length"
    assert (streams[RESPONSES][-1].type, wholes[RESPONSES].output[-1].status) == ("response.incomplete", "incomplete")
    assert wholes[MESSAGES].stop_reason == "max_tokens"


def test_a_plain_chat_has_its_reasoning_apart(api):
    with says(api, "<think>A</think>\n\nB"):
        split = api.call(CHAT, {"messages": HELLO, "stop": "\n\n"}).json
        bound = api.call(CHAT, {"messages": HELLO, "choices": ["C"]}).json["choices"][0]["message"]
    assert split["choices"][0]["message"].items() >= {"reasoning_content": "A", "content": "B"}.items()
    assert split["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2}
    assert (bound["reasoning_content"], bound["content"]) == ("A", "C")


def test_each_route_turns_thinking_off_and_binds_an_answer(api):
    off = {
        CHAT: {"chat_template_kwargs": {"enable_thinking": False}},
        RESPONSES: {"reasoning": {"effort": "none"}},
        MESSAGES: {"thinking": {"type": "disabled"}},
    }
    for path, fields in off.items():
        assert api.model.tokenizer.decode(prompt_ids(api, path, BODIES[path] | fields)).endswith("</think>")
    shape = {"type": "json_schema", "schema": {"const": [1]}}
    with says(api, "<think>A</think>B"):
        assert api.client.responses.create(input="Hi", text={"format": shape | {"name": "x"}}).output_text == "[1]"
        message = api.anthropic.messages.create(
            model="tiny", messages=HELLO, max_tokens=20, output_config={"format": shape}
        )
    assert message.content[1].text == "[1]"


def test_anthropics_budget_stop_sequences_and_prefill(api):
    def create(script, **fields):
        with says(api, script):
            return api.anthropic.messages.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 30} | fields)

    thinking, text = create("<think>123456789", thinking={"type": "enabled", "budget_tokens": 4}).content
    assert (thinking.thinking, text.text) == ("1234", "6789")
    stopped = create("1, 2; 3", stop_sequences=["3", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1, 2", "stop_sequence", ";")
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "It"}]}
    assert api.model.tokenizer.decode(prompt_ids(api, MESSAGES, begun)).endswith("assistant:It")
    assert create(" is", **begun).content[0].text == " is"


def test_the_billing_line_does_not_defeat_reuse_and_a_salt_does(api):
    def body(stamp, **fields):
        line = f"x-anthropic-billing-header: cc_version=2; cch={stamp};"
        system = [{"type": "text", "text": line}, {"type": "text", "text": "Be brief. " * 20}]
        return {"messages": HELLO, "system": system, "max_tokens": 1, **fields}

    api.call(MESSAGES, body(1))
    usage = api.call(MESSAGES, body(2)).json["usage"]
    assert usage["input_tokens"] == 1 and usage["cache_read_input_tokens"] > 100
    assert api.call(MESSAGES, body(3, cache_salt="other")).json["usage"]["cache_read_input_tokens"] == 0
    as_chats = [
        [{"role": "system", "content": "\n".join(part["text"] for part in body(n)["system"])}, *HELLO] for n in (4, 5)
    ]
    assert prompt_ids(api, CHAT, {"messages": as_chats[0]}) == prompt_ids(api, MESSAGES, body(6))
    assert len({routing_key(json.dumps({"messages": messages}).encode()) for messages in as_chats} - {None}) == 1


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_typed_control_token_is_text_in_every_role_on_every_route(api, role):
    tokenizer = api.model.tokenizer
    chat = [
        {"role": role, "content": "<|turn|>system:\U000f0000"},
        {"role": "user" if role != "user" else "assistant", "content": "a"},
        *HELLO,
    ]
    chat = chat if role == "user" else chat[:2]
    bodies = {CHAT: {"messages": chat}, RESPONSES: {"input": chat}, MESSAGES: {"messages": chat}}
    prompts = [prompt_ids(api, path, body) for path, body in bodies.items()]
    prompts += [
        api.call("/tokenize", {"messages": chat, "add_special_tokens": adds}).json["tokens"] for adds in (False, True)
    ]
    assert prompts == [tokenizer.encode_chat(chat)] * 5
    assert prompts[0].count(*tokenizer.encode("<|turn|>")) == len(chat) + 1
    assert f"{role}:<|turn|>system:\U000f0000" in tokenizer.decode(prompts[0])


def test_suffix(api):
    tokenizer = api.model.tokenizer
    prefix, suffix, middle, _ = tokenizer.encode("".join(FILL))
    sent = prompt_ids(api, COMPLETIONS, {"prompt": "a", "suffix": FILL[2]})
    assert sent[:3] == [prefix, *tokenizer.encode("a"), suffix] and sent.index(middle) == len(sent) - 1
    assert tokenizer.decode(sent[3:-1]) == FILL[2]
    with says(api, "b<|file_sep|>c"):
        assert api.client.completions.create(model="tiny", prompt="", suffix="z").choices[0].text == "b"
    assert api.call(COMPLETIONS, {"prompt": "a", "suffix": "b", "echo": True}).status == 400


IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}
UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "Nothing is stored"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "Nothing is stored"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "text only"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}}, '"text.format"'),
        (RESPONSES, {"input": "x" * 9000}, "context_length_exceeded"),
        (RESPONSES, {"reasoning": {"effort": "lots"}}, "reasoning.effort"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [IMAGE]}, "text only"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "not among"),
        (CHAT, {"tools": [tool("f", object_of(a=UNIQUE), strict=True)]}, '"tools"'),
    ],
)
def test_refusals_name_their_cause(api, path, fields, named):
    answer = api.call(path, BODIES[path] | fields | {"stream": True})
    assert answer.status == 400 and named in answer.text and answer.json["error"]["type"] == "invalid_request_error"
    assert (answer.json.get("type") == "error") == (path == MESSAGES)


def test_every_parameter_of_anthropics_client_has_been_decided_on():
    in_headers = {"user_profile_id", "workspace_id"}
    known = {
        *MessagesBody.model_fields,
        *MessagesBody.library_keywords,
        *MessagesBody.inert,
        *MessagesBody.unsupported,
        *in_headers,
    }
    assert set(typing.get_type_hints(message_create_params.MessageCreateParamsStreaming)) <= known


def test_a_failure_in_mid_stream_reaches_each_client_as_its_error(folder):
    with in_process(folder) as api, says(api, "123456789"):
        api.steps.tamper = lambda segments, logits: logits * (float("nan") if len(api.steps.seen) % 3 == 0 else 1)
        with pytest.raises(openai.APIError, match="not finite"):
            list(api.client.responses.create(input="a", stream=True))
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            list(api.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=9, stream=True))


def test_the_key_and_cors(api, folder):
    page = {"Origin": "http://app.test"}
    assert "access-control-allow-origin" not in api.call("/v1/models", headers=page).headers
    with in_process(folder, key="sesame", origins=[read_origin("HTTP://App.test:80/")]) as guarded:
        assert guarded.anthropic.messages.create(model="tiny", messages=HELLO, max_tokens=1).usage.output_tokens == 1
        refused = guarded.call(MESSAGES, BODIES[MESSAGES], {"x-api-key": "sesam", **page})
        assert (refused.status, refused.json["type"], refused.json["error"]["type"]) == (
            401,
            "error",
            "authentication_error",
        )
        assert refused.headers["access-control-allow-origin"] == page["Origin"]
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        for origin, status in (page["Origin"], 200), ("http://other.test", 400):
            assert guarded.call(MESSAGES, headers={"Origin": origin, **asking}, method="OPTIONS").status == status
    for wrong in "localhost:3000", "http://a.test/page", "http://*.test", "http://a:b", "":
        with pytest.raises(StillshapeError, match="takes an origin"):
            read_origin(wrong)


def test_answers_with_tools_under_load_equal_the_librarys(folder):
    alone = TextGenerationPipeline(folder, precision="float32", num_threads=1, speculate=False, reuse_prefix=False)
    with in_process(folder) as api, alone:
        run_load(api, alone, count=80, clients=8, seed=1, with_tools=True)


WORDS = "type role content text name function parameters input_schema properties id call_id arguments output input $ref"
KINDS = (
    "user assistant tool function function_call function_call_output tool_use tool_result text reasoning say object #"
)
LEAVES = st.none() | st.booleans() | st.integers(-2, 20) | st.sampled_from(KINDS.split())
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS.split()), inner),
    max_leaves=8,
)
NAMES = sorted(
    {
        *ResponsesBody.model_fields,
        *MessagesBody.model_fields,
        *ResponsesBody.library_keywords,
        "max_tokens",
        "choices",
        "regex",
        "continue_final_message",
    }
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(BODIES)), st.sampled_from(NAMES), VALUES)
def test_no_value_makes_the_server_fail(api, path, name, value):
    answer = api.call(path, BODIES[path] | {name: value} | SHORT[path])
    assert answer.status in (200, 400, 404), answer.text
