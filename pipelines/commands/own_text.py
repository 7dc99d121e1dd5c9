"""Calibration text that a model writes itself: prose, code, and chats in its own format."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import GENERATION_CONFIG_FILE, write_manifest
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.exporting import write_checkpoint
from stillshape.pipelines.text_generation import TextGenerationPipeline

_PIECE_TOKENS = 192  # many short pieces cover more ground than a few long ones
_TEMPERATURE = 0.9

# Each round takes two openings of prose, one of code and one question, so that any length of text has the same mix.
_PROSE = (
    *("The", "Born in", "In 19", "During the war,", "The album", "The city of", "Scientists have", '"I'),
    *("The film", "According to", "The species", "He was", "In the 2004 season,", "The church", "She had never"),
    *("The government", "The storm", "The ship was", "Critics", "The king", "Abstract:", "The game's", "The road"),
    *("Patients with", "When I", "The novel", "Le", "The company", "By the 12th century,", "Theorem 1.", "Die", "A"),
)
_CODE = (
    *("import os\n", "class", "def", "#include <", '"""', "function", "from typing import", "    def _"),
    *("public class", "import re\n", "    def __init__(self", "#!/bin/bash\n", "# Copyright", "SELECT"),
    *("import numpy as np\n", '{\n  "'),
)
_QUESTIONS = (
    "Explain how vaccines work.",
    "Write a Python function that removes duplicates from a list, and explain it.",
    "I have two days in Rome. What should I see?",
    "Write a short story about a lost dog.",
    "A train goes 150 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write an email that asks my landlord to fix the heating.",
    "What caused the French Revolution?",
    "Give me a simple recipe for dinner.",
    "What is the difference between a stock and a bond?",
    "I feel nervous about a job interview. Any advice?",
    "Write a poem about autumn.",
    "My laptop will not connect to the network. How do I fix it?",
    "Is it ever right to tell a lie? Give both sides.",
    "List five facts about the planets.",
    "How do I start running as a beginner?",
    "Describe machine learning to a child.",
)
_ROUNDS_TOGETHER = 4


def write_own_text(checkpoint: Checkpoint, tokens: int, scratch: Path) -> str:
    """At least so many tokens, the same every time. Plain int4 writes them, as it fits wherever the result will."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        manifest = write_checkpoint(checkpoint, scratch, "fused", "int4", None)
        (scratch / GENERATION_CONFIG_FILE).unlink(missing_ok=True)  # its top_k and the like would narrow the text
        write_manifest(scratch, manifest)
        notice(f"{checkpoint.name} is writing {tokens:,} tokens of calibration text")
        length = min(2 * _PIECE_TOKENS, checkpoint.architecture.max_positions)
        with TextGenerationPipeline(scratch, sequence_length=length, speculate=False) as pipe:
            texts, written = [], 0
            for piece in _pieces(pipe):
                texts.append(pipe.tokenizer.decode(piece))
                if (written := written + len(piece)) >= tokens:
                    break
        return "\n\n".join(texts)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _pieces(pipe: TextGenerationPipeline) -> Iterator[list[int]]:
    prompts = _prompts(pipe)
    for seed in itertools.count():
        # A long system prompt would be most of every chat, so only a prompt's end is kept.
        batch = [ids[-pipe.sequence_length // 4 :] for ids in itertools.islice(prompts, 4 * _ROUNDS_TOGETHER)]
        most = min(_PIECE_TOKENS, pipe.sequence_length // 2)
        output = pipe(batch, deterministic=False, sampling_temperature=_TEMPERATURE, seed=seed, max_new_tokens=most)
        yield from ([*ids, *generation.token_ids] for ids, generation in zip(batch, output.generations, strict=True))


def _prompts(pipe: TextGenerationPipeline) -> Iterator[list[int]]:
    prose, encode = itertools.cycle(_PROSE), pipe.tokenizer.encode
    for code, question in zip(itertools.cycle(_CODE), itertools.cycle(_QUESTIONS)):
        try:
            chat = pipe.tokenizer.encode_chat([{"role": "user", "content": question}])
        except StillshapeError:  # not a chat model
            chat = encode(f"Question: {question}\nAnswer:")
        yield from (encode(next(prose)), encode(code), encode(next(prose)), chat)
