"""Mistral's tekken.json: byte pairs by rank, after a block of special tokens."""

import base64
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from stillshape.files import read_json

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

_UNLISTED_SPECIALS = (  # of the first versions, which list none
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(path: Path) -> Tokenizer:
    content = read_json(path)
    config, listed = content["config"], content.get("special_tokens")
    names = {each["rank"]: each["token_str"] for each in listed} if listed else dict(enumerate(_UNLISTED_SPECIALS))
    specials = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]
    ranked = sorted(content["vocab"], key=lambda each: each["rank"])[: config["default_vocab_size"] - len(specials)]
    letters = _letters_of_bytes()
    pieces = ["".join(letters[byte] for byte in base64.b64decode(each["token_bytes"])) for each in ranked]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    halves = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks["".join(pair)], ranks[pair[0]]))

    vocabulary = {piece: token_id for token_id, piece in enumerate([*specials, *pieces])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, as_letters]), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    return tokenizer


def _letters_of_bytes() -> dict[int, str]:
    """A printable byte is its own letter, and the others take the letters from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = {ord(letter): letter for letter in alphabet if ord(letter) < 256}
    return own | dict(zip(sorted({*range(256)} - own.keys()), alphabet[len(own) :], strict=True))
