"""The protocol of Manifest's model server. As there, a prompt that is too long loses its start."""

import asyncio
import base64
import logging
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from logitpack.api.lengths import room_beside
from logitpack.arguments import each_request, numbered
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.options import SCORE_SETTINGS
from logitpack.serving.replies import (
    Envelope,
    HTTPError,
    check_reply_size,
    json_logprobs,
    max_length_advice,
    naming_inputs,
    public_name,
)
from logitpack.serving.requests import Handle, Prompts, RequestBody, SamplingRequest
from logitpack.threads import sized_work

router = APIRouter()
_WAY_TO_CUT = "send it to /v1/embeddings with truncate_prompt_tokens"
_log = logging.getLogger(__name__)


class GenerateRequest(SamplingRequest):
    prompt: Prompts
    max_tokens: int = Field(10, ge=1)
    top_k: int = Field(50, ge=-1)
    do_sample: bool = True


class ScoreRequest(RequestBody):
    prompt: Prompts


class EmbedRequest(RequestBody):
    prompt: Prompts
    modality: Literal["text", "image"] = "text"


def error_body(error: HTTPError) -> dict[str, Any]:
    return {"message": error.message}


@router.post("/params")
async def params(handle: Handle) -> dict[str, Any]:
    """Clients key their caches by this, so it has all that changes an answer."""
    info = handle.state.info
    reply = {
        "model_name": handle.state.model_name,
        "model_path": handle.state.model_name,
        "revision": info["revision"],
        "adapter": info["adapter"] and public_name(info["adapter"]),
        "fingerprint": await asyncio.shield(handle.state.fingerprint),
    }
    if info["pooling_from"]:  # The fingerprint does not cover the files that describe it.
        with suppress(InputError):
            reply["embedding"] = handle.model.embedding_settings()
    return reply | {key: info[key] for key in SCORE_SETTINGS}


@router.post("/completions")
async def completions(handle: Handle) -> Response:
    body = await handle.read(GenerateRequest)
    handle.refuse_encoder()
    limit = handle.model.max_length
    if body.max_tokens >= limit:
        raise HTTPError(
            400,
            f"max_tokens must be below the model's max_length of {limit}; lower it, "
            f"or {max_length_advice(body.max_tokens + 1)}",
        )
    if not body.do_sample:
        body.temperature = 0.0
    handle.admit(len(body.prompt) * body.n)
    check_reply_size(len(body.prompt) * body.n * body.max_tokens)
    room = room_beside(handle.model, body.max_tokens)
    prompts = await handle.encode(body.prompt, truncate_to=room + 1)
    truncated = _truncated(prompts, room, handle.state.info)
    kept = [ids[-room:] for ids in prompts]
    stream = await handle.stream(body, kept, max_new_tokens=body.max_tokens)
    samples = await stream.results_async()

    def choice(index: int) -> dict[str, Any]:
        sample = samples[index]
        logprobs = json_logprobs(sample.token_logprobs)
        return {
            "text": sample.text or "",
            "logprob": sum(logprobs),
            "tokens": handle.text.names(sample.token_ids),
            "token_logprobs": logprobs,
            "truncated": truncated[index // body.n],
        }

    envelope = Envelope("text_completion", handle.state.model_name)
    size = sum(len(each.token_ids) for each in samples)
    return await envelope.response(size, map(choice, range(len(samples))))


@router.post("/score_sequence")
async def score_sequence(handle: Handle) -> Response:
    body = await handle.read(ScoreRequest)
    handle.refuse_encoder()
    handle.require_decoder_only("score_sequence")
    handle.admit(len(body.prompt))
    room = handle.model.max_length + 1
    prompts = await handle.encode(body.prompt, truncate_to=room + 1)
    truncated = _truncated(prompts, room, handle.state.info)
    kept = [ids[-room:] for ids in prompts]
    scored = [index for index, ids in enumerate(kept) if len(ids) > 1]
    with numbered(scored):
        found = await handle.model.score_async([(kept[i][:1], kept[i][1:]) for i in scored])
    scores = dict(zip(scored, found, strict=True))

    def choice(index: int) -> dict[str, Any]:
        logprobs = json_logprobs(scores[index].token_logprobs) if index in scores else []
        given = body.prompt[index]
        return {
            "text": handle.text.echo(given if isinstance(given, str) else given[-room:]),
            "logprob": sum(logprobs, 0.0),
            "tokens": kept[index].tolist(),
            "token_logprobs": [None, *logprobs],  # Nothing predicts the first token.
            "truncated": truncated[index],
        }

    envelope = Envelope("prompt_logit_score", handle.state.model_name)
    size = max(handle.size, sum(map(len, kept)))
    return await envelope.response(size, map(choice, range(len(kept))))


@router.post("/embed")
async def embed(handle: Handle) -> Response:
    body = await handle.read(EmbedRequest)
    model = handle.model
    handle.require_decoder_only("embed")
    if body.modality == "image" and "embed_images" not in handle.state.info["tasks"]:
        raise HTTPError(400, "modality: this model embeds only text; serve CLIP for images")
    handle.admit(len(body.prompt))
    inputs = list(body.prompt)
    if body.modality == "image":
        inputs = await sized_work(handle.size, lambda: each_request(_image_bytes, body.prompt))
        truncated = [False] * len(inputs)
    elif model.is_encoder:  # It refuses a long text, whose start matters most.
        with naming_inputs("prompt", "prompt", _WAY_TO_CUT):
            await handle.encode(body.prompt, "embed")
        truncated = [False] * len(inputs)
    else:
        prompts = await handle.encode(body.prompt, "embed", truncate_to=model.max_length + 1)
        truncated = _truncated(prompts, model.max_length, handle.state.info)
        for index in np.flatnonzero(truncated).tolist():
            (inputs[index],) = model.encode([prompts[index]], "embed", truncate_to=model.max_length)
    with naming_inputs("prompt", "prompt", _WAY_TO_CUT):
        vectors = await model.embed_async(inputs)
    choices = (
        {"array": vector.tolist(), "logprob": None, "truncated": is_truncated}
        for vector, is_truncated in zip(vectors, truncated, strict=True)
    )
    envelope = Envelope("embedding_generation", handle.state.model_name)
    return await envelope.response(vectors.size, choices)


def _truncated(prompts: list[Ids], room: int, info: dict[str, Any]) -> list[bool]:
    """Which prompts lose tokens. They are refused if Manifest's own server would read them."""
    truncated = [len(ids) > room for ids in prompts]
    if any(truncated):
        if not info["truncates"] and (length := info["max_length"]) < info["model_limit"]:
            raise InputError(
                f"it does not fit the default max_length of {length}, though the model itself can "
                f"read more; raise --max-length, or pass --max-length {length} to drop its start",
                truncated.index(True),
            )
        _log.warning("%d prompts were too long for --max-length, and were cut", sum(truncated))
    return truncated


def _image_bytes(encoded: Any) -> bytes:
    try:
        return base64.b64decode("".join(str.splitlines(encoded)), validate=True)
    except (TypeError, ValueError):
        raise InputError(
            "an image must be a file's bytes in base64; this server fetches no address and opens "
            "no path"
        ) from None
