"""The Windows wheel, under Wine. `make test-windows` builds it and runs these."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from huggingface_hub import constants

import stillshape
from stillshape import TextGenerationPipeline
from stillshape.pipelines.engines import native
from tests.graph_tools.checkpoint.gguf_samples.make import HERE
from tests.server.harness import HELLO, Endpoint
from tests.support.encoders import save_encoder
from tests.support.exports import CHECKOUT
from tests.support.tiny import assert_logits_close
from tests.test_manual import MODEL, blocks
from tests.windows import wine

pytestmark = pytest.mark.cross

ODD_NAME = "мои модели 模型"
WITHOUT_TORCH = [
    *(f"tests/kernels/test_{name}.py" for name in ("attention", "encodings", "experts", "linear", "recurrence")),
    *(f"tests/kernels/test_{name}.py" for name in ("rounding", "row_operators")),
    *("tests/graph_tools/test_hashed_file.py", "tests/graph_tools/compression/test_solvers.py"),
    *("tests/pipelines/test_draft_policy.py", "tests/pipelines/test_scheduler.py", "tests/test_parallel.py"),
]


@pytest.fixture(scope="module")
def pipe():
    """On Linux. It also downloads the model, which Wine then reads from the same hub cache."""
    return TextGenerationPipeline(MODEL, sequence_length=128)


@pytest.fixture(scope="module")
def variables(pipe, tmp_path_factory):
    wine.set_up()
    cache = tmp_path_factory.mktemp("wine") / ODD_NAME
    return {"STILLSHAPE_CACHE": wine.windows_path(cache), "HF_HUB_CACHE": wine.windows_path(constants.HF_HUB_CACHE)}


@pytest.fixture
def python(variables, tmp_path):
    def run(*arguments, fails=False, **options):
        done = wine.run(*arguments, **{"cwd": tmp_path, "variables": variables} | options)
        assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stderr if fails else done.stdout

    return run


def test_it_finds_the_kernels_that_linux_finds(python):
    program = "from stillshape.pipelines.engines import native; print(*native.usable_kernels())"
    assert python("-c", program).split() == list(native.usable_kernels())


def test_a_legacy_console_takes_any_text(python, variables, tiny):
    arguments = "-m", "stillshape", "inspect", wine.windows_path(tiny("llama").folder)
    assert "llama" in python(*arguments, variables=variables | {"PYTHONIOENCODING": "cp437"})  # it prints ODD_NAME


def test_the_tests_that_need_no_torch(python, tmp_path):
    shutil.copytree(CHECKOUT / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path)
    print(summary := python("-m", "pytest", "-q", *WITHOUT_TORCH).splitlines()[-1])
    assert int(re.match(r"(\d+) passed", summary)[1]) > 500


def test_the_readme_and_the_same_logits_as_on_linux(python, pipe, tmp_path):
    (tmp_path / "readme.py").write_text(f"""{blocks("README.md", "python")[0]}
import numpy
exact = TextGenerationPipeline({MODEL!r}, precision="float32", sequence_length=16)
numpy.save("logits", [each.logits("An old owl") for each in (pipe, exact)])
""")
    assert re.match(r"def hello_world\(\):\s+print\(.Hello", python("readme.py"))
    rounded, exact = np.load(tmp_path / "logits.npy")
    expected = TextGenerationPipeline(MODEL, precision="float32", sequence_length=16).logits("An old owl")
    assert_logits_close(exact, expected, 1e-4)
    assert_logits_close(rounded, pipe.logits("An old owl"), 0.05)  # a last bit can make an input round the other way


def test_a_gguf_file_in_a_folder_of_another_script(python, tmp_path):
    (tmp_path / ODD_NAME).mkdir()
    file = shutil.copy(HERE / "llama.gguf", tmp_path / ODD_NAME)
    arguments = "generate", wine.windows_path(file), "終 é", "--max-new-tokens", "8", "--json"
    expected = TextGenerationPipeline(file)("終 é", max_new_tokens=8).generations[0]
    assert json.loads(python("-m", "stillshape", *arguments))["token_ids"] == expected.token_ids
    assert "there is no folder" in python("-m", "stillshape", "generate", "D:model", "a", fails=True)


def test_a_streamed_chat(variables, pipe):
    command = "-m", "stillshape", "serve", MODEL, "--port", "0", "--sequence-length", "128"
    with wine.start(*command, variables=variables, stderr=subprocess.STDOUT) as server:
        try:
            port = next(found[1] for line in server.stdout if (found := re.search(r"at http://127.0.0.1:(\d+)", line)))
            stream = Endpoint(int(port)).client.chat.completions.create(
                model=MODEL, messages=HELLO, max_tokens=6, temperature=0, stream=True
            )
            text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            assert text == pipe.chat(HELLO, max_new_tokens=6).generations[0].text
        finally:
            server.kill()


def test_tables_exports_and_the_cache(python, tiny, tmp_path):
    (tmp_path / "in.csv").write_text("text\r\nan owl\r\n終\r\n", encoding="utf-8-sig")
    table, embedder = ("--input", "in.csv", "--output"), save_encoder(tmp_path / ODD_NAME)
    for _ in range(2):  # the second replaces what the first wrote
        python(
            "-m",
            "stillshape",
            "export",
            wine.windows_path(tiny("llama").folder),
            "out",
            "--precision",
            "int4",
            "--max-kl",
            "99",
        )
        python("-m", "stillshape", "generate", "out", *table, "out.jsonl", "--max-new-tokens", "2")
        python("-m", "stillshape", "embed", embedder.name, *table, "out.parquet")
    assert stillshape.verify(tmp_path / "out")["ok"] and len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out", "out.jsonl", "out.parquet", ODD_NAME}
    assert "Removed" in python("-m", "stillshape", "cache", "clear", embedder.name)


def test_an_open_model_is_not_replaced_and_ctrl_c_ends_a_call(python, tiny):
    program = f"""
import signal, threading, stillshape
source = {wine.windows_path(tiny("llama").folder)!r}
pipe = stillshape.TextGenerationPipeline(stillshape.export(source, "out"))
try:
    stillshape.export(source, "out")
except stillshape.StillshapeError as error:
    print(error)
threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
try:
    while True:
        pipe("an old", num_tokens_to_generate=100)
except KeyboardInterrupt:
    print("then", len(pipe("an old", num_tokens_to_generate=3).generations[0].token_ids))
pipe.close()
stillshape.export(source, "out")
"""
    assert re.search(r"out is in use.*Nothing was changed.*\nthen 3", python("-c", program))


def test_what_needs_linux_says_so(python, tiny):
    model = wine.windows_path(tiny("llama").folder)
    assert "needs Linux" in python("-m", "stillshape", "serve", model, "--replicas", "2", fails=True)
    assert "Linux only" in python("-m", "stillshape", "generate", model, "a", "--engine", "deepsparse", fails=True)
