import importlib.util
import os
from typing import Annotated

from typer import Option

from stillshape.cli import arguments
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.engines import DEFAULT_ENGINE

_KEY_VARIABLE = "STILLSHAPE_API_KEY"
_EXTRAS = {"server": ("fastapi", "uvicorn", "prometheus_client"), "ray": ("ray", "mmh3")}


def serve(
    model: arguments.Model,
    host: Annotated[str, Option("--host", help="0.0.0.0 lets other machines connect, with a key.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option("--api-key", help=f"Require this key. Default: ${_KEY_VARIABLE}.")] = None,
    names: Annotated[list[str] | None, Option("--model-name", help="What clients call it. May be repeated.")] = None,
    slots: arguments.Slots = None,
    cache_memory: Annotated[
        str | None, Option("--cache-memory", metavar="SIZE", help="For keys and values, such as 2GB. Slots share it.")
    ] = None,
    queue: Annotated[int, Option("--queue", min=0, help="Sequences that may wait for a slot.")] = 64,
    drain_seconds: Annotated[int, Option("--drain-seconds", min=0, help="Time to finish after SIGTERM.")] = 25,
    replicas: Annotated[int | None, Option("--replicas", min=1, help="Run this many copies on Ray Serve.")] = None,
    ray_address: Annotated[str | None, Option("--ray-address", help="Use this Ray cluster, not a local one.")] = None,
    cors: Annotated[
        list[str] | None,
        Option("--cors", metavar="ORIGIN", help="Let pages from this origin call it. May be repeated."),
    ] = None,
    allow_anyone: Annotated[
        bool, Option("--allow-anyone", help="With no key, still listen off loopback and answer under any host name.")
    ] = False,
    engine: arguments.Engine = DEFAULT_ENGINE,
    precision: arguments.Precision = None,
    sequence_length: arguments.SequenceLength = None,
    threads: arguments.Threads = None,
    draft_model: arguments.DraftModel = None,
    adapter: arguments.Adapter = None,
) -> None:
    """Serve a model through the OpenAI and Anthropic APIs."""
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise StillshapeError("The API key must be printable ASCII, not empty, and have no space at either end.")
    uses_ray = replicas is not None or ray_address is not None
    _require_extras(["server", "ray"] if uses_ray else ["server"])
    from stillshape.server import running
    from stillshape.server.gate import Access, read_origin
    from stillshape.server.replicas import on_ray
    from stillshape.server.service import ServiceSettings

    access = Access(key, [read_origin(origin) for origin in cors or ()], allow_anyone)
    settings = ServiceSettings(
        model,
        engine,
        precision,
        sequence_length,
        threads,
        slots,
        queue,
        names or (),
        [model],
        draft_model,
        adapter,
        cache_memory=None if cache_memory is None else _read_size(cache_memory),
    )
    with running.bind(host, port, access) as listener:
        backend = on_ray(settings, replicas or 1, ray_address) if uses_ray else running.one_process(settings)
        running.run(listener, backend, access, drain_seconds)


def _read_size(text: str) -> int:
    import pydantic

    try:
        return int(pydantic.TypeAdapter(Annotated[pydantic.ByteSize, pydantic.Field(gt=0)]).validate_python(text))
    except pydantic.ValidationError:
        raise StillshapeError(f"--cache-memory must be a size such as 2GB or 512MiB, not {text!r}.") from None


def _require_extras(extras: list[str]) -> None:
    if missing := [name for extra in extras for name in _EXTRAS[extra] if not importlib.util.find_spec(name)]:
        raise StillshapeError(f"{missing[0]} is not installed. {install_hint(*extras)}.")
