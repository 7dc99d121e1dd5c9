"""What /metrics reports."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stillshape.pipelines.encoding.loop import EncodingLoop
from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.server.models import ModelSet, ServedModel

_Loop = GenerationLoop | EncodingLoop
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """Each is labelled with a model's first name, and the counts also with a key's."""

    def __init__(self, models: ModelSet, key_names: Sequence[str]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[_Loop], int]) -> None:
            family = Gauge(f"stillshape_{name}", meaning, ["model"], registry=registry)
            for model in models:
                family.labels(model.names[0]).set_function(functools.partial(_read_if_open, read, model))

        def counter(name: str, meaning: str) -> Counter:
            family = Counter(f"stillshape_{name}", meaning, ["model", "key"], registry=registry)
            for model, key in itertools.product(models, key_names or [""]):
                family.labels(model.names[0], key)
            return family

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"stillshape_{name}_seconds", meaning, ["model"], buckets=_SECONDS, registry=registry)

        def pages_used(loop: _Loop) -> int:
            return sum(engine.pool.used for engine in loop.engines[:1] if engine.pool)

        gauge("slots", "Sequences that can run at once.", lambda loop: loop.capacity.slots)
        gauge("slots_busy", "Slots that hold an unfinished sequence.", lambda loop: len(loop.running))
        gauge("cache_pages", "Pages in the pool, each for 16 tokens.", lambda loop: loop.capacity.pages)
        gauge("cache_pages_used", "Pages that hold a running or a kept sequence.", pages_used)
        gauge("queued_sequences", "Sequences waiting for a slot.", lambda loop: len(loop.waiting))
        meaning, labels = (
            "Requests for a model's work. 499 means that the client left.",
            ["route", "status", "model", "key"],
        )
        self.requests = Counter("stillshape_requests", meaning, labels, registry=registry)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of sequences whose prompt has been read.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were not computed again.")
        self.prefix_hits = counter("prefix_hits", "Sequences that reused a cached prefix.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.first_token = seconds("first_token", "From a request's arrival to a sequence's first token.")
        self.per_token = seconds("per_token", "Between a sequence's later tokens.")


def _read_if_open(read: Callable[[_Loop], int], model: ServedModel) -> int:
    return read(model.loaded.loop) if model.loaded else 0


class Progress:
    """Records one sequence's tokens as they appear."""

    def __init__(self, metrics: Metrics, model: str, key: str, request: GenerationRequest, arrived: float) -> None:
        self._metrics, self._model, self._key = metrics, model, key
        self._request = request
        self._last_seen = arrived
        self._lock = threading.Lock()
        self.prompt_tokens = self.new_tokens = 0

    def record(self) -> None:
        """After each step, and once at the end: a reply can be sent before its last step is reported."""
        with self._lock:
            self._record()

    def _record(self) -> None:
        metrics, request, labels = self._metrics, self._request, (self._model, self._key)
        if request.first_token_at and not self.prompt_tokens:  # so a client that then leaves is counted too
            self.prompt_tokens = len(request.prompt.token_ids)
            metrics.prompt_tokens.labels(*labels).inc(self.prompt_tokens)
            metrics.cached_tokens.labels(*labels).inc(request.cached_tokens)
            metrics.prefix_hits.labels(*labels).inc(request.cached_tokens > 0)
        if fresh := len(request.token_ids) - len(request.prompt.token_ids) - self.new_tokens:
            now = time.perf_counter()
            later = fresh if self.new_tokens else fresh - 1
            if not self.new_tokens:
                metrics.first_token.labels(self._model).observe(request.first_token_at - self._last_seen)
                self._last_seen = request.first_token_at
            for _ in range(later):
                metrics.per_token.labels(self._model).observe((now - self._last_seen) / later)
            metrics.generated_tokens.labels(*labels).inc(fresh)
            self._last_seen, self.new_tokens = now, self.new_tokens + fresh
