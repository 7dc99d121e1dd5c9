"""An embedder or a reranker that is ready to take requests, from Python, from a table or from the server."""

import dataclasses
import functools
from typing import Any

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError, blaming, check_integer
from stillshape.graph_tools.pooling import Pooling
from stillshape.graph_tools.source import ModelPath
from stillshape.identity import folder_identity
from stillshape.patches.pooled import Task
from stillshape.pipelines.encoding.loop import EncodingLoop, EncodingRequest
from stillshape.pipelines.encoding.texts import TextReader
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.pipelines.engines.whole_texts import WholeTextEngine
from stillshape.pipelines.opening.held_folder import HeldFolder
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder
from stillshape.pipelines.scheduling.loop import Job
from stillshape.pipelines.scheduling.stepper import SHARED_SPIN_MICROSECONDS, Stepper
from stillshape.pipelines.text.prompts import as_list
from stillshape.pipelines.text.tokenizer import Tokenizer


class LoadedEncoder:
    def __init__(
        self,
        model_path: ModelPath,
        task: Task,
        sequence_length: int | None = None,
        precision: str | None = None,
        num_threads: int | None = None,
        shared_stepper: Stepper | None = None,
    ) -> None:
        check_requests(sequence_length, num_threads, None, None)
        self.folder = find_folder(model_path, DEFAULT_ENGINE, precision, sequence_length, task=task)
        self.manifest, self.settings = self.folder.manifest, choose_settings(self.folder, sequence_length, num_threads)
        if shared_stepper:
            self.settings = dataclasses.replace(self.settings, spin_microseconds=SHARED_SPIN_MICROSECONDS)
        held = HeldFolder(self.folder)
        self.held, self.weights_bytes = [held], held.bytes
        self.tokenizer, self.pooling = Tokenizer(self.folder), Pooling.of(self.folder)
        self._reader = TextReader(self.tokenizer, self.pooling, self.manifest, self.settings.sequence_length)
        held.require_in_place()
        self.loop = EncodingLoop(functools.partial(_open, held, self.settings), held.require_unchanged, shared_stepper)
        self.capacity = self.loop.capacity

    def identity(self) -> str:
        """Ask soon after loading: it is read from the folder, which must still be the one in use."""
        identity = folder_identity(self.folder)
        self.held[0].require_in_place()
        return identity

    def close(self) -> None:
        self.loop.close()
        self.held[0].close()

    def prepare_texts(
        self, texts: Any, prompt_name: str | None, dimensions: int | None, truncate: bool, key: str | None = None
    ) -> EncodingRequest:
        """Every text is checked here, before any is run."""
        with blaming("dimensions"):
            if dimensions is not None and check_integer("dimensions", dimensions) > self.pooling.width:
                raise StillshapeError(
                    f"dimensions is {dimensions}, and this model's vectors have {self.pooling.width}."
                )
        with blaming("texts"):
            read = self._reader.read_texts(_listed(texts, "texts"), self._reader.prompt(prompt_name), _flag(truncate))
        return EncodingRequest(read, self.pooling, dimensions, key)

    def prepare_pairs(self, query: str, documents: Any, truncate: bool, key: str | None = None) -> EncodingRequest:
        with blaming("documents"):
            read = self._reader.read_pairs(query, _listed(documents, "documents"), _flag(truncate))
        return EncodingRequest(read, self.pooling, key=key)

    def complete(self, request: EncodingRequest) -> Floats:
        with Job(self.loop, [request] if request.texts else []) as job:
            job.wait()
        return request.vectors


def _open(held: HeldFolder, settings: EngineSettings) -> WholeTextEngine:
    with held.opened() as folder:
        return WholeTextEngine(folder, settings)


def _listed(given: Any, name: str) -> list[Any]:
    if not isinstance(listed := as_list(given), list):
        raise StillshapeError(f"{name} must be a sequence of texts, such as a list, and not {type(given).__name__}.")
    return listed


def _flag(truncate: object) -> bool:
    if not isinstance(truncate, bool):
        raise StillshapeError(f"truncate must be True or False, not {truncate!r}.", "truncate")
    return truncate
