"""Three generators, an embedder, a reranker, three keys and every route at once, with clients that leave."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, as_command, wait_until
from tests.support.encoders import save_encoder
from tests.support.tiny import random_ids

MODELS, KEYS = ("llama", "gemma2", "lfm2"), ("sesame", "barley", "millet")
CLIENTS = 12


def other_request(chance):
    messages, count = [{"role": "user", "content": "an old owl " * chance.randint(1, 12)}], chance.randint(1, 12)
    return chance.choice(
        [
            (CHAT, {"messages": messages, "max_tokens": count, "n": chance.choice([1, 2])}),
            (RESPONSES, {"input": messages, "max_output_tokens": count}),
            (MESSAGES, {"messages": messages, "max_tokens": count}),
            ("/api/chat", {"messages": messages, "options": {"num_predict": count}}),
            (CHAT, {"messages": messages, "max_tokens": count, "regex": f"a{{{count}}}"}),
            (CHAT, {"messages": []}),
            (chance.choice(["/v1/embeddings", "/api/embed"]), {"model": "embed", "input": ["an old owl"] * count}),
            ("/v1/rerank", {"model": "rank", "query": "an owl", "documents": ["an old owl"] * count}),
        ]
    )


def send(api, index):
    """Returns how many requests it made."""
    chance = random.Random(index)
    model, keys = chance.choice(MODELS), [{"x-api-key": key} for key in chance.sample(KEYS, 3)]
    if index % 8:
        path, body = other_request(chance)
        body = body if "model" in body else body | {"model": model, "stream": chance.random() < 0.5}
        if index % 8 == 1:
            connection = api.open(path, body, keys[0])
            time.sleep(chance.choice([0, 0.002, 0.02]))
            connection.close()
        else:
            answer = api.call(path, body, keys[0])
            assert answer.status == (400 if body.get("messages") == [] else 200)
        return 1
    # Each key in turn sends a prompt that no key has sent before.
    body = {"model": model, "prompt": random_ids(140, index), "max_tokens": 4, "temperature": 0}
    replies = [api.call(COMPLETIONS, body, key).json for key in keys]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 0]
    assert len({each["choices"][0]["text"] for each in replies}) == 1
    return 3


@pytest.mark.parametrize(
    "count", [pytest.param(400, marks=pytest.mark.slow), pytest.param(16_000, marks=pytest.mark.full)]
)
def test_no_failure_no_growth_and_no_prefix_across_keys(tiny, tmp_path, count):
    """16,000 turns make 20,000 requests."""
    flags = [word for key in KEYS for word in ("--api-key", key)] + ["--cache-memory", "3MB"]
    models = [f"{name}={tiny(name).folder}" for name in MODELS]
    models += [f"{name}={save_encoder(tmp_path / name, reranks=name == 'rank')}" for name in ("embed", "rank")]
    with as_command(tmp_path / "log", *models, *flags, key=KEYS[0]) as api:
        process, sizes, sent = psutil.Process(api.process.pid), [], 0
        with ThreadPoolExecutor(CLIENTS) as pool:
            for start in range(0, count, count // 4):
                sent += sum(pool.map(lambda index: send(api, index), range(start, start + count // 4)))
                wait_until(api.is_idle)
                sizes.append(process.memory_info().rss)
        statuses = {sample.labels["status"] for sample in api.samples("stillshape_requests_total")}
    print(f"{sent} requests; resident MB after each quarter: {[size >> 20 for size in sizes]}")
    assert {"200", "400"} <= statuses <= {"200", "400", "499"} and sizes[-1] < sizes[1] + (16 << 20)
