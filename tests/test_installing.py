"""Fresh environments outside the checkout, with no torch: each way to install, each Python, the oldest dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.kernels.building import require_program
from tests.server.harness import CHAT, HELLO, as_command
from tests.support.exports import CHECKOUT, KEPT, cases_of
from tests.support.tiny import assert_logits_close, random_ids, reference_logits
from tests.test_manual import blocks, output_of

pytestmark = pytest.mark.full

TOUR = """
import importlib.util, sys, numpy, stillshape
assert not importlib.util.find_spec("torch")
checkpoint, export, ids, prompt = sys.argv[1:3] + [eval(each) for each in sys.argv[3:]]
numpy.save("fused", stillshape.TextGenerationPipeline(checkpoint, precision="float32").logits(ids))
numpy.save("portable", stillshape.TextGenerationPipeline(export, sequence_length=48).logits(prompt)[-1])
open("text.txt", "w").write("The tide came in, and the old ferry left the harbour. " * 40)
pruned = stillshape.export(checkpoint, "pruned", sparsity=0.5, calibration="text.txt")
assert stillshape.inspect(pruned)["sparsity"] >= 0.5
assert stillshape.verify(export, export, precision="int8", sequence_length=48)["ok"]
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*-py3-none-*.whl"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))

    def create(python, *requirements):
        subprocess.run([python, "-m", "venv", "venv"], check=True)
        subprocess.run(["venv/bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)
        return os.path.abspath("venv/bin/python")

    return create


def run(python, *arguments):
    return output_of(subprocess.run([python, "-c", *map(str, arguments)], capture_output=True, text=True))


def oldest_requirements():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["server"]
    return [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in declared]


@pytest.mark.parametrize("source", ["stillshape-*.whl", "git+URL"])
def test_the_readme_as_typed(install, wheel, tmp_path, source):
    def typed(line):
        line = line.replace("URL", CHECKOUT.as_uri())
        done = subprocess.run(f". venv/bin/activate && {line}", shell=True, capture_output=True, text=True)
        return output_of(done)

    python = install(sys.executable, "pip")
    shutil.copy(wheel, tmp_path)
    ways, commands, serving, *_ = (block.splitlines() for block in blocks("README.md", "console"))
    typed(next(line for line in ways if line.startswith(f"pip install {source}")))
    assert "Hello" in run(python, *blocks("README.md", "python"))
    generated, exported, inspected = map(typed, commands)
    assert "Paris" in generated and "Wrote smol-int4" in exported and "int4" in inspected
    assert "Paris" in typed("echo 'What is the capital of France?' | stillshape chat smol-int4")
    add_extra, serve = serving
    assert "Requirement already satisfied: stillshape" in typed(add_extra)
    with as_command(tmp_path / "log", *serve.split()[2:], python=python) as api:
        assert api.call(CHAT, {"messages": HELLO, "max_tokens": 3}).json["choices"][0]["message"]["content"]


@pytest.mark.parametrize(("version", "oldest"), [("3.11", True), ("3.12", False), ("3.13", False)])
def test_from_a_wheel(install, wheel, tiny, tmp_path, version, oldest):
    python = install(
        require_program(f"python{version}"), f"{wheel}[server]", *(oldest_requirements() if oldest else [])
    )
    assert "Hello" in run(python, *blocks("README.md", "python"))
    (checkpoint, model), ids, case = tiny("llama"), random_ids(20), cases_of(KEPT / "legacy-gpt2")[1]
    run(python, TOUR, checkpoint, KEPT / "legacy-gpt2", ids, case["prompt_ids"])
    assert_logits_close(np.load("fused.npy"), reference_logits(model, ids))
    np.testing.assert_allclose(np.load("portable.npy"), case["first_logits"], atol=2e-4)
    with as_command(tmp_path / "log", "pruned", python=python) as api:
        reply = api.call(CHAT, {"messages": HELLO, "max_tokens": 3, "response_format": {"type": "json_object"}})
        assert reply.json["choices"][0]["message"]["content"].startswith("{")
