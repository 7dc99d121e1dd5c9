import typer

from stillshape import cache as store
from stillshape.console import format_bytes
from stillshape.folder import folder_bytes

cache = typer.Typer(help="List the converted models that are kept, or clear them.")


@cache.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    sizes = {entry.name: folder_bytes(entry) for entry in store.entries()}
    for name, size in sizes.items():
        print(f"{format_bytes(size):>10}  {name}")
    print(f"{format_bytes(sum(sizes.values())):>10}  in {store.cache_root()}")


@cache.command()
def clear() -> None:
    """Remove every converted model. Each is converted again when it is next used."""
    size = sum(folder_bytes(entry) for entry in store.entries())
    store.clear()
    print(f"Removed {format_bytes(size)} from {store.cache_root()}")
