"""Greedy text from a portable folder, without Stillshape: python plain_onnxruntime.py FOLDER PROMPT"""

import sys

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder, prompt = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
session = onnxruntime.InferenceSession(f"{folder}/decode.onnx")
types = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
feeds = {port.name: np.zeros(port.shape, types[port.type]) for port in session.get_inputs()}
cache = [name for name in feeds if name.startswith("past_key_values")]
outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
mask = feeds["attention_mask"]  # an entry for each cache row, then one for the new token
mask[:, -1] = 1

ids = tokenizer.encode(prompt).ids
for position in range(min(len(ids) + 19, mask.shape[1] - 1)):  # 20 new tokens, if they fit
    feeds["input_ids"][:], feeds["position_ids"][:] = ids[position], position
    logits, *rows = session.run(outputs, feeds)
    for name, row in zip(cache, rows, strict=True):
        feeds[name][:, :, position] = row[:, :, 0]
    mask[:, position] = 1
    if position == len(ids) - 1:
        ids.append(int(logits[0, 0].argmax()))
print(tokenizer.decode(ids))
