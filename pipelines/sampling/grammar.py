"""Structured output: the tokens that keep a text on its way to valid JSON. Only this file imports llguidance."""

import functools
import json
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.text.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise StillshapeError(f"response_format needs llguidance. {install_hint('server')}.") from None

# With free whitespace, small models write blank lines until they run out of tokens. A schema cannot loosen these.
_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_SCHEMAS_KEPT = 8
_COMPILER_STACK_BYTES = 1 << 28  # reserved, and touched only as far as it is used
_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process


class Grammar:
    """One sequence's place in a schema. It sees only tokens that were chosen, so drafts cannot upset it."""

    def __init__(self, matcher: llguidance.LLMatcher, end_token_ids: list[int]) -> None:
        self._matcher = matcher
        self._end_token_ids = end_token_ids

    def forbid(self, logits: Floats) -> None:
        """Set to minus infinity each token that cannot come next."""
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        _check(self._matcher)
        allowed[self._end_token_ids] = self._matcher.is_accepting()  # an end token may also be ordinary text
        if not allowed[: len(logits)].any():
            raise GrammarError("response_format cannot be met: no token continues the text.")
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def advance(self, token_id: int) -> None:
        if token_id not in self._end_token_ids:
            self._matcher.consume_token(token_id)
            _check(self._matcher)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_token_ids: list[int]) -> None:
        if not end_token_ids:
            raise StillshapeError("response_format needs a model that has an end-of-text token.")
        backend = tokenizer.require_backend()
        try:
            size = max(vocabulary, backend.get_vocab_size())
            indexed = llguidance.LLTokenizer(
                _without_spelled_specials(backend.to_str(), end_token_ids), n_vocab=size, eos_token=end_token_ids[0]
            )
        except ValueError as error:
            raise StillshapeError(f"response_format does not work with this model's tokenizer: {error}") from None
        self._end_token_ids = end_token_ids
        self._matcher_for = functools.lru_cache(_SCHEMAS_KEPT)(functools.partial(_compile_aside, indexed))

    def start(self, schema: Mapping[str, Any]) -> Grammar:
        return Grammar(self._matcher_for(json.dumps(schema)).deep_copy(), self._end_token_ids)


def _without_spelled_specials(tokenizer_json: str, end_token_ids: list[int]) -> str:
    """llguidance tokenizes the text that a schema forces, which may spell a special token and must stay text.

    So those tokens get names that JSON cannot hold.
    """
    content = json.loads(tokenizer_json)
    names = {}
    for token in content["added_tokens"]:
        if token["special"] or token["id"] in end_token_ids:
            names[token["content"]] = f"\x01{token['content']}"
            token |= {"content": names[token["content"]], "special": True}
    model = content["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(name, name): token_id for name, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(name, name), score] for name, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
    return json.dumps(content | {"post_processor": None})


def _compile_aside(tokenizer: llguidance.LLTokenizer, schema: str) -> llguidance.LLMatcher:
    """The compiler recurses through a schema and its references, and overflowing a stack would end the process."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiling = pool.submit(_compile, tokenizer, schema)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _compile(tokenizer: llguidance.LLTokenizer, schema: str) -> llguidance.LLMatcher:
    try:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_STYLE)
    except ValueError as error:
        raise GrammarError(f"response_format has a schema that cannot be read: {error}") from None
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # shows a schema that nothing satisfies
    _check(matcher)
    return matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        lines = (line.strip() for line in matcher.get_error().splitlines())
        reason = " ".join(line[:200] for line in lines if line.strip("^") and line != "<non-verbose/>")[:800]
        raise GrammarError(f"response_format has a schema that cannot be enforced: {reason}")
