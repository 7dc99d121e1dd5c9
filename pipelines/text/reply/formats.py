"""How each family of models writes reasoning and tool calls. The parser and the grammars both read this data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Spellings = tuple[str, ...]  # any of these may be written, and the first is the template's own

ID_CHARACTER = "\0"  # in a spelling, any letter or digit
CALL_ID_LENGTH = 9  # Mistral's templates refuse any other
_CALL_ID = ID_CHARACTER * CALL_ID_LENGTH


@dataclass(frozen=True)
class Literals:
    """Values that nest as JSON's do, with other quotes and keys."""

    quotes: Spellings = ('"',)
    escapes: bool = True  # a backslash escapes. Otherwise a string is raw text up to its closing quote
    bare_keys: bool = False  # in nested objects. The arguments' own names are always bare
    brackets: str = "{}"  # around the arguments
    assign: str = ":"  # after an argument's name
    sorted_keys: bool = False


@dataclass(frozen=True)
class Tags:
    """Each argument between tags. A string is raw text, so only its schema tells "1" from 1."""

    before_key: str = "<parameter="
    after_key: str = ">\n"
    closing: str = "</parameter>"  # on a line of its own


@dataclass(frozen=True)
class CallFormat:
    """opening, after_opening and a call, then any number of (separator, call), then closing.

    A call is before_name, the name, after_name, the arguments and after_arguments.
    """

    name: str
    opening: Spellings = ()  # begins the calls wherever it appears
    leading: Spellings = ()  # begins them only where no text has come before
    after_opening: Spellings = ("",)
    before_name: Spellings = ("",)
    after_name: Spellings = ("",)
    arguments: Literals | Tags | None = None  # None: JSON
    after_arguments: Spellings = ("",)
    separator: Spellings = ()  # none: a reply holds one call
    closing: Spellings = ("",)

    @property
    def has_ids(self) -> bool:
        return any(ID_CHARACTER in text for text in self.texts())

    def texts(self) -> Iterator[str]:
        yield from (*self.opening, *self.leading, *self.after_opening, *self.before_name, *self.after_name)
        yield from (*self.after_arguments, *self.separator, *self.closing)
        yield from self.arguments.quotes if isinstance(self.arguments, Literals) else ()

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that shows tools, and leaves it to the caller to write earlier calls into the content."""
        written = [
            f"{self.before_name[0]}{call['name']}{self.after_name[0]}"
            f"{write_arguments(self.arguments, call['arguments'])}{self.after_arguments[0]}"
            for call in calls
        ]
        opening = (self.opening or self.leading)[0] + self.after_opening[0]
        return opening + "".join(self.separator[:1]).join(written) + self.closing[0]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # Where every part of a reply has a header, as in Harmony:
    next_header: str = ""  # follows the closing
    answer_header: str = ""
    other_headers: Spellings = ()

    @property
    def headers(self) -> Spellings:
        """What may stand between the parts of a reply, and is none of them."""
        return (self.next_header, self.answer_header, self.closing, *self.other_headers) if self.answer_header else ()

    def texts(self) -> Spellings:
        return (self.opening, self.closing, *self.headers)


def write_arguments(syntax: Literals | Tags | None, arguments: Mapping[str, Any]) -> str:
    if syntax is None:
        return json.dumps(arguments, ensure_ascii=False)
    if isinstance(syntax, Tags):
        texts = {key: each if isinstance(each, str) else write_value(JSON, each) for key, each in arguments.items()}
        return "".join(f"{syntax.before_key}{key}{syntax.after_key}{texts[key]}\n{syntax.closing}\n" for key in texts)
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
    )


def python_list(name: str, opening: str, closing: str) -> CallFormat:
    return CallFormat(
        name, (opening,), after_opening=("[",), arguments=PYTHON, separator=(", ", ","), closing=("]" + closing,)
    )


def _json_list(name: str, opening: str, after_arguments: Spellings) -> CallFormat:
    return CallFormat(
        name,
        opening=(opening,),
        after_opening=("[", " ["),
        before_name=('{"name": "',),
        after_name=('", "arguments": ',),
        after_arguments=after_arguments,
        separator=(", ",),
        closing=("]",),
    )


JSON = Literals()
PYTHON = Literals(quotes=('"', "'"), brackets="()", assign="=")

HERMES = json_in_tags("Hermes JSON", "<tool_call>", "</tool_call>", "\n")
QWEN_XML = CallFormat(
    "Qwen XML",
    opening=("<tool_call>",),
    before_name=("\n<function=",),
    after_name=(">\n",),
    arguments=Tags(),
    after_arguments=("</function>\n</tool_call>",),
    separator=("\n<tool_call>", "\n\n<tool_call>"),
    closing=("", "\n"),
)
GEMMA = CallFormat(
    "Gemma",
    opening=("<|tool_call>",),
    before_name=("call:",),
    arguments=Literals(quotes=('<|"|>',), escapes=False, bare_keys=True, sorted_keys=True),
    after_arguments=("<tool_call|>",),
    separator=("<|tool_call>",),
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
)
MISTRAL = CallFormat("Mistral", opening=("[TOOL_CALLS]",), after_name=("[ARGS]",), separator=("[TOOL_CALLS]",))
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
    leading=('{"name": "', '{"name":"'),
    after_name=('", "parameters": ', '","parameters":'),
    after_arguments=("}",),
)
CALL_FORMATS = (HERMES, QWEN_XML, GEMMA, PYTHON_LIST, HARMONY, MISTRAL_WITH_IDS, MISTRAL, MISTRAL_LIST, LLAMA)
CALL_FORMATS_BY_MARKER = (HERMES, PYTHON_LIST, GRANITE_LIST)  # of families whose templates do not write calls

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_header="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        other_headers=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)
