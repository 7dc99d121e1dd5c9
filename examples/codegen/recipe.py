"""DeepSparse's CodeGen recipe, end to end: export with optimum, rewrite, generate."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import stillshape
from stillshape import TextGenerationPipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Salesforce/codegen-350M-multi", help="a hub id or a checkpoint folder")
parser.add_argument("--engine", default="onnxruntime", help="onnxruntime, deepsparse or openvino")
parser.add_argument("--work", type=Path, help="where the graphs go; default: a folder named after the model")
arguments = parser.parse_args()
work = arguments.work or Path(f"{Path(arguments.model).name}-graphs")
exported, static = work / "onnx", work / "static"

# 1. Export with past. transformers needs no edit.
if not any(exported.glob("*.onnx")):
    if not shutil.which("optimum-cli"):
        sys.exit('optimum-cli is not on the PATH. In a Stillshape checkout, run: pip install -e ".[optimum]"')
    command = ["optimum-cli", "export", "onnx", "--model", arguments.model, "--task", "text-generation-with-past"]
    subprocess.run([*command, exported], check=True)
    for file in Path(arguments.model).glob("tokenizer*.json"):  # optimum skips one that transformers 5 saved
        shutil.copyfile(file, exported / file.name)

# 2. Fix the dimensions, make positions ignore padding, and check the result against the export.
stillshape.rewrite(exported, static, sequence_length=128)

# 3. Generate: greedily, then by sampling.
with TextGenerationPipeline(model_path=static, engine_type=arguments.engine, sequence_length=128) as codegen:
    print(codegen(sequences="def hello_world():", num_tokens_to_generate=32).sequences[0])
    print("---")
    sampled = codegen(
        sequences="def hello_world():", deterministic=False, sampling_temperature=0.8, num_tokens_to_generate=32
    )
    print(sampled.sequences[0])
