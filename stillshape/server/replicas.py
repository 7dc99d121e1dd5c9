"""The same app in Ray Serve replicas. This process keeps the port and the gate, and Ray carries each request on."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import secrets
import site
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stillshape.cache import cache_root
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.identity import folder_identity
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.opening.draft import find_draft
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder, find_task
from stillshape.resources import usable_cores
from stillshape.server.app import build_app
from stillshape.server.bodies import without_billing_line
from stillshape.server.errors import ApiError, json_response, queue_full
from stillshape.server.gate import Access, Gate, replay
from stillshape.server.keys import SCOPE_FIELD, Key
from stillshape.server.models import Listing, ServiceSettings
from stillshape.server.running import Backend
from stillshape.server.service import Service

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_SCOPE_FIELDS = ("type", "asgi", "http_version", "method", "scheme", "path", "query_string")
_OPENING_LENGTH = 256  # characters or token ids of a plain prompt
_OUTBOX_MESSAGES = 64
_READY_SECONDS = 2
_USUAL_SLOTS = 8


def routing_key(body: bytes) -> str | None:
    """The same for every turn of a conversation: it covers the messages up to the user's first."""
    try:
        given = json.loads(body)
        if not (opening := given.get("prompt_cache_key")):
            if isinstance(messages := given.get("messages") or given.get("input"), list):
                opening = messages[: [message.get("role") for message in messages].index("user") + 1]
                if isinstance(content := opening[0].get("content"), str):
                    opening[0]["content"] = without_billing_line(content)
            elif messages:
                opening = [{"role": "user", "content": messages}]
            else:
                opening = given["prompt"][:_OPENING_LENGTH]
        return hashlib.sha256(json.dumps(opening, sort_keys=True).encode()).hexdigest()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # any replica will do, if only to refuse it


class Replica:
    def __init__(self, settings: ServiceSettings) -> None:
        self._service = Service(settings)
        self._app = Gate(build_app(self._service), Access())

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's messages, as many at a time as are waiting. Cancelling this cancels the request."""
        outbox: asyncio.Queue[Message] = asyncio.Queue(_OUTBOX_MESSAGES)
        work = asyncio.create_task(self._app({**scope, "headers": []}, replay(body), outbox.put))
        try:
            while True:
                messages = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                yield messages
                if messages[-1]["type"] == "http.response.body" and not messages[-1].get("more_body"):
                    return
        finally:
            work.cancel()

    async def describe(self) -> str:
        return self._service.models.describe()

    async def collect_metrics(self) -> list[Metric]:
        from ray import serve

        label = {"replica": serve.get_replica_context().replica_id.unique_id}
        families = list(self._service.metrics.registry.collect())
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | label) for sample in family.samples]
        return families

    async def check_health(self) -> None:
        try:
            self._service.check_health()
        except ApiError as error:  # which Ray could not send on
            raise StillshapeError(str(error)) from None


