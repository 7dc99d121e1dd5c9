"""How each family of models writes reasoning and tool calls. The parser and the grammars both read this data."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken

Spellings = tuple[str, ...]  # any of these may be written, and the first is the template's own

ID_CHARACTER = "\0"  # in a spelling, any letter or digit
NAME_AGAIN = "\1"  # in a spelling, the name of the tool that is being called
CALL_ID_LENGTH = 9  # Mistral's templates refuse any other
_CALL_ID = ID_CHARACTER * CALL_ID_LENGTH
_BEFORE_JSON_NAME = ('{"name": "', '{"name":"', '{\n  "name": "', '{\n    "name": "')
_AFTER_JSON_NAME = tuple(
    f'",{before}"{key}":{after}'
    for key in ("arguments", "parameters")
    for before, after in ((" ", " "), ("", ""), ("\n  ", " "), ("\n    ", " "))
)
_ANY_CALL_ID = re.compile(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")
_FIRST_MARK = 0xD800  # a lone surrogate
_BRACKETED = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Literals:
    """Values that nest as JSON's do, with other quotes and keys."""

    quotes: Spellings = ('"',)
    escapes: bool = True  # a backslash escapes. Otherwise a string is raw text up to its closing quote
    bare_keys: bool = False  # in nested objects
    brackets: str = "{}"  # around the arguments
    assign: str = ""  # after an argument's bare name. With none, names are quoted


@dataclass(frozen=True)
class Tags:
    """Each argument between tags. A string is raw text, so only its schema tells "1" from 1."""

    before_key: str = "<parameter="
    after_key: str = ">"
    closing: str = "</parameter>"  # on a line of its own, as each value is
    end: str = "</function>"  # of the arguments
    last: str = "</tool_call>"  # of the call

    @property
    def endings(self) -> tuple[Spellings, Spellings, Spellings]:
        """Of a value: as it should be, as a slip that begins the next argument, and as one that `last` follows."""
        slips = (f"{self.closing}\n", f"\n{self.closing}", self.closing, "\n")
        before_key = tuple(slip + self.before_key for slip in slips)
        return (f"\n{self.closing}\n",), before_key, tuple(f"{slip}{self.end}\n" for slip in slips)

    @property
    def never_in_text(self) -> Spellings:
        _, before_key, before_end = self.endings
        return f"\n{self.closing}", *before_key, *(each + self.last for each in before_end)


@dataclass(frozen=True)
class Elements:
    """As `Tags`, but a value is all that stands between its two, and any of them may be a token."""

    before_key: Spellings
    after_key: Spellings
    closing: str
    end: Spellings  # of the arguments

    @property
    def never_in_text(self) -> Spellings:
        return (self.closing,)


Syntax = Literals | Tags | Elements
JSON = Literals()
PYTHON = Literals(quotes=('"', "'"), brackets="()", assign="=")


