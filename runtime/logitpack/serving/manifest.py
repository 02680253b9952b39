"""The protocol of Manifest's model server. As there, a prompt that is too long loses its start."""

import asyncio
import base64
import logging
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field, model_validator

from logitpack.arguments import each_request, numbered
from logitpack.errors import InputError
from logitpack.options import SCORE_SETTINGS
from logitpack.serving.limits import Refusal, check_reply_size, longer_model
from logitpack.serving.replies import Envelope, json_logprobs, public_name
from logitpack.serving.requests import Body, Exchange, Prompts, SamplingBody, Serving
from logitpack.threads import sized_work

router = APIRouter()
_log = logging.getLogger(__name__)


class GenerateBody(SamplingBody):
    prompt: Prompts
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
    modality: Literal["text", "image"] = "text"


def error_body(refusal: Refusal) -> dict[str, Any]:
    return {"message": refusal.message}


@router.post("/params")
async def params(exchange: Serving) -> dict[str, Any]:
    """Clients key their caches by this, so it has all that changes an answer."""
    model, info, name = exchange.model, exchange.service.info, exchange.service.name
    found = {
        "model_name": name,
        "model_path": name,
        "revision": info["revision"],
        "adapter": info["adapter"] and public_name(info["adapter"]),
        "fingerprint": await asyncio.shield(exchange.service.fingerprint()),
    }
    if info["pooling_from"]:  # The fingerprint does not cover the files that describe it.
        with suppress(InputError):
            found["embedding"] = model.embedding_settings()
    return found | {key: info[key] for key in SCORE_SETTINGS}


@router.post("/completions")
async def completions(exchange: Serving) -> Response:
    def choice(index: int) -> dict[str, Any]:
        new, logprobs = samples[index], json_logprobs(samples[index].token_logprobs)
        return {
            "text": new.text or "",
            "logprob": sum(logprobs),
            "tokens": list(map(exchange.text.name, new.token_ids.tolist())),
            "token_logprobs": logprobs,
            "truncated": are_cut[index // body.n],
        }

    body, model = await exchange.read(GenerateBody), exchange.model
    if body.max_tokens >= model.max_length:
        raise Refusal(
            400,
            f"max_tokens must be below the model's max_length of {model.max_length}; lower it, "
            f"or {longer_model(body.max_tokens + 1)}",
        )
    exchange.admit(len(body.prompt) * body.n)
    check_reply_size(len(body.prompt) * body.n * body.max_tokens)
    room = model.max_length - (0 if model.is_encoder_decoder else body.max_tokens)
    prompts = await exchange.encode(body.prompt, truncate_to=room + 1)
    are_cut = _checked_cuts(exchange, prompts, room)
    kept = [ids[-room:] for ids in prompts]
    stream = await exchange.stream(body, kept, max_new_tokens=body.max_tokens)
    samples = await stream.results_async()
    envelope = Envelope("", "text_completion", exchange.service.name)
    size = sum(len(each.token_ids) for each in samples)
    return await envelope.whole(size, map(choice, range(len(samples))))


@router.post("/score_sequence")
async def score_sequence(exchange: Serving) -> Response:
    def choice(index: int) -> dict[str, Any]:
        logprobs = json_logprobs(scores[index].token_logprobs) if index in scores else []
        given = body.prompt[index]
        return {
            "text": exchange.text.echo(given if isinstance(given, str) else given[-room:]),
            "logprob": sum(logprobs, 0.0),
            "tokens": kept[index].tolist(),
            "token_logprobs": [None, *logprobs],  # Nothing predicts the first token.
            "truncated": are_cut[index],
        }

    body, room = await exchange.read(ScoreBody), exchange.model.max_length + 1
    exchange.require_decoder_only("score_sequence")
    exchange.admit(len(body.prompt))
    prompts = await exchange.encode(body.prompt, truncate_to=room + 1)
    are_cut, kept = _checked_cuts(exchange, prompts, room), [ids[-room:] for ids in prompts]
    scored = [index for index, ids in enumerate(kept) if len(ids) > 1]
    with numbered(scored):
        found = await exchange.model.score_async([(kept[i][:1], kept[i][1:]) for i in scored])
    scores = dict(zip(scored, found, strict=True))
    envelope = Envelope("", "prompt_logit_score", exchange.service.name)
    size = max(exchange.size, sum(map(len, kept)))
    return await envelope.whole(size, map(choice, range(len(kept))))


@router.post("/embed")
async def embed(exchange: Serving) -> Response:
    body, model = await exchange.read(EmbedBody), exchange.model
    exchange.require_decoder_only("embed")
    if body.modality == "image" and "embed_images" not in exchange.service.info["tasks"]:
        raise Refusal(400, "modality: this model embeds only text; serve CLIP for images")
    exchange.admit(len(body.prompt))
    inputs, are_cut = list(body.prompt), [False] * len(body.prompt)
    if body.modality == "image":
        inputs = await sized_work(exchange.size, lambda: each_request(_image_bytes, body.prompt))
    else:
        prompts = await exchange.encode(body.prompt, "embed", model.max_length + 1)
        are_cut = _checked_cuts(exchange, prompts, model.max_length)
        for index in np.flatnonzero(are_cut).tolist():
            (inputs[index],) = model.encode([prompts[index]], "embed", truncate_to=model.max_length)
    vectors = await model.embed_async(inputs)
    choices = (
        {"array": vector.tolist(), "logprob": None, "truncated": is_cut}
        for vector, is_cut in zip(vectors, are_cut, strict=True)
    )
    envelope = Envelope("", "embedding_generation", exchange.service.name)
    return await envelope.whole(vectors.size, choices)


def _checked_cuts(exchange: Exchange, prompts: list[Any], room: int) -> list[bool]:
    """Which prompts lose tokens. They are refused if Manifest's own server would read them."""
    are_cut, info = [len(ids) > room for ids in prompts], exchange.service.info
    if any(are_cut):
        if not info["truncates"] and (length := info["max_length"]) < info["model_limit"]:
            raise InputError(
                f"it does not fit the default max_length of {length}, though the model itself can "
                f"read more; raise --max-length, or pass --max-length {length} to drop its start",
                are_cut.index(True),
            )
        _log.warning("%d prompts were too long for --max-length, and were cut", sum(are_cut))
    return are_cut


def _image_bytes(encoded: Any) -> bytes:
    try:
        return base64.b64decode("".join(str.splitlines(encoded)), validate=True)
    except (TypeError, ValueError):
        raise InputError(
            "an image must be a file's bytes in base64; this server fetches no address and opens "
            "no path"
        ) from None
