"""Stillshape, through its public API."""

import time
from typing import Any

import numpy as np
from protocol import serve

import stillshape


class Stillshape:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int, **settings: Any) -> None:
        self.version = stillshape.__version__
        self.pipe = stillshape.TextGenerationPipeline(
            model_path=model,
            num_threads=threads,
            sequence_length=sequence_length,
            slots=slots,
            speculate=False,
            reuse_prefix=False,
            **settings,
        )

    def generate(self, prompts: list[Any], new_tokens: int, exact: bool = True, **options: Any) -> dict[str, Any]:
        """A prompt may also be text or chat messages."""
        if len(prompts) > 1 and exact:
            return self.generate_together(prompts, new_tokens)
        options["num_tokens_to_generate" if exact else "max_new_tokens"] = new_tokens
        prompts = [self.pipe.tokenizer.encode_chat(each) if isinstance(each[0], dict) else each for each in prompts]
        generations = self.pipe(sequences=prompts, **options).generations
        timings = [generation.timings for generation in generations]
        until_all_decode = max(each.prompt_seconds for each in timings)
        whole = max(each.prompt_seconds + each.generation_seconds for each in timings)
        return {
            "prompt_seconds": until_all_decode,
            "generation_seconds": whole - until_all_decode,
            "token_ids": [list(generation.token_ids) for generation in generations],
        }

    def generate_together(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        """The scheduler overlaps one request's decode with another's prefill, and llama.cpp is timed with them apart.

        So one call fills the cache, and a second, which finds the prompts there, is `new_tokens` decode steps.
        """
        start = time.perf_counter()
        filling = self.pipe(sequences=prompts, num_tokens_to_generate=1, reuse_prefix=True).generations
        filled = time.perf_counter()
        decoding = self.pipe(sequences=prompts, num_tokens_to_generate=new_tokens, reuse_prefix=True).generations
        done = time.perf_counter()
        if any(generation.timings.cached_tokens > 1 for generation in filling):
            raise RuntimeError("the prompts were already cached, so prefill was not measured")
        if any(generation.timings.prompt_tokens - generation.timings.cached_tokens > 1 for generation in decoding):
            raise RuntimeError("the prompts did not stay cached, so decode was not measured alone")
        return {
            "prompt_seconds": filled - start,
            "generation_seconds": (done - filled) * (new_tokens - 1) / new_tokens,
            "token_ids": [list(generation.token_ids) for generation in decoding],
        }

    def logits(self, token_ids: list[int]) -> np.ndarray:
        return self.pipe.logits(token_ids)


if __name__ == "__main__":
    serve(Stillshape)
