"""From a chat's arguments to its prompt, and to the plan of its reply."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.tool_offer import ToolOffer, read_offer
from stillshape.pipelines.text.prompts import Prompt, PromptReader
from stillshape.pipelines.text.reply.parser import ReplyPlan
from stillshape.pipelines.text.tokenizer import Messages, Tokenizer

if TYPE_CHECKING:
    from stillshape.pipelines.text.conversation import Rendered
    from stillshape.pipelines.text.reply.model_formats import ModelFormats


class ChatSettings(NamedTuple):
    """Checked, and ready for any model."""

    offer: ToolOffer | None = None
    variables: Mapping[str, Any] = {}
    continues: bool = False
    split: bool = False  # even where it has no tools
    guards_users: bool = False  # likewise: a control token in a user's message stays text
    reasoning_budget: int | None = None  # tokens


class Chat(NamedTuple):
    prompt: Prompt
    plan: ReplyPlan
    settings: ChatSettings
    split: bool  # reasoning and calls are told from the answer, which alone keeps to a schema and to stop strings


def read_chat_settings(given: Mapping[str, Any]) -> ChatSettings:
    """From those of `given` that are in CHAT_ONLY."""
    from stillshape.pipelines.text.conversation import read_variables

    continues, parallel = given.get("continue_final_message"), given.get("parallel_tool_calls")
    if not isinstance(continues, bool | None):
        raise StillshapeError(f"continue_final_message must be True or False, not {continues!r}.")
    offer = read_offer(given.get("tools"), given.get("tool_choice"), True if parallel is None else parallel)
    return ChatSettings(offer, read_variables(given.get("chat_template_kwargs")), bool(continues))


class ChatReader:
    """Jinja is imported only when the first chat comes."""

    def __init__(self, tokenizer: Tokenizer, prompts: PromptReader, source: str) -> None:
        self._tokenizer, self._prompts, self._source = tokenizer, prompts, source

    @functools.cached_property
    def formats(self) -> "ModelFormats":
        from stillshape.pipelines.text.reply.model_formats import ModelFormats

        return ModelFormats(self._tokenizer)

    def require_tools(self) -> None:
        if self.formats.tools.calls is None:
            raise StillshapeError(f"{self._source} cannot use tools: {self.formats.tools.why_not}.")

    def render(self, messages: Messages, settings: ChatSettings) -> "Rendered":
        from stillshape.pipelines.text.conversation import render_conversation

        shown = settings.offer.shown if settings.offer else []
        if shown:
            self.require_tools()
        manner = {"continues": settings.continues, "guards_users": settings.guards_users or bool(settings.offer)}
        return render_conversation(self._tokenizer, self.formats, messages, shown, settings.variables, **manner)

    def read(self, messages: Messages, settings: ChatSettings, options: GenerationOptions) -> Chat:
        offer, formats, bound = settings.offer, self.formats, options.answer_option
        if offer and options.num_tokens_to_generate:
            raise StillshapeError("A tool call decides where the text ends, so its length cannot be exact as well.")
        if settings.continues and (bound or (offer and offer.required)):
            raise StillshapeError(f"{bound or 'tool_choice'} binds a whole reply, so it cannot be a continued one.")
        text, pieces, start = self.render(messages, settings)
        # Text that must be exactly so keeps a leading space, as does text that goes on from other text.
        is_fresh = not (settings.continues or bound in ("choices", "regex"))
        prompt = Prompt(text, self._prompts.gather(pieces, options.room_needed), "chat" if is_fresh else "text")
        split = bool(offer or settings.split or formats.always_splits or (bound and settings.variables))
        if bound and not split:  # the whole text keeps to it, so none of it is reasoning
            return Chat(prompt, ReplyPlan(formats.marks, start="text"), settings, split)
        tools = {tool.name: tool.schema for tool in offer.callable} if offer else {}
        calls = formats.tools.calls if offer else None
        return Chat(
            prompt, ReplyPlan(formats.marks, formats.reasoning, calls, tools, start, not bound), settings, split
        )
