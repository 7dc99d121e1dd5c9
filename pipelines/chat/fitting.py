"""Putting a chat where its template has a place for each part. Templates drop, move or refuse what they do not expect.

Each template is shown a few small chats, once, to learn what it keeps. A repair touches only the messages that need
it, so that a conversation's earlier turns render as they did and stay in the cache.
"""

import contextlib
import copy
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.detection import PROBE_CALL, PROBE_TOOLS, ToolSupport
from stillshape.pipelines.chat.formats import CALL_ID_LENGTH, HARMONY
from stillshape.pipelines.chat.request import MOST_TOOLS, Message
from stillshape.pipelines.chat.template import ChatTemplate

Path = tuple[str | int, ...]

# In a probe, "c" is a call with no text, and "C" one with some.
_ROLES = {
    "s": "system",
    "d": "developer",
    "u": "user",
    "a": "assistant",
    "c": "assistant",
    "C": "assistant",
    "t": "tool",
}
_MOST_KINDS_TRIED = 24  # of one tool's parts. The rest count as dropped
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


class Fitter:
    def __init__(self, template: ChatTemplate, support: ToolSupport | None) -> None:
        """`support` is None for chats that have no tools."""
        self.template, self._support = template, support
        self._keeps = functools.cache(self._probe)
        self._shown_whole = functools.lru_cache(2 * MOST_TOOLS)(self._with_dropped_parts)

    def messages(self, given: list[Message]) -> list[Message]:
        messages = copy.deepcopy(given)
        for index, message in enumerate(messages):
            if message["role"] == "developer" and (index or not self._keeps("du")):
                message["role"] = "system"
        if self._support:
            messages = self._with_calls_fitted(messages, self._support)
        roles = [message["role"] for message in messages]
        if "system" in roles[1:] and not self._keeps("ssusasuscts" if self._support else "ssusasus"):
            messages = _with_system_carried(messages, keeps_first=True)
        if "tool" in roles and not self._keeps("uctu"):
            messages = _joined(messages, lambda first, second: (first["role"], second["role"]) == ("tool", "user"))
        if not self._keeps("uuaau"):
            messages = _joined(
                messages, lambda first, second: first["role"] == second["role"] != "tool" and _is_plain(first, second)
            )
        ending = {"tool": "ct", "assistant": "a"}.get(messages[-1]["role"], "")
        if roles[0] == "system" and not self._keeps(f"su{ending}"):
            messages = _with_system_carried(messages, keeps_first=False)
        return messages

    def tools(self, shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._shown_whole(json.dumps(tool)) for tool in shown]

    def _probe(self, roles: str) -> bool:
        """Whether such messages all arrive, in their order."""
        messages: list[Message] = []
        for index, letter in enumerate(roles):
            message: Message = {"role": _ROLES[letter], "content": "" if letter == "c" else f"probe {index}."}
            message |= {"tool_calls": [PROBE_CALL]} if letter in "cC" else {}
            messages.append(
                message | ({"tool_call_id": PROBE_CALL["id"], "name": "probe_tool"} if letter == "t" else {})
            )
        with contextlib.suppress(StillshapeError):
            text = self.template.render(messages, {"tools": PROBE_TOOLS} if self._support else {})
            places = [text.find(message["content"]) for message in messages if message["content"]]
            return min(places) >= 0 and (
                places == sorted(places) or "s" not in roles[1:]
            )  # a first one may stand anywhere
        return False

    def _with_calls_fitted(self, messages: list[Message], support: ToolSupport) -> list[Message]:
        form, fitted, carried = support.calls, [], ""
        assert form
        for message in _results_in_order(messages, one_call_each=not form.separator):
            calls = message.get("tool_calls") or []
            for holder, key in ((message, "tool_call_id"), *((call, "id") for call in calls)) if form.has_ids else ():
                if key in holder:
                    holder[key] = _short_id(str(holder[key]))
            if carried:
                message["content"], carried = _paragraphs(f"(You said: {carried})", message.get("content", "")), ""
            if calls and not support.template_writes_calls:
                written = form.write([call["function"] for call in message.pop("tool_calls")])
                message["content"] = "\n".join(filter(None, [message["content"], written]))
            elif calls and form is HARMONY:  # it has one place for both, and forgets it as it forgets any reasoning
                message |= {"thinking": _paragraphs(message.get("thinking", ""), message["content"]), "content": ""}
            elif calls and message["content"] and not self._keeps("uCtau"):
                if self._keeps("uactau"):
                    fitted.append({"role": "assistant", "content": message["content"]})
                else:
                    carried = message["content"]
                message["content"] = ""
            fitted.append(message)
        return [*fitted, {"role": "assistant", "content": carried}] if carried else fitted

    def _with_dropped_parts(self, tool_json: str) -> dict[str, Any]:
        """Parts of its schema that the template does not write go into its description.

        A part is dropped if changing it changes nothing. One part of each kind is tried.
        """
        tool: dict[str, Any] = json.loads(tool_json)
        function = tool["function"]
        schema, dropped = function["parameters"], {}
        if (text := self._written(tool)) is None:
            function["parameters"], dropped = {"type": "object", "properties": {}}, schema
        elif json.dumps(schema, ensure_ascii=False) not in text:
            is_kept: dict[Path, bool] = {}
            for holder, key, path, kind in _leaves(schema, (), ()):
                if kind not in is_kept and len(is_kept) < _MOST_KINDS_TRIED:
                    value, holder[key] = holder[key], _another(key, holder[key])
                    is_kept[kind], holder[key] = self._written(tool) != text, value
                if not is_kept.get(kind) and path not in (("type",), ("$schema",)):
                    _copy_part(schema, dropped, path)
        if dropped:
            more = f"More of the parameters' JSON schema: {json.dumps(dropped, ensure_ascii=False)}"
            function["description"] = " ".join(filter(None, [function["description"], more]))
        return tool

    def _written(self, tool: dict[str, Any]) -> str | None:
        with contextlib.suppress(StillshapeError):
            return self.template.render([{"role": "user", "content": "probe"}], {"tools": [tool]})
        return None


