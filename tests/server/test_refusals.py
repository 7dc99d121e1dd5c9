"""Bad requests get a quick 4xx in OpenAI's shape, which names the cause."""

import base64
import functools
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape.server import limits
from stillshape.server.completions import ChatBody, CompletionBody
from tests.server.harness import CHAT, COMPLETIONS, HELLO, finish

VALID = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETIONS: {"prompt": "a", "max_tokens": 2}}


def refusal(answer, status=400):
    assert answer.status == status, answer.text
    assert set(answer.json["error"]) == {"message", "type", "param", "code"}
    return answer.json["error"]


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}


BAD_FOR_BOTH = [
    ("functions", [{"name": "f"}], "Use tools"),
    ("modalities", ["audio"], "text only"),
    ("web_search_options", {}, "does not search"),
    ("regex", "a(?=b)", "look-around"),
    ("regex", "a" * 5000, "4096"),
    ("regex", "a\\", "backslash"),
    ("choices", "yes", "list of strings"),
    ("choices", list(map(str, range(2000))), "1024"),
    ("cache_salt", "s" * 2000, "1024"),
    ("temprature", 1, "Unknown parameter"),
    ("temperature", 2.5, "2"),
    ("temperature", "1", "number"),
    ("top_p", -1, "0"),
    ("n", 0, "1"),
    ("n", True, "integer"),
    ("n", limits.CHOICES + 1, str(limits.CHOICES)),
    ("max_tokens", -2, "at least"),
    ("max_completion_tokens", 3, "differ"),
    ("seed", 2**64, "below"),
    ("stop", ["a"] * (limits.STOP_STRINGS + 1), str(limits.STOP_STRINGS)),
    ("stop", "a" * (limits.STOP_CHARACTERS + 1), str(limits.STOP_CHARACTERS)),
    ("logit_bias", {"301": 1}, "vocabulary"),
    ("logit_bias", {"word": 1}, "integer"),
    ("logit_bias", {"1": 101}, "100"),
    ("stream_options", {"other": True}, "Unknown parameter"),
    ("response_format", {"type": "yaml"}, "json_object"),
    ("response_format", schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    ("response_format", schema(functools.reduce(lambda inner, _: {"items": inner}, range(40), {})), "depth"),
]
BAD = [(path, *case) for path in VALID for case in BAD_FOR_BOTH] + [
    (COMPLETIONS, "prompt", [301], "vocabulary"),
    (COMPLETIONS, "prompt", [1, "a"], "integer"),
    (COMPLETIONS, "prompt", {"a": 1}, "text or"),
    (COMPLETIONS, "prompt", HELLO, "chat/completions"),
    (COMPLETIONS, "prompt", ["a"] * (limits.SEQUENCES + 1), str(limits.SEQUENCES)),
    (COMPLETIONS, "tools", [{"type": "function", "function": {"name": "f"}}], "go with messages"),
    (COMPLETIONS, "tool_choice", "required", "go with messages"),
    (COMPLETIONS, "suffix", "end", "fill-in-the-middle"),
    (CHAT, "suffix", "end", "/v1/completions"),
    (CHAT, "tools", [{"type": "function", "function": {"name": "f"}}], "no place for tools"),
    (CHAT, "tool_choice", "required", "no tools"),
    (CHAT, "chat_template_kwargs", {"messages": []}, "cannot set"),
    (COMPLETIONS, "best_of", 2, "more than n"),
    (COMPLETIONS, "logprobs", 21, "20"),
    (CHAT, "messages", [], "at least 1"),
    (CHAT, "messages", [{"role": "user"}], "required"),
    (CHAT, "messages", [{"role": "robot", "content": "a"}], "assistant"),
    (CHAT, "messages", [{"role": "user", "content": None}], "required"),
    (CHAT, "top_logprobs", 2, "needs logprobs"),
    (CHAT, "echo", True, "Unknown parameter"),
]


@pytest.mark.parametrize(("path", "name", "value", "reason"), BAD, ids=[f"{case[0]}-{case[1]}" for case in BAD])
def test_a_bad_parameter_is_named(api, path, name, value, reason):
    error = refusal(api.call(path, VALID[path] | {name: value, "stream": True}))
    assert error["param"].startswith(name) or name in error["message"]
    assert reason in error["message"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, "text only"),
        ({"role": "tool", "content": "a", "tool_call_id": "1"}, "cannot use tools"),
        ({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}, "cannot use tools"),
    ],
)
def test_messages_that_are_not_text(api, message, reason):
    assert reason in refusal(api.call(CHAT, {"messages": [message]}))["message"]


