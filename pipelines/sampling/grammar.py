"""The tokens that keep a text on its way to matching a grammar. Only this file imports llguidance."""

import functools
import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.sampling.lark import JSON_STYLE
from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.text.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise StillshapeError(
        f"Tools, response_format, choices and regex need llguidance. {install_hint('server')}."
    ) from None

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_GRAMMARS_KEPT = 16
# Errors quote the grammar that we wrote, which the user has never seen.
_OUR_OWN_TEXT = re.compile(r"<non-verbose/>|\d* *\|")
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_COMPILER_STACK_BYTES = 1 << 28  # reserved, and touched only as far as it is used
_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process


class Grammar:
    """One sequence's place in a grammar. `option` is what asked for it."""

    def __init__(
        self, matcher: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer, end_token_ids: list[int], option: str
    ) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._end_token_ids = end_token_ids
        self._option = option

    def forbid(self, logits: Floats) -> None:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        _check(self._matcher, self._option)
        allowed[self._end_token_ids] = self._matcher.is_accepting()  # an end token may also be ordinary text
        if not allowed[: len(logits)].any():
            raise GrammarError(f"{self._option} cannot be met: no token continues the text.", self._option)
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def allows(self, token_id: int) -> bool:
        return True

    def advance(self, token_id: int) -> None:
        if token_id not in self._end_token_ids:
            self._matcher.consume_token(token_id)
            _check(self._matcher, self._option)

    def accepts(self, runs: Sequence[str | int]) -> bool:
        """Whether these texts and token ids could come next."""
        token_ids = self._tokens(runs)
        return self._matcher.validate_tokens(token_ids) == len(token_ids)

    def after(self, runs: Sequence[str | int]) -> "Grammar":
        """A copy that has gone past them."""
        copy = Grammar(self._matcher.deep_copy(), self._tokenizer, self._end_token_ids, self._option)
        for token_id in self._tokens(runs):
            copy.advance(token_id)
        return copy

    def _tokens(self, runs: Sequence[str | int]) -> list[int]:
        lists = ([run] if isinstance(run, int) else self._tokenizer.greedy_tokenize(run) for run in runs)
        return [token_id for each in lists for token_id in each]


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: int, end_token_ids: list[int], marker_ids: Collection[int] = ()
    ) -> None:
        """`marker_ids` match only where a grammar names them, as special tokens do."""
        if not end_token_ids:
            raise StillshapeError("Constrained text needs a model that has an end-of-text token.")
        backend = tokenizer.require_backend()
        try:
            size = max(vocabulary, backend.get_vocab_size())
            content = _without_spelled_specials(backend.to_str(), {*end_token_ids, *marker_ids})
            self._tokenizer = llguidance.LLTokenizer(content, n_vocab=size, eos_token=end_token_ids[0])
        except ValueError as error:
            raise StillshapeError(f"Constrained text does not work with this model's tokenizer: {error}") from None
        self._end_token_ids = end_token_ids
        self._matcher_for = functools.lru_cache(_GRAMMARS_KEPT)(functools.partial(_compile_aside, self._tokenizer))

    def start(self, schema: Mapping[str, Any]) -> Grammar:
        return self._start(_from_schema, json.dumps(schema), "response_format")

    def start_lark(self, source: str, option: str) -> Grammar:
        return self._start(llguidance.LLMatcher.grammar_from_lark, source, option)

    def _start(self, read: Callable[[str], str], source: str, option: str) -> Grammar:
        matcher = self._matcher_for(read, source, option).deep_copy()
        return Grammar(matcher, self._tokenizer, self._end_token_ids, option)


def _without_spelled_specials(tokenizer_json: str, control_ids: Collection[int]) -> str:
    """llguidance tokenizes the text that a schema forces, which may spell a special token and must stay text.

    So those tokens get names that JSON cannot hold.
    """
    content = json.loads(tokenizer_json)
    names = {}
    for token in content["added_tokens"]:
        if token["special"] or token["id"] in control_ids:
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


def _compile_aside(
    tokenizer: llguidance.LLTokenizer, read: Callable[[str], str], source: str, option: str
) -> llguidance.LLMatcher:
    """The compiler recurses through a schema and its references, and overflowing a stack would end the process."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiling = pool.submit(_compile, tokenizer, read, source, option)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _from_schema(schema: str) -> str:
    return llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=JSON_STYLE)


def _compile(
    tokenizer: llguidance.LLTokenizer, read: Callable[[str], str], source: str, option: str
) -> llguidance.LLMatcher:
    try:
        grammar = read(source)
    except ValueError as error:
        raise GrammarError(f"{_subject(option)} cannot be read: {error}", option) from None
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # shows a schema that nothing satisfies
    _check(matcher, option)
    return matcher


def _check(matcher: llguidance.LLMatcher, option: str) -> None:
    if matcher.is_error():
        lines = (line.strip() for line in matcher.get_error().splitlines())
        said = (_PLACE.sub("", line) for line in lines if line.strip("^") and not _OUR_OWN_TEXT.match(line))
        reason = " ".join(line[:200] for line in said)[:800]
        reason = (
            "it is too large for the compiler" if "symbols.len()" in reason else reason.partition(" <backtrace>")[0]
        )
        raise GrammarError(f"{_subject(option)} cannot be enforced: {reason}", option)


def _subject(option: str) -> str:
    return f"{option} has a schema that" if option == "response_format" else option
