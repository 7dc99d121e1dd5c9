"""Grammars, written in llguidance's dialect of Lark, and the tokens that they allow. Only this file imports it."""

import copy
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.first_use import BEFORE_FORK
from stillshape.pipelines.text.tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise StillshapeError(
        f"Tools, response_format, choices and regex need llguidance. {install_hint('server')}."
    ) from None

Run = str | int | re.Pattern[str]  # text, a token id, or any text of a pattern

# Fuel is the lexer's work, at 20 to 100 ns a unit. Each mask starts afresh with llguidance's own allowance.
_FUEL, _FUEL_WITHOUT_MASKS = 8_000_000, 64_000_000
_LEXERS_WITH_MASKS = 2
_MOST_MARKERS_IN_A_ROW = 8
# Forced text would be worked out and tokenized whole at every step, however long it is.
_HEADER = '%llguidance {"no_forcing": true}'
_TRIED_WITHOUT_A_MASK = 256  # of the likeliest tokens
# Errors quote the grammar that we wrote, which the user has never seen.
_OUR_OWN_TEXT = re.compile(r"<non-verbose/>|\d* *\|")
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_COMPILER_STACK_BYTES = 1 << 28  # reserved, and touched only as far as it is used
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
        return "\n".join([_HEADER, f"start: {start}", *self._lines])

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

    def shortest(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._named("lazy", body)

    def up_to(self, text: str, *endings: str) -> str:
        """Such text, and the first of these markers after it."""
        options = []
        for first, *rest in map(self.runs_of, endings):
            own = (
                self.shortest(f"{text} {literal(first)}")
                if isinstance(first, str)
                else f"{self.terminal(text)} {_expression(first)}"
            )
            options.append(" ".join([own, *map(_expression, rest)]))
        return any_of(options)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}}))

    @property
    def size(self) -> int:
        return self._count

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
        return self._names[kind, body]


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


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


class Vocabulary(NamedTuple):
    matched: llguidance.LLTokenizer
    end_ids: list[int]
    marker_ids: Collection[int]
    smallest: list[int]  # the tokens of one byte and then the markers, by which any text can go on
    silent: set[int]  # those that no text has. llguidance would take some of them anywhere, as no bytes at all
    added_texts: Mapping[int, str]  # of added tokens that are not special. llguidance may know one only by its id