def test_what_asks_for_nothing_is_accepted(api):
    idle = {"tools": [], "tool_choice": "none", "user": "u", "metadata": {}, "stop": None, "n": None, "store": False}
    plain = VALID[CHAT] | {"seed": 1}
    assert api.call(CHAT, plain | idle).json["choices"] == api.call(CHAT, plain).json["choices"]


@pytest.mark.parametrize("prompt", ["x" * 320, "x" * 1_000_000, [1] * 320], ids=["text", "huge", "ids"])
def test_a_long_prompt_has_the_code_that_clients_look_for(api, prompt):
    assert refusal(api.call(COMPLETIONS, {"prompt": prompt}))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_not_a_json_object(api, body):
    assert "JSON" in refusal(api.call(COMPLETIONS, body))["message"]


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(api):
    refusal(api.call(COMPLETIONS, b"", {"Content-Length": str(limits.BODY_BYTES + 1)}), 413)
    refusal(api.call(COMPLETIONS, iter([b" " * (limits.BODY_BYTES // 2)] * 3)), 413)
    assert api.call(COMPLETIONS, json.dumps(VALID[COMPLETIONS]).encode().ljust(limits.BODY_BYTES)).status == 200


def test_a_body_that_never_comes(api, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    refusal(finish(api.open(COMPLETIONS, b"{", {"Content-Length": "10"})), 408)


def test_wrong_routes_and_the_small_routes(api):
    assert "/v1" in refusal(api.call("/chat/completions", {}), 404)["message"]
    refusal(api.call(CHAT), 405)
    assert refusal(api.call("/detokenize", {"tokens": [-1]}))["param"] == "tokens"
    assert "either" in refusal(api.call("/tokenize", {}))["message"]


def test_a_model_with_no_template_says_so(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    assert "no chat template" in refusal(serve(folder).call(CHAT, VALID[CHAT]))["message"]


def test_the_key_guards_all_but_the_health_routes(serve):
    api = serve(key="sesame")
    routes = {**VALID, "/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": []}}
    routes |= dict.fromkeys(["/", "/metrics", "/v1/models", "/v1/models/tiny"])
    basic = "Basic " + base64.b64encode(b"anyone:sesame").decode()
    for path, body in routes.items():
        for offered in None, "Bearer", "Bearer sesam", "Bearer sesame2", "Bearer é", "sesame", "Basic ?a":
            answer = api.call(path, body, {"Authorization": offered} if offered else {})
            assert answer.status == 401 and (path == "/" or refusal(answer, 401)["code"] == "invalid_api_key")
        assert api.call(path, body).status == api.call(path, body, {"Authorization": basic}).status == 200
    assert [api.call(path, headers={}).status for path in ("/health", "/ready", "/health/")] == [200, 200, 401]


SCALARS = st.none() | st.booleans() | st.integers() | st.integers(-2, 20) | st.floats() | st.text(max_size=5)
KEYS = st.sampled_from(["type", "role", "content", "text", "json_schema", "schema", "1"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5)
NAMES = sorted(
    {*ChatBody.model_fields, *CompletionBody.model_fields, *ChatBody.library_keywords, *ChatBody.unsupported}
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(VALID)), st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2))
def test_no_value_makes_the_server_fail(api, path, changes):
    answer = api.call(path, VALID[path] | changes)
    assert answer.status in (200, 400, 404)
    assert "server_error" not in answer.text
