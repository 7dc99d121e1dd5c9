"""Letting a control token that someone has typed reach the model as plain text.

Before a template sees the text, a tag goes after the first character of each such token. So whatever control tokens
are whole in the template's text are the template's own.
"""

import bisect
import itertools
import os
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.pipelines.first_use import on_first_use
from stillshape.pipelines.text.long_text import encode_in_pieces
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer, check_text


def new_tag() -> str:
    """Nobody can have typed it, and digits pass unchanged through a template's escaping and changes of case."""
    return f"{secrets.randbits(66):020}"


_TYPED, _REAL = new_tag(), new_tag()


def untagged(text: str) -> str:
    return text.replace(_TYPED, "")


class Guard:
    """Tags these tokens wherever a value spells them."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._longest = sorted(names), max(map(len, names), default=0)
        self._beginning = re.compile(f"(?={_any_of(names)}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return self._tag_ending(self._beginning.sub(rf"\g<0>{_TYPED}", value)) if isinstance(value, str) else value

    def _tag_ending(self, text: str) -> str:
        """A token that one message begins, the next could finish."""
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            index = bisect.bisect(self._names, ending := text[start:end])
            if index < len(self._names) and self._names[index].startswith(ending):
                return text[: start + 1] + _TYPED + text[start + 1 :]
        return text


class ControlTokens:
    """Encodes a text whose untrusted parts have been through a `Guard` for some or all of these names."""

    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        self._tokenizer, self._backend, self._names = tokenizer, tokenizer.require_backend(), names
        self._whole = re.compile(f"{_any_of(names)}(?!{_TYPED})")
        self._are_normalized = any(
            each.normalized and each.content in names for each in tokenizer.added_tokens.values()
        )

    def encode(self, text: str, places: Sequence[int] = ()) -> tuple[Pieces, list[int]]:
        """Its token ids. Once they are read, the list holds how many lie before each of these places in the text."""
        counts: list[int] = []
        return self._pieces(check_text(text), places, counts), counts

    def _pieces(self, text: str, places: Sequence[int], counts: list[int]) -> Pieces:
        backend, renumber = self._backend, None
        if _TYPED in text or self._normalizes_into_token(text):
            stretches = (text[start:end] for start, end in itertools.pairwise([0, *places, len(text)]))
            renamed = [untagged(self._whole.sub(rf"{_REAL}\g<0>", stretch)) for stretch in stretches]
            text, places = "".join(renamed), list(itertools.accumulate(map(len, renamed[:-1])))
            backend, renumber = self._renamed.backend, self._renamed.original_ids
        ends: list[int] = []
        written: list[int] = []  # how many ids each of those became
        for piece in encode_in_pieces(backend, text, False, self._tokenizer.most_uncut_bytes, ends if places else None):
            each_as = [renumber(token_id) for token_id in piece] if renumber else None
            written += map(len, each_as) if each_as else [1] * len(piece)
            yield list(itertools.chain.from_iterable(each_as)) if each_as else piece
        before = [0, *itertools.accumulate(written)] if places else []
        counts += [before[bisect.bisect(ends, place)] for place in places]

    def _normalizes_into_token(self, text: str) -> bool:
        """Some tokens are looked for after normalizing, which turns a full-width bracket into a plain one."""
        normalizer = self._backend.normalizer
        if not (normalizer and self._are_normalized):
            return False
        return len(self._whole.findall(normalizer.normalize_str(text))) > len(self._whole.findall(text))

    @on_first_use
    def _renamed(self) -> "_RenamedTokenizer":
        return _RenamedTokenizer(self._tokenizer, self._names)


class _RenamedTokenizer:
    """The same tokenizer, but it knows the control tokens only under names that begin with a tag."""

    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        original = tokenizer.require_backend()
        self.backend = backend = tokenizers.Tokenizer(original.model)  # shared, not copied
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = {}
        for token_id, token in tokenizer.added_tokens.items():
            spaces = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            is_control = token.content in names
            added[token_id] = (
                tokenizers.AddedToken(_REAL + token.content, normalized=False, **spaces) if is_control else token
            )
        # New tokens are numbered from the count of the others, so a vocabulary with gaps is filled up first.
        vocabulary = original.get_vocab(with_added_tokens=False)
        gaps = [f"{_REAL}{index}" for index in range(len(vocabulary), max(vocabulary.values()) + 1)]
        backend.add_tokens([*gaps, *added.values()])
        self._added_ids = {backend.token_to_id(token.content): token_id for token_id, token in added.items()}
        unknown = getattr(original.model, "unk_token", tokenizer.settings.get("unk_token"))  # has to stay itself
        self._control = {
            token_id: each.content
            for token_id, each in tokenizer.added_tokens.items()
            if each.content in names and each.content != unknown and each.content in vocabulary
        }

    def original_ids(self, token_id: int) -> list[int]:
        if token_id not in self._control:
            return [self._added_ids.get(token_id, token_id)]
        name = self._control[token_id]  # the model's own pieces can join into it
        token_ids = [token.id for character in name for token in self.backend.model.tokenize(character)]
        if token_id in token_ids:
            raise StillshapeError(f"A message holds {name}, which this tokenizer cannot write as plain text.")
        return token_ids


def _any_of(names: Collection[str]) -> str:
    return _longest_of(names) if names else "(?!)"


def _longest_of(names: Iterable[str]) -> str:
    """A pattern for the longest of them. Shared beginnings are matched once, since there may be thousands."""
    ordered = sorted(set(names))
    options = []
    for _, group in itertools.groupby(filter(None, ordered), lambda name: name[0]):
        shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071  (characters are what is meant)
        options.append(re.escape(shared) + _longest_of(name[len(shared) :] for name in alike))
    return f"(?:{'|'.join(options)}){'?' * ('' in ordered)}" if options else ""
