import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import stillshape
from stillshape import StillshapeError, cache
from stillshape.folder import open_folder
from stillshape.graph_tools.onnx_files.reading import stored_at
from stillshape.pipelines.engines import deepsparse, deepsparse_install, open_engine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment
from tests.support.exports import ENGINES, KEPT, cases_of, copy_sample, open_pipeline, require_engine, run_python

SAMPLE = KEPT / "legacy-gpt2"


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """It has one graph to compile, which keeps DeepSparse's tests short."""
    return stillshape.rewrite(SAMPLE, tmp_path_factory.mktemp("single") / "model", 48, chunk_length=1)


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    return stillshape.rewrite(SAMPLE, tmp_path_factory.mktemp("batched") / "model", 48, chunk_length=8, batch_size=2)


def workers(parent=None):
    children = (path.read_text().split() for path in Path(f"/proc/{parent or os.getpid()}/task").glob("*/children"))
    return [
        int(pid)
        for pids in children
        for pid in pids
        if b"deepsparse_worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("name", ENGINES)
def test_any_way_of_cutting_sequences_gives_the_same_logits(name, batched, single):
    """Random segments for three slots, with tokens taken back and prefixes copied."""
    oracle, random = open_pipeline(single), np.random.default_rng(0)
    engine = open_engine(require_engine(name), open_folder(batched), EngineSettings(45, 1, slots=3))
    held = [[], [], []]
    for _ in range(40):
        if random.random() < 0.2:
            source, target = random.permutation(3)[:2]
            held[target] = held[source][: random.integers(len(held[source]) + 1)]
            engine.copy_prefix(source, target, len(held[target]))
        segments = []
        for slot in random.permutation(3)[: random.integers(1, 4)]:
            start = (
                len(held[slot])
                if len(held[slot]) < 45 and random.random() < 0.8
                else random.integers(len(held[slot]) or 1)
            )
            ids = random.integers(320, size=min(random.choice([1, 1, 2, 5, 8, 19]), 45 - start)).tolist()
            held[slot] = held[slot][:start] + ids
            segments.append(Segment(slot, start, ids, random.integers(len(ids) + 1)))
        expected = [oracle.logits(held[one.slot])[len(held[one.slot]) - one.logit_rows :] for one in segments]
        np.testing.assert_allclose(engine.step(segments), np.concatenate(expected), atol=1e-4)
    engine.close()


@pytest.mark.parametrize("engine", ENGINES)
def test_generation_options_work_on_every_engine(engine, single):
    case = cases_of(SAMPLE)[1]
    sampling = {"deterministic": False, "sampling_temperature": 0.9, "top_k": 20, "seed": 3, "repetition_penalty": 1.2}
    expected = open_pipeline(single)(case["prompt"], num_tokens_to_generate=9, **sampling).generations[0]
    with open_pipeline(single, engine) as pipe:
        streamed = list(pipe.stream(case["prompt"], num_tokens_to_generate=9, logprobs=2, **sampling))
        assert [token.token_id for token in streamed] == list(expected.token_ids)
        for _ in range(2):
            result = pipe(case["prompt"], max_new_tokens=24, speculate=True, reuse_prefix=True).generations[0]
            assert list(result.token_ids) == case["greedy_ids"]
        assert result.timings.cached_tokens
        assert pipe(case["prompt"]).generations[0].finish_reason == "capacity"


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        ("onnxruntime", {"providers": ["MadeUpExecutionProvider"]}, "CPUExecutionProvider"),
        ("onnxruntime", {"providers": []}, "must be a list"),
        ("onnxruntime", {"device": "CPU"}, "providers"),
        ("openvino", {"device": "TPU"}, "Unknown OpenVINO device"),
        ("openvino", {"compiled_cache": "yes"}, "True or False"),
        ("deepsparse", {"device": "CPU"}, "engine option"),
    ],
)
def test_bad_engine_options_are_refused(engine, options, cause, single):
    with pytest.raises(StillshapeError, match=cause):
        open_pipeline(single, engine, engine_options=options)


