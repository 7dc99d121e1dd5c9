"""The `stillshape` command. Each command is a function in a file of its own name."""

import importlib
import io
import os
import sys
from typing import Annotated

import typer

import stillshape
from stillshape.errors import StillshapeError

_COMMANDS = ("generate", "chat", "export", "rewrite", "inspect", "verify", "benchmark", "serve", "engines", "cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(stillshape.__version__)
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Fast text generation on ordinary CPUs."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS:
        command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # models write any character, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8" if sys.stdout.encoding == "ascii" else None, errors="replace")
    try:
        try:
            build_app()(prog_name="stillshape")
        finally:
            sys.stdout.flush()
    except StillshapeError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        subject = error.filename or "Cannot write the output"
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {subject}: {error.strerror or error}.")
