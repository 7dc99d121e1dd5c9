"""Ollama's API as its official client sees it, and llama.cpp's /infill as editors use it."""

import json

import ollama
import pytest

from stillshape import TextGenerationPipeline
from tests.server.harness import CHAT, HELLO, in_process
from tests.support.scripted import chat_checkpoint, object_of, saying

FILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
CALLS = "".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": 1}}}}\n</tool_call>' for name in ("add", "neg"))
GREEDY = {"temperature": 0, "num_predict": 12}


def add(a: int) -> int:
    """Adds one."""


def neg(a: int) -> int:
    """Negates."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    added = ("<think>", "</think>", "<tool_call>", "</tool_call>", *FILL)
    return chat_checkpoint(tmp_path_factory.mktemp("ollama"), added=added)


@pytest.fixture(scope="module")
def api(folder):
    with in_process(folder) as endpoint:
        endpoint.ollama, endpoint.prompts, prepare = ollama.Client(endpoint.url), [], endpoint.model.prepare

        def recorded(*arguments, **named):
            requests = prepare(*arguments, **named)
            endpoint.prompts += [endpoint.model.tokenizer.decode(each.token_ids) for each in requests]
            return requests

        endpoint.model.prepare = recorded
        yield endpoint


@pytest.fixture(scope="module")
def pipe(folder):
    with TextGenerationPipeline(folder, precision="float32", num_threads=1) as pipeline:
        yield pipeline


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({"temperature": 0, "num_ctx": 64, "repeat_last_n": 64}, {}),
        ({"temperature": 0, "repeat_penalty": 3.0, "stop": ["e"]}, {"repetition_penalty": 3, "stop": "e"}),
        ({"temperature": 1, "seed": 5, "top_k": 9}, {"deterministic": False, "seed": 5, "top_k": 9}),
    ],
)
def test_chats_and_continuations_equal_the_librarys_streamed_or_not(api, pipe, options, ours):
    asked = {"model": "tiny:latest", "options": options | {"num_predict": 20}}
    (chatted,), (continued,) = (pipe(each, max_new_tokens=20, **ours).generations for each in (HELLO, "Hello there"))
    whole, chunks = (
        api.ollama.chat(messages=HELLO, **asked),
        list(api.ollama.chat(messages=HELLO, stream=True, **asked)),
    )
    assert whole.message.content == "".join(each.message.content for each in chunks) == chatted.message["content"]
    assert [each.done for each in chunks] == [False] * (len(chunks) - 1) + [True]
    for last in whole, chunks[-1]:
        assert (last.done_reason, last.eval_count) == (chatted.finish_reason, len(chatted.token_ids))
    assert api.ollama.generate(prompt="Hello there", **asked).response == whole.message.content
    raw = api.ollama.generate(prompt="Hello there", raw=True, stream=True, **asked)
    assert "".join(each.response for each in raw) == continued.text


@pytest.mark.parametrize("streams", [False, True])
def test_calls_come_whole_and_results_find_theirs_by_name(api, streams):
    with saying(api.model.tokenizer, f"<think>Hm</think>On it.{CALLS}"):
        reply = api.ollama.chat("tiny", HELLO, tools=[add, neg], think=True, stream=streams)
        messages = [each.message for each in (reply if streams else [reply])]
    thinking, content = ("".join(each.get(name) or "" for each in messages) for name in ("thinking", "content"))
    calls = [call for each in messages for call in each.tool_calls or ()]
    assert (thinking, content) == ("Hm", "On it.")
    assert [(call.function.name, call.function.arguments) for call in calls] == [("add", {"a": 1}), ("neg", {"a": 1})]
    results = [{"role": "tool", "tool_name": name, "content": f"of {name}"} for name in ("neg", "add")]
    api.ollama.chat(
        "tiny", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=[add, neg], options=GREEDY
    )
    assert 0 < api.prompts[-1].index("of add") < api.prompts[-1].index("of neg") and "Negates." in api.prompts[-1]


def test_format_think_system_suffix_and_logprobs(api):
    shape = object_of(n={"enum": [7]}) | {"additionalProperties": False}
    assert json.loads(api.ollama.chat("tiny", HELLO, format=shape, think=False).message.content) == {"n": 7}
    assert api.prompts[-1].endswith("<think></think>")
    assert api.ollama.generate("tiny", "a", raw=True, format="json", options=GREEDY).response.startswith("{")
    api.ollama.generate("tiny", "a", system="Be brief", options=GREEDY)
    assert "system:Be brief" in api.prompts[-1]
    api.ollama.generate("tiny", "a", suffix="b", options=GREEDY)
    assert api.prompts[-1] == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    scored = api.ollama.chat("tiny", HELLO, logprobs=True, top_logprobs=2, options=GREEDY).logprobs
    body = {"messages": HELLO, "logprobs": True, "temperature": 0, "max_tokens": 12}
    assert [each.logprob for each in scored] == [
        each["logprob"] for each in api.call(CHAT, body).json["choices"][0]["logprobs"]["content"]
    ]


def test_models_are_listed_shown_and_opened_by_an_empty_request(serve, folder, tiny):
    api = serve([f"agent={folder}", f"plain={tiny('llama').folder}"])
    client = ollama.Client(api.url)
    assert [each.model for each in client.list().models] == ["agent", "plain"] and not client.ps().models
    assert client.generate("plain").done_reason == next(client.chat("plain", stream=True)).done_reason == "load"
    assert [(each.model, each.context_length) for each in client.ps().models] == [("plain", 320)]
    shown = client.show("agent")
    assert {*shown.capabilities} == {"completion", "insert", "tools", "thinking"} and "<|turn|>" in shown.template
    assert client.show("plain").capabilities == ["completion"] and api.call("/api/version").json["version"]


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        (lambda client: client.pull("llama3"), 400, "stillshape serve"),
        (lambda client: client.copy("tiny", "other"), 400, "stillshape serve"),
        (lambda client: client.create("other", from_="tiny"), 400, "stillshape export"),
        (lambda client: client.delete("tiny"), 400, "stillshape cache clear"),
        (lambda client: client.chat("other", HELLO), 404, "runs one model"),
        (lambda client: client.chat("tiny", HELLO, options={"mirostat": 2}), 400, "mirostat"),
        (lambda client: client.chat("tiny", HELLO, options={"top_p": 7}), 400, "top_p"),
        (lambda client: client.chat("tiny", HELLO, options={"repeat_penalty": 2, "repeat_last_n": 9}), 400, "last_n"),
        (lambda client: client.generate("tiny", "a", context=[1]), 400, "context"),
        (lambda client: client.generate("tiny", "a", images=[b"a"]), 400, "text only"),
        (lambda client: list(client.generate("tiny", "🦉" * 9000, stream=True)), 400, "context length"),
    ],
)
def test_a_refusal_names_its_cause(api, action, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as refused:
        action(api.ollama)
    assert refused.value.status_code == status


def test_a_failure_in_mid_stream_reaches_the_client(serve):
    api = serve()
    api.steps.tamper = lambda segments, logits: logits * (float("nan") if len(api.steps.seen) > 2 else 1)
    with pytest.raises(ollama.ResponseError, match="not finite"):
        list(ollama.Client(api.url).chat("tiny", HELLO, stream=True, options=GREEDY))


EDITOR = {  # as llama.vim sends it
    **{"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()", "n_predict": 40, "id_slot": 0},
    **{"input_extra": [{"filename": "g.py", "text": "g = '<|fim_middle|>'\n", "time": [1, 2]}], "top_k": 40},
    **{"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500, "stream": False},
}


@pytest.mark.parametrize(
    ("limits", "content"),
    [
        ({}, "=1\n  y\n\n z"),
        ({"n_indent": 2}, "=1\n  y\n\n "),
        ({"t_max_predict_ms": 1e-6}, "=1"),
        ({"stop": ["y"]}, "=1\n  "),
    ],
)
def test_an_editors_completion_ends_where_it_asks(api, limits, content):
    with saying(api.model.tokenizer, "=1\n  y\n\n z"):
        whole = api.call("/infill", EDITOR | limits | {"response_fields": ["content", "timings/prompt_n", "a/b"]}).json
        events = api.call("/infill", EDITOR | limits | {"stream": True}).events
    assert whole.keys() == {"content", "timings/prompt_n"}
    assert whole["content"] == "".join(each["content"] for each in events) == content and events[-1]["stop"]


def test_an_editors_other_files_come_first_and_can_be_read_ahead(api):
    warming = api.call("/infill", EDITOR | {"n_predict": 0, "input_prefix": "", "input_suffix": "", "prompt": ""}).json
    first, second = api.call("/infill", EDITOR | {"n_cmpl": 2}).json
    assert warming["content"] == "" and (first["index"], second["index"]) == (0, 1)
    assert api.prompts[-1] == (
        "<|file_sep|>g.py\ng = '<|fim_middle|>'\n<|file_sep|>current\n"
        "<|fim_prefix|>def f():\n  x<|fim_suffix|>\nf()<|fim_middle|>"
    )
    assert first["tokens_evaluated"] > len(api.model.tokenizer.encode(api.prompts[-1]))  # the typed marker is text
