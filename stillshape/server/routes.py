"""Each generating route: from its body to the sequences to run, and the reply that will be made of them."""

from collections.abc import Callable
from typing import NamedTuple

from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.server.block_reply import BlockReply
from stillshape.server.bodies import ChatBody, CompletionBody, GenerationBody, TokenizeBody
from stillshape.server.errors import ApiError
from stillshape.server.inner import ChatRequest, chat_fields, without_billing_line
from stillshape.server.messages_body import MessagesBody
from stillshape.server.messages_reply import MessagesReply
from stillshape.server.preparing import Choice, prepare_chat, prepare_completion
from stillshape.server.replies import ChatReply, CompletionReply, Reply
from stillshape.server.responses_body import ResponsesBody
from stillshape.server.responses_reply import ResponsesReply


class Served(NamedTuple):
    model: LoadedModel
    name_for: Callable[[str | None], str]  # refuses another model's
    split_reasoning: bool


class Prepared(NamedTuple):
    """The body is not kept, since as objects it may be many times its size."""

    choices: list[Choice]
    reply: Reply | BlockReply
    streams: bool


Route = Callable[[Served, bytes], Prepared]


def completions(served: Served, data: bytes) -> Prepared:
    name = served.name_for((body := CompletionBody.parse(data)).model)
    choices = prepare_completion(served.model, body)
    return Prepared(choices, CompletionReply(served.model, name, body, choices), body.stream)


def chat_completions(served: Served, data: bytes) -> Prepared:
    name = served.name_for((body := ChatBody.parse(data)).model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    top_logprobs = body.top_logprobs if body.logprobs else None
    choices = prepare_chat(served.model, chat_request(body, top_logprobs, served.split_reasoning))
    return Prepared(choices, ChatReply(served.model, name, body, choices), body.stream)


def responses(served: Served, data: bytes) -> Prepared:
    name = served.name_for((body := ResponsesBody.parse(data)).model)
    choices = prepare_chat(served.model, body.translate())
    return Prepared(choices, ResponsesReply(name, body.echoed(), choices[0]), body.stream)


def messages(served: Served, data: bytes) -> Prepared:
    name = served.name_for((body := MessagesBody.parse(data)).model)
    choices = prepare_chat(served.model, body.translate())
    return Prepared(choices, MessagesReply(name, choices[0]), body.stream)


def chat_request(body: ChatBody | TokenizeBody, top_logprobs: int | None = None, split: bool = False) -> ChatRequest:
    given = [message.for_template() for message in body.messages or ()]
    if given[0]["role"] == "system":  # proxies carry that line over from Anthropic's clients
        given[0]["content"] = without_billing_line(given[0]["content"])
    options = body if isinstance(body, ChatBody) else GenerationBody.model_construct()
    return ChatRequest(given, chat_fields(body), options, top_logprobs, split)
