"""Logprobs in OpenAI's two shapes."""

import re
from collections.abc import Sequence
from typing import Any

from stillshape.pipelines.detokenizing import Detokenizer
from stillshape.pipelines.prompts import Prompt
from stillshape.pipelines.results import Token, TokenLogprob
from stillshape.pipelines.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity; this is OpenAI's stand-in
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """What a token adds in the middle of a text, which may be part of a character."""
    name = tokenizer.token_name(token_id)
    if not tokenizer.has_text(token_id):
        return name.encode()
    # A decoder may drop the first token's space, so the second of a pair is read.
    text = tokenizer.decode_unchecked([token_id, token_id])[len(tokenizer.decode_unchecked([token_id])) :]
    if byte := _BYTE_TOKEN.fullmatch(name):
        return text.encode() if text == name else bytes.fromhex(byte[1])
    if "\ufffd" in tokenizer.decode_unchecked([token_id]) and set(name) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[character] for character in name)
    return text.encode()


def _spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token]) -> dict[str, Any]:
    """Special tokens are left out, as they are from the message."""

    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(tokenizer, token_id)
        return {"token": _spell(data), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    content = [
        describe(token.token_id, score.logprob) | {"top_logprobs": [describe(*pair) for pair in score.top.items()]}
        for token in tokens
        if (score := token.logprob) and tokenizer.has_text(token.token_id)
    ]
    return {"content": content, "refusal": None}


_Row = tuple[int, TokenLogprob | None, int]  # a token, its score, and where its text starts


class CompletionLogprobs:
    """Parallel lists with every token in them. Offsets count characters from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids)
        self._offset = len(prompt.text)

    def describe(self, tokens: Sequence[Token], prompt_scores: Sequence[TokenLogprob] | None) -> dict[str, Any]:
        rows = [] if prompt_scores is None else self._prompt_rows(prompt_scores)
        for token in tokens:
            rows.append((token.token_id, token.logprob, self._offset))
            self._offset += len(self._detokenizer.push(token.token_id, last=False))
        return {
            "tokens": [_spell(token_bytes(self._tokenizer, token_id)) for token_id, _, _ in rows],
            "token_logprobs": [score and max(score.logprob, _LOWEST) for _, score, _ in rows],
            "top_logprobs": [score and self._top(token_id, score) for token_id, score, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _prompt_rows(self, scores: Sequence[TokenLogprob]) -> list[_Row]:
        rows, offset, detokenizer = [], 0, Detokenizer(self._tokenizer, [])
        for token_id, score in zip(self._prompt.token_ids, [None, *scores], strict=True):
            rows.append((token_id, score, offset))
            offset += len(detokenizer.push(token_id, last=False))
            name = self._tokenizer.token_name(token_id)
            if not self._tokenizer.has_text(token_id) and self._prompt.text.startswith(name, offset):
                offset += len(name)  # a special token that the client typed
        return rows

    def _top(self, token_id: int, score: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in (score.top | {token_id: score.logprob}).items():
            top.setdefault(_spell(token_bytes(self._tokenizer, other)), max(logprob, _LOWEST))
        return top
