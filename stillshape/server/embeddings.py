"""The routes of embedders and rerankers: OpenAI's embeddings, Cohere's and Jina's rerank, and Ollama's embed."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import base64
import functools
import time
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from stillshape.arrays import Floats
from stillshape.graph_tools.pooling import to_unit
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder
from stillshape.pipelines.encoding.loop import EncodingRequest
from stillshape.server import limits
from stillshape.server.bodies import Body, JsonObject
from stillshape.server.errors import ApiError
from stillshape.server.replies import Json

Answer = Callable[[str], Json]  # takes the model's name, once the request has finished. It does not keep the body


class EncodingBody(Body):
    spellings = {"texts": "input"}

    truncate: bool = False

    def prepare(self, model: LoadedEncoder, key: str | None) -> tuple[EncodingRequest, Answer]:
        raise NotImplementedError


def _as_texts(given: object) -> object:
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(first, int) or (isinstance(first, list) and first and isinstance(first[0], int)):
        raise ApiError(
            400,
            "input holds token ids. Clients make those with OpenAI's tokenizer, and for this model they would spell "
            "other text. Send the text itself. In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False.",
            "input",
        )
    return [given] if isinstance(given, str) else given


_Texts = Annotated[list[str], Field(max_length=limits.TEXTS, fail_fast=True), BeforeValidator(_as_texts)]


class EmbeddingsBody(EncodingBody):
    task = "embed"
    inert = ("user",)

    input: _Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    def prepare(self, model: LoadedEncoder, key: str | None) -> tuple[EncodingRequest, Answer]:
        request = model.prepare_texts(self.input, self.prompt_name, self.dimensions, self.truncate, key)
        spell: Callable[[Floats], Any] = _as_base64 if self.encoding_format == "base64" else _as_numbers
        return request, functools.partial(_embeddings, request, spell)


def _embeddings(request: EncodingRequest, spell: Callable[[Floats], Any], name: str) -> Json:
    data = (
        {"object": "embedding", "index": index, "embedding": spell(row)} for index, row in enumerate(request.vectors)
    )
    return {"object": "list", "data": data, "model": name, "usage": _usage(request)}


def _as_numbers(vector: Floats) -> Any:
    return vector.tolist()


def _as_base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _usage(request: EncodingRequest) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), request.tokens_read)


class _Document(JsonObject):
    text: str


def _as_document(given: object) -> object:
    return {"text": given} if isinstance(given, str) else given


class RerankBody(EncodingBody):
    task = "rerank"
    inert = ("user", "priority")
    unsupported = {
        "max_tokens_per_doc": ([], "Set truncate to cut each document to what the model reads."),
        "max_chunks_per_doc": ([1], "A document is scored whole. Split it first."),
        "rank_fields": ([[], ["text"]], "A document is one text."),
    }

    query: str
    documents: list[Annotated[_Document, BeforeValidator(_as_document)]] = Field(
        max_length=limits.TEXTS, fail_fast=True
    )
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True

    def prepare(self, model: LoadedEncoder, key: str | None) -> tuple[EncodingRequest, Answer]:
        texts = [document.text for document in self.documents]
        request = model.prepare_pairs(self.query, texts, self.truncate, key)
        return request, functools.partial(_ranking, request, texts if self.return_documents else None, self.top_n)


def _ranking(request: EncodingRequest, texts: list[str] | None, top_n: int | None, name: str) -> Json:
    scores = request.vectors[:, 0]
    results = (
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if texts else {})
        for index in np.argsort(-scores, kind="stable")[:top_n].tolist()
    )
    return {"id": f"rerank-{uuid.uuid4().hex}", "model": name, "results": results, "usage": _usage(request)}


class OllamaEmbedBody(EncodingBody):
    task = "embed"
    inert = ("keep_alive", "options")  # Ollama's options are for sampling and for loading

    input: _Texts = []
    dimensions: int | None = None

    def prepare(self, model: LoadedEncoder, key: str | None) -> tuple[EncodingRequest, Answer]:
        request = model.prepare_texts(
            [] if self.input == [""] else self.input, None, self.dimensions, self.truncate, key
        )
        return request, functools.partial(_ollama_embeddings, request, time.perf_counter_ns())


def _ollama_embeddings(request: EncodingRequest, began: int, name: str) -> Json:
    """That API's vectors always have length 1."""
    counts = {
        "total_duration": time.perf_counter_ns() - began,
        "load_duration": 0,
        "prompt_eval_count": request.tokens_read,
    }
    return {"model": name, "embeddings": (to_unit(row).tolist() for row in request.vectors), **counts}


class OllamaEmbeddingsBody(EncodingBody):
    """That API's older route, for one text."""

    task = "embed"
    inert = OllamaEmbedBody.inert
    spellings = {"texts": "prompt"}

    prompt: str

    def prepare(self, model: LoadedEncoder, key: str | None) -> tuple[EncodingRequest, Answer]:
        request = model.prepare_texts([self.prompt], None, None, self.truncate, key)
        return request, lambda _: {"embedding": request.vectors[0].tolist()}
