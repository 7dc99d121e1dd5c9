"""Deciding how far a draft guesses: for as long as one more guess should raise the step's tokens a second."""

import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.drafts.estimates import HitRates, StepCost
from stillshape.pipelines.drafts.shortlist import Shortlist, joined
from stillshape.pipelines.engines.protocol import REWIND, Engine, Segment
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request

# The draft model runs on credit, in seconds: what it has saved, and a small share of the large model's time.
_ALLOWANCE = 0.02
_OPENING_CREDIT, _MOST_SAVED = 0.03, 5.0
# While guessing seems not to pay, it is tried now and then, ever more rarely, so that the estimates can recover.
_SHORTEST_WAIT, _LONGEST_WAIT = 16, 128
_STEPS_BETWEEN_PLAIN_ONES = 64  # those show what a step without drafts would cost
_STEPS_TO_REPAY = 32  # the time of reading what the draft model has missed
_LONGEST_ROW = 1.25  # in plain steps. A delay beyond that is not the drafts' doing
# Guesses move requests on unevenly, so a batch ends in thin steps. Those of n requests must pay by (1 - 1 / n) of this.
_UNEVEN_MARGIN = 0.15
_CONFIDENCE_LEVELS = 8
_MODEL_PRIOR = 0.7


class Guesser(Protocol):
    """A draft model, or a prediction head. Slots are those of the large model."""

    cost: StepCost
    longest: int  # sequence
    engines: list[Engine]  # of its own

    def hidden_rows(self, segment: Segment) -> int:
        """After how many of these tokens it needs the large model's hidden state."""

    def follow(self, request: GenerationRequest, segment: Segment, hidden: Floats) -> None:
        """Takes those states, once the request has taken its tokens."""

    def unread(self, slot: int, request: GenerationRequest) -> list[int]:
        """The tokens that it must read before it can guess. With none, it cannot."""

    def make_room(self, slot: int, length: int, busy: Iterable[int]) -> bool: ...

    def read(self, tokens: Mapping[int, list[int]], panels: Array | None) -> dict[int, Floats]:
        """Adds tokens to slots. Returns the logits after each slot's last, at least in these panels."""


class Kind(NamedTuple):
    """Guesses that are about equally likely to be right."""

    name: Hashable
    prior: float


class Guess(NamedTuple):
    token_id: int
    kinds: tuple[Kind, ...]


@dataclass
class Draft:
    """One request's part in a step."""

    request: GenerationRequest
    slot: int
    start: int  # the position of its first drafted token
    looked_up: list[int]
    match_length: int  # behind those
    token_ids: list[int] = field(default_factory=list)  # to be checked
    guesses: list[Guess] = field(default_factory=list)  # the model's: those, and perhaps one not worth a row
    chance: float = 1.0  # that all of `token_ids` are right

    @property
    def model_kind(self) -> Kind:
        return Kind(("model", self.request.sampler.samples), _MODEL_PRIOR)

    @property
    def lookup_kind(self) -> Kind:
        match = self.match_length
        return Kind(("lookup", self.request.sampler.samples, match.bit_length()), match / (match + 3))