class Grammar:
    """One sequence's place in a grammar. `option` is what asked for it.

    Asking about one token is cheap, and a model mostly chooses well, so a mask is made only when it has not.

    Copies share one lexer, and it refuses all text once its fuel is gone, which a mask can bring about. A sequence
    that meets this compiles a lexer of its own, and if that ends too, one of which it asks no masks.
    """

    def __init__(self, source: str, vocabulary: Vocabulary, option: str) -> None:
        self._source, self._vocabulary, self._option = source, vocabulary, option
        self._taken: list[int] = []
        self._lexers_lost = 0
        self._compile()

    def allows(self, token_id: int) -> bool:
        if token_id in self._vocabulary.end_ids:  # it may also be ordinary text
            return self._may_end()
        return self._accepts([token_id]) or self.takes_as_text(token_id)

    def takes_as_text(self, token_id: int) -> bool:
        """A model writes <think> in a string as it writes it anywhere: as that one token."""
        text = self._vocabulary.added_texts.get(token_id)
        return text is not None and not self._accepts([token_id]) and self.accepts([text])

    def forbid(self, logits: Floats) -> None:
        allowed = self._mask()
        if allowed is None:
            allowed = np.zeros(len(logits), np.uint8)
            likeliest = np.argsort(-logits)[:_TRIED_WITHOUT_A_MASK].tolist()
            allowed[[each for each in {*likeliest, *self._vocabulary.smallest} if self.allows(each)]] = 1
        allowed[self._vocabulary.end_ids] = self._may_end()
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)
        if logits.max() == -np.inf:
            raise StillshapeError(f"{self._option} cannot be met: no token continues the text.", self._option)

    def advance(self, token_id: int) -> None:
        if token_id not in self._vocabulary.end_ids:
            self._consume(
                self._tokens([self._vocabulary.added_texts[token_id]]) if self.takes_as_text(token_id) else [token_id]
            )

    def accepts(self, runs: Sequence[str | int], *, whole: bool = False) -> bool:
        """Whether these texts and token ids could come next, or could be all that comes."""
        return self._accepts(self._tokens(runs)) and (not whole or self.after(runs)._may_end())

    def after(self, runs: Sequence[str | int]) -> "Grammar":
        """A copy that has gone past them."""
        if self._has_lost_lexer():
            self._compile()
        further = copy.copy(self)
        further._matcher, further._taken = self._matcher.deep_copy(), [*self._taken]
        further._consume(self._tokens(runs))
        return further

    def _may_end(self) -> bool:
        return self._matcher.is_accepting() or (self._has_replaced_lexer() and self._may_end())

    def _accepts(self, token_ids: list[int]) -> bool:
        if not self._vocabulary.silent.isdisjoint(token_ids):
            return False
        is_accepted = self._matcher.validate_tokens(token_ids) == len(token_ids)
        return is_accepted or (self._has_replaced_lexer() and self._accepts(token_ids))

    def _consume(self, token_ids: list[int]) -> None:
        while token_ids and not self._matcher.consume_tokens(token_ids) and self._has_replaced_lexer():
            pass
        self._taken += token_ids

    def _mask(self) -> Array | None:
        while self._lexers_lost < _LEXERS_WITH_MASKS:
            with BEFORE_FORK:  # it locks the shared lexer, and lets other threads run
                bits = self._matcher.compute_bitmask()
            if not self._matcher.is_error():
                return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
            self._lexers_lost += 1
            self._compile()
        return None

    def _has_lost_lexer(self) -> bool:
        return self._start.validate_tokens(self._opening) < len(self._opening)

    def _has_replaced_lexer(self) -> bool:
        """Asked when the matcher has said no. Any other failure of it is raised."""
        if not self._has_lost_lexer():
            if self._matcher.is_error():
                raise _refusal(self._matcher.get_error(), self._option)
            return False
        if self._lexers_lost >= _LEXERS_WITH_MASKS:
            raise _refusal("a pattern can match the text so far in too many ways", self._option)
        self._lexers_lost += 1
        self._compile()
        return True

    def _compile(self) -> None:
        """The compiler recurses through a grammar, and overflowing a stack would end the process."""
        fuel = _FUEL if self._lexers_lost < _LEXERS_WITH_MASKS else _FUEL_WITHOUT_MASKS
        with ThreadPoolExecutor(1) as pool:
            with BEFORE_FORK:  # the size is a setting of the whole process
                usual = threading.stack_size(_COMPILER_STACK_BYTES)
                try:
                    compiling = pool.submit(_start_of, self._source, self._vocabulary, fuel)
                finally:
                    threading.stack_size(usual)
            compiled = compiling.result()
        if isinstance(compiled, str):
            raise _refusal(compiled, self._option)
        self._start, self._opening = compiled
        self._matcher = self._start.deep_copy()
        if self._taken:
            self._matcher.consume_tokens(self._taken)

    def _tokens(self, runs: Sequence[str | int]) -> list[int]:
        lists = ([run] if isinstance(run, int) else self._vocabulary.matched.greedy_tokenize(run) for run in runs)
        return [token_id for each in lists for token_id in each]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, width: int, end_token_ids: list[int], marker_ids: Collection[int]) -> None:
        """`marker_ids` match only where a grammar names them, as special tokens do."""
        if not end_token_ids:
            raise StillshapeError("Constrained text needs a model that has an end-of-text token.")
        backend = tokenizer.require_backend()
        try:
            content = _without_spelled_specials(backend.to_str(), {*end_token_ids, *marker_ids})
            matched = llguidance.LLTokenizer(
                content, n_vocab=max(width, backend.get_vocab_size()), eos_token=end_token_ids[0]
            )
        except ValueError as error:
            raise StillshapeError(f"Constrained text does not work with this model's tokenizer: {error}") from None
        spelled = {each: matched.decode_bytes([each]) for each in range(width) if each not in marker_ids}
        silent = {
            each for each, data in spelled.items() if not data or b"\xff" in data or matched.is_special_token(each)
        }
        smallest = [*(each for each, data in spelled.items() if len(data) == 1 and each not in silent), *marker_ids]
        texts = {token_id: each.content for token_id, each in tokenizer.added_tokens.items() if not each.special}
        self._vocabulary = Vocabulary(matched, end_token_ids, marker_ids, smallest, silent, texts)

    def compile(self, source: str, option: str) -> Grammar:
        return Grammar(source, self._vocabulary, option)


def _start_of(source: str, vocabulary: Vocabulary, fuel: int) -> tuple[llguidance.LLMatcher, list[int]] | str:
    """A matcher, and tokens that it takes as far as its first byte of text.

    Or what is wrong: an exception would keep the matcher's memory for as long as its traceback lives.
    """
    limits = llguidance.LLParserLimits(initial_lexer_fuel=fuel, verbose_errors=False)
    grammar = llguidance.LLMatcher.grammar_from_lark(source)
    matcher = llguidance.LLMatcher(vocabulary.matched, grammar, log_level=0, limits=limits)
    opening: list[int] = []
    while all(each in vocabulary.marker_ids for each in opening) and len(opening) < _MOST_MARKERS_IN_A_ROW:
        taken = (each for each in vocabulary.smallest if matcher.validate_tokens([*opening, each]) > len(opening))
        if (token_id := next(taken, None)) is None:
            break
        opening.append(token_id)
    return (matcher, opening) if opening or matcher.is_accepting() else matcher.get_error() or "no text satisfies it"


def _without_spelled_specials(tokenizer_json: str, control_ids: Collection[int]) -> str:
    """Text may spell a special token or a marker, and must stay text. So llguidance knows those by other names."""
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


def _refusal(error: str, option: str) -> StillshapeError:
    lines = (line.strip() for line in error.splitlines())
    said = (_PLACE.sub("", line) for line in lines if line.strip("^") and not _OUR_OWN_TEXT.match(line))
    reason = " ".join(line[:200] for line in said)[:800]
    reason = "it is too large for the compiler" if "symbols.len()" in reason else reason.partition(" <backtrace>")[0]
    return StillshapeError(f"{_subject(option)} cannot be enforced: {reason}", option)


def _subject(option: str) -> str:
    return f"{option} has a schema that" if option == "response_format" else option
