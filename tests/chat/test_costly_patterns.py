"""Patterns that wear out the lexer: they are met all the same, and leave nothing behind for others."""

import gc
import itertools

import llguidance
import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.sampling import grammar
from tests.support.scripted import chat_checkpoint, saying

WORDS = r"(\w+\s?){1,200}"
SCRIPT = "an old owl, on the sand, counts one, two, and then some more of them " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("costly"))


def bound_by(pattern, as_schema):
    schema = {"type": "string", "pattern": f"^{pattern}$"}
    return (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        if as_schema
        else {"regex": pattern}
    )


@pytest.mark.parametrize("as_schema", [False, True])
@pytest.mark.parametrize("mask_fuel", [1, 3000, 30_000])
def test_a_mask_that_runs_out_of_fuel_changes_no_answer(folder, monkeypatch, as_schema, mask_fuel):
    """A real vocabulary does to the usual allowance what ours does to these. The script's commas call for masks."""

    def answers():
        with TextGenerationPipeline(folder) as pipe, saying(pipe.tokenizer, '"' * as_schema + SCRIPT):
            options = bound_by(WORDS, as_schema) | {"max_new_tokens": 90}
            return [each.text for _ in range(2) for each in pipe(["a", "b", "c"], **options).generations]

    expected, limits, compiled, start_of = answers(), llguidance.LLParserLimits, [], grammar._start_of
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(**given, step_lexer_fuel=mask_fuel))
    monkeypatch.setattr(grammar, "_start_of", lambda *given: compiled.append(given) or start_of(*given))
    assert answers() == expected and len(compiled) > 1
    assert all(len(text) > 80 and "," not in text for text in expected)


def test_a_long_forced_text_is_not_tokenized_ahead(folder):
    """If it were, the mask would hold only the token that the whole text begins with."""
    with TextGenerationPipeline(folder) as pipe:
        whole, letter, other = (pipe.tokenizer.encode(text, add_special_tokens=False)[0] for text in ("an", "a", "x"))
        bias = {other: 100, letter: 50}  # the first is refused, so a mask is made
        (generation,) = pipe("a", regex="(an ){8000}", max_new_tokens=1, logit_bias=bias).generations
    assert generation.token_ids == [letter] != [whole]


def test_a_refused_grammar_keeps_no_matcher(folder, monkeypatch):
    made, matcher = itertools.count(), llguidance.LLMatcher
    alive = set()

    class Counted:
        grammar_from_lark = matcher.grammar_from_lark

        def __init__(self, *given, **named):
            self.inner, self.number = matcher(*given, **named), next(made)
            alive.add(self.number)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __del__(self):
            alive.remove(self.number)

    monkeypatch.setattr(llguidance, "LLMatcher", Counted)
    monkeypatch.setattr(grammar, "_FUEL", 20_000)
    shape = {"type": "object", "patternProperties": {"^(a{1000}){1000}$": {}}, "additionalProperties": False}
    gc.disable()
    try:
        with TextGenerationPipeline(folder) as pipe, pytest.raises(StillshapeError, match="cannot be enforced") as kept:
            pipe("a", response_format={"type": "json_schema", "json_schema": {"schema": shape}})
        assert kept.traceback and next(made) and not alive
    finally:
        gc.enable()
