"""Carrying a source's tokenizer, chat template and end tokens into a model folder, in one plain layout."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from stillshape.errors import StillshapeError
from stillshape.files import read_json, read_text, refuse_lfs_pointer, write_json
from stillshape.folder import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_LEVEL_DEFAULTS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


def write_tokenizer(source: Path, folder: Path) -> None:
    """A source with no tokenizer gives a folder with none, which takes token ids only."""
    settings = _read_settings(source)
    tokenizer = _load(source, settings)
    if tokenizer is None:
        return
    _add_declared_tokens(tokenizer, source, settings)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    special = {name: _content(settings[name]) for name in _SPECIAL_NAMES if settings.get(name)}
    write_json(folder / TOKENIZER_CONFIG_FILE, {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    if template := _read_chat_template(source, settings):
        (folder / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")


def read_end_token_ids(source: Path, vocabulary: int) -> list[int]:
    """The generation config's end tokens, else the model config's, as transformers takes them."""
    for name in "generation_config.json", "config.json":
        given = read_json(source / name, optional=True).get("eos_token_id")
        if given is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in tokens):
                raise StillshapeError(f"{source / name} has eos_token_id = {given!r}, which is not token ids.")
            return sorted({token for token in tokens if 0 <= token < vocabulary})
    return []


def _read_settings(source: Path) -> dict[str, Any]:
    settings = read_json(source / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= read_json(source / "special_tokens_map.json", optional=True)
    return settings


def _load(source: Path, settings: dict[str, Any]) -> Tokenizer | None:
    whole, vocabulary, merges = source / "tokenizer.json", source / "vocab.json", source / "merges.txt"
    try:
        if whole.exists():
            refuse_lfs_pointer(whole)
            tokenizer = Tokenizer.from_str(read_text(whole))
        elif vocabulary.exists() and merges.exists():
            tokenizer = _build_byte_level(vocabulary, merges, settings)
        elif (source / "tokenizer.model").exists():
            raise StillshapeError(
                f"{source} has only a SentencePiece tokenizer.model. Write its tokenizer.json with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        else:
            return None
    except StillshapeError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise StillshapeError(f"The tokenizer in {source} is truncated or damaged: {error}.") from None
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        for name, token in _BYTE_LEVEL_DEFAULTS.items():
            if tokenizer.token_to_id(token) is not None:
                settings.setdefault(name, token)
    return tokenizer


def _build_byte_level(vocabulary: Path, merges: Path, settings: dict[str, Any]) -> Tokenizer:
    """GPT-2's tokenizer, which OPT and CodeGen share. Others split text by rules that these files do not hold."""
    kind = str(settings.get("tokenizer_class") or "GPT2Tokenizer")
    if not kind.startswith(("GPT2", "GPTNeoX", "CodeGen")):
        raise StillshapeError(f"{vocabulary.parent} has no tokenizer.json, which a {kind} needs.")
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
    tokenizer = Tokenizer(models.BPE(read_json(vocabulary), pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    if settings.get("add_bos_token"):
        first = _content(settings.get("bos_token") or _BYTE_LEVEL_DEFAULTS["bos_token"])
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, tokenizer.token_to_id(first))]
        )
    return tokenizer


def _add_declared_tokens(tokenizer: Tokenizer, source: Path, settings: dict[str, Any]) -> None:
    """Tokens that only the side files list. New ones are numbered as they are added, so order matters."""
    declared = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    if not declared:
        listed = read_json(source / "added_tokens.json", optional=True)
        declared = {index: {"content": content, "normalized": True} for content, index in listed.items()}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for index, token in sorted(declared.items()):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
            if tokenizer.token_to_id(token["content"]) != index:
                raise StillshapeError(f"The tokenizer files in {source} disagree on the id of {token['content']!r}.")
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [*(settings.get(name) for name in _SPECIAL_NAMES), *(extra.values() if isinstance(extra, dict) else extra)]
    contents = [_content(token) for token in named if token]
    missing = [text for text in contents if text not in known and tokenizer.token_to_id(text) is not None]
    tokenizer.add_special_tokens(missing)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _read_chat_template(source: Path, settings: dict[str, Any]) -> str | None:
    if (source / "chat_template.jinja").exists():
        return read_text(source / "chat_template.jinja")
    template = settings.get("chat_template") or read_json(source / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
