"""Proving a rewrite: the static graph under padding against the original, which never sees any."""

from collections.abc import Sequence

import numpy as np

from stillshape.arrays import Array
from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.original import Original
from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph
from stillshape.graph_tools.running.session import SessionRuntime, low_memory_options
from stillshape.graph_tools.running.stepping import Step, copy_rows
from stillshape.resources import usable_memory

# Of a row's largest magnitude. Sums taken in another order stay well below; a position that is off by one, well above.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2}
_TOKENS_OF_A_CHUNK = 12


class Mismatch(StillshapeError):
    """The rewritten graph does not compute what the original does."""


class SelfCheck:
    def __init__(self, original: Original, graph: PortableGraph) -> None:
        self._original, self._graph = original, graph
        self._runtime = SessionRuntime(graph, lambda _: low_memory_options())
        self.largest_error = 0.0

    def compare(self, lengths: Lengths) -> None:
        """Run a partly filled chunk, decode steps, a chunk that follows a past, and decode steps again.

        The rows of a batch stand at different positions, so that each needs offsets of its own.
        """
        ports = [*self._graph.inputs(lengths).values(), *self._graph.outputs(lengths).values()]
        # Two steps have buffers, and a run makes a copy of the cache.
        if (needed := 3 * sum(port.bytes for port in ports)) > usable_memory():
            raise StillshapeError(
                f"Checking a batch of {lengths.batch} at sequence length {lengths.sequence_length} needs "
                f"{format_bytes(needed)} of memory, and this process may use {format_bytes(usable_memory())}."
            )
        try:
            chunk = Step(self._graph, self._runtime, lengths)
            decode = Step(self._graph, self._runtime, Lengths(lengths.sequence_length, 1, lengths.batch))
            whole = min(lengths.tokens, _TOKENS_OF_A_CHUNK)
            starts = [0] * lengths.batch
            for turn, (step, count) in enumerate(
                [(chunk, min(whole, 3)), (decode, 1), (chunk, whole)] + [(decode, 1)] * 3
            ):
                if max(starts) > step.lengths.past:
                    continue
                counts = [max(count - row % 3, 1) for row in range(lengths.batch)]
                counts[1::2] = [0 if turn == 1 else size for size in counts[1::2]]
                self._compare_step(step, decode, starts, counts)
                starts = [start + size for start, size in zip(starts, counts, strict=True)]
        except Mismatch:
            raise
        except StillshapeError as error:
            raise Mismatch(str(error)) from None
        finally:
            self._runtime.close()

    def _compare_step(self, step: Step, decode: Step, starts: Sequence[int], counts: Sequence[int]) -> None:
        """The cache lives in the buffers of `decode`."""
        original = self._original
        spans = {row: slice(start, start + counts[row]) for row, start in enumerate(starts) if counts[row]}
        original.extend(max(span.stop for span in spans.values()))
        for row, span in spans.items():
            copy_rows(decode.past(row), step.past(row), span.start)
        logits = step.run({row: (span.start, original.token_ids[span]) for row, span in spans.items()})
        for row, span in spans.items():
            cached = dict(zip(self._graph.cache_names, step.present(row), strict=True))
            # The first layer's keys show a wrong position at once, where logits may barely move.
            first = next(name for name in cached if name.endswith("key"))
            keys = cached[first][:, : counts[row]], original.cache[first][0, :, span]
            tolerance = TOLERANCES.get(cached[first].dtype.name, TOLERANCES["float32"])
            self._require_close(*keys, tolerance, "cached keys", "some position still counts padding")
            cause = "attention depends on where tokens lie in the buffer, as with a sliding window or ALiBi"
            cause = cause if step.lengths.tokens == 1 else "tokens of a chunk see each other wrongly"
            self._require_close(logits[row, : counts[row]], np.stack(original.logits[span]), tolerance, "logits", cause)
            copy_rows(step.present(row), decode.past(row), counts[row], span.start)

    def _require_close(self, actual: Array, expected: Array, tolerance: float, what: str, cause: str) -> None:
        expected = expected.astype(np.float32)
        error = float(np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30))
        if not error <= tolerance:
            raise Mismatch(f"its {what} differ from the original's by {error:.2g} of their size: {cause}.")
        self.largest_error = max(self.largest_error, error)
