"""From a checked body to the library's prompts, options and requests. Slow enough to keep off the event loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from stillshape.pipelines.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.prompts import Prompt, is_chat, split_prompts
from stillshape.pipelines.requests import GenerationRequest
from stillshape.pipelines.tokenizer import Tokenizer
from stillshape.server import limits
from stillshape.server.bodies import ChatBody, ChatMessage, CompletionBody
from stillshape.server.errors import ApiError, blaming

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_STREAM_BACKLOG = 64  # unsent tokens at which a stream pauses, and its slot may go to another request


class Choice(NamedTuple):
    prompt: Prompt
    request: GenerationRequest


def count_sequences(body: ChatBody | CompletionBody) -> int:
    with blaming("prompt"):
        count = body.n * (len(split_prompts(body.prompt)) if isinstance(body, CompletionBody) else 1)
    if count > limits.SEQUENCES:
        raise ApiError(400, f"The prompts times n make {count}, past the limit of {limits.SEQUENCES}.", "prompt")
    return count


def prepare(model: LoadedModel, body: ChatBody | CompletionBody) -> list[Choice]:
    """In the order of the reply: each prompt n times."""
    options = _read_options(model, body)
    if isinstance(body, ChatBody):
        with blaming("messages"):
            prompts = [model.prompts.read_chat(template_messages(model.tokenizer, body.messages), options.room_needed)]
    else:
        given = split_prompts(body.prompt)
        if any(map(is_chat, given)):
            raise ApiError(400, "prompt is text or token ids. Messages go to /v1/chat/completions.", "prompt")
        with blaming("prompt"):
            prompts = [model.prompts.read(prompt, options.room_needed) for prompt in given]
    # The first choice has the client's own seed, and so the library's answer. No client's seed equals the others'.
    seeds = [None if options.seed is None else options.seed + (index << 64) for index in range(body.n)]
    backlog = _STREAM_BACKLOG if body.stream else None
    with blaming("response_format"):
        return [
            Choice(prompt, model.request(prompt, dataclasses.replace(options, seed=seed), backlog))
            for prompt in prompts
            for seed in seeds
        ]


def template_messages(tokenizer: Tokenizer, messages: Sequence[ChatMessage]) -> list[dict[str, str]]:
    plain = [message.for_template() for message in messages]
    named = [text | ({"name": given.name} if given.name else {}) for text, given in zip(plain, messages, strict=True)]
    if named != plain and tokenizer.render_chat(named) == tokenizer.render_chat(plain):
        reason = "This model's chat template has no place for a message's name. Put it in the content."
        raise ApiError(400, reason, "messages", "unsupported_parameter")
    return named


def _read_options(model: LoadedModel, body: ChatBody | CompletionBody) -> GenerationOptions:
    given = body.model_dump(include={"stop", "presence_penalty", "frequency_penalty", "repetition_penalty"})
    given |= _logprob_options(body)
    if body.temperature > 0:  # at 0 the likeliest token wins, whatever the filters and the seed
        given |= {"deterministic": False, "sampling_temperature": body.temperature, "top_p": body.top_p}
        given |= {"top_k": max(body.top_k, 0), "min_p": body.min_p}
        given["seed"] = None if body.seed is None else body.seed % 2**64
    most = _most_tokens(body)
    if body.ignore_eos:
        if most is None:
            raise ApiError(400, "ignore_eos needs max_tokens.", "ignore_eos")
        given["num_tokens_to_generate"] = most or None
    with blaming("logit_bias"):
        options = model.options_for(given := given | {"logit_bias": body.logit_bias})
    if body.response_format is not None:
        with blaming("response_format"):
            options = model.options_for(given | {"response_format": body.response_format})
    return dataclasses.replace(options, max_new_tokens=most)  # the Python API has no use for 0, and refuses it


def _most_tokens(body: ChatBody | CompletionBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
    return given.pop() if given else _COMPLETION_TOKENS if isinstance(body, CompletionBody) else None


def _logprob_options(body: ChatBody | CompletionBody) -> dict[str, Any]:
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": body.top_logprobs if body.logprobs else None}
    if body.best_of not in (None, body.n):
        raise ApiError(
            400, "best_of must equal n. Rank n choices by their logprobs.", "best_of", "unsupported_parameter"
        )
    return {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
