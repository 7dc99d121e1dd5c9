"""mistral.rs, by its own timings. It takes text and gives text, so each token id is spelled as a one-token word."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from protocol import serve

WORDS = (" the", " of", " and", " to", " in", " is", " that", " it", " for", " on", " with")


class MistralRs:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int) -> None:
        os.environ["RAYON_NUM_THREADS"] = os.environ["CANDLE_NUM_THREADS"] = str(threads)
        import mistralrs

        self.version, self.request = version("mistralrs"), mistralrs.CompletionRequest
        file = mistralrs.Which.GGUF(quantized_model_id=str(Path(model).parent), quantized_filename=Path(model).name)
        self.runner = mistralrs.Runner(file, max_seqs=slots, prefix_cache_n=0, token_source="none")

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        (prompt,) = prompts
        text = "".join(WORDS[token_id % len(WORDS)] for token_id in prompt)
        request = self.request(prompt=text, model="default", max_tokens=new_tokens, top_k=1, ignore_eos=True)
        usage = self.runner.send_completion_request(request).usage
        if usage.prompt_tokens != len(prompt):
            raise RuntimeError(f"it read {usage.prompt_tokens} tokens, where {len(prompt)} were meant")
        return {
            "prompt_seconds": usage.total_prompt_time_sec,
            "generation_seconds": usage.total_completion_time_sec,
            "token_ids": [[0] * usage.completion_tokens],
        }

    def logits(self, token_ids: list[int]) -> np.ndarray:
        raise RuntimeError("mistral.rs gives no logits")


if __name__ == "__main__":
    serve(MistralRs)
