"""One turn of a coding agent against a server of its own. Run it where there is no network but loopback.

    python -m tests.server.coding_agents AGENT NODE_MODULES MODEL FOLDER

Each request's route, status, body and token counts go to FOLDER/requests.json. The agents' set-up is the manual's.
"""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

from stillshape.server import running
from stillshape.server.gate import Access
from stillshape.server.models import Listing, ServiceSettings
from stillshape.server.service import Service
from tests.server.harness import wait_until
from tests.support.scripted import saying

KEY, ADDRESS = "unused", "http://127.0.0.1:8000"
TASK = "Run the shell command `cat note.txt` with your tool, and tell me what it prints."
NOTE = "The heron stands in the reeds."


def codex(modules, model, home):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        f'model = "{model}"\nmodel_provider = "stillshape"\n\n[model_providers.stillshape]\n'
        f'name = "Stillshape"\nbase_url = "{ADDRESS}/v1"\nenv_key = "STILLSHAPE_API_KEY"\n'
    )
    return [modules / ".bin" / "codex", "exec", "--skip-git-repo-check", TASK], {"STILLSHAPE_API_KEY": KEY}


def claude(modules, model, home):
    variables = {"ANTHROPIC_BASE_URL": ADDRESS, "ANTHROPIC_AUTH_TOKEN": KEY}
    variables |= dict.fromkeys(("ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_HAIKU_MODEL"), model)
    return [modules / ".bin" / "claude", "--print", TASK], variables


def opencode(modules, model, home):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{ADDRESS}/v1", "apiKey": KEY}}
    (folder := home / ".config" / "opencode").mkdir(parents=True)
    settings = {"model": f"stillshape/{model}", "provider": {"stillshape": provider | {"models": {model: {}}}}}
    (folder / "opencode.json").write_text(json.dumps(settings))
    return [modules / ".bin" / "opencode", "run", TASK], {}


def recording(app, model, seen, script):
    """With a script, the model writes that until a result has come back."""
    prepare, latest = model.prepare, []
    model.prepare = lambda *arguments, **named: latest.append(made := prepare(*arguments, **named)) or made

    turn = asyncio.Lock()  # the script is one for the whole process

    async def record(scope, receive, send):
        async with turn:
            await answer(scope, receive, send)

    async def answer(scope, receive, send):
        message = await receive()
        seen.append(entry := {"path": scope["path"], "body": message["body"].decode(), "status": None})

        async def replayed():
            return message

        async def sending(event):
            entry["status"] = entry["status"] or event.get("status")
            await send(event)

        words = "It prints a note." if NOTE in entry["body"] or '"tools"' not in entry["body"] else script
        try:
            with saying(model.tokenizer, words) if script else contextlib.nullcontext():
                await app(scope, replayed, sending)
        except Exception as error:
            entry |= {"status": getattr(error, "status", 500), "error": str(error)}
            raise
        if entry["status"] == 200 and latest and (generation := (request := latest[-1][0]).generation):
            counts = {"prompt": len(request.prompt.token_ids), "cached": request.cached_tokens}
            entry |= {**counts, "new": len(generation.token_ids), "text": generation.text}

    return record


def main(agent, modules, model, folder, script=""):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "an agent must not reach any other machine"
    home, work, seen = Path(folder, "home"), Path(folder, "work"), []
    for each in home, work:
        each.mkdir(parents=True)
    (work / "note.txt").write_text(NOTE + "\n")
    service = Service(ServiceSettings([Listing(model)]))
    app = recording(running.build_app(service), (served := service.models.find(None)).loaded, seen, script)
    server = running.Server(running.Backend(app, "", service.give_up, service.close), Access(), 1)
    thread = threading.Thread(target=server.run, args=([running.bind("127.0.0.1", 8000, Access())],))
    thread.start()
    try:
        wait_until(lambda: server.started)
        command, variables = globals()[agent](Path(modules), served.names[0], home)
        path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
        variables |= {"HOME": str(home), "PATH": path}
        subprocess.run(command, cwd=work, env=variables, stdin=subprocess.DEVNULL, timeout=900, check=True)
    finally:
        Path(folder, "requests.json").write_text(json.dumps(seen))
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
