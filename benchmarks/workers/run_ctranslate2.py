"""CTranslate2."""

import json
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from protocol import Clock, serve


class CTranslate2:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int) -> None:
        self.version = ctranslate2.__version__
        self.generator = ctranslate2.Generator(model, "cpu", compute_type="int8", intra_threads=threads)
        self.vocabulary = json.loads((Path(model) / "vocabulary.json").read_text())

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        (prompt,) = prompts
        tokens = [self.vocabulary[token_id] for token_id in prompt]
        clock = Clock()
        (result,) = self.generator.generate_batch(
            [tokens],
            min_length=new_tokens,
            max_length=new_tokens,
            include_prompt_in_result=False,  # runs the prompt in one pass
            callback=lambda step: clock.tick(),
        )
        return clock.result(result.sequences_ids)

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return np.array(self.generator.forward_batch([token_ids]))[0]


if __name__ == "__main__":
    serve(CTranslate2)
