"""The fields, tools and streams that coding agents use beyond the official clients' examples."""

import json
import logging
import re
import threading

import pytest

from stillshape.pipelines.sampling import grammar
from stillshape.server import bodies, limits
from tests.server.harness import CHAT, COMPLETIONS, HELLO, MESSAGES, PATIENCE, RESPONSES, finish, in_process, wait_until
from tests.support.exports import CHECKOUT
from tests.support.scripted import LENGTH, chat_checkpoint, object_of, saying

RECORDED = CHECKOUT.parent / "shared" / "cases" / "requests.jsonl"
SHAPE = object_of(text={"type": "string"})
PLAIN = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": HELLO, "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with in_process(chat_checkpoint(tmp_path_factory.mktemp("agent"))) as endpoint:
        yield endpoint


def prompt_of(api, path, fields):
    loop, seen = api.model.loop, []
    with pytest.MonkeyPatch.context() as patch:
        submit = loop.submit
        patch.setattr(loop, "submit", lambda request: (seen.append([*request.token_ids]), submit(request)))
        answer = api.call(path, PLAIN[path] | fields)
    assert answer.status == 200, answer.text
    return api.model.tokenizer.decode(seen[0])


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the recorded requests")
def test_recorded_requests_are_answered(api):
    cases = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    with saying(api.model.tokenizer, "Hi"):
        statuses = {case["name"]: api.call(case["route"], case["body"]).status for case in cases}
    assert set(statuses.values()) == {200}, statuses


def test_a_function_in_a_namespace_is_called_and_answered_by_its_own_name(api):
    say = {"type": "function", "name": "say", "parameters": SHAPE}
    tools = [say, *({"type": "namespace", "name": name, "description": f"Of {name}", "tools": [say]} for name in "ab")]
    with saying(api.model.tokenizer, '<tool_call>\n{"name": "b.say", "arguments": {"text": "x"}}\n</tool_call>'):
        (call,) = api.call(RESPONSES, {"input": HELLO, "tools": tools}).json["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("b", "say", {"text": "x"})
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "done"}
    prompt = prompt_of(api, RESPONSES, {"input": [*HELLO, call, result], "tools": tools})
    assert (prompt.count('"b.say"'), prompt.count('"a.say"'), prompt.count("Of b")) == (2, 1, 1)


