"""The report's shape and arithmetic. Nothing here depends on how fast the machine is."""

import json
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

import stillshape
from stillshape.cli.benchmark import benchmark, describe
from stillshape.pipelines.commands.benchmark import Speed, plan_tokens, summarize
from stillshape.pipelines.engines import native
from stillshape.pipelines.results import Timings

REPORT = {
    "source": "some/model",
    "engine": "onnxruntime",
    "precision": "int8",
    "kernel": "avx2",
    "threads": 2,
    "load_seconds": 0.25,
    "prompt_tokens": 256,
    "new_tokens": 64,
    "rounds": 3,
    "first_token_seconds": 0.5,
    "prefill_tokens_per_second": 512.0,
    "decode_tokens_per_second": 75.0,
    "private_memory_bytes": 90e6,
    "weights_bytes": 400e6,
    "weights_bytes_per_token": 400e6,
    "bandwidth_bytes_per_second": 40e9,
    "bandwidth_share": 0.75,
}


def run(*words):
    app = typer.Typer()
    app.command()(benchmark)
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False).stdout


def test_the_json_report_is_complete_and_consistent(tiny, monkeypatch):
    monkeypatch.setattr(native, "read_bandwidth", lambda threads, total_bytes: 3e9 * threads)
    folder = tiny("llama").folder

    report = json.loads(run(folder, "--json", "--threads", 1, "--precision", "int4"))

    assert list(report) == list(REPORT)
    assert [report[key] for key in ("precision", "threads", "prompt_tokens", "new_tokens")] == ["int4", 1, 256, 64]
    assert report["load_seconds"] > 0
    assert report["prefill_tokens_per_second"] * report["first_token_seconds"] == pytest.approx(256)
    bytes_per_token = stillshape.inspect(folder, precision="int4")["weights_bytes_per_token"]
    assert report["bandwidth_share"] == pytest.approx(bytes_per_token * report["decode_tokens_per_second"] / 3e9)


def test_a_folder_with_a_short_sequence_gets_a_shorter_run(tiny, tmp_path):
    text = run(stillshape.export(tiny("gpt2").folder, tmp_path / "short", sequence_length=40))
    assert "after 32 prompt tokens" in text and "over 8 tokens" in text


def test_refusals_reach_the_user_from_either_process(tiny, tmp_path):
    with pytest.raises(stillshape.StillshapeError, match="num_threads"):
        run(tiny("gpt2").folder, "--threads", 0)
    with pytest.raises(stillshape.StillshapeError, match="too short"):
        run(stillshape.export(tiny("gpt2").folder, tmp_path / "short", sequence_length=2))


def test_the_first_token_counts_as_prefill_and_one_slow_round_is_ignored():
    rounds = [Timings(200, 0, 0.5, 2.0), Timings(200, 0, 9.0, 30.0), Timings(200, 0, 0.4, 1.0)]
    assert summarize(rounds, new_tokens=41) == Speed(200, 41, 3, 0.5, 400.0, 20.0)


def test_the_planned_tokens_fit_any_length():
    for length in range(3, 400):
        prompt, new = plan_tokens(SimpleNamespace(sequence_length=None, max_positions=length))
        assert prompt >= 1 and new >= 2 and prompt + new == min(length, 320)


def test_the_text_report_gives_each_figure_and_leaves_out_unknown_ones():
    for figure in "0.25 s", "500 ms", "512.0 tokens/s", "75.0 tokens/s", "90.0 MB private", "40.0 GB/s", "75%":
        assert figure in describe(REPORT)
    unknown = dict.fromkeys(["kernel", "private_memory_bytes", "weights_bytes", "bandwidth_share"])
    text = describe(REPORT | unknown)
    assert "None" not in text and "%" not in text and "not known" in text
