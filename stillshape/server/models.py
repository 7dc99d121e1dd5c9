"""The models that a server lists: their names, and opening each when it is first needed."""

import asyncio
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from stillshape.console import format_bytes, notice
from stillshape.errors import StillshapeError
from stillshape.graph_tools import gguf_names
from stillshape.patches.pooled import Task
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.engines.memory import MOST_DEFAULT_SLOTS
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.opening.loading import check_requests, find_folder, find_task
from stillshape.pipelines.scheduling.loop import Job
from stillshape.pipelines.scheduling.stepper import Stepper
from stillshape.prompt_store import PromptStore
from stillshape.resources import usable_memory
from stillshape.server import limits
from stillshape.server.errors import ApiError, as_api_error, log
from stillshape.server.keys import Shares

Loaded = LoadedModel | LoadedEncoder

_ROUTES = {
    "generate": "a generator, for /v1/chat/completions and its kind",
    "embed": "an embedder, for /v1/embeddings",
    "rerank": "a reranker, for /v1/rerank",
}
_RETRY_SECONDS = 10  # before a model that failed to open is tried again


@dataclass(frozen=True)
class Listing:
    model: str
    names: Sequence[str] = ()  # what clients call it. A server's only model may leave that to its source
    aliases: Sequence[str] = ()  # accepted too, but not listed
    draft_model: str | None = None
    adapter: str | None = None
    identity: str | None = None  # of the model that other replicas run


@dataclass(frozen=True)
class ServiceSettings:
    listings: Sequence[Listing]
    engine: str = DEFAULT_ENGINE
    precision: str | None = None
    sequence_length: int | None = None
    threads: int | None = None
    slots: int | None = None
    queue: int = 64
    cache_memory: int | None = None  # bytes
    cache_disk: int | None = None
    key_names: Sequence[str] = ()


def read_listings(
    arguments: Sequence[str], names: Sequence[str], draft: str | None, adapter: str | None
) -> list[Listing]:
    """From `[NAME=]MODEL ...`. A model that is given twice is opened once."""
    given: dict[str, list[str]] = {}
    for argument in arguments:
        name, equals, model = argument.partition("=")
        if not equals or os.path.exists(os.path.expanduser(argument)):
            given.setdefault(argument, []).append("")
        elif name and model:
            given.setdefault(model, []).append(name)
        else:
            raise StillshapeError(f"A model is given as MODEL or as NAME=MODEL, and not as {argument!r}.")
    if len(given) == 1:
        ((model, own),) = given.items()
        return [Listing(model, [*filter(None, own), *names], [model], draft, adapter)]
    for flag, value, remedy in (
        ("--model-name", names, "Name each as NAME=MODEL."),
        ("--adapter", adapter, "List the adapter's folder as a model."),
        ("--draft-model", draft, "Serve the model that it drafts for alone."),
    ):
        if value:
            raise StillshapeError(f"{flag} does not say which of the {len(given)} models it is for. {remedy}")
    listings = [
        Listing(model, [*dict.fromkeys(name or _usual_name(model) for name in own)], [model])
        for model, own in given.items()
    ]
    owners: dict[str, str] = {}
    for listing in listings:
        for name in listing.names:
            if (first := owners.setdefault(name, listing.model)) != listing.model:
                raise StillshapeError(f"{first} and {listing.model} would both be {name!r}. Name each as NAME=MODEL.")
    return listings


def _usual_name(model: str) -> str:
    path = os.path.expanduser(model)
    return gguf_names.stem(Path(os.path.abspath(path)).name) if os.path.exists(path) else model


