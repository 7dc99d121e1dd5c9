"""A seeded mix of requests from many clients. A tenth leave early, and a tenth are malformed."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.server.agent_load import content_and_arguments, plan_with_tools
from tests.server.harness import CHAT, COMPLETIONS, RESPONSES, wait_until
from tests.support.scripted import calls_of

WORDS = ["on", "the", "sand", "an", "old", "🦉", "終", "counts", "one", "two"]
SHAPE = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
SHARED_OPTIONS = [
    {},
    {"stop": ["e", " t"]},
    {"logprobs": True},
    {"frequency_penalty": 0.7, "presence_penalty": 0.3},
    {"logit_bias": {"70": 5}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SHAPE}}},
]
MALFORMED = [b"{", b"[]", b'{"prompt": [-1]}', b'{"prompt": "a", "n": 999}', b'{"prompt": "a", "tools": [{}]}']


def _plan(chance, with_tools):
    """The route, the body, and the library's prompt and options for the same thing."""
    opening = " ".join(random.Random(chance.randrange(5)).choices(WORDS, k=chance.choice([0, 20, 40])))
    text = f"{opening} {' '.join(chance.choices(WORDS, k=chance.randint(1, 8)))}"
    if with_tools and chance.random() < 0.5:
        return plan_with_tools(chance, text)
    shared, count = chance.choice(SHARED_OPTIONS), chance.randint(1, 24)
    body, options = {**shared, "max_tokens": count, "temperature": 0}, {**shared, "max_new_tokens": count}
    if chance.random() < 0.5:
        seed = chance.randrange(1000)
        body |= {"temperature": 1, "top_p": 0.9, "seed": seed, "n": chance.choice([1, 1, 1, 2])}
        options |= {"deterministic": False, "top_p": 0.9, "seed": seed}
    body["stream"] = chance.random() < 0.5
    if "logprobs" in shared or chance.random() < 0.5:
        messages = [{"role": "user", "content": text}]
        return CHAT, body | {"messages": messages}, messages, options
    return COMPLETIONS, body | {"prompt": text}, text, options


def _first_text(answer, streamed):
    if streamed:
        assert answer.events[-1] == "[DONE]", answer.events[-1]
    choices = [choice for reply in (answer.events[:-1] if streamed else [answer.json]) for choice in reply["choices"]]
    parts = [choice.get("message") or choice.get("delta") or choice for choice in choices if choice["index"] == 0]
    return "".join(part.get("content") or part.get("text", "") for part in parts)


def run_load(api, pipe, count, clients, seed, with_tools=False):
    """Checks every reply, and that no slot is lost. Returns how many requests there were of each kind."""

    def send(index):
        chance = random.Random(f"{seed} {index}")
        path, body, prompt, options = _plan(chance, with_tools)
        if index % 10 == 0:
            assert api.call(path, chance.choice(MALFORMED)).status == 400
            return "malformed", None
        if index % 10 == 1:
            connection = api.open(path, body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 300})
            time.sleep(chance.choice([0, 0.005, 0.05, 0.3]))
            connection.close()
            return "left", None
        answer = api.call(path, body)
        assert answer.status == 200, answer.text
        if "tools" in body:
            return "finished", (content_and_arguments(path, answer, body["stream"]), prompt, options)
        return "finished", (_first_text(answer, body["stream"]), prompt, options)

    with ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(send, range(count)))
    wait_until(api.is_idle)
    assert not [sample for sample in api.samples("stillshape_requests_total") if sample.labels["status"] >= "500"]
    for text, prompt, options in (result for _, result in outcomes if result):
        (alone,) = pipe(prompt, **options).generations
        if "tools" in options:
            (text, arguments), whole = text, [arguments for _, arguments in calls_of(alone.message)]
            assert text == alone.message["content"] and arguments[: len(whole)] == whole, (prompt, options)
            assert len(arguments) <= len(whole) + (alone.finish_reason != "stop")
        else:
            assert text == (alone.text if isinstance(prompt, str) else alone.message["content"]), (prompt, options)
    return Counter(kind for kind, _ in outcomes)
