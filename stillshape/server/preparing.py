"""From a checked body to the library's prompts, options and requests. Slow enough to keep off the event loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stillshape.pipelines.opening.chats import Chat, ChatSettings, read_chat_settings
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.prompts import Prompt, is_chat, split_prompts
from stillshape.pipelines.text.reply.history import uses_tools
from stillshape.server import limits
from stillshape.server.bodies import CompletionBody, GenerationBody
from stillshape.server.errors import ApiError, blaming
from stillshape.server.inner import ChatRequest
from stillshape.server.reasoning import reasoning_variables

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_STREAM_BACKLOG = 64  # unsent tokens at which a stream pauses, and its slot may go to another request


class Choice(NamedTuple):
    prompt: Prompt
    request: GenerationRequest


def prepare_chat(model: LoadedModel, asked: ChatRequest) -> list[Choice]:
    body, names = asked.options, asked.names
    options = _read_options(model, body, {"logprobs": asked.top_logprobs}, names)
    settings = chat_settings(model, asked)
    with blaming("messages", names):
        chat = model.chats.read(asked.messages, settings, options)
    return _choices(model, body, [chat], options, names)


def chat_settings(model: LoadedModel, asked: ChatRequest) -> ChatSettings:
    with blaming("chat_template_kwargs"):
        read_chat_settings({"chat_template_kwargs": asked.chat.get("chat_template_kwargs")})
    with blaming("tools"):
        settings = read_chat_settings(asked.chat)
        if settings.offer and settings.offer.shown:
            model.chats.require_tools()
    with blaming("messages", asked.names):
        if any(map(uses_tools, asked.messages)):
            model.chats.require_tools()
    variables = reasoning_variables(model.tokenizer, asked.options.reasoning_effort, asked) | dict(settings.variables)
    return settings._replace(
        variables=variables, split=asked.split, guards_users=asked.guards_users, reasoning_budget=asked.reasoning_budget
    )


def prepare_completion(model: LoadedModel, body: CompletionBody) -> list[Choice]:
    if (body.best_of or 0) > body.n:
        reason = "best_of cannot be more than n. Rank n choices by their logprobs."
        raise ApiError(400, reason, "best_of", "unsupported_parameter")
    scores = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    options = _read_options(model, body, scores, {})
    reasoning_variables(model.tokenizer, body.reasoning_effort, None)
    with blaming("prompt"):
        given = _given_prompts(body)
        if body.suffix:
            prompts = [_with_suffix(model, prompt, body, options) for prompt in given]
        else:  # an empty one is the beginning of a document: the start token alone, where the model has one
            start = model.tokenizer.named_token("bos_token")
            prompts = [model.prompts.read(start if each in ("", []) else each, options.room_needed) for each in given]
    return _choices(model, body, prompts, options, {})


def _choices(
    model: LoadedModel,
    body: GenerationBody,
    prompts: Sequence[Prompt | Chat],
    options: GenerationOptions,
    names: Mapping[str, str],
) -> list[Choice]:
    """In the order of the reply: each prompt n times."""
    # The first choice has the client's own seed, and so the library's answer. No client's seed equals the others'.
    seeds = [None if options.seed is None else options.seed + (index << 64) for index in range(body.n)]
    backlog = _STREAM_BACKLOG if body.stream else None
    with blaming(options.answer_option or "tools", names):
        return [
            Choice(
                given.prompt if isinstance(given, Chat) else given,
                model.request(given, dataclasses.replace(options, seed=seed), backlog, compact=True),
            )
            for given in prompts
            for seed in seeds
        ]


def _given_prompts(body: CompletionBody) -> Sequence[Any]:
    given = split_prompts("" if body.prompt is None else body.prompt)
    if (count := body.n * len(given)) > limits.SEQUENCES:
        raise ApiError(400, f"The prompts times n make {count}, past the limit of {limits.SEQUENCES}.", "prompt")
    if any(map(is_chat, given)):
        raise ApiError(400, "prompt is text or token ids. Messages go to /v1/chat/completions.", "prompt")
    return given


def _with_suffix(model: LoadedModel, prompt: object, body: CompletionBody, options: GenerationOptions) -> Prompt:
    with blaming("suffix"):
        infiller = model.infiller
    if body.echo or not isinstance(prompt, str):
        raise ApiError(400, "suffix needs a prompt that is text, and cannot be used with echo.", "suffix")
    pieces, end_token_ids = infiller.between(prompt, body.suffix)
    return Prompt(prompt, model.prompts.gather(pieces, options.room_needed), "text", end_token_ids)


def _read_options(
    model: LoadedModel, body: GenerationBody, scores: dict[str, Any], names: Mapping[str, str]
) -> GenerationOptions:
    given = body.model_dump(include={"stop", "presence_penalty", "frequency_penalty", "repetition_penalty"}) | scores
    if body.temperature > 0:  # at 0 the likeliest token wins, whatever the filters and the seed
        given |= {"deterministic": False, "sampling_temperature": body.temperature, "top_p": body.top_p}
        given |= {"top_k": max(body.top_k, 0), "min_p": body.min_p}
        given["seed"] = None if body.seed is None else body.seed % 2**64
    most = _most_tokens(body)
    if body.ignore_eos:
        if most is None:
            raise ApiError(400, "ignore_eos needs max_tokens.", "ignore_eos")
        given["num_tokens_to_generate"] = most or None
    options = model.options_for(given)
    for name in "logit_bias", "cache_salt", "response_format", "choices", "regex":  # the library checks these
        if (value := getattr(body, name)) is not None:
            with blaming(name, names):
                options = model.options_for(given := given | {name: value})
    return dataclasses.replace(options, max_new_tokens=most)  # the Python API has no use for 0, and refuses it


def _most_tokens(body: GenerationBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
    return given.pop() if given else _COMPLETION_TOKENS if isinstance(body, CompletionBody) else None
