"""The parts that replies have in common: numbers fit for JSON, the envelope, and event streams."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import numpy as np
from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from logitpack.arrays import Floats
from logitpack.serving.limits import sized_work

BANNED = -9999.0  # JSON has no -inf, so this stands for it, as in OpenAI's API.


def json_logprobs(logprobs: Floats) -> Any:
    """As lists of floats. Among the top k, the head reports a banned token at about -1e30."""
    return np.where(logprobs < -1e29, BANNED, logprobs).tolist()


def alternatives(scores: Any) -> list[Iterable[tuple[int, float]]]:
    """For each token of `scores`, the likeliest ids there, with their log-probabilities."""
    if scores.top_ids is None:
        return [()] * len(scores.token_ids)
    rows = zip(scores.top_ids.tolist(), json_logprobs(scores.top_logprobs), strict=True)
    return [zip(*row, strict=True) for row in rows]


def event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data


class Envelope:
    """The fields around the choices, which all events of a stream repeat."""

    def __init__(self, prefix: str, kind: str, model: str) -> None:
        head = {"id": f"{prefix}{uuid.uuid4()}", "object": kind, "created": int(time.time())}
        self._head = head | {"model": model}

    def around(self, choices: Iterable[dict[str, Any]], **fields: Any) -> bytes:
        # They are encoded one by one: as Python objects, all would take ten times the memory.
        encoded = b",".join(map(to_json, choices))
        return b'%s,"choices":[%s]}' % (to_json(self._head | fields)[:-1], encoded)

    async def whole(self, size: int, choices: Iterable[dict[str, Any]], **fields: Any) -> Response:
        """`size` is about how many numbers the reply holds. `choices` may be read on a thread."""
        content = await sized_work(size, lambda: self.around(choices, **fields))
        return Response(content, media_type="application/json")


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


class EventStream(Response):
    """Server-sent events. The headers wait for the first, so an early failure gets its status."""

    def __init__(self, events: AsyncIterator[bytes]) -> None:
        self._events, self.background = events, None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the events back.
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data: bytes | None = await anext(self._events)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while data is not None:
            await send({"type": "http.response.body", "body": event(data), "more_body": True})
            data = await anext(self._events, None)
        await send({"type": "http.response.body", "body": event(b"[DONE]")})
