"""The three kinds of text on which quality is scored."""

import argparse
from pathlib import Path

from benchmarks.cache import CACHE, CHECKOUT, built
from benchmarks.models import SMALL_MODEL, checkpoint

WIKIPEDIA = CHECKOUT.parent / "shared" / "data" / "wikitext2-test.txt"
CODE = Path(argparse.__file__)
WINDOWS = {"Wikipedia": 16, "code": 8, "chat": 8}

# None of them is among those from which `--calibration self` starts.
_QUESTIONS = [
    "Why is the sky blue?",
    "How do I care for a tomato plant?",
    "Summarize the plot of Hamlet.",
    "What should I think about before adopting a cat?",
    "How does a bill become a law?",
    "Suggest names for a small bakery, and say why each works.",
    "What is a hash table, and when would I use one?",
    "How can I save money on groceries?",
    "Tell me about the history of jazz.",
    "What are the rules of chess?",
    "Draft a toast for my sister's wedding.",
    "How do volcanoes form?",
    "What is the best way to learn Spanish?",
    "Compare electric cars with petrol ones.",
    "My bread never rises. What am I doing wrong?",
    "Who was Genghis Khan?",
]


def text_of(kind: str, wikipedia: Path = WIKIPEDIA) -> Path:
    if kind == "chat":
        return built(CACHE / "texts" / "chat.txt", _write_chats)
    return CODE if kind == "code" else wikipedia


def _write_chats(target: Path) -> None:
    """The small model's sampled answers in int8, in its chat format."""
    from stillshape import TextGenerationPipeline

    with TextGenerationPipeline(checkpoint(SMALL_MODEL).path, sequence_length=512, deterministic=False) as pipe:
        prompts = [pipe.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in _QUESTIONS]
        chats = [
            pipe.tokenizer.decode([*prompt, *answer.token_ids])
            for seed in range(2)
            for prompt, answer in zip(prompts, pipe(prompts, seed=seed, max_new_tokens=300).generations, strict=True)
        ]
    target.write_text("\n".join(chats), encoding="utf-8")
