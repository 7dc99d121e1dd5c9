"""How large each matrix's inputs are, measured on a few texts.

An encoder's norms come after its sums, so its weights do not show which inputs are outliers. They are largest in the
special tokens, which are most of a short text.
"""

from pathlib import Path

import numpy as np

from stillshape.arrays import Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.calibration import built_in_windows, open_tokenizer
from stillshape.graph_tools.compression.forward import Forward, Group, Product, flat

_TEXTS = (16, 1), (8, 8), (2, 64)  # how many, of how many tokens beside the special ones. Each kind counts alike
_FLOOR = 0.05  # of a typical input, since one that is silent in these texts may not be in others


class _Measuring(Forward):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.squares: dict[str, Floats] = {}

    def product(self, group: Group, x: Floats, residual: Floats | None) -> Product:
        self.squares[group[-1]] = self.squares.get(group[-1], 0) + np.square(flat(x)).mean(0)
        return super().product(group, x, residual)


def measure_input_sizes(checkpoint: Checkpoint, folder: Path) -> dict[str, Floats]:
    """By matrix. `folder` holds the tokenizer. Empty if that does not suit the model."""
    model, tokenizer = checkpoint.architecture, open_tokenizer(folder)
    if tokenizer is None or (windows := built_in_windows("fitted", folder, model)) is None:
        return {}
    framed, forward = tokenizer.encode("a"), _Measuring(checkpoint)
    own = [index for index, member in enumerate(framed.sequence_ids) if member is not None] or [0]
    before, after = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]
    ids = windows[:, len(before) :].ravel().tolist()
    for count, length in _TEXTS:
        length = min(length, len(ids))
        starts = np.linspace(0, len(ids) - length, count).astype(int)
        texts = np.array([[*before, *ids[start : start + length], *after] for start in starts])
        x = forward.embed(texts[:, : model.max_positions].clip(max=model.vocabulary - 1))
        for index in range(len(model.layers)):
            x = forward.layer(index, x)
    return {name: np.sqrt(each) + _FLOOR * np.sqrt(each.mean()) for name, each in forward.squares.items()}
