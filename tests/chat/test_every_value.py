"""Every value that a schema allows can be written, in every format, order and usual spelling, and comes back unchanged.

No model runs: the script's tokens are put to a request's own grammar and parser. jsonschema is the oracle.
"""

import functools
import json
import random
import re

import jsonschema
import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from tests.chat.schemas import TEXT, WHOLE
from tests.chat.templates import OWN_TEMPLATES
from tests.chat.test_families import OWN
from tests.support.scripted import calls_of, chat_checkpoint, object_of, tool

QUESTION = [{"role": "user", "content": "Go"}]
BITS = [
    *(
        "a",
        "b7",
        " ",
        "\n",
        "\t",
        "\r",
        "\x1e",
        "\x7f",
        "\0",
        "\\",
        '"',
        "'",
        "/",
        "ë",
        "終",
        "🦉",
        "\u2028",
        ",",
        ":",
        "=",
        "{",
        "]",
        ")",
    ),
    *(
        "<think>",
        "</tool_call>",
        "<|end|>",
        "<|im_end|>",
        "[ARGS]",
        "</parameter> ",
        "\n</function>\n",
        " </parameter>\n ",
        "\\u00e9",
    ),
]
LIMITED_TEXTS = [
    ({"pattern": r"^[\w ë🦉/\"\\]+$"}, ["Zoë 🦉", 'a/"\\']),
    ({"pattern": r"ë|^x"}, ["Zoë\n!", "x終"]),
    ({"pattern": r"(^|/)[^/\n]{2,3}$", "maxLength": 9}, ["é/終🦉", "\x1e\x7f"]),
    ({"pattern": r"(?i)^ab+\.$", "minLength": 4}, ["ABb."]),
    ({"format": "uri"}, ["https://a.b/c?d=e&f=%20#g"]),
    ({"format": "email"}, ["o'neil+x@a-b.example"]),
    ({"format": "date-time"}, ["0999-12-31T23:59:59.1234567891+05:30"]),
    ({"format": "date"}, ["2400-02-29"]),
    ({"format": "ipv6"}, ["::", "::1", "1::", "1:2::3:4", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6::8"]),
    ({"format": "duration"}, ["P1Y2DT3M", "P2W"]),
]


def text_of(chance):
    return "".join(chance.choices(BITS, k=chance.randint(0, 4)))


def number_of(chance):
    return chance.choice([0.5, -2.25, 1e-5, 3.7e-12, 1e21, -4.5e300, 123456.789, round(chance.uniform(-9, 9), 3)])


def case_of(chance, depth):
    """A schema, and a value that it allows."""
    kind = chance.choice(
        ["text", "text", "limited", "whole", "number", "word"]
        + ["list", "object", "union", "listed", "any"] * bool(depth)
    )
    if kind == "text":
        value = text_of(chance)
        return TEXT | chance.choice(
            [{}, {"maxLength": len(value) + chance.choice([0, 64, 2000])}, {"minLength": len(value)}]
        ), value
    if kind == "limited":
        limits, values = chance.choice(LIMITED_TEXTS)
        return TEXT | limits, chance.choice(values)
    if kind in ("whole", "number"):
        value = chance.choice([0, 7, -15, 10**20 + 5]) if kind == "whole" else number_of(chance)
        spread = chance.choice([0, abs(value) / 2 if kind == "number" else 3, 10**25])
        bounds = chance.sample([("minimum", value - spread), ("maximum", value + spread)], chance.randint(0, 2))
        steps = {"multipleOf": 5} if value in (0, -15) and not bounds and chance.random() < 0.5 else {}
        return {"type": "integer" if kind == "whole" else "number", **dict(bounds), **steps}, value
    if kind == "word":
        return chance.choice(
            [({"type": "boolean"}, False), ({"type": ["null", "boolean"]}, None), ({"const": True}, True)]
        )
    if kind == "list":
        cases = [case_of(chance, depth - 1) for _ in range(chance.randint(0, 3))]
        schemas = [schema for schema, _ in cases]
        items = (
            chance.choice([{"prefixItems": schemas, "items": False}, {"items": {"anyOf": schemas}}]) if cases else {}
        )
        return {"type": "array", **items, "minItems": len(cases)}, [value for _, value in cases]
    if kind == "object":
        return object_case(chance, depth - 1)
    schema, value = case_of(chance, depth - 1)
    if kind == "union":
        other = chance.choice(
            [
                {"type": "null"},
                TEXT,
                TEXT | {"maxLength": 3},
                WHOLE | {"minimum": 500},
                {"type": "array", "items": WHOLE},
            ]
        )
        return chance.choice([{"anyOf": [other, schema]}, {"anyOf": [schema, other]}, {"allOf": [schema, {}]}]), value
    return chance.choice([{"const": value}, {"enum": ["x", 3, value]}]) if kind == "listed" else {}, value


def object_case(chance, depth):
    cases = {
        chance.choice([text_of(chance), f"key{index}"]): case_of(chance, depth) for index in range(chance.randint(0, 4))
    }
    given = chance.sample(list(cases), chance.randint(len(cases) // 2, len(cases)))
    schema = object_of(given[::2], **{key: schema for key, (schema, _) in cases.items()})
    value = {key: cases[key][1] for key in given}
    if chance.random() < 0.4 and (key := "x_" + text_of(chance)) not in cases:
        rest, extra = case_of(chance, 0)
        by_pattern = {"patternProperties": {"^x_": rest}, "additionalProperties": False}
        schema |= chance.choice([{"additionalProperties": rest}, by_pattern])
        value = {key: extra, **value}
    return schema | chance.choice([{}, {}, {"minProperties": len(value), "maxProperties": len(value)}]), value


def as_json(value, chance, indents=(None, 2)):
    indent = chance.choice(indents)
    separators = None if indent else chance.choice([None, (",", ":")])
    text = json.dumps(value, ensure_ascii=chance.random() < 0.5, indent=indent, separators=separators)
    return text.replace("/", "\\/") if chance.random() < 0.3 else text


def as_gemma(value):
    """A string is a list, since its quotes are tokens and its text is not."""
    if isinstance(value, dict):
        members = [
            [*(as_gemma(key) if not re.fullmatch(r"[\wë][^\n:]*", key) else [key]), ":", *as_gemma(item), ","]
            for key, item in value.items()
        ]
        return ["{", *[piece for member in members for piece in member][:-1], "}"]
    if isinstance(value, list):
        return ["[", *[piece for item in value for piece in (*as_gemma(item), ",")][:-1], "]"]
    return [('<|"|>',), value, ('<|"|>',)] if isinstance(value, str) else [json.dumps(value)]


ELEMENTS = ("GLM", "ATEM")


def written(name, value, chance):
    """Pieces of text, and in tuples the tokens of the format."""
    if name == "Gemma":
        return [("<|tool_call>",), "call:f", *as_gemma(value), ("<tool_call|>",)]
    nested = chance.choice([repr, ascii, functools.partial(as_json, chance=chance)])
    if name == "Python list":
        pairs = (
            f"{key if re.fullmatch('[a-z][a-z0-9_]*', key) else repr(key)}={nested(item)}"
            for key, item in value.items()
        )
        return [("<|tool_call_start|>",), f"[f({', '.join(pairs)})]", ("<|tool_call_end|>",)]
    if name == "Qwen XML":
        tags = (
            f"<parameter={key}>\n{item if isinstance(item, str) else nested(item)}\n</parameter>\n"
            for key, item in value.items()
        )
        return [("<tool_call>",), f"\n<function=f>\n{''.join(tags)}</function>\n", ("</tool_call>",)]
    raw = (
        {key: item if isinstance(item, str) else nested(item) for key, item in value.items()}
        if name in ELEMENTS
        else {}
    )
    if name == "GLM":
        tags = ([("<arg_key>",), key, ("</arg_key>",), ("<arg_value>",), raw[key], ("</arg_value>",)] for key in raw)
        return [("<tool_call>",), "f", *(piece for each in tags for piece in each), ("</tool_call>",)]
    if name == "ATEM":
        tags = "".join(f'\n<atem:parameter name="{key}">{raw[key]}</atem:parameter>' for key in raw)
        return [
            " to=f",
            ("<|message|>",),
            f'<atem:function_calls>\n<atem:invoke name="f">{tags}\n</atem:invoke>\n</atem:function_calls>',
        ]
    text = as_json(value, chance)
    return {
        "Hermes JSON": [("<tool_call>",), f'\n{{"name": "f", "arguments": {text}}}\n', ("</tool_call>",)],
        "Harmony": [("<|channel|>",), "commentary to=functions.f", ("<|message|>",), text],
        "Llama JSON": [f'{{"name": "f", "parameters": {text}}}'],
        "Mistral": [("[TOOL_CALLS]",), "f", ("[ARGS]",), text],
    }[name]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def make(name):
        family = OWN[name]
        folder = chat_checkpoint(
            tmp_path_factory.mktemp("format"), OWN_TEMPLATES[name], family.added, family.special, family.ends
        )
        return TextGenerationPipeline(folder, precision="float32", num_threads=1)

    return make


def spoken(pipe, pieces, **keywords):
    """The message, if each token is allowed. In text, an added token is that token unless it is special or a marker."""
    tokenizer = pipe.tokenizer
    (request,) = pipe._prepare(QUESTION, keywords)
    grammar, output, token_ids = request.sampler._grammar, request.output, []
    for piece in pieces:
        for token_id in tokenizer.encode(piece[0] if isinstance(piece, tuple) else piece):
            name = tokenizer.token_name(token_id)
            is_spelled = isinstance(piece, str) and (tokenizer.is_special(token_id) or name == "</tool_call>")
            token_ids += (
                [each for character in name for each in tokenizer.encode(character)] if is_spelled else [token_id]
            )
    for index, token_id in enumerate([*token_ids, *tokenizer.named_token("eos_token")]):
        if not grammar.allows(token_id):
            return f"refused after {tokenizer.decode(token_ids[:index])!r}"
        grammar.advance(token_id)
        output.push(token_id, is_end_token=index == len(token_ids), last=index == len(token_ids))
    return output.message()


def is_beyond_tags(schema, value):
    """What raw text between tags cannot say: the manual lists these."""
    for key, item in value.items():
        if ">" in key or ("\n" in key and key not in schema["properties"]):
            return True
        member = schema["properties"].get(key, TEXT)
        if isinstance(item, str) and "\n</parameter>" in item:
            return True
        if isinstance(item, str) and "type" not in member and item.startswith(("{", "[")):
            return True
    return any(">" in key for key in schema["properties"])


def check(pipe, name, seeds):
    for seed in seeds:
        schema, value = object_case(chance := random.Random(seed), 2)
        jsonschema.validate(value, schema)
        if name in ("Qwen XML", *ELEMENTS) and is_beyond_tags(schema, value):
            continue
        pieces = written(name, value, chance)
        message = spoken(pipe, pieces, tools=[tool("f", schema, strict=True)])
        assert isinstance(message, dict), (seed, message, pieces, schema)
        assert json.dumps(calls_of(message)) == json.dumps([("f", value)]), (seed, pieces, schema)


FORMATS = ["Hermes JSON", "Qwen XML", "Gemma", "Python list", "Harmony", "Llama JSON", "Mistral", *ELEMENTS]


@pytest.mark.parametrize("name", FORMATS)
def test_every_value_comes_back_from_a_call(load, name):
    start = 1000 * FORMATS.index(name)
    check(load(name), name, range(start, start + (80 if name in FORMATS[:4] else 40 if name in ELEMENTS else 15)))


@pytest.mark.full
@pytest.mark.parametrize("name", [*FORMATS[:4], *ELEMENTS])
def test_many_more_values(load, name):
    check(load(name), name, range(10_000, 12_000))


def as_answer(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_every_value_comes_back_as_an_answer(load):
    for seed in range(100):
        schema, value = case_of(chance := random.Random(seed), 3)
        text = as_json(value, chance, [None])
        assert spoken(load("Hermes JSON"), [text], **as_answer(schema)) == {"role": "assistant", "content": text}, (
            seed,
            schema,
        )


def test_no_other_value_can_be_written(load):
    refused = 0
    for seed in range(400):
        (schema, _), (_, value) = (case_of(random.Random(each), 1) for each in (seed // 8, seed))
        is_valid = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(value)
        if not is_valid:
            assert isinstance(spoken(load("Hermes JSON"), [json.dumps(value)], **as_answer(schema)), str), (
                schema,
                value,
            )
            refused += 1
    assert refused > 200


NUMBERS = [0, 1, 9, 10, 99, 100, 0.05, 0.5, 0.55, 2.5, 10.01, 1e-7, 3e-7, 1.5e16, 1e21, 1.7976931348623157e308]


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_can_be_written_exactly_when_it_is_within_its_bounds(load, kind):
    chance, values = random.Random(0), sorted({*NUMBERS, *(-each for each in NUMBERS)})
    for _ in range(25):
        low, high = sorted(chance.sample(values, 2))
        schema = {
            "type": kind,
            chance.choice(["minimum", "exclusiveMinimum"]): low,
            chance.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema, check = {"anyOf": [schema, {"type": "null"}]}, jsonschema.Draft202012Validator(schema).is_valid
        for value in {low, high, *chance.sample(values, 6)}:
            spellings = (
                [repr(value)] if isinstance(value, int) else [] if kind == "integer" else [repr(value), f"{value:.16E}"]
            )
            for text in [*spellings, *([f"{value:.2f}0"] if kind == "number" and 0.01 < abs(value) < 101 else [])]:
                is_exact = text == repr(value) or value not in (low, high) or "E" not in text
                assert not is_exact or isinstance(
                    spoken(load("Hermes JSON"), [text], **as_answer(schema)), dict
                ) == check(value), (schema, text)


@pytest.mark.parametrize("name", [*FORMATS[:4], *ELEMENTS])
def test_many_members_in_any_order(load, name):
    keys = [f"k{index}" for index in range(70)]
    schema = object_of(keys[:45], **dict.fromkeys(keys, WHOLE))
    order = [*keys[:44:-1], *keys[40:45], *keys[39::-1]]  # required ones past the fortieth keep their order
    for given, is_whole in (order, True), (order[:-1], False), (order[:25] + order[26:], False):
        pieces = written(name, dict.fromkeys(given, 1), random.Random(0))
        assert isinstance(spoken(load(name), pieces, tools=[tool("f", schema)]), dict) == is_whole


def test_a_member_is_never_written_twice(load):
    schema = object_of([], a=WHOLE, ë=WHOLE)
    for text in '{"a": 1, "a": 2}', '{"ë": 1, "\\u00eb": 2}', '{"a": 1, "\\u0061": 2}':
        assert isinstance(spoken(load("Hermes JSON"), [text], **as_answer(schema)), str)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": ["string", "integer"]}, "042", "042"),
        ({"type": ["string", "integer"]}, "1.0", "1.0"),
        ({"anyOf": [TEXT, WHOLE | {"minimum": 500}]}, "42", "42"),
        ({"anyOf": [TEXT | {"format": "date"}, WHOLE | {"minimum": 1}]}, "2024-01-02", "2024-01-02"),
        ({"anyOf": [TEXT | {"minLength": 9}, {"type": "boolean"}]}, "True", True),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "[ -f a ] && b", "[ -f a ] && b"),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "[1]", "[1]"),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, "['a']", ["a"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, "NaN", "NaN"),
    ],
)
def test_between_tags_the_schema_tells_a_string_from_another_value(load, schema, text, value):
    message = spoken(
        load("Qwen XML"), written("Qwen XML", {"v": text}, random.Random(0)), tools=[tool("f", object_of(v=schema))]
    )
    assert calls_of(message) == [("f", {"v": value})]


@pytest.mark.parametrize("text", ["<think>", "a</think>", "<tool_call>x", "\x7f", " a\n", "<|im_end|>"])
@pytest.mark.parametrize("name", ["Hermes JSON", "Llama JSON"])
def test_an_answer_may_hold_any_token(load, name, text):
    pipe = load(name)
    for bound, expected in (
        ({"choices": [text, "no"]}, text),
        ({"regex": text.replace("|", r"\|")}, text),
        (as_answer({"const": text}), json.dumps(text)),
    ):
        assert spoken(pipe, [expected], **bound)["content"] == expected
        if "regex" in bound or name == "Llama JSON":  # left to itself, the model has no other choice either
            message = (
                pipe.chat(QUESTION, reasoning_effort="none", reasoning_budget=0, max_new_tokens=99, **bound)
                .generations[0]
                .message
            )
            assert "choices" in bound or message["content"] == expected or json.loads(message["content"]) == text


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        (r"^\p{L}+$", "Zoë終", "Zo3"),
        (r"^[\p{Script=Greek}\d]+$", "Ω1", "O1"),
        (r"^(?<a>\u{1F989})\P{Lu}$", "🦉a", "🦉A"),
    ],
)
def test_patterns_in_ecmas_dialect(load, pattern, allowed, refused):
    for text in allowed, refused:
        message = spoken(load("Hermes JSON"), [json.dumps(text)], **as_answer(TEXT | {"pattern": pattern}))
        assert isinstance(message, dict) == (text == allowed)


BEYOND = [
    {"uniqueItems": True},
    {"not": {}},
    {"pattern": "^(?!a)"},
    {"pattern": "("},
    {"$ref": "#/no"},
    {"type": 3},
    {"required": True},
]
BEYOND += [
    {"oneOf": [TEXT, TEXT]},
    {"type": "string", "minLength": 2, "maxLength": 1},
    {"type": "number", "multipleOf": 1e-300},
]


@pytest.mark.parametrize("name", FORMATS[:2])
@pytest.mark.parametrize("beyond", BEYOND, ids=json.dumps)
def test_what_cannot_be_enforced_refuses_only_a_strict_tool(load, name, beyond):
    schema, value = object_of(v=beyond), {"v": "b"}
    assert calls_of(spoken(load(name), written(name, value, random.Random(0)), tools=[tool("f", schema)])) == [
        ("f", value)
    ]
    with pytest.raises(StillshapeError, match=r"'f' has a schema that cannot be enforced.*strict"):
        load(name).chat(QUESTION, tools=[tool("g"), tool("f", schema, strict=True)])