class _Gateway:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._deadlines: set[asyncio.Timeout] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from ray.exceptions import RayError
        from ray.serve.exceptions import BackPressureError, RayServeException

        path = scope["path"]
        try:
            async with asyncio.timeout(_READY_SECONDS if path in ("/ready", "/metrics") else None) as deadline:
                self._deadlines.add(deadline)
                try:
                    if path == "/health":
                        await json_response({"status": "ok"})(scope, receive, send)
                    elif path == "/metrics":
                        await (await self._metrics())(scope, receive, send)
                    else:
                        await self._forward(scope, (await receive())["body"], send)
                finally:
                    self._deadlines.remove(deadline)
        except BackPressureError:
            raise queue_full() from None
        except (RayError, RayServeException, TimeoutError):
            raise ApiError(503, "The replica has stopped, or none is running. Try again.") from None

    def give_up(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> None:
        handle = self._handle.options(stream=True, session_id=routing_key(body) or "")
        carried = {field: scope[field] for field in _SCOPE_FIELDS} | {SCOPE_FIELD: tuple(Key.of(scope))}
        replies = handle.respond.remote(carried, body)
        try:
            async for messages in replies:
                for message in messages:
                    await send(message)
        finally:
            replies.cancel()

    async def _metrics(self) -> Response:
        answers = await self._handle.broadcast("collect_metrics").results_async(return_exceptions=True)
        registry = CollectorRegistry()
        registry.register(_Merged(answer for answer in answers if isinstance(answer, list)))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Merged:
    def __init__(self, replicas: Iterable[list[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for families in replicas:
            for family in families:
                if (first := self._families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def on_ray(settings: ServiceSettings, replicas: int, address: str | None) -> Backend:
    """Deploy to the cluster at `address`, or to a private one on this machine. Closing removes what was started."""
    check_requests(settings.sequence_length, settings.threads, settings.slots, None)
    with contextlib.ExitStack() as stack:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        listings = [_with_absolute_paths(each) if address else _converted(each, settings) for each in settings.listings]
        settings = dataclasses.replace(settings, listings=listings)
        if address is None:
            keep_ray_on_this_machine(stack)
        settings = _connect(stack, settings, replicas, address)
        handle = _deploy(stack, settings, replicas)
        gateway, description = _Gateway(handle), handle.describe.remote().result()
        return Backend(gateway, f"{replicas} replicas, each {description}", gateway.give_up, stack.pop_all().close)


def _converted(listing: Listing, settings: ServiceSettings) -> Listing:
    """Once, for all replicas. One of several that fails is left for each of them to refuse."""
    try:
        draft = None if listing.draft_model is None else find_draft(listing.draft_model)
        engine = (
            settings.engine if (task := find_task(listing.model, listing.adapter)) == "generate" else DEFAULT_ENGINE
        )
        folder = find_folder(listing.model, engine, settings.precision, adapter=listing.adapter, task=task)
    except StillshapeError as error:
        if len(settings.listings) == 1:
            raise
        notice(f"{listing.names[0]} could not be opened. {error}")
        return _with_absolute_paths(listing)
    if len(settings.listings) == 1:
        choose_settings(folder, settings.sequence_length)
    draft_path = str(draft.path.absolute()) if draft else None
    path, identity = str(folder.path.absolute()), folder_identity(folder)
    return dataclasses.replace(listing, model=path, draft_model=draft_path, adapter=None, identity=identity)


def _with_absolute_paths(listing: Listing) -> Listing:
    draft, adapter = (each and _absolute(each) for each in (listing.draft_model, listing.adapter))
    return dataclasses.replace(listing, model=_absolute(listing.model), draft_model=draft, adapter=adapter)


def _absolute(model: str) -> str:
    """A hub id stays as it is."""
    path = Path(model).expanduser()
    return str(path.absolute()) if path.exists() else model


def keep_ray_on_this_machine(stack: contextlib.ExitStack) -> None:
    """Call before Ray is imported. Whoever reaches Ray's ports can run code, so they open on loopback only."""
    # Each replica has one port that Ray Serve opens on every interface. It needs this token.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, Ray's switch for that on Linux too
    # Even with statistics off, Ray asks the clouds' metadata services where it is, unless this file is in its home.
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stillshape-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(STILLSHAPE_CACHE=str(cache_root()), PYTHONUSERBASE=site.getuserbase(), HOME=str(home))


def _connect(
    stack: contextlib.ExitStack, settings: ServiceSettings, replicas: int, address: str | None
) -> ServiceSettings:
    """Returns the settings with each replica's share of the cores."""
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    stack.callback(ray.shutdown)
    if address is None:
        threads = settings.threads or max(usable_cores() // replicas, 1)
        ray.init("local", num_cpus=threads * replicas, include_dashboard=False, object_store_memory=1 << 28, **quiet)
        return dataclasses.replace(settings, threads=threads)
    try:
        ray.init(address, **quiet)
    except (OSError, ValueError, RuntimeError) as error:
        raise StillshapeError(f"Cannot join the Ray cluster at {address}: {error}") from None
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    fitting = (count for count in range(max(cores), 0, -1) if sum(each // count for each in cores) >= replicas)
    return dataclasses.replace(settings, threads=settings.threads or next(fitting, 1))


def _deploy(stack: contextlib.ExitStack, settings: ServiceSettings, replicas: int) -> Any:
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    assert settings.threads
    if (free := ray.available_resources().get("CPU", 0)) < replicas * settings.threads:
        raise StillshapeError(
            f"{replicas} replicas of {settings.threads} threads need more than the cluster's {free:g} free CPUs. "
            "Lower --replicas or --threads."
        )
    places = ((settings.slots or _USUAL_SLOTS) + settings.queue) * len(settings.listings)
    places *= 2 if len(settings.key_names) > 1 else 1  # the replica itself keeps a share for each key
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": settings.threads},
        max_ongoing_requests=places,  # then the next replica takes it
        max_queued_requests=max(settings.queue, replicas * _USUAL_SLOTS),
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER,
            request_router_kwargs={"num_fallback_replicas": replicas - 1},  # a busy key may overflow onto any of them
        ),
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=3,
        logging_config={"enable_access_log": False},
    )
    name = f"stillshape-{os.urandom(4).hex()}"
    serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
    stack.callback(serve.delete, name)
    try:
        return serve.run(deployment.bind(settings), name=name, route_prefix=None)
    except RuntimeError as error:  # it holds the replica's traceback
        raise StillshapeError(f"A replica could not start: {str(error).strip().splitlines()[-1]}") from None
