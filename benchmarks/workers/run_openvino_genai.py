"""OpenVINO GenAI."""

from functools import cached_property
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from protocol import serve


class OpenVinoGenAI:
    def __init__(self, model: str, threads: int, sequence_length: int, slots: int, **properties: Any) -> None:
        self.version = genai.__version__.split("-")[0]
        self.model = model
        self.properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        self.pipeline = genai.LLMPipeline(model, "CPU", **self.properties)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        ids = np.array(prompts, np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        result = self.pipeline.generate(inputs, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        # Its own clock marks the same two moments as `Clock`, and spares it a streamer thread.
        return {
            "prompt_seconds": result.perf_metrics.get_ttft().mean / 1000,
            "generation_seconds": result.perf_metrics.get_tpot().mean / 1000 * (new_tokens - 1),
            "token_ids": result.tokens,
        }

    @cached_property
    def request(self) -> openvino.InferRequest:
        """The pipeline gives no logits, so they come from the same graph on the runtime beneath it."""
        properties = {name: value for name, value in self.properties.items() if name != "ATTENTION_BACKEND"}
        return (
            openvino.Core().compile_model(f"{self.model}/openvino_model.xml", "CPU", properties).create_infer_request()
        )

    def logits(self, token_ids: list[int]) -> np.ndarray:
        ids = np.array([token_ids], np.int64)
        self.request.reset_state()
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self.request.infer(inputs)["logits"][0]


if __name__ == "__main__":
    serve(OpenVinoGenAI)
