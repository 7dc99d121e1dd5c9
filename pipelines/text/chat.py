"""Chat templates, given what transformers' apply_chat_template gives them."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.template_sandbox import Sandbox

_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_EXAMPLE = "such as [{'role': 'user', 'content': 'Hi'}]"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = Sandbox(
            filters={"tojson": _to_json},
            functions={"raise_exception": _refuse, "strftime_now": _format_now},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True, **special_tokens}
        try:
            tree = sandbox.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}  # of every variable that it mentions
            self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self._render = sandbox.compile_bounded(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise StillshapeError(f"The model's chat template is not valid: {error}") from None

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """The conversation, and the opening of the assistant's reply."""
        try:
            return self._render({**self._variables, **variables, "messages": messages})
        except Exception as error:  # a template can raise whatever its expressions can
            raise StillshapeError(f"The model's chat template failed on these messages: {error}") from None


def read_messages(messages: object) -> list[dict[str, Any]]:
    """A copy in plain JSON types, so that a template can reach no object of the caller's."""
    if not isinstance(messages, list | tuple) or not messages:
        raise StillshapeError(f"A chat is a list of at least one message, {_EXAMPLE}.")
    copies = []
    for index, message in enumerate(messages):
        fields = dict(message) if isinstance(message, Mapping) else {}
        role, content = fields.get("role"), fields.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, Mapping) and part.get("type") in _MEDIA_PARTS:
                raise StillshapeError(
                    f"Message {index} has a part of type {part['type']!r}. Stillshape reads text only."
                )
        if not (isinstance(role, str) and (isinstance(content, str) or (content is None and role == "assistant"))):
            raise StillshapeError(f"Message {index} needs text under 'role' and 'content', {_EXAMPLE}.")
        copy = {name: value for name, value in plain_copy(fields, f"Message {index}").items() if value is not None}
        if reasoning := [copy[name] for name in _REASONING_NAMES if name in copy]:  # templates differ on its name
            copy = {"thinking": reasoning[0]} | copy | {"reasoning_content": reasoning[0]}
        copies.append(copy)
    return copies


def plain_copy(value: Any, what: str) -> Any:
    try:
        return _plain(value)
    except RecursionError:
        raise StillshapeError(f"{what} is nested too deeply, or holds itself.") from None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return "".join([value, ""])  # an enum's value, where str() would give its name
    if isinstance(value, int | float):
        return value + 0
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Sequence[str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja's own, it leaves HTML characters and key order alone."""
    pair = (separators[0], separators[1]) if separators else None
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=pair, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
