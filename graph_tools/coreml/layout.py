"""The names that applications rely on, which never change. See docs/coreml.md."""

from stillshape.graph_tools.ports import Port, Ports

PACKAGE = "model.mlpackage"
SPEC_FILE = f"{PACKAGE}/Data/com.apple.CoreML/model.mlmodel"
WEIGHTS_FILE = f"{PACKAGE}/Data/com.apple.CoreML/weights/weight.bin"

PREFILL, DECODE = "prefill", "decode"
INPUT_IDS, POSITIONS, LOGIT_ROW = "input_ids", "positions", "logit_row"
LOGITS = "logits"

SOURCE_KEY = "co.huggingface.exporters.name"  # where swift-transformers looks for the tokenizer's hub id


def input_ports(chunk: int) -> dict[str, Ports]:
    """By function, beside the states."""
    rows, one = Port("int32", (chunk,)), Port("int32", (1,))
    return {PREFILL: {INPUT_IDS: rows, POSITIONS: rows, LOGIT_ROW: one}, DECODE: {INPUT_IDS: one, POSITIONS: one}}
