"""All that is known of one model's replies. It is worked out when the first chat needs it."""

import functools

from stillshape.pipelines.text.reply import formats
from stillshape.pipelines.text.reply.detection import ToolSupport, find_reasoning_format, find_tool_support
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.parser import Phase
from stillshape.pipelines.text.reply.response_template import own_call_formats
from stillshape.pipelines.text.tokenizer import Tokenizer


class ModelFormats:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        own = tokenizer.response_template
        self.reasoning = find_reasoning_format(tokenizer.chat_template, own)
        # Of every format, so that a chat with no tools does not wait for the template to be tried with some.
        calls = (*own_call_formats(own), *formats.CALL_FORMATS, *formats.CALL_FORMATS_BY_MARKER)
        texts = [text for form in calls for text in form.texts()]
        self.marks = Marks(tokenizer.added_tokens, [*texts, *(self.reasoning.texts() if self.reasoning else ())])

    @property
    def always_splits(self) -> bool:
        """Its headers are special tokens around plain words, so its raw text is of no use to a reader."""
        return bool(self.reasoning and self.reasoning.headers)

    @functools.cached_property
    def tools(self) -> ToolSupport:
        tokenizer = self._tokenizer
        names = {token.content for token in tokenizer.added_tokens.values()}
        return find_tool_support(tokenizer.tool_template, tokenizer.response_template, names)

    def phase_after(self, prompt: str, continued: str = "") -> Phase:
        """A template may open the reasoning for the model, or open and close it. So may a message that is continued."""
        reasoning, ending = self.reasoning, prompt.rstrip()
        if reasoning and continued.rfind(reasoning.opening.strip()) > continued.rfind(reasoning.closing):
            return "reasoning"
        if reasoning and ending.endswith(reasoning.opening.strip()):
            return "reasoning"
        if reasoning and ending.endswith(reasoning.closing):
            return "answer"
        return "text" if continued.strip() else "opening"
