"""What /metrics reports."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.requests import GenerationRequest

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, loop: GenerationLoop) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], int]) -> None:
            Gauge(f"stillshape_{name}", meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"stillshape_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"stillshape_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def pages_used() -> int:
            return sum(engine.pool.used for engine in loop.engines[:1] if engine.pool)

        gauge("slots", "Sequences that can run at once.", lambda: loop.capacity.slots)
        gauge("slots_busy", "Slots that hold an unfinished sequence.", lambda: len(loop.scheduler.slots))
        gauge("cache_pages", "Pages in the pool, each for 16 tokens.", lambda: loop.capacity.pages)
        gauge("cache_pages_used", "Pages that hold a running or a kept sequence.", pages_used)
        gauge("queued_sequences", "Sequences waiting for a slot.", lambda: len(loop.scheduler.waiting))
        self.requests = counter("requests", "Generation requests. 499 means that the client left.", "route", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished sequences.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were not computed again.")
        self.prefix_hits = counter("prefix_hits", "Finished sequences that reused a cached prefix.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.first_token = seconds("first_token", "From a request's arrival to a sequence's first token.")
        self.per_token = seconds("per_token", "Between a sequence's later tokens.")


class Progress:
    """Records one sequence's tokens as they appear."""

    def __init__(self, metrics: Metrics, request: GenerationRequest, arrived: float) -> None:
        self._metrics = metrics
        self._request = request
        self._last_seen = arrived
        self._prompt_tokens = len(request.token_ids)
        self._summed = False
        self.new_tokens = 0

    def record(self) -> None:
        metrics, request = self._metrics, self._request
        if fresh := len(request.token_ids) - self._prompt_tokens - self.new_tokens:
            now = time.perf_counter()
            later = fresh if self.new_tokens else fresh - 1
            if not self.new_tokens:
                metrics.first_token.observe(request.first_token_at - self._last_seen)
                self._last_seen = request.first_token_at
            for _ in range(later):
                metrics.per_token.observe((now - self._last_seen) / later)
            metrics.generated_tokens.inc(fresh)
            self._last_seen, self.new_tokens = now, self.new_tokens + fresh
        if request.generation and not self._summed:
            self._summed, timings = True, request.generation.timings
            metrics.prompt_tokens.inc(timings.prompt_tokens)
            metrics.cached_tokens.inc(timings.cached_tokens)
            metrics.prefix_hits.inc(timings.cached_tokens > 0)
