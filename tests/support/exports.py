"""Real exporters' output, and the engines that run it."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stillshape
from stillshape.pipelines.engines import deepsparse_install

CHECKOUT = Path(__file__).resolve().parents[2]
KEPT = CHECKOUT / "tests" / "data" / "exports"
# The samples that are kept here, and the wider set beside the checkout where there is one.
SAMPLES = {
    path.parent.name: path.parent
    for root in (KEPT, CHECKOUT.parent / "shared" / "exports")
    for path in sorted(root.glob("*/expected.json"))
}
# The same, of SparseML and ONNX Runtime GenAI.
FOREIGN = {
    path.parent.name: path.parent
    for root in (KEPT.with_name("foreign"), CHECKOUT.parent / "shared" / "foreign")
    for path in sorted(root.glob("*/expected.json"))
}
ENGINES = ("onnxruntime", "openvino", "deepsparse")
ENVIRONMENTS = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "stillshape-tests"


@functools.cache
def require_engine(name):
    """DeepSparse is installed by the product's own installer, once a machine."""
    if name == "deepsparse":
        if sys.platform != "linux":
            pytest.skip("DeepSparse runs on Linux only")
        os.environ.setdefault("STILLSHAPE_DEEPSPARSE", str(ENVIRONMENTS / "deepsparse"))
        deepsparse_install.install()
    return name


def open_pipeline(model, engine="onnxruntime", sequence_length=None, **options):
    return stillshape.TextGenerationPipeline(model, require_engine(engine), sequence_length, num_threads=1, **options)


def copy_sample(name, destination):
    home = KEPT if (KEPT / name).exists() else KEPT.with_name("foreign")
    return Path(shutil.copytree(home / name, destination, copy_function=shutil.copyfile))


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in remove}))


def cases_of(sample):
    return json.loads((sample / "expected.json").read_text())["cases"]


def assert_expected(pipe, sample):
    """All the prompts at once, so that slots are exercised too. The expected ids go on past end-of-text."""
    cases = cases_of(sample)
    generations = pipe([case["prompt_ids"] for case in cases], max_new_tokens=24).generations
    for case, generation in zip(cases, generations, strict=True):
        prompt, expected = case["prompt_ids"], case["greedy_ids"]
        assert list(generation.token_ids) == expected[: len(generation.token_ids)]
        assert len(generation.token_ids) == 24 or generation.finish_reason == "stop"
        logits = pipe.logits(prompt + expected[:-1])[len(prompt) - 1 :]
        np.testing.assert_allclose(logits[0], case["first_logits"], atol=2e-4)
        assert logits.argmax(-1).tolist() == expected


def assert_expected_but_for_rounding(pipe, sample, share):
    """Where activations are rounded, another order of sums flips a code now and then, and so a close choice.

    `share` bounds that, as a share of the logits' range.
    """
    for case in cases_of(sample):
        prompt, expected = case["prompt_ids"], case["greedy_ids"]
        logits = pipe.logits(prompt + expected[:-1])[len(prompt) - 1 :]
        allowed = share * np.ptp(case["first_logits"])
        np.testing.assert_allclose(logits[0], case["first_logits"], atol=allowed)
        changed = logits.argmax(-1) != expected
        assert changed.mean() <= 1 / 3 and (np.array(case["top2_gaps"])[changed] < allowed).all()


def edit_model(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())


def tool_environment(name, *requirements):
    """The Python of an environment of its own, made once a machine."""
    home = ENVIRONMENTS / name
    if not (home / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([home / "bin" / "pip", "install", "--quiet", "--no-compile", *requirements], check=True)
        (home / "complete").touch()
    return home / "bin" / "python"


def optimum_python():
    return tool_environment("optimum", "torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.0")


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", **options)


def run_stillshape(*arguments, **options):
    return run_python("-m", "stillshape", *arguments, **options)
