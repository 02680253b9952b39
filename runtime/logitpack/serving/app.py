"""The application: its routes, and what happens around each request."""

import hmac
import logging
import time
from contextlib import ExitStack
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitpack.errors import Error, InputError
from logitpack.model import Model
from logitpack.serving.limits import Limits, Refusal
from logitpack.serving.metrics import CONTENT_TYPE, Metrics
from logitpack.serving.replies import event
from logitpack.serving.routes import manifest, openai, tokenizer
from logitpack.serving.service import Service
from logitpack.serving.stepper import Stepper

_CLIENT_LEFT = 499  # as nginx records it
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MANIFEST_PATHS = {getattr(route, "path", None) for route in manifest.router.routes}
_log = logging.getLogger(__name__)


def create_app(
    model: Model, limits: Limits, api_key: str | None, stepper: Stepper | None = None
) -> FastAPI:
    """A caller that gives `stepper` runs it. Otherwise the application has a thread for that."""
    model._frontend.client.prepare(decode=True)
    service = Service(model, limits, stepper or Stepper(model._frontend.client))
    metrics = Metrics(service)
    lifespan = None if stepper else lambda _: service.stepper.on_own_thread()
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service = service
    for protocol in (openai, tokenizer, manifest):
        app.include_router(protocol.router)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"this server has no {request.method} {request.scope['path']:.80}"
        return _refuse(request, Refusal(error.status_code, message))

    app.add_middleware(_Gate, api_key=api_key, metrics=metrics)
    return app


class _Gate:
    """Checks the key, gives each failure its protocol's form, cleans up, and keeps the metrics."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, api_key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, started, status = Request(scope), time.monotonic(), _CLIENT_LEFT

        async def watched_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(request)
            # A stream outlives its route's function, so what a request holds is released here.
            with ExitStack() as request.state.cleanup:
                await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = _as_refusal(error)
            if status == _CLIENT_LEFT:  # Nothing has been sent yet.
                await _refuse(request, refusal)(scope, receive, send)
            else:
                last = event(to_json(openai.error_body(refusal)))
                await send({"type": "http.response.body", "body": last})
            status = refusal.status
        route = getattr(scope.get("route"), "path", "other")  # Raw paths are unbounded.
        self._metrics.record(route, status, time.monotonic() - started)

    def _check_key(self, request: Request) -> None:
        if self._api_key is None or request.scope["path"] == "/health":
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            key.encode("latin-1"), self._api_key.encode()
        ):
            raise Refusal(401, "send this server's key in the header 'Authorization: Bearer KEY'")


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
    return Refusal(500, message)


def _refuse(request: Request, refusal: Refusal) -> Response:
    protocol = manifest if request.scope["path"] in _MANIFEST_PATHS else openai
    return JSONResponse(protocol.error_body(refusal), refusal.status, _HEADERS.get(refusal.status))
