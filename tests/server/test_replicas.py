"""Replicas on a local Ray cluster."""

import ipaddress
import json
import subprocess
import sys

import psutil
import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.server.models import Listing, ServiceSettings
from stillshape.server.replicas import routing_key
from stillshape.server.service import Service
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE, as_command, finish, wait_until

CLUSTER = """
import contextlib, os, sys
from stillshape.server.replicas import keep_ray_on_this_machine
with contextlib.ExitStack() as stack:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    keep_ray_on_this_machine(stack)
    import ray
    cluster = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 28)
    print(cluster.address_info["address"], os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


def turns(topic):
    first = [{"role": "user", "content": f"{topic} " * 12}]
    return first, [*first, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]


def test_every_turn_of_a_conversation_has_one_key():

    keys = [[routing_key(json.dumps({"messages": turn}).encode()) for turn in turns(topic)] for topic in "ab"]
    assert keys[0][0] == keys[0][1] != keys[1][0] == keys[1][1]
    assert {routing_key(body) for body in (b"{", b"[]", b'{"messages": [1]}', b'{"prompt": 1}')} == {None}


def assert_closed_to_strangers(process):
    import grpc

    for host, port in (each.laddr for each in process.net_connections()):
        address = ipaddress.ip_address(host)
        if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=PATIENCE)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def busy_slots(api):
    return {sample.labels["replica"]: sample.value for sample in api.samples("stillshape_slots_busy")}


@pytest.mark.full
def test_two_replicas_share_conversations_and_survive_a_kill(tiny, pipe, tmp_path):
    flags = "--replicas", "2", "--precision", "float32", "--slots", "2"
    with as_command(tmp_path / "log", tiny("llama").folder, *flags, key="sesame") as api:
        family = [server := psutil.Process(api.process.pid), *server.children(recursive=True)]
        for process in family:
            assert_closed_to_strangers(process)
        assert api.call("/v1/models", headers={}).status == 401

        for topic in "abcdefghijkl":
            first, second = (api.call(CHAT, {"messages": m, "max_tokens": 4, "temperature": 0}) for m in turns(topic))
            assert (
                second.json["usage"]["prompt_tokens_details"]["cached_tokens"] >= first.json["usage"]["prompt_tokens"]
            )
            expected = pipe.chat(turns(topic)[0], max_new_tokens=4).generations[0].text
            assert first.json["choices"][0]["message"]["content"] == expected
        assert all(sample.value for sample in api.samples("stillshape_generated_tokens_total"))

        # Both replicas get long streams.
        body = {"max_tokens": 300, "n": 16, "ignore_eos": True, "stream": True}
        streams = [api.open(COMPLETIONS, body | {"prompt": [topic] * 2}) for topic in "abcdef"]
        wait_until(lambda: all(busy := busy_slots(api).values()) and len(busy) == 2)
        replicas = [
            process for process in server.children(recursive=True) if "ServeReplica" in " ".join(process.cmdline())
        ]
        before = set(busy_slots(api))
        replicas[0].kill()
        endings = [finish(stream) for stream in streams]
        whole = [answer.status == 200 and answer.events[-1] == "[DONE]" for answer in endings]
        assert any(whole) and not all(whole)
        assert all(
            done or answer.status == 429 or "replica has stopped" in answer.text
            for done, answer in zip(whole, endings, strict=True)
        )
        assert {api.call(COMPLETIONS, {"prompt": topic}).status for topic in "abcdefgh"} == {200}
        wait_until(lambda: len(set(busy_slots(api)) | before) == 3)
        family += server.children(recursive=True)
    assert api.process.returncode == 0
    wait_until(lambda: not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE])


@pytest.mark.full
def test_a_cluster_that_is_already_running_is_used_and_left_running(tiny, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as head:
        address, token = head.stdout.readline().split()
        flags = "--ray-address", address, "--replicas", "2"
        access = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        with as_command(tmp_path / "log", tiny("llama").folder, *flags, environment=access) as api:
            assert api.call(COMPLETIONS, {"prompt": "a"}).status == 200
            assert len(busy_slots(api)) == 2
        assert head.poll() is None
        head.communicate(timeout=PATIENCE)


@pytest.mark.full
def test_one_busy_key_overflows_onto_every_replica(tiny, tmp_path):
    flags = "--replicas", "4", "--slots", "1", "--queue", "0"
    body = {"prompt": "a", "max_tokens": 300, "n": 16, "ignore_eos": True, "prompt_cache_key": "one"}
    with as_command(tmp_path / "log", tiny("llama").folder, *flags) as api:
        assert {finish(each).status for each in [api.open(COMPLETIONS, body) for _ in range(4)]} == {200}
        assert [bool(sample.value) for sample in api.samples("stillshape_generated_tokens_total")] == [True] * 4


def test_a_replica_that_starts_later_refuses_other_weights(tiny):
    settings = ServiceSettings([Listing(str(tiny("llama").folder), identity="another")], sequence_length=32, threads=1)
    with pytest.raises(StillshapeError, match="has changed since this server started"):
        Service(settings)


@pytest.mark.full
def test_replicas_serve_the_same_set_and_keep_keys_apart(tiny, tmp_path):
    models = [f"{name}={tiny(name).folder}" for name in ("llama", "qwen2")]
    flags = "--replicas", "2", "--api-key", "sesame", "--api-key", "barley"
    with as_command(tmp_path / "log", *models, f"broken={tmp_path / 'none'}", *flags, key="sesame") as api:
        body, other = {"prompt": list(range(200)), "max_tokens": 4, "temperature": 0}, {"x-api-key": "barley"}
        for name in "llama", "qwen2":
            replies = [api.call(COMPLETIONS, body | {"model": name}, headers).json for headers in (None, other, None)]
            assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 199]
            (alone,) = TextGenerationPipeline(tiny(name).folder)([body["prompt"]], max_new_tokens=4).generations
            assert {each["choices"][0]["text"] for each in replies} == {alone.text}
        assert api.call(COMPLETIONS, body | {"model": "broken"}).status == 503
        assert api.metric("prompt_tokens_total", key="key-2") == 400
