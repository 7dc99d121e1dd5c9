"""Interruptions, threads, forks and long lives."""

import gc
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.exports import CHECKOUT, run_python
from tests.support.tiny import random_ids

PROMPTS = [random_ids(40) + random_ids(count, count) for count in range(12)]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return stillshape.export(tiny("llama").folder, tmp_path_factory.mktemp("days") / "model")


@pytest.fixture(scope="module")
def expected(folder):
    pipe = TextGenerationPipeline(folder, slots=1, speculate=False, reuse_prefix=False)
    return pipe(PROMPTS, num_tokens_to_generate=24).sequences


def open_pipeline(folder, slots=2):
    return TextGenerationPipeline(folder, num_threads=2, slots=slots, num_tokens_to_generate=24)


def test_ctrl_c_at_any_line_leaves_a_sound_pipeline(folder, expected):
    pipe, interrupted = open_pipeline(folder), 0
    for lines in range(1, 4000, 29):
        countdown = iter(range(lines))

        def interrupt(frame, event, _, countdown=countdown):
            # A real signal cannot land between a `with` block's last line and its exit, but a trace function can.
            counts = event == "line" and not frame.f_code.co_filename.endswith(("loop.py", "threading.py"))
            if counts and next(countdown, None) is None:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            pipe(PROMPTS[lines % 9 :][:3])
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert pipe(PROMPTS[lines % 7 :][:2]).sequences == expected[lines % 7 :][:2], lines
    assert interrupted > 100


def test_abandoned_streams_hold_nothing_and_can_still_be_finished(folder, expected):
    pipe = open_pipeline(folder, slots=1)
    streams = [pipe.stream(prompt) for prompt in PROMPTS[:3]]
    texts = [next(stream).text for stream in streams]
    del streams[2]
    assert pipe(PROMPTS[5:7]).sequences == expected[5:7]
    for stream, text, whole in zip(streams, texts, expected, strict=False):
        rest = list(stream)
        assert (
            whole.endswith(rest[-1].generation.text)
            and text + "".join(t.text for t in rest) == rest[-1].generation.text
        )


def test_several_threads_share_one_pipeline(folder, expected):
    pipe = open_pipeline(folder, slots=3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: pipe(prompt).sequences[0], PROMPTS * 8)) == expected * 8


def test_a_closed_pipeline_says_so(folder):
    with open_pipeline(folder) as pipe:
        stream = pipe.stream("a")
        next(stream)
    for use in lambda: pipe("a"), lambda: list(stream):
        with pytest.raises(StillshapeError, match="closed"):
            use()


FORKS = """
import multiprocessing, sys, threading, stillshape
draft = sys.argv[2] if sys.argv[2:] else None
pipe = stillshape.TextGenerationPipeline(sys.argv[1], draft_model=draft, num_threads=2, num_tokens_to_generate=30)
def answer(prompt):
    return pipe(prompt).sequences
expected = answer("an old")
def keep_busy():
    while busy:
        assert answer("an old") == expected
busy = True
thread = threading.Thread(target=keep_busy)
thread.start()
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    answers = pool.map(answer, ["an old"] * 6, chunksize=1)
busy = False
thread.join()
print(answers == [expected] * 6)
"""


@pytest.mark.parametrize("drafts", [0, 1])
def test_children_forked_in_mid_generation_get_the_same_answers(folder, drafts):
    done = run_python("-W", "ignore::DeprecationWarning", "-c", FORKS, folder, *[folder] * drafts, timeout=120)
    assert (done.stdout, done.stderr) == ("True\n", "")


FORKS_BESIDE_CONSTRAINTS = """
import os, signal, sys, threading, time, stillshape
pipe = stillshape.TextGenerationPipeline(sys.argv[1], max_new_tokens=4)
def answer():
    return pipe("an old", choices=["yes"]).generations[0].text
thread, children = threading.Thread(target=lambda: [answer() for _ in range(20)]), []
thread.start()
while thread.is_alive() and len(children) < 12:
    if not (child := os.fork()):
        signal.alarm(40)
        os._exit(answer() != "yes")
    children.append(child)
    time.sleep(0.002)
print({os.waitpid(child, 0)[1] for child in children})
"""


