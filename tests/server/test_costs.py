"""What a client can make the server spend: memory, descriptors and log."""

import contextlib
import json
import resource
import socket
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stillshape
from stillshape.server import limits, replies
from tests.server.harness import COMPLETIONS, PATIENCE, as_command, finish, wait_until
from tests.support.tiny import build_tokenizer, random_ids

needs_linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def connect(api, data=b""):
    connection = socket.create_connection(("127.0.0.1", api.port), PATIENCE)
    connection.sendall(data)
    return connection


def read_to_end(connection):
    data = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


@pytest.mark.slow
@needs_linux
def test_the_largest_requests_take_little_memory(tiny, tmp_path):
    texts = [(bit * limits.BODY_BYTES)[: limits.BODY_BYTES - 99] for bit in ("a1", "x", "on the sand ", " ")]
    scored = {"prompt": [random_ids(319, seed) for seed in range(64)], "echo": True, "logprobs": 20, "max_tokens": 1}
    with as_command(tmp_path / "log", tiny("llama").folder) as api, ThreadPoolExecutor(4) as pool:
        before = peak_bytes(api.process)
        assert len(api.call(COMPLETIONS, scored).json["choices"]) == 64
        assert peak_bytes(api.process) - before < 40e6
        answers = list(pool.map(lambda text: api.call("/tokenize", {"prompt": text}).json, texts))
        assert peak_bytes(api.process) - before < 300e6
    assert answers[2]["tokens"][-99:] == build_tokenizer().encode(texts[2][-1200:])[-99:]
    assert answers[0]["count"] == len(answers[0]["tokens"]) == len(texts[0])


def test_brackets_count_against_a_limit_only_outside_strings(api):
    assert "lists and objects" in api.call(COMPLETIONS, {"prompt": [[[]] * limits.COLLECTIONS]}).text
    assert api.call(COMPLETIONS, {"prompt": "a", "user": '\\"[{' * limits.COLLECTIONS}).status == 200


def test_large_bodies_share_one_limit_and_small_ones_pass(serve, monkeypatch):
    api, large = serve(), json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(3 * limits.LARGE_BODY_BYTES)
    monkeypatch.setattr(limits, "LARGE_BODIES_BYTES", len(large) + limits.LARGE_BODY_BYTES)
    api.steps.hold()
    first = api.open(COMPLETIONS, large)
    wait_until(lambda: api.steps.blocked)
    assert api.call(COMPLETIONS, large).status == 429
    assert api.call("/tokenize", {"prompt": "a"}).status == 200
    api.steps.release()
    assert finish(first).status == 200
    wait_until(lambda: api.call(COMPLETIONS, large).status == 200)


REQUEST = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        REQUEST[:20],
        REQUEST + REQUEST[:20],
        b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\na",
    ],
    ids=["nothing", "half a header", "half a second header", "the rest of a refused body"],
)
def test_a_connection_that_asks_for_nothing_is_closed(api, monkeypatch, sent):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3)
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0)
    assert read_to_end(connect(api, sent)).count(b"HTTP/1.1") == sent.count(b"\r\n\r\n")


def test_a_request_that_is_waiting_for_its_answer_stays(serve, monkeypatch):
    api = serve()
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.5)
    api.steps.hold()
    waiting = api.open(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
    wait_until(lambda: api.steps.blocked)
    read_to_end(connect(api))  # it came later, and its time is up
    api.steps.release()
    assert finish(waiting).status == 200


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("descriptors", [24, 200])
def test_more_connections_than_descriptors(tiny, tmp_path, descriptors):
    with as_command(log := tmp_path / "log", tiny("llama").folder) as api, contextlib.ExitStack() as stack:
        assert api.call("/health").status == 200
        resource.prlimit(api.process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
        for _ in range(descriptors + 60):
            stack.enter_context(connect(api))
        assert api.call("/health").status == 200
    assert "Traceback" not in log.read_text() and log.stat().st_size < 2000


def test_a_server_whose_weights_were_overwritten_says_so(serve, tiny, tmp_path):
    api = serve(folder := stillshape.export(tiny("llama").folder, tmp_path / "model", precision="float32"))
    (folder / "weights.bin").write_bytes(b"")
    assert "overwritten" in api.call(COMPLETIONS, {"prompt": "a"}).json["error"]["message"]
    assert api.call("/health").status == 503


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.text(max_size=2), inner))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_json_in_pieces_is_the_same_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replies, "_ITEMS_AT_ONCE", 2), patch.setattr(replies, "_CHARACTERS_AT_ONCE", 2)
        written = "".join(replies.json_pieces({"a": iter([value, value]), "b": array("i", range(5)), "c": iter([])}))
    assert written.isascii() and json.loads(written) == {"a": [value, value], "b": [0, 1, 2, 3, 4], "c": []}