@dataclass(frozen=True)
class CallFormat:
    """opening, after_opening and a call, then any number of (separator, call), then closing.

    A call is before_name, the name, after_name, before_arguments, the arguments and after_arguments.
    """

    name: str
    opening: Spellings = ()  # begins the calls wherever it appears
    leading: Spellings = ()  # begins them only where no text has come before
    # These stand for all that precedes the first name. Such text could as well be an answer, until it has named a tool.
    bare: Spellings = ()
    bare_leading: Spellings = ()
    after_opening: Spellings = ("",)
    before_name: Spellings = ("",)
    after_name: Spellings = ("",)
    before_arguments: str = ""
    arguments: Syntax = JSON
    after_arguments: Spellings = ("",)
    separator: Spellings = ()  # none: a reply holds one call
    closing: Spellings = ("",)
    slips: Mapping[str, Spellings] = field(default_factory=dict, compare=False)  # models write these, templates do not
    tools_go_in_system: bool = False  # its templates leave it to the caller to describe the tools

    def with_slips(self) -> "CallFormat":
        spellings: dict[str, Any] = {
            name: tuple(dict.fromkeys([*getattr(self, name), *extra])) for name, extra in self.slips.items()
        }
        return dataclasses.replace(self, **spellings, slips={})

    @property
    def has_ids(self) -> bool:
        return any(ID_CHARACTER in text for text in self.texts())

    def texts(self) -> Iterator[str]:
        yield from (*self.opening, *self.leading, *self.after_opening, *self.before_name, *self.after_name)
        yield from (*self.after_arguments, *self.separator, *self.closing)
        if isinstance(syntax := self.arguments, Literals):
            yield from syntax.quotes
        elif isinstance(syntax, Elements):
            yield from (*syntax.before_key, *syntax.after_key, syntax.closing, *syntax.end)

    def before_arguments_of(self, name: str) -> str:
        return self.before_arguments.replace(NAME_AGAIN, name)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that shows tools, and leaves it to the caller to write earlier calls into the content."""
        written = [
            f"{self.before_name[0]}{call['name']}{self.after_name[0]}{self.before_arguments_of(call['name'])}"
            f"{write_arguments(self.arguments, call['arguments'])}{self.after_arguments[0]}"
            for call in calls
        ]
        opening = (self.opening or self.bare_leading)[0] + self.after_opening[0]
        return opening + "".join(self.separator[:1]).join(written) + self.closing[0]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    other_openings: Spellings = ()
    skipped: Spellings = ()  # may stand anywhere, and is no part of the reply. With these, reasoning may come again
    # Where every part of a reply has a header, as in Harmony:
    next_header: str = ""  # follows the closing
    answer_header: str = ""
    header_starts: Spellings = ()
    header_end: str = ""
    space_before_header: bool = False

    def texts(self) -> Spellings:
        return (self.opening, self.closing, *self.skipped, *self.header_starts, self.header_end)


class Marks:
    """The tokens among a format's markers, as characters that no text can hold. Its other markers stay text.

    So the parser reads one string, and still tells the token `<|end|>` from an argument that spells it.
    """

    def __init__(self, added: Mapping[int, AddedToken], markers: Iterable[str]) -> None:
        everything = "\n".join(markers)
        used = {
            token_id: token
            for token_id, token in sorted(added.items())
            if _BRACKETED.fullmatch(token.content) and token.content in everything
        }
        self.by_token = {token_id: chr(_FIRST_MARK + rank) for rank, token_id in enumerate(used)}
        self._token_of = {mark: token_id for token_id, mark in self.by_token.items()}
        self._by_name = {token.content: self.by_token[token_id] for token_id, token in used.items()}
        self._shown = {ord(self._by_name[each.content]): "" if each.special else each.content for each in used.values()}
        self._any_name = re.compile("|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True))) or "(?!)")

    def mark(self, text: str) -> str:
        return self._any_name.sub(lambda name: self._by_name[name[0]], text)

    def mark_all(self, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self.mark, texts))

    def mark_token(self, token_id: int, piece: str) -> str:
        """`piece` is the text that this token has completed."""
        mark = self.by_token.get(token_id)
        return piece.removesuffix(self.shown(mark)) + mark if mark else piece

    def shown(self, marked: str) -> str:
        """As the detokenizer would give it: special tokens have no text."""
        return marked.translate(self._shown)

    def runs(self, spelling: str) -> list[str | int | re.Pattern[str]]:
        """A text of a format, for a grammar: its plain text, its token ids, and a pattern for a call's id."""
        runs = [
            self._token_of.get(run, run)
            for run in re.split(f"([\ud800-\udfff]|{_CALL_ID})", self.mark(spelling))
            if run
        ]
        return [_ANY_CALL_ID if run == _CALL_ID else run for run in runs]

    def split(self, marked: str) -> list[str | int]:
        """Runs of text, and token ids."""
        return [self._token_of.get(run, run) for run in re.split("([\ud800-\udfff])", marked) if run]


