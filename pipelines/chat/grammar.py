"""What binds a chat's reply: the grammars of its calls and of an answer with a shape, and which of them applies when.

They are compiled before the request is submitted, so no step waits for one.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.argument_grammar import ArgumentGrammar
from stillshape.pipelines.chat.formats import CallFormat, Marks
from stillshape.pipelines.chat.parser import Phase, ReplyParser, ReplyPlan
from stillshape.pipelines.chat.request import ChatRequest, Tool, ToolOffer, loosened
from stillshape.pipelines.chat.schemas import Unenforceable
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.grammar import Grammar, GrammarCompiler, Lark, any_of, literal
from stillshape.pipelines.text.tokenizer import Tokenizer

_NOT_STRICT = 'With "strict": false on that tool, what cannot be enforced is passed over.'
_SPACE = r"/[ \n]{1,4}/?"


class ReplyGuide:
    """The parser says where the reply is, so the two cannot disagree. Reasoning and free text are not masked.

    `grammars` are by phase. That of "reasoning" closes it, and binds once its budget is spent.
    """

    def __init__(
        self,
        plan: ReplyPlan,
        grammars: Mapping[Phase, Grammar],
        tokenizer: Tokenizer,
        end_token_ids: Sequence[int],
        reasoning_budget: int | None = None,
    ) -> None:
        # Weakly, or the grammars would wait for the collector, which cannot see how large they are.
        self.parser = ReplyParser(plan, functools.partial(ReplyGuide._enter, weakref.proxy(self)))
        self._marks, self._grammars, self._tokenizer = plan.marks, grammars, tokenizer
        self._end_token_ids = list(end_token_ids)
        self._reasoning_left = reasoning_budget
        self._current = grammars.get("opening")

    def forbid(self, logits: Floats) -> None:
        if self.parser.phase == "reasoning" and self._reasoning_left == 0 and not self._current:
            self._current = self._grammars["reasoning"].after([])
        if self._current:
            self._current.forbid(logits)
        elif self.parser.phase == "reasoning" and "answer" in self._grammars:
            logits[self._end_token_ids] = -np.inf  # an answer is owed

    def allows(self, token_id: int) -> bool:
        """One token may complete a marker and go on past it, into a stretch whose grammar did not see it coming."""
        tokenizer = self._tokenizer
        if token_id in self._end_token_ids:
            return True
        data = tokenizer.token_bytes(token_id) if tokenizer.has_text(token_id) else b""
        turn = self.parser.leads_to(self._marks.by_token.get(token_id) or data.decode(errors="replace"))
        if turn is None:
            return True
        phase, text = turn
        if grammar := self._grammars.get(phase):
            return "\ufffd" not in text and grammar.accepts(self._marks.split(text))
        return phase != "calls"

    def advance(self, token_id: int) -> None:
        if self._current:
            self._current.advance(token_id)
        elif self._reasoning_left and self.parser.phase == "reasoning":
            self._reasoning_left -= 1

    def _enter(self, phase: Phase, text: str) -> None:
        grammar = None if phase == "reasoning" else self._grammars.get(phase)
        self._current = grammar.after(self._marks.split(text)) if grammar else None


def compile_grammars(
    compiler: GrammarCompiler, plan: ReplyPlan, chat: ChatRequest, options: GenerationOptions
) -> dict[Phase, Grammar]:
    """In a phase that has none, the model writes freely."""
    tools = chat.offer.callable if chat.offer else []
    if plan.calls and plan.calls.arguments is not None:
        # Our own translation relies on this: each schema is well formed, and the cases of a oneOf exclude one another.
        lark = Lark()
        each = [f"{json.dumps(tool.name + ' ')} {lark.json(tool.schema, strict=tool.strict)}" for tool in tools]
        with _naming_the_tool(compiler, plan.marks, None, tools):
            compiler.start(lark.source(" | ".join(each) or '""'), "tools")
    sources = _write_grammars(plan, chat.offer, options)
    grammars: dict[Phase, Grammar] = {}
    if calls := sources.pop("calls", None):
        with _naming_the_tool(compiler, plan.marks, plan.calls, tools):
            grammars["calls"] = compiler.start(calls, "tools")
    grammars |= {phase: compiler.start(source, options.answer_option or "tools") for phase, source in sources.items()}
    if chat.reasoning_budget is not None and plan.reasoning:
        lark = Lark(plan.marks.runs)
        grammars["reasoning"] = compiler.start(lark.source(lark.marker(plan.reasoning.closing)), "reasoning_budget")
    return grammars


def _write_grammars(plan: ReplyPlan, offer: ToolOffer | None, options: GenerationOptions) -> dict[Phase, str]:
    lark, reasoning = Lark(plan.marks.runs), plan.reasoning
    calls = (
        _write_calls(lark, plan.calls, offer.callable, offer.parallel) if plan.calls and plan.tools and offer else ""
    )
    sources: dict[Phase, str] = {"calls": lark.source(calls)} if calls else {}
    if offer and offer.required:
        allowed = [calls]
    elif options.answer_option:
        header = lark.marker(reasoning.answer_header) if reasoning else ""
        allowed = [*filter(None, [calls]), f"{header} {lark.answer(options)}"]
    else:
        return sources
    if reasoning is None or plan.start not in ("opening", "reasoning"):
        return sources | {"opening": lark.source(any_of(allowed))}
    if plan.start == "opening":
        sources["opening"] = lark.source(any_of([lark.marker(reasoning.opening), *allowed]))
    return sources | {"answer": lark.source(f"{lark.marker(reasoning.next_header) or _SPACE} {any_of(allowed)}")}


def _write_calls(lark: Lark, form: CallFormat, tools: Sequence[Tool], parallel: bool) -> str:
    after_name = lark.rule(lark.marker(*form.after_name)) if any(form.after_name) else ""
    named = any_of(f"{literal(tool.name)} {after_name} {_arguments(lark, form, tool)}" for tool in tools)
    call = lark.rule(f"{lark.marker(*form.before_name)} {named} {lark.marker(*form.after_arguments)}")
    more = f"({lark.marker(*form.separator)} {call})*" if parallel and form.separator else ""
    opening = f"{lark.marker(*form.opening, *form.leading)} {lark.marker(*form.after_opening)}"
    return lark.rule(f"{opening} {call} {more} {lark.marker(*form.closing)}")


def _arguments(lark: Lark, form: CallFormat, tool: Tool) -> str:
    if form.arguments is None:
        return lark.json(tool.schema, strict=tool.strict)
    try:
        return ArgumentGrammar(lark, form.arguments, tool.schema, strict=tool.strict).write()
    except Unenforceable as error:
        raise StillshapeError(
            f"The tool {tool.name!r} has a schema that cannot be enforced in this model's format ({form.name}): "
            f"{error}. {_NOT_STRICT}",
            "tools",
        ) from None


@contextlib.contextmanager
def _naming_the_tool(
    compiler: GrammarCompiler, marks: Marks, form: CallFormat | None, tools: Sequence[Tool]
) -> Iterator[None]:
    """If their grammar is refused, each is compiled alone: as a call, or with no format as JSON."""

    def fault_of(tool: Tool) -> str | None:
        lark = Lark(marks.runs)
        try:
            alone = _write_calls(lark, form, [tool], False) if form else lark.json(tool.schema, strict=tool.strict)
            compiler.start(lark.source(alone), "tools")
        except StillshapeError as error:
            return str(error).partition(": ")[2]
        return None

    try:
        yield
    except StillshapeError:
        for tool in tools:
            if (fault := fault_of(tool)) is not None:
                remedy = f" {_NOT_STRICT}" if tool.strict and fault_of(loosened(tool)) is None else ""
                message = f"The tool {tool.name!r} has a schema that cannot be enforced: {fault}.{remedy}"
                raise StillshapeError(message, "tools") from None
        raise
