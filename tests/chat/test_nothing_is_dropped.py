"""Whatever a request says reaches the model, or is refused by name, whatever its template has a place for."""

import random

import pytest

from stillshape import StillshapeError
from stillshape.pipelines.chat.request import read_chat
from tests.chat.schemas import TEXT, WHOLE, Booking
from tests.chat.templates import OWN_TEMPLATES
from tests.chat.test_families import PUBLISHED, Family, call, load  # noqa: F401
from tests.support.scripted import object_of, tool

# ruff: noqa: F811  (the fixture)
NARROW = [name for name in OWN_TEMPLATES if name.startswith("narrow")]
NAMES = [*NARROW, *PUBLISHED]


def prompt_of(pipe, messages, **keywords):
    return pipe.tokenizer.renderer.render(read_chat(messages, keywords)).text


def open_model(load, name):
    return load(name, PUBLISHED.get(name, Family("")))[0]


def agent_turns(chance):
    """As an agent's conversation grows: each list is what one request adds."""
    said = (f"said{index}." for index in range(99))

    def some(*roles):
        return [{"role": chance.choice(roles), "content": next(said)} for _ in range(chance.randint(0, 2))]

    yield [*some("system", "developer"), {"role": "user", "content": next(said)}, *some("system", "user")]
    for index in range(1, 4):
        if chance.random() < 0.7:
            turn = {
                "role": "assistant",
                "content": chance.choice(["", next(said)]),
                "tool_calls": [call(index, "f", {})],
            }
            result = {"role": "tool", "tool_call_id": f"abcdefgh{index}", "content": next(said)}
            yield [turn, result, *some("system", "developer", "user")]
        else:
            yield [
                {"role": "assistant", "content": next(said)},
                *some("system"),
                {"role": "user", "content": next(said)},
            ]


@pytest.mark.parametrize("name", NAMES)
def test_every_message_of_an_agent_arrives_in_its_place(load, name):
    pipe = open_model(load, name)
    for seed in range(12):
        messages = []
        for added in agent_turns(random.Random(seed)):
            text = prompt_of(pipe, messages := messages + added, tools=[tool("f")])
            is_forgotten = "gpt-oss" in name  # as reasoning is, once a final answer has followed
            said = [
                each["content"] for each in messages if each["content"] and not (is_forgotten and "tool_calls" in each)
            ]
            assert all(text.count(each) == 1 for each in said), (seed, text)
            first = [each["role"] for each in messages].index(
                "user"
            )  # some write the system's later, and a call's text too
            turns = [each["content"] for each in messages[first:] if each["content"] and "tool_calls" not in each]
            assert turns == sorted(turns, key=text.index), (seed, text)


@pytest.mark.parametrize(
    "name", [*NARROW, "Qwen3.5-4B", "mistralai-Ministral-3-14B-Reasoning-2512", "openai-gpt-oss-120b"]
)
def test_a_later_system_message_spoils_no_prefix(load, name):
    pipe, reminder = open_model(load, name), {"role": "system", "content": "Remember"}
    messages = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Go"}, reminder]
    for index in range(1, 4):
        before = prompt_of(pipe, messages, tools=[tool("f")])
        result = {"role": "tool", "tool_call_id": f"abcdefgh{index}", "content": "Done"}
        messages += [{"role": "assistant", "tool_calls": [call(index, "f", {})]}, result, reminder]
        assert prompt_of(pipe, messages, tools=[tool("f")]).startswith(before[: before.rindex("Remember") + 8])


def test_a_carried_message_is_guarded_as_its_new_neighbour_is(load):
    tokenizer = load("narrow roles", Family("", ("<tool_call>", "</tool_call>")))[0].tokenizer
    chat = [{"role": "user", "content": "a"}, {"role": "system", "content": "<tool_call>"}]
    assert tokenizer.encode("<tool_call>")[0] not in tokenizer.encode_chat(chat)


def test_a_message_with_no_place_is_refused_by_name(load):
    with pytest.raises(StillshapeError, match="no place for the 'narrator' message 'Meanwhile'"):
        open_model(load, "narrow roles").chat(
            [{"role": "user", "content": "a"}, {"role": "narrator", "content": "Meanwhile"}]
        )


RICH = object_of(
    ["path"],
    path=TEXT | {"description": "Said1", "pattern": "^Said2", "maxLength": 7301, "default": "Said3"},
    count=WHOLE | {"minimum": 7302, "enum": [7303, 7304]},
    edits={
        "type": "array",
        "minItems": 7305,
        "items": object_of(Said4=TEXT | {"description": "Said5", "enum": ["Said6"]}),
    },
    either={"anyOf": [TEXT | {"description": "Said7"}, {"$ref": "#/$defs/Said8"}]},
    maybe={"type": ["string", "null"], "title": "Said9"},
) | {"$defs": {"Said8": object_of(Said10={})}, "description": "Said11"}


@pytest.mark.parametrize("name", NAMES)
def test_every_part_of_a_schema_arrives(load, name):
    pipe, question = open_model(load, name), [{"role": "user", "content": "Go"}]
    text = prompt_of(pipe, question, tools=[tool("f", RICH), tool("g", Booking.model_json_schema())])
    wanted = [*(f"Said{index}" for index in range(1, 12)), *map(str, range(7301, 7306)), "lives", "kelvin"]
    assert [each for each in wanted if each not in text] == []
    plain = prompt_of(pipe, question, tools=[tool("f", object_of(path=TEXT | {"description": "A path"}))])
    assert ("More of" in plain) == (name == "narrow tools")
