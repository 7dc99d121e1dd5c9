"""Chat templates, given what transformers' apply_chat_template gives them.

They come with downloaded models, so they run in a sandbox that bounds their time and the size of every value.
A deadline is checked in every loop, call and filter. It cannot interrupt one operation, so the size of each result
is estimated beforehand.
"""

import contextvars
import datetime
import functools
import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes
from jinja2.exceptions import SecurityError

from stillshape.errors import StillshapeError

_MOST_SECONDS = 2.0
_MOST_CHARACTERS = 1 << 25  # in one value, and in all that is written or stored
_MOST_ITEMS = 1 << 20
_MOST_INTEGER_BITS = 1 << 12

# These look at a collection or pass its items on, and never print it.
_COLLECTION_FILTERS = (
    *("attr", "count", "d", "default", "first", "items", "last", "length", "list", "map", "reject", "rejectattr"),
    *("reverse", "select", "selectattr"),
)
_COLLECTIONS = (dict, list, tuple, set, ItemsView, KeysView, ValuesView)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(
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


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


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


class _Budget:
    def __init__(self) -> None:
        self.characters = _MOST_CHARACTERS
        self.processor_deadline = time.thread_time() + _MOST_SECONDS
        self.earliest_deadline = time.monotonic() + _MOST_SECONDS  # this clock is much the quicker to read


_BUDGET: contextvars.ContextVar[_Budget] = contextvars.ContextVar("template budget")


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Any], functions: Mapping[str, Any], **settings: Any) -> None:
        # Unoptimized, so that nothing is evaluated while compiling.
        super().__init__(optimized=False, finalize=jinja2.pass_context(lambda _, value: _stored(value)), **settings)
        self.filters = {name: _bounded_filter(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"in time": _in_time, "stored": _stored, "joined": lambda values: _join(map(_text, values))}
        self.globals |= {"dict": _DictMaker(), "namespace": _Namespace, **functions}
        self.concat = _join  # type: ignore[method-assign]

    def compile_bounded(self, tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
        """A function from the template's variables to its text."""
        template = self.from_string(_AddChecks().visit(tree).set_environment(self))

        def render(variables: Mapping[str, Any]) -> str:
            earlier = _BUDGET.set(_Budget())
            try:
                return template.render(variables)
            finally:
                _BUDGET.reset(earlier)

        return render

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _in_time(None)
        method = getattr(function, "__wrapped__", function)  # as the sandbox wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str | bytes):
            arguments = tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)
            _check_size(method.__name__, _result_size(method.__name__, text, arguments, named))
        elif isinstance(text, int) or function is self.globals["lipsum"]:  # to_bytes, and lipsum's counts
            _check_size("a call", _largest_number(arguments, named) ** 2)
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check_size(operator, bits, _MOST_INTEGER_BITS)
        elif operator == "+" and isinstance(left, Sequence) and isinstance(right, Sequence):
            _check_size(operator, len(left) + len(right), _MOST_CHARACTERS if isinstance(left, str) else _MOST_ITEMS)
        elif operator == "*":
            _check_size(operator, _size(left) * right if isinstance(right, int) else _size(right) * _count(left))
        elif operator == "%" and isinstance(left, str | bytes):
            _check_size(operator, _result_size("format", left, right if isinstance(right, tuple) else (right,), {}))
        return super().call_binop(context, operator, left, right)


class _AddChecks(jinja2.visitor.NodeTransformer):
    """Puts a checking filter where Jinja has no hook: in loops, on `~`, and on collections that are written out."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "in time")))
        node.test = node.test and _filtered(node.test, "in time")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(nodes.List(node.nodes), "joined")

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Node:
        self.generic_visit(node)
        is_target = getattr(node, "ctx", "load") != "load"
        return node if is_target or not node.find(nodes.Name) else _filtered(node, "stored")

    visit_Dict = visit_Tuple = visit_List


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class _DictMaker:
    """The class itself would let a template change its variables, as `dict.clear(messages[0])` does."""

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return _stored(dict(*arguments, **named))

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> Any:
        return _stored(dict.fromkeys(keys, value))


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        super().__init__()
        for name, value in _stored(dict(*arguments, **named)).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # the environment or a context comes first

    @functools.wraps(function)
    def bounded(*arguments: Any, **named: Any) -> Any:
        _in_time(None)
        if name in _COLLECTION_FILTERS:
            return function(*arguments, **named)
        value, *rest = arguments[skipped:]
        value = list(value) if isinstance(value, Iterator) else value
        _check_size(name, _result_size(name, value, rest, named))
        return function(*arguments[:skipped], value, *rest, **named)

    return bounded


def _result_size(name: str, value: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> int:
    """About how large a filter or a string method of this name could make `value`, erring upwards."""
    given = [*arguments, *named.values()]
    size, added, number = _size(value), sum(map(_size, given)), _largest_number(arguments, named)
    match name:
        case "center" | "ljust" | "rjust" | "zfill":
            return size + number
        case "batch" | "slice":
            return size + number * 32
        case "round":
            return number**2
        case "replace":
            is_plain = isinstance(value, str) and arguments and isinstance(arguments[0], str)
            return size + added * (value.count(arguments[0]) if is_plain else size)
        case "join":
            items, separator = (given[0], size) if given and isinstance(value, str | bytes) else (value, added)
            return size + added + max(len(items) * separator, size * added if isinstance(items, str) else 0)
        case "indent" | "expandtabs":
            return size + max(number, added, 8) * (1 + len(re.findall(r"[^\S ]", str(value))))
        case "tojson":
            return size * max(number, added // 16, 1)
        case "wordwrap" | "translate" | "urlize":
            return size * max(added, 1)
        case "sum" if any(isinstance(each, list | tuple) for each in given):  # it copies its total for each item
            return size * len(value)
        case "format" | "format_map":
            fields = re.findall(r"%[^a-zA-Z(%]*(?:\([^)]*\)[^a-zA-Z%]*)?|\{[^}]*", str(value))
            takes_width = any("*" in field or "{" in field[1:] for field in fields)  # from its arguments
            widths = re.findall(r"\d{1,12}", f"{fields} {given if takes_width and added < _MOST_ITEMS else ''}")
            return size + len(fields) * (added + max(map(int, widths), default=0))
    return size + added


def _largest_number(arguments: Sequence[Any], named: Mapping[str, Any]) -> int:
    return max(map(_count, (*arguments, *named.values())), default=0)


def _count(value: Any) -> int:
    return abs(value) if isinstance(value, int) else 0


def _size(value: Any) -> int:
    """About its length in print. A list may hold one item many times, so this can be far more than its memory."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, range):
        return 8 * len(value)
    if not isinstance(value, _COLLECTIONS):
        return 8
    _in_time(None)
    total = 0
    for item in value.items() if isinstance(value, dict) else value:
        total += 2 + _size(item)
        if total > _MOST_CHARACTERS:
            break
    return total


def _check_size(operation: str, size: int, limit: int = _MOST_CHARACTERS) -> None:
    if size > limit:
        raise SecurityError(f"the result of {operation} is too large")


def _in_time(value: Any) -> Any:
    budget = _BUDGET.get()
    if time.monotonic() > budget.earliest_deadline:
        if (left := budget.processor_deadline - time.thread_time()) < 0:
            raise SecurityError(f"it ran for more than {_MOST_SECONDS:g} seconds")
        budget.earliest_deadline = time.monotonic() + left
    return value


def _stored(value: Any) -> Any:
    """Counts a value that is kept: in the output, or in a collection."""
    budget = _BUDGET.get()
    budget.characters -= _size(value)
    if budget.characters < 0:
        raise SecurityError(f"its output is too large: the limit is {_MOST_CHARACTERS} characters")
    return value


def _text(value: Any) -> str:
    _check_size("~", _size(value))
    return str(value)


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        _check_size("joining text", size := size + len(piece))
    return "".join(kept)
