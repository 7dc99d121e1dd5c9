import importlib.util
import re
import shlex
from pathlib import Path

import psutil
import pytest

from benchmarks import chart, compare, figures, report
from benchmarks.cache import BenchmarkError
from benchmarks.contender import Contender
from benchmarks.scenarios import headline


def row(label, prefill, decode):
    sizes = {"bytes": 2e8, "bytes_per_token": 1.9e8}
    return {
        "label": label,
        "runtime": label.split(",")[0],
        "version": "1",
        "prefill": prefill,
        "decode": decode,
    } | sizes


ROWS = [
    row("Stillshape", [330, 330, 330], [80, 160, 170]),
    row("peer, good at decode", [100, 100, 100], [50, 100, 80]),
    row("peer, good at prefill", [300, 300, 300], [20, 20, 20]),
]
MACHINE = {"cpu": "Some CPU", "threads": 2, "rounds": 3}
RACE = MACHINE | {
    "workload": {"prompt_tokens": 256, "new_tokens": 64, "requests": 1},
    "bandwidths": [20e9, 40e9, 60e9],
    "cache_bytes": 5e7,
    "rows": ROWS,
}


def test_each_speed_is_held_against_its_own_fastest_peer_round_by_round():
    text = report.section("runtimes", {"int8": RACE})
    assert "| 330 (330 to 330), **1.10 x** | 160.0 (80.0 to 170.0), **1.60 x** |" in text
    assert "reads weights at 76% of the measured 40.0 GB/s" in text and "Some CPU" in text


def test_a_peers_setting_that_is_best_at_nothing_is_left_out():
    others = [row("peer, poor", [9, 9, 9], [9, 9, 9]), row("Stillshape, slower", [9, 9, 9], [9, 9, 9])]
    text = report.section("runtimes", {"int8": RACE | {"rows": ROWS + others}})
    assert "poor" not in text and all(label in text for label in ("good at decode", "good at prefill", "slower"))


def test_the_headline_shows_each_runtime_at_its_best(tmp_path):
    results = {"Q4_K_M": MACHINE | {"races": {"short": RACE}}}
    assert "| peer | 190 + 50 MB | 300 (300 to 300) | 80.0 (50.0 to 100.0) |" in report.section("headline", results)
    chart.draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_flash_attention_reaches_the_long_prompt_even_if_it_lost_the_short_one():
    speeds = {"flash": (True, 1), "plain": (False, 3), "slow": (False, 2)}
    contenders = [
        Contender("peer", name, Path(), "", Path(), Path(), {"flash_attention": flash})
        for name, (flash, _) in speeds.items()
    ]
    rows = [row(f"peer {name}", [speed], [speed]) for name, (_, speed) in speeds.items()]
    assert [each.variant for each in headline.finalists(contenders, rows)] == ["flash", "plain"]


def test_the_busy_process_ends_with_its_case():
    before = set(psutil.Process().children())
    with headline.busy_core():
        (child,) = set(psutil.Process().children()) - before
    assert not child.is_running()


def marked(command, text):
    return f"{figures.BEGIN.format(command)}\n\n{text}\n\n{figures.END}\n"


def test_a_command_replaces_only_its_own_table_and_only_if_it_works(tmp_path):
    page, works, fails = tmp_path / "page.md", "python -m benchmarks.scaling", "python -m benchmarks.compare absent"
    page.write_text(f"before\n{marked(works, 'stale')}between\n{marked(fails, 'kept')}")
    assert [figures.measure(*each, fork=None) for each in figures.commands(tmp_path)] == [True, False]
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith(f"between\n{marked(fails, 'kept')}")
    assert "| One layer |" in text and "stale" not in text


def test_a_lost_mark_does_not_cost_the_next_table(tmp_path):
    (page := tmp_path / "page.md").write_text(figures.BEGIN.format("a") + marked("python -m benchmarks.b", "kept"))
    with pytest.raises(BenchmarkError, match="lost the marks"):
        figures.replace_results(page, "a", "new")


@pytest.mark.parametrize("command", [command for _, command in figures.commands()])
def test_the_manual_names_commands_that_exist(command, monkeypatch):
    _, _, module, *words = shlex.split(command)
    assert importlib.util.find_spec(module)
    if module == "benchmarks.compare":
        monkeypatch.setattr(compare, "_build", str)
        assert compare.parse(words).steps
    elif flags := re.findall(r" (--[\w-]+)", command):
        sources = (Path(importlib.util.find_spec(each).origin) for each in (module, "benchmarks.gguf_files"))
        text = "".join(path.read_text() for path in sources)
        assert all(f'"{flag}"' in text for flag in flags)