@pytest.mark.parametrize(
    ("path", "hosted", "forcing"),
    [
        (RESPONSES, {"type": "web_search"}, {"type": "web_search"}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_is_left_out_and_logged_once_unless_it_is_forced(api, caplog, path, hosted, forcing):
    bodies._log_left_out.cache_clear()
    logger = logging.getLogger("stillshape.server")
    with caplog.at_level(logging.INFO, logger.name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [caplog.handler])
        patch.setattr(logger, "propagate", False)
        assert [prompt_of(api, path, {"tools": [hosted]}) for _ in range(2)] == [prompt_of(api, path, {})] * 2
    assert caplog.text.count("hosted tool web_search") == 1
    forced = api.call(path, PLAIN[path] | {"tools": [hosted], "tool_choice": forcing})
    assert forced.status == 400 and "forces web_search" in forced.text


def test_tools_and_system_messages_that_come_and_go(api):
    def system(*content, **fields):
        return {"role": "system", "content": list(content), **fields}

    def text(words):
        return {"type": "text", "text": words}

    defined = {"type": "tool_definition", "definition": {"name": "fresh", "input_schema": SHAPE}}
    messages = [
        *HELLO,
        system(text("Stale."), clear_at="next_user_message"),
        system(text("Lasting."), {"type": "tool_addition", "tool": defined}),
        {"role": "assistant", "content": "Yes"},
        *HELLO,
        system({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}}),
        system(text("Current."), clear_at="next_user_message"),
    ]
    tools = [{"name": name, "input_schema": SHAPE, "defer_loading": True} for name in ("kept", "gone")]
    prompt = prompt_of(api, MESSAGES, {"messages": messages, "tools": tools})
    assert re.findall(r'"name": "(\w+)"', prompt) == ["kept", "fresh"]
    assert re.findall("Stale|Lasting|Current", prompt) == ["Lasting", "Current"]


def test_llama_cpps_spellings_mean_what_ours_do(api):
    def text(**fields):
        body = {"prompt": "an old an old", "temperature": 0, "ignore_eos": True, **fields}
        return api.call(COMPLETIONS, body).json["choices"][0]["text"]

    theirs = text(repeat_penalty=3, n_predict=40, cache_prompt=False, keep_alive="5m", seed=-1)
    assert theirs == text(repetition_penalty=3, max_tokens=40) != text(max_tokens=40)
    stops = [f"stop {index}" for index in range(65)]
    assert [api.call(CHAT, PLAIN[CHAT] | {"stop": stops[:count]}).status for count in (64, 65)] == [200, 400]


@pytest.mark.parametrize("path", PLAIN)
def test_a_stream_shows_life_while_its_prompt_is_read(tiny, monkeypatch, path):
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.01)
    with in_process(tiny("llama").folder) as api:
        api.steps.hold()
        response = api.open(path, PLAIN[path] | {"stream": True}).getresponse()
        lines = (line for line in response if line.startswith(b"data: "))
        before_any_step = [json.loads(next(lines)[6:]) for _ in range(4)]
        api.steps.release()
        *_, last = lines
    kinds = [event.get("type") or event["object"] for event in before_any_step]
    assert (kinds[0], kinds[-1]) == {
        COMPLETIONS: ("text_completion", "text_completion"),
        CHAT: ("chat.completion.chunk", "chat.completion.chunk"),
        RESPONSES: ("response.created", "response.in_progress"),
        MESSAGES: ("message_start", "ping"),
    }[path]
    assert re.search(rb"\[DONE]|message_stop|response\.(completed|incomplete)", last)


def test_a_long_wait_for_a_message_holds_more_than_pings_and_changes_nothing(tiny, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.005)
    with in_process(tiny("llama").folder) as api:
        body = PLAIN[MESSAGES] | {"model": "tiny", "extra_body": {"temperature": 0}}
        api.steps.hold()
        with api.anthropic.messages.stream(**body) as stream:
            assert [next(stream).type for _ in range(3)] == ["message_start", "message_delta", "message_delta"]
            api.steps.release()
            late = stream.get_final_message()
        prompt = api.anthropic.messages.create(**body)
    assert (late.content[0].text, late.stop_reason, late.usage.output_tokens) == (
        prompt.content[0].text,
        "max_tokens",
        2,
    )


@pytest.mark.parametrize("streams", [False, True])
def test_an_overflow_is_said_in_each_apis_own_words(api, streams):
    long = [{"role": "user", "content": "🦉" * LENGTH}]
    for path, field in (CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages"):
        error = api.call(path, PLAIN[path] | {field: long, "stream": streams}).json["error"]
        if path == MESSAGES:
            assert re.fullmatch(rf"prompt is too long: \d+ tokens > {LENGTH} maximum", error["message"])
        else:
            assert error["code"] == "context_length_exceeded"
            assert f"maximum context length is {LENGTH} tokens" in error["message"]


def test_no_plain_request_waits_for_the_compiler(api, monkeypatch):
    entered, may_go_on, start_of = [], threading.Event(), grammar._start_of
    monkeypatch.setattr(
        grammar, "_start_of", lambda *given: entered.append(may_go_on.wait(PATIENCE)) or start_of(*given)
    )
    waiting = [api.open(CHAT, PLAIN[CHAT] | {"regex": f"a{{{count}}}"}) for count in range(5, 13)]
    try:
        wait_until(lambda: api.service.requests.total == len(waiting))
        assert [api.call(path, body).status for path, body in PLAIN.items()] == [200] * len(PLAIN) and not entered
    finally:
        may_go_on.set()
    assert {finish(connection).status for connection in waiting} == {200}
