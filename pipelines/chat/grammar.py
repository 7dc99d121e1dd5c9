"""What binds a reply: the grammars of its calls and of an answer with a shape, and which of them applies when.

They are compiled before the request is submitted, so no step waits for one.
"""

import dataclasses
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.formats import CallFormat, Marks
from stillshape.pipelines.chat.parser import Phase, ReplyParser, ReplyPlan
from stillshape.pipelines.chat.request import ChatRequest, Tool, ToolOffer
from stillshape.pipelines.chat.schema_grammar import SchemaGrammar
from stillshape.pipelines.chat.schemas import Document, Unenforceable
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.grammar import Grammar, GrammarCompiler, Lark, any_of, literal, regex
from stillshape.pipelines.text.tokenizer import Tokenizer

_NOT_STRICT = 'Without "strict": true on that tool, what cannot be enforced is passed over.'
_KEPT = 8  # sets of grammars. An agent sends the same tools on every turn


class _Compiled(NamedTuple):
    grammars: dict[Phase, Grammar]  # in a phase that has none, the model writes freely
    tools: list[Tool]  # with the schemas that they are held to


class Constraints:
    """One model's."""

    def __init__(self, tokenizer: Tokenizer, marks: Marks, width: int, end_token_ids: list[int]) -> None:
        self._tokenizer, self._end_token_ids = tokenizer, end_token_ids
        self._compiler = GrammarCompiler(tokenizer, width, end_token_ids, marks.by_token)
        self._kept: dict[str, _Compiled] = {}  # the latest used is last

    def whole_text(self, options: GenerationOptions) -> Grammar:
        return self._compiled(ReplyPlan(Marks({}, ())), None, options).grammars["opening"].after([])

    def guide(self, plan: ReplyPlan, chat: ChatRequest, options: GenerationOptions) -> "ReplyGuide":
        grammars, tools = self._compiled(plan, chat.offer, options)
        if chat.reasoning_budget is not None and plan.reasoning:
            lark = Lark(plan.marks.runs)
            closing = self._compiler.compile(lark.source(lark.marker(plan.reasoning.closing)), "reasoning_budget")
            grammars = grammars | {"reasoning": closing}
        plan = dataclasses.replace(plan, tools={tool.name: tool.schema for tool in tools})
        return ReplyGuide(plan, grammars, self._tokenizer, self._end_token_ids, chat.reasoning_budget)

    def _compiled(self, plan: ReplyPlan, offer: ToolOffer | None, options: GenerationOptions) -> _Compiled:
        calls = offer and (
            offer.required,
            offer.parallel,
            [(each.name, each.schema, each.strict) for each in offer.callable],
        )
        key = json.dumps(
            [plan.start, bool(plan.reasoning), calls, options.response_format, options.choices, options.regex]
        )
        self._kept[key] = compiled = self._kept.pop(key, None) or self._compile(plan, offer, options)
        for oldest in list(self._kept)[:-_KEPT]:
            self._kept.pop(oldest, None)
        return compiled

    def _compile(self, plan: ReplyPlan, offer: ToolOffer | None, options: GenerationOptions) -> _Compiled:
        grammars: dict[Phase, Grammar] = {}
        if plan.calls and offer and offer.callable:
            try:
                grammars["calls"] = self._compile_calls(plan.marks, plan.calls, offer.callable, offer.parallel)
            except StillshapeError:  # each alone shows which is at fault
                offer = offer._replace(
                    callable=[self._enforceable(plan.marks, plan.calls, tool) for tool in offer.callable]
                )
                grammars["calls"] = self._compile_calls(plan.marks, plan.calls, offer.callable, offer.parallel)
        for phase, source in _write_bound_phases(plan, offer, options).items():
            grammars[phase] = self._compiler.compile(source, options.answer_option or "tools")
        return _Compiled(grammars, offer.callable if offer else [])

    def _compile_calls(self, marks: Marks, form: CallFormat, tools: Sequence[Tool], parallel: bool) -> Grammar:
        lark = Lark(marks.runs)
        try:
            return self._compiler.compile(
                lark.source(_write_calls(lark, form, tools, parallel, may_be_bare=True)), "tools"
            )
        except Unenforceable as error:
            raise StillshapeError(f"tools cannot be enforced: {error}", "tools") from None

    def _enforceable(self, marks: Marks, form: CallFormat, tool: Tool) -> Tool:
        """One that is not strict is never refused: at worst, it takes any arguments."""
        try:
            self._compile_calls(marks, form, [tool], False)
        except StillshapeError as error:
            if tool.strict:
                reason = str(error).partition(": ")[2]
                message = f"The tool {tool.name!r} has a schema that cannot be enforced: {reason}. {_NOT_STRICT}"
                raise StillshapeError(message, "tools") from None
            return tool._replace(schema={"type": "object"})
        return tool


