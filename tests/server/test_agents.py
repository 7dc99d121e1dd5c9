"""Other people's agents against a real model that is trained for tools."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.harness import as_command
from tests.support.exports import CHECKOUT, run_python
from tests.test_manual import blocks

pytestmark = pytest.mark.full

MODEL = "ibm-granite/granite-4.0-350m"
FRAMEWORKS = os.environ.get("AGENT_FRAMEWORKS_PYTHON")
WITHOUT_THEM = "set AGENT_FRAMEWORKS_PYTHON to a Python with langchain[openai,anthropic], pydantic-ai and openai-agents"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with as_command(tmp_path_factory.mktemp("granite") / "log", MODEL, "--slots", "4") as api:
        yield api


def run_loops(python, api, *clients):
    command = [python, Path(__file__).with_name("tool_loops.py"), api.url, MODEL, *clients]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) == 2 * len(clients)


def test_the_official_clients(granite):
    run_loops(sys.executable, granite, "openai_chat", "openai_responses", "anthropic_messages")


@pytest.mark.skipif(not FRAMEWORKS, reason=WITHOUT_THEM)
@pytest.mark.parametrize(("framework", "routes"), [("langchain", 3), ("pydantic_ai", 3), ("agents_sdk", 2)])
def test_a_framework(granite, framework, routes):
    run_loops(FRAMEWORKS, granite, *(f"{framework}_{route}" for route in ("chat", "responses", "messages")[:routes]))


def test_the_example(granite):
    done = run_python(CHECKOUT / "examples" / "agent.py", f"{granite.url}/v1")
    assert done.stdout.startswith('get_weather({"city": "Lisbon"})') and "17" in done.stdout, done.stderr


def test_the_manuals_example():
    done = run_python("-c", *blocks("docs/tools.md", "python"))
    assert "{'city': 'Lisbon'}" in done.stdout and "17" in done.stdout, done.stderr
