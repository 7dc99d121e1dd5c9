"""Which grammar binds a chat's reply, if any. The parser says where the reply is, so the two cannot disagree."""

import functools
import weakref
from collections.abc import Mapping

import numpy as np

from stillshape.arrays import Floats
from stillshape.pipelines.sampling.grammar import Grammar
from stillshape.pipelines.text.reply.parser import Phase, ReplyParser, ReplyPlan
from stillshape.pipelines.text.tokenizer import Tokenizer


class ReplyGuide:
    """Reasoning and free text are not masked, so they are what the model would write with no tools to keep to.

    `grammars` are by phase. That of "reasoning" closes it, and binds once its budget is spent.
    """

    def __init__(
        self,
        plan: ReplyPlan,
        grammars: Mapping[Phase, Grammar],
        tokenizer: Tokenizer,
        end_token_ids: list[int],
        reasoning_budget: int | None = None,
    ) -> None:
        # Weakly, or the grammars would wait for the collector, which cannot see how large they are.
        self.parser = ReplyParser(plan, functools.partial(ReplyGuide._enter, weakref.proxy(self)))
        self._marks, self._grammars, self._tokenizer = plan.marks, grammars, tokenizer
        self._end_token_ids = end_token_ids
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
