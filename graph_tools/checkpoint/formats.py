"""The one place that knows which formats there are."""

from pathlib import Path

from stillshape.graph_tools.checkpoint.hugging_face import HuggingFaceReader
from stillshape.graph_tools.checkpoint.protocol import Reader
from stillshape.graph_tools.gguf_names import is_gguf
from stillshape.graph_tools.source import AdaptedSource, Source


def open_source(source: Source) -> Reader:
    if isinstance(source, AdaptedSource):
        from stillshape.graph_tools.checkpoint.lora.reader import AdaptedReader

        return AdaptedReader(open_source(source.base), source.adapter.fetch())
    return open_reader(source.fetch())


def open_reader(path: Path) -> Reader:
    if is_gguf(path):
        from stillshape.graph_tools.checkpoint.gguf_files.reader import GgufReader

        return GgufReader(path)
    return HuggingFaceReader(path)
