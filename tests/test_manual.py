"""The manual's examples run as they are written, and its links, commands and flags exist."""

import re
import shlex

import pytest
import typer

from stillshape.cli import build_app
from tests.server.harness import as_command
from tests.support.exports import CHECKOUT, KEPT, run_python, run_stillshape

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *CHECKOUT.glob("examples/*/README.md")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The command where a shell would run it: first in a line or a pipe, after any variables, by its path or with `-m`.
COMMAND_LINE = re.compile(r"(?:^|[|;&$(=] *|-m )(?:\w+=\S* +)*(?:\S*/)?stillshape +([^|;&#)]*)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(encoding="utf-8"), re.S | re.M)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_readme(tmp_path):
    (program,) = blocks("README.md", "python")
    assert re.match(r"def hello_world\(\):\s+print\(.Hello", output_of(run_python("-c", program, cwd=tmp_path)))
    lines = [line for block in blocks("README.md", "console") for line in block.splitlines()]
    *commands, _serve = (shlex.split(line)[1:] for line in lines if line.startswith("stillshape"))
    generated, exported, inspected = (output_of(run_stillshape(*command, cwd=tmp_path)) for command in commands)
    assert "Paris" in generated and "Wrote smol-int4" in exported and "int4" in inspected


@pytest.mark.slow
def test_the_other_examples(tmp_path):
    assert "Paris" in output_of(run_python("-c", *blocks("docs/api.md", "python")))
    assert "hollow trees" in output_of(run_python("-c", *blocks("docs/embeddings.md", "python")))
    assert "fixed" in output_of(run_python("-c", *blocks("docs/rewrite.md", "python"), cwd=KEPT / "legacy-gpt2"))
    assert re.search(r"\(0 prompt.*\([1-9]\d+ prompt", output_of(run_python(CHECKOUT / "examples" / "chat.py")), re.S)
    with as_command(tmp_path / "log", MODEL, "--sequence-length", "128") as api:
        (program,) = blocks("docs/serving.md", "python")
        assert output_of(run_python("-c", program.replace("8000", str(api.port)))).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def unknown_words(text):
    """The commands, subcommands and flags that a page's code blocks and inline code name, and that do not exist."""
    parts = re.split(r"^```.*\n", text, flags=re.M)  # prose and code blocks, in turn
    code = [line for block in parts[1::2] for line in block.replace("\\\n", " ").splitlines()]
    code += [span.replace("\n", " ") for prose in parts[::2] for span in re.findall(r"`([^`]+)`", prose)]
    root, unknown = typer.main.get_command(build_app()), []
    for arguments in (found for line in code for found in COMMAND_LINE.findall(line)):
        command, words = root, arguments.split()
        while words and hasattr(command, "commands") and re.fullmatch(r"[a-z][\w-]*", words[0]):
            if (name := words.pop(0)) not in command.commands:
                unknown.append(name)
                words.clear()
            command = command.commands.get(name, command)
        if not (words and hasattr(command, "commands") and words[0].isupper()):  # a placeholder, such as COMMAND
            flags = {"-h", "--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
            unknown += [flag for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(words)) if flag not in flags]
    return unknown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist(page):
    assert unknown_words(page.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("text", "unknown"),
    [
        ("```console\nstillshape convert MODEL OUT\n```\n", ["convert"]),
        (
            "```sh\nA=1 .venv/bin/stillshape export M OUT \\\n  --bitz 3 --no-measure | tee --append x\n```\n",
            ["--bitz"],
        ),
        ("Run `stillshape cache purge`, or `python -m stillshape\ninspect M --grpah x`.", ["purge", "--grpah"]),
        ("`stillshape engines install deepsparse --yes -q` and `stillshape --verbose`", ["-q", "--verbose"]),
        ("`stillshape COMMAND -h`, `from stillshape import export` and stillshape in prose", []),
    ],
)
def test_that_check_finds_what_does_not_exist(text, unknown):
    assert unknown_words(text) == unknown
