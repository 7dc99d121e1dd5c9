"""Real servers on loopback: in this process, where a test can hold the steps, or as the command."""

import contextlib
import dataclasses
import functools
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from stillshape.server import running
from stillshape.server.app import build_app
from stillshape.server.gate import Access
from stillshape.server.keys import read_keys
from stillshape.server.models import Listing, ServiceSettings, read_listings
from stillshape.server.service import Service

PATIENCE = 60  # seconds; only a fault waits this long
_OF_A_LISTING = ("draft_model", "adapter")
HELLO = [{"role": "user", "content": "Hello there"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


class Endpoint:
    def __init__(self, port, key=None):
        self.port, self.key = port, key
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "unused", max_retries=0, timeout=PATIENCE)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "unused", max_retries=0, timeout=PATIENCE)

    def open(self, path, body=None, headers=None, method=None):
        """Send a request and read nothing."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, headers=None, method=None):
        return finish(self.open(path, body, headers, method))

    def samples(self, name):
        families = text_string_to_metric_families(self.call("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        found = self.samples(f"stillshape_{name}")
        return sum(sample.value for sample in found if labels.items() <= sample.labels.items())

    def is_idle(self):
        return self.metric("slots_busy") == self.metric("queued_sequences") == 0


class Answer:
    def __init__(self, response):
        self.status, self.headers, self.text = response.status, response.headers, response.read().decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        data = [block.partition("data: ")[2] for block in self.text.split("\n\n")[:-1]]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


def finish(connection):
    with contextlib.closing(connection):
        return Answer(connection.getresponse())


class Steps:
    """Records an engine's steps. While held, each waits until the test allows it."""

    def __init__(self, engine):
        self.seen, self.blocked, self.tamper = [], False, None
        self._held, self._permits, self._step = False, threading.Semaphore(0), engine.step
        engine.step = self._run

    def _run(self, segments):
        self.seen.append(list(segments))
        if self._held:
            self.blocked = True
            assert self._permits.acquire(timeout=PATIENCE)
        logits = self._step(segments)
        return self.tamper(segments, logits) if self.tamper else logits

    def hold(self):
        self._held = True

    def allow(self, count=1):
        for _ in range(count):
            wait_until(lambda: self.blocked)
            self.blocked = False
            self._permits.release()

    def release(self):
        self._held = False
        self._permits.release()


@contextlib.contextmanager
def in_process(folder, key=None, drain_seconds=5, origins=(), allows_anyone=False, other_keys=(), **changes):
    """`folder` may be a list of the command's arguments."""
    keys, own = read_keys([key, *other_keys] if key else []), [changes.pop(name, None) for name in _OF_A_LISTING]
    is_set = isinstance(folder, list)
    listings = read_listings(folder, (), *own) if is_set else [Listing(str(folder), ["tiny"], (), *own)]
    fields = {"precision": "float32", "slots": 4, "threads": 1, "key_names": [each.name for each in keys]}
    service, access = Service(ServiceSettings(listings, **fields | changes)), Access(keys, origins, allows_anyone)
    backend = running.Backend(build_app(service), service.models.describe(), service.give_up, service.close)
    server, listener = running.Server(backend, access, drain_seconds), running.bind("127.0.0.1", 0, access)
    endpoint = Endpoint(listener.getsockname()[1], key)
    endpoint.service, endpoint.server, endpoint.listener = service, server, listener
    if not is_set:
        endpoint.model = service.models.find(None).loaded
        endpoint.steps = Steps(endpoint.model.loop.engines[0])
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield endpoint
    finally:
        if not is_set:
            endpoint.steps.release()
        server.should_exit = True
        thread.join()
        service.close()


@contextlib.contextmanager
def as_command(log, model, *flags, key=None, environment=None, python=sys.executable):
    command = [python, "-m", "stillshape", "serve", model, "--port", "0", "--threads", "1", *flags]
    variables = os.environ | ({"STILLSHAPE_API_KEY": key} if key else {}) | (environment or {})
    with log.open("w") as file:
        process = subprocess.Popen([str(word) for word in command], stdout=file, stderr=file, env=variables)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"at http://127\.0\.0\.1:(\d+)\n", log.read_text())

    try:
        endpoint = Endpoint(int(wait_until(port, 5 * PATIENCE)[1]), key)
        endpoint.process = process
        yield endpoint
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


def run_plainly(api):
    """No drafts and no reuse, so that each step holds exactly one request's next tokens."""
    api.model.capacity = dataclasses.replace(api.model.capacity, exact=False)
