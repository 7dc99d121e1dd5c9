"""The runtimes that Stillshape is compared with. Each file installs one and converts checkpoints for it on demand.

`candidates(checkpoint, precision)` lists the formats and settings worth trying; `benchmarks.tuning` picks among them.
"""

from benchmarks.peers import ctranslate2, llama_cpp, onnxruntime_genai, openvino_genai, optimum

PEERS = {
    "llama.cpp": llama_cpp.candidates,
    "onnxruntime-genai": onnxruntime_genai.candidates,
    "openvino-genai": openvino_genai.candidates,
    "ctranslate2": ctranslate2.candidates,
    "optimum": optimum.candidates,
}
NAMES = (*PEERS, "mistral.rs")  # which is raced on GGUF files alone
