"""DeepSparse's own environment: its last release needs an older Python and onnx than Stillshape does."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from stillshape import cache
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.publishing import locked

VERSION = "1.8.0"
LICENCE = (
    f"DeepSparse {VERSION} is not open source. Neural Magic's DeepSparse Community License allows it solely for "
    "evaluation in development and testing environments, and not for production use. It forbids offering it as a "
    "service, redistributing it and reverse engineering it. The full text is the LICENSE file of the package."
)
# Without these, importing DeepSparse reports to its maker and asks for newer versions.
OFFLINE = {"NM_DISABLE_ANALYTICS": "1", "NM_VERSION_CHECK": "false", "ORT_DISABLE_TELEMETRY": "1"}

_PYTHONS = ("3.11", "3.10", "3.9", "3.8")
_COMPLETE = "stillshape-installed"  # written last


def environment() -> Path:
    chosen = os.environ.get("STILLSHAPE_DEEPSPARSE")
    return Path(chosen).expanduser().absolute() if chosen else cache.cache_root() / "engines" / f"deepsparse-{VERSION}"


def interpreter() -> Path:
    return environment() / "bin" / "python"


def problem() -> str | None:
    if refusal := _platform_problem():
        return refusal
    if not (environment() / _COMPLETE).exists() or not interpreter().exists():
        return "DeepSparse is not installed. Run `stillshape engines install deepsparse`."
    return None


def install(python: str | None = None) -> Path:
    """Build the environment, unless it is there and works. A virtual environment cannot be moved into place."""
    if refusal := _platform_problem():
        raise StillshapeError(refusal)
    home = environment()
    chosen = None if python is None else _check_chosen(python)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with locked(home):
            if problem() is None and _run(interpreter(), "-I", "-c", "import deepsparse").returncode == 0:
                return home
            _build(home, chosen or find_python())
    except OSError as error:
        raise StillshapeError(f"Cannot write {home}: {error.strerror}.") from None
    return home


def find_python() -> str:
    found = next((candidate for candidate in _candidates() if _version(candidate) in _PYTHONS), None)
    if found is None:
        raise StillshapeError(
            "DeepSparse needs Python 3.8 to 3.11, and there is none on the PATH. Name one with --python, or install "
            "uv, which fetches one."
        )
    return found


def _candidates() -> Iterator[str]:
    yield sys.executable
    yield from filter(None, (shutil.which(f"python{version}") for version in (*_PYTHONS, "3", "")))
    if uv := shutil.which("uv"):
        yield _run(uv, "python", "find", "--system", _PYTHONS[0]).stdout.strip()
        notice(f"asking uv for Python {_PYTHONS[0]}")
        _run(uv, "python", "install", _PYTHONS[0])
        yield _run(uv, "python", "find", "--system", _PYTHONS[0]).stdout.strip()


def _check_chosen(python: str) -> str:
    python = os.path.expanduser(python)
    if (version := _version(python)) not in _PYTHONS:
        what = f"is Python {version}" if version else "is not a Python that runs"
        raise StillshapeError(f"{python} {what}, and DeepSparse needs 3.8 to 3.11.")
    return python


def _version(python: str) -> str | None:
    done = _run(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    return done.stdout.strip() if done.returncode == 0 else None


def _build(home: Path, python: str) -> None:
    started = home / "stillshape-started"
    if home.exists() and any(home.iterdir()) and not started.exists():
        raise StillshapeError(f"{home} holds files that Stillshape did not write. Choose a new or empty folder.")
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    started.touch()
    notice(f"installing DeepSparse {VERSION} into {home} with {python}")
    steps: dict[str, list[str | Path]] = {
        "create a virtual environment": [python, "-m", "venv", home],
        "install DeepSparse": [interpreter(), "-I", "-m", "pip", "install", "--no-compile", f"deepsparse=={VERSION}"],
        "import DeepSparse": [interpreter(), "-I", "-c", "import deepsparse"],
    }
    for what, command in steps.items():
        if (done := _run(*command)).returncode:
            shutil.rmtree(home, ignore_errors=True)
            last_lines = (done.stderr.strip() or done.stdout.strip()).splitlines()[-3:]
            raise StillshapeError(f"Could not {what}: {' '.join(last_lines)}")
    (home / _COMPLETE).touch()


def _run(*command: str | Path) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, env=os.environ | OFFLINE, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def _platform_problem() -> str | None:
    if platform.system() != "Linux":
        return f"DeepSparse runs on Linux only, and this is {platform.system()}."
    return None
