"""Chat templates. They come with downloaded models, so they run in a sandbox with bounded time and output."""

import datetime
import json
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stillshape.errors import StillshapeError

_MOST_SECONDS = 2.0
_MOST_REPEATED_ITEMS = 1 << 20
_MOST_JOINED_ITEMS = 1 << 26
_MOST_INTEGER_BITS = 1 << 12


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Also refuses single operations that would be huge, since a deadline cannot interrupt those."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            too_large = sum(len(each) for each in (left, right) if isinstance(each, Sequence)) > _MOST_JOINED_ITEMS
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            too_large = bits > _MOST_INTEGER_BITS
        else:
            too_large = any(
                isinstance(count, int) and isinstance(items, Sequence) and count * len(items) > _MOST_REPEATED_ITEMS
                for items, count in ((left, right), (right, left))
            )
        if too_large:
            raise jinja2.exceptions.SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """Renders as transformers' apply_chat_template does with add_generation_prompt=True."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # Unoptimized, so that nothing is evaluated while compiling.
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
        self._special_tokens = special_tokens
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise StillshapeError(f"The model's chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        _check_messages(messages)
        deadline = time.thread_time() + _MOST_SECONDS

        def watch(frame: FrameType, event: str, argument: object) -> Any:
            if time.thread_time() > deadline:
                raise jinja2.exceptions.SecurityError(f"it ran for more than {_MOST_SECONDS:g} seconds")
            return watch if frame.f_code.co_filename == "<template>" else None

        earlier_trace = sys.gettrace()
        sys.settrace(watch)
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self._special_tokens
            )
        except Exception as error:  # a template can raise whatever its expressions can
            raise StillshapeError(f"The model's chat template failed on these messages: {error}") from None
        finally:
            sys.settrace(earlier_trace)


def _check_messages(messages: object) -> None:
    example = "such as [{'role': 'user', 'content': 'Hi'}]"
    if not isinstance(messages, list | tuple) or not messages:
        raise StillshapeError(f"A chat is a list of at least one message, {example}.")
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise StillshapeError(f"Message {index} needs text under 'role' and 'content', {example}.")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike jinja's own, it leaves HTML characters and key order alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
