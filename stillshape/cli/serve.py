import importlib.util
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillshape import system
from stillshape.cli import arguments
from stillshape.errors import StillshapeError, install_hint
from stillshape.pipelines.engines import DEFAULT_ENGINE

_KEY_VARIABLE = "STILLSHAPE_API_KEY"
_EXTRAS = {"server": ("fastapi", "uvicorn", "prometheus_client"), "ray": ("ray", "mmh3")}


def serve(
    models: Annotated[
        list[str],
        Argument(metavar="[NAME=]MODEL...", help="Each is a Hugging Face id, a model's folder or a GGUF file."),
    ],
    host: Annotated[str, Option("--host", help="0.0.0.0 lets other machines connect, with a key.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_keys: Annotated[
        list[str] | None, Option("--api-key", help=f"Require this key. May be repeated. Default: ${_KEY_VARIABLE}.")
    ] = None,
    key_file: Annotated[
        Path | None, Option("--api-keys", metavar="FILE", help="Each line is a name and a key.")
    ] = None,
    names: Annotated[list[str] | None, Option("--model-name", help="What clients call it. May be repeated.")] = None,
    slots: arguments.Slots = None,
    cache_memory: Annotated[
        str | None,
        Option("--cache-memory", metavar="SIZE", help="For keys and values, such as 2GB. All models share it."),
    ] = None,
    cache_disk: Annotated[
        str | None, Option("--cache-disk", metavar="SIZE", help="Keep long prompts on disk too, such as 20GB of them.")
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
    """Serve models through the APIs of OpenAI, Anthropic and Ollama."""
    if not (api_keys or key_file) and _KEY_VARIABLE in os.environ:
        api_keys = [os.environ[_KEY_VARIABLE]]
    uses_ray = replicas is not None or ray_address is not None
    if uses_ray:
        system.require_linux("Ray, and so --replicas,")
    _require_extras(["server", "ray"] if uses_ray else ["server"])
    from stillshape.server import running
    from stillshape.server.gate import Access, read_origin
    from stillshape.server.keys import read_keys
    from stillshape.server.models import ServiceSettings, read_listings
    from stillshape.server.replicas import on_ray

    keys = read_keys(api_keys or (), key_file)
    access = Access(keys, [read_origin(origin) for origin in cors or ()], allow_anyone)
    settings = ServiceSettings(
        read_listings(models, names or (), draft_model, adapter),
        engine,
        precision,
        sequence_length,
        threads,
        slots,
        queue,
        cache_memory=_read_size("--cache-memory", cache_memory),
        cache_disk=_read_size("--cache-disk", cache_disk),
        key_names=[key.name for key in keys],
    )
    with running.bind(host, port, access) as listener:
        backend = on_ray(settings, replicas or 1, ray_address) if uses_ray else running.one_process(settings)
        running.run(listener, backend, access, drain_seconds)


def _read_size(flag: str, text: str | None) -> int | None:
    import pydantic

    if text is None:
        return None
    try:
        return int(pydantic.TypeAdapter(Annotated[pydantic.ByteSize, pydantic.Field(gt=0)]).validate_python(text))
    except pydantic.ValidationError:
        raise StillshapeError(f"{flag} must be a size such as 2GB or 512MiB, not {text!r}.") from None


def _require_extras(extras: list[str]) -> None:
    if missing := [name for extra in extras for name in _EXTRAS[extra] if not importlib.util.find_spec(name)]:
        raise StillshapeError(f"{missing[0]} is not installed. {install_hint(*extras)}.")
