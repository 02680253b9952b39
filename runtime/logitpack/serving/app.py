"""The application: its routes, and what happens around each request."""

import hmac
import logging
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitpack.errors import Error, InputError
from logitpack.model import Model
from logitpack.serving import manifest, openai, tokenizer
from logitpack.serving.limits import Limits, Refusal
from logitpack.serving.metrics import CONTENT_TYPE, Metrics
from logitpack.serving.replies import event, without_folders
from logitpack.serving.service import Service

LOOPBACK_HOSTS = ("localhost", "*.localhost", "127.0.0.1", "[::1]")
_CLIENT_LEFT = 499  # as nginx records it
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MANIFEST_PATHS = {getattr(route, "path", None) for route in manifest.router.routes}
_PORT = re.compile(r":\d+$")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    """Who may use the server. Without a key, any web page that its user opens could reach it."""

    api_key: str | None = None
    hosts: Sequence[str] = LOOPBACK_HOSTS  # The pages of these may use it without a key.
    checks_host: bool = True  # A request must be addressed to one of `hosts`.


def create_app(model: Model, limits: Limits, access: Access) -> FastAPI:
    service = Service(model, limits)
    metrics = Metrics(service)
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for protocol in (openai, tokenizer, manifest):
        app.include_router(protocol.router)

    @app.get("/health")
    async def health() -> Response:
        if failure := model.status.failure:
            return JSONResponse({"status": "failed", "message": without_folders(failure)}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"this server has no {request.method} {request.scope['path']:.80}"
        return _refuse(request, Refusal(error.status_code, message))

    if access.checks_host:
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=access.hosts, www_redirect=False)
    app.add_middleware(_Gate, access=access, metrics=metrics)
    return app


class _Gate:
    """Checks who asks, gives each failure its protocol's form, cleans up, and keeps the metrics."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, started = Request(scope), time.monotonic()
        status, is_answered = None, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_answered
            if message.get("status") == 400 and "router" not in scope:
                raise _foreign("Host", request, 400)  # The middleware's own reply has no remedy.
            status = message.get("status", status)
            is_answered = "body" in message and not message.get("more_body")
            await send(message)

        try:
            self._check_sender(request)
            with ExitStack() as request.state.cleanup, anyio.CancelScope() as work:
                request.state.cancel = work.cancel
                await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_refusal(error)
            if status is None:
                await _refuse(request, refusal)(scope, receive, send)
            else:
                last = event(to_json(openai.error_body(refusal)))
                await send({"type": "http.response.body", "body": last})
            status, is_answered = refusal.status, True
        route = getattr(scope.get("route"), "path", "other")  # Raw paths are unbounded.
        self._metrics.record(
            route, status if status and is_answered else _CLIENT_LEFT, time.monotonic() - started
        )

    def _check_sender(self, request: Request) -> None:
        api_key = self._access.api_key
        if api_key is None:
            # A browser sends this header with every POST, and other clients send none.
            if (origin := request.headers.get("origin")) is not None:
                host = _PORT.sub("", origin.partition("://")[2]).lower()
                if not any(_matches(host, each) for each in self._access.hosts):
                    raise _foreign("Origin", request, 403)
        elif request.scope["path"] != "/health":
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "send this server's key in the header 'Authorization: Bearer KEY'"
                raise Refusal(401, message)


def _matches(host: str, pattern: str) -> bool:
    """As `TrustedHostMiddleware` matches them. It looks only at the Host header."""
    return host.endswith(pattern[1:]) if pattern.startswith("*") else host == pattern


def _foreign(header: str, request: Request, status: int) -> Refusal:
    return Refusal(
        status,
        f"the header '{header}: {request.headers.get(header, ''):.80}' names a host that this "
        "server does not know; serve with --allowed-host and that host's name, or with --api-key",
    )


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if not isinstance(error, Error):
        _log.error("a request failed", exc_info=error)
        return Refusal(500, f"the server failed with {type(error).__name__}; its log says more")
    message = error.reason if error.request is None else f"prompt {error.request}: {error.reason}"
    if isinstance(error, InputError):
        return Refusal(400, message)
    _log.error("a request failed: %s", message)
    return Refusal(500, without_folders(message))


def _refuse(request: Request, refusal: Refusal) -> Response:
    protocol = manifest if request.scope["path"] in _MANIFEST_PATHS else openai
    return JSONResponse(protocol.error_body(refusal), refusal.status, _HEADERS.get(refusal.status))
