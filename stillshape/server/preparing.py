"""From a checked body to the library's prompts, options and requests. Slow enough to keep off the event loop."""

import dataclasses
from typing import Any, NamedTuple

from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.prompts import Prompt, is_chat, split_prompts
from stillshape.pipelines.text.tokenizer import Tokenizer
from stillshape.server import limits
from stillshape.server.bodies import ChatBody, CompletionBody
from stillshape.server.errors import ApiError, blaming

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_REASONING_SIGNS = ("<think>", "</think>", "[THINK]", "<|channel|>")  # in the template of a model that reasons
_STREAM_BACKLOG = 64  # unsent tokens at which a stream pauses, and its slot may go to another request


class Choice(NamedTuple):
    prompt: Prompt
    request: GenerationRequest


def prepare(model: LoadedModel, body: ChatBody | CompletionBody) -> list[Choice]:
    """In the order of the reply: each prompt n times."""
    options, variables = _read_options(model, body), _reasoning_variables(model.tokenizer, body)
    if isinstance(body, ChatBody):
        messages = [message.for_template() for message in body.messages]
        with blaming("messages"):
            prompts = [model.prompts.read_chat(messages, options.room_needed, variables)]
    else:
        with blaming("prompt"):
            prompts = [model.prompts.read(prompt, options.room_needed) for prompt in _given_prompts(model, body)]
    # The first choice has the client's own seed, and so the library's answer. No client's seed equals the others'.
    seeds = [None if options.seed is None else options.seed + (index << 64) for index in range(body.n)]
    backlog = _STREAM_BACKLOG if body.stream else None
    with blaming("response_format"):
        return [
            Choice(prompt, model.request(prompt, dataclasses.replace(options, seed=seed), backlog, compact=True))
            for prompt in prompts
            for seed in seeds
        ]


def _given_prompts(model: LoadedModel, body: CompletionBody) -> list[Any]:
    """An empty one is the beginning of a document: the start token alone, where the model has one."""
    given = split_prompts("" if body.prompt is None else body.prompt)
    if (count := body.n * len(given)) > limits.SEQUENCES:
        raise ApiError(400, f"The prompts times n make {count}, past the limit of {limits.SEQUENCES}.", "prompt")
    if any(map(is_chat, given)):
        raise ApiError(400, "prompt is text or token ids. Messages go to /v1/chat/completions.", "prompt")
    return [model.tokenizer.named_token("bos_token") if prompt in ("", []) else prompt for prompt in given]


def _reasoning_variables(tokenizer: Tokenizer, body: ChatBody | CompletionBody) -> dict[str, Any]:
    """What tells the chat template of `reasoning_effort`. For a model that does not reason, "none" is true already."""
    if (effort := body.reasoning_effort) is None:
        return {}
    with blaming("reasoning_effort"):
        template = tokenizer.chat_template if tokenizer.has_chat_template else None
    names, literals = (template.names, template.literals) if template else (set(), [])
    if isinstance(body, ChatBody):
        if effort == "none" and "enable_thinking" in names:
            return {"enable_thinking": False}
        if effort != "none" and "reasoning_effort" in names:
            return {"reasoning_effort": effort}
    has_signs = any(sign in literal for literal in literals for sign in _REASONING_SIGNS)
    if effort == "none" and not (has_signs or names & {"enable_thinking", "reasoning_effort"}):
        return {}
    reason = (
        "The model reasons, and that cannot be turned off here."
        if effort == "none"
        else "The model has no such setting."
    )
    raise ApiError(400, f"reasoning_effort cannot be {effort!r}. {reason}", "reasoning_effort", "unsupported_parameter")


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
    if (body.best_of or 0) > body.n:
        reason = "best_of cannot be more than n. Rank n choices by their logprobs."
        raise ApiError(400, reason, "best_of", "unsupported_parameter")
    return {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
