"""Compiling what a request's text must keep to. It is done before the request is submitted, so no step waits for it."""

import json

from stillshape.pipelines.opening.chats import Chat
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.grammar import Grammar, GrammarCompiler
from stillshape.pipelines.sampling.guide import ReplyGuide
from stillshape.pipelines.sampling.lark import Lark
from stillshape.pipelines.sampling.reply_grammar import NOT_STRICT, write_alone, write_answer, write_reply_grammars
from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.sampling.tool_offer import Tool, loosened
from stillshape.pipelines.text.reply.formats import CallFormat
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.parser import Phase
from stillshape.pipelines.text.tokenizer import Tokenizer


class Constraints:
    def __init__(self, tokenizer: Tokenizer, marks: Marks, vocabulary: int, end_token_ids: list[int]) -> None:
        self._tokenizer, self._marks, self._end_token_ids = tokenizer, marks, end_token_ids
        self._compiler = GrammarCompiler(tokenizer, vocabulary, end_token_ids, marks.by_token)

    def whole_text(self, options: GenerationOptions) -> Grammar:
        if options.response_format is not None:
            return self._compiler.start(options.response_format)
        lark = Lark(self._marks)
        return self._compiler.start_lark(lark.source(write_answer(lark, options)), options.answer_option or "")

    def guide(self, chat: Chat, options: GenerationOptions) -> ReplyGuide:
        plan, offer, budget = chat.plan, chat.settings.offer, chat.settings.reasoning_budget
        tools = offer.callable if offer else []
        if plan.calls and plan.calls.arguments is not None:
            self._check_schemas(tools)
        sources = write_reply_grammars(plan, offer, options)
        grammars: dict[Phase, Grammar] = {}
        if sources.calls:
            try:
                grammars["calls"] = self._compiler.start_lark(sources.calls, "tools")
            except GrammarError:
                for tool in tools:
                    self._check(tool, plan.calls)
                raise
        if sources.opening:
            grammars["opening"] = self._compiler.start_lark(sources.opening, options.answer_option or "tools")
        if sources.answer:
            grammars["answer"] = self._compiler.start_lark(sources.answer, options.answer_option or "tools")
        if budget is not None and plan.reasoning:
            lark = Lark(plan.marks)
            grammars["reasoning"] = self._compiler.start_lark(
                lark.source(lark.marker(plan.reasoning.closing)), "thinking"
            )
        return ReplyGuide(plan, grammars, self._tokenizer, self._end_token_ids, budget)

    def _check_schemas(self, tools: list[Tool]) -> None:
        """Our own translation relies on this: each is well formed, and the cases of a oneOf exclude one another."""
        lark = Lark(self._marks)
        each = [f"{json.dumps(tool.name + ' ')} {lark.json(tool.schema, strict=tool.strict)}" for tool in tools]
        try:
            self._compiler.start_lark(lark.source(" | ".join(each) or '""'), "tools")
        except GrammarError:
            for tool in tools:
                self._check(tool, None)
            raise

    def _check(self, tool: Tool, form: CallFormat | None) -> None:
        try:
            self._compiler.start_lark(write_alone(self._marks, form, tool), "tools")
        except GrammarError as error:
            reason = str(error).partition(": ")[2]
            remedy = f" {NOT_STRICT}" if tool.strict and self._compiles_loosely(tool, form) else ""
            raise GrammarError(
                f"The tool {tool.name!r} has a schema that cannot be enforced: {reason}.{remedy}", "tools"
            ) from None

    def _compiles_loosely(self, tool: Tool, form: CallFormat | None) -> bool:
        try:
            self._compiler.start_lark(write_alone(self._marks, form, loosened(tool)), "tools")
        except GrammarError:
            return False
        return True
