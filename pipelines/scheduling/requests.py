"""The work that shares an engine: sequences that want logits, and what each does with them."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from stillshape.arrays import Floats
from stillshape.pipelines.drafts.lookup import PromptLookup
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.results import FinishReason, Generation, Timings, Token
from stillshape.pipelines.sampling import filters
from stillshape.pipelines.sampling.choosing import Constraint, TokenChooser, likeliest_token
from stillshape.pipelines.sampling.score_table import ScoreTable
from stillshape.pipelines.text.detokenizing import Detokenizer
from stillshape.pipelines.text.prompts import Prompt
from stillshape.pipelines.text.reply.transcript import Transcript
from stillshape.pipelines.text.stopping import StopFilter
from stillshape.pipelines.text.tokenizer import Tokenizer


class Request:
    """What the scheduler sees. Other threads only read it, or end it with `cancel` or `fail`."""

    def __init__(
        self, token_ids: Sequence[int], next_logits: int, reuse_prefix: bool, cache_salt: object = None
    ) -> None:
        self.token_ids = list(token_ids)
        self.next_logits = next_logits  # the first position whose logits it has yet to receive
        self.reuse_prefix = reuse_prefix
        self.cache_salt = cache_salt  # prefixes are shared only where this is equal
        self.sets_checkpoints = reuse_prefix
        self.caller: object = object()  # equal for the requests of one call, which take turns with other calls'
        self.finished = False
        self.error: Exception | None = None

    @property
    def paused(self) -> bool:
        """Nobody is waiting for more. It is not run, and may lose its slot until somebody is."""
        return False

    def admitted(self, cached_tokens: int) -> None:
        """It has been given a slot that holds so many of its tokens."""

    def receive(self, logits: Floats) -> None:
        """Take the logits at `next_logits`, and advance that. They are valid only during the call."""
        raise NotImplementedError

    def cancel(self) -> None:
        self.finished = True

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.error, self.finished = error, True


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
    Its message stays in its transcript.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        tokenizer: Tokenizer,
        end_token_ids: list[int],
        sequence_length: int,
        backlog: int | None = None,
        grammar: Constraint | None = None,
        compact: bool = False,
        transcript: Transcript | None = None,
    ) -> None:
        prompt_ids, scores_prompt = prompt.token_ids, options.prompt_logprobs is not None
        next_logits = 0 if scores_prompt else len(prompt_ids) - 1
        super().__init__(prompt_ids, next_logits, bool(options.reuse_prefix), options.cache_salt)
        self.transcript = transcript  # of a chat
        self.prompt_scores = ScoreTable() if scores_prompt else None  # for each prompt token but the first
        self.new_scores = None if options.logprobs is None else ScoreTable()
        self.unread: deque[Token] = deque()
        self.generation: Generation | None = None
        self.lookup = PromptLookup()
        self._options = options
        self._tokenizer = tokenizer
        self._backlog = backlog
        self._compact = compact
        self._end_token_ids = end_token_ids
        self._prompt_tokens = len(prompt_ids)
        self._asked = options.num_tokens_to_generate or options.max_new_tokens
        most_new = sequence_length if self._asked is None else self._asked
        self._most_tokens = min(self._prompt_tokens + most_new, sequence_length)
        self.chooser = TokenChooser(prompt_ids, options, end_token_ids, grammar)
        self._detokenizer = Detokenizer(tokenizer, prompt.continued_ids)
        self.stop_filter = StopFilter(options.stop)
        self._pieces: list[str] = []
        self.cached_tokens = 0
        self._admitted_at = self.first_token_at = 0.0

    @property
    def paused(self) -> bool:
        return self._backlog is not None and len(self.unread) >= self._backlog

    def admitted(self, cached_tokens: int) -> None:
        if not self._admitted_at:
            self._admitted_at, self.cached_tokens = time.perf_counter(), cached_tokens

    @property
    def draft_room(self) -> int:
        """How many tokens may be guessed ahead."""
        return self._most_tokens - len(self.token_ids) - 1 if self._options.speculate else 0

    def receive(self, logits: Floats) -> None:
        if self.prompt_scores is not None and self.next_logits < self._prompt_tokens - 1:
            likeliest_token(logits)  # refuses NaN
            self.next_logits += 1
            follower, top_count = self.token_ids[self.next_logits], self._options.prompt_logprobs or 0
            self.prompt_scores.append(filters.logprob_of(logits, follower, top_count))
        elif self._asked == 0:  # the server's way to score a prompt, or to cache it
            self.first_token_at = time.perf_counter()
            self.generation, self.finished = self._summarize("length"), True
        else:
            self._add_token(logits)

    def _add_token(self, logits: Floats) -> None:
        token_id = self.chooser.choose(logits, len(self._pieces))
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.token_ids.append(token_id)
        self.next_logits += 1
        logprob = None
        if self.new_scores is not None:
            self.new_scores.append(logprob := filters.logprob_of(logits, token_id, self._options.logprobs or 0))
        reason = self._reason_to_finish(token_id)
        piece = self._detokenizer.push(None if reason == "stop" else token_id, last=bool(reason))
        special = self._tokenizer.token_name(token_id) if self._tokenizer.is_special(token_id) else ""
        if self.transcript:
            text, parts = self.transcript.push(token_id, piece, special, self.stop_filter, last=bool(reason))
        else:
            text, parts = self.stop_filter.push(piece, special, last=bool(reason)), ()
        self._pieces.append(text)
        if reason := "stop" if self.stop_filter.stopped else reason:
            self.generation = self._summarize(reason)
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
        message = self.transcript.message() if self.transcript and not self._compact else None
        return Generation("".join(self._pieces), new_ids, reason, logprobs, timings, prompt_logprobs, message)