def test_execution_providers_are_passed_on(single, monkeypatch):
    import onnxruntime

    chosen, seen, real = (
        [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})],
        [],
        onnxruntime.InferenceSession,
    )
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *given, **named: seen.append(given[2]) or real(*given, **named)
    )
    assert open_pipeline(single, engine_options={"providers": chosen}).logits([1]).shape == (1, 320)
    assert seen == [chosen]


def test_a_fused_folder_names_the_engine_that_runs_it(tiny, tmp_path):
    out = stillshape.export(tiny("gpt2").folder, tmp_path / "out")
    with pytest.raises(StillshapeError, match='engine_type="onnxruntime"'):
        open_pipeline(out, "openvino")


def test_slots_that_cannot_fit_are_refused(single):
    with pytest.raises(StillshapeError, match="does not fit in memory"):
        open_pipeline(single, slots=10**9)


def test_openvino_keeps_compiled_models_and_never_confuses_them(single, tmp_path, monkeypatch):
    import shutil

    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(single, tmp_path / "model")

    def run(**options):
        return open_pipeline(folder, "openvino", engine_options={"device": "CPU", **options}).logits([1, 2])

    def blobs():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.blob")}

    expected = run(compiled_cache=False)
    assert not blobs()
    run()
    first = blobs()
    np.testing.assert_allclose(run(), expected, atol=1e-5)
    assert first and blobs() == first
    tensors = onnx.load(folder / "decode.onnx", load_external_data=False).graph.initializer
    _, offset, length = stored_at(next(tensor for tensor in tensors if "c_fc.weight" in tensor.name))
    weights = np.memmap(folder / "weights.bin", np.float32, "r+", offset, length // 4)
    weights *= 0.5
    weights.flush()
    np.testing.assert_allclose(run(), open_pipeline(folder).logits([1, 2]), atol=1e-4)
    assert not np.allclose(run(), expected, atol=0.01)
    cache.clear()
    assert not blobs()


def test_openvino_s_telemetry_is_never_loaded(single):
    code = (
        "import sys, stillshape\n"
        "stillshape.TextGenerationPipeline(sys.argv[1], 'openvino')([[1]], max_new_tokens=1)\n"
        "print([name for name in sys.modules if 'telemetry' in name])"
    )
    assert run_python("-c", code, single).stdout == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "fate"), [(signal.SIGKILL, "worker was killed"), (signal.SIGABRT, "engine crashed")]
)
def test_a_dead_worker_is_reported(single, number, fate):
    pipe = open_pipeline(single, "deepsparse")
    (pid,) = workers()
    assert b"NM_DISABLE_ANALYTICS=1\0" in Path(f"/proc/{pid}/environ").read_bytes()
    os.kill(pid, number)
    for _ in range(2):
        with pytest.raises(StillshapeError, match=f"DeepSparse {fate}"):
            pipe("def", max_new_tokens=2)
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.slow
def test_the_worker_survives_ctrl_c_and_fork_and_ends_with_its_pipeline(single):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    pipe, case = open_pipeline(single, "deepsparse"), cases_of(SAMPLE)[0]
    (pid,) = workers()

    def is_right():
        return list(pipe(case["prompt"], max_new_tokens=24).generations[0].token_ids) == case["greedy_ids"]

    os.kill(pid, signal.SIGSTOP)  # so that the interrupt comes between a request and its reply
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        pipe("the cat", max_new_tokens=5)
    signal.signal(signal.SIGALRM, previous)
    os.kill(pid, signal.SIGCONT)
    assert is_right()

    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(not is_right())
            pipe.close()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert is_right()

    pipe = None
    gc.collect()
    assert not workers()
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.slow
def test_the_worker_ends_when_its_parent_is_killed(single):
    require_engine("deepsparse")
    code = (
        "import sys, stillshape; pipe = stillshape.TextGenerationPipeline(sys.argv[1], 'deepsparse'); print(); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", code, single], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (pid,) = workers(parent.pid)
        parent.kill()
    for _ in range(600):
        if is_running(pid):
            time.sleep(0.1)
    assert not is_running(pid)


