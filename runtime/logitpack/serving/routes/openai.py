"""OpenAI's completions protocol."""

import asyncio
import time
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from logitpack.serving.completing import Completion, CompletionBody, check
from logitpack.serving.limits import Refusal
from logitpack.serving.service import Service, Serving

router = APIRouter()
_STARTED = int(time.time())


def error_body(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(refusal.status, "invalid_request_error")
    return {
        "error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": None}
    }


@router.get("/v1/models")
async def models(service: Serving) -> dict[str, Any]:
    card = {
        "id": service.info["name"],
        "object": "model",
        "created": _STARTED,
        "owned_by": "logitpack",
        "max_model_len": service.model.max_length,
    }
    return {"object": "list", "data": [card]}


@router.post("/v1/completions")
async def completions(request: Request, service: Serving) -> Response:
    body = await service.read(request, CompletionBody)
    async with service.admit(request, body.prompt, body.n) as order:
        check(service, body, order.prompts)
        each = [Completion(service, order, body, index) for index in range(len(order.prompts))]
        await order.finish()
        return await asyncio.to_thread(_reply, service, body, each, sum(map(len, order.prompts)))


def _reply(service: Service, body: CompletionBody, each: list[Completion], given: int) -> Response:
    made = sum(completion.generated for completion in each)
    usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": service.info["name"],
    }

    def holding(choices: bytes, **fields: Any) -> bytes:
        return b'%s,"choices":[%s]}' % (to_json(head | fields)[:-1], choices)

    # Encoded one by one: as Python objects, all of them would take ten times the memory.
    choices = [to_json(choice) for completion in each for choice in completion.choices()]
    if not body.stream:
        return Response(holding(b",".join(choices), usage=usage), media_type="application/json")
    events = list(map(holding, choices))
    if body.stream_options.include_usage:
        events.append(holding(b"", usage=usage))
    stream = b"".join(b"data: %s\n\n" % event for event in [*events, b"[DONE]"])
    return Response(stream, media_type="text/event-stream")
