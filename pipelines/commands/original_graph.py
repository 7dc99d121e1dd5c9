"""Someone's ONNX decoder exactly as it was exported, a token at a time. It is what a rewrite is checked against."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from stillshape.arrays import Floats
from stillshape.folder import Manifest, ModelFolder, list_files
from stillshape.graph_tools.checkpoint.tokenizer_files import write_tokenizer
from stillshape.graph_tools.foreign.onnx_export import max_positions, open_export
from stillshape.graph_tools.foreign.original import Original
from stillshape.graph_tools.foreign.precision import precision_of
from stillshape.graph_tools.onnx_files.reading import read_graph
from stillshape.graph_tools.passes.cache_branch import drop_cache_branch
from stillshape.graph_tools.source import Source
from stillshape.pipelines.engines.protocol import Capacity, Engine, Segment

_ROWS = 64


class OriginalEngine(Engine):
    """One slot. `folder` describes the export as a model folder would, and holds only its tokenizer."""

    def __init__(self, source: Source, scratch: Path) -> None:
        export = open_export(source.fetch(onnx=True))
        drop_cache_branch(graph := read_graph(export.graph))
        self._original = Original(export)
        write_tokenizer(export.home, scratch)
        limit, vocabulary = max_positions(export.config), self._original.vocabulary
        files = list_files(scratch)
        manifest = Manifest("onnx", precision_of(graph), source.name, vocabulary, limit, None, [], {}, files)
        self.folder = ModelFolder(scratch, manifest)
        self.bytes = sum(path.stat().st_size for path in export.graph.parent.glob(f"{export.graph.name}*"))
        self.capacity = Capacity(1, limit, _ROWS, _ROWS, False, 0)

    def step(self, segments: Sequence[Segment]) -> Floats:
        ((_, start, token_ids, wanted, *_),) = segments
        self._original.cut_back(start)
        logits = np.stack([self._original.read(token_id) for token_id in token_ids])
        return logits[len(logits) - wanted :].astype(np.float32)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        self._original.cut_back(length)

    def close(self) -> None:
        del self._original


@contextlib.contextmanager
def opened_as_exported(source: Source) -> Iterator[OriginalEngine]:
    with tempfile.TemporaryDirectory(prefix="stillshape-") as scratch:
        engine = OriginalEngine(source, Path(scratch))
        with contextlib.closing(engine):
            yield engine
