"""Hub ids, through the real hub client and a small hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import threading
from unittest.mock import Mock

import huggingface_hub
import pytest

import stillshape
from stillshape import StillshapeError
from stillshape.folder import list_files
from tests.graph_tools.checkpoint import test_lora
from tests.graph_tools.checkpoint.gguf_samples.make import HERE as GGUF_SAMPLES
from tests.support.exports import copy_sample, edit_config, run_python, run_stillshape
from tests.support.marks import slow_except
from tests.support.tiny import assert_logits_close, save_checkpoint

COMMITS = {"main": "a" * 40, "old": "b" * 40}
DOWNLOAD = "import sys, huggingface_hub as hub; [hub.hf_hub_download('org/tiny', name) for name in sys.argv[1:]]"
ROUTE = re.compile(r"(?:/api/models)?/org/(\w+)(?:/(revision|tree|resolve)/(\w+)/?([^?]*))?.*")


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, kind, revision, file = match.groups() if (match := ROUTE.fullmatch(self.path)) else [None] * 4
        commit = self.server.commits.get(revision or "main", revision)
        if name not in ("tiny", *self.server.others):
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        if commit not in self.server.folders:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        folder = self.server.others.get(name, self.server.folders[commit])
        files = {name: (folder / name).read_bytes() for name in list_files(folder)}
        files |= {"pytorch_model.bin": b"not needed"} if name == "tiny" else {}
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve" and file in self.server.withheld:
            return self.answer(403, b"{}", {})
        if kind == "resolve":
            return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{ids[file]}"'})
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
        info = {"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if revision in (None, "main"):
            info["sha"] = self.server.summarized or commit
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
        server.requests, server.withheld, server.commits = [], set(), dict(COMMITS)
        server.summarized = None  # the commit that the summary of main names, if not the right one
        server.others = {}  # more repositories' folders, by name
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"STILLSHAPE_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        server.variables = variables
        server.inspect = lambda model, *flags: run_stillshape("inspect", model, "--json", *flags, env=variables)
        server.offline = lambda model: run_stillshape(
            "inspect", model, "--json", env=variables | {"HF_HUB_OFFLINE": "1"}
        )
        server.download = lambda *names: run_python("-c", DOWNLOAD, *names, env=variables).check_returncode()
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


def test_a_mirror_whose_summary_names_a_commit_that_it_lacks(hub):
    hub.summarized = "c" * 40
    assert architecture(hub.inspect("org/tiny")) == "llama"
    hub.requests.clear()
    assert architecture(hub.inspect("org/tiny")) == "llama" and not hub.requests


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


def converted_files(done):
    assert done.returncode == 0, done.stderr
    return set(os.listdir(json.loads(done.stdout)["path"]))


@pytest.fixture
def published(hub, tiny, tmp_path):
    """The folder that the hub serves as main, to be changed."""
    hub.folders[COMMITS["main"]] = shutil.copytree(tiny("llama").folder, tmp_path / "published")
    return tmp_path / "published"


@pytest.mark.parametrize(
    "name", slow_except(["tokenizer.json"], ["generation_config.json", "tokenizer.json", "model.safetensors"])
)
def test_a_download_that_was_cut_short_is_never_converted(hub, name):
    hub.withheld = {name}
    for done in hub.inspect("org/tiny"), hub.offline("org/tiny"):
        assert done.returncode == 1 and "Traceback" not in done.stderr
    hub.withheld = set()
    assert "tokenizer.json" in converted_files(hub.inspect("org/tiny"))


def test_another_librarys_partial_download_is_refused_offline_and_completed_online(hub):
    hub.download("config.json", "model.safetensors")
    done = hub.offline("org/tiny")
    assert done.returncode == 1 and "has no tokenizer_config.json or tokenizer.json or generation_config" in done.stderr
    assert "tokenizer.json" in converted_files(hub.inspect("org/tiny"))


@pytest.fixture
def snapshot(tiny, tmp_path, monkeypatch):
    """Another library's whole download of org/tiny, on a machine from which the hub cannot be asked."""
    home = tmp_path / "models--org--tiny"
    (home / "refs").mkdir(parents=True)
    (home / "refs" / "main").write_text(COMMITS["main"])
    monkeypatch.setenv("STILLSHAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.model_info", Mock(side_effect=TimeoutError))
    return shutil.copytree(tiny("llama").folder, home / "snapshots" / COMMITS["main"])


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_offline_a_missing_file_is_refused_with_a_remedy(snapshot, tmp_path, name):
    (snapshot / name).unlink()
    for command in stillshape.inspect, lambda model: stillshape.export(model, tmp_path / "out"):
        with pytest.raises(StillshapeError, match=f"has no {name}, .*hf download org/tiny.*{snapshot}"):
            command("org/tiny")
    (snapshot / name).symlink_to(tmp_path / "a blob that was deleted")
    for model in "org/tiny", snapshot:
        with pytest.raises(StillshapeError, match=name):
            stillshape.inspect(model)


