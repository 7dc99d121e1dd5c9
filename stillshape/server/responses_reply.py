"""A reply as OpenAI's response object, and as its events."""

import secrets
import time
from collections.abc import Iterator

from stillshape.server.block_reply import Block, BlockReply
from stillshape.server.inner import Json
from stillshape.server.preparing import Choice

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlockReply):
    def __init__(self, name: str, echoed: Json, choice: Choice) -> None:
        super().__init__(choice)
        self._id = secrets.token_hex(12)
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": name}
        self._head |= {**echoed, "error": None, "incomplete_details": None}

    def _whole(self) -> Json:
        generation, output = self._generation, [self._item(block) for block in self._blocks]
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(generation.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._transcript.reasoning_tokens},
            "total_tokens": self._prompt_tokens + len(generation.token_ids),
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        status = {"status": "completed"} if generation.finish_reason == "stop" else cut
        return {**self._head, **status, "output": output, "usage": usage}

    def _numbered(self, event: Json) -> Json:
        return {**event, "sequence_number": self.events_sent}

    def _beginning(self) -> Iterator[Json]:
        response = {**self._head, "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, empty=True)}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block, "")}

    def _delta(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta") | {"delta": text}

    def _closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done") | {"name": block.name, "arguments": block.text}
        else:
            yield self._text_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block, block.text)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _ending(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _item(self, block: Block, *, empty: bool = False) -> Json:
        status = "in_progress" if empty else "incomplete" if self._is_cut_short(block) else "completed"
        head = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": "" if empty else block.text}
            return {**head, "type": "function_call", **call}
        own = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return {**head, **own, "content": [] if empty else [_part(block, block.text)]}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:x}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str) -> Json:
        event = {"type": f"response.{_EVENT_STEMS[block.kind]}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "content" else event


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
