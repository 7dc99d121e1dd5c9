"""Tokenizing a long text a window at a time. In one piece it would take some 300 bytes for each token."""

import bisect
import re
from collections.abc import Iterator

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.pipelines.first_use import delaying_forks

_WINDOW = 1 << 15  # characters
_MARGIN = 1 << 9  # at a window's edges, tokens are not trusted. Windows overlap by four of these
_STARTS_TRIED = 8
_WHITESPACE = re.compile(r"\s*")


def encode_texts(
    backend: tokenizers.Tokenizer, texts: list[str], *, add_special_tokens: bool, with_offsets: bool = False
) -> list[tokenizers.Encoding]:
    """Other threads run meanwhile, so a fork must wait: a child would inherit the tokenizer's locks."""
    encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
    with delaying_forks():
        return list(encode(texts, add_special_tokens=add_special_tokens))


class _Window:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        self.start, self.end = start, min(start + size, len(text))
        (encoding,) = encode_texts(backend, [text[start : self.end]], add_special_tokens=False, with_offsets=True)
        self.ids: list[int] = encoding.ids
        self.words = [word or 0 for word in encoding.word_ids]
        self.token_starts = [start + first for first, _ in encoding.offsets]
        self.token_ends = [start + end for _, end in encoding.offsets]

    def index_at(self, position: int) -> int:
        """Of the first token that ends after a position."""
        return bisect.bisect(self.token_ends, position)

    def between(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Each token's id, end and word. The words show that two windows would also go on alike."""
        span = range(self.index_at(start), self.index_at(end))
        return [(self.ids[at], self.token_ends[at], self.words[at] - self.words[span[0]]) for at in span]

    def has_sure_offsets(self, start: int, end: int) -> bool:
        """After a character that the vocabulary lacks, offsets are too low until the word ends. That leaves a gap."""
        first, last = self.index_at(start), self.index_at(end) - 1
        if self.words[last] - self.words[first] > 1:
            return True
        after_word = bisect.bisect(self.words, self.words[last])
        starts = [*self.token_starts, self.end]
        return all(starts[at + 1] <= self.token_ends[at] for at in range(first, after_word))


def encode_in_pieces(
    backend: tokenizers.Tokenizer,
    text: str,
    add_special_tokens: bool,
    most_uncut_bytes: int | None = None,
    token_ends: list[int] | None = None,
) -> Iterator[list[int]]:
    """Lists that join to the ids of the whole text. Other threads run meanwhile.

    `token_ends` is filled with the place in the text where each of its tokens ends.
    """

    def take(window: _Window, span: slice) -> list[int]:
        if token_ends is not None:
            token_ends.extend(window.token_ends[span])
        return window.ids[span]

    def check_uncut(start: int, size: int) -> None:
        if most_uncut_bytes and len(text[start : start + size].encode()) > most_uncut_bytes:
            raise StillshapeError(
                f"From character {start}, the text would have to be tokenized in one piece of more than "
                f"{most_uncut_bytes} bytes, which is the limit."
            )

    is_whole = len(text) <= _WINDOW or not isinstance(backend.model, tokenizers.models.BPE)  # BPE's choices are local
    if is_whole:
        check_uncut(0, len(text))
    if is_whole and token_ends is None:
        (encoding,) = encode_texts(backend, [text], add_special_tokens=add_special_tokens)
        yield encoding.ids
        return
    before, after = added_around(backend) if add_special_tokens else ([], [])
    yield before
    window, first = _Window(backend, text, 0, len(text) if is_whole else _WINDOW), 0
    while window.end < len(text):
        if following := _agreeing_window(backend, text, window):
            seam = window.end - 2 * _MARGIN
            yield take(window, slice(first, window.index_at(seam)))
            window, first = following, following.index_at(seam)
        else:
            check_uncut(window.start, size := 2 * (window.end - window.start))
            window = _Window(backend, text, window.start, size)
    yield take(window, slice(first, None)) + after


def _agreeing_window(backend: tokenizers.Tokenizer, text: str, window: _Window) -> _Window | None:
    """The next window, if one can be found that has the same tokens in the middle of their overlap."""
    middle = window.end - 3 * _MARGIN, window.end - _MARGIN
    expected, last = window.between(*middle), window.index_at(window.end - 4 * _MARGIN)
    if not (expected and last and window.has_sure_offsets(*middle)) or _depends_on_far_whitespace(
        backend, text, window
    ):
        return None
    boundary = window.token_ends[last - 1]
    for start in range(boundary, max(boundary - _STARTS_TRIED, window.start), -1):  # runs such as 1111 have a phase
        following = _Window(backend, text, start, window.end - start + _WINDOW)
        if following.between(*middle) == expected and following.has_sure_offsets(*middle):
            return following
    return None


def _depends_on_far_whitespace(backend: tokenizers.Tokenizer, text: str, window: _Window) -> bool:
    """A run of whitespace is often split at its last line end, and an added token may swallow the whole of it."""
    for end in window.end, window.end - 2 * _MARGIN:
        if (stretch := text[end - _MARGIN : end]).isspace():
            if any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values()):
                return True
            seen, ahead = text[window.start : end], _WHITESPACE.match(text, end)
            run = seen[len(seen.rstrip()) :] + (ahead[0] if ahead else "")
            if run.strip(run[0]) and not ("\n" in stretch and stretch.strip("\r\n")):
                return True
    return False


def added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after any text."""
    sample = backend.encode("a 1")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
