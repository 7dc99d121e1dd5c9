"""Running a portable graph: what goes in each padded input, and where the new cache rows go."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from stillshape.arrays import Array
from stillshape.graph_tools.onnx_files.static_graph import (
    ATTENTION_MASK,
    INPUT_IDS,
    LOGITS,
    POSITION_IDS,
    Lengths,
    PortableGraph,
    present_name,
)

Cache = Sequence[Array]  # of one sequence: [heads, positions, head size] for each key and value. Row i is position i


class Binding(NamedTuple):
    buffers: Mapping[str, Array]  # one for each input and output, zeroed at first
    run: Callable[[], None]  # reads the inputs and fills the outputs


class Runtime(Protocol):
    """Something that can run one portable graph."""

    def bind(self, lengths: Lengths) -> Binding:
        """New buffers. The graph is compiled once for each `lengths`."""

    def close(self) -> None: ...


class Step:
    """The graph at one set of lengths, with its buffers."""

    def __init__(self, graph: PortableGraph, runtime: Runtime, lengths: Lengths) -> None:
        self.lengths = lengths
        self._buffers, self._run = runtime.bind(lengths)
        self._past = [self._buffers[name] for name in graph.cache_names]
        self._present = [self._buffers[present_name(name)] for name in graph.cache_names]

    def past(self, row: int) -> Cache:
        return [buffer[row] for buffer in self._past]

    def present(self, row: int) -> Cache:
        return [buffer[row] for buffer in self._present]

    def run(self, rows: Mapping[int, tuple[int, Sequence[int]]]) -> Array:
        """`rows` gives batch rows their first position and tokens. Returns the logits, [batch, tokens, vocabulary]."""
        ids, mask, positions = (self._buffers[name] for name in (INPUT_IDS, ATTENTION_MASK, POSITION_IDS))
        past = self.lengths.past
        ids[:], mask[:], positions[:] = 0, 0, 0
        mask[:, past] = 1  # an idle row must attend to something, or it computes NaN
        for row, (start, token_ids) in rows.items():
            count = len(token_ids)
            ids[row, :count] = token_ids
            positions[row, :count] = range(start, start + count)
            mask[row, :start] = 1
            mask[row, past : past + count] = 1
        self._run()
        return self._buffers[LOGITS]


def copy_rows(source: Cache, target: Cache, count: int, start: int = 0) -> None:
    """Put the first `count` positions of `source` at `start` of `target`. No step reads those that do not fit."""
    count = min(count, target[0].shape[1] - start)
    if count > 0:
        for rows, destination in zip(source, target, strict=True):
            destination[:, start : start + count] = rows[:, :count]
