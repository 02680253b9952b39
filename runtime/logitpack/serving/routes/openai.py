"""OpenAI's protocol."""

import base64
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from logitpack.api.pooling import Embedder
from logitpack.serving.bodies import Body, Prompts
from logitpack.serving.chatting import ChatBody, ChatCompletion
from logitpack.serving.completing import CompletionBody, TextCompletion
from logitpack.serving.embedding import embed
from logitpack.serving.limits import Refusal, longer_model, sized_work
from logitpack.serving.service import Serving

router = APIRouter()
_STARTED = int(time.time())


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    model: str = ""
    user: str = ""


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
    order, prompts = await service.admit(request, body.prompt, body.n)
    return await TextCompletion(service, order, body, prompts).reply()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request, service: Serving) -> Response:
    body = await service.read(request, ChatBody)
    order, (ids,) = await service.admit(request, [body.chat()], body.n)
    return await ChatCompletion(service, order, body, ids).reply()


@router.post("/v1/embeddings")
async def embeddings(request: Request, service: Serving) -> Response:
    def entry(index: int) -> dict[str, Any]:
        vector = vectors[index].astype("<f4")
        is_text = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_text else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    body = await service.read(request, EmbeddingBody)
    service.require_decoder_only("/v1/embeddings")
    embedder = Embedder(service.frontend, normalize=True)
    width, limit = embedder.width, embedder.max_length
    if body.dimensions not in (None, width):
        raise Refusal(400, f"dimensions: this model gives {width}; leave it out", "dimensions")
    order, prompts = await service.admit(request, body.input, encode=embedder.ids)
    for index, ids in enumerate(prompts):
        if len(ids) > limit:
            raise Refusal(
                400,
                f"prompt {index} has {len(ids)} tokens, too many for the model's max_length of "
                f"{limit}; shorten it, or {longer_model(len(ids))}",
                "input",
            )
    vectors, tokens = await embed(order, embedder, prompts), sum(map(len, prompts))
    reply = {
        "object": "list",
        "data": map(entry, range(len(vectors))),
        "model": service.info["name"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    content = await sized_work(vectors.size, lambda: to_json(reply))
    return Response(content, media_type="application/json")
