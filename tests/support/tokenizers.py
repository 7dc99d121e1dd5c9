"""A tokenizer in the style of Llama 2's: pieces carry their space, and unknown characters fall back to bytes."""

import shutil

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny import CHAT_TEMPLATE, build_model


def sentencepiece_style(**settings):
    merges = [("▁", letter) for letter in "xybr"] + [("▁r", "e"), ("▁re", "d"), ("e", "e")]
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdeglnruxy,?"]
    symbols += ["".join(pair) for pair in merges]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHAT_TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named | settings)


def with_tokenizer(checkpoint, tokenizer, folder):
    """A copy of the checkpoint with another tokenizer."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    tokenizer.save_pretrained(folder)
    return folder


def checkpoint_with_a_tag(tokenizer, folder):
    """A Llama of 320 tokens. The tokenizer gains `<|tag|>`, which is special but does not end a text."""
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|tag|>"]})
    build_model("llama", vocab_size=320, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
