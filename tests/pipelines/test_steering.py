"""Penalties, biases, prompt logprobs and structured output in the Python API."""

import itertools
import json
import subprocess
import sys
from collections import Counter

import jsonschema
import numpy as np
import pytest
import torch

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.options import MOST_SCHEMA_DEPTH
from tests.support.tiny import END_TOKEN, END_TOKEN_ID, random_ids, reference_logits

SHORT_TEXT = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {"enum": ["red", "🦉", None, 1.5]},
    {"type": "array", "items": {"const": "again"}, "minItems": 9, "maxItems": 12},
    {"const": f"a{END_TOKEN}b"},
    {"type": "object", "properties": {END_TOKEN: {"enum": [END_TOKEN]}}, "required": [END_TOKEN], "maxProperties": 1},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]{3}$"},
    {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/text"}, "b": {"type": "integer", "minimum": -3, "maximum": 40}},
        "required": ["a", "b"],
        "additionalProperties": False,
        "$defs": {"text": {"anyOf": [SHORT_TEXT, {"type": "boolean"}]}},
    },
    {"type": "array", "items": SHORT_TEXT, "minItems": 2, "maxItems": 3, "x-guidance": {"item_separator": ";"}},
]


@pytest.fixture(scope="module")
def pipe(tiny):
    with TextGenerationPipeline(tiny("llama").folder, precision="float32", num_threads=1) as pipeline:
        yield pipeline


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (2, 0), (0, 0.4), (-1, 0.5)])
def test_penalties_and_biases_follow_openais_formula(pipe, tiny, presence, frequency):
    prompt, biases, new = [5, 6, 5], {5: 7.0, 6: 6.0, END_TOKEN_ID: -100}, []
    for _ in range(30):
        logits = reference_logits(tiny("llama").model, prompt + new)[-1]
        logits[list(biases)] += list(biases.values())
        for token, count in Counter(new).items():
            logits[token] -= presence + count * frequency
        new.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": biases}
    assert pipe(prompt, max_new_tokens=30, **options).generations[0].token_ids == new


def test_prompt_logprobs_in_a_batch(pipe, tiny):
    prompts = [random_ids(length, length) for length in (1, 2, 33, 150)]
    scored = pipe(prompts, max_new_tokens=5, prompt_logprobs=1).generations
    for prompt, generation, plain in zip(prompts, scored, pipe(prompts, max_new_tokens=5).generations, strict=True):
        expected = torch.tensor(reference_logits(tiny("llama").model, prompt)).log_softmax(-1)[:-1].numpy()
        found = [entry.logprob for entry in generation.prompt_logprobs]
        np.testing.assert_allclose(found, expected[np.arange(len(expected)), prompt[1:]], atol=2e-3)
        assert [next(iter(entry.top)) for entry in generation.prompt_logprobs] == expected.argmax(-1).tolist()
        assert (generation.token_ids, plain.prompt_logprobs) == (plain.token_ids, None)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_weights_still_meet_the_schema_with_or_without_drafts(pipe, schema):
    prompts = ['["again","again","again","again"]', '{"a":true,"b":1} {"a":', "x"]
    for seed in range(4):
        options = formatted(schema) | ({"deterministic": False, "seed": seed} if seed else {})
        drafted = pipe(prompts, **options).generations
        for prompt, generation in zip(prompts, drafted, strict=True):
            assert generation.finish_reason == "stop"
            jsonschema.validate(json.loads(generation.text), schema)
            assert generation.token_ids == pipe(prompt, speculate=False, **options).generations[0].token_ids


def test_drafts_are_accepted_under_a_schema(pipe, monkeypatch):
    steps, counter = pipe._loop.engines[0].step, itertools.count()
    monkeypatch.setattr(pipe._loop.engines[0], "step", lambda segments: (next(counter), steps(segments))[1])
    generation = pipe("x", **formatted(SCHEMAS[1])).generations[0]
    assert next(counter) < len(generation.token_ids)


def test_a_json_object(pipe):
    closers = {token: 8 for character in '"}:1' for token in pipe.tokenizer.encode(character)}
    for seed in range(5):
        options = {"response_format": {"type": "json_object"}, "logit_bias": closers, "seed": seed}
        assert isinstance(json.loads("".join(t.text for t in pipe.stream("x", deterministic=False, **options))), dict)


def chain(length, link):
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


CIRCULAR = {}
CIRCULAR["items"] = CIRCULAR


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"logit_bias": [1]}, "dict of token id"),
        ({"logit_bias": {-1: 1}}, "at least 0"),
        ({"logit_bias": {1: float("nan")}}, "-100 to 100"),
        ({"frequency_penalty": 3}, "-2 to 2"),
        ({"response_format": "json"}, "must be a dict"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "'schema'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "Choose from: schema"),
        ({"response_format": {"type": "json_schema"}}, "needs its schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"pattern": "^(?!a)b$"}}}},
            r"\^\(\?!a\)b\$', which looks around",
        ),
        ({"response_format": {"type": "json_object"}, "num_tokens_to_generate": 4}, "exact"),
        (formatted(CIRCULAR), "not JSON"),
        (formatted({"enum": list(range(20_000))}), "bytes"),
        (formatted({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be"),
        (formatted({"$ref": "other.json"}), "cannot be"),
        (formatted({"not": {"type": "null"}, "x-guidance": {"lenient": True}}), "not"),
    ],
)
def test_refusals(pipe, options, reason):
    with pytest.raises(StillshapeError, match=reason):
        pipe("x", **options)


@pytest.mark.slow
def test_the_deepest_schemas_allowed_do_not_overflow_the_compilers_stack(tiny):
    """In a process and a thread of its own, as the server compiles them: an overflow would end the process."""

    def nested(keyword, wrap):
        def link(inner):
            for _ in range(min(MOST_SCHEMA_DEPTH // 2 - 2, 14)):
                inner = {keyword: wrap(inner)}
            return inner

        return link

    links = [dict, nested("items", dict), nested("allOf", lambda s: [s]), nested("anyOf", lambda s: [s])]
    schemas = [chain(length, link) for link in links for length in (1500, 100)]
    schemas += [
        {"type": "string", "pattern": "(" * 9000 + ")" * 9000},
        {"type": "string", "pattern": "^" + "a?" * 9000},
    ]
    schemas += [{"type": "object", "properties": {f"{index:x}": {} for index in range(6000)}}]
    program = f"""
import concurrent.futures, json, sys, stillshape
pipe = stillshape.TextGenerationPipeline({str(tiny("llama").folder)!r}, num_threads=1)
assert pipe("x", max_new_tokens=1) and "llguidance" not in sys.modules
for options in json.load(sys.stdin):
    error = concurrent.futures.ThreadPoolExecutor().submit(pipe, "x", max_new_tokens=3, **options).exception()
    assert isinstance(error, stillshape.StillshapeError | None), error
    print(str(error)[:99], flush=True)
"""
    given = json.dumps([formatted(schema) for schema in schemas])
    done = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
