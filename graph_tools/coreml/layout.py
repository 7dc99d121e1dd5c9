"""The names that applications rely on, which never change. See docs/coreml.md."""

PACKAGE = "model.mlpackage"
SPEC_FILE = f"{PACKAGE}/Data/com.apple.CoreML/model.mlmodel"
WEIGHTS_FILE = f"{PACKAGE}/Data/com.apple.CoreML/weights/weight.bin"

PREFILL, DECODE = "prefill", "decode"
INPUT_IDS, POSITIONS, LOGIT_ROW = "input_ids", "positions", "logit_row"
LOGITS = "logits"

SOURCE_KEY = "co.huggingface.exporters.name"  # where swift-transformers looks for the tokenizer's hub id
