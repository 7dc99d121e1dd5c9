"""`stillshape.TextGenerationPipeline`."""

import contextlib
import functools
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.deepsparse_names import either, in_our_spelling
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.opening.chats import Chat, read_chat_settings
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import CHAT_ONLY, ChatOptions, GenerationOptions, Options
from stillshape.pipelines.results import TextGenerationOutput, Token
from stillshape.pipelines.scheduling.requests import GenerationRequest, LogitsRequest, Request
from stillshape.pipelines.scheduling.scoring import ContinuationScore, PromptScores
from stillshape.pipelines.text.prompts import Prompt, is_chat, split_prompts
from stillshape.pipelines.text.tokenizer import Messages

if TYPE_CHECKING:
    from stillshape.pipelines.scheduling.awaiting import AsyncDriver

Work = list[tuple[str, GenerationRequest]]  # each with its prompt's text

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
        defaults = in_our_spelling(options)
        num_threads = either("num_threads", num_threads, "num_cores", defaults.pop("num_cores", None))
        if (model_path := either("model_path", model_path, "model", defaults.pop("model", None))) is None:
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

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """Answer a conversation, through the model's chat template."""
        return self._generate(self._prepare(messages, options, as_chat=True))

    def stream(self, prompt: Any, **options: Unpack[ChatOptions]) -> Generator[Token, None, None]:
        """An item for each new token of one prompt or conversation. The items' texts join to the whole text."""
        return self._stream(self._prepare(prompt, options, streams=True)[0][1])

    async def acall(self, sequences: Any = None, **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """As a call, without blocking the event loop. Cancelling it frees its slots."""
        return await self._agenerate(await self._driver.aside(lambda: self._prepare(sequences, options)))

    async def achat(self, messages: Messages, **options: Unpack[ChatOptions]) -> TextGenerationOutput:
        """As `chat`, without blocking the event loop. Cancelling it frees its slot."""
        return await self._agenerate(await self._driver.aside(lambda: self._prepare(messages, options, as_chat=True)))

    async def astream(self, prompt: Any, **options: Unpack[ChatOptions]) -> AsyncGenerator[Token, None]:
        """As `stream`, without blocking the event loop. Cancelling or closing it frees its slot."""
        ((_, request),) = await self._driver.aside(lambda: self._prepare(prompt, options, streams=True))
        with self._submitted([request]):
            while True:
                await self._driver.until(lambda: request.unread or request.finished)
                if not request.unread:
                    break
                yield request.unread.popleft()
            if request.error:
                raise request.error

    def score(
        self, prompt: Any, continuations: Sequence[str | Sequence[int]], *, cache_salt: str | None = None
    ) -> list[float]:
        """The summed log-probability of each continuation's tokens. The prompt is read once for all of them."""
        if not isinstance(continuations, list | tuple):
            raise StillshapeError(f"continuations must be a list such as [' yes'], not {type(continuations).__name__}.")
        options = self._model.defaults.updated({} if cache_salt is None else {"cache_salt": cache_salt})
        read = self._read(prompt, False, {}, GenerationOptions())
        read = read.prompt if isinstance(read, Chat) else read
        followers = []
        for index, continuation in enumerate(continuations):
            try:
                followers.append(self._prompts.read_continuation(read, continuation))
            except StillshapeError as error:
                raise StillshapeError(f"Continuation {index}: {error}") from None
        reuses = self._model.capacity.exact if options.reuse_prefix is None else options.reuse_prefix
        salt = options.cache_salt if reuses else object()  # otherwise they share only with one another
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
        request = LogitsRequest(self._prompts.read(token_ids, 0).token_ids, self._model.manifest.vocabulary)
        self._complete([request])
        return request.logits

    def close(self) -> None:
        """Release the engine now, rather than when the pipeline is collected."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _driver(self) -> "AsyncDriver":
        from stillshape.pipelines.scheduling.awaiting import AsyncDriver  # importing asyncio would slow every start

        return AsyncDriver(self._loop)

    def _prepare(
        self, sequences: Any, given: Mapping[str, Any], *, as_chat: bool = False, streams: bool = False
    ) -> Work:
        named = in_our_spelling(given)
        sequences = either("sequences", sequences, "prompt", named.pop("prompt", None))
        prompts = [sequences] if as_chat else split_prompts(sequences)
        if streams and len(prompts) > 1:
            raise StillshapeError(f"stream takes one prompt, not {len(prompts)}.")
        # Beside a plain prompt these stay among the options, which refuse them.
        for_chats = {name: named.pop(name, None) for name in CHAT_ONLY} if as_chat or all(map(is_chat, prompts)) else {}
        options, work = self._model.options_for(named), []
        for index, prompt in enumerate(prompts):
            try:
                read = self._read(prompt, as_chat, for_chats, options)
            except StillshapeError as error:
                raise StillshapeError(f"Prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
            text = (read.prompt if isinstance(read, Chat) else read).text
            work.append((text, self._model.request(read, options, _STREAM_BACKLOG if streams else None)))
        return work

    def _read(
        self, prompt: Any, as_chat: bool, for_chats: Mapping[str, Any], options: GenerationOptions
    ) -> Prompt | Chat:
        if as_chat or is_chat(prompt):
            return self._model.chats.read(prompt, read_chat_settings(for_chats), options)
        return self._prompts.read(prompt, options.room_needed)

    def _generate(self, work: Work) -> TextGenerationOutput:
        self._complete([request for _, request in work])
        return _output(work)

    async def _agenerate(self, work: Work) -> TextGenerationOutput:
        with self._submitted(requests := [request for _, request in work]):
            for request in requests:
                await self._driver.until(functools.partial(getattr, request, "finished"))
                if request.error:
                    raise request.error
        return _output(work)

    def _complete(self, requests: Sequence[Request]) -> None:
        with self._submitted(requests):
            for request in requests:
                self._loop.run_until(functools.partial(getattr, request, "finished"))
                if request.error:
                    raise request.error

    def _stream(self, request: GenerationRequest) -> Generator[Token, None, None]:
        with self._submitted([request]):
            while True:
                self._loop.run_until(lambda: request.unread or request.finished)
                if not request.unread:
                    break
                yield request.unread.popleft()
            if request.error:
                raise request.error

    @contextlib.contextmanager
    def _submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """However the block ends, they leave before the next step."""
        this_call = object()
        try:
            for request in requests:
                request.caller = this_call
                self._loop.submit(request)
            yield
        finally:
            for request in requests:
                request.cancel()


def _output(work: Work) -> TextGenerationOutput:
    generations = [request.generation for _, request in work if request.generation]
    sequences = [text + generation.text for (text, _), generation in zip(work, generations, strict=True)]
    return TextGenerationOutput(sequences, generations)
