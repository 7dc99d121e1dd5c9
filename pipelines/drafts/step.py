"""Adding drafts to a step in which every request is decoding."""

from stillshape.pipelines.drafts.proposer import Draft, Proposer
from stillshape.pipelines.engines.protocol import Capacity, Segment
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request

_ROWS_WORTH_LOOKING_UP = 12  # up to here a row adds little to a step, whose time goes into reading the weights


def make_drafts(step: list[tuple[Request, Segment]], capacity: Capacity, proposer: Proposer | None) -> list[Draft]:
    """One for each request, or none. They come from prompt lookup, and from a draft model if there is a proposer."""
    decoding = [
        (request, segment)
        for request, segment in step
        if isinstance(request, GenerationRequest) and segment.start + 1 == len(request.token_ids)
    ]
    if len(decoding) < len(step):
        return []
    most_rows = min(capacity.rows, capacity.logit_rows)
    each = min(most_rows, _ROWS_WORTH_LOOKING_UP) // len(step) - 1
    drafts = []
    for request, segment in decoding:
        limit = min(each, request.draft_room)
        looked_up = request.lookup.draft(request.token_ids, limit) if limit > 0 else []
        drafts.append(Draft(request, segment.slot, segment.start + 1, looked_up, [] if proposer else looked_up))
    if proposer:
        proposer.propose(drafts, most_rows)
    return drafts


def with_drafts(segments: list[Segment], drafts: list[Draft]) -> list[Segment]:
    extra = {draft.slot: draft.token_ids for draft in drafts}
    extended = []
    for slot, start, token_ids, logit_rows, uncommitted in segments:
        added = extra.get(slot, [])
        extended.append(Segment(slot, start, [*token_ids, *added], logit_rows + len(added), uncommitted + len(added)))
    return extended
