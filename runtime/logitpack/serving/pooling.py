"""vLLM's routes that rerank, score pairs of texts and classify. Cohere's client uses the first."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from logitpack.arrays import Floats
from logitpack.serving.replies import HTTPError, json_response, naming_inputs, reply_head
from logitpack.serving.requests import Handle, RequestHandle
from logitpack.serving.schemas import PoolingRequest, PromptOptions
from logitpack.text.offsets import Chunker, token_spans

router = APIRouter()


def _texts(given: Any) -> Any:
    """One text stands for a list. As for Cohere, an object stands for its `text`."""
    items = given if isinstance(given, list) else [given]
    texts = [each.get("text") if isinstance(each, dict) else each for each in items]
    if not texts:
        raise ValueError("give at least one text")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"item {index} must be a string, or an object with one as its 'text'")
    return texts


_Texts = Annotated[list[str], BeforeValidator(_texts)]


class PairOptions(PromptOptions):
    use_activation: bool = True
    max_tokens_per_query: int = Field(0, ge=0)  # For these two, 0 is no limit.
    max_tokens_per_doc: int = Field(0, ge=0)


class RerankRequest(PairOptions):
    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0)  # 0 asks for all.
    return_documents: bool = True


class ScoreRequest(PairOptions):
    queries: _Texts = Field(validation_alias=AliasChoices("queries", "text_1"))
    documents: _Texts = Field(validation_alias=AliasChoices("documents", "text_2"))

    @model_validator(mode="before")
    @classmethod
    def _has_one_name_for_each(cls, given: Any) -> Any:
        for name, other in (("queries", "text_1"), ("documents", "text_2")):
            if isinstance(given, dict) and {name, other} <= given.keys():
                raise HTTPError(400, f"{other}: it is another name for {name}; give one", other)
        return given

    @model_validator(mode="after")
    def _pair_up(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise HTTPError(
                400,
                f"there are {len(self.queries)} queries (text_1) and {len(self.documents)} "
                "documents (text_2); give one query for all documents, or one for each",
                "queries",
            )
        return self


class ClassifyRequest(PoolingRequest):
    use_activation: bool = True


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(handle: Handle) -> Response:
    body = await handle.read(RerankRequest)
    scores, tokens = await _pair_scores(handle, body, [body.query], body.documents)

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores.item(index)} | document

    best = np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    reply = _envelope(handle, "rerank", tokens) | {"results": map(entry, best)}
    return await json_response(handle.size, reply)


@router.post("/v1/score")
@router.post("/score")
async def score(handle: Handle) -> Response:
    body = await handle.read(ScoreRequest)
    scores, tokens = await _pair_scores(handle, body, body.queries, body.documents)
    data = (
        {"object": "score", "index": index, "score": each}
        for index, each in enumerate(scores.tolist())
    )
    return await json_response(len(scores), _envelope(handle, "score", tokens) | {"data": data})


@router.post("/classify")
async def classify(handle: Handle) -> Response:
    body = await handle.read(ClassifyRequest)
    model = handle.model
    if not (labels := model.labels):
        raise HTTPError(
            400,
            "this model is not a classifier; serve a ...ForSequenceClassification, or ask a "
            "language model through /v1/decisions",
        )
    handle.admit(len(body.input or body.messages))
    inputs = body.input or await handle.parse(partial(body.chats, model))
    options = body.pooling_options(handle)
    with naming_inputs("prompt", body.field):
        tokens = await handle.count_tokens(inputs, "classify", field=body.field, **options)
        values = await model.classify_async(inputs, activation=body.use_activation, **options)
    data = (
        {"index": n, "label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}
        for n, row in enumerate(values)
    )
    return await json_response(values.size, _envelope(handle, "classify", tokens) | {"data": data})


def _envelope(handle: RequestHandle, name: str, tokens: int) -> dict[str, Any]:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply_head("list", handle.state.model_name, f"{name}-") | {"usage": usage}


async def _pair_scores(
    handle: RequestHandle, body: PairOptions, queries: list[str], documents: list[str]
) -> tuple[Floats, int]:
    """Each document's score, and the tokens that were read. There may be one query for all."""
    model, options = handle.model, body.pooling_options(handle)
    _check_model(handle)
    handle.admit(len(documents))
    queries = await _starts(handle, body, queries, body.max_tokens_per_query)
    documents = await _starts(handle, body, documents, body.max_tokens_per_doc)
    if not model.labels:
        asked, query_tokens = await _vectors(handle, queries, "query", options)
        found, document_tokens = await _vectors(handle, documents, "document", options)
        return (asked * found).sum(1), query_tokens + document_tokens
    if len(queries) == 1:
        queries = _repeated(handle, queries[0], len(documents))
    pairs = list(zip(queries, documents, strict=True))
    with naming_inputs("the pair of the query and document", "documents"):
        tokens = await handle.count_tokens(pairs, "classify", **options)
        values = await model.classify_async(pairs, activation=body.use_activation, **options)
    return values[:, 0], tokens


def _check_model(handle: RequestHandle) -> None:
    """A language model gives vectors too, but it was not trained to make their cosine a score."""
    labels, info = handle.model.labels, handle.state.info
    if labels and len(labels) > 1:
        raise HTTPError(
            400,
            f"this classifier has {len(labels)} labels, so it gives a pair no one score; serve a "
            "cross-encoder with one label, or an embedding model",
        )
    if not labels and "generate" in info["tasks"] and not info["pooling_from"]:
        raise HTTPError(
            400,
            "this is a language model, which gives a pair no score; serve a cross-encoder or an "
            "embedding model, or ask whether each document is relevant through /v1/decisions",
        )


def _repeated(handle: RequestHandle, query: str, count: int) -> list[str]:
    """A checkpoint's prompt or template makes a copy of the query for each pair."""
    if (size := len(query) * count) > handle.state.limits.body_mib << 20:
        raise HTTPError(
            413,
            f"{count} pairs each repeat the query, which makes {size:,} characters; shorten it, "
            f"set max_tokens_per_query, or serve with --max-body-mib {-(-size // 2**20)}",
        )
    return [query] * count


async def _vectors(
    handle: RequestHandle, texts: Sequence[str], role: str, options: dict[str, Any]
) -> tuple[Floats, int]:
    """Unit vectors, with the checkpoint's prompt for queries or for documents, and their tokens."""
    has_prompts = handle.state.info["pooling_from"] == "sentence-transformers"
    options = options | {"prompt_name": role if has_prompts else None}
    with naming_inputs(role):
        tokens = await handle.count_tokens(texts, "embed", **options)
        return await handle.model.embed_async(texts, normalize=True, **options), tokens


async def _starts(
    handle: RequestHandle, body: PairOptions, texts: list[str], count: int
) -> list[str]:
    """Each text up to the end of its first `count` tokens. A count of 0 keeps all."""
    # A text that is over so high a limit is refused anyway, or loses more of its end.
    is_moot = count > handle.model.max_length and body.truncation_side != "left"
    if not count or is_moot:
        return texts
    tokenizer = handle.text.required_tokenizer()

    def start(text: str) -> str:
        spans = token_spans(tokenizer, Chunker(tokenizer).start(text, count))
        # A character whose bytes lie on both sides of the cut is left out.
        return text if len(spans) <= count else text[: min(spans[count - 1, 1], spans[count, 0])]

    return await handle.tokenize(lambda: list(map(start, texts)))