@pytest.mark.slow
def test_a_graph_that_makes_deepsparse_exit_is_reported(tmp_path, monkeypatch):
    from stillshape.graph_tools.foreign import rewriting

    monkeypatch.setattr(rewriting, "PASSES", [one for one in rewriting.PASSES if "outer" not in one.__name__])
    out = stillshape.rewrite(KEPT / "current-llama", tmp_path / "out", 16)
    with pytest.raises(StillshapeError, match=r"engine crashed.*compile the graph"):
        open_pipeline(out, "deepsparse")
    assert not workers()


@pytest.mark.slow
def test_a_graph_that_deepsparse_barely_optimizes_draws_a_warning(single, monkeypatch, capsys):
    monkeypatch.setattr(deepsparse, "_WELL_OPTIMIZED", 1.01)
    open_pipeline(single, "deepsparse").close()
    assert "warning: DeepSparse optimizes only" in capsys.readouterr().err


def test_an_opset_too_new_for_deepsparse_is_refused(tmp_path):
    path = copy_sample("current-llama", tmp_path / "export") / "model.onnx"
    model = onnx.load(path)
    model.opset_import[0].version, model.ir_version = 19, 9
    onnx.save(model, path)
    with pytest.raises(StillshapeError, match="opset 19"):
        open_pipeline(path.parent, "deepsparse")


def test_a_missing_deepsparse_is_refused_before_converting(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_DEEPSPARSE", str(tmp_path / "none"))
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(StillshapeError, match="stillshape engines install deepsparse"):
        stillshape.TextGenerationPipeline(tiny("gpt2").folder, "deepsparse")
    assert not list(tmp_path.iterdir())


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_the_installer_finds_an_old_enough_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", script(tmp_path / "python3", "echo 3.13"))
    with pytest.raises(StillshapeError, match="--python"):
        deepsparse_install.find_python()
    managed = script(tmp_path / "managed", "echo 3.11")
    script(
        tmp_path / "uv", f'[ "$2" = install ] && : > {tmp_path}/fetched; [ -e {tmp_path}/fetched ] && echo {managed}'
    )
    assert deepsparse_install.find_python() == managed
    on_path = script(tmp_path / "python3.10", "echo 3.10")
    assert deepsparse_install.find_python() == on_path


def test_a_failed_install_leaves_nothing_and_destroys_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STILLSHAPE_DEEPSPARSE", str(home := tmp_path / "home"))
    with pytest.raises(StillshapeError, match=r"is Python 3\.13"):
        deepsparse_install.install(script(tmp_path / "new", "echo 3.13"))
    broken = script(tmp_path / "broken", '[ "$1" = -c ] && echo 3.11 && exit; echo no ensurepip >&2; exit 1')
    with pytest.raises(StillshapeError, match="virtual environment: no ensurepip"):
        deepsparse_install.install(broken)
    assert not home.exists()
    home.mkdir()
    (home / "thesis.txt").touch()
    with pytest.raises(StillshapeError, match="did not write"):
        deepsparse_install.install(broken)
    assert (home / "thesis.txt").exists()


@pytest.mark.parametrize("output", ["present.0.key", "present.1.value", "logits"])
def test_a_runtime_that_compiles_one_graph_wrongly_is_refused(tiny, monkeypatch, output):
    from stillshape.pipelines.engines.openvino import OpenVinoRuntime

    bind = OpenVinoRuntime.bind

    def bind_wrongly(runtime, lengths):
        buffers, run = binding = bind(runtime, lengths)

        def run_and_shuffle():
            run()
            buffers[output][:] = np.roll(buffers[output], 1, -1)

        return binding._replace(run=run_and_shuffle) if lengths.tokens > 1 else binding

    monkeypatch.setattr(OpenVinoRuntime, "bind", bind_wrongly)
    with pytest.raises(StillshapeError, match="compiles this graph wrongly"):
        open_pipeline(tiny("llama").folder, "openvino", 32)
