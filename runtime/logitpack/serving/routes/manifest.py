"""The protocol of Manifest's model server. As there, a prompt that is too long loses its start."""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterable
from typing import Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator
from pydantic_core import to_json

from logitpack.arrays import Ids
from logitpack.results import Generation, Score
from logitpack.serving.bodies import Body, Prompts, SamplingBody
from logitpack.serving.limits import Refusal
from logitpack.serving.service import Service, Serving
from logitpack.serving.tasks import Embedding, Generating, Scoring

router = APIRouter()
_log = logging.getLogger(__name__)


class GenerateBody(SamplingBody):
    max_tokens: int = Field(10, ge=1)
    top_k: int = Field(50, ge=-1)
    do_sample: bool = True

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if not self.do_sample:
            self.temperature = 0.0
        return self


class ScoreBody(Body):
    prompt: Prompts


class EmbedBody(ScoreBody):
    modality: Literal["text"] = "text"


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {"message": refusal.message}


@router.post("/params")
async def params(service: Serving) -> dict[str, Any]:
    """Clients key their caches by this, so it has all that changes an answer."""
    name = service.info["name"]
    settings = ("revision", "adapter", "dtype", "max_length", "add_bos")
    return {"model_name": name, "model_path": name} | {key: service.info[key] for key in settings}


@router.post("/completions")
async def completions(request: Request, service: Serving) -> Response:
    def choice(new: Generation) -> dict[str, Any]:
        return {
            "text": new.text or "",
            "logprob": new.logprob,
            "tokens": list(map(service.text.name, new.token_ids.tolist())),
            "token_logprobs": new.token_logprobs.tolist(),
            "truncated": new.truncated,
        }

    body = await service.read(request, GenerateBody)
    if body.max_tokens >= service.model.max_length:
        limit = service.model.max_length
        raise Refusal(400, f"max_tokens must be below the model's max_length of {limit}")
    async with service.admit(request, body.prompt, body.n) as order:
        futures = [
            order.submit(index, Generating(ids, body.options(sample), top_logprobs=0))
            for index, ids in enumerate(order.prompts)
            for sample in range(body.n)
        ]
        await order.finish()
        return await _reply(service, "text_completion", (choice(f.result()) for f in futures))


@router.post("/score_sequence")
async def score_sequence(request: Request, service: Serving) -> Response:
    def choice(index: int, score: Score | None) -> dict[str, Any]:
        given = body.prompt[index]
        return {
            "text": given if isinstance(given, str) else service.text.decode(given),
            "logprob": score.logprob if score else 0.0,
            "tokens": kept[index].tolist(),
            "token_logprobs": [None, *(score.token_logprobs.tolist() if score else [])],
            "truncated": len(kept[index]) < len(order.prompts[index]),
        }

    body = await service.read(request, ScoreBody)
    service.require_decoder_only("score_sequence")
    async with service.admit(request, body.prompt) as order:
        kept = _ends(order.prompts, service.model.max_length + 1)
        futures = [  # nothing predicts the first token
            order.submit(index, Scoring(ids[:1], ids[1:], 0)) if len(ids) > 1 else None
            for index, ids in enumerate(kept)
        ]
        await order.finish()
        choices = (choice(i, f.result() if f else None) for i, f in enumerate(futures))
        return await _reply(service, "prompt_logit_score", choices)


@router.post("/embed")
async def embed(request: Request, service: Serving) -> Response:
    body, most = await service.read(request, EmbedBody), service.model.max_length
    service.require_decoder_only("embed")
    async with service.admit(request, body.prompt) as order:
        kept = _ends(order.prompts, most)
        futures = [order.submit(index, Embedding(ids)) for index, ids in enumerate(kept)]
        await order.finish()
        choices = (
            {"array": future.result(), "logprob": None, "truncated": len(ids) > most}
            for future, ids in zip(futures, order.prompts, strict=True)
        )
        return await _reply(service, "embedding_generation", choices)


def _ends(prompts: list[Ids], most: int) -> list[Ids]:
    if cut := sum(len(ids) > most for ids in prompts):
        _log.warning("%d prompts were over %d tokens, and lost their start", cut, most)
    return [ids[-most:] for ids in prompts]


async def _reply(service: Service, kind: str, choices: Iterable[dict[str, Any]]) -> Response:
    """`choices` is read off the event loop."""
    reply = {
        "id": str(uuid.uuid4()),
        "object": kind,
        "created": int(time.time()),
        "model": service.info["name"],
        "choices": choices,
    }
    return Response(await asyncio.to_thread(to_json, reply), media_type="application/json")
