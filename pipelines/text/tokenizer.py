"""Text to token ids and back."""

import itertools
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.files import read_json, read_text
from stillshape.folder import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, ModelFolder
from stillshape.pipelines.first_use import delaying_forks
from stillshape.pipelines.text.long_text import encode_in_pieces

Pieces = Iterator[list[int]]  # they join to a text's token ids

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Tokenizer:
    """`encode` and `decode` are public. A model with no tokenizer takes token ids and gives no text.

    It reads all its files when it is made, so that it outlives its folder.
    """

    def __init__(self, folder: ModelFolder) -> None:
        self.most_uncut_bytes: int | None = None  # a server's bound on the memory that one text may take
        self._manifest = folder.manifest
        self._backend: tokenizers.Tokenizer | None = None
        self.added_tokens: dict[int, tokenizers.AddedToken] = {}
        self._special: set[int] = set()
        self._bytes: dict[int, bytes] = {}
        if TOKENIZER_FILE in folder.manifest.files:
            path = folder.require(TOKENIZER_FILE)
            try:
                self._backend = tokenizers.Tokenizer.from_buffer(path.read_bytes())
            except Exception as error:  # tokenizers raises plain Exception
                raise StillshapeError(f"{path} is truncated or damaged: {error}.") from None
            self.added_tokens = self._backend.get_added_tokens_decoder()
            self._special = {token_id for token_id, token in self.added_tokens.items() if token.special}
        self.settings: dict[str, Any] = {}  # from tokenizer_config.json
        self._chat_template: str | None = None
        self._why_no_chat = (
            f"{folder.manifest.source} has no chat template, so it is probably not a chat model. "
            "Give it a plain prompt instead."
        )
        try:
            self.settings = read_json(folder.path / TOKENIZER_CONFIG_FILE, optional=True)
            if CHAT_TEMPLATE_FILE in folder.manifest.files or (folder.path / CHAT_TEMPLATE_FILE).exists():
                self._chat_template = read_text(folder.require(CHAT_TEMPLATE_FILE))
        except StillshapeError as error:  # plain prompts need neither file
            self._why_no_chat = str(error)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(itertools.chain.from_iterable(self.encode_in_pieces(text, add_special_tokens)))

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        backend = self.require_backend()
        checked = check_token_ids(token_ids, max(self._manifest.vocabulary, backend.get_vocab_size()))
        with delaying_forks():  # unlike `decode`, this lets other threads run meanwhile
            return str(backend.decode_batch([checked], skip_special_tokens=skip_special_tokens)[0])

    def encode_in_pieces(self, text: str, add_special_tokens: bool) -> Pieces:
        return encode_in_pieces(self.require_backend(), check_text(text), add_special_tokens, self.most_uncut_bytes)

    def decode_unchecked(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=True)) if self._backend else ""

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for ids that only pad the model's vocabulary."""
        return bool(self._backend and token_id not in self._special and self._backend.id_to_token(token_id))

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_name(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str((self._backend and self._backend.id_to_token(token_id)) or f"token_id:{token_id}")

    def token_names(self) -> dict[int, str]:
        """Empty if there is no tokenizer."""
        return {token_id: name for name, token_id in self._backend.get_vocab().items()} if self._backend else {}

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. For one with none, its name."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def named_token(self, role: str) -> list[int]:
        """The id of "bos_token" or "eos_token", if the model has one."""
        name = self.settings.get(role)
        token_id = self._backend.token_to_id(name) if self._backend and isinstance(name, str) else None
        return [token_id] if token_id is not None and token_id < self._manifest.vocabulary else []

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def require_chat_template(self) -> str:
        if self._chat_template is None:
            raise StillshapeError(self._why_no_chat)
        return self._chat_template

    def require_backend(self) -> tokenizers.Tokenizer:
        if self._backend is None:
            raise StillshapeError(
                f"{self._manifest.source} has no tokenizer (tokenizer.json, or vocab.json and merges.txt), "
                "so it takes token ids only."
            )
        return self._backend

    def _find_bytes(self, token_id: int) -> bytes:
        name, alone = self.token_name(token_id), self.decode_unchecked([token_id])
        if not self.has_text(token_id):
            return name.encode()
        # A decoder may drop the first token's space, so the second of a pair is read.
        text = self.decode_unchecked([token_id, token_id])[len(alone) :]
        if byte := BYTE_TOKEN.fullmatch(name):
            return text.encode() if text == name else bytes.fromhex(byte[1])
        if "\ufffd" in alone and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
        return text.encode()


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise StillshapeError(f"Only text can be encoded, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise StillshapeError(f"The text is not valid Unicode: see character {error.start}.") from None
    return text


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
