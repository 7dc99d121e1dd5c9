"""What generation returns."""

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "capacity"]


@dataclass(frozen=True)
class TokenLogprob:
    """Under the model's own distribution: before temperature, penalties and filters."""

    logprob: float
    top: dict[int, float]  # token id -> logprob, likeliest first


@dataclass(frozen=True)
class Timings:
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that were not computed again
    prompt_seconds: float  # from getting a slot until the first new token was chosen
    generation_seconds: float  # from the first new token to the last


@dataclass(frozen=True)
class Generation:
    """The new part of one sequence. An end-of-text token is in `token_ids` but not in `text`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    timings: Timings
    prompt_logprobs: list[TokenLogprob] | None = None  # for each prompt token but the first
    message: dict[str, Any] | None = None  # of a chat: role, content, and any reasoning_content and tool_calls


@dataclass(frozen=True)
class Part:
    """A piece of a chat's message. For "call" the text is the tool's name, and "arguments" join to its JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    call_id: str | None = None


@dataclass(frozen=True)
class Token:
    """One item of a stream. Its text is empty while it may be part of a character or of a stop string."""

    token_id: int
    text: str
    logprob: TokenLogprob | None = None
    generation: Generation | None = None  # on the last item: the whole result
    parts: tuple[Part, ...] = ()  # in a chat: what it adds to the message


@dataclass(frozen=True)
class TextGenerationOutput:
    sequences: list[str]  # each prompt with its continuation
    generations: list[Generation]
