"""An embedder in any of the runtimes, from text to a vector of length 1. Peers get their texts sorted by length."""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

Embed = Callable[[list[str]], np.ndarray]
SETTINGS = json.loads(sys.argv[1])
MODEL, THREADS, LONGEST = SETTINGS["model"], SETTINGS["threads"], SETTINGS["sequence_length"]


def in_sorted_batches(
    hidden_states: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Callable[[list[str], int], np.ndarray]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(SETTINGS["checkpoint"], "tokenizer.json")))
    padding = tokenizer.padding["pad_id"]
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(texts: list[str], batch: int) -> np.ndarray:
        encoded = [
            each.ids for each in (tokenizer.encode_batch_fast(texts) if texts[1:] else [tokenizer.encode(texts[0])])
        ]
        order, vectors = np.argsort([-len(ids) for ids in encoded]), []
        for start in range(0, len(texts), batch):
            chosen = [encoded[index] for index in order[start : start + batch]]
            mask = np.arange(len(chosen[0])) < np.array([[len(ids)] for ids in chosen])
            ids = np.full(mask.shape, padding, np.int64)
            ids[mask] = np.concatenate(chosen)
            vectors.append((mask[:, None].astype(np.float32) @ hidden_states(ids, mask.astype(np.int64)))[:, 0])
        summed = np.concatenate(vectors)[np.argsort(order)]
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)

    return embed


def named_inputs(names: list[str], ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: given[name] for name in names}


def stillshape():
    from stillshape import EmbeddingPipeline

    pipe = EmbeddingPipeline(MODEL, num_threads=THREADS)
    return lambda texts, _: pipe(texts, truncate=True)


def onnxruntime():
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = ort.InferenceSession(MODEL, options)
    names = [each.name for each in session.get_inputs()]
    return in_sorted_batches(lambda ids, mask: session.run(None, named_inputs(names, ids, mask))[0])


def openvino():
    import openvino as ov

    compiled = ov.Core().compile_model(MODEL, "CPU", {"INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"})
    request, names = compiled.create_infer_request(), [each.any_name for each in compiled.inputs]
    return in_sorted_batches(lambda ids, mask: request.infer(named_inputs(names, ids, mask), share_outputs=True)[0])


def ctranslate2():
    from ctranslate2 import Encoder

    encoder = Encoder(MODEL, compute_type="int8", intra_threads=THREADS)

    def hidden_states(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = [row[:count].tolist() for row, count in zip(ids, mask.sum(1), strict=True)]
        return np.asarray(encoder.forward_batch(rows).last_hidden_state)

    return in_sorted_batches(hidden_states)


def llama_cpp():
    """It packs texts into a batch with no padding, by its own tokenizer."""
    from llama_cpp import Llama

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), LONGEST)
    model = Llama(MODEL, embedding=True, flash_attn=SETTINGS["flash_attention"], verbose=False, **threads, **sizes)
    return lambda texts, _: np.array(model.embed(texts, normalize=True), np.float32)


def main() -> None:
    runtime = SETTINGS["runtime"]
    embed = {each.__name__: each for each in (stillshape, onnxruntime, openvino, ctranslate2, llama_cpp)}[runtime]()
    print(json.dumps({"version": SETTINGS.get("version") or version(runtime)}), flush=True)
    for request in map(json.loads, sys.stdin):
        seconds, vectors = [], []
        for texts in request["calls"]:
            began = time.perf_counter()
            vectors.append(embed(texts, request["batch"]))
            seconds.append(time.perf_counter() - began)
        time.sleep(0.25)  # until its threads have stopped spinning
        print(json.dumps({"seconds": seconds, "vectors": np.concatenate(vectors).tolist()}), flush=True)


if __name__ == "__main__":
    main()
