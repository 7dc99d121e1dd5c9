"""Turning the scheduler's segments into calls of a Core ML package's two functions."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.coreml.layout import DECODE, INPUT_IDS, LOGIT_ROW, LOGITS, POSITIONS, PREFILL
from stillshape.graph_tools.coreml.package import Package
from stillshape.pipelines.engines.memory import plan_slots
from stillshape.pipelines.engines.protocol import Capacity, Engine, EngineSettings, Segment


class Runtime(Protocol):
    """Apple's runtime, or the replay. A state is one sequence's cache, and both functions take it."""

    def new_state(self) -> Any: ...

    def copy_state(self, source: Any, target: Any) -> None: ...

    def predict(self, function: str, inputs: dict[str, Array], state: Any) -> dict[str, Array]: ...


def plan_capacity(package: Package, settings: EngineSettings) -> Capacity:
    if settings.sequence_length > package.sequence_length:
        raise StillshapeError(
            f"{package.path} holds {package.sequence_length} positions, fewer than sequence_length "
            f"{settings.sequence_length}. Its length is fixed: export again with that --sequence-length."
        )
    slots = plan_slots(settings, package.cache_bytes, package.weights_bytes)
    rows = max(package.chunk, slots)
    return Capacity(slots, settings.sequence_length, rows, rows, exact=False, cache_bytes=slots * package.cache_bytes)


class CoreMLEngine(Engine):
    """A call runs one sequence, so slots take turns. A slot gets its state when it is first used."""

    def __init__(self, package: Package, runtime: Runtime, capacity: Capacity) -> None:
        self.capacity, self._runtime, self._chunk = capacity, runtime, package.chunk
        self._vocabulary = package.vocabulary
        self._states: dict[int, Any] = {}

    def step(self, segments: Sequence[Segment]) -> Floats:
        rows = [row for segment in segments for row in self._run(segment)]
        logits = np.array(rows, np.float32).reshape(len(rows), self._vocabulary)
        if not np.isfinite(logits).all():
            raise StillshapeError(
                "This text overflowed float16 in the Core ML model, which the sample text at export did not. "
                "Export with --precision float32."
            )
        return logits

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._runtime.copy_state(self._state(source), self._state(target))  # what lies past `length` is stale

    def close(self) -> None:
        self._states.clear()
        vars(self).pop("_runtime", None)

    def _run(self, segment: Segment) -> Iterator[Array]:
        """A call gives one row of logits, so the tokens after the first wanted row go one at a time."""
        slot, start, tokens, wanted, *_ = segment
        together = len(tokens) - max(wanted - 1, 0)
        firsts = [*range(0, together, self._chunk), *range(together, len(tokens))]
        for first, stop in zip(firsts, [*firsts[1:], len(tokens)], strict=True):
            logits = self._call(tokens[first:stop], start + first, self._state(slot))
            if stop > len(tokens) - wanted:
                yield logits

    def _call(self, tokens: Sequence[int], start: int, state: Any) -> Array:
        # Padding repeats the last token and its position, so it computes nothing that real rows do not.
        rows = np.minimum(np.arange(1 if len(tokens) == 1 else self._chunk, dtype=np.int32), len(tokens) - 1)
        inputs = {INPUT_IDS: np.array(tokens, np.int32)[rows], POSITIONS: (start + rows).astype(np.int32)}
        if len(tokens) == 1:
            return self._runtime.predict(DECODE, inputs, state)[LOGITS]
        return self._runtime.predict(PREFILL, inputs | {LOGIT_ROW: rows[-1:]}, state)[LOGITS]

    def _state(self, slot: int) -> Any:
        if slot not in self._states:
            self._states[slot] = self._runtime.new_state()
        return self._states[slot]
