"""The current Codex, Claude Code and opencode, with nothing set but the address, the key and the model's name."""

import json
import shutil
import subprocess
import sys

import pytest

import stillshape
from tests.server.coding_agents import NOTE
from tests.support.exports import CHECKOUT
from tests.support.scripted import chat_checkpoint

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not all(map(shutil.which, ("npm", "unshare", "ip"))), reason="needs npm, unshare and ip"),
]

GRANITE = "ibm-granite/granite-4.0-350m"
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
CALLS = {
    "codex": {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}},
    "claude": {"name": "Bash", "arguments": {"command": "cat note.txt"}},
    "opencode": {"name": "bash", "arguments": {"command": "cat note.txt"}},
}


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("agents"), ["@openai/codex", "@anthropic-ai/claude-code", "opencode-ai"]
    subprocess.run(["npm", "install", "--prefix", folder, *packages], check=True, timeout=900)
    return folder / "node_modules"


def check_turn(agent, node_modules, model, folder, script=""):
    program = [sys.executable, "-m", "tests.server.coding_agents", agent, node_modules, model, folder, script]
    subprocess.run([*ONLY_LOOPBACK, *map(str, program)], cwd=CHECKOUT, check=True)
    requests = [each for each in json.loads((folder / "requests.json").read_text()) if each["path"].startswith("/v1/")]
    assert {each["status"] for each in requests} == {200}, [each.get("error") for each in requests]
    first, second, *_ = (each for each in requests if '"tools"' in each["body"])
    assert NOTE not in first["body"] and NOTE in second["body"]
    assert second["cached"] >= first["prompt"] > 2000


@pytest.mark.parametrize("agent", CALLS)
def test_a_turn_with_a_scripted_model(node_modules, tmp_path, agent):
    """Its small vocabulary makes a token of nearly every byte."""
    model = chat_checkpoint(tmp_path / "scripted", length=200_000)
    check_turn(agent, node_modules, model, tmp_path, f"<tool_call>\n{json.dumps(CALLS[agent])}\n</tool_call>")


def test_a_turn_with_granite(node_modules, tmp_path):
    exported = stillshape.export(GRANITE, tmp_path / "granite")
    check_turn("opencode", node_modules, exported, tmp_path)