@pytest.mark.slow
def test_a_child_forked_during_the_first_constrained_call_can_make_its_own(folder):
    done = run_python("-W", "ignore::DeprecationWarning", "-c", FORKS_BESIDE_CONSTRAINTS, folder, timeout=120)
    assert (done.stdout, done.stderr) == ("{0}\n", "")


FORKS_BESIDE_NATIVE_CODE = """
import os, threading, time
from stillshape.pipelines.first_use import delaying_forks
inside, finished = threading.Barrier(3), []
def work():
    with delaying_forks():
        inside.wait()
        time.sleep(0.05)
        finished.append(True)
for _ in range(2):
    threading.Thread(target=work).start()
inside.wait()
if not (child := os.fork()):
    with delaying_forks():
        os._exit(len(finished))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_fork_waits_for_every_thread_that_is_in_the_tokenizer():
    assert run_python("-W", "ignore::DeprecationWarning", "-c", FORKS_BESIDE_NATIVE_CODE, timeout=60).stdout == "2\n"


def test_the_tokenizer_lets_other_threads_run_only_behind_that_guard():
    sources = (path for folder in ("pipelines", "stillshape/server") for path in (CHECKOUT / folder).rglob("*.py"))
    texts = [text for path in sources if re.search(r"code_batch", text := path.read_text(encoding="utf-8"))]
    assert texts and all("with delaying_forks():" in text for text in texts)


CLOSES_ON_A_SIGNAL = """
import signal, sys, stillshape
for delay in range(1, 30):
    pipe = stillshape.TextGenerationPipeline(sys.argv[1], ignore_eos=True, max_new_tokens=100)
    signal.signal(signal.SIGALRM, lambda *_: pipe.close())
    signal.setitimer(signal.ITIMER_REAL, delay * 0.0007)
    try:
        while True:
            pipe("an old")
    except stillshape.StillshapeError as error:
        print("closed" in str(error))
"""


def test_a_signal_handler_can_close_a_pipeline_in_mid_call(folder):
    done = run_python("-c", CLOSES_ON_A_SIGNAL, folder, timeout=120)
    assert (done.stdout, done.stderr) == ("True\n" * 29, "")


@pytest.mark.slow
def test_pipelines_that_are_dropped_leave_nothing(folder):
    def use(count):
        for _ in range(count):
            open_pipeline(folder, slots=8)("a")
        gc.collect()
        process = psutil.Process()
        return process.memory_info().rss, process.num_threads(), process.num_fds(), len(process.children())

    (memory_before, *before), (memory_after, *after) = use(10), use(100)
    assert all(now <= then for now, then in zip(after, before, strict=True))
    assert memory_after - memory_before < 10e6


def test_an_idle_pipeline_comes_to_rest(folder):
    pipe = open_pipeline(folder)
    pipe("a")

    def busy():
        before = time.process_time()
        time.sleep(0.2)
        return time.process_time() - before > 0.005

    assert not all(busy() for _ in range(50))


HUGE_PROMPT = """
import resource, sys, stillshape
pipe, text = stillshape.TextGenerationPipeline(sys.argv[1]), "word " * 20_000_000
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for prompt in text, [{"role": "user", "content": text}]:
    try:
        pipe(prompt)
    except stillshape.StillshapeError as error:
        print(error)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024))
"""


def test_a_100_mb_prompt_is_refused_without_being_tokenized(folder):
    *messages, extra_bytes = run_python("-c", HUGE_PROMPT, folder).stdout.splitlines()
    assert "sequence_length is 320" in messages[0] and "too large: the limit is" in messages[1]
    assert int(extra_bytes) < 150e6


def test_other_sessions_in_the_process_are_left_alone(folder):
    program = """
import sys, numpy, onnx, onnx.parser, onnxruntime, stillshape
stillshape.TextGenerationPipeline(sys.argv[1])("a", max_new_tokens=2)
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }')
print(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": numpy.ones(1, "f")})[0][0])
"""
    assert run_python("-c", program, folder).stdout == "-1.0\n"
