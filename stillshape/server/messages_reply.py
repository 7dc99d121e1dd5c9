"""A reply as Anthropic's message, and as its events."""

import json
import secrets
from collections.abc import Iterator

from stillshape.server.block_reply import Block, BlockReply
from stillshape.server.inner import Json
from stillshape.server.preparing import Choice

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send reasoning back only if it has one


class MessagesReply(BlockReply):
    def __init__(self, name: str, choice: Choice) -> None:
        super().__init__(choice)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": name}

    def _whole(self) -> Json:
        """A call that was cut short is left out, since its input would have to be a whole object."""
        blocks = [block for block in self._blocks if not (block.kind == "call" and self._is_cut_short(block))]
        content = [_content(block, block.text) for block in blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage(len(self._generation.token_ids))}

    def _beginning(self) -> Iterator[Json]:
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0),
        }
        yield {"type": "message_start", "message": message}

    def _opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _delta(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(len(self._generation.token_ids))}
        yield {"type": "message_stop"}

    def _stop(self) -> Json:
        found = self._request.stop_filter.found
        ended = "stop_sequence" if found else "tool_use" if self._transcript.calls else "end_turn"
        reasons = {"stop": ended, "length": "max_tokens", "capacity": "model_context_window_exceeded"}
        return {"stop_reason": reasons[self._generation.finish_reason], "stop_sequence": found}

    def _usage(self, new_tokens: int) -> Json:
        """Here the input's tokens leave out those that were cached."""
        cached = self._request.cached_tokens
        counts = {"input_tokens": self._prompt_tokens - cached, "output_tokens": new_tokens}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}