def write_arguments(syntax: Syntax, arguments: Mapping[str, Any]) -> str:
    texts = {key: each if isinstance(each, str) else write_value(JSON, each) for key, each in arguments.items()}
    if isinstance(syntax, Tags):
        tagged = (f"{syntax.before_key}{key}{syntax.after_key}\n{texts[key]}\n{syntax.closing}\n" for key in texts)
        return "".join(tagged) + syntax.end
    if isinstance(syntax, Elements):
        tagged = (f"{syntax.before_key[0]}{key}{syntax.after_key[0]}{texts[key]}{syntax.closing}" for key in texts)
        return "".join(tagged) + syntax.end[0]
    if not syntax.assign:
        return json.dumps(arguments, ensure_ascii=False)
    pairs = [f"{key}{syntax.assign}{write_value(syntax, value)}" for key, value in arguments.items()]
    return syntax.brackets[0] + (", " if syntax.escapes else ",").join(pairs) + syntax.brackets[1]


def write_value(syntax: Literals, value: Any) -> str:
    if syntax.escapes:
        is_python_word = syntax == PYTHON and (value is None or isinstance(value, bool))
        return repr(value) if is_python_word else json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_value(syntax, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_value(syntax, item) for item in value) + "]"
    return f"{syntax.quotes[0]}{value}{syntax.quotes[0]}" if isinstance(value, str) else json.dumps(value)


def json_in_tags(name: str, opening: str, closing: str, padding: str) -> CallFormat:
    return CallFormat(
        name,
        opening=(opening,),
        before_name=(padding + '{"name": "',),
        after_name=('", "arguments": ',),
        after_arguments=("}" + padding + closing,),
        separator=("\n" + opening, opening),
        closing=("", "\n"),
        slips={
            "bare_leading": tuple(fence + start for fence in ("", "```json\n", "```\n") for start in _BEFORE_JSON_NAME),
            "before_name": tuple(space + start for space in ("", "\n") for start in _BEFORE_JSON_NAME),
            "after_name": _AFTER_JSON_NAME,
            "after_arguments": tuple(
                end + rest for end in ("}", "\n}") for rest in ("", closing, "\n" + closing, "\n```")
            ),
            "separator": ("\n\n" + opening,),
        },
    )


def python_list(name: str, opening: str, closing: str) -> CallFormat:
    return CallFormat(
        name, (opening,), after_opening=("[",), arguments=PYTHON, separator=(", ", ","), closing=("]" + closing,)
    )


def _json_list(name: str, opening: str, after_arguments: Spellings, closing: str = "") -> CallFormat:
    return CallFormat(
        name,
        opening=(opening,),
        after_opening=("[", " ["),
        before_name=('{"name": "',),
        after_name=('", "arguments": ',),
        after_arguments=after_arguments,
        separator=(", ",),
        closing=("]" + closing,),
        slips={"before_name": _BEFORE_JSON_NAME, "after_name": _AFTER_JSON_NAME, "separator": (",",)},
    )


HERMES = json_in_tags("Hermes JSON", "<tool_call>", "</tool_call>", "\n")
QWEN_XML = CallFormat(
    "Qwen XML",
    opening=("<tool_call>",),
    before_name=("\n<function=",),
    after_name=(">\n",),
    arguments=Tags(),
    after_arguments=("\n</tool_call>",),
    separator=("\n<tool_call>", "\n\n<tool_call>"),
    closing=("", "\n"),
    slips={
        "bare": ("<function=",),
        "before_name": ("<function=",),
        "after_name": (">",),
        "after_arguments": ("</tool_call>", ""),
    },
)
GEMMA = CallFormat(
    "Gemma",
    opening=("<|tool_call>",),
    before_name=("call:",),
    arguments=Literals(quotes=('<|"|>',), escapes=False, bare_keys=True, assign=":"),
    after_arguments=("<tool_call|>",),
    separator=("<|tool_call>",),
    slips={"before_name": (":",)},
)
PYTHON_LIST = python_list("Python list", "<|tool_call_start|>", "<|tool_call_end|>")
HARMONY = CallFormat(
    "Harmony",
    opening=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
    leading=("to=functions.",),
    after_name=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("", "<|channel|>commentary")
        for kind in (" <|constrain|>json", "<|constrain|>json", " json", "")
    ),
    slips={
        "opening": ("<|channel|>final to=functions.",),
        "after_name": tuple(
            f"{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
            for kind in (" <|constrain|>json", "<|constrain|>json", " json", "json", " code", "")
        ),
    },
)
MISTRAL = CallFormat(
    "Mistral",
    opening=("[TOOL_CALLS]",),
    after_name=("[ARGS]",),
    separator=("[TOOL_CALLS]",),
    slips={"after_name": ("",)},
)
MISTRAL_WITH_IDS = CallFormat(
    "Mistral with ids",
    opening=("[TOOL_CALLS]",),
    after_name=(f"[CALL_ID]{_CALL_ID}[ARGS]", "[ARGS]"),
    separator=("[TOOL_CALLS]",),
)
MISTRAL_LIST = _json_list("Mistral's list", "[TOOL_CALLS]", (f', "id": "{_CALL_ID}"}}', "}"))
GRANITE_LIST = _json_list("Granite's list", "<|tool_call|>", ("}",))
LLAMA = CallFormat(
    "Llama JSON",
    bare_leading=('{"name": "',),
    after_name=('", "parameters": ',),
    after_arguments=("}",),
    slips={
        "bare_leading": (*_BEFORE_JSON_NAME, '{"type": "function", "name": "'),
        "after_name": _AFTER_JSON_NAME,
        "after_arguments": ("\n}",),
    },
)
NEMOTRON_LIST = _json_list("Nemotron's list", "<TOOLCALL>", ("}",), "</TOOLCALL>")


