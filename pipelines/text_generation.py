"""`stillshape.TextGenerationPipeline`."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, Unpack

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.chat.request import Messages, read_chat
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import ChatOptions, GenerationOptions, Options
from stillshape.pipelines.results import TextGenerationOutput, Token
from stillshape.pipelines.scheduling.loop import Job
from stillshape.pipelines.scheduling.requests import GenerationRequest, LogitsRequest, Request
from stillshape.pipelines.scheduling.scoring import ContinuationScore, PromptScores
from stillshape.pipelines.text.prompts import as_list, is_chat, split_prompts

_STREAM_BACKLOG = 16  # tokens by which other threads' steps may run a stream ahead of its reader
_SCORED_AT_ONCE = 64  # continuations, each of which holds a copy of the prompt's ids


class TextGenerationPipeline:
    """Generates text from a hub id, a checkpoint or a converted folder. Safe across threads and after `fork`.

    Generation options given here are defaults for every call. docs/api.md lists them.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        engine_type: str = DEFAULT_ENGINE,
        sequence_length: int | None = None,
        *,
        precision: str | None = None,
        num_threads: int | None = None,
        slots: int | None = None,
        engine_options: Mapping[str, Any] | None = None,
        draft_model: ModelPath | None = None,
        adapter: ModelPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = _keywords(options)
        num_threads = _either("num_threads", num_threads, "num_cores", defaults.pop("num_cores", None))
        if (model_path := _either("model_path", model_path, "model", defaults.pop("model", None))) is None:
            raise StillshapeError("Give a model: a Hugging Face id, a model's folder or a GGUF file.")
        self._model = model = LoadedModel(
            model_path,
            engine_type,
            sequence_length,
            precision,
            num_threads,
            slots,
            engine_options,
            defaults,
            draft_model,
            adapter,
        )
        self._loop, self._prompts = model.loop, model.prompts
        self.tokenizer = model.tokenizer
        self.precision = model.manifest.precision
        self.num_threads = model.settings.threads
        self.sequence_length = model.capacity.sequence_length
        self.slots = model.capacity.slots

    def __call__(self, sequences: Any = None, **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """Continue a prompt, or a list of prompts as one batch. A prompt is text or a list of token ids."""
        return self._generate(self._prepare(sequences, options))

    def chat(self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """Answer a conversation, or a list of them as one batch, through the model's chat template."""
        return self._generate(self._prepare(messages, options, as_chat=True))

    def stream(self, prompt: Any, **options: Unpack[ChatOptions]) -> Generator[Token, None, None]:
        """An item for each new token of one prompt or conversation. The items' texts join to the whole text."""
        return self._stream(self._prepare(prompt, options, streams=True))

    async def acall(self, sequences: Any = None, **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """As a call, without blocking the event loop. Cancelling it frees its slots."""
        return await self._agenerate(await self._prepare_aside(sequences, options))

    async def achat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[ChatOptions]
    ) -> TextGenerationOutput:
        """As `chat`, without blocking the event loop. Cancelling it frees its slot."""
        return await self._agenerate(await self._prepare_aside(messages, options, as_chat=True))

    async def astream(self, prompt: Any, **options: Unpack[ChatOptions]) -> AsyncGenerator[Token, None]:
        """As `stream`, without blocking the event loop. Cancelling or closing it frees its slot."""
        with Job(self._loop, await self._prepare_aside(prompt, options, streams=True), streams=True) as job:
            while not job.drained:
                await job.wait_async()
                for _, token in job.drain():
                    if token:
                        yield token

    def score(
        self, prompt: Any, continuations: Sequence[str | Sequence[int]], *, cache_salt: str | None = None
    ) -> list[float]:
        """The summed log-probability of each continuation's tokens. The prompt is read once for all of them."""
        if not isinstance(continuations, list | tuple):
            raise StillshapeError(f"continuations must be a list such as [' yes'], not {type(continuations).__name__}.")
        options = self._model.options_for({} if cache_salt is None else {"cache_salt": cache_salt})
        read, _ = self._model.read(read_chat(prompt, {}) if is_chat(prompt) else prompt, GenerationOptions())
        followers = []
        for index, continuation in enumerate(continuations):
            try:
                followers.append(self._prompts.read_continuation(read, continuation))
            except StillshapeError as error:
                raise StillshapeError(f"Continuation {index}: {error}") from None
        salt = options.cache_salt if options.reuse_prefix else object()  # otherwise they share only with one another
        first = PromptScores(read.token_ids, [token_ids[0] for token_ids in followers], salt)
        self._complete([first])
        scores, longer = first.scores, [index for index, token_ids in enumerate(followers) if len(token_ids) > 1]
        for start in range(0, len(longer), _SCORED_AT_ONCE):
            indices = longer[start : start + _SCORED_AT_ONCE]
            self._complete(rest := [ContinuationScore(read.token_ids, followers[index], salt) for index in indices])
            for index, request in zip(indices, rest, strict=True):
                scores[index] += request.score
        return scores

    def logits(self, token_ids: Sequence[int] | str) -> Floats:
        """float32 [tokens, vocabulary]: row i scores the token that follows the first i + 1."""
        given = self.tokenizer.encode_chat(token_ids) if is_chat(token_ids) else token_ids  # type: ignore[arg-type]
        request = LogitsRequest(self._prompts.read(given, 0).token_ids, self._model.manifest.vocabulary)
        self._complete([request])
        return request.logits

    def close(self) -> None:
        """Release the engine now, rather than when the pipeline is collected."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self, sequences: Any, options: Mapping[str, Any], *, as_chat: bool = False, streams: bool = False
    ) -> list[GenerationRequest]:
        keywords = _keywords(options)
        sequences = _either("sequences", sequences, "prompt", keywords.pop("prompt", None))
        prompts = _split_conversations(sequences) if as_chat else split_prompts(sequences)
        if streams and len(prompts) > 1:
            raise StillshapeError(f"stream takes one prompt, not {len(prompts)}.")
        return self._model.prepare(prompts, keywords, as_chat=as_chat, backlog=_STREAM_BACKLOG if streams else None)

    async def _prepare_aside(
        self, sequences: Any, options: Mapping[str, Any], **manner: bool
    ) -> list[GenerationRequest]:
        """Tokenizing and compiling are too slow for the event loop."""
        import asyncio  # it would slow every start

        return await asyncio.to_thread(self._prepare, sequences, options, **manner)

    def _complete(self, requests: Sequence[Request]) -> None:
        with Job(self._loop, requests) as job:
            job.wait()

    def _generate(self, requests: list[GenerationRequest]) -> TextGenerationOutput:
        self._complete(requests)
        return _output(requests)

    async def _agenerate(self, requests: list[GenerationRequest]) -> TextGenerationOutput:
        with Job(self._loop, requests) as job:
            await job.wait_async()
        return _output(requests)

    def _stream(self, requests: list[GenerationRequest]) -> Generator[Token, None, None]:
        with Job(self._loop, requests, streams=True) as job:
            while not job.drained:
                job.wait()
                yield from (token for _, token in job.drain() if token)


def _split_conversations(given: Any) -> list[Any]:
    listed = as_list(given)
    is_several = isinstance(listed, list) and listed and isinstance(as_list(listed[0]), list)
    return list(map(as_list, listed)) if is_several else [listed]


def _output(requests: list[GenerationRequest]) -> TextGenerationOutput:
    generations = [request.generation for request in requests if request.generation]
    sequences = [request.prompt.text + each.text for request, each in zip(requests, generations, strict=True)]
    return TextGenerationOutput(sequences, generations)


def _keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """With DeepSparse's two dicts of further keywords opened. Its `temperature` does not itself ask for sampling."""
    keywords = dict(given)
    bundled: dict[str, Any] = {}
    for name in "generation_config", "generation_kwargs":
        if not isinstance(bundle := keywords.pop(name, None), Mapping | None):
            raise StillshapeError(f"{name} must be a dict here, such as {{'max_new_tokens': 20}}.")
        bundled.update(bundle or {})
    keywords = bundled | keywords
    if "temperature" in keywords:
        ours = "sampling_temperature"
        keywords[ours] = _either(ours, keywords.get(ours), "temperature", keywords.pop("temperature"))
    return keywords


def _either(name: str, value: Any, their_name: str, their_value: Any) -> Any:
    if value is not None and their_value is not None:
        raise StillshapeError(f"Give {name} or DeepSparse's {their_name}, not both.")
    return their_value if value is None else value
