"""The `stillshape` command. Each command is a function in a file of its own name."""

import importlib
import io
import os
import sys
from collections import Counter
from typing import Annotated, Any

import typer
import typer.core

import stillshape
from stillshape import system
from stillshape.console import show
from stillshape.errors import StillshapeError

_COMMANDS = (
    "generate",
    "chat",
    "embed",
    "export",
    "rewrite",
    "inspect",
    "verify",
    "benchmark",
    "serve",
    "engines",
    "cache",
)


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Left alone, a flag that is given twice would keep its last value."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            is_switch = getattr(flag, "is_flag", False) and not flag.secondary_opts
            if count > 1 and not (flag.multiple or is_switch):
                raise StillshapeError(
                    f"{' or '.join([*flag.opts, *flag.secondary_opts])} is given {count} times, and takes one value."
                )
        return super().parse_args(ctx, args)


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
            for subcommand in command.registered_commands:
                subcommand.cls = _Command
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=_Command)(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # models write any character, whatever the locale
        is_narrow = sys.stdout.encoding == "ascii" or system.IS_WINDOWS  # whose pipes and files get an old code page
        sys.stdout.reconfigure(encoding="utf-8" if is_narrow else None, errors="replace")
    for stream in (sys.stdin, sys.stderr) if system.IS_WINDOWS else ():
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        try:
            build_app()(prog_name="stillshape")
        finally:
            sys.stdout.flush()
    except StillshapeError as error:
        show(f"error: {error}", sys.stderr)
        sys.exit(1)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        subject = error.filename or "Cannot write the output"
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {subject}: {error.strerror or error}.")
