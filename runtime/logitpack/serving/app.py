"""The application, what happens around each request, and the life of the process."""

import asyncio
import hmac
import ipaddress
import logging
import re
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import anyio
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitpack.errors import Error, InputError
from logitpack.model import Model
from logitpack.serving import Limits, Settings, decisions, manifest, openai, pooling
from logitpack.serving.replies import HTTPError, event
from logitpack.serving.requests import AppState

_LOOPBACK_HOSTS = ("localhost", "*.localhost", "127.0.0.1", "[::1]")
_CLIENT_LEFT = 499  # nginx records this status too.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MANIFEST_PATHS = {getattr(route, "path", None) for route in manifest.router.routes}
_FOLDERS = re.compile(r"(?<![\w/.])/(?:[^\s/'\"]+/)+(?=[^\s/])")
# This is longer than clients keep a connection, so that none writes to a closing socket.
_KEEP_ALIVE_SECONDS = 75
_UNREAD_SECONDS = 60.0  # A client that reads none of its reply for this long is dropped.
_UNREAD_SECONDS_AT_EXIT = 5.0
_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STATS = {
    "forwards": "Packs and decoding steps.",
    "tokens_requested": "Tokens that one forward per prompt would have been fed.",
    "tokens_computed": "Tokens fed, with shared beginnings counted once.",
    "tokens_cached": "Tokens taken from the prefix cache.",
    "tokens_padded": "Slots of packs that held padding.",
    "compilations": "Graphs compiled.",
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    """Who may use the server. Without a key, any web page that its user opens could reach it."""

    api_key: str | None = None
    hosts: Sequence[str] = _LOOPBACK_HOSTS  # The pages of these may use it without a key.
    checks_host: bool = True  # A request must be addressed to one of `hosts`.


def serve(
    load: Callable[[], Model],
    host: str,
    port: int,
    limits: Limits,
    settings: Settings,
    api_key: str | None,
    allowed_hosts: Sequence[str],
) -> None:
    """Return after SIGTERM, once every request in flight has its answer."""
    # The port is claimed first, so that a busy one shows before a long compile.
    with _bind(host, port) as listener, load() as model:
        # This compiles every graph, and pays for the first use of each kind of call.
        model.warm_up(generate=True)
        if "generate" in model.info["tasks"]:
            model.score([([0], [0])], top_logprobs=1)
            model.generate([[0]], max_new_tokens=1)

        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        shown = f"[{address}]" if ":" in address else address
        hosts = [name.lower() for name in (*_LOOPBACK_HOSTS, host, shown, *allowed_hosts)]
        checks_host = bool(allowed_hosts) or (is_local and api_key is None)
        config = uvicorn.Config(
            create_app(model, limits, settings, Access(api_key, hosts, checks_host)),
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = Server(config)
        signals = []

        def on_signal(number: int, frame: Any) -> None:
            signals.append(number)
            server.handle_exit(number, frame)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        listener.listen(config.backlog)
        if api_key is None and not is_local:
            _log.warning("anyone who can reach this port can use the model; see --api-key")
        _log.info("listening at http://%s:%d", shown, port)
        # The thread that loaded the model also steps it. Another would start a second team of
        # OpenMP threads, and with more of them than cores, they sleep between kernels.
        with ThreadPoolExecutor(1, "logitpack-http") as thread:
            serving = thread.submit(server.run, [listener])
            try:
                model.step_until(serving)
            except BaseException:
                server.should_exit = server.force_exit = True
                raise
            serving.result()
        if signal.SIGINT in signals:
            raise KeyboardInterrupt


def _bind(host: str, port: int) -> socket.socket:
    """The socket refuses connections until it listens."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    return listener


class Server(uvicorn.Server):
    """uvicorn alone would wait for ever on a client that does not read its reply."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_clients(self) -> None:
        since: dict[tuple[Any, int], float] = {}  # by transport, and its count of unsent bytes
        while True:
            await asyncio.sleep(_UNREAD_SECONDS_AT_EXIT / 5)
            now = time.monotonic()
            transports = [connection.transport for connection in self.server_state.connections]
            states = [(each, each.get_write_buffer_size()) for each in transports]
            since = {state: since.get(state, now) for state in states if state[1]}
            patience = _UNREAD_SECONDS_AT_EXIT if self.should_exit else _UNREAD_SECONDS
            for (transport, _), start in since.items():
                if now - start >= patience:
                    transport.abort()


def create_app(model: Model, limits: Limits, settings: Settings, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.shared = AppState(model, limits, settings)
    metrics = _Metrics(app.state.shared)
    app.include_router(openai.router)
    app.include_router(pooling.router)
    app.include_router(decisions.router)
    app.include_router(manifest.router)

    @app.get("/health")
    async def health() -> Response:
        if failure := model.status.failure:
            return JSONResponse({"status": "failed", "message": _without_folders(failure)}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=_METRICS_CONTENT_TYPE)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"this server has no {request.method} {request.scope['path']:.80}"
        return _error_response(request, HTTPError(error.status_code, message))

    if access.checks_host:
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=access.hosts, www_redirect=False)
    app.add_middleware(_RequestMiddleware, access=access, metrics=metrics)
    return app


class _Metrics(Collector):
    """What /metrics tells Prometheus."""

    def __init__(self, state: AppState) -> None:
        self._state = state
        self.registry = CollectorRegistry()
        self.requests = Counter(
            "logitpack_requests", "Requests ended.", ["route", "status"], registry=self.registry
        )
        self.seconds = Histogram(
            "logitpack_request_seconds",
            "Time from a request's headers to its reply.",
            ["route"],
            buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=self.registry,
        )
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        queued = self._state.queued
        status, stats = self._state.model.status, self._state.model.stats
        yield GaugeMetricFamily("logitpack_queued_prompts", "Unanswered prompts.", queued)
        yield GaugeMetricFamily(
            "logitpack_waiting_tasks", "Unfinished sequences in the engine.", status.unfinished
        )
        yield CounterMetricFamily("logitpack_calls", "Submissions to the engine.", status.calls)
        for name, meaning in _STATS.items():
            yield CounterMetricFamily(f"logitpack_{name}", meaning, getattr(stats, name))


@dataclass
class _RequestMiddleware:
    """Checks who asks, gives each failure its protocol's form, cleans up, and keeps the metrics."""

    app: ASGIApp
    access: Access
    metrics: _Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        started = time.monotonic()
        status, is_answered = None, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_answered
            if message.get("status") == 400 and "router" not in scope:
                # This is the reply of `TrustedHostMiddleware`, which names no remedy.
                raise _unknown_host(400, "Host", request)
            status = message.get("status", status)
            is_answered = "body" in message and not message.get("more_body")
            await send(message)

        try:
            self._check_sender(request)
            with ExitStack() as request.state.cleanup, anyio.CancelScope() as work:
                request.state.cancel = work.cancel
                await self.app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as cause:
            error = _http_error(cause)
            if status is None:
                await _error_response(request, error)(scope, receive, send)
            else:  # A stream has begun, so the error is its last event.
                last = event(to_json(openai.error_body(error)))
                await send({"type": "http.response.body", "body": last})
            status, is_answered = error.status_code, True
        route = getattr(scope.get("route"), "path", "other")  # Raw paths are unbounded.
        self.metrics.requests.labels(route, status if is_answered else _CLIENT_LEFT).inc()
        self.metrics.seconds.labels(route).observe(time.monotonic() - started)

    def _check_sender(self, request: Request) -> None:
        api_key = self.access.api_key
        if api_key is None:
            # A browser sends this header with every POST, and other clients send none.
            if (origin := request.headers.get("origin")) is not None:
                host = re.sub(r":\d+$", "", origin.partition("://")[2]).lower()
                if not any(_matches(host, each) for each in self.access.hosts):
                    raise _unknown_host(403, "Origin", request)
        elif request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "send this server's key in the header 'Authorization: Bearer KEY'"
                raise HTTPError(401, message)


def _matches(host: str, pattern: str) -> bool:
    """This is the rule of `TrustedHostMiddleware`, which applies it only to the Host header."""
    return host.endswith(pattern[1:]) if pattern.startswith("*") else host == pattern


def _unknown_host(status_code: int, header: str, request: Request) -> HTTPError:
    return HTTPError(
        status_code,
        f"the header '{header}: {request.headers.get(header, ''):.80}' names a host that this "
        "server does not know; serve with --allowed-host and that host's name, or with --api-key",
    )


def _http_error(error: Exception) -> HTTPError:
    if isinstance(error, HTTPError):
        return error
    if not isinstance(error, Error):
        _log.error("a request failed", exc_info=error)
        return HTTPError(500, f"the server failed with {type(error).__name__}; its log says more")
    message = error.reason if error.request is None else f"prompt {error.request}: {error.reason}"
    if isinstance(error, InputError):
        return HTTPError(400, message)
    _log.error("a request failed: %s", message)
    return HTTPError(500, _without_folders(message))


def _error_response(request: Request, error: HTTPError) -> Response:
    protocol = manifest if request.scope["path"] in _MANIFEST_PATHS else openai
    headers = _ERROR_HEADERS.get(error.status_code)
    return JSONResponse(protocol.error_body(error), error.status_code, headers)


def _without_folders(message: str) -> str:
    """An error of the model, with each absolute path cut to its last part."""
    return _FOLDERS.sub("", message)
