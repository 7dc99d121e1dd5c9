"""Text to token ids and back."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.files import read_json, read_text
from stillshape.folder import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, ModelFolder

if TYPE_CHECKING:
    from stillshape.pipelines.chat import ChatTemplate

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """`encode`, `decode` and `encode_chat` are public. A model with no tokenizer takes token ids and gives no text."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._backend: tokenizers.Tokenizer | None = None
        self._special: set[int] = set()
        if TOKENIZER_FILE in folder.manifest.files:
            path = folder.require(TOKENIZER_FILE)
            try:
                self._backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
            except Exception as error:  # tokenizers raises plain Exception
                raise StillshapeError(f"{path} is truncated or damaged: {error}.") from None
            added = self._backend.get_added_tokens_decoder()
            self._special = {token_id for token_id, token in added.items() if token.special}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise StillshapeError(f"Only text can be encoded, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise StillshapeError(f"The text is not valid Unicode: see character {error.start}.") from None
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self.require_backend().encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        backend = self.require_backend()
        checked = check_token_ids(token_ids, max(self._folder.manifest.vocabulary, backend.get_vocab_size()))
        return str(backend.decode(checked, skip_special_tokens=skip_special_tokens))

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, and the opening of the assistant's reply."""
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Messages) -> str:
        return self._chat_template.render(messages)

    def decode_unchecked(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=True)) if self._backend else ""

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for ids that only pad the model's vocabulary."""
        return bool(self._backend and token_id not in self._special and self._backend.id_to_token(token_id))

    def token_name(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str((self._backend and self._backend.id_to_token(token_id)) or f"token_id:{token_id}")

    def token_names(self) -> dict[int, str]:
        """Empty if there is no tokenizer."""
        return {token_id: name for name, token_id in self._backend.get_vocab().items()} if self._backend else {}

    def fewest_tokens(self, text: str) -> int:
        """A lower bound that costs nothing, by which a huge text is refused without being tokenized."""
        return len(text) // self._longest_token

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.require_backend().get_vocab()))

    @functools.cached_property
    def _chat_template(self) -> "ChatTemplate":
        from stillshape.pipelines.chat import ChatTemplate

        folder = self._folder
        if not (CHAT_TEMPLATE_FILE in folder.manifest.files or (folder.path / CHAT_TEMPLATE_FILE).exists()):
            raise StillshapeError(
                f"{folder.manifest.source} has no chat template, so it is probably not a chat model. "
                "Give it a plain prompt instead."
            )
        settings = read_json(folder.path / TOKENIZER_CONFIG_FILE, optional=True)
        special = {name: token for name, token in settings.items() if name.endswith("_token")}
        return ChatTemplate(read_text(folder.require(CHAT_TEMPLATE_FILE)), special)

    def require_backend(self) -> tokenizers.Tokenizer:
        if self._backend is None:
            raise StillshapeError(
                f"{self._folder.manifest.source} has no tokenizer (tokenizer.json, or vocab.json and merges.txt), "
                "so it takes token ids only."
            )
        return self._backend


def check_token_ids(token_ids: Any, vocabulary: int) -> list[int]:
    if isinstance(token_ids, str | bytes | Mapping) or not isinstance(token_ids, Iterable):
        raise StillshapeError(f"Expected a list of token ids, not {type(token_ids).__name__}.")
    checked = []
    for token in token_ids:
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, numbers.Integral)):
            raise StillshapeError(f"A token id must be an integer, not {repr(token)[:80]}.")
        if not 0 <= int(token) < vocabulary:
            raise StillshapeError(f"Token id {token} is outside the model's vocabulary of {vocabulary}.")
        checked.append(int(token))
    return checked