class ReplyGuide:
    """The parser says where the reply is, so the two cannot disagree. Reasoning and free text are not masked.

    `grammars` are by phase. That of "reasoning" closes it, and binds once its budget is spent.
    """

    def __init__(
        self,
        plan: ReplyPlan,
        grammars: Mapping[Phase, Grammar],
        tokenizer: Tokenizer,
        end_token_ids: list[int],
        reasoning_budget: int | None,
    ) -> None:
        # Weakly, or the grammars would wait for the collector, which cannot see how large they are.
        self.parser = ReplyParser(plan, weakref.proxy(self))
        self._marks, self._grammars, self._tokenizer = plan.marks, grammars, tokenizer
        self._end_token_ids = end_token_ids
        self._reasoning_left = reasoning_budget
        self._current = grammars["opening"].after([]) if "opening" in grammars else None

    def allows(self, token_id: int) -> bool:
        is_reasoning = self.parser.phase == "reasoning"
        if is_reasoning and self._reasoning_left == 0 and not self._current:
            self._current = self._grammars["reasoning"].after([])
        if self._current and not self._current.allows(token_id):
            return False
        if token_id in self._end_token_ids:
            return not (is_reasoning and "answer" in self._grammars)  # an answer is owed
        return self._fits_next_phase(token_id)

    def forbid(self, logits: Floats) -> None:
        if self._current:
            self._current.forbid(logits)
        elif self.parser.phase == "reasoning" and "answer" in self._grammars:
            logits[self._end_token_ids] = -np.inf

    def advance(self, token_id: int) -> None:
        if self._current:
            self.parser.next_is_text = self._current.takes_as_text(token_id)
            self._current.advance(token_id)
        elif self._reasoning_left and self.parser.phase == "reasoning":
            self._reasoning_left -= 1

    def enter(self, phase: Phase, text: str) -> None:
        grammar = None if phase == "reasoning" else self._grammars.get(phase)
        self._current = grammar.after(self._marks.split(text)) if grammar else None

    def accepts_calls(self, text: str, *, whole: bool) -> bool:
        return "calls" in self._grammars and self._grammars["calls"].after([]).accepts(
            self._marks.split(text), whole=whole
        )

    def _fits_next_phase(self, token_id: int) -> bool:
        """One token may complete a marker and go on past it, into a stretch whose grammar did not see it coming."""
        tokenizer = self._tokenizer
        data = tokenizer.token_bytes(token_id) if tokenizer.has_text(token_id) else b""
        turn = self.parser.leads_to(self._marks.by_token.get(token_id) or data.decode(errors="replace"))
        if turn is None:
            return True
        phase, text = turn
        if grammar := self._grammars.get(phase):
            return "\ufffd" not in text and grammar.after([]).accepts(self._marks.split(text))
        return phase != "calls"


def _write_bound_phases(plan: ReplyPlan, offer: ToolOffer | None, options: GenerationOptions) -> dict[Phase, str]:
    """Where the reply must be a call, or an answer of some shape."""
    lark, reasoning, is_forced = Lark(plan.marks.runs), plan.reasoning, bool(offer and offer.required)
    if not (is_forced or options.answer_option):
        return {}
    allowed = []
    if plan.calls and offer and offer.callable:
        allowed.append(
            _write_calls(lark, plan.calls, offer.callable, offer.parallel, may_be_bare=not plan.calls.opening)
        )
    if not is_forced:
        allowed.append(f"{lark.marker(reasoning.answer_header) if reasoning else ''} {_write_answer(lark, options)}")
    space = '" "?' if reasoning and reasoning.space_before_header else ""
    if reasoning is None or plan.start not in ("opening", "reasoning"):
        return {"opening": lark.source(f"{space} {any_of(allowed)}")}
    sources: dict[Phase, str] = {}
    if plan.start == "opening":
        opening = lark.marker(reasoning.opening, "\n" + reasoning.opening)
        sources["opening"] = lark.source(f"{space} {any_of([opening, *allowed])}")
    before_answer = lark.marker(reasoning.next_header) or r"/\n{1,4}/?"
    return sources | {"answer": lark.source(f"{before_answer} {space} {any_of(allowed)}")}


def _write_answer(lark: Lark, options: GenerationOptions) -> str:
    if options.choices is not None:
        return lark.terminal(any_of(map(literal, options.choices)))
    if options.regex is not None:
        return lark.terminal(regex(options.regex))
    try:
        return SchemaGrammar(lark, Document(options.response_format or {}, strict=True)).write()
    except Unenforceable as error:
        raise StillshapeError(
            f"response_format has a schema that cannot be enforced: {error}.", "response_format"
        ) from None


def _write_calls(lark: Lark, form: CallFormat, tools: Sequence[Tool], parallel: bool, *, may_be_bare: bool) -> str:
    after_name, before_name = lark.marker(*form.after_name), lark.marker(*form.before_name)
    after_name = after_name and lark.rule(after_name)
    rests = {  # what follows each name
        tool.name: lark.rule(
            f"{after_name} {lark.marker(form.before_arguments_of(tool.name))} "
            + SchemaGrammar(lark, Document(tool.schema, strict=tool.strict), form.arguments).write()
        )
        for tool in tools
    }
    ending = lark.marker(*form.after_arguments)
    call = lark.rule(f"{any_of(f'{literal(name)} {rest}' for name, rest in rests.items())} {ending}")
    opening = f"{lark.marker(*form.opening, *form.leading)} {lark.marker(*form.after_opening)} {before_name} {call}"
    firsts = [opening] if form.opening else []
    if may_be_bare and (bare := (*form.bare, *form.bare_leading)):
        # Each is one text with its name, or the lexer could take "to=s" for the start of "to=self" and not go back.
        named = (f"{lark.marker(*(start + name for start in bare))} {rest}" for name, rest in rests.items())
        firsts.append(f"{any_of(named)} {ending}" if form.before_arguments else f"{lark.marker(*bare)} {call}")
    more = f"({lark.marker(*form.separator)} {before_name} {call})*" if parallel and form.separator else ""
    return lark.rule(f"{any_of(firsts)} {more} {lark.marker(*form.closing)}")
