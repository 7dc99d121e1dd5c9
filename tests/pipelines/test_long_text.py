"""Long texts are tokenized in windows, with the ids of the whole."""

import itertools
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from stillshape import StillshapeError
from stillshape.pipelines.text import long_text

BITS = ["a", "ab", " the", "1", "123", " ", "\n", "\n ", "é", "e\u0301", "🦉", "終", "<s>", ".", "'s", "A"]
LLAMA_3 = r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "llama 3": pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    ),
    "sentencepiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


def text_of(seed, longest_run):
    chance = random.Random(seed)
    return "".join(chance.choice(BITS) * chance.choice([1] * 30 + [3, 9, longest_run]) for _ in range(400))


@pytest.fixture(scope="module", params=SPLITTERS)
def backend(request):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), SPLITTERS[request.param]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>"], max_token_length=9, show_progress=False)
    tokenizer.train_from_iterator([text_of(seed, 20) for seed in range(20)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A <s> <s>", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "_WINDOW", 256)
    monkeypatch.setattr(long_text, "_MARGIN", 24)


@pytest.mark.parametrize("longest_run", [20, 700])
def test_the_pieces_join_to_the_ids_of_the_whole(backend, longest_run):
    seams = 0
    for seed in range(30):
        text, wrapped = text_of(seed, longest_run), bool(seed % 2)
        pieces = list(long_text.encode_in_pieces(backend, text, wrapped))
        seams += len(pieces) - 2
        assert list(itertools.chain(*pieces)) == backend.encode(text, add_special_tokens=wrapped).ids
    assert seams > 60


@pytest.mark.parametrize("bit", ["a", "1", "🦉", "<s>", "a ", ".", "ab1", " ", "\n", " \n"])
def test_a_text_with_no_gaps_is_cut_too(backend, bit):
    pieces = list(long_text.encode_in_pieces(backend, text := bit * 5000, False))
    assert list(itertools.chain(*pieces)) == backend.encode(text, add_special_tokens=False).ids
    assert max(map(len, pieces)) < sum(map(len, pieces)) / 4


def test_a_text_that_cannot_be_cut_is_refused_only_past_a_limit(backend):
    text = "a\n" + " " * 5000 + "\nb"
    assert list(itertools.chain(*long_text.encode_in_pieces(backend, text, True))) == backend.encode(text).ids
    with pytest.raises(StillshapeError, match="more than 2000 bytes"):
        list(long_text.encode_in_pieces(backend, text, True, 2000))