class ServedModel:
    def __init__(
        self, listing: Listing, settings: ServiceSettings, shared_stepper: Stepper | None, store: PromptStore | None
    ) -> None:
        self.listing, self._settings, self._shared_stepper = listing, settings, shared_stepper
        self._store = store
        self.names = list(listing.names)
        self.loaded: Loaded | None = None
        self.sequences = Shares(len(settings.key_names))  # that run or wait
        self._opening: Future[Loaded] | None = None
        self._failed_at: float | None = None

    @property
    def places(self) -> int:
        slots = self.loaded.capacity.slots if self.loaded else self._settings.slots or MOST_DEFAULT_SLOTS
        return slots + self._settings.queue

    @property
    def fault(self) -> str | None:
        if self.loaded and any(held.overwritten for held in self.loaded.held):
            return "The model's weights were overwritten while in use. Start the server again."
        return None if self._failed_at is None else "The model could not be opened. The server's log says why."

    def listed_name(self, asked: str | None) -> str:
        return next((name for name in _spellings(asked) if name in self.names), self.names[0])

    async def open(self) -> Loaded:
        """On a thread that nothing waits for at exit, since a download or a conversion may take long."""
        if not self._opening or (self._failed_at is not None and time.monotonic() > self._failed_at + _RETRY_SECONDS):
            self._opening, self._failed_at = Future(), None
            threading.Thread(target=self._open_into, args=(self._opening,), daemon=True).start()
        try:
            return self.loaded or await asyncio.shield(asyncio.wrap_future(self._opening))
        except StillshapeError as error:
            raise ApiError(503, f"{self.names[0]} could not be opened. {error}", "model", "model_unavailable") from None

    def require_task(self, task: Task | None) -> None:
        if self.loaded and task not in (None, own := self.loaded.manifest.task):
            raise ApiError(
                400, f"{self.names[0]} is {_ROUTES[own]}, and cannot answer here.", "model", "model_not_supported"
            )

    def open_now(self) -> Loaded:
        listing, settings, length = self.listing, self._settings, self._settings.sequence_length
        task = find_task(listing.model, listing.adapter)
        engine = settings.engine if task == "generate" else DEFAULT_ENGINE
        if length and self._shared_stepper:  # one flag serves models of many lengths
            manifest = find_folder(listing.model, engine, settings.precision, task=task).manifest
            length = min(length, manifest.max_positions if task == "generate" else manifest.sequence_length or length)
        model = self._open_generator(length) if task == "generate" else self._open_encoder(task, length)
        if listing.identity and listing.identity != model.identity():
            raise StillshapeError(f"{listing.model} has changed since this server started. Start the server again.")
        model.tokenizer.most_uncut_bytes = limits.UNCUT_TEXT_BYTES
        self.names = self.names or [model.manifest.source]
        self.loaded, self._opening = model, self._opening or Future()
        return model

    def _open_encoder(self, task: Task, length: int | None) -> LoadedEncoder:
        listing, settings = self.listing, self._settings
        if listing.draft_model or listing.adapter:
            raise StillshapeError(f"--draft-model and --adapter are for generators, and {listing.model} is not one.")
        model = LoadedEncoder(listing.model, task, length, settings.precision, settings.threads, self._shared_stepper)
        model.complete(
            model.prepare_texts(["a"], None, None, True) if task == "embed" else model.prepare_pairs("a", ["a"], True)
        )
        return model

    def _open_generator(self, length: int | None) -> LoadedModel:
        listing, settings = self.listing, self._settings
        model = LoadedModel(
            listing.model,
            settings.engine,
            length,
            settings.precision,
            settings.threads,
            settings.slots,
            None if settings.cache_memory is None else {"cache_memory": settings.cache_memory},
            {"deterministic": False},  # as in the APIs
            draft_model=listing.draft_model,
            adapter=listing.adapter,
            shared_stepper=self._shared_stepper,
            prompt_store=self._store,
        )
        if self._store and not model.loop.engines[0].contents:
            notice(f"--cache-disk keeps nothing of {listing.model}, which is not a fused model")
        trial = model.prepare([[0]], {"max_new_tokens": 1, "reuse_prefix": False, "deterministic": True})
        with Job(model.loop, trial) as job:  # shows a model that cannot run, before any client depends on it
            job.wait()
        return model

    def describe(self) -> str:
        assert self.loaded
        model, capacity = self.loaded, self.loaded.capacity
        if isinstance(model, LoadedEncoder):
            return (
                f"{self.names[0]} ({model.manifest.precision}, {model.settings.threads} threads), "
                f"{_ROUTES[model.manifest.task]}, "
                f"{capacity.sequence_length} tokens a text, {format_bytes(model.weights_bytes)} of model"
            )
        cache = sum(engine.capacity.cache_bytes for engine in model.loop.engines)
        draft = f"drafts from {model.draft_folder.manifest.source}, " if model.draft_folder else ""
        return (
            f"{self.names[0]} ({model.manifest.precision}, {model.settings.threads} threads), {draft}"
            f"{capacity.slots} slots of {capacity.sequence_length} tokens, "
            f"memory at most {format_bytes(model.weights_bytes + cache)} "
            f"({format_bytes(model.weights_bytes)} of model and {format_bytes(cache)} of cache)"
        )

    def _open_into(self, opening: Future[Loaded]) -> None:
        try:
            model = self.open_now()
            log.info("opened %s", self.describe())
            opening.set_result(model)
        except Exception as error:
            self._failed_at = time.monotonic()
            failure = error if isinstance(error, StillshapeError) else StillshapeError(str(as_api_error(error)))
            log.error("%s could not be opened. %s", self.names[0], failure)
            opening.set_exception(StillshapeError(str(failure)))  # with no traceback, which would keep its memory


class ModelSet:
    """One model is opened at once, so that its failure is the command's. Several are opened as they are asked for."""

    def __init__(self, settings: ServiceSettings) -> None:
        check_requests(settings.sequence_length, settings.threads, settings.slots, None)
        self._cache_memory, self._memory = settings.cache_memory, usable_memory()
        stepper = Stepper(self._cache_budget) if len(settings.listings) > 1 else None
        self._store = PromptStore(settings.cache_disk) if settings.cache_disk else None
        self._models = [ServedModel(listing, settings, stepper, self._store) for listing in settings.listings]
        self._by_name = {alias: model for model in self for alias in model.listing.aliases}
        if not stepper:
            self._by_name[self._models[0].open_now().manifest.source] = self._models[0]
        self._by_name |= {name: model for model in self for name in model.names}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def find(self, name: str | None) -> ServedModel:
        """With no name, the first."""
        if not name:
            return self._models[0]
        if found := next(filter(None, map(self._by_name.get, _spellings(name))), None):
            return found
        first, *others = (repr(model.names[0]) for model in self)
        if others:
            message = f"This server has no model {name[:200]!r}. It has {', '.join([first, *others])}."
        else:
            message = (
                f"This server runs one model, {first}, and cannot load {name[:200]!r}. Ask for {first}. If the "
                "client's name for it cannot be changed, start the server with that name as --model-name: the same "
                "model will answer to it."
            )
        raise ApiError(404, message, "model", "model_not_found")

    def describe(self) -> str:
        if len(self._models) == 1:
            return self._models[0].describe()
        return f"{', '.join(model.names[0] for model in self)}, each opened on first use,"

    def close(self) -> None:
        for model in self:
            if model.loaded:
                model.loaded.close()
        if self._store:
            self._store.close()

    def _cache_budget(self) -> int:
        """By default, half of the memory that the weights leave."""
        weights = sum(model.loaded.weights_bytes for model in self if model.loaded)
        return self._cache_memory or (self._memory - weights) // 2


def _spellings(name: str | None) -> list[str]:
    """Ollama's clients add a tag to a name that has none."""
    return [name, name.removesuffix(":latest")] if name else []
