"""Prompts for models that were trained to fill in the middle of a text."""

from typing import NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.control_tokens import ControlTokens
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer, check_text

_SPELLINGS = (  # before the prefix, before the suffix, and before the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
)
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    *("<|repo_name|>", "<|reponame|>", "<|filename|>", "<filename>"),
)


class Infill(NamedTuple):
    pieces: Pieces
    end_token_ids: tuple[int, ...]  # beyond the model's own: after the middle, it may begin another file


class Infiller:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._backend = tokenizer.require_backend()
        ids = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        names = next((names for names in _SPELLINGS if ids.keys() >= {*names}), None)
        if names is None:
            raise StillshapeError(f"suffix needs a model with fill-in-the-middle tokens, and {source} has none.")
        self._markers = [ids[name] for name in names]
        endings = [name for name in (*names, *_ENDINGS) if name in ids]
        self._end_token_ids = tuple(ids[name] for name in endings)
        special = [name for name, token_id in ids.items() if tokenizer.is_special(token_id)]
        self._control = ControlTokens(self._backend, {*endings, *special}, tokenizer.most_uncut_bytes)

    def between(self, prefix: str, suffix: str) -> Infill:
        return Infill(self._pieces(prefix, suffix), self._end_token_ids)

    def _pieces(self, prefix: str, suffix: str) -> Pieces:
        """Source code may spell these very tokens, and stays text."""
        yield added_around(self._backend)[0]
        for marker, text in zip(self._markers, (prefix, suffix, ""), strict=True):
            yield [marker]
            yield from self._control.encode(self._control.mark(check_text(text)))
