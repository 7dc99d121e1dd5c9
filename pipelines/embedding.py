"""`stillshape.EmbeddingPipeline` and `stillshape.RerankPipeline`."""

from collections.abc import Iterable
from typing import ClassVar, Self

from stillshape.arrays import Floats
from stillshape.graph_tools.source import ModelPath
from stillshape.patches.pooled import Task
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder


class _EncodingPipeline:
    _task: ClassVar[Task]

    def __init__(
        self,
        model_path: ModelPath,
        *,
        sequence_length: int | None = None,
        precision: str | None = None,
        num_threads: int | None = None,
    ) -> None:
        self._model = model = LoadedEncoder(model_path, self._task, sequence_length, precision, num_threads)
        self.tokenizer = model.tokenizer
        self.precision = model.manifest.precision
        self.num_threads = model.settings.threads
        self.sequence_length = model.settings.sequence_length

    def close(self) -> None:
        """Release the engine now, rather than when the pipeline is collected."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class EmbeddingPipeline(_EncodingPipeline):
    """Turns texts into vectors, as sentence-transformers does. Safe across threads and after `fork`."""

    _task = "embed"

    @property
    def dimensions(self) -> int:
        """Of a vector, unless a call asks for fewer."""
        return self._model.pooling.dimensions or self._model.pooling.width

    @property
    def prompts(self) -> dict[str, str]:
        """What the model puts before a text, by `prompt_name`."""
        return dict(self._model.pooling.prompts)

    def __call__(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [texts, width], or [width] for one string. A text that is too long is refused, unless `truncate`."""
        is_one = isinstance(texts, str)
        request = self._model.prepare_texts([texts] if is_one else texts, prompt_name, dimensions, truncate)
        vectors = self._model.complete(request)
        return vectors[0] if is_one else vectors


class RerankPipeline(_EncodingPipeline):
    """Scores documents for a query, with a cross-encoder. Safe across threads and after `fork`."""

    _task = "rerank"

    def __call__(self, query: str, documents: Iterable[str], truncate: bool = False) -> Floats:
        """float32 [documents], in their order. The higher a score, the better its document answers the query."""
        return self._model.complete(self._model.prepare_pairs(query, documents, truncate))[:, 0]
