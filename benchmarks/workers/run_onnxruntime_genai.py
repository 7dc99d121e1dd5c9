"""ONNX Runtime GenAI."""

import json
from typing import Any

import numpy as np
import onnxruntime_genai as genai
from protocol import Clock, serve


class OnnxRuntimeGenAI:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int) -> None:
        self.version = genai.__version__
        self.sequence_length = sequence_length
        config = genai.Config(model)
        overlay = {"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}
        config.overlay(json.dumps(overlay))
        self.model = genai.Model(config)

    def generator(self, **search: int) -> genai.Generator:
        options = genai.GeneratorParams(self.model)
        options.set_search_options(do_sample=False, max_length=self.sequence_length, **search)
        return genai.Generator(self.model, options)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        (prompt,) = prompts
        generator = self.generator(min_length=len(prompt) + new_tokens)  # allocates the cache, which is not timed
        clock = Clock()
        generator.append_tokens(prompt)
        for _ in range(new_tokens):
            generator.generate_next_token()
            clock.tick()
        return clock.result([generator.get_sequence(0)[len(prompt) :].tolist()])

    def logits(self, token_ids: list[int]) -> np.ndarray:
        generator = self.generator()
        generator.append_tokens(token_ids)
        return np.array(generator.get_output("logits")[0])


if __name__ == "__main__":
    serve(OnnxRuntimeGenAI)
