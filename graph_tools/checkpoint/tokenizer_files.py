"""Carrying a source's tokenizer, chat template and end tokens into a model folder, in one plain layout."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stillshape.errors import StillshapeError
from stillshape.files import read_json, read_text, refuse_lfs_pointer, write_json
from stillshape.folder import CHAT_TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from stillshape.graph_tools.checkpoint import tekken
from stillshape.graph_tools.source_files import TEKKEN_FILE

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CHAT_SETTINGS = ("sanitize_control_tokens", "chat_control_tokens", "response_template")

# transformers gives each tokenizer class these tokens unless the files name others.
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_WORD_PIECE_CLASSES = ("BertTokenizer", "MPNetTokenizer")
_CLASS_TOKENS = {
    "GPT2Tokenizer": _GPT2_TOKENS,
    "CodeGenTokenizer": _GPT2_TOKENS,
    "GPTNeoXTokenizer": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "BertTokenizer": _BERT_TOKENS,
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
_USUAL_CLASSES = {  # by model type, for files that name none
    **dict.fromkeys(("codegen", "gpt2", "gptj", "opt", "phi"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    "gpt_neox": "GPTNeoXTokenizer",
    **{"bert": "BertTokenizer", "mpnet": "MPNetTokenizer", "xlm-roberta": "XLMRobertaTokenizer"},
}
# For these, transformers follows tokenizer.json whatever class the files name.
_TYPES_WITH_NO_CLASS = (
    *("arctic", "ernie4_5", "gpt_bigcode", "granite", "internlm2", "internlm3", "jamba", "minicpm3", "ministral"),
    *("mistral", "mixtral", "nemotron", "olmo2", "persimmon", "phi3", "phimoe", "stablelm"),
    *("granitemoe", "granitemoehybrid", "ministral3", "mistral3", "olmo3"),
)


def write_tokenizer(source: Path, folder: Path) -> None:
    """A source with no tokenizer gives a folder with none, which takes token ids only."""
    settings = _read_settings(source)
    tokenizer = _load(source, settings)
    if tokenizer is None:
        return
    kind = _tokenizer_class(source, settings, tokenizer)
    if kind == "LlamaTokenizer":
        _use_llama_rules(tokenizer, settings)
    elif kind in _WORD_PIECE_CLASSES:
        _use_bert_rules(tokenizer, settings)
    elif kind == "XLMRobertaTokenizer":  # the class drops all whitespace, whatever tokenizer.json says
        scheme = "never" if settings.get("add_prefix_space") is False else "always"
        spaces = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(spaces))
    for name, token in _CLASS_TOKENS.get(kind, {}).items():
        if tokenizer.token_to_id(token) is not None:
            settings.setdefault(name, token)
    _add_declared_tokens(tokenizer, source, settings)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    kept: dict[str, Any] = {name: settings[name] for name in _CHAT_SETTINGS if settings.get(name) is not None}
    for name, token in _named_tokens(settings).items():
        (kept if name.endswith("_token") else kept.setdefault("extra_special_tokens", {}))[name] = token
    if for_tools := _read_tool_template(source, settings):
        kept["tool_use_template"] = for_tools
    write_json(folder / TOKENIZER_CONFIG_FILE, {"tokenizer_class": "PreTrainedTokenizerFast", **kept})
    if template := _read_chat_template(source, settings):
        (folder / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8", newline="")


def read_end_token_ids(source: Path, vocabulary: int) -> list[int]:
    """The generation config's end tokens, else the model config's, as transformers takes them."""
    for name in "generation_config.json", "config.json":
        config = read_json(source / name, optional=True)
        given = config.get("eos_token_id")
        if given is None and isinstance(config.get("text_config"), dict):
            given = config["text_config"].get("eos_token_id")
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
        elif (source / "vocab.txt").exists():
            tokenizer = _build_word_piece(source / "vocab.txt", settings)
        elif (source / TEKKEN_FILE).exists():
            tokenizer = tekken.read_tekken(source / TEKKEN_FILE)
            settings |= tekken.NAMED_TOKENS | settings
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
    return tokenizer


def _tokenizer_class(source: Path, settings: dict[str, Any], tokenizer: Tokenizer) -> str:
    """The class that transformers would load, or "" where it would follow tokenizer.json alone."""
    config = read_json(source / "config.json", optional=True)
    model_type, is_whole = str(config.get("model_type")), (source / "tokenizer.json").exists()
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    kind = str(named or _USUAL_CLASSES.get(model_type, "" if is_whole else "GPT2Tokenizer")).removesuffix("Fast")
    is_sentencepiece = isinstance(tokenizer.model, models.BPE) and "ByteLevel" not in str(tokenizer.pre_tokenizer)
    if kind in _WORD_PIECE_CLASSES and not isinstance(tokenizer.model, models.WordPiece):
        return ""
    if (kind == "LlamaTokenizer" and not is_sentencepiece) or (model_type in _TYPES_WITH_NO_CLASS and is_whole):
        return ""
    return kind


def _use_llama_rules(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """The class takes only the vocabulary from tokenizer.json. Its settings say where a space is added."""
    adds_space = settings.get("add_prefix_space") is not False
    after_special_tokens_too = bool(settings.get("legacy"))
    scheme = "never" if not adds_space else "always" if after_special_tokens_too else "first"
    tokenizer.normalizer = None
    use_sentencepiece_spaces(tokenizer, scheme)


def _use_bert_rules(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """As with Llama's, the settings count for more than tokenizer.json."""
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars") is not False,
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case") is not False,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _build_word_piece(vocabulary: Path, settings: dict[str, Any]) -> Tokenizer:
    if not (kind := str(settings.get("tokenizer_class") or "BertTokenizer")).startswith("BertTokenizer"):
        raise StillshapeError(f"{vocabulary.parent} has no tokenizer.json, which a {kind} needs.")
    ids = {line: index for index, line in enumerate(read_text(vocabulary).rstrip("\n").split("\n"))}
    unknown, last, first = (
        _content(settings.get(f"{role}_token") or f"[{role.upper()}]") for role in ("unk", "sep", "cls")
    )
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.post_processor = processors.BertProcessing((last, ids[last]), (first, ids[first]))
    tokenizer.decoder = decoders.WordPiece()
    settings["tokenizer_class"] = kind
    return tokenizer


