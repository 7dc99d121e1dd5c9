"""The tokenizer that a GGUF file's metadata stands for."""

from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stillshape.errors import StillshapeError
from stillshape.files import write_json
from stillshape.folder import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from stillshape.graph_tools.checkpoint.tokenizer_files import use_sentencepiece_spaces

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r"\p{P}\p{S}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """What a file holds only by name."""

    pattern: str | None = None  # None means GPT-2's
    single_digits: bool = False
    composes: bool = False  # NFC
    whole_words_first: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_start: bool = False  # unless the file says
    cut_first: tuple[str, ...] = ()  # patterns that are split off before the rest


_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), _Splitting()),
    **dict.fromkeys(("olmo", "mpt"), _Splitting(composes=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(single_digits=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_words(""), composes=True)),
    "qwen35": _Splitting(_words("", r"\p{L}\p{M}"), composes=True),
    "dbrx": _Splitting(_words("{1,3}")),
    **dict.fromkeys(("smaug-bpe", "glm4", "glm5"), _Splitting(_words("{1,3}"), whole_words_first=True)),
    "deepseek-v3": _Splitting(
        rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}{_SIGNS}]?[\p{{L}}\p{{M}}]+| ?[{_SIGNS}]+[\r\n]*|{_SPACES}",
        cut_first=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
    ),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"),
        _Splitting(_words("{1,3}"), whole_words_first=True, adds_start=True),
    ),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting(_cased_words(""), whole_words_first=True, adds_start=True)),
    **dict.fromkeys(
        ("gpt-4o", "llama4"), _Splitting(_cased_words("{1,3}", f"{_CONTRACTION}?"), whole_words_first=True)
    ),
}
_LONGEST_PIECE = 512  # SentencePiece's own limit
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for few end tokens, and a checkpoint may list more.
_END_TOKENS = (
    *(
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|eot|>"),
)
_GEMMAS_OWN = ("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>")  # some files call them text
_SPECIAL, _ADDED = (
    (TokenType.CONTROL, TokenType.UNKNOWN),
    (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED),
)


class GgufTokenizer:
    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self._is_gemma = str(metadata.get("general.architecture")).startswith("gemma")

    def write(self, folder: Path) -> None:
        if self._get("model", "none") in ("none", "no_vocab"):
            return
        try:
            tokenizer = self._build()
            named = {name: self._token(role) for name, role in _ROLES.items() if self._token(role) is not None}
        except StillshapeError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise StillshapeError(f"The tokenizer in {self._path} is damaged: {error}.") from None
        (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
        if for_tools := self._metadata.get("tokenizer.chat_template.tool_use"):
            named["tool_use_template"] = str(for_tools)
        write_json(folder / TOKENIZER_CONFIG_FILE, {"tokenizer_class": "PreTrainedTokenizerFast", **named})
        if template := self._metadata.get("tokenizer.chat_template"):
            (folder / CHAT_TEMPLATE_FILE).write_text(str(template), encoding="utf-8", newline="")

    def end_token_ids(self, vocabulary: int) -> list[int]:
        added = {text: index for index, text, kind in self._pieces() if kind in _ADDED}
        if "<|return|>" in added:  # in Harmony it ends a message, and the turn goes on
            added.pop("<|end|>", None)
        ids = [self._get(f"{role}_token_id") for role in ("eos", "eot", "eom")] + [*map(added.get, _END_TOKENS)]
        return sorted({index for index in ids if type(index) is int and 0 <= index < vocabulary})

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _token(self, role: str) -> str | None:
        index, tokens = self._get(f"{role}_token_id", -1), self._get("tokens")
        return tokens[index] if 0 <= index < len(tokens) else None

    def _pieces(self) -> list[tuple[int, str, int]]:
        """Each id, text and type, without the padding at the end."""
        tokens = self._get("tokens", [])
        kinds = self._get("token_type", [TokenType.NORMAL] * len(tokens))
        pieces = [
            (index, text, TokenType.CONTROL if self._is_gemma and text in _GEMMAS_OWN else kind)
            for index, (text, kind) in enumerate(zip(tokens, kinds, strict=True))
        ]
        while pieces and pieces[-1][2] == TokenType.UNUSED and pieces[-1][1].startswith("[PAD"):
            pieces.pop()
        return pieces

    def _build(self) -> Tokenizer:
        model, pieces = self._get("model"), self._pieces()
        vocabulary = {text: index for index, text, _ in pieces}
        if model not in ("gpt2", "llama", "gemma4"):
            raise StillshapeError(f"{self._path} has a tokenizer of the kind {model!r}, which is not supported.")
        for key in "normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces":
            if self._get(key):
                raise StillshapeError(f"{self._path} sets tokenizer.ggml.{key}, which is not supported.")
        if model == "gpt2" and self._get("pre") != "gemma4":
            splitting = self._splitting()
            tokenizer, adds_start = self._byte_level(vocabulary, splitting), splitting.adds_start
        else:
            tokenizer, adds_start = self._sentencepiece(vocabulary, by_scores=model == "llama"), True
        tokenizer.add_tokens([self._added(text, kind) for _, text, kind in pieces if kind in _ADDED and text])
        # Gemma 4 writes nonsense without its start token, though many of its files say to add none.
        adds_start = self._get("add_bos_token", adds_start) or "gemma4" in (model, self._get("pre"))
        start, end = (
            [token] if token is not None and is_added else []
            for token, is_added in ((self._token("bos"), adds_start), (self._token("eos"), self._get("add_eos_token")))
        )
        if start or end:
            special = [(token, vocabulary[token]) for token in {*start, *end}]
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[*start, "$A", *end], special_tokens=special
            )
        return tokenizer

    def _added(self, text: str, kind: int) -> AddedToken:
        """The file has no room for a token's flags. Phi-3's own take the spaces that follow them."""
        is_phi3 = self._metadata.get("general.architecture") == "phi3" and self._get("model") == "llama"
        strips = is_phi3 and text not in ("<s>", "<unk>", "<|endoftext|>")
        return AddedToken(text, special=kind in _SPECIAL, normalized=False, rstrip=strips)

    def _splitting(self) -> _Splitting:
        if (name := self._get("pre")) not in _SPLITTINGS:
            found = f"the pre-tokenizer {name!r}" if name else "no pre-tokenizer named, as files before May 2024"
            raise StillshapeError(
                f"{self._path} has {found}, so its text cannot be split as the model expects. "
                f"Give the original checkpoint. Supported: {', '.join(sorted(_SPLITTINGS))}."
            )
        return _SPLITTINGS[name]

    def _listed_merges(self) -> list[tuple[str, str]]:
        return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in self._get("merges")]

    def _byte_level(self, vocabulary: dict[str, int], splitting: _Splitting) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(vocabulary, self._listed_merges(), ignore_merges=splitting.whole_words_first))
        if self._get("normalizer.nfc", splitting.composes):
            tokenizer.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.single_digits else []
        patterns = filter(None, (*splitting.cut_first, splitting.pattern))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        adds_space = bool(self._get("add_space_prefix"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=splitting.pattern is None))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, vocabulary: dict[str, int], *, by_scores: bool) -> Tokenizer:
        merges = self._merges_by_score(vocabulary) if by_scores else self._listed_merges()
        unknown = self._token("unknown") or ("<unk>" if "<unk>" in vocabulary else None)
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
        adds_space = self._get("add_space_prefix", by_scores and not self._is_gemma)
        scheme = self._get("metaspace.prepend_scheme") if adds_space else "never"
        use_sentencepiece_spaces(tokenizer, scheme or "always")
        if scheme is None:  # SentencePiece adds it even before a space, which transformers' schemes do not
            tokenizer.normalizer = normalizers.Prepend("▁")
        return tokenizer

    def _merges_by_score(self, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece of the highest score."""
        scores = self._get("scores") or [0.0] * len(self._get("tokens"))
        made = sorted(
            (-scores[index], index, text)
            for index, text, kind in self._pieces()
            if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and "▁" in text)  # as Gemma's runs of spaces
        )
        halves = ((text[:at], text[at:]) for _, _, text in made for at in range(1, min(len(text), _LONGEST_PIECE)))
        return [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
