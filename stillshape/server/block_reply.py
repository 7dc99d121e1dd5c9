"""A reply as a row of blocks, each of reasoning, text or one call. Responses and Anthropic's messages are such."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stillshape.pipelines.results import Generation, Part
from stillshape.server.inner import Json
from stillshape.server.preparing import Choice
from stillshape.server.sending import event_pieces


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


class BlockReply:
    """Use `whole` once the request has finished, or `events` again and again until `complete`."""

    has_logprobs = False
    last_bytes = b""

    def __init__(self, choice: Choice) -> None:
        assert choice.request.transcript
        self._request, self._transcript = choice.request, choice.request.transcript
        self._prompt_tokens = len(choice.prompt.token_ids)
        self._blocks: list[Block] = []
        self._begun = self.complete = False
        self.events_sent = 0

    def whole(self) -> Json:
        for token in self._request.unread:
            for part in token.parts:
                self._add(part)
        return self._whole()

    def events(self) -> Iterator[str]:
        for event in self._new_events():
            yield f"event: {event['type']}\n"
            yield from event_pieces(iter([self._numbered(event)]))
            self.events_sent += 1

    def _new_events(self) -> Iterator[Json]:
        request = self._request
        finished = request.finished  # read first: another thread adds the last token, and then sets this
        if request.error:
            raise request.error
        if not self._begun and (request.unread or finished):
            self._begun = True
            yield from self._beginning()
        for _ in range(len(request.unread)):
            for part in request.unread.popleft().parts:
                if self._add(part):
                    if len(self._blocks) > 1:
                        yield from self._closing(self._blocks[-2])
                    yield from self._opening(self._blocks[-1])
                if part.kind != "call":
                    yield self._delta(self._blocks[-1], part.text)
        if finished:
            if self._blocks:
                yield from self._closing(self._blocks[-1])
            yield from self._ending()
            self.complete = True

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

    def _opening(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _delta(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _closing(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def _ending(self) -> Iterator[Json]:
        raise NotImplementedError
