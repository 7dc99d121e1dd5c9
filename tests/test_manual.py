"""The manual's examples run as they are written, and its links and flags exist."""

import re
import shlex

import pytest
import typer

from stillshape.cli import build_app
from tests.server.harness import as_command
from tests.support.exports import CHECKOUT, KEPT, run_python, run_stillshape

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *CHECKOUT.glob("examples/*/README.md")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(encoding="utf-8"), re.S | re.M)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme(tmp_path):
    (program,) = blocks("README.md", "python")
    assert re.match(r"def hello_world\(\):\s+print\(.Hello", output_of(run_python("-c", program, cwd=tmp_path)))
    lines = [line for block in blocks("README.md", "console") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("stillshape")]
    generated, exported, inspected = (output_of(run_stillshape(*command, cwd=tmp_path)) for command in commands)
    assert "Paris" in generated and "Wrote smol-int4" in exported and "int4" in inspected


def test_the_other_examples(tmp_path):
    assert "Paris" in output_of(run_python("-c", *blocks("docs/api.md", "python")))
    assert "fixed" in output_of(run_python("-c", *blocks("docs/rewrite.md", "python"), cwd=KEPT / "legacy-gpt2"))
    assert re.search(r"\(0 prompt.*\([1-9]\d+ prompt", output_of(run_python(CHECKOUT / "examples" / "chat.py")), re.S)
    with as_command(tmp_path / "log", MODEL, "--sequence-length", "128") as api:
        (program,) = blocks("docs/serving.md", "python")
        assert output_of(run_python("-c", program.replace("8000", str(api.port)))).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
    commands = typer.main.get_command(build_app()).commands
    for name, rest in re.findall(r"\bstillshape ([a-z]+)([^`\n#]*)", "".join(blocks(page, "(?:console|sh)"))):
        flags = {flag for parameter in getattr(commands.get(name), "params", ()) for flag in parameter.opts}
        assert name not in commands or set(re.findall(r"--[\w-]+", rest)) <= flags, (name, rest)
