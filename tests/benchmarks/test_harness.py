"""The arithmetic and the plumbing of the comparison, with a stand-in runtime whose timings are fixed."""

import sys
from pathlib import Path

import pytest

from benchmarks import compare, ours, scaling, tuning
from benchmarks.cache import BenchmarkError, built
from benchmarks.contender import WORKERS, Contender
from benchmarks.models import Checkpoint
from benchmarks.peers import llama_cpp
from benchmarks.timing import Workload, race

STAND_IN = """
from protocol import serve

class StandIn:
    version = "1.0"

    def __init__(self, model, threads, sequence_length, slots, name, seconds=1.0, short_by=0, crash=False):
        self.__dict__.update(locals())

    def generate(self, prompts, new_tokens):
        print("noise on standard output")
        if self.crash:
            raise RuntimeError("out of cheese")
        with open(self.model, "a") as log:
            print(self.name, hash(str(prompts)), file=log)
        token_ids = [[0] * (new_tokens - self.short_by)] * len(prompts)
        return {"prompt_seconds": self.seconds, "generation_seconds": 2 * self.seconds, "token_ids": token_ids}

serve(StandIn)
"""


@pytest.fixture
def stand_in(tmp_path):
    script, log = tmp_path / "stand_in.py", tmp_path / "log"
    script.write_text(STAND_IN)
    environment = {"PYTHONPATH": str(WORKERS), "PYTHONHASHSEED": "0"}

    def make(name, **settings):
        settings["name"] = name
        return Contender(name, "int8", Path(sys.executable), str(script), log, script, settings, environment)

    return make


def test_rounds_interleave_on_the_same_tokens(stand_in):
    first, second = stand_in("a"), stand_in("b", seconds=4.0)

    rows = race([first, second], Workload(prompt_tokens=100, new_tokens=11, requests=2), threads=1, rounds=2)

    assert [(row["prefill"], row["decode"]) for row in rows] == [([200, 200], [10, 10]), ([50, 50], [2.5, 2.5])]
    names, prompts = zip(*(line.split() for line in first.model.read_text().splitlines()[1::2]), strict=True)
    assert names == ("a", "b", "b", "a")
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]


@pytest.mark.parametrize(("fault", "message"), [({"short_by": 1}, r"wrote \[3\] tokens"), ({"crash": True}, "cheese")])
def test_a_runtime_that_stops_early_or_dies_is_an_error(stand_in, fault, message):
    with pytest.raises(BenchmarkError, match=message):
        race([stand_in("a", **fault)], Workload(8, 4), threads=1, rounds=1)


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ({"a": (100, 50), "b": (90, 40)}, {"a"}),
        ({"a": (100, 40), "b": (90, 50), "c": (95, 45)}, {"a", "b"}),
        ({"a": (100, 40), "b": (99, 50)}, {"b"}),
    ],
)
def test_tuning_keeps_the_best_at_each_speed(speeds, expected):
    rows = [{"label": label, "prefill": [prefill], "decode": [decode]} for label, (prefill, decode) in speeds.items()]
    assert tuning.winners(rows) == expected


def test_an_interrupted_build_is_done_again_and_a_finished_one_is_not(tmp_path):
    def interrupted(target):
        target.write_text("half")
        raise KeyboardInterrupt

    path = tmp_path / "model"
    with pytest.raises(KeyboardInterrupt):
        built(path, interrupted)
    assert not path.exists()
    built(path, lambda target: target.write_text("whole"))
    assert built(path, interrupted).read_text() == "whole"


@pytest.mark.parametrize(
    "argv",
    [
        ["headlines"],
        ["--peers", "llama"],
        ["--rounds", "0"],
        ["--precision", "int7"],
        ["--llama-cpp", "absent"],
        ["--baseline", "absent"],
    ],
)
def test_a_bad_argument_is_named(argv, capsys):
    with pytest.raises(SystemExit):
        compare.parse(argv)
    assert repr(argv[-1]) in capsys.readouterr().err


def test_a_full_run_says_what_it_skips(tmp_path, capsys):
    steps = compare.parse(["--text", str(tmp_path / "absent")]).steps
    assert steps[0] == "headline"
    assert "quality" not in steps
    assert "skipping quality" in capsys.readouterr().err


BATCHED_BENCH = """#!/bin/sh
echo "$@" >> "$0.arguments"
touch llama.log
echo '|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |'
echo '|   100 |     10 |    1 |    110 |    9.000 |    11.11 |    9.000 |     1.11 |   18.000 |     6.11 |'
echo '|   100 |     10 |    1 |    110 |    0.500 |   200.00 |    2.000 |     5.00 |    2.500 |    44.00 |' >&2
"""


@pytest.mark.parametrize("given", ["", "build", "build/bin/llama-batched-bench"])
def test_another_build_of_llama_cpp_is_raced_with_its_flags(tmp_path, monkeypatch, given):
    program = tmp_path / "a fork" / "build" / "bin" / "llama-batched-bench"
    program.parent.mkdir(parents=True)
    program.write_text(BATCHED_BENCH)
    program.chmod(0o755)
    (model := tmp_path / "Q4_0.gguf").touch()
    monkeypatch.setattr(llama_cpp, "gguf", lambda source, precision: model)
    monkeypatch.chdir(tmp_path)
    arguments = compare.parse(["--llama-cpp", f"'{tmp_path / 'a fork' / given}' -rtr"])

    (row,) = race(llama_cpp.other_builds(arguments.llama_cpp, None, "int4"), Workload(100, 11), threads=3, rounds=1)

    assert (row["label"], row["prefill"], row["decode"]) == ("a fork Q4_0 -rtr", [200], [5])
    asked = Path(f"{program}.arguments").read_text().splitlines()[-1]
    assert asked == f"-rtr -m {model} -t 3 -tb 3 -c 256 -npp 8,100 -ntg 10 -npl 1"
    assert not Path("llama.log").exists()


def test_a_baseline_runs_the_folder_that_it_converts_itself(tmp_path):
    """An older release refuses a newer format."""
    folder = tmp_path / "a model in int4"
    folder.mkdir()
    (folder / "weights.bin").write_bytes(b"codes")
    (tmp_path / "stillshape.py").write_text(
        f"def inspect(model, precision, slots): return {{'path': f'{tmp_path}/{{model}} in {{precision}}'}}"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" -S "$@"')
    python.chmod(0o755)

    baseline = ours.baseline(python, Checkpoint("a model", tmp_path), "int4")

    assert (baseline.label, baseline.python, baseline.model) == ("Baseline int4", python, folder)


@pytest.mark.parametrize("model", scaling.MODELS)
@pytest.mark.parametrize("step", scaling.STEPS)
@pytest.mark.parametrize("threads", scaling.THREADS)
def test_many_threads_all_get_work(model, step, threads):
    layer = list(scaling.stages(scaling.MODELS[model], *scaling.STEPS[step], threads))
    assert 0.75 * threads < scaling.speed_up(layer, threads) <= threads
