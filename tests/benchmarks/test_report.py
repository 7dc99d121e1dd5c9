import json

import pytest

from benchmarks import report, targets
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


@pytest.mark.parametrize(("precision", "decode_met"), [("int8", True), ("int4", False)])
def test_each_speed_is_held_against_its_own_fastest_peer_round_by_round(precision, decode_met):
    found = [(check.what, check.value, check.met) for check in targets.checks("headline", precision, HEADLINE)]
    assert found == [
        ("decode against good at decode", pytest.approx(1.6), decode_met),
        ("prefill against good at prefill", pytest.approx(1.1), False),
        ("decode, share of memory bandwidth", pytest.approx(0.8), True),
    ]


@pytest.mark.parametrize(
    ("rival_decode", "expected"),
    [([50, 100, 80], [(1.5, True), (1.2, False)]), ([80, 160, 170], [(1.5, False), (1.2, False), (0.85, False)])],
)
def test_vnni_has_its_own_targets_and_asks_for_bandwidth_only_without_a_lead(rival_decode, expected):
    rows = [HEADLINE["rows"][0], row("rival", [300, 300, 300], rival_decode)]
    found = targets.checks("headline", "int4", HEADLINE | {"cpu": "Some CPU (avx2, avx512_vnni)", "rows": rows})
    assert [(check.target, check.met) for check in found] == expected


def test_drafts_are_judged_by_one_greedy_client_and_by_their_worst_case():
    speeds = [(20, 19), (15, 14), (11, 9), (10, 10)]
    rows = [{"off": [10], "whole off": [10], "on": [on], "whole on": [whole]} for on, whole in speeds]
    found = targets.checks("drafts", "int8", {"rows": rows})
    assert [(check.value, check.met) for check in found] == [(2, True), (0.9, False)]


def test_limits_are_missed_from_above():
    result = {"rows": [{"kl": 0.13, "bytes": 228e6}]}
    assert [check.met for check in targets.checks("quality", "int4", result)] == [False, True]


def test_the_report_replaces_only_its_own_part_of_the_page(tmp_path, capsys):
    (tmp_path / "headline-int8.json").write_text(json.dumps(HEADLINE))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{BEGIN}\nstale\n{report.END}\nafter\n")

    report.write(tmp_path, page)
    text = page.read_text()
    report.write(tmp_path, page)

    assert page.read_text() == text
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| int8 prefill against good at prefill | 1.10 x |\n" in text and "missed" not in text
    assert (
        "missed: int8 prefill against good at prefill is 1.10 x, against a target of 1.20 x" in capsys.readouterr().err
    )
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