def _glm(space: str, other: str) -> CallFormat:
    """Its releases differ in whether each tag has a line of its own."""

    def spaced(before: str, after: str) -> Spellings:
        return before + space + after, before + other + after

    arguments = Elements(
        spaced("", "<arg_key>"), spaced("</arg_key>", "<arg_value>"), "</arg_value>", spaced("", "</tool_call>")
    )
    return CallFormat(
        "GLM", ("<tool_call>",), arguments=arguments, separator=spaced("", "<tool_call>"), closing=("", "\n")
    )


def _deepseek(before_name: str, after_name: str, after_arguments: str) -> CallFormat:
    def tag(words: str) -> str:
        return f"<\uff5ctool {words}\uff5c>".replace(" ", "▁")

    return CallFormat(
        "DeepSeek",
        opening=(tag("calls begin"),),
        after_opening=(tag("call begin"),),
        before_name=(before_name.format(tag("sep")),),
        after_name=(after_name.format(tag("sep")),),
        after_arguments=(after_arguments + tag("call end"),),
        separator=(tag("call begin"), "\n" + tag("call begin")),
        closing=(tag("calls end"),),
        tools_go_in_system=True,
    )


ATEM = CallFormat(
    "ATEM",
    bare_leading=("to=",),
    after_name=("<|message|>",),
    before_arguments=f'<atem:function_calls>\n<atem:invoke name="{NAME_AGAIN}">',
    arguments=Elements(('\n<atem:parameter name="',), ('">',), "</atem:parameter>", ("\n</atem:invoke>",)),
    after_arguments=("\n</atem:function_calls>",),
    separator=("<|eom|><|start|>assistant to=",),
)
CALL_FORMATS = (
    *(HERMES, QWEN_XML, GEMMA, PYTHON_LIST, HARMONY, MISTRAL_WITH_IDS, MISTRAL, MISTRAL_LIST, NEMOTRON_LIST, ATEM),
    *(_glm("", "\n"), _glm("\n", ""), _deepseek("", "{}", ""), _deepseek("function{}", "\n```json\n", "\n```"), LLAMA),
)
CALL_FORMATS_BY_MARKER = (HERMES, PYTHON_LIST, GRANITE_LIST)  # of families whose templates do not write calls

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_header="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        skipped=("<|start|>assistant", "<|channel|>final<|message|>", "<|end|>"),
        header_starts=("<|channel|>", "<|start|>"),
        header_end="<|message|>",
    ),
    ReasoningFormat(
        "to=self<|message|>",
        "<|eom|>",
        next_header="<|start|>assistant",
        answer_header="to=user<|message|>",
        skipped=("<|start|>assistant", "to=user<|message|>", "<|eom|>"),
        header_starts=("<|start|>",),
        header_end="<|message|>",
        space_before_header=True,
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>", ("<|channel>thought",), skipped=("<|channel>", "<channel|>")),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)
