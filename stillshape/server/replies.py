"""What every API's reply has in common. A large one is made and sent a piece at a time, so it holds nobody up."""

import json
from array import array
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Send

from stillshape.pipelines.chat.transcript import Transcript
from stillshape.pipelines.results import Generation, Part, Token
from stillshape.pipelines.scheduling.requests import GenerationRequest

Json = dict[str, Any]
Arrivals = Iterator[tuple[int, Token | None]]  # as `Job.drain` gives them
Aside = Callable[[Callable[[], bytes]], Awaitable[bytes]]  # runs work off the event loop

_PIECE_BYTES = 1 << 16
_ITEMS_AT_ONCE = 128
_CHARACTERS_AT_ONCE = 1 << 16


class Reply:
    """Use `whole` once the requests have finished, or give `events` all that arrives."""

    has_logprobs = False  # which are too slow for the event loop
    stream_type = b"text/event-stream; charset=utf-8"
    last_bytes = b""
    events_sent = 0  # where they are numbered

    def whole(self) -> Json | list[Json]:
        raise NotImplementedError

    def sign_of_life(self) -> Iterator[str]:
        """The stream's opening the first time, and then what its clients count as activity."""
        raise NotImplementedError

    def events(self, arrivals: Arrivals) -> Iterator[str]:
        raise NotImplementedError


def transcript_of(request: GenerationRequest) -> Transcript:
    assert isinstance(request.output, Transcript)
    return request.output


@dataclass
class Block:
    index: int
    kind: str  # "reasoning", "content" or "call"
    name: str = ""
    call_id: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """A row of blocks, each of reasoning, text or one call. Responses and Anthropic's messages are such."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request, self._transcript = request, transcript_of(request)
        self._prompt_tokens = len(request.prompt.token_ids)
        self._blocks: list[Block] = []

    def whole(self) -> Json:
        for token in self._request.unread:
            for part in token.parts:
                self._add(part)
        return self._whole()

    def events(self, arrivals: Arrivals) -> Iterator[str]:
        return self._written(event for _, token in arrivals for event in self._events_of(token))

    def sign_of_life(self) -> Iterator[str]:
        return self._written(self._still_working() if self.events_sent else self._beginning())

    def _written(self, events: Iterator[Json]) -> Iterator[str]:
        for event in events:
            yield f"event: {event['type']}\n"
            yield from event_pieces(iter([self._numbered(event)]))
            self.events_sent += 1

    def _events_of(self, token: Token | None) -> Iterator[Json]:
        for part in token.parts if token else ():
            if self._add(part):
                if len(self._blocks) > 1:
                    yield from self._closing(self._blocks[-2])
                yield from self._opening(self._blocks[-1])
            if part.kind != "call":
                yield self._delta(self._blocks[-1], part.text)
        if token is None:
            if self._blocks:
                yield from self._closing(self._blocks[-1])
            yield from self._ending()

    def _add(self, part: Part) -> bool:
        """Whether it began a block."""
        if part.kind == "call":
            self._blocks.append(Block(len(self._blocks), "call", part.text, part.call_id))
            return True
        is_new = part.kind != "arguments" and not (self._blocks and self._blocks[-1].kind == part.kind)
        if is_new:
            self._blocks.append(Block(len(self._blocks), part.kind))
        self._blocks[-1].pieces.append(part.text)
        return is_new

    @property
    def _generation(self) -> Generation:
        assert self._request.generation
        return self._request.generation

    def _is_cut_short(self, block: Block) -> bool:
        if block.kind == "call":
            return not next(call.whole for call in reversed(self._transcript.calls) if call.id == block.call_id)
        return block is self._blocks[-1] and self._generation.finish_reason != "stop"

    def _numbered(self, event: Json) -> Json:
        return event

    def _whole(self) -> Json:
        raise NotImplementedError

    def _beginning(self) -> Iterator[Json]:
        raise NotImplementedError

    def _still_working(self) -> Iterator[Json]:
        raise NotImplementedError

    def _opening(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _delta(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _closing(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _ending(self) -> Iterator[Json]:
        raise NotImplementedError


async def send_json(content: object, send: Send, aside: Aside) -> None:
    pieces = json_pieces(content)
    piece = await aside(lambda: gather(pieces))
    headers = [(b"content-type", b"application/json")]
    if len(piece) < _PIECE_BYTES:
        headers.append((b"content-length", b"%d" % len(piece)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while len(piece) >= _PIECE_BYTES:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        piece = await aside(lambda: gather(pieces))
    await send({"type": "http.response.body", "body": piece})


def gather(pieces: Iterator[str]) -> bytes:
    """The next of them, until they are worth sending. Fewer only when there are no more."""
    data = bytearray()
    for piece in pieces:
        data += piece.encode()
        if len(data) >= _PIECE_BYTES:
            break
    return bytes(data)


def json_pieces(content: object) -> Iterator[str]:
    """ASCII, because some clients also end an event's line at Unicode's separators.

    An iterator is written as a list, and each of its items is asked for only when the one before is written.
    """
    if isinstance(content, dict) and content:
        for index, (name, value) in enumerate(content.items()):
            yield f"{',' if index else '{'}{_dump(name)}:"
            yield from json_pieces(value)
        yield "}"
    elif isinstance(content, Iterator):
        yield "["
        for index, item in enumerate(content):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(content, list | array):
        yield "["
        for start in range(0, len(content), _ITEMS_AT_ONCE):
            yield ("," if start else "") + _dump(list(content[start : start + _ITEMS_AT_ONCE]))[1:-1]
        yield "]"
    elif isinstance(content, str) and len(content) > _CHARACTERS_AT_ONCE:
        yield '"'
        for start in range(0, len(content), _CHARACTERS_AT_ONCE):
            yield _dump(content[start : start + _CHARACTERS_AT_ONCE])[1:-1]
        yield '"'
    else:
        yield _dump(content)


def event_pieces(contents: Iterator[object]) -> Iterator[str]:
    """Server-sent events."""
    for content in contents:
        yield "data: "
        yield from json_pieces(content)
        yield "\n\n"


_dump = json.JSONEncoder(separators=(",", ":")).encode
