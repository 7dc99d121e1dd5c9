"""The server as other people's software sees it."""

import json
import os
import typing
from pathlib import Path

import jsonschema
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from stillshape.server.completions import ChatBody, CompletionBody
from stillshape.server.tokens import DetokenizeBody, TokenizeBody
from tests.server.harness import CHAT, COMPLETIONS, HELLO
from tests.support.exports import run_python

BODIES = {COMPLETIONS: CompletionBody, CHAT: ChatBody, "/tokenize": TokenizeBody, "/detokenize": DetokenizeBody}


def known(body):
    return {*body.model_fields, *body.library_keywords, *body.inert, *body.unsupported}


def test_every_parameter_of_the_official_client_has_been_decided_on():
    for body, module in (CompletionBody, completion_create_params), (ChatBody, chat_create_params):
        assert set(typing.get_type_hints(module.CompletionCreateParamsStreaming)) <= known(body)


def allow_null(node):
    """OpenAI's file mixes in OpenAPI 3.0's `nullable`, which JSON Schema does not know."""
    if isinstance(node, list):
        return list(map(allow_null, node))
    if not isinstance(node, dict):
        return node
    inner = {key: allow_null(value) for key, value in node.items()}
    return {"anyOf": [inner, {"type": "null"}]} if node.get("nullable") is True else inner


@pytest.mark.full
@pytest.mark.skipif(not os.environ.get("OPENAI_OPENAPI"), reason="set OPENAI_OPENAPI to OpenAI's openapi.json")
def test_replies_fit_openais_published_schemas(api):
    components = allow_null(json.loads(Path(os.environ["OPENAI_OPENAPI"]).read_text())["components"])

    def check(name, reply):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            reply
        )

    chat = {"messages": HELLO, "max_tokens": 5, "n": 2}
    for extra in {}, {"logprobs": True, "top_logprobs": 2}:
        check("CreateChatCompletionResponse", api.call(CHAT, chat | extra).json)
        for chunk in api.call(CHAT, chat | extra | {"stream": True, "stream_options": {"include_usage": True}}).events[
            :-1
        ]:
            check("CreateChatCompletionStreamResponse", chunk)
    for extra in {}, {"logprobs": 2}, {"echo": True}:
        check("CreateCompletionResponse", api.call(COMPLETIONS, {"prompt": "a"} | extra).json)
    check("ListModelsResponse", api.call("/v1/models").json)
    check("ErrorResponse", api.call(CHAT, {}).json)


@pytest.mark.full
@pytest.mark.parametrize("path", BODIES)
def test_schemathesis_finds_no_server_error(api, path):
    import hypothesis
    import schemathesis

    body = BODIES[path].model_json_schema(ref_template="#/components/schemas/{model}")
    body["properties"]["model"] = {"const": "tiny"}
    if path == COMPLETIONS:
        body["properties"]["prompt"] = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]}
    components, responses = {"schemas": body.pop("$defs", {})}, {"200": {"description": ""}}
    route = {
        "post": {
            "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
            "responses": responses,
        }
    }
    spec = {"openapi": "3.1.0", "info": {"title": "", "version": "1"}, "paths": {path: route}, "components": components}
    operation, statuses = schemathesis.openapi.from_dict(spec)[path]["POST"], set()

    @hypothesis.settings(
        max_examples=250, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(
        hypothesis.strategies.one_of(
            [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
        )
    )
    def send(case):
        statuses.add(status := case.call(base_url=api.url).status_code)
        assert status < 500

    send()
    assert {200, 400} <= statuses


@pytest.mark.full
def test_lm_evaluation_harness_scores_as_with_transformers(api, tiny, tmp_path):
    words = ["old", "sand", "one or two", "an end", "🦉", "no"]
    questions = [{"text": f"{word} and", "choices": words[:3], "gold": index % 3} for index, word in enumerate(words)]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.json")}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (tmp_path / "ours.yaml").write_text(json.dumps(task))

    def scores(kind, arguments):
        flags = "--tasks", "ours", "--include_path", tmp_path, "--output_path", tmp_path / kind, "--log_samples"
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
        done = run_python(
            "-m", "lm_eval", "--model", kind, "--model_args", arguments, "--device", "cpu", *flags, env=offline
        )
        assert done.returncode == 0, done.stderr
        samples = map(json.loads, next((tmp_path / kind).rglob("samples*")).read_text().splitlines())
        return [float(score) for sample in samples for score, _ in sample["filtered_resps"]]

    folder = tiny("llama").folder
    served = scores(
        "local-completions", f"model=tiny,base_url={api.url}{COMPLETIONS},tokenizer={folder},max_length=320"
    )
    assert len(served) == 18 and served == pytest.approx(scores("hf", f"pretrained={folder},dtype=float32"), abs=1e-3)
