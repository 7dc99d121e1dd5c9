"""llama.cpp through its C API, with the decode loop of its own `llama-batched-bench`."""

from typing import Any

import llama_cpp as llama
import numpy as np
from protocol import Clock, serve

BATCH_TOKENS = 2048  # llama.cpp's default


class LlamaCpp:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int, flash_attention: bool) -> None:
        self.version = f"from llama-cpp-python {llama.__version__}"
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {model}")
        options = llama.llama_context_default_params()
        options.n_ctx = sequence_length * slots
        options.n_seq_max = slots
        options.n_batch = BATCH_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self.context = llama.llama_init_from_model(self.model, options)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)

    def run(self, token_ids: list[int], positions: list[int], slots: list[int], all_logits: bool) -> None:
        batch = self.batch
        batch.n_tokens = len(token_ids)
        for row, (token_id, position, slot) in enumerate(zip(token_ids, positions, slots, strict=True)):
            batch.token[row], batch.pos[row], batch.n_seq_id[row], batch.seq_id[row][0] = token_id, position, 1, slot
            batch.logits[row] = all_logits or row == len(token_ids) - 1
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def row_logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, row), (self.vocabulary,))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        clock = Clock()
        outputs = []
        for slot, prompt in enumerate(prompts):
            for start in range(0, len(prompt), BATCH_TOKENS):
                chunk = prompt[start : start + BATCH_TOKENS]
                self.run(chunk, list(range(start, start + len(chunk))), [slot] * len(chunk), all_logits=False)
            outputs.append([int(self.row_logits(-1).argmax())])
        clock.tick()
        slots = list(range(len(prompts)))
        for step in range(new_tokens - 1):
            positions = [len(prompt) + step for prompt in prompts]
            self.run([output[-1] for output in outputs], positions, slots, all_logits=True)
            for slot, output in enumerate(outputs):
                output.append(int(self.row_logits(slot).argmax()))
            clock.tick()
        return clock.result(outputs)

    def logits(self, token_ids: list[int]) -> np.ndarray:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        rows = list(range(len(token_ids)))
        self.run(token_ids, rows, [0] * len(rows), all_logits=True)
        return np.stack([self.row_logits(row) for row in rows])


if __name__ == "__main__":
    serve(LlamaCpp)
