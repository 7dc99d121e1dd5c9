"""The grammars of a reply's bound stretches: its calls, and an answer that has a shape to keep."""

from collections.abc import Sequence
from typing import NamedTuple

from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.argument_grammar import ArgumentGrammar
from stillshape.pipelines.sampling.lark import Lark, any_of, literal, regex
from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.sampling.tool_offer import Tool, ToolOffer
from stillshape.pipelines.text.reply.formats import CallFormat
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.parser import ReplyPlan
from stillshape.pipelines.text.reply.schemas import Unenforceable

NOT_STRICT = 'With "strict": false on that tool, what cannot be enforced is passed over.'
_SPACE = r"/[ \n]{1,4}/?"


class ReplyGrammars(NamedTuple):
    """Lark sources. Where there is none, the model writes freely."""

    opening: str | None = None
    answer: str | None = None  # after reasoning
    calls: str | None = None


def write_reply_grammars(plan: ReplyPlan, offer: ToolOffer | None, options: GenerationOptions) -> ReplyGrammars:
    lark, reasoning = Lark(plan.marks), plan.reasoning
    calls = write_calls(lark, plan.calls, offer.callable, offer.parallel) if plan.calls and plan.tools and offer else ""
    only_calls = lark.source(calls) if calls else None
    if offer and offer.required:
        allowed = [calls]
    elif options.answer_option:
        header = lark.marker(reasoning.answer_header) if reasoning else ""
        allowed = [*filter(None, [calls]), f"{header} {write_answer(lark, options)}"]
    else:
        return ReplyGrammars(calls=only_calls)
    if reasoning is None or plan.start not in ("opening", "reasoning"):
        return ReplyGrammars(lark.source(any_of(allowed)), calls=only_calls)
    opening = lark.source(any_of([lark.marker(reasoning.opening), *allowed])) if plan.start == "opening" else None
    return ReplyGrammars(
        opening, lark.source(f"{lark.marker(reasoning.next_header) or _SPACE} {any_of(allowed)}"), only_calls
    )


def write_answer(lark: Lark, options: GenerationOptions) -> str:
    if options.response_format is not None:
        return lark.json(options.response_format)
    if options.choices is not None:
        return lark.terminal(any_of(map(literal, options.choices)))
    assert options.regex is not None
    return lark.terminal(regex(options.regex))


def write_calls(lark: Lark, form: CallFormat, tools: Sequence[Tool], parallel: bool) -> str:
    after_name = lark.rule(lark.marker(*form.after_name)) if any(form.after_name) else ""
    named = any_of(f"{literal(tool.name)} {after_name} {_arguments(lark, form, tool)}" for tool in tools)
    call = lark.rule(f"{lark.marker(*form.before_name)} {named} {lark.marker(*form.after_arguments)}")
    more = f"({lark.marker(*form.separator)} {call})*" if parallel and form.separator else ""
    opening = f"{lark.marker(*form.opening, *form.leading)} {lark.marker(*form.after_opening)}"
    return lark.rule(f"{opening} {call} {more} {lark.marker(*form.closing)}")


def write_alone(marks: Marks, form: CallFormat | None, tool: Tool) -> str:
    """One tool's grammar, or with no format its schema's as JSON. It shows which of many is at fault."""
    lark = Lark(marks)
    return lark.source(write_calls(lark, form, [tool], False) if form else lark.json(tool.schema, strict=tool.strict))


def _arguments(lark: Lark, form: CallFormat, tool: Tool) -> str:
    if form.arguments is None:
        return lark.json(tool.schema, strict=tool.strict)
    try:
        return ArgumentGrammar(lark, form.arguments, tool.schema, strict=tool.strict).write()
    except Unenforceable as error:
        raise GrammarError(
            f"The tool {tool.name!r} has a schema that cannot be enforced in this model's format ({form.name}): "
            f"{error}. {NOT_STRICT}",
            "tools",
        ) from None
