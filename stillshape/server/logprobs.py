"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence
from typing import Any

from stillshape.pipelines.results import TokenLogprob
from stillshape.pipelines.text.tokenizer import Tokenizer
from stillshape.server.aligning import Placed

Scored = tuple[Placed, TokenLogprob | None]  # a prompt's first token has no score

_LOWEST = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Scored]) -> dict[str, Any]:
    def describe(data: bytes, logprob: float) -> dict[str, Any]:
        return {"token": _spell(data), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    def likeliest(score: TokenLogprob) -> list[dict[str, Any]]:
        return [describe(tokenizer.token_bytes(token_id), logprob) for token_id, logprob in score.top.items()]

    entries = [
        describe(token.data, score.logprob) | {"top_logprobs": likeliest(score)} for token, score in tokens if score
    ]
    return {"content": entries, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer, tokens: Sequence[Scored]) -> dict[str, Any]:
    def likeliest(token: Placed, score: TokenLogprob) -> dict[str, float]:
        """The token itself is among them, under the spelling that it has in the text."""
        top: dict[str, float] = {}
        for other, logprob in score.top.items():
            data = token.data if other == token.token_id else tokenizer.token_bytes(other)
            top.setdefault(_spell(data), max(logprob, _LOWEST))
        top.setdefault(_spell(token.data), max(score.logprob, _LOWEST))
        return top

    return {
        "tokens": [_spell(token.data) for token, _ in tokens],
        "token_logprobs": [score and max(score.logprob, _LOWEST) for _, score in tokens],
        "top_logprobs": [score and likeliest(token, score) for token, score in tokens],
        "text_offset": [token.offset for token, _ in tokens],
    }


def _spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
