"""The protocol of Manifest's model server. As there, a prompt that is too long loses its start."""

import logging
from typing import Any, Literal, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from logitpack.api.frontend import LogprobOptions
from logitpack.api.pooling import Embedder
from logitpack.arrays import Ids
from logitpack.results import Generation
from logitpack.serving import embedding
from logitpack.serving.bodies import Body, Prompts, SamplingBody
from logitpack.serving.generating import Sampling
from logitpack.serving.limits import Refusal, longer_model
from logitpack.serving.replies import Envelope, json_logprobs
from logitpack.serving.service import Service, Serving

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
async def params(service: Serving) -> dict[str, Any]:
    """Clients key their caches by this, so it has all that changes an answer."""
    name = service.info["name"]
    settings = ("revision", "adapter", "dtype", "max_length", "add_bos")
    return {"model_name": name, "model_path": name} | {key: service.info[key] for key in settings}


@router.post("/completions")
async def completions(request: Request, service: Serving) -> Response:
    def choice(new: Generation) -> dict[str, Any]:
        logprobs = json_logprobs(new.token_logprobs)
        return {
            "text": new.text or "",
            "logprob": sum(logprobs),
            "tokens": list(map(service.text.name, new.token_ids.tolist())),
            "token_logprobs": logprobs,
            "truncated": new.truncated,
        }

    body = await service.read(request, GenerateBody)
    if body.max_tokens >= service.model.max_length:
        limit = service.model.max_length
        raise Refusal(
            400,
            f"max_tokens must be below the model's max_length of {limit}; lower it, "
            f"or {longer_model(body.max_tokens + 1)}",
        )
    sampling = Sampling(service, body)
    order, given = await service.admit(request, body.prompt, body.n, truncate=True)
    prompts = [sampling.prompt(ids, body.max_tokens) for ids in given]
    _check_truncation(service, sum(prompt.truncated for prompt in prompts))
    samples = await sampling.finished(order, prompts)
    envelope = Envelope("", "text_completion", service.info["name"])
    size = sum(each.length for each in samples)
    return await envelope.whole(size, (choice(each.result()) for each in samples))


@router.post("/score_sequence")
async def score_sequence(request: Request, service: Serving) -> Response:
    def choice(index: int) -> dict[str, Any]:
        logprobs = json_logprobs(scores[index].logprobs) if index in scores else []
        return {
            "text": service.text.echo(body.prompt[index]),
            "logprob": sum(logprobs, 0.0),
            "tokens": kept[index].tolist(),
            "token_logprobs": [None, *logprobs],  # Nothing predicts the first token.
            "truncated": len(kept[index]) < len(prompts[index]),
        }

    body, spec = await service.read(request, ScoreBody), LogprobOptions().spec
    service.require_decoder_only("score_sequence")
    order, prompts = await service.admit(request, body.prompt, truncate=True)
    kept = _ends(service, prompts, service.model.max_length + 1)
    scored = [index for index, ids in enumerate(kept) if len(ids) > 1]
    requests = [service.frontend.request(kept[i][:1], spec, kept[i][1:]) for i in scored]
    scores = dict(zip(scored, await order.results(requests, scored.__getitem__), strict=True))
    envelope = Envelope("", "prompt_logit_score", service.info["name"])
    return await envelope.whole(sum(map(len, prompts)), map(choice, range(len(kept))))


@router.post("/embed")
async def embed(request: Request, service: Serving) -> Response:
    body = await service.read(request, EmbedBody)
    service.require_decoder_only("embed")
    embedder = Embedder(service.frontend)
    if body.modality == "image":
        if service.frontend.images is None:
            raise Refusal(400, "modality: this model embeds only text; serve CLIP for images")
        order, _ = await service.admit(request, body.prompt, encode=lambda *_: [])
        vectors = await embedding.embed_images(order, service.model, body.prompt)
        are_cut = [False] * len(vectors)
    else:
        order, given = await service.admit(request, body.prompt, truncate=True, encode=embedder.ids)
        are_cut = [len(ids) > embedder.max_length for ids in given]
        _check_truncation(service, sum(are_cut))
        vectors = await embedding.embed(order, embedder, list(map(embedder.cut, given)))
    choices = (
        {"array": vector.tolist(), "logprob": None, "truncated": is_cut}
        for vector, is_cut in zip(vectors, are_cut, strict=True)
    )
    envelope = Envelope("", "embedding_generation", service.info["name"])
    return await envelope.whole(vectors.size, choices)


def _ends(service: Service, prompts: list[Ids], most: int) -> list[Ids]:
    _check_truncation(service, sum(len(ids) > most for ids in prompts))
    return [ids[-most:] for ids in prompts]


def _check_truncation(service: Service, count: int) -> None:
    if count:
        if service.model.max_length < service.info["model_limit"]:  # Manifest would read it whole.
            service.frontend.check_cut(may_be_cut=True)
        _log.warning("%d prompts were too long for --max-length, and lost their start", count)
