"""A Windows Python under Wine, with our wheel in it. The workarounds here are for Wine 8, and none is the product's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import foreign_python
from tests.support.exports import CHECKOUT

HOME = CHECKOUT / "build" / "wine"
PYTHON = HOME / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
# pip reads a requirement's markers for the system that it runs on, so those for Windows alone are named here.
REQUIREMENTS = ["colorama", "filelock", "platformdirs", "psutil", "pytest", "hypothesis", "jsonschema", "openai"]
VARIABLES = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b",  # numpy aborts with Wine's own C library
    "LC_ALL": "C.UTF-8",
}
# Rust's standard library asks this library for random bytes, and Wine 8 lacks it.
_RANDOM_BYTES = """
__declspec(dllimport) unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long count) { return SystemFunction036(to, count); }
"""


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def start(*arguments, cwd=HOME, variables=None, **options):
    """Output must go to a pipe: under Wine 8, Python cannot write to a file that it inherits."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "STILLSHAPE_"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    command = ["wine", PYTHON / "python.exe", *arguments]
    return subprocess.Popen(command, cwd=cwd, env=inherited | VARIABLES | (variables or {}), **pipes | options)


def run(*arguments, text="", **options):
    with start(*arguments, errors="replace", **options) as process:
        output, errors = process.communicate(text)
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def set_up():
    """All but our own wheel is kept between runs."""
    (wheel,) = (CHECKOUT / "wheelhouse").glob("*-win_amd64.whl")
    if not (HOME / "ready").exists():
        _install_wine()
        foreign_python.create(PYTHON, "win-64")
        foreign_python.install(PACKAGES, ["win_amd64"], f"{wheel}[server,tables]", *REQUIREMENTS)
        (PACKAGES / "sitecustomize.py").write_text('import sys\n\nsys.modules["_wmi"] = None  # it crashes\n')
        (HOME / "random.c").write_text(_RANDOM_BYTES)
        library = "-shared", "-ladvapi32", "-o", PYTHON / "bcryptprimitives.dll"
        _call(sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", HOME / "random.c", *library)
        (HOME / "ready").touch()
    foreign_python.install(PACKAGES, ["win_amd64"], "--no-deps", wheel)


def _install_wine():
    HOME.mkdir(parents=True, exist_ok=True)
    if not shutil.which("wine"):
        _call(*["sudo"] * bool(os.getuid()), "apt-get", "install", "-y", "--no-install-recommends", "wine", "wine64")
    _call("winecfg", "-v", "win10")


def _call(*command):
    subprocess.run(command, check=True, env=os.environ | VARIABLES, stdout=sys.stderr)  # a benchmark's is its table
