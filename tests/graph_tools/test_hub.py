"""Hub ids, through the real hub client and a small hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import threading

import pytest

from tests.support.exports import run_stillshape

COMMITS = {"main": "a" * 40, "old": "b" * 40}
ROUTE = re.compile(r"(?:/api/models)?/org/(\w+)(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?.*")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, kind, revision, file = match.groups() if (match := ROUTE.fullmatch(self.path)) else [None] * 4
        commit = COMMITS.get(revision or "main", revision)
        if name != "tiny":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        if commit not in self.server.folders:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {path.name: path.read_bytes() for path in self.server.folders[commit].iterdir()}
        files["pytorch_model.bin"] = b"not needed"
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{ids[file]}"'})
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
        info = {"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folders = {COMMITS["main"]: tiny("llama").folder, COMMITS["old"]: tiny("gpt2").folder}
        server.requests = []
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"STILLSHAPE_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        server.inspect = lambda model, *flags: run_stillshape("inspect", model, "--json", *flags, env=variables)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def architecture(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["architecture"]


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, tmp_path):
    assert architecture(hub.inspect("org/tiny")) == "llama"
    assert architecture(hub.inspect("org/tiny@old")) == "gpt2"
    assert not [path for path in hub.requests if "pytorch_model" in path]
    hub.requests.clear()
    assert architecture(hub.inspect("org/tiny", "--precision", "int4")) == "llama"
    shutil.rmtree(tmp_path / "hub")
    assert architecture(hub.inspect("org/tiny")) == "llama"
    assert not hub.requests


@pytest.mark.parametrize(
    ("model", "message"),
    [("org/gated", "is gated"), ("org/tinny", "Check the spelling"), ("org/tiny@v9", "no revision")],
)
def test_what_the_hub_refuses_is_named(hub, model, message):
    done = hub.inspect(model)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_hub_that_cannot_be_reached(hub):
    hub.shutdown()
    hub.server_close()
    assert "could not be downloaded" in hub.inspect("org/tiny").stderr
