"""The control tokens of a reply's format, as characters that no text can hold.

So the parser reads one string, and still tells the token `<|end|>` from an argument that spells it.
"""

import re
from collections.abc import Iterable, Mapping

from tokenizers import AddedToken

_FIRST_MARK = 0xD800  # a lone surrogate
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Marks:
    """A marker that the tokenizer has no token for stays text."""

    def __init__(self, added: Mapping[int, AddedToken], markers: Iterable[str]) -> None:
        everything = "\n".join(markers)
        used = {
            token_id: token
            for token_id, token in sorted(added.items())
            if _BRACKETED.fullmatch(token.content) and token.content in everything
        }
        self.by_token = {token_id: chr(_FIRST_MARK + rank) for rank, token_id in enumerate(used)}
        self._token_of = {mark: token_id for token_id, mark in self.by_token.items()}
        self._by_name = {token.content: self.by_token[token_id] for token_id, token in used.items()}
        self._shown = {ord(self._by_name[each.content]): "" if each.special else each.content for each in used.values()}
        self._any_name = re.compile("|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True))) or "(?!)")

    def mark(self, text: str) -> str:
        return self._any_name.sub(lambda name: self._by_name[name[0]], text)

    def mark_all(self, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self.mark, texts))

    def mark_token(self, token_id: int, piece: str) -> str:
        """`piece` is the text that this token has completed."""
        mark = self.by_token.get(token_id)
        return piece.removesuffix(self.shown(mark)) + mark if mark else piece

    def shown(self, marked: str) -> str:
        """As the detokenizer would give it: special tokens have no text."""
        return marked.translate(self._shown)

    def split(self, marked: str) -> list[str | int]:
        """Runs of text, and token ids."""
        return [self._token_of.get(run, run) for run in re.split("([\ud800-\udfff])", marked) if run]
