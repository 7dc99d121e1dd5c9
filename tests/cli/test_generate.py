"""generate, chat, export and inspect, as processes."""

import json
import os
import re
import shutil
import subprocess
import sys

import onnx
import onnx_graphsurgeon as gs
import pytest
from typer.testing import CliRunner

import stillshape
from stillshape import cache
from stillshape.cli import build_app
from tests.support.exports import run_stillshape

PROMPT = "an old 🦉\non two lines"
SHORT = "--max-new-tokens", 12


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("cli") / "model"
    assert run_stillshape("export", tiny("llama").folder, out, "--precision", "int4").stdout.startswith("Wrote")
    return out


@pytest.fixture(scope="module")
def pipe(folder):
    return stillshape.TextGenerationPipeline(folder, max_new_tokens=12)


def generated_ids(*arguments, **options):
    done = run_stillshape("generate", *arguments, *SHORT, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["token_ids"]


@pytest.mark.parametrize(
    "locale", [{}, {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}], ids=["usual", "C"]
)
def test_the_text_goes_to_stdout_and_the_figures_to_stderr(folder, pipe, locale):
    command = [sys.executable, "-m", "stillshape", "generate", folder, PROMPT, "--max-new-tokens=12", "--stats"]
    done = subprocess.run(command, capture_output=True, env=os.environ | locale)
    assert done.stdout.decode() == pipe(PROMPT).generations[0].text + "\n"
    assert re.search(rb"load [\d.]+ s, prompt \d+ tokens at [\d.]+ tokens/s, generation 12 tokens at", done.stderr)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", ""), ("utf-8-sig", "\n"), ("utf-16", "\n\n  \n")])
def test_prompt_files_as_people_save_them(folder, pipe, tmp_path, encoding, ending):
    file, expected = tmp_path / "prompt.txt", pipe(PROMPT).generations[0].token_ids
    file.write_text(PROMPT + ending, encoding, newline="\r\n")
    assert generated_ids(folder, "--prompt-file", file) == expected
    with file.open() as given:
        assert generated_ids(folder, stdin=given) == expected


def test_sampling_flags_are_the_librarys_options(folder, pipe):
    expected = pipe("a", deterministic=False, sampling_temperature=1.5, top_k=9, seed=4).generations[0].token_ids
    assert generated_ids(folder, "a", "--temperature", 1.5, "--top-k", 9, "--seed", 4) == expected


def test_chat_keeps_its_history_until_it_is_reset(folder, pipe):
    def reply(*turns):
        roles = ["user", "assistant"] * 2
        return pipe.chat([{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]).generations[0].text

    command = [sys.executable, "-m", "stillshape", "chat", folder, "--max-new-tokens=12"]
    done = subprocess.run(command, input=b"one\ntwo\n/reset\ntwo\n/exit\nnever\n", capture_output=True)
    assert done.stdout.decode() == "\n".join([reply("one"), reply("one", reply("one"), "two"), reply("two"), ""])


def test_a_closed_pipe_ends_quietly(folder):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "stillshape", "generate", folder, "a"], stdout=writing, stderr=-1)
    os.close(writing)
    assert done.stderr == b""


def test_inspect(folder):
    report = json.loads(run_stillshape("inspect", folder, "--sequence-length", 64, "--slots", 3, "--json").stdout)
    assert report["weights_bytes"] == (folder / "weights.bin").stat().st_size
    assert report["memory_bytes"] == report["weights_bytes"] + report["cache_bytes"]
    blocks = 2 * 7  # in each of 2 layers, 2 heads of 3 * 64 positions of 72 bytes
    assert {"name": "cache", "dtype": "uint8", "shape": [blocks, 4096]} in report["inputs"]
    assert re.search(
        rf"precision +int4\n.*kernel +{report['kernel']}\n", run_stillshape("inspect", folder).stdout, re.S
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt is empty"),
        (["a " * 400], "sequence_length is 320"),
        (["a", "--top-p", "0.5"], "--temperature"),
        (["a", "--precision", "int8"], "was exported as int4"),
        (["--prompt-file", "absent.txt"], "Cannot read absent.txt"),
    ],
)
def test_a_refusal_is_one_line(folder, arguments, message):
    done = run_stillshape("generate", folder, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("length", "remedy"), [(200, "allows up to 320.*--sequence-length"), (400, "no more than 320")]
)
def test_a_long_prompt_is_told_what_the_model_allows(folder, length, remedy):
    assert re.search(remedy, run_stillshape("generate", folder, "x" * length, "--sequence-length", 64).stderr)


def test_chat_asks_through_the_template_and_an_empty_answer_suggests_it(tiny, tmp_path, pipe, folder):
    assert (
        generated_ids(folder, "a", "--chat") == pipe.chat([{"role": "user", "content": "a"}]).generations[0].token_ids
    )
    silent = shutil.copytree(tiny("llama").folder, tmp_path / "silent")
    (silent / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(301))}))
    assert "at once, with nothing added. This is a chat model: --chat" in run_stillshape("generate", silent, "a").stderr


def test_chat_goes_on_when_the_sequence_is_full_and_keeps_commands_from_the_model(folder):
    lines = ["/help", "/nonsense", *["/one/ more message"] * 9]
    done = run_stillshape("chat", folder, *SHORT, "--sequence-length", 128, "--stats", input="\n".join(lines))
    assert done.returncode == 0 and done.stderr.count("generation 12 tokens") == 9
    assert done.stderr.count("/reset starts again") == 2 and "no longer sees its first" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("command", [["generate", "a"], ["inspect"]], ids=lambda command: command[0])
def test_a_full_device_is_one_line(folder, command):
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "stillshape", command[0], folder, *command[1:]]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: Cannot write the output: No space left on device.\n")


def test_every_command_has_short_help_and_those_that_compute_take_threads():
    for name in "generate", "chat", "export", "rewrite", "verify", "benchmark", "serve", "cache clear", "":
        result = CliRunner().invoke(build_app(), [*name.split(), "-h"], env={"COLUMNS": "200"})
        assert result.exit_code == 0 and ("threads" in result.output) == (name not in ("cache clear", ""))


def test_the_cache_gives_up_one_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    for name, precision in ("tiny", "int8"), ("tiny", "int4"), ("tiny-int8", "int8"):
        stillshape.inspect(
            shutil.copytree(tiny("llama").folder, tmp_path / name, dirs_exist_ok=True), precision=precision
        )
    assert "holds nothing of 'tin'" in run_stillshape("cache", "clear", "tin").stderr
    assert run_stillshape("cache", "clear", tmp_path / "tiny").returncode == 0
    (left,) = cache.entries()
    assert left.name.startswith("tiny-int8-int8")
    assert run_stillshape("cache", "clear", left.name).returncode == 0 and not cache.entries()


def test_inspect_writes_a_named_node_for_each_step(folder, tmp_path):
    out = tmp_path / "steps.onnx"
    assert run_stillshape("inspect", folder, "--graph", out).returncode == 0
    onnx.checker.check_model(out)
    nodes = {node.name: node for node in gs.import_onnx(onnx.load(out)).toposort().nodes}
    attention = nodes["layers.1.attention"]
    assert (attention.op, attention.attrs["kv_heads"], attention.i().name) == ("Attention", 2, "layers.1.qkv")
    assert {"layers.0.gate.weight", "layers.0.mlp_norm.weight"} < {each.name for each in nodes["layers.0.up"].inputs}
    assert nodes["head"].outputs[0].name == "logits"
    assert "inside the model's folder" in run_stillshape("inspect", folder, "--graph", folder / "model.onnx").stderr
