"""JSON replies. A large one is made and sent a piece at a time, so it takes little memory and holds nobody up."""

import json
from array import array
from collections.abc import Awaitable, Callable, Iterator

from starlette.types import Send

Aside = Callable[[Callable[[], bytes]], Awaitable[bytes]]  # runs work off the event loop

_PIECE_BYTES = 1 << 16
_ITEMS_AT_ONCE = 128
_CHARACTERS_AT_ONCE = 1 << 16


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
