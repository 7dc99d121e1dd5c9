"""An exported encoder's int8 forms, by each peer's own tools: python convert_embedder.py KIND EXPORT TEXTS OUT"""

import json
import sys
from pathlib import Path


def onnxruntime(export: Path, out: Path, *, fused: bool) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    graph, config = export / "model.onnx", json.loads((export / "config.json").read_text())
    if fused:
        optimized = optimize_model(str(graph), "bert", config["num_attention_heads"], config["hidden_size"])
        optimized.save_model_to_file(str(graph := out.with_name("fused.onnx")))
    quantize_dynamic(graph, out, per_channel=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def openvino(export: Path, texts: list[str], out: Path) -> None:
    """Static int8, as sentence-transformers makes it."""
    import nncf
    import openvino as ov
    from transformers import AutoTokenizer

    model, tokenizer = ov.convert_model(export / "model.onnx"), AutoTokenizer.from_pretrained(export)
    samples = [dict(tokenizer(text, truncation=True, max_length=128, return_tensors="np")) for text in texts]
    quantized = nncf.quantize(
        model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(texts)
    )
    out.mkdir()
    ov.save_model(quantized, out / "model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    kind, export, texts, out = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]), Path(sys.argv[4])
    if kind == "openvino":
        openvino(export, texts, out)
    else:
        onnxruntime(export, out, fused=kind == "fused")
