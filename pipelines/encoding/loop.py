"""Filling steps with whole texts, from all the calls that are waiting."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.pooling import Pooling
from stillshape.pipelines.encoding.texts import Texts
from stillshape.pipelines.engines.protocol import Engine
from stillshape.pipelines.engines.whole_texts import WholeText, WholeTextEngine
from stillshape.pipelines.scheduling.prefix_cache import Owner
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.step_loop import StepLoop
from stillshape.pipelines.scheduling.stepper import CacheUse, Stepper


class EncodingRequest(Request):
    """All the texts of one call. They are run in order."""

    def __init__(self, texts: Texts, pooling: Pooling, dimensions: int | None = None, key: str | None = None) -> None:
        super().__init__((), 0, reuse_prefix=False, owner=Owner(key=key))
        self.texts, self._pooling, self._dimensions = texts, pooling, dimensions
        self.vectors: Floats = np.empty((len(texts), dimensions or pooling.dimensions or pooling.width), np.float32)
        self.done = 0  # texts

    @property
    def tokens_read(self) -> int:
        return self.texts.edges[self.done]

    def text(self, index: int) -> WholeText:
        token_ids, token_types = self.texts.token_ids[span := self.texts.span(index)], self.texts.token_types[span]
        return WholeText(token_ids, token_types, self._pooling.rows_wanted(len(token_ids), self.texts.prompt_tokens))

    def take(self, hidden: Floats, first: int) -> None:
        """The wanted rows of its next text."""
        self.vectors[self.done] = vector = self._pooling.apply(hidden, first, self._dimensions)
        if not np.isfinite(vector).all():
            return self.fail(StillshapeError(f"The model's result for text {self.done} is not finite. Use float32."))
        self.done += 1
        self.finished |= self.done == len(self.vectors)


class EncodingLoop(StepLoop):
    def __init__(
        self, open_engine: Callable[[], WholeTextEngine], check_weights: Callable[[], None], stepper: Stepper | None
    ) -> None:
        self._open_engine, self._check_weights = open_engine, check_weights
        self._engine: WholeTextEngine | None = None
        self._last_served: list[EncodingRequest] = []
        super().__init__(stepper)

    @property
    def engines(self) -> list[Engine]:
        return [self._engine] if self._engine else []

    @property
    def cache_use(self) -> CacheUse:
        """A step's working memory stays with its engine, and grows with the longest step."""
        return CacheUse(self._most_rows * self.capacity.cache_bytes // self.capacity.rows if self._engine else 0)

    def _start(self) -> None:
        self._engine = self._open_engine()
        self.capacity, self._step_rows, self._most_rows = self._engine.capacity, self._engine.usual_rows, 0

    def _release_engines(self) -> list[Engine]:
        engines, self._engine, self._last_served = self.engines, None, []
        return engines

    def _step(self) -> bool:
        assert self._engine
        if not (step := self._fill()):
            self._last_served = []
            return False
        self._last_served = list(dict.fromkeys(request for request, _ in step))
        try:
            self._check_weights()
            hidden = self._engine.encode([text for _, text in step])
            for request, text in step:
                if not request.finished:
                    request.take(hidden[: len(text.wanted)], text.wanted.start)
                hidden = hidden[len(text.wanted) :]
        except Exception as error:
            for request in self._last_served:
                request.fail(error)
        finally:
            for request in self._last_served:
                request.report_progress()
        return True

    def _fill(self) -> list[tuple[EncodingRequest, WholeText]]:
        """Keys take turns, and then calls, a text at a time. A text that is longer than a usual step runs alone."""
        step: list[tuple[EncodingRequest, WholeText]] = []
        taken, rows = Counter[Request](), 0

        def must_wait(request: Request) -> bool:
            """It keeps its place in the line, so it is first in a later step."""
            assert isinstance(request, EncodingRequest)
            if (index := request.done + taken[request]) == len(request.texts):
                return True
            return rows > 0 and rows + request.texts.edges[index + 1] - request.texts.edges[index] > self._step_rows

        while len(step) < self.capacity.slots:
            request = self.waiting.first([*self._last_served, *taken.elements()], must_wait)
            if not isinstance(request, EncodingRequest):
                break
            text = request.text(request.done + taken[request])
            step.append((request, text))
            taken[request], rows = taken[request] + 1, rows + len(text.token_ids)
            self.waiting.send_back(request)
        self._most_rows = max(self._most_rows, rows)
        return step
