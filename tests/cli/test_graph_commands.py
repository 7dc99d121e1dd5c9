import json
import os
import shutil

import pytest

import stillshape
from tests.support.exports import CHECKOUT, KEPT, cases_of, open_pipeline, require_engine, run_python, run_stillshape


def test_rewrite_prints_each_pass_and_plain_onnxruntime_runs_the_result(tmp_path):
    sample, example = KEPT / "legacy-gpt2", CHECKOUT / "examples" / "plain_onnxruntime.py"
    done = run_stillshape(
        "rewrite", sample, tmp_path / "out", "--sequence-length", 40, "--chunk-length", 4, "--batch-size", 2
    )
    assert done.returncode == 0, done.stderr
    for words in "kept the with-past branch", "in place of 1 Range", "4 cache outputs", "self-check: chunks of 4":
        assert words in done.stdout

    assert len(example.read_text().splitlines()) <= 30 and "import stillshape" not in example.read_text()
    case = cases_of(sample)[1]
    expected = open_pipeline(tmp_path / "out").tokenizer.decode(case["prompt_ids"] + case["greedy_ids"][:20])
    printed = run_python(example, tmp_path / "out", case["prompt"], env=os.environ | {"PYTHONUTF8": "1"}).stdout
    assert printed.splitlines() == f"{expected}\n".splitlines()


def test_a_refusal_is_short_and_writes_nothing(tmp_path):
    done = run_stillshape("rewrite", KEPT / "current-mpt", tmp_path / "out", "--sequence-length", 40)
    assert done.returncode == 1 and "ALiBi" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "positions"),
    [
        ("current-llama", "position_ids"),
        ("legacy-gpt2", "the cache's length"),
        ("legacy-opt", "running count"),
        ("legacy427patched-codegen", "manual patch"),
        ("current-mpt", "ALiBi"),
    ],
)
def test_inspect_finds_where_positions_come_from(name, positions):
    report = json.loads(json.dumps(stillshape.inspect(KEPT / name)))
    assert positions in report["positions"]
    assert report["has_cache"] and "batch_size" in report["dynamic_dimensions"]
    assert report["merged"] == (name == "legacy-gpt2")
    assert report["next"].startswith("It cannot" if name == "current-mpt" else "stillshape rewrite")


def test_inspect_prints_a_file_and_a_portable_folder():
    printed = run_stillshape("inspect", KEPT / "current-llama" / "model.onnx").stdout
    assert "past_key_values.N.key" in printed and "stillshape rewrite" in printed
    report = json.loads(run_stillshape("inspect", KEPT.parent / "portable-format-1", "--json").stdout)
    assert (report["form"], report["dynamic_dimensions"], report["chunk_length"]) == ("portable", [], 8)


def test_verify_fails_for_another_model():
    same = run_stillshape("verify", KEPT.parent / "portable-format-1", "--reference", KEPT / "current-gemma")
    assert same.returncode == 0 and "24 of 24" in same.stdout
    other = run_stillshape("verify", KEPT / "legacy-opt", "--reference", KEPT / "current-gemma", "--json")
    assert other.returncode == 1 and json.loads(other.stdout)["ok"] is False


def test_engines_says_what_to_do_and_install_asks_first(tmp_path):
    missing = {"env": os.environ | {"STILLSHAPE_DEEPSPARSE": str(tmp_path / "home")}}
    lines = dict(line.split(maxsplit=1) for line in run_stillshape("engines", **missing).stdout.splitlines())
    assert lines["onnxruntime"].startswith("usable") and "engines install deepsparse" in lines["deepsparse"]
    for answer in "n\n", "":
        declined = run_stillshape("engines", "install", "deepsparse", input=answer, **missing)
        assert declined.returncode == 1 and "evaluation" in declined.stdout
    assert not list(tmp_path.iterdir())

    accepted = run_stillshape("engines", "install", require_engine("deepsparse"), "--yes")
    assert accepted.returncode == 0 and "evaluation" in accepted.stdout and "is ready" in accepted.stdout


def test_the_codegen_example_from_an_export_with_the_manual_patch(tmp_path):
    sample = KEPT / "legacy427patched-codegen"
    shutil.copytree(sample, tmp_path / "onnx")
    done = run_python(CHECKOUT / "examples/codegen/recipe.py", "--work", tmp_path, env=os.environ | {"PYTHONUTF8": "1"})
    assert done.returncode == 0, done.stderr
    case = cases_of(sample)[1]
    expected = open_pipeline(tmp_path / "static").tokenizer.decode(case["prompt_ids"] + case["greedy_ids"][:8])
    assert done.stdout.startswith(expected.rstrip("\ufffd"))
    assert done.stdout.count("def hello_world():") == 2
