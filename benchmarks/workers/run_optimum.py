"""optimum-onnx: transformers' `generate` on ONNX Runtime."""

from importlib.metadata import version
from typing import Any

import numpy as np
import onnxruntime
import torch
from optimum.onnxruntime import ORTModelForCausalLM
from protocol import Clock, serve


class Optimum:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int, use_io_binding: bool) -> None:
        self.version = f"{version('optimum-onnx')} on ONNX Runtime {onnxruntime.__version__}"
        torch.set_num_threads(1)  # torch only picks tokens here, and its pool would fight ONNX Runtime's
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.model = ORTModelForCausalLM.from_pretrained(model, session_options=options, use_io_binding=use_io_binding)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        ids = torch.tensor(prompts)
        clock = Clock()

        def never_stop(*_: Any, **__: Any) -> bool:
            clock.tick()
            return False

        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            stopping_criteria=[never_stop],
        )
        return clock.result(output[:, ids.shape[1] :].tolist())

    def logits(self, token_ids: list[int]) -> np.ndarray:
        ids = torch.tensor([token_ids])
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].numpy()


if __name__ == "__main__":
    serve(Optimum)