def use_sentencepiece_spaces(tokenizer: Tokenizer, scheme: str) -> None:
    """`scheme` says where encoding adds a space, which decoding then takes off."""
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", 1, 0)])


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
        first = _content(settings.get("bos_token") or _GPT2_TOKENS["bos_token"])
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
    contents = [*_named_tokens(settings).values(), *map(_content, [] if isinstance(extra, dict) else extra)]
    missing = [text for text in contents if text not in known and tokenizer.token_to_id(text) is not None]
    tokenizer.add_special_tokens(missing)


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kind, with the model's own, such as `image_token`. A chat template has each as a variable."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for field in "model_specific_special_tokens", "extra_special_tokens":
        named |= settings[field] if isinstance(settings.get(field), dict) else {}
    return {name: _content(token) for name, token in named.items() if token and isinstance(token, str | dict)}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _read_chat_template(source: Path, settings: dict[str, Any]) -> str | None:
    if (source / "chat_template.jinja").exists():
        return read_text(source / "chat_template.jinja")
    return _named_templates(source, settings).get("default")


def _read_tool_template(source: Path, settings: dict[str, Any]) -> str | None:
    """The one that transformers takes in place of the default when there are tools."""
    if (file := source / "additional_chat_templates" / "tool_use.jinja").exists():
        return read_text(file)
    if (source / "chat_template.jinja").exists():
        return settings.get("tool_use_template")  # the source is a folder of ours
    return _named_templates(source, settings).get("tool_use")


def _named_templates(source: Path, settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("chat_template") or read_json(source / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given}
