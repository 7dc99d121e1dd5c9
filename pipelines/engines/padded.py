"""The engine for portable graphs, whichever runtime runs them: it keeps each sequence's cache, and pads."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.onnx_files.static_graph import (
    DECODE_FILE,
    LOGITS,
    PREFILL_FILE,
    WEIGHTS_FILE,
    Lengths,
    PortableGraph,
)
from stillshape.graph_tools.running.stepping import Cache, Runtime, Step, copy_rows
from stillshape.pipelines.engines.memory import plan_slots
from stillshape.pipelines.engines.protocol import Capacity, Engine, EngineSettings, Segment

_CHUNK_WORTH = 3  # fewer tokens than this are quicker one at a time than in a padded chunk
_LEAST_ROWS = 64
_TOLERANCES, _QUANTIZED_TOLERANCE = {"float32": 0.01, "float16": 0.05}, 0.2


class PortableSizes:
    """The sizes that a folder and the settings come to. Working them out allocates nothing."""

    def __init__(self, folder: ModelFolder, settings: EngineSettings) -> None:
        self.weights_bytes = folder.require(WEIGHTS_FILE).stat().st_size
        self.graph = graph = PortableGraph(folder.require(DECODE_FILE))
        written = PortableGraph(folder.require(PREFILL_FILE)).lengths
        self.length = max(settings.sequence_length, 2)
        self.chunk = written.tokens if written.tokens < self.length else self.length // 2
        cache = [port for name, port in graph.inputs(Lengths(self.length)).items() if name in graph.cache_names]
        slot_bytes = sum(port.bytes for port in cache)
        # A prompt chunk has a cache of its own.
        slots = plan_slots(settings, slot_bytes, self.weights_bytes + slot_bytes)
        self.batch = min(written.batch, slots)
        rows = math.ceil(max(_LEAST_ROWS, slots) / self.chunk) * self.chunk
        self.capacity = Capacity(slots, settings.sequence_length, rows, rows, False, slots * slot_bytes)


class PortableEngine(Engine):
    """Slots are the batch rows of decode steps, so a decode step copies no cache. A prompt chunk copies one in."""

    def __init__(
        self,
        folder: ModelFolder,
        settings: EngineSettings,
        open_runtime: Callable[[PortableGraph], Runtime],
        *,
        checked: bool = False,
    ) -> None:
        """`checked` is for runtimes other than the one on which the graph was proved."""
        sizes = PortableSizes(folder, settings)
        graph, length, chunk = sizes.graph, sizes.length, sizes.chunk
        self.capacity, slots = sizes.capacity, sizes.capacity.slots
        self._batch = sizes.batch
        self._runtime = open_runtime(graph)
        try:
            decode = Lengths(length, 1, self._batch)
            self._decodes = [Step(graph, self._runtime, decode) for _ in range(0, slots, self._batch)]
            self._prefill = Step(graph, self._runtime, Lengths(length, chunk)) if chunk > 1 else None
            self._vocabulary = graph.outputs(decode)[LOGITS].shape[-1]
            if checked and chunk >= _CHUNK_WORTH:
                self._check_chunks(_TOLERANCES.get(folder.manifest.precision, _QUANTIZED_TOLERANCE))
        except BaseException:
            self._runtime.close()
            raise

    def step(self, segments: Sequence[Segment]) -> Floats:
        logits = np.empty((sum(segment.logit_rows for segment in segments), self._vocabulary), np.float32)
        parts = np.split(logits, np.cumsum([segment.logit_rows for segment in segments])[:-1])
        singles: dict[int, list[tuple[Segment, Floats]]] = {}  # by decode step
        for segment, part in zip(segments, parts, strict=True):
            if segment.start == 0:  # masked rows are still multiplied, so a NaN left in one would spread
                for rows in self._cache(segment.slot):
                    rows.fill(0)
            if len(segment.token_ids) == 1:
                singles.setdefault(segment.slot // self._batch, []).append((segment, part))
            else:
                self._read(segment, part)
        for together in singles.values():
            found = self._decode([segment for segment, _ in together])
            for segment, part in together:
                part[:] = found[segment.slot % self._batch, : segment.logit_rows]
        return logits

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        copy_rows(self._cache(source), self._cache(target), length)

    def close(self) -> None:
        self._decodes, self._prefill = [], None
        self._runtime.close()

    def _check_chunks(self, tolerance: float) -> None:
        """A runtime compiles each set of lengths anew, and may do so wrongly. Then the two graphs disagree."""
        ids = np.random.default_rng(0).integers(
            self._vocabulary, size=min(2 * _CHUNK_WORTH, self.capacity.sequence_length)
        )
        chunked, single = (
            np.concatenate(
                [
                    self.step([Segment(0, at, part := ids[at : at + size].tolist(), len(part))])
                    for at in range(0, len(ids), size)
                ]
            )
            for size in (_CHUNK_WORTH, 1)
        )
        if (error := (chunked - single).std() / max(single.std(), 1e-30)) > tolerance:
            raise StillshapeError(
                f"This engine compiles this graph wrongly: its logits for a prompt chunk and for single tokens differ "
                f'by {error:.2g} of their spread. Use engine_type="onnxruntime".'
            )

    def _cache(self, slot: int) -> Cache:
        return self._decodes[slot // self._batch].past(slot % self._batch)

    def _decode(self, segments: Sequence[Segment]) -> Floats:
        """One token each, for slots of one decode step."""
        step = self._decodes[segments[0].slot // self._batch]
        rows = {segment.slot % self._batch: (segment.start, segment.token_ids) for segment in segments}
        logits = step.run(rows)
        for row, (start, _) in rows.items():
            copy_rows(step.present(row), step.past(row), 1, start)
        return logits

    def _read(self, segment: Segment, wanted: Floats) -> None:
        """Several tokens of one sequence, in chunks for as long as the past fits beside one."""
        cache, total, done = self._cache(segment.slot), len(segment.token_ids), 0
        while done < total:
            start, prefill = segment.start + done, self._prefill
            if prefill and start <= prefill.lengths.past and total - done >= _CHUNK_WORTH:
                tokens = segment.token_ids[done : done + prefill.lengths.tokens]
                copy_rows(cache, prefill.past(0), prefill.lengths.past)
                logits = prefill.run({0: (start, tokens)})[0, : len(tokens)]
                copy_rows(prefill.present(0), cache, len(tokens), start)
            else:
                single = Segment(segment.slot, start, segment.token_ids[done : done + 1], 1)
                logits = self._decode([single])[segment.slot % self._batch]
            done += len(logits)
            if (end := len(wanted) - (total - done)) > 0:
                wanted[max(end - len(logits), 0) : end] = logits[-end:]
