"""Runs beside onnxruntime-genai: builds folders with its model builder, and records what its own runtime decodes.

Each argument is CHECKPOINT,OUT,PRECISION and then any of the builder's extra options.
"""

import json
import os
import runpy
import sys
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import numpy as np
import onnxruntime_genai as genai


def build(checkpoint, out, precision, *options):
    home = Path(genai.__file__).with_name("models")
    sys.path.insert(0, str(home))
    sys.argv = ["builder", "-i", checkpoint, "-o", out, "-p", precision, "-e", "cpu", "-c", f"{out}-cache"]
    sys.argv += ["--extra_options", "hf_token=false", *options]
    runpy.run_path(str(home / "builder.py"), run_name="__main__")


def decode(model, prompt):
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=64, do_sample=False)
    generator, rows = genai.Generator(model, settings), []
    generator.append_tokens(prompt)
    for _ in range(24):
        rows.append(np.array(generator.get_logits(), np.float64).ravel())
        generator.append_tokens([int(rows[-1].argmax())])
    ordered = np.sort(rows)
    return {
        "prompt_ids": prompt,
        "greedy_ids": np.argmax(rows, -1).tolist(),
        "first_logits": rows[0].round(5).tolist(),
        "top2_gaps": (ordered[:, -1] - ordered[:, -2]).round(4).tolist(),
    }


for job in [argument.split(",") for argument in sys.argv[1:]]:
    build(*job)
    model = genai.Model(job[1])
    cases = [decode(model, np.random.default_rng(size).integers(1, 256, size).tolist()) for size in (1, 7, 33)]
    oracle = f"onnxruntime-genai {genai.__version__} Generator, greedy, CPU"
    Path(job[1], "expected.json").write_text(json.dumps({"oracle": oracle, "cases": cases}))
