"""`stillshape serve` as a process."""

import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli.serve import serve
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE, as_command, finish, wait_until
from tests.server.load import run_load
from tests.support.scripted import chat_checkpoint


def test_from_start_to_sigterm(tiny, tmp_path):
    log, folder = tmp_path / "log", tiny("llama").folder
    with as_command(log, folder, "--slots", "2", key="sesame") as api:
        assert re.search(r"serving .* 2 slots of 320 tokens, memory at most \d", log.read_text())
        process = psutil.Process(api.process.pid)
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
        assert api.call("/v1/models", headers={}).status == 401
        assert api.call(CHAT + "?q=secret", {"model": str(folder), "messages": [{"role": "secret"}]}).status == 400
        assert not [file for file in process.memory_maps() if re.search("llguidance|torch", file.path)]

        body = {"prompt": ["secret"] * 4, "n": 4, "max_tokens": 300, "ignore_eos": True, "stream": True}
        stream = api.open(COMPLETIONS, body)
        wait_until(lambda: api.metric("generated_tokens_total"))
        api.process.send_signal(signal.SIGTERM)
        assert finish(stream).events[-1] == "[DONE]"
        assert api.process.wait(PATIENCE) == 0
    assert "/v1/completions 200, 4800 tokens" in log.read_text()
    assert not re.search("secret|sesame|Traceback", log.read_text())


def test_an_idle_server_runs_no_steps(serve):
    api = serve()
    api.call(COMPLETIONS, {"prompt": "a"})
    loop, attempts = api.model.loop, []
    wait_until(lambda: not loop.stepper.is_running)
    loop.step = lambda step=loop.step: (attempts.append(1), step())[1]
    for path in ["/health", "/ready", "/metrics", "/v1/models"] * 20:
        assert api.call(path).status == 200
    assert not attempts
    api.call(COMPLETIONS, {"prompt": "a", "max_tokens": 3, "ignore_eos": True})
    assert len(attempts) >= 3


@pytest.mark.parametrize("key", ["", " padded", "clé"])
def test_an_unusable_key_never_means_an_open_server(monkeypatch, key):
    monkeypatch.setenv("STILLSHAPE_API_KEY", key)
    with pytest.raises(StillshapeError, match="API key"):
        serve("unused")


def test_a_port_in_use_is_reported_before_the_model_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StillshapeError, match="--port"):
        serve("unused", port=taken.getsockname()[1])


@pytest.mark.parametrize(("module", "flags", "extra"), [("fastapi", [], "[server]"), ("ray", ["--replicas=2"], "ray]")])
def test_a_missing_extra_is_named(module, flags, extra):
    program = f"import sys; sys.modules[{module!r}] = None; from stillshape.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "serve", "unused", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert extra in done.stderr


@pytest.mark.full
def test_two_thousand_mixed_requests(tmp_path):
    folder, log, resident = chat_checkpoint(tmp_path / "model"), tmp_path / "log", []
    alone = TextGenerationPipeline(folder, num_threads=1, slots=1, speculate=False, reuse_prefix=False)
    # By default, what glibc keeps of freed memory wanders by several MB with the threads' timing.
    steady_heap = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    with as_command(log, folder, "--slots", "8", environment=steady_heap) as api, alone:
        for seed in range(4):
            counts = run_load(api, alone, 500, clients=32, seed=seed, with_tools=True)
            assert counts == {"finished": 400, "left": 50, "malformed": 50}
            resident.append(psutil.Process(api.process.pid).memory_info().rss / 1e6)
        print("resident MB after each 500:", resident, "left in flight:", api.metric("requests_total", status="499"))
        assert api.metric("requests_total", status="499") > 50
    assert resident[-1] - resident[1] < 4  # it levels off within the first thousand
    assert "Traceback" not in log.read_text()
