"""The log-probability of tokens that are given."""

from collections.abc import Sequence

from stillshape.arrays import Floats
from stillshape.pipelines.sampling.logprobs import logprobs_of
from stillshape.pipelines.sampling.sampler import likeliest_token
from stillshape.pipelines.scheduling.prefix_cache import Owner
from stillshape.pipelines.scheduling.requests import Request


class PromptScores(Request):
    """Reads the prompt for all its continuations, and scores the first token of each."""

    def __init__(self, prompt_ids: Sequence[int], first_tokens: Sequence[int], cache_salt: object) -> None:
        super().__init__(prompt_ids, len(prompt_ids) - 1, reuse_prefix=True, owner=Owner(cache_salt))
        self._first_tokens = first_tokens
        self.scores: list[float] = []

    def receive(self, logits: Floats) -> None:
        likeliest_token(logits)  # refuses NaN
        self.scores = logprobs_of(logits, self._first_tokens)
        self.finished = True


class ContinuationScore(Request):
    """Sums the scores of a continuation's later tokens. The last of them needs no step of its own."""

    def __init__(self, prompt_ids: Sequence[int], continuation: Sequence[int], cache_salt: object) -> None:
        super().__init__([*prompt_ids, *continuation[:-1]], len(prompt_ids), reuse_prefix=True, owner=Owner(cache_salt))
        self.sets_checkpoints = False  # they would replace the prompt's, which the other continuations need
        self._followers = iter(continuation[1:])
        self.score = 0.0

    def receive(self, logits: Floats) -> None:
        likeliest_token(logits)
        self.score += logprobs_of(logits, [next(self._followers)])[0]
        self.next_logits += 1
        if self.next_logits == len(self.token_ids):
            self.finished = True
