"""The work that shares an engine: sequences that want logits, and what each does with them."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from stillshape.arrays import Floats
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.results import FinishReason, Generation, Timings, Token
from stillshape.pipelines.sampling.logprobs import ScoreTable, logprob_of
from stillshape.pipelines.sampling.sampler import Constraint, Sampler, TokenRules, likeliest_token
from stillshape.pipelines.scheduling.prefix_cache import Owner
from stillshape.pipelines.text.output import Output
from stillshape.pipelines.text.prompts import Prompt

_ARRIVALS = itertools.count()


class Request:
    """What the scheduler sees. Other threads only read it, or end it with `cancel` or `fail`."""

    def __init__(
        self, token_ids: Sequence[int], next_logits: int, reuse_prefix: bool, owner: Owner | None = None
    ) -> None:
        self.token_ids = list(token_ids)
        self.next_logits = next_logits  # the first position whose logits it has yet to receive
        self.reuse_prefix = reuse_prefix
        self.owner = owner or Owner()
        self.sets_checkpoints = reuse_prefix
        self.arrival = next(_ARRIVALS)  # orders the requests of all models
        self.on_progress: Callable[[Request], None] | None = None  # hears of each of its steps, and of a failure
        self.finished = False
        self.error: Exception | None = None

    @property
    def paused(self) -> bool:
        """Nobody is waiting for more. It is not run, and may lose its slot until somebody is."""
        return False

    def admitted(self, cached_tokens: int) -> None:
        """It has been given a slot that holds so many of its tokens."""

    def restored(self, cached_tokens: int) -> None:
        """Its slot now holds so many, with what has come from disk."""

    def receive(self, logits: Floats) -> None:
        """Take the logits at `next_logits`, and advance that. They are valid only during the call."""
        raise NotImplementedError

    def cancel(self) -> None:
        self.finished = True

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.error, self.finished = error, True
            self.report_progress()

    def report_progress(self) -> None:
        if listener := self.on_progress:
            listener(self)


class LogitsRequest(Request):
    def __init__(self, token_ids: Sequence[int], vocabulary: int) -> None:
        super().__init__(token_ids, 0, reuse_prefix=False)
        self.logits: Floats = np.empty((len(token_ids), vocabulary), np.float32)

    def receive(self, logits: Floats) -> None:
        self.logits[self.next_logits] = logits
        self.next_logits += 1
        if self.next_logits == len(self.token_ids):
            self.finished = True


class GenerationRequest(Request):
    """Puts an item in `unread` for each new token. With a `backlog`, it pauses while so many lie there.

    A `compact` request leaves its log-probabilities in their tables, and out of its items and its generation.
    A chat's message stays in its output.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        output: Output,
        rules: TokenRules,
        most_tokens: int,
        *,
        grammar: Constraint | None = None,
        owner: Owner | None = None,
        backlog: int | None = None,
        compact: bool = False,
    ) -> None:
        prompt_ids, scores_prompt = prompt.token_ids, options.prompt_logprobs is not None
        next_logits = 0 if scores_prompt else len(prompt_ids) - 1
        super().__init__(prompt_ids, next_logits, options.reuse_prefix, owner)
        self.prompt, self.options, self.output = prompt, options, output
        self.prompt_scores = ScoreTable() if scores_prompt else None  # for each prompt token but the first
        self.new_scores = None if options.logprobs is None else ScoreTable()
        self.unread: deque[Token] = deque()
        self.generation: Generation | None = None
        self._backlog = backlog
        self._compact = compact
        self._end_token_ids = rules.ends
        self._prompt_tokens = len(prompt_ids)
        self._asked = options.num_tokens_to_generate or options.max_new_tokens
        self._most_tokens = most_tokens if self._asked is None else min(self._prompt_tokens + self._asked, most_tokens)
        self.sampler = Sampler(prompt_ids, options, rules, grammar)
        self._pieces: list[str] = []
        self.cached_tokens = 0
        self._admitted_at = self.first_token_at = 0.0

    @property
    def paused(self) -> bool:
        return self._backlog is not None and len(self.unread) >= self._backlog

    def admitted(self, cached_tokens: int) -> None:
        if not self._admitted_at:
            self._admitted_at, self.cached_tokens = time.perf_counter(), cached_tokens

    def restored(self, cached_tokens: int) -> None:
        if not self.first_token_at:
            self.cached_tokens = cached_tokens

    @property
    def draft_room(self) -> int:
        """How many tokens may be guessed ahead."""
        return self._most_tokens - len(self.token_ids) - 1 if self.options.speculate else 0

    def receive(self, logits: Floats) -> None:
        if self.prompt_scores is not None and self.next_logits < self._prompt_tokens - 1:
            likeliest_token(logits)  # refuses NaN
            self.next_logits += 1
            follower, top_count = self.token_ids[self.next_logits], self.options.prompt_logprobs or 0
            self.prompt_scores.append(logprob_of(logits, follower, top_count))
        elif self._asked == 0:  # the server's way to score a prompt, or to cache it
            self.first_token_at = time.perf_counter()
            self.generation, self.finished = self._summarize("length"), True
        else:
            self._add_token(logits)

    def _add_token(self, logits: Floats) -> None:
        token_id = self.sampler.choose(logits, len(self._pieces))
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.token_ids.append(token_id)
        self.next_logits += 1
        logprob = None
        if self.new_scores is not None:
            self.new_scores.append(logprob := logprob_of(logits, token_id, self.options.logprobs or 0))
        reason = self._reason_to_finish(token_id)
        text, parts = self.output.push(token_id, is_end_token=reason == "stop", last=bool(reason))
        self._pieces.append(text)
        if reason := "stop" if self.output.stops.stopped else reason:
            self.generation = self._summarize(reason)
            if self.owner.boundaries is not None:  # the reply is a whole message too
                self.owner.boundaries.append(self.next_logits)
        self.unread.append(Token(token_id, text, None if self._compact else logprob, self.generation, parts))
        if reason:
            self.finished = True

    def _reason_to_finish(self, token_id: int) -> FinishReason | None:
        if token_id in self._end_token_ids:
            return "stop"
        if len(self.token_ids) - self._prompt_tokens == self._asked:
            return "length"
        return "capacity" if len(self.token_ids) == self._most_tokens else None

    def _summarize(self, reason: FinishReason) -> Generation:
        timings = Timings(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.cached_tokens,
            prompt_seconds=self.first_token_at - self._admitted_at,
            generation_seconds=time.perf_counter() - self.first_token_at,
        )
        logprobs, prompt_logprobs = (
            None if table is None or self._compact else list(table) for table in (self.new_scores, self.prompt_scores)
        )
        new_ids = self.token_ids[self._prompt_tokens :]
        message = None if self._compact else self.output.message()
        return Generation("".join(self._pieces), new_ids, reason, logprobs, timings, prompt_logprobs, message)
