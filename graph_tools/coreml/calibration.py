"""Running sample text through the decoder in float32, one matrix in memory at a time, to measure every value."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.folder import TOKENIZER_FILE
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml.decoder import Decoder
from stillshape.graph_tools.coreml.layout import INPUT_IDS, LOGIT_ROW, POSITIONS
from stillshape.graph_tools.coreml.operators import OPERATORS
from stillshape.graph_tools.coreml.ranges import Ranges
from stillshape.graph_tools.coreml.weights import matrix_name, read_bias

_TEXT_TOKENS, _ODD_TOKENS = 256, 96
_SAMPLE = """The ferry left the harbour at six, an hour before the storm was due. Most of those on board had made the \
crossing many times, and they read or slept while the coast sank behind them.

"Will we be late?" a child asked. Nobody knew.

In 1874 the town had 3,250 inhabitants; by 1931, after the railway came, it had grown by 48%. Its council, which \
meets twice a month, is responsible for schools, roads and the water supply.

def mean(values: list[float]) -> float:
    # An empty list has no mean.
    return sum(values) / len(values)

Question: Why does ice float?
Answer: Water expands as it freezes, so ice is less dense than the liquid around it.

{"id": 17, "tags": ["red", "green"], "url": "https://example.com/a?b=1"}
Où est la gare ? Der Zug fährt um acht. 今天天气很好。 🙂 !!!! ----
"""


def measure_ranges(checkpoint: Checkpoint, folder: Path) -> Ranges:
    """`folder` holds the tokenizer, if the model has one."""
    model = checkpoint.architecture
    text, special = [], []
    if (folder / TOKENIZER_FILE).exists():
        tokenizer = Tokenizer.from_str((folder / TOKENIZER_FILE).read_text(encoding="utf-8"))
        text = [token for token in tokenizer.encode(_SAMPLE).ids if token < model.vocabulary]
        added = tokenizer.get_added_tokens_decoder()
        special = [token for token in sorted(added) if added[token].special and token < model.vocabulary]
    # The largest activations come with first, special and rare tokens, which plain text hardly has.
    arbitrary = np.random.default_rng(0).integers(0, model.vocabulary, _TEXT_TOKENS).tolist()
    odd = [*special[: _ODD_TOKENS // 3], *arbitrary][:_ODD_TOKENS]

    graph = _MeasuringGraph(checkpoint)
    for sample in odd, text[:_TEXT_TOKENS] or arbitrary:  # the last sample's inputs count as typical
        ids = np.array(sample[: model.max_positions], np.int32)
        rows = np.arange(len(ids), dtype=np.int32)
        with np.errstate(all="ignore"):
            Decoder(checkpoint, len(ids), Ranges()).emit(graph, {INPUT_IDS: ids, POSITIONS: rows, LOGIT_ROW: rows})
    return Ranges(graph.peaks, graph.typical_inputs)


class _MeasuringGraph:
    """Runs a sample as one chunk that fills the cache."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.peaks: dict[str, float] = {}
        self.typical_inputs: dict[str, Floats] = {}

    def apply(self, kind: str, name: str, *, float32: bool = False, feeds: str = "", **arguments: Any) -> Array:
        return self._record(name, OPERATORS[kind](**arguments))

    def linear(self, module: str, x: Array, *, feeds: str = "") -> Array:
        self.typical_inputs[module] = np.median(x, axis=0)  # a mean would follow the first token's huge values
        bands = self._checkpoint.bands(matrix_name(self._checkpoint, module))
        return self._record(module, np.hstack([x @ band.T for band in bands]) + read_bias(self._checkpoint, module))

    def look_up(self, module: str, indices: Array, rows: int) -> Array:
        table = f"{module}.weight"
        return self._record(module, np.vstack([self._checkpoint.read(table, row, row + 1) for row in indices.tolist()]))

    def update_cache(self, state: str, keep: Array, fresh: Array) -> Array:
        return fresh

    def _record(self, name: str, value: Array) -> Array:
        if value.dtype.kind == "f":
            peak = float(np.abs(value).max())
            if not np.isfinite(peak):
                raise StillshapeError(f"{self._checkpoint.folder} overflows even float32, in {name}: it is damaged.")
            self.peaks[name] = max(peak, self.peaks.get(name, 0))
        return value
