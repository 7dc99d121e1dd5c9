"""Prompts for models that were trained to fill in the middle of a text."""

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.control_tokens import ControlTokens, Guard
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer

_SPELLINGS = (  # before the prefix, before the suffix, and before the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
)
_ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    *("<|repo_name|>", "<|reponame|>", "<|filename|>", "<filename>"),
)


class Infiller:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._backend = tokenizer.require_backend()
        ids = {token.content: token_id for token_id, token in tokenizer.added_tokens.items()}
        names = next((names for names in _SPELLINGS if ids.keys() >= {*names}), None)
        if names is None:
            raise StillshapeError(f"suffix needs a model with fill-in-the-middle tokens, and {source} has none.")
        self._markers = names
        endings = [name for name in (*names, *_ENDINGS) if name in ids]
        self.end_token_ids = tuple(ids[name] for name in endings)  # after the middle, it may begin another file
        special = [name for name, token_id in ids.items() if tokenizer.is_special(token_id)]
        self._guard, self._control = Guard({*endings, *special}), ControlTokens(tokenizer, {*endings, *special})

    def between(self, prefix: str, suffix: str) -> Pieces:
        """Source code may spell these very tokens, and stays text."""
        yield added_around(self._backend)[0]
        texts = zip(self._markers, self._guard([prefix, suffix, ""]), strict=True)
        yield from self._control.encode("".join(marker + text for marker, text in texts))[0]
