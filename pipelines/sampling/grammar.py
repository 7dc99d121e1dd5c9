"""Grammars, written in llguidance's dialect of Lark, and the tokens that they allow. Only this file imports it."""

import functools
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.text.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise StillshapeError(
        f"Tools, response_format, choices and regex need llguidance. {install_hint('server')}."
    ) from None

Run = str | int | re.Pattern[str]  # text, a token id, or any text of a pattern

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_GRAMMARS_KEPT = 16
# Errors quote the grammar that we wrote, which the user has never seen.
_OUR_OWN_TEXT = re.compile(r"<non-verbose/>|\d* *\|")
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_COMPILER_STACK_BYTES = 1 << 28  # reserved, and touched only as far as it is used
_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the whole process
# With free whitespace, small models write blank lines until they run out of tokens. A schema cannot loosen these.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_ESCAPED = {"/": r"\/", "\n": r"\n", "\r": r"\r", r"\d": "[0-9]"}  # the compiler's \d has the digits of every script


class Lark:
    """Methods return expressions, which rules are made of."""

    def __init__(self, runs_of: Callable[[str], Sequence[Run]] = lambda text: [text]) -> None:
        """`runs_of` says how a marker is spelled."""
        self.runs_of = runs_of
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """Matched as one regular expression, which is much the faster, and which may use & and ~."""
        return self._named("terminal", body)

    def marker(self, *spellings: str) -> str:
        """Any of these texts of a format, with its control tokens as tokens."""
        written = [" ".join(map(_expression, self.runs_of(text))) for text in spellings if text]
        return any_of(written) + "?" * ("" in spellings) if written else ""

    def json(self, schema: Mapping[str, Any], *, strict: bool = True) -> str:
        style = _JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": style}))

    def answer(self, options: GenerationOptions) -> str:
        if options.response_format is not None:
            return self.json(options.response_format)
        if options.choices is not None:
            return self.terminal(any_of(map(literal, options.choices)))
        assert options.regex is not None
        return self.terminal(regex(options.regex))

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name, body)
        return self._names[kind, body]


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    if re.sub(r"\\.", "", pattern, flags=re.DOTALL).endswith("\\"):
        raise StillshapeError("A regular expression ends in a lone backslash.", "regex")
    escaped = re.sub(r"\\.|[/\n\r]", _escape, pattern, flags=re.DOTALL)
    return f"/(?:{escaped})/"


def _expression(run: Run) -> str:
    return f"<[{run}]>" if isinstance(run, int) else literal(run) if isinstance(run, str) else regex(run.pattern)


def _escape(found: re.Match[str]) -> str:
    is_line_end = found[0][-1] in "\n\r"
    return _ESCAPED.get(found[0][-1] if is_line_end else found[0], found[0])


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
            raise StillshapeError(f"{self._option} cannot be met: no token continues the text.", self._option)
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
        self, tokenizer: Tokenizer, vocabulary: int, end_token_ids: list[int], marker_ids: Collection[int]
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

    def whole_text(self, options: GenerationOptions) -> Grammar:
        lark = Lark()
        return self.start(lark.source(lark.answer(options)), options.answer_option or "")

    def start(self, source: str, option: str) -> Grammar:
        matcher = self._matcher_for(source, option).deep_copy()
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


def _compile_aside(tokenizer: llguidance.LLTokenizer, source: str, option: str) -> llguidance.LLMatcher:
    """The compiler recurses through a schema and its references, and overflowing a stack would end the process."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiling = pool.submit(_compile, tokenizer, source, option)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _compile(tokenizer: llguidance.LLTokenizer, source: str, option: str) -> llguidance.LLMatcher:
    try:
        grammar = llguidance.LLMatcher.grammar_from_lark(source)
    except ValueError as error:
        raise StillshapeError(f"{_subject(option)} cannot be read: {error}", option) from None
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
        raise StillshapeError(f"{_subject(option)} cannot be enforced: {reason}", option)


def _subject(option: str) -> str:
    return f"{option} has a schema that" if option == "response_format" else option
