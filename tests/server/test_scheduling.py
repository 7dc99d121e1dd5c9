"""Requests beside each other. Steps are held and counted, so nothing here depends on speed."""

import logging
import socket

import numpy as np
import pytest

from stillshape.server import limits
from tests.server.harness import CHAT, COMPLETIONS, HELLO, finish, wait_until
from tests.server.load import run_load
from tests.support.tiny import random_ids

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 1}


def text_of(answer):
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["text"]


def test_a_second_turn_reuses_the_first(serve):
    api = serve()
    turn = [{"role": "user", "content": "word " * 30}]
    first = api.client.chat.completions.create(model="tiny", messages=turn, max_tokens=4)
    api.call(COMPLETIONS, {"prompt": "something else in between"})
    turn += [{"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    second = api.client.chat.completions.create(model="tiny", messages=turn, max_tokens=4)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert api.metric("cached_tokens_total") == second.usage.prompt_tokens_details.cached_tokens
    assert api.metric("prefix_hits_total") == 1


def test_metrics_count_what_happened(serve):
    api = serve()
    api.call(COMPLETIONS, {"prompt": [[1, 2, 3], [4, 5]], "max_tokens": 10, "ignore_eos": True})
    api.call(CHAT, {})
    assert (api.metric("prompt_tokens_total"), api.metric("generated_tokens_total")) == (5, 20)
    assert api.metric("first_token_seconds_count") == 2
    assert api.metric("per_token_seconds_count") == 18
    assert api.metric("requests_total", route=COMPLETIONS, status="200") == 1
    assert api.metric("requests_total", route=CHAT, status="400") == 1


def test_a_long_prompt_is_read_in_chunks_beside_a_stream(serve):
    api = serve()
    api.steps.hold()
    stream = api.open(COMPLETIONS, {"prompt": [1], "stream": True, **LONG})
    api.steps.allow()
    wait_until(lambda: api.steps.blocked)
    reader = api.open(COMPLETIONS, {"prompt": random_ids(300), "max_tokens": 1})
    wait_until(lambda: api.metric("queued_sequences"))
    api.steps.release()
    assert finish(reader).status == finish(stream).status == 200
    reading = [step for step in api.steps.seen if any(len(segment.token_ids) > 20 for segment in step)]
    assert len(reading) >= 3
    assert all(len(step) == 2 for step in reading)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefilling", "decoding"])
def test_a_client_that_leaves_is_in_no_later_step(serve, stage, stream):
    api = serve(slots=1)
    api.steps.hold()
    if stage == "queued":
        other = api.open(COMPLETIONS, {"prompt": [1], **LONG})
        wait_until(lambda: api.steps.blocked)
    leaver = api.open(COMPLETIONS, {"prompt": [9] * 290, "stream": stream, "max_tokens": 30, "ignore_eos": True})
    api.steps.allow(3 if stage == "decoding" else 0)
    wait_until(lambda: api.steps.blocked and api.metric("queued_sequences") == (stage == "queued"))
    leaver.close()
    wait_until(lambda: api.metric("requests_total", status="499"))
    count = len(api.steps.seen)
    if stage == "queued":
        api.steps.allow()
        wait_until(lambda: api.steps.blocked)
        assert api.metric("queued_sequences") == 0
    api.steps.release()
    wait_until(api.is_idle)
    if stage == "queued":
        assert finish(other).status == 200
        assert sum(segment.start == 0 for step in api.steps.seen for segment in step) == 1
    else:
        assert len(api.steps.seen) == count


def test_a_full_queue_says_when_to_retry_and_then_recovers(serve):
    api = serve(slots=1, queue=2)
    api.steps.hold()
    accepted = [api.open(COMPLETIONS, {"prompt": [index]}) for index in range(3)]
    wait_until(lambda: api.call("/ready").status == 503)
    refused = api.call(COMPLETIONS, {"prompt": "a", "stream": True})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert refused.json["error"]["type"] == "rate_limit_error"
    assert api.call("/health").status == 200
    api.steps.release()
    assert [finish(each).status for each in accepted] == [200] * 3
    assert api.call(COMPLETIONS, {"prompt": "a", "n": 8}).status == api.call("/ready").status == 200


def stalled_reader(api):
    """A stream whose client reads nothing, once every buffer on the way is full."""
    api.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = {"messages": HELLO, "max_tokens": 280, "ignore_eos": True, "seed": 1, "logprobs": True, "top_logprobs": 20}
    return api.open(CHAT, body | {"n": 4, "stream": True}), body | {"n": 4}


def test_a_slow_reader_gives_up_its_slot_and_loses_nothing(serve):
    api = serve(slots=1)
    slow, body = stalled_reader(api)
    scheduler = api.model.loop.scheduler
    wait_until(lambda: len(scheduler.waiting) == 3 and all(request.paused for request in list(scheduler.waiting)))
    assert api.call(COMPLETIONS, {"prompt": "a", **LONG}).status == 200
    assert api.metric("requests_total", route=CHAT) == 0
    parts = [chunk["choices"][0] for chunk in finish(slow).events[:-1]]
    for choice in api.call(CHAT, body).json["choices"]:
        pieces = [part["delta"].get("content", "") for part in parts if part["index"] == choice["index"]]
        assert "".join(pieces) == choice["message"]["content"]


def test_a_reader_that_never_reads_is_dropped(serve, monkeypatch):
    api = serve(slots=1)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    slow, _ = stalled_reader(api)
    wait_until(lambda: api.metric("requests_total", status="499"))
    wait_until(api.is_idle)
    slow.close()


@pytest.mark.parametrize("stream", [False, True])
def test_one_requests_failure_spares_its_neighbour(serve, stream):
    api = serve()
    alone = text_of(api.call(COMPLETIONS, {"prompt": [1], **LONG}))

    def spoil(segments, logits):
        if len(segments) == 2 and segments[1].start > 100:
            logits[-segments[1].logit_rows :] = np.nan
        return logits

    api.steps.hold()
    neighbour = api.open(COMPLETIONS, {"prompt": [1], **LONG})
    wait_until(lambda: api.steps.blocked)
    victim = api.open(COMPLETIONS, {"prompt": random_ids(100), "stream": stream, **LONG})
    wait_until(lambda: api.metric("queued_sequences"))
    api.steps.tamper = spoil
    api.steps.release()
    failed = finish(victim)
    assert failed.status == (200 if stream else 500)
    assert "not finite" in (failed.events[-1] if stream else failed.json)["error"]["message"]
    assert text_of(finish(neighbour)) == alone
    wait_until(api.is_idle)


@pytest.mark.parametrize("place", ["engine", "scheduler", "tokenizer"])
def test_an_unforeseen_fault_is_a_500_that_logs_no_prompt(serve, monkeypatch, caplog, place):
    api, prompt = serve(), "".join(["sec", "ret"])
    model = api.model
    broken = {"engine": (api.steps, "tamper"), "scheduler": (model.loop.scheduler.cache, "record")}

    def fail(*arguments, **options):
        raise ValueError(prompt)

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO):
        patch.setattr(*broken.get(place, (model.tokenizer, "encode_in_pieces")), fail)
        answer = api.call(COMPLETIONS, {"prompt": prompt})
    assert (answer.status, answer.json["error"]["type"]) == (500, "server_error")
    assert "ValueError" in caplog.text
    assert prompt not in caplog.text
    assert api.call(COMPLETIONS, {"prompt": prompt}).status == 200


def test_shutdown_lets_requests_finish(serve):
    api = serve(slots=1)
    api.steps.hold()
    running, queued = (api.open(COMPLETIONS, {"prompt": [1], "stream": stream, **LONG}) for stream in (True, False))
    wait_until(lambda: api.metric("slots_busy") + api.metric("queued_sequences") == 2)
    api.server.should_exit = True
    wait_until(lambda: api.listener.fileno() < 0)
    api.steps.release()
    assert finish(running).events[-1] == "[DONE]"
    assert finish(queued).json["usage"]["completion_tokens"] == 200


def test_requests_that_outlast_the_drain_are_told(serve):
    api = serve(slots=1, drain_seconds=0)
    api.steps.hold()
    running, queued = (api.open(COMPLETIONS, {"prompt": [1], "stream": stream}) for stream in (True, False))
    wait_until(lambda: api.metric("slots_busy") + api.metric("queued_sequences") == 2)
    api.server.should_exit = True
    assert "shutting down" in finish(running).events[-1]["error"]["message"]
    assert finish(queued).status == 503


def test_answers_under_load_equal_the_librarys(serve, pipe):
    run_load(serve(), pipe, count=150, clients=12, seed=0)
