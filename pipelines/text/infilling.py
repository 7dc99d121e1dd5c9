"""Prompts for models that were trained to fill in the middle of a text."""

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.control_tokens import ControlTokens, Guard
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.prompts import Infill
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer

_SPELLINGS = (  # before the prefix, before the suffix, and before the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
)
_FILE_MARKERS = ("<|file_sep|>", "<file_sep>")  # of the models that were trained on whole repositories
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
        self._file_marker = next((name for name in _FILE_MARKERS if name in ids), None)
        endings = [name for name in (*names, *_ENDINGS) if name in ids]
        self.end_token_ids = tuple(ids[name] for name in endings)  # after the middle, it may begin another file
        special = [name for name, token_id in ids.items() if tokenizer.is_special(token_id)]
        self._guard, self._control = Guard({*endings, *special}), ControlTokens(tokenizer, {*endings, *special})

    def around_gap(self, infill: Infill) -> Pieces:
        """Source code may spell these very tokens, and stays text."""
        yield added_around(self._backend)[0]
        files, marker = self._guard(infill.other_files), self._file_marker
        if marker and files:
            before = "".join(f"{marker}{name}\n{text}" for name, text in [*files, ("current", "")])
        else:
            before = "".join(f"--- {name} ---\n{text}\n\n" for name, text in files)
        texts = zip(self._markers, self._guard([infill.prefix, infill.suffix, ""]), strict=True)
        yield from self._control.encode(before + "".join(marker + text for marker, text in texts))[0]
