"""A checkpoint seen through its patch: tensors by their plain-decoder names, as float32."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stillshape import patches
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.hugging_face import HuggingFaceReader
from stillshape.graph_tools.checkpoint.protocol import Reader, Tensor
from stillshape.patches.description import Part
from stillshape.patches.wrappers import text_name

_BAND_ELEMENTS = 1 << 19
_BAND_ROW_MULTIPLE = 64


class Checkpoint:
    """Opening checks that every tensor is present with the right shape. Values are read only when asked for."""

    def __init__(self, folder: Path, name: str | None = None, reader: Reader | None = None) -> None:
        self.folder = folder
        self.name = name or folder.name
        self.reader = reader or open_reader(folder)
        description = patches.describe(self.reader.config())
        self.architecture = description.architecture
        self._stored = {text_name(name): tensor for name, tensor in self.reader.tensors().items()}
        self._parts = {name: [*map(self._as_stored, parts)] for name, parts in description.tensors.items()}
        if "lm_head.weight" in self._stored:  # transformers 5 may save any architecture's head under this name
            self._parts["head.weight"] = [dataclasses.replace(self._parts["head.weight"][0], name="lm_head.weight")]
        if self.architecture.tied_head:
            self._settle_tied_head()
        for parts in self._parts.values():
            for part in parts:
                self._check(part)

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def shape(self, name: str) -> tuple[int, ...]:
        parts = self._parts[name]
        return sum(len(_rows(part)) for part in parts), *parts[0].shape[1:]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        """The tensor, or its rows from `start` to `stop`."""
        stop = self.shape(name)[0] if stop is None else stop
        pieces = []
        for part in self._parts[name]:
            rows = _rows(part)
            if len(wanted := rows[max(start, 0) : max(stop, 0)]):
                pieces.append(self._read_part(part, wanted))
            start, stop = start - len(rows), stop - len(rows)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def rows(self, name: str, indices: Array) -> Floats:
        """Any rows of a table."""
        (part,) = self._parts[name]
        return self._read_part(part, _rows(part)[indices])

    def bands(self, name: str) -> Iterator[Floats]:
        """A matrix in bands of a few megabytes. All but the last have a multiple of 64 rows."""
        rows, width = self.shape(name)
        step = max(_BAND_ELEMENTS // width // _BAND_ROW_MULTIPLE, 1) * _BAND_ROW_MULTIPLE
        for start in range(0, rows, step):
            yield self.read(name, start, start + step)

    def _read_part(self, part: Part, rows: Array) -> Floats:
        stored = self._check(part)
        if stored is None:
            return np.full((len(rows), *part.shape[1:]), part.fill, np.float32)
        values = stored.read(rows, transposed=part.transposed)
        if not np.isfinite(values).all():
            raise StillshapeError(f"{part.name} in {self.folder} holds NaN or infinity: the checkpoint is damaged.")
        values = values + np.float32(part.added) if part.added else values
        return values if part.times == 1 else values * np.float32(part.times)

    def _as_stored(self, part: Part) -> Part:
        """The first of its layouts that the checkpoint has, or else the last."""
        return part if part.otherwise is None or self._find(part.name) else self._as_stored(part.otherwise)

    def _find(self, name: str) -> Tensor | None:
        # A checkpoint of the bare model lacks the first component, such as "transformer."
        return self._stored.get(name) or (self._stored.get(name.partition(".")[2]) if name.count(".") > 1 else None)

    def _check(self, part: Part) -> Tensor | None:
        if part.fill is not None:
            return None
        stored = self._find(part.name)
        if stored is None:
            raise StillshapeError(f"{self.folder} has no tensor {part.name}, which its config.json calls for.")
        expected = part.whole_shape or (part.shape[::-1] if part.transposed else part.shape)
        if stored.shape != expected:
            raise StillshapeError(
                f"{part.name} in {stored.path} has shape {list(stored.shape)}, "
                f"but config.json implies {list(expected)}."
            )
        if not stored.is_float:
            raise StillshapeError(f"{part.name} in {stored.path} is {stored.dtype}. Give a float checkpoint.")
        return stored.select(part.key) if part.key else stored

    def _settle_tied_head(self) -> None:
        """As in transformers: either copy may be the stored one, and two copies that differ are not tied."""
        (embedding,), (head,) = self._parts["embedding.weight"], self._parts["head.weight"]
        if self._find(head.name) and not self._find(embedding.name):
            self._parts["embedding.weight"] = [head]
        elif self._find(head.name):
            pairs = zip(self.bands("embedding.weight"), self.bands("head.weight"), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                self.architecture = dataclasses.replace(self.architecture, tied_head=False)
                return
        del self._parts["head.weight"]


def _rows(part: Part) -> Array:
    rows = range(part.shape[0]) if part.rows is None else part.rows
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.asarray(rows)


def open_reader(path: Path) -> Reader:
    """The one place that knows which formats there are."""
    return HuggingFaceReader(path)
