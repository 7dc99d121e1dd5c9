"""Files as their makers publish them, which is not always as the usual converter writes them."""

import base64
import io
import json
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import tiktoken
from gguf import TokenType
from tokenizers import Tokenizer

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.graph_tools.checkpoint.formats import open_reader
from stillshape.graph_tools.checkpoint.gguf_files.header import read_header
from stillshape.graph_tools.checkpoint.gguf_files.tokenizer import GgufTokenizer
from stillshape.graph_tools.quantization_config import read_quantization
from tests.graph_tools.checkpoint.gguf_samples.make import HERE, TOKEN_IDS
from tests.graph_tools.checkpoint.test_gguf import LLAMA, rewritten

GEMMA = HERE / "gemma3_text.gguf"
WORDS = ["an", "old", "owl", "counts", "the", "sand", "one", "12", "é", "終", " ", " ", "  ", "     ", "\n", "."]


def texts(count, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(WORDS, k=chance.randint(1, 12))) for _ in range(count)]


def tokenizer_of(metadata, folder):
    GgufTokenizer(folder / "model.gguf", metadata).write(folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_sentencepiece_vocabulary_with_no_settings_gives_its_librarys_ids(tmp_path, architecture):
    """Gemma's adds no space, and has its turns and its runs of spaces as whole pieces."""
    is_gemma, model = architecture == "gemma3", io.BytesIO()
    runs, turns = ["▁" * count for count in range(2, 32)] * is_gemma, ["<start_of_turn>", "<end_of_turn>"] * is_gemma
    sentencepiece.SentencePieceTrainer.train(
        **{"sentence_iterator": iter(texts(500, 1)), "model_writer": model, "model_type": "bpe", "vocab_size": 340},
        **{"byte_fallback": True, "add_dummy_prefix": not is_gemma, "user_defined_symbols": runs + turns},
        **{"remove_extra_whitespaces": False, "normalization_rule_name": "identity", "minloglevel": 2},
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [oracle.id_to_piece(index) for index in range(len(oracle))]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [
        TokenType.USER_DEFINED if piece in runs else TokenType.BYTE if piece.startswith("<0x") else TokenType.NORMAL
        for piece in pieces[3:]
    ]
    keys = {"model": "llama", "tokens": pieces, "token_type": kinds, "scores": [*map(oracle.get_score, range(340))]}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    tokenizer = tokenizer_of(metadata | {"general.architecture": architecture}, tmp_path)
    control = "<start_of_turn>" if is_gemma else "</s>"
    for first, second in zip(texts(200), texts(200, 2), strict=True):
        assert tokenizer.encode(first).ids == oracle.encode(first) and tokenizer.decode(oracle.encode(first)) == first
        expected = [*oracle.encode(first), oracle.piece_to_id(control), *oracle.encode(second)]
        assert tokenizer.encode(first + control + second).ids == expected


def test_gemma_4_begins_with_its_start_token_whatever_the_file_says(tmp_path):
    metadata = read_header(HERE / "gemma4_text.gguf").metadata | {"tokenizer.ggml.add_bos_token": False}
    metadata |= {"tokenizer.ggml.pre": "gemma4", "tokenizer.ggml.bos_token_id": 5}
    assert tokenizer_of(metadata, tmp_path).encode("").ids == [5]
    assert (
        tokenizer_of(metadata | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"}, tmp_path)
        .encode("")
        .ids
        == []
    )


def test_falcon_3_splits_text_as_llama_3_does(tmp_path):
    metadata = read_header(LLAMA).metadata
    one, other = (tokenizer_of(metadata | {"tokenizer.ggml.pre": name}, tmp_path) for name in ("falcon3", "llama-bpe"))
    assert one.to_str() == other.to_str()


def test_a_file_that_also_sees_images_and_is_named_by_its_hash_gives_the_same_logits(tmp_path):
    scaling = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    bases = {"gemma3.rope.freq_base": 5e5, "gemma3.rope.freq_base_swa": 300.0}
    usual = rewritten(GEMMA, tmp_path / "usual.gguf", scaling | bases)
    images = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}
    googles = rewritten(usual, tmp_path / "qat.gguf", images)
    own_names = {"gemma3.rope.global.freq_base": 5e5, "gemma3.rope.local.freq_base": 300.0}
    encoder = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"), np.ones((2, 32), np.float32))
    ollamas = rewritten(googles, tmp_path / "sha256-0a1b", dict.fromkeys(scaling | bases) | own_names, encoder)
    first, *others = (TextGenerationPipeline(each).logits(TOKEN_IDS) for each in (usual, googles, ollamas))
    assert all(np.array_equal(first, each) for each in others)
    unscaled = rewritten(usual, tmp_path / "small.gguf", dict.fromkeys(scaling))
    assert open_reader(unscaled).config()["rope_parameters"]["full_attention"]["rope_type"] == "default"


@pytest.mark.parametrize("lists_specials", [False, True])
def test_tekken_json_alone_gives_tiktokens_ids(tiny, tmp_path, lists_specials):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    longer = ["an", "ol", "old", " o", "  ", "th", "the", "and", "sand", " old", "終", "    ", "12", "past the end"]
    pieces = [bytes([byte]) for byte in range(256)] + [each.encode() for each in longer]
    pattern, specials = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", 24
    config = {
        "pattern": pattern,
        "default_num_special_tokens": specials,
        "default_vocab_size": specials + len(pieces) - 1,
    }
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[A]", "[INST]"])]
    content = {"config": config, "vocab": vocab, "special_tokens": listed if lists_specials else None}
    (folder / "tekken.json").write_text(json.dumps(content))
    ranks = {piece: rank for rank, piece in enumerate(pieces[:-1])}
    oracle = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    tokenizer = TextGenerationPipeline(folder).tokenizer
    for text in texts(200):
        token_ids = [1, *(specials + rank for rank in oracle.encode(text))]
        assert tokenizer.encode(text) == token_ids and tokenizer.decode(token_ids[1:]) == text
    assert tokenizer.encode("[INST]") == [1, 4 if lists_specials else 3] and tokenizer.named_token("eos_token") == [2]


def leaves(node):
    for key, value in node.items():
        yield node, key
        yield from leaves(value) if isinstance(value, dict) else ()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample", sorted(HERE.with_name("quantized_samples").glob("*/config.json")), ids=lambda path: path.parent.name
)
def test_a_quantization_field_of_the_wrong_type_is_read_or_refused(sample, tmp_path):
    folder, config, refused = shutil.copytree(sample.parent, tmp_path / "model"), json.loads(sample.read_text()), 0
    for holder, key in list(leaves(config["quantization_config"])):
        kept = holder[key]
        for holder[key] in {}, {"a": 1}, [], [[1]], "x", -1, 0.5, True:
            (folder / "config.json").write_text(json.dumps(config))
            try:
                read_quantization(folder)
                open_reader(folder).tensors()
            except StillshapeError:
                refused += 1
        holder[key] = kept
    assert refused