class Proposer:
    def __init__(self, model: Guesser, clock: Callable[[], float] = time.perf_counter, head_cost: float = 0) -> None:
        """`head_cost` is that of the draft's whole vocabulary, in steps of the large model."""
        self.model = model
        self._head_cost = head_cost
        self._clock = clock
        self._cost = StepCost()
        self._hits = HitRates()
        self._credit = _OPENING_CREDIT
        self._steps = self._idle_steps = 0
        self._wait = _SHORTEST_WAIT
        self._spent = 0.0  # on the draft model, for this step
        self._shortlists: weakref.WeakKeyDictionary[Request, Shortlist] = weakref.WeakKeyDictionary()

    def propose(self, drafts: list[Draft], most_rows: int) -> None:
        """Fills in each draft's `token_ids`: from lookup where that is the likelier, and otherwise from the model."""
        began = self._clock()
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_PLAIN_ONES == 1 or not self._cost.known:
            return
        for draft in drafts:
            if draft.looked_up and self._hits.rate(*draft.lookup_kind) >= self._hits.rate(*draft.model_kind):
                draft.token_ids = draft.looked_up
        self._idle_steps += 1
        try:
            if self._credit >= self.model.cost.seconds(1):  # even deciding takes time
                self._guess(drafts, most_rows)
        except Exception as error:
            raise StillshapeError(f"The draft model failed: {error}") from None
        self._spent = self._clock() - began
        for draft in drafts:
            if not draft.guesses and not draft.token_ids and _rows(drafts) + len(draft.looked_up) <= most_rows:
                draft.token_ids = draft.looked_up

    def follow(self, step: list[tuple[Request, Segment]], outputs: Mapping[str, Floats]) -> None:
        """Learns from the large model's outputs."""
        logit_rows = hidden_rows = 0
        for request, segment in step:
            logit_rows, hidden_rows = logit_rows + segment.logit_rows, hidden_rows + segment.hidden_rows
            if not (isinstance(request, GenerationRequest) and request.options.speculate) or request.error:
                continue
            if segment.hidden_rows:
                self.model.follow(request, segment, outputs["hidden"][hidden_rows - segment.hidden_rows : hidden_rows])
            rejected = segment.start + len(segment.token_ids) - request.next_logits
            if 0 <= rejected < segment.logit_rows and not request.finished:
                if request not in self._shortlists:
                    self._shortlists[request] = Shortlist(outputs["logits"].shape[1], self._head_cost)
                self._shortlists[request].follow(request.token_ids, outputs["logits"][logit_rows - 1 - rejected])

    def observe(self, drafts: list[Draft], rows: int, seconds: float) -> None:
        """A step of the large model has run, with these drafts, and the requests have taken their tokens."""
        began = self._clock()
        self._cost.observe(rows, seconds)
        for draft in drafts:
            written = draft.request.token_ids[draft.start :]
            if draft.looked_up and written:
                self._hits.record(*draft.lookup_kind, written[0] == draft.looked_up[0])
            for guess, token_id in zip(draft.guesses, written, strict=False):
                for kind in guess.kinds:
                    self._hits.record(*kind, guess.token_id == token_id)
        saved = began - self._clock() - self._spent
        if any(draft.guesses for draft in drafts):
            tokens = sum(len(draft.request.token_ids) - draft.start for draft in drafts)
            plain = self._cost.least_seconds(len(drafts)) / len(drafts)  # for a token
            saved += tokens * plain - min(seconds, _LONGEST_ROW * rows * plain)
        self._credit = min(self._credit + saved, max(self._credit, _MOST_SAVED)) + _ALLOWANCE * seconds
        self._spent = 0.0

    def _guess(self, drafts: list[Draft], most_rows: int) -> None:
        """Each round is one batch of the draft model, and gives each draft that is still going a token."""
        unread = dict(self._affordable(drafts))
        going = [draft for draft in drafts if draft.slot in unread]
        trial = self._idle_steps > self._wait
        tokens = len(drafts) + sum(self._expected_from_lookup(draft) for draft in drafts)
        spent, margin = 0.0, 1 + _UNEVEN_MARGIN * (1 - 1 / len(drafts))
        while True:
            rows = _rows(drafts)
            rate = tokens / (spent + self._cost.seconds(rows))
            able = [draft for draft in going if self._has_room(draft)] if rows < most_rows else []
            going, gain = self._worth_a_row(able, rows, most_rows, rate)
            this_round = self.model.cost.seconds(len(going))
            added = this_round + self._cost.seconds(rows + len(going)) - self._cost.seconds(rows)
            pays = bool(going) and gain >= margin * rate * (added + self._catching_up(going, unread))
            if not pays:
                if not (able and trial):
                    return
                going = [min(able, key=lambda draft: len(unread[draft.slot]))]  # the cheapest is trial enough
            self._idle_steps, self._wait = 0, _SHORTEST_WAIT if pays else min(2 * self._wait, _LONGEST_WAIT)
            logits = self.model.read({draft.slot: unread[draft.slot] for draft in going}, self._panels(going))
            for draft in list(going):
                token_id, confidence = draft.request.sampler.guess(logits[draft.slot])
                level = min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
                kind = Kind((draft.model_kind.name, level), (level + 1) / (_CONFIDENCE_LEVELS + 0.5))
                draft.guesses.append(Guess(token_id, (kind, draft.model_kind)))
                chance = draft.chance * self._hits.rate(*kind)
                if trial or chance >= rate * self._row_cost(rows):
                    draft.token_ids, draft.chance, unread[draft.slot] = [*draft.token_ids, token_id], chance, [token_id]
                    tokens, rows = tokens + chance, rows + 1
                else:
                    going.remove(draft)
            spent, trial = spent + this_round, False

    def _affordable(self, drafts: list[Draft]) -> Iterator[tuple[int, list[int]]]:
        """The slots that the model can afford to bring up to date, with the tokens that each lacks."""
        rows, busy = 0, [draft.slot for draft in drafts]
        for draft in drafts:
            if not draft.token_ids and self._has_room(draft):
                unread = self.model.unread(draft.slot, draft.request)
                is_affordable = self.model.cost.seconds(rows + len(unread)) <= self._credit
                if unread and is_affordable and self.model.make_room(draft.slot, draft.start + REWIND, busy):
                    rows += len(unread)
                    yield draft.slot, unread

    def _panels(self, drafts: list[Draft]) -> Array | None:
        shortlists = [self._shortlists[draft.request] for draft in drafts if draft.request in self._shortlists]
        return joined(shortlists) if len(shortlists) == len(drafts) else None

    def _has_room(self, draft: Draft) -> bool:
        count, room = len(draft.token_ids), min(draft.request.draft_room, REWIND)
        return count < room and draft.start + count <= self.model.longest

    def _catching_up(self, drafts: list[Draft], unread: dict[int, list[int]]) -> float:
        """This step's share of the seconds that bring the drafts' slots up to date."""
        cost, rows = self.model.cost, sum(len(unread[draft.slot]) for draft in drafts)
        steps = min(_STEPS_TO_REPAY, max(draft.request.draft_room for draft in drafts))
        return (cost.seconds(rows) - cost.seconds(len(drafts))) / steps

    def _worth_a_row(self, drafts: list[Draft], rows: int, most_rows: int, rate: float) -> tuple[list[Draft], float]:
        """Those whose next guess should pay for its row in the step, and the tokens that they should add."""
        chosen: list[Draft] = []
        total = 0.0
        for draft in sorted(drafts, key=lambda draft: -draft.chance)[: most_rows - rows]:
            gain = draft.chance * self._hits.rate(*draft.model_kind)
            if gain >= rate * self._row_cost(rows + len(chosen)):
                chosen.append(draft)
                total += gain
        return chosen, total

    def _row_cost(self, rows: int) -> float:
        return self._cost.seconds(rows + 1) - self._cost.seconds(rows)

    def _expected_from_lookup(self, draft: Draft) -> float:
        return sum(self._hits.rate(*draft.lookup_kind) ** (index + 1) for index in range(len(draft.token_ids)))


def _rows(drafts: list[Draft]) -> int:
    return sum(1 + len(draft.token_ids) for draft in drafts)
