"""`stillshape.TextGenerationPipeline`."""

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.results import TextGenerationOutput, Token
from stillshape.pipelines.scheduling.requests import GenerationRequest, LogitsRequest, Request
from stillshape.pipelines.text.prompts import Prompt, split_prompts
from stillshape.pipelines.text.tokenizer import Messages

_STREAM_BACKLOG = 16  # tokens by which other threads' steps may run a stream ahead of its reader


class TextGenerationPipeline:
    """Generates text from a hub id, a checkpoint or a converted folder. Safe across threads and after `fork`.

    Generation options given here are defaults for every call. docs/api.md lists them.
    """

    def __init__(
        self,
        model_path: ModelPath,
        engine_type: str = DEFAULT_ENGINE,
        sequence_length: int | None = None,
        *,
        precision: str | None = None,
        num_threads: int | None = None,
        slots: int | None = None,
        engine_options: Mapping[str, Any] | None = None,
        draft_model: ModelPath | None = None,
        adapter: ModelPath | None = None,
        **options: Any,
    ) -> None:
        self._model = model = LoadedModel(
            model_path,
            engine_type,
            sequence_length,
            precision,
            num_threads,
            slots,
            engine_options,
            options,
            draft_model,
            adapter,
        )
        self._loop, self._prompts = model.loop, model.prompts
        self.tokenizer = model.tokenizer
        self.precision = model.manifest.precision
        self.num_threads = model.settings.threads
        self.sequence_length = model.capacity.sequence_length
        self.slots = model.capacity.slots

    def __call__(self, sequences: Any, **options: Any) -> TextGenerationOutput:
        """Continue a prompt, or a list of prompts as one batch. A prompt is text or a list of token ids."""
        chosen = self._model.options_for(options)
        given, prompts = split_prompts(sequences), []
        for index, prompt in enumerate(given):
            try:
                prompts.append(self._prompts.read(prompt, chosen.room_needed))
            except StillshapeError as error:
                raise StillshapeError(f"Prompt {index}: {error}" if len(given) > 1 else str(error)) from None
        return self._generate(prompts, chosen)

    def chat(self, messages: Messages, **options: Any) -> TextGenerationOutput:
        """Answer a conversation, through the model's chat template."""
        chosen = self._model.options_for(options)
        return self._generate([self._prompts.read_chat(messages, chosen.room_needed)], chosen)

    def stream(self, prompt: Any, **options: Any) -> Generator[Token, None, None]:
        """An item for each new token of one prompt or conversation. The items' texts join to the whole text."""
        chosen = self._model.options_for(options)
        given = split_prompts(prompt)
        if len(given) > 1:
            raise StillshapeError(f"stream takes one prompt, not {len(given)}.")
        read = self._prompts.read(given[0], chosen.room_needed)
        return self._stream(self._model.request(read, chosen, _STREAM_BACKLOG))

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

    def _generate(self, prompts: list[Prompt], options: GenerationOptions) -> TextGenerationOutput:
        requests = [self._model.request(prompt, options) for prompt in prompts]
        self._complete(requests)
        generations = [request.generation for request in requests if request.generation]
        sequences = [prompt.text + generation.text for prompt, generation in zip(prompts, generations, strict=True)]
        return TextGenerationOutput(sequences, generations)

    def _complete(self, requests: Sequence[Request]) -> None:
        this_call = object()
        try:
            for request in requests:
                request.caller = this_call
                self._loop.submit(request)
            for request in requests:
                self._loop.run_until(functools.partial(getattr, request, "finished"))
                if request.error:
                    raise request.error
        finally:
            for request in requests:
                request.cancel()

    def _stream(self, request: GenerationRequest) -> Generator[Token, None, None]:
        try:
            self._loop.submit(request)
            while True:
                self._loop.run_until(lambda: request.unread or request.finished)
                if not request.unread:
                    break
                yield request.unread.popleft()
            if request.error:
                raise request.error
        finally:
            request.cancel()
