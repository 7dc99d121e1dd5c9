import json

import pytest

from benchmarks import report
from benchmarks.cache import BenchmarkError
from benchmarks.scenarios import SCENARIOS

BEGIN = report.BEGIN.format("make bench ARGS=report")


def row(runtime, prefill, decode):
    return {"label": runtime, "runtime": runtime, "version": "1", "bytes": 2e8, "prefill": prefill, "decode": decode}


HEADLINE = {
    "cpu": "Some CPU",
    "threads": 2,
    "rounds": 3,
    "workload": {"prompt_tokens": 256, "new_tokens": 64, "requests": 1},
    "bandwidths": [20e9, 40e9, 60e9],
    "weights_bytes_per_token": 2e8,
    "rows": [
        row("Stillshape", [330, 330, 330], [80, 160, 170]),
        row("good at decode", [100, 100, 100], [50, 100, 80]),
        row("good at prefill", [300, 300, 300], [20, 20, 20]),
    ],
}


def test_each_speed_is_held_against_its_own_fastest_peer_round_by_round():
    text = report.section("headline", {"int8": HEADLINE})
    assert "| int8 decode against good at decode | 1.60 x |\n| int8 prefill against good at prefill | 1.10 x |" in text
    assert "reads weights at 80% of the measured 40.0 GB/s" in text


def test_the_report_replaces_only_its_own_part_of_the_page(tmp_path):
    (tmp_path / "headline-int8.json").write_text(json.dumps(HEADLINE))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{BEGIN}\nstale\n{report.END}\nafter\n")

    report.write(tmp_path, page)
    text = page.read_text()
    report.write(tmp_path, page)

    assert page.read_text() == text
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "Some CPU" in text and "Not in this run: `quality`" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_results_from_different_machines_are_not_mixed(tmp_path):
    (tmp_path / "headline-int8.json").write_text(json.dumps(HEADLINE))
    (tmp_path / "headline-int4.json").write_text(json.dumps(HEADLINE | {"threads": 4}))
    with pytest.raises(BenchmarkError, match="mix"):
        report.write(tmp_path, tmp_path / "page.md")


def test_the_manual_has_a_place_for_every_scenario():
    assert list(report.TITLES) == list(SCENARIOS)
    assert report.END in report.PAGE.read_text(encoding="utf-8").partition(BEGIN)[2]
