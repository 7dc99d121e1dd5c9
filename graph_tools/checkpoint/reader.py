"""A checkpoint seen through its patch: tensors by their plain-decoder names, as float32."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from stillshape import patches
from stillshape.arrays import Array, Floats
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Rows, is_finite, multiplied
from stillshape.graph_tools.checkpoint.formats import open_reader
from stillshape.graph_tools.checkpoint.protocol import Reader, Tensor
from stillshape.graph_tools.sentence_files import read_task
from stillshape.graph_tools.weights.encodings import PANEL
from stillshape.parallel import in_parallel, pieces
from stillshape.patches.description import Part
from stillshape.patches.wrappers import text_name

_BAND_ELEMENTS = 3 << 18
_BAND_ROW_MULTIPLE = 64

Result = TypeVar("Result")


class CodedPart(NamedTuple):
    """Rows of a matrix that come from one tensor."""

    tensor: CodedTensor | None  # None if it is not quantized
    rows: int
    read_first: Callable[[], Rows]  # its first row, which shows what kind of codes it has


class Checkpoint:
    """Opening checks that every tensor is present with the right shape. Values are read only when asked for."""

    def __init__(self, folder: Path, name: str | None = None, reader: Reader | None = None) -> None:
        self.folder = folder
        self.name = name or folder.name
        self.reader = reader or open_reader(folder)
        self.task = read_task(folder)
        description = patches.describe(self.reader.config(), self.task)
        self.architecture, self.classifier = description.architecture, description.classifier
        self._stored = {text_name(name): tensor for name, tensor in self.reader.tensors().items()}
        self._parts = {name: [*map(self._as_stored, parts)] for name, parts in description.tensors.items()}
        # transformers 5 may save any architecture's head under this name
        if "lm_head.weight" in self._stored and "head.weight" in self._parts:
            self._parts["head.weight"] = [dataclasses.replace(self._parts["head.weight"][0], name="lm_head.weight")]
        if self.architecture.tied_head:
            self._settle_tied_head()
        for parts in self._parts.values():
            for part in parts:
                self._check(part)
        if self.task == "generate":
            self._add_predictor()

    def _add_predictor(self) -> None:
        """The model runs without its prediction head, so a faulty one is only left out."""
        predictor = patches.describe_predictor(self.reader.config())
        if not (predictor and self._find(predictor.first_part.name)):
            return
        own = {name: [*map(self._as_stored, parts)] for name, parts in predictor.tensors.items()}
        try:
            for part in itertools.chain(*own.values()):
                self._check(part)
        except StillshapeError as error:
            return notice(f"the prediction head is left out. {error}")
        self._parts |= own
        self.architecture = dataclasses.replace(self.architecture, predictor=predictor.layer)

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def shape(self, name: str) -> tuple[int, ...]:
        parts = self._parts[name]
        return sum(part.shape[0] if part.rows is None else len(part.rows) for part in parts), *parts[0].shape[1:]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Floats:
        """The tensor, or its rows from `start` to `stop`."""
        parts = [self._read_part(part, rows) for part, rows in self._pieces(name, start, stop)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def rows(self, name: str, indices: Array) -> Floats:
        """Any rows of a table."""
        (part,) = self._parts[name]
        return self._read_part(part, _rows(part)[indices])

    def bands(self, name: str) -> Iterator[Floats]:
        """A matrix in bands of a few megabytes. All but the last have a multiple of 64 rows."""
        for start, stop in self._band_edges(name):
            yield self.read(name, start, stop)

    def map_bands(self, work: Callable[[Floats], Result], modules: Sequence[str], least_rows: int = 0) -> list[Result]:
        """`work` on the bands of these modules' matrices, in parallel."""
        names = (f"{module}.weight" for module in modules)
        bands = [(name, band) for name in names for band in self.cut(name, range(self.shape(name)[0]), least_rows)]
        return in_parallel(lambda band: work(self.read(band[0], band[1].start, band[1].stop)), bands)

    def cut(self, name: str, rows: range, least_rows: int = 0) -> list[slice]:
        """These rows of a matrix, in bands of a few megabytes. All but the last are whole panels."""
        bands = pieces(len(rows), max(self._band_height(name), least_rows), PANEL)
        return [slice(rows.start + band.start, rows.start + band.stop) for band in bands]

    def coded_parts(self, name: str) -> list[CodedPart]:
        found = []
        for part in self._parts[name]:
            rows, tensor = _rows(part), self._coded(part)
            first = partial(self._read_codes, part, rows[:1].copy())
            found.append(CodedPart(tensor and tensor.as_at(int(rows[0])), len(rows), first))
        return found

    def read_codes(self, name: str, start: int, stop: int) -> list[Rows]:
        """Rows of a matrix, in a piece for each of its parts. They are codes where the file has them."""
        return [self._read_codes(part, rows) for part, rows in self._pieces(name, start, stop)]

    def _band_height(self, name: str) -> int:
        return max(_BAND_ELEMENTS // self.shape(name)[1] // _BAND_ROW_MULTIPLE, 1) * _BAND_ROW_MULTIPLE

    def _band_edges(self, name: str) -> Iterator[tuple[int, int]]:
        height = self._band_height(name)
        return ((start, start + height) for start in range(0, self.shape(name)[0], height))

    def _pieces(self, name: str, start: int, stop: int | None) -> Iterator[tuple[Part, Array]]:
        stop = self.shape(name)[0] if stop is None else stop
        for part in self._parts[name]:
            rows = _rows(part)
            if len(wanted := rows[max(start, 0) : max(stop, 0)]):
                yield part, wanted
            start, stop = start - len(rows), stop - len(rows)

    def _coded(self, part: Part) -> CodedTensor | None:
        stored = self._check(part)
        if isinstance(stored, CodedTensor) and stored.bits <= 8 and stored.flipped == part.transposed:
            return None if part.added else stored
        return None

    def _read_codes(self, part: Part, rows: Array) -> Rows:
        if (coded := self._coded(part)) is None:
            return self._read_part(part, rows)
        codes = coded.codes(rows)
        if part.times != 1:
            codes = multiplied(codes, np.full(len(rows), part.times, np.float32))
        self._require_finite(part, codes)
        return codes

    def _require_finite(self, part: Part, rows: Rows) -> None:
        if not is_finite(rows):
            raise StillshapeError(f"{part.name} in {self.folder} holds NaN or infinity: the checkpoint is damaged.")

    def _read_part(self, part: Part, rows: Array) -> Floats:
        stored = self._check(part)
        if stored is None:
            return np.full((len(rows), *part.shape[1:]), part.fill, np.float32)
        return self._altered(part, stored.read(rows, transposed=part.transposed))

    def _altered(self, part: Part, values: Floats) -> Floats:
        self._require_finite(part, values)
        values = values + np.float32(part.added) if part.added else values
        return values if part.times == 1 else values * np.float32(part.times)

    def _as_stored(self, part: Part) -> Part:
        """The first of its layouts that the checkpoint has, or else the last. Two may differ in their shape alone."""
        if part.otherwise is None:
            return part
        stored = self._find(part.name)
        if stored and (stored.shape == part.stored_shape or part.otherwise.name != part.name):
            return part
        return self._as_stored(part.otherwise)

    def _find(self, name: str) -> Tensor | None:
        # A checkpoint of the bare model lacks the first component, such as "transformer."
        return self._stored.get(name) or (self._stored.get(name.partition(".")[2]) if name.count(".") > 1 else None)

    def _check(self, part: Part) -> Tensor | None:
        if part.fill is not None:
            return None
        stored = self._find(part.name)
        if stored is None:
            raise StillshapeError(f"{self.folder} has no tensor {part.name}, which its config.json calls for.")
        if stored.shape != part.stored_shape:
            raise StillshapeError(
                f"{part.name} in {stored.path} has shape {list(stored.shape)}, "
                f"but config.json implies {list(part.stored_shape)}."
            )
        if not stored.is_float:
            raise StillshapeError(
                f"{part.name} in {stored.path} is {stored.dtype}, and config.json does not say how it is quantized."
            )
        return stored.select(part.key) if part.key else stored

    def _settle_tied_head(self) -> None:
        """As in transformers: either copy may be the stored one, and two copies that differ are not tied."""
        (embedding,), (head,) = self._parts["embedding.weight"], self._parts["head.weight"]
        if self._find(head.name) and not self._find(embedding.name):
            self._parts["embedding.weight"] = [head]
        elif self._find(head.name) not in (None, self._find(embedding.name)):
            pairs = zip(self.bands("embedding.weight"), self.bands("head.weight"), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                self.architecture = dataclasses.replace(self.architecture, tied_head=False)
                return
        del self._parts["head.weight"]


def _rows(part: Part) -> Array:
    rows = range(part.shape[0]) if part.rows is None else part.rows
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else np.asarray(rows)
