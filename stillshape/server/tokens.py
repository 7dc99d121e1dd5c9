"""The routes that turn text into token ids, and back."""

import itertools
from array import array

from pydantic import Field

from stillshape.errors import blaming
from stillshape.pipelines.chat.request import read_chat
from stillshape.pipelines.opening.loaded_model import ChatTokenizer
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.tokenizer import Pieces
from stillshape.server.bodies import Question
from stillshape.server.completions import TEMPLATE_KEYWORDS, Messages, chat_messages
from stillshape.server.errors import ApiError
from stillshape.server.models import Loaded
from stillshape.server.replies import Json


class TokenizeBody(Question):
    task = None
    library_keywords = TEMPLATE_KEYWORDS

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None

    def answer(self, model: Loaded) -> Json:
        tokenizer = model.tokenizer
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        if self.prompt is not None and any(self.keywords.values()):
            raise ApiError(400, "Tools and template settings go with messages.", "prompt")
        with blaming("messages" if self.messages else "prompt"):
            if self.messages:
                if not isinstance(tokenizer, ChatTokenizer):
                    raise ApiError(400, "This model takes no messages. Give prompt.", "messages")
                before, after = added_around(tokenizer.require_backend()) if self.add_special_tokens else ([], [])
                rendered = tokenizer.renderer.render(read_chat(chat_messages(self.messages), self.keywords))
                pieces: Pieces = itertools.chain([before], rendered.pieces, [after])
            else:
                pieces = tokenizer.encode_in_pieces(self.prompt or "", self.add_special_tokens is not False)
            tokens = array("i", itertools.chain.from_iterable(pieces))
        return {"tokens": tokens, "count": len(tokens), "max_model_len": model.capacity.sequence_length}


class DetokenizeBody(Question):
    task = None

    tokens: list[int] = Field(fail_fast=True)

    def answer(self, model: Loaded) -> Json:
        with blaming("tokens"):
            return {"prompt": model.tokenizer.decode(self.tokens)}
