"""Requests as real clients write them."""

import json
import shutil

import pytest

from tests.server.harness import CHAT, COMPLETIONS, HELLO, run_plainly
from tests.support.tiny import END_TOKEN_ID

SEEDED = {"seed": 3, "max_tokens": 8}


def after(message):
    return {"messages": [*HELLO, {"role": "assistant", **message}, *HELLO]}


def as_json(**wrapper):
    return {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": wrapper}}


JSON_OBJECT = {"messages": HELLO, "response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (after({"content": None}), after({"content": ""})),
        (after({}), after({"content": ""})),
        (after({"content": None, "refusal": "No"}), after({"content": "No"})),
        (after({"content": [{"type": "refusal", "refusal": "No"}]}), after({"content": "No"})),
        (after({"content": "a", "name": "Al", "tool_calls": [], "reasoning_content": "hm"}), after({"content": "a"})),
        *(({"prompt": empty}, {"prompt": [END_TOKEN_ID]}) for empty in ("", None, [], [""])),
        ({"prompt": ["a", ""]}, {"prompt": ["a", [END_TOKEN_ID]]}),
        *(({"prompt": "a", "stop": blank}, {"prompt": "a"}) for blank in ("", [""], [])),
        ({"prompt": "a", "stop": ["", "e"]}, {"prompt": "a", "stop": "e"}),
        ({"prompt": "a", "n": 2.0, "best_of": 1, "temperature": 1.0}, {"prompt": "a", "n": 2}),
        ({"prompt": "a", "best_of": 0}, {"prompt": "a"}),
        (as_json(name="x"), JSON_OBJECT),
        (as_json(name="x", schema=None, strict=None, description="y"), JSON_OBJECT),
        ({"messages": HELLO, "reasoning_effort": "none"}, {"messages": HELLO}),
    ],
    ids=lambda body: json.dumps(body)[-60:],
)
def test_it_gets_the_answer_to_what_it_means(api, sent, meant):
    answers = [api.call(CHAT if "messages" in body else COMPLETIONS, SEEDED | body) for body in (sent, meant)]
    assert answers[0].status == 200, answers[0].text
    assert answers[0].json["choices"] == answers[1].json["choices"]


@pytest.fixture
def with_template(serve, tiny, tmp_path):
    def start(template):
        folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}|" + template)
        api = serve(folder)

        def prompt_of(**body):
            answer = api.call(CHAT, {"messages": HELLO, "max_tokens": 0} | body)
            if answer.status != 200:
                return answer.json["error"]["message"]
            return api.model.tokenizer.decode(api.steps.seen[-1][0].token_ids).partition("|")[2]

        run_plainly(api)
        return prompt_of

    return start


def test_a_name_reaches_a_template_that_reads_it(with_template):
    prompt_of = with_template("{{ messages[0].name | default('nobody') }}")
    assert (prompt_of(), prompt_of(messages=[HELLO[0] | {"name": "Al"}])) == ("nobody", "Al")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("a{% if enable_thinking is false %}-{% elif enable_thinking %}+{% endif %}", "a a- a+ a+ a+"),
        ("{{ reasoning_effort | default('medium') }}", "medium low low high high"),
        ("{{ reasoning_effort if reasoning_effort in ['none', 'high'] else 'a' }}", "a none high high high"),
        ("{{ reasoning_effort if reasoning_effort in ['low', 'max'] else 'a' }}", "a low low max max"),
        ("a<think>", " ".join(["a<think>"] * 5)),
    ],
)
def test_an_effort_takes_the_templates_nearest_setting(with_template, template, expected):
    prompt_of = with_template(template)
    assert [prompt_of(reasoning_effort=each) for each in (None, "none", "minimal", "high", "xhigh")] == expected.split()


def test_an_empty_prompt_needs_a_start_token(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert "prompt is empty" in serve(folder).call(COMPLETIONS, {"prompt": ""}).json["error"]["message"]