def test_offline_a_file_that_the_model_never_had_is_not_missed(snapshot):
    (record := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (snapshot / "generation_config.json").rename(record / "generation_config.json")
    assert stillshape.inspect("org/tiny")["architecture"] == "llama"


def test_offline_an_adapter_needs_its_tokenizer_too(snapshot, tiny):
    shutil.rmtree(snapshot)
    test_lora.save_adapter(tiny("llama").folder, snapshot)
    with pytest.raises(StillshapeError, match=r"has no tokenizer_config\.json"):
        stillshape.inspect("org/tiny")


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this hub client keeps no list")
def test_offline_the_hub_clients_list_of_files_settles_what_is_missing(hub, published, tmp_path):
    (published / "generation_config.json").unlink()
    run_python("-c", "import huggingface_hub as hub; hub.snapshot_download('org/tiny')", env=hub.variables)
    assert architecture(hub.offline("org/tiny")) == "llama"
    next((tmp_path / "hub").rglob("chat_template.jinja")).unlink()
    shutil.rmtree(tmp_path / "cache")
    assert "Cannot get chat_template.jinja" in hub.offline("org/tiny").stderr


def test_the_files_beside_a_graph_in_a_subfolder_are_downloaded(hub, tmp_path):
    hub.others["graph"] = tmp_path / "graph"
    (copy_sample("legacy-gpt2", tmp_path / "graph" / "onnx") / "generation_config.json").write_text('{"top_k": 3}')
    assert {"tokenizer.json", "generation_config.json"} <= converted_files(
        hub.inspect("org/graph", "--precision", "int8")
    )


@pytest.mark.slow
def test_a_ref_that_another_library_left_is_not_trusted_but_a_download_moves_the_model(hub):
    hub.commits["main"] = COMMITS["old"]
    hub.download("config.json")
    hub.commits["main"] = COMMITS["main"]
    assert architecture(hub.inspect("org/tiny")) == "llama"
    hub.commits["main"] = COMMITS["old"]
    assert architecture(hub.inspect("org/tiny")) == "llama"
    hub.download("config.json")
    assert architecture(hub.offline("org/tiny")) == "llama"
    assert architecture(hub.inspect("org/tiny")) == "gpt2"


def test_shards_come_from_the_index(hub, published, tiny):
    (published / "model.safetensors").rename(published / "model-of-another-kind.safetensors")
    save_checkpoint(tiny("llama").model, published, max_shard_size="200KB")
    index, first = published / "model.safetensors.index.json", min(published.glob("model-0*"))
    index.write_text(index.read_text().replace(first.name, first.rename(published / "first.safetensors").name))
    assert architecture(hub.inspect("org/tiny")) == "llama"
    assert not [path for path in hub.requests if "another-kind" in path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: edit_config(folder, model_type="t5", architectures=[], is_encoder_decoder=True), "encoder"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "quantized with hqq"),
        (lambda folder: edit_config(folder, model_type="mamba"), "'mamba' is not supported by Stillshape's kernels"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_its_weights_are_downloaded(hub, published, change, message):
    change(published)
    if "kernels" in message and shutil.which("optimum-cli"):
        pytest.skip("optimum would take this model")
    assert message in hub.inspect("org/tiny").stderr
    assert not [path for path in hub.requests if "safetensors" in path]


@pytest.mark.slow
def test_a_tag_downloads_its_own_gguf_files_and_no_others(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    hub.others["files"] = folder
    names = {"qwen3": "M-Q8_0", "gpt2": "M-Q4_K_M", "phi": "mmproj-F16"}
    names |= {f"split-0000{part}-of-00002": f"M-F16-0000{part}-of-00002" for part in (1, 2)}
    for sample, name in names.items():
        shutil.copy(GGUF_SAMPLES / f"{sample}.gguf", folder / f"{name}.gguf")
    assert "as in org/files:F16: F16, Q4_K_M, Q8_0" in hub.inspect("org/files").stderr
    assert "no GGUF file for Q5_0" in hub.inspect("org/files:Q5_0").stderr
    assert not [path for path in hub.requests if "resolve" in path]
    assert architecture(hub.inspect("org/files:q8_0")) == "qwen3"
    assert {path.rpartition("/")[2] for path in hub.requests if "resolve" in path} == {"M-Q8_0.gguf"}
    assert architecture(hub.inspect("hf:org/files:F16")) == "llama"
    shutil.rmtree(tmp_path / "hub")
    assert architecture(hub.offline("org/files:Q8_0")) == "qwen3"


def test_an_adapter_on_the_hub_brings_its_base(hub, tiny, tmp_path):
    hub.others["tuned"] = folder = tmp_path / "tuned"
    expected = test_lora.save_adapter(tiny("llama").folder, folder)
    test_lora.edit(folder, base_model_name_or_path="org/tiny")
    done = hub.inspect("org/tuned", "--precision", "float32")
    assert done.returncode == 0, done.stderr
    assert_logits_close(test_lora.logits_of(json.loads(done.stdout)["path"]), expected)


def test_a_sparsezoo_name_gets_our_spelling():
    with pytest.raises(StillshapeError, match="deployment folder"):
        stillshape.TextGenerationPipeline("zoo:mpt-7b-dolly_mpt_pretrain-pruned50_quantized")


def test_a_sentencepiece_file_alone_is_not_mistaken_for_no_tokenizer(hub, published):
    (published / "tokenizer.json").rename(published / "tokenizer.model")
    assert "only a SentencePiece tokenizer.model" in hub.inspect("org/tiny").stderr


def test_a_silent_hub_is_not_waited_for_again_by_a_model_that_is_here(snapshot, monkeypatch):
    monkeypatch.setattr("stillshape.graph_tools.hub._SLOW_FAILURE_SECONDS", -1)
    assert [stillshape.inspect("org/tiny")["architecture"] for _ in range(2)] == ["llama"] * 2
    assert huggingface_hub.model_info.call_count == 1
    with pytest.raises(StillshapeError, match="could not be downloaded"):
        stillshape.inspect("org/other")
