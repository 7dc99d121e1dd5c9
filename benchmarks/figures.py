"""Measures the manual's tables again, and writes them: python -m benchmarks.figures [--fork BUILD] [WORD ...]

Each table lies between two marks, and the first names the command that prints it. Words choose among those commands.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.cache import CHECKOUT, BenchmarkError, say

BEGIN = "<!-- Written by `{}`, down to the closing mark. -->"
END = "<!-- End of the written part. -->"
_MARK = re.compile(re.escape(BEGIN).replace(r"\{\}", r"(python -m benchmarks\.[^`]+)"))
_FORK = "BUILD"  # in a command, it stands for a build of ik_llama.cpp


def commands(folder: Path = CHECKOUT / "docs") -> list[tuple[Path, str]]:
    return [(page, found) for page in sorted(folder.glob("*.md")) for found in _MARK.findall(page.read_text("utf-8"))]


def replace_results(page: Path, command: str, results: str) -> None:
    begin = BEGIN.format(command)
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    old, found, after = rest.partition(END)
    if not found or _MARK.search(old):
        raise BenchmarkError(f"{page} has lost the marks that the results go between:\n{begin}\n{END}")
    page.write_text(f"{before}{begin}\n\n{results.strip()}\n\n{END}{after}", encoding="utf-8")


def measure(page: Path, command: str, fork: Path | None) -> bool:
    """A command that fails leaves its table as it was."""
    if _FORK in command and fork is None:
        say(f"skipping `{command}`: it needs --fork")
        return False
    say(f"running `{command}`")
    words = [word.replace(_FORK, shlex.quote(str(fork))) for word in shlex.split(command)[1:]]
    done = subprocess.run([sys.executable, *words], cwd=CHECKOUT, stdout=subprocess.PIPE, encoding="utf-8")
    print(done.stdout, flush=True)
    if not done.returncode:
        replace_results(page, command, done.stdout)
    return not done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="such as headline or gguf_files. Default: all")
    parser.add_argument("--fork", type=lambda text: Path(text).resolve(), metavar=_FORK, help="of ik_llama.cpp")
    arguments, every = parser.parse_args(), commands()
    words = {command: set(command.replace("benchmarks.", "").split()) for _, command in every}
    if unknown := set(arguments.words).difference(*words.values()):
        parser.error(f"no command has the word {min(unknown)!r}")
    chosen = [each for each in every if not arguments.words or words[each[1]] & set(arguments.words)]
    if failed := [command for page, command in chosen if not measure(page, command, arguments.fork)]:
        sys.exit("error: these tables were not written:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
