"""What the command line must not do to a user who gives no flag for it."""

import io
import json
import sys
import unicodedata

import pytest
import typer

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.cli import build_app
from stillshape.cli.chat import chat
from stillshape.cli.generate import generate
from stillshape.console import notice
from tests.support.scripted import chat_checkpoint, saying

COMMANDS = typer.main.get_command(build_app()).commands
FLAGS = [(name, flag) for name, each in COMMANDS.items() for flag in each.params if flag.param_type_name == "option"]


@pytest.mark.parametrize(("name", "flag"), FLAGS, ids=lambda value: getattr(value, "name", value))
def test_a_flag_takes_several_values_or_refuses_the_second(name, flag):
    command = COMMANDS[name]
    needed = ["1"] * sum(each.param_type_name == "argument" and each.required for each in command.params)
    needed += [
        word
        for each in command.params
        if each.required and each is not flag and each.opts[0][0] == "-"
        for word in (each.opts[0], "1")
    ]
    if flag.multiple:
        assert list(
            command.make_context(name, [*needed, flag.opts[0], "1", f"{flag.opts[0]}=2"]).params[flag.name]
        ) == ["1", "2"]
    elif flag.is_flag and not flag.secondary_opts:
        assert command.make_context(name, [*needed, flag.opts[0], flag.opts[0]]).params[flag.name] is True
    else:
        twice = [flag.opts[0], *flag.secondary_opts] if flag.is_flag else [flag.opts[0], "1", f"{flag.opts[0]}=2"]
        with pytest.raises(StillshapeError, match=f"{flag.opts[0]}.* is given 2 times"):
            command.make_context(name, [*needed, *twice])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("agent"))


CONTROLS = "".join(chr(code) for code in range(256) if unicodedata.category(chr(code)) == "Cc")


@pytest.mark.parametrize("command", ["generate", "generate --chat", "chat"])
def test_a_terminal_gets_no_control_character_and_a_pipe_gets_the_text(folder, monkeypatch, command):
    script = f"<think>a\x1b]52;c;eA==\x07b</think>c\x1b[2J{CONTROLS}d"

    def run(stream):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Go\n")))
        monkeypatch.setattr(sys, "stdout", stream), monkeypatch.setattr(sys, "stderr", stream)
        with saying(TextGenerationPipeline(folder, num_threads=1).tokenizer, script):
            chat(str(folder), threads=1) if command == "chat" else generate(
                str(folder), as_chat="--" in command, threads=1
            )
        notice(CONTROLS)
        return stream.getvalue()

    assert f"c\x1b[2J{CONTROLS}d" in run(io.StringIO(newline=""))
    shown = run(Terminal(newline=""))
    assert set(shown) & set(CONTROLS) == {"\t", "\n"} and r"a\x1b]52;c;eA==\x07b" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_prompt_file_keeps_a_lone_carriage_return(folder, tmp_path, capsys, encoding):
    (file := tmp_path / "prompt").write_bytes("10%\r20%\r\né\r\n".encode(encoding))
    generate(str(folder), prompt_file=file, max_new_tokens=1, threads=1, as_json=True)
    assert json.loads(capsys.readouterr().out)["prompt"] == "10%\r20%\né"
