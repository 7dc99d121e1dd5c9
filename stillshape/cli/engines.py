import sys
import textwrap
from typing import Annotated

import typer

from stillshape.errors import StillshapeError
from stillshape.pipelines.engines import ENGINE_TYPES, find_engine_type

engines = typer.Typer(help="List the engines that can run here, or install one.")


@engines.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    for name, engine in ENGINE_TYPES.items():
        try:
            engine.require_available()
            print(f"{name:<13}usable       forms: {', '.join(engine.openers)}")
        except StillshapeError as problem:
            print(f"{name:<13}unavailable  {problem}")


@engines.command()
def install(
    name: Annotated[str, typer.Argument(metavar="ENGINE", help="An engine that needs an environment of its own.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Accept the licence without being asked.")] = False,
    python: Annotated[str | None, typer.Option("--python", help="The Python to build the environment with.")] = None,
) -> None:
    """Show an engine's licence, then build its environment."""
    engine = find_engine_type(name)
    installer = engine.load_installer()
    if installer is None:
        engine.require_available()
        print(f"{name} is usable already.")
        return
    print(textwrap.fill(installer.LICENCE, 100))
    if not yes:
        print("Accept the licence and install? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise StillshapeError("The licence was not accepted, so nothing was installed. --yes accepts it.")
    print(f"{name} is ready in {installer.install(python)}")
