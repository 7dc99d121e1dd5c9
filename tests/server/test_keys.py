"""Several keys: their file, what they keep apart, and what each is sure to get."""

import re
import threading

import pytest

from stillshape import StillshapeError
from stillshape.pipelines.sampling import grammar
from stillshape.server import limits
from stillshape.server.keys import digest_of, read_keys
from tests.server.harness import CHAT, COMPLETIONS, HELLO, PATIENCE, as_command, finish, run_plainly, wait_until
from tests.support.tiny import random_ids

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("sesame", "barley"))
KEYS = {"key": "sesame", "other_keys": ["barley"]}
LONG = {"prompt": "an old", "max_tokens": 60, "ignore_eos": True, "temperature": 0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    ["{} {}", "{}={}", "{}: {}", "{},{}", "  {}\t{}  ", '"{}","{}"', "{} = '{}'", "{} {}  # a remark", "{}\xa0{}"],
)
def test_a_key_file_may_be_typed_in_any_usual_way(tmp_path, line, encoding):
    named = [("ann@example.org", "sk-abc/12+x=="), ("Zoë", "a#b:c,d=efgh")]
    (file := tmp_path / "keys").write_bytes(
        "\r\n".join(["# ours", "", *(line.format(*each) for each in named)]).encode(encoding)
    )
    assert read_keys([], file) == [(name, digest_of(key.encode())) for name, key in named]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,key\nann,SECRETSECRET", "Line 1"),
        ("SECRETSECRET", "Line 1"),
        ("SECRETSECRET==", "Line 1"),
        ("\nAnn Lee SECRETSECRET", "Line 2"),
        ("ann SECRETSECRETé", "Line 1"),
        ("ann SECRETSECRET\nbob SECRETSECRET", "ann and bob have the same"),
        ("# none", "has no key"),
    ],
)
def test_a_doubtful_key_file_is_refused_and_not_quoted(tmp_path, text, message):
    (file := tmp_path / "keys").write_text(text, encoding="utf-8")
    with pytest.raises(StillshapeError, match=message) as refused:
        read_keys([], file)
    assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "same"}, {"user": "same"}])
def test_keys_share_no_prefix(serve, fields):
    api, body = serve(**KEYS), {"prompt": random_ids(200), "max_tokens": 1, **fields}
    usages = [api.call(COMPLETIONS, body, key).json["usage"] for key in (ANN, BOB, BOB, ANN)]
    assert [each["prompt_tokens_details"]["cached_tokens"] > 100 for each in usages] == [False, False, True, True]
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] == 0


def test_the_command_counts_tokens_by_name(tiny, tmp_path):
    (file := tmp_path / "keys").write_text("ann annsannsanns\n")
    flags = ["--api-key", "sesame", "--api-key", "barley", "--api-keys", file]
    with as_command(log := tmp_path / "log", tiny("llama").folder, *flags, key="from-the-environment") as api:
        assert api.call(COMPLETIONS, LONG).status == 401
        api.key = "annsannsanns"
        for headers, count in (None, 3), (BOB, 5):
            assert api.call(COMPLETIONS, LONG | {"prompt": [1, 2], "max_tokens": count}, headers).status == 200
        assert [api.metric("generated_tokens_total", key=name) for name in ("ann", "key-1", "key-2")] == [3, 0, 5]
        assert api.metric("prompt_tokens_total", key="ann") == 2
        shown = api.call("/metrics").text
    assert re.search(r"200, 3 tokens in .* 2 of prompt, model \S+, key ann\n", log.read_text())
    assert not re.search("annsanns|sesame|barley", log.read_text() + shown)


def test_a_flood_shuts_no_other_key_out_of_the_queue_or_the_slots(serve):
    run_plainly(api := serve(**KEYS, slots=4, queue=6))
    alone = api.call(COMPLETIONS, LONG).json["choices"][0]["text"]
    api.steps.hold()
    flood = [api.open(COMPLETIONS, LONG, ANN) for _ in range(10)]
    wait_until(lambda: api.service.models.find(None).sequences.total == 10)
    api.steps.allow(3)
    assert api.call(COMPLETIONS, LONG, ANN).status == 429
    other = api.open(COMPLETIONS, LONG | {"max_tokens": 2}, BOB)
    wait_until(lambda: api.metric("queued_sequences") == 7)
    api.steps.allow(4)
    assert finish(other).status == 200
    api.steps.release()
    assert [finish(each).json["choices"][0]["text"] for each in flood] == [alone] * 10


def test_a_flood_of_large_bodies_shuts_no_other_key_out(serve, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_BODIES_BYTES", 200_000)
    api, large = serve(**KEYS), LONG | {"max_tokens": 1, "metadata": {"pad": "x" * 60_000}}
    api.steps.hold()
    flood = [api.open(COMPLETIONS, large, ANN) for _ in range(3)]
    wait_until(lambda: api.service.models.find(None).sequences.total == 3)
    assert api.call(COMPLETIONS, large, ANN).status == 429
    other = api.open(COMPLETIONS, large, BOB)
    wait_until(lambda: api.service.models.find(None).sequences.total == 4)
    api.steps.release()
    assert {finish(each).status for each in (*flood, other)} == {200}


def test_keys_take_turns_at_the_compiler(serve, monkeypatch):
    api, order, may_go_on, start_of = serve(**KEYS), [], threading.Event(), grammar._start_of

    def held(source, *rest):
        order.append("b{" in source)
        may_go_on.wait(PATIENCE)
        return start_of(source, *rest)

    monkeypatch.setattr(grammar, "_start_of", held)
    chat = {"messages": HELLO, "max_tokens": 1}
    waiting = [api.open(CHAT, chat | {"regex": f"a{{{count}}}"}, ANN) for count in range(1, 7)]
    wait_until(lambda: order and api.service.requests.total == 6)
    waiting.append(api.open(CHAT, chat | {"regex": "b{2}"}, BOB))
    wait_until(lambda: api.service._grammar_lane.thread._work_queue.qsize())
    may_go_on.set()
    assert {finish(each).status for each in waiting} == {200} and order.index(True) == 1
