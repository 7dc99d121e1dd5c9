from pathlib import Path
from typing import Annotated

import typer

from stillshape import cache as store
from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.folder import folder_bytes
from stillshape.prompt_store import prompts_folder, stored_files

cache = typer.Typer(help="List the converted models that are kept, or clear them.")


@cache.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    sizes = {entry.name: folder_bytes(entry) for entry in store.entries()}
    if prompts := stored_files(prompts_folder()):
        sizes["prompts, from serve --cache-disk"] = sum(status.st_size for status in prompts.values())
    for name, size in sizes.items():
        print(f"{format_bytes(size):>10}  {name}")
    print(f"{format_bytes(sum(sizes.values())):>10}  in {store.cache_root()}")


@cache.command()
def clear(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub id, a source folder or a listed name. Default: all.")
    ] = None,
) -> None:
    """Remove one model's conversions, or all of them and the kept prompts. Each is made again when it is needed."""
    if model is None:
        entries = store.entries()
    else:
        path = Path(model).expanduser()
        entries = store.entries_of(path.resolve().name if model and path.is_dir() else model.partition("@")[0])
        if not entries:
            raise StillshapeError(f"The cache holds nothing of {model!r}. `stillshape cache` lists what it holds.")
    size = sum(map(folder_bytes, entries))
    if model is None:
        store.clear()
        for path, status in stored_files(prompts_folder()).items():
            path.unlink(missing_ok=True)
            size += status.st_size
    else:
        store.remove(entries)
    print(f"Removed {format_bytes(size)} from {store.cache_root()}")
