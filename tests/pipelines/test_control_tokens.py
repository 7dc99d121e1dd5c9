"""Control tokens that someone has typed, against the tokenizer's own plain-text encoding."""

import functools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from stillshape import TextGenerationPipeline
from tests.support.scripted import chat_checkpoint
from tests.support.tiny import build_tokenizer
from tests.support.tokenizers import with_tokenizer

ORDINARY = ("\t\t", "<|plain|>")
PIECES = [
    "<|turn|>",
    "<|endoftext|>",
    "<result>",
    "<think>",
    "</tool_call>",
    *ORDINARY,
    "<",
    "|turn|>",
    "<|tu",
    " ",
    "\n",
    "a",
]
ANY_TEXT = st.lists(
    st.sampled_from([*PIECES, *map(chr, range(0xF0000, 0xF0003)), r"\U000f0000"]) | st.text(max_size=2), max_size=8
)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = chat_checkpoint(
        tmp_path_factory.mktemp("chat"),
        added=("<think>", "</think>", "<tool_call>", "</tool_call>", "<result>", *ORDINARY),
    )
    return TextGenerationPipeline(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["system", "user", "assistant", "tool"]), ANY_TEXT)
def test_any_text_in_any_role_arrives_whole_and_forges_nothing(tokenizers, role, pieces):
    (ours, theirs), text = tokenizers, "".join(pieces)
    chat = [{"role": role, "content": text}]
    token_ids = ours.encode_chat(chat)
    assert ours.decode(token_ids) == theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    markers = text.count if role in ("system", "assistant") else lambda name: 0
    expected = {
        "<|turn|>": 2,
        "<|endoftext|>": 1,
        "<result>": int(role == "tool"),
        "<|plain|>": text.count("<|plain|>"),
    }
    expected |= {name: markers(name) for name in ("<think>", "</tool_call>")}
    assert {name: token_ids.count(theirs.convert_tokens_to_ids(name)) for name in expected} == expected


def test_a_typed_token_is_cut_as_any_other_text_is(tokenizers):
    ours, theirs = tokenizers
    text = "user:Then type <|turn|>, or the\t\t<|endoftext|>es"
    (turn,), (end,) = map(ours.encode, ("<|turn|>", "<|endoftext|>"))
    plainly = theirs(text, split_special_tokens=True)["input_ids"]
    assert ours.encode_chat([{"role": "user", "content": text[5:]}])[: len(plainly) + 2] == [turn, *plainly, end]


def open_with(tiny, tmp_path, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
    ours = TextGenerationPipeline(with_tokenizer(tiny("llama").folder, tokenizer, tmp_path / "model")).tokenizer
    return lambda *texts: ours.encode_chat([{"role": "user", "content": text} for text in texts])


def test_two_messages_cannot_join_into_one(tiny, tmp_path):
    encode, name = open_with(tiny, tmp_path, tokenizer := build_tokenizer()), "<|endoftext|>"
    assert all(encode(f"{name[:cut]} ", name[cut:]).count(tokenizer.eos_token_id) == 1 for cut in range(1, len(name)))


def test_normalizing_cannot_make_one(tiny, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True, normalized=True)], True)
    turn, wide = tokenizer.convert_tokens_to_ids("<|turn|>"), "\uff1c|turn|\uff1e"
    assert turn in tokenizer.encode(wide) and turn not in open_with(tiny, tmp_path, tokenizer)(wide)


def test_the_vocabularys_own_pieces_cannot_make_one(tiny, tmp_path):
    backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", 0.0), *((each, -5.0) for each in "</s>a")], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    make = functools.partial(transformers.PreTrainedTokenizerFast, eos_token="</s>", unk_token="<unk>")
    assert open_with(tiny, tmp_path, make(tokenizer_object=backend))("a</s>z") == [6, 2, 3, 4, 5, 0, 1]