def _with_system_carried(messages: list[Message], *, keeps_first: bool) -> list[Message]:
    """Each goes after the user's message or the result before it. Otherwise it goes before the next user's message."""
    fitted: list[Message] = []
    is_waiting = False  # the last one stands as the user's, and the next user's message may join it
    for message in messages:
        role, previous = message["role"], fitted[-1]["role"] if fitted else None
        if (role == "system" and previous not in (None, "assistant")) or (role == "user" and is_waiting):
            fitted[-1] |= {"content": _paragraphs(fitted[-1]["content"], message["content"])}
            is_waiting &= role == "system"
        else:
            is_waiting = role == "system" and bool(previous or not keeps_first)
            fitted.append(message | {"role": "user"} if is_waiting else message)
    return fitted


def _joined(messages: list[Message], go_together: Callable[[Message, Message], bool]) -> list[Message]:
    joined = messages[:1]
    for message in messages[1:]:
        if go_together(joined[-1], message):
            joined[-1] = (
                message
                | joined[-1]
                | {"content": _paragraphs(joined[-1].get("content", ""), message.get("content", ""))}
            )
        else:
            joined.append(message)
    return joined


def _is_plain(*messages: Message) -> bool:
    return not any(message.get("tool_calls") for message in messages)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _leaves(node: Any, path: Path, kind: Path) -> Iterator[tuple[Any, str | int, Path, Path]]:
    """Each value with nothing inside it: what holds it, its key, its path, and that path as a template would see it."""
    own_type = str(node.get("type")) if isinstance(node, dict) else ""
    is_by_name = bool(kind) and kind[-1] in _BY_NAME
    for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        inner = (*kind, "*") if is_by_name or isinstance(key, int) else (*kind, own_type, key)
        if isinstance(value, dict | list) and value:
            yield from _leaves(value, (*path, key), inner)
        elif is_by_name or not isinstance(value, dict | list) or key in ("const", "default"):
            yield node, key, (*path, key), inner


def _another(key: str | int, value: Any) -> Any:
    if key == "type" and isinstance(value, str):
        return "string" if value == "boolean" else "boolean"
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 1 if value != 1 else 2
    return {"type": "boolean"} if value == {} else f"{value}x"


def _copy_part(source: dict[str, Any], target: dict[str, Any], path: Path) -> None:
    """A list is copied whole, since its items are known by their places."""
    key = str(path[0])
    if len(path) == 1 or isinstance(source[key], list):
        target[key] = source[key]
    else:
        _copy_part(source[key], target.setdefault(key, {}), path[1:])


def _results_in_order(messages: list[Message], *, one_call_each: bool) -> list[Message]:
    """Most templates write no ids, so only its place says which call a result answers."""
    ordered, index = [], 0
    while index < len(messages):
        message, end = messages[index], index + 1
        calls = message.get("tool_calls") or []
        while calls and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        results = sorted(messages[index + 1 : end], key=lambda each: places.get(str(each.get("tool_call_id")), 0))
        if one_call_each and len(calls) > 1:
            for place, call in enumerate(calls):
                ordered.append(({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]})
                ordered += results[place : place + 1]
            ordered += results[len(calls) :]
        else:
            ordered += [message, *results]
        index = end
    return ordered


def _short_id(given: str) -> str:
    fits = len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum()
    return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]
