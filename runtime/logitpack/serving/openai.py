"""OpenAI's routes, with the tokenizer routes that vLLM adds to them."""

import base64
import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from logitpack.api.lengths import room_beside
from logitpack.serving.completions import ChatCompletion, TextCompletion
from logitpack.serving.replies import HTTPError, json_response, naming_inputs
from logitpack.serving.requests import Handle
from logitpack.serving.schemas import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    TokenizeRequest,
)
from logitpack.text import template
from logitpack.text.inputs import checked_ids
from logitpack.text.offsets import Chunker
from logitpack.threads import sized_work

router = APIRouter()
_STARTED = int(time.time())
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


def error_body(error: HTTPError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status_code, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": None}}


@router.get("/v1/models")
async def models(handle: Handle) -> dict[str, Any]:
    card = {
        "id": handle.state.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "logitpack",
        "max_model_len": handle.model.max_length,
    }
    return {"object": "list", "data": [card]}


@router.post("/v1/completions")
async def completions(handle: Handle) -> Response:
    body = await handle.read(CompletionRequest)
    handle.refuse_encoder()
    handle.admit(len(body.prompt) * body.n)
    options = body.encoding(room_beside(handle.model, body.max_tokens), "left")
    prompts, given = await handle.encode(body.prompt, **options), body.prompt
    if body.echo and (length := options.get("truncate_to")):
        # Of a prompt that was cut, only what the model reads is echoed.
        longer = await handle.encode(given, **options | {"truncate_to": length + 1})
        triples = zip(given, prompts, longer, strict=True)
        given = [ids.tolist() if len(more) > length else own for own, ids, more in triples]
    return await TextCompletion(handle, body, prompts, given).response()


@router.post("/v1/chat/completions")
async def chat_completions(handle: Handle) -> Response:
    body = await handle.read(ChatCompletionRequest)
    handle.refuse_encoder()
    handle.admit(body.n)
    chat = await handle.parse(partial(body.chat, body.messages, handle.model))
    options = body.encoding(room_beside(handle.model, body.max_tokens or 1), "left")
    (ids,) = await handle.encode([chat], field="messages", **options)
    return await ChatCompletion(handle, body, ids).response()


@router.post("/v1/embeddings")
async def embeddings(handle: Handle) -> Response:
    body = await handle.read(EmbeddingRequest)
    model = handle.model
    handle.require_decoder_only("/v1/embeddings")
    if body.dimensions not in (None, width := model.embedding_settings()["width"]):
        raise HTTPError(400, f"dimensions: this model gives {width}; leave it out", "dimensions")
    handle.admit(len(body.input or body.messages))
    inputs = body.input or await handle.parse(partial(body.chats, model))
    options = body.pooling_options(handle)
    with naming_inputs("prompt", body.field):
        tokens = await handle.count_tokens(inputs, "embed", field=body.field, **options)
        vectors = await model.embed_async(inputs, normalize=True, **options)

    def entry(index: int) -> dict[str, Any]:
        vector = vectors[index].astype("<f4")
        is_base64 = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    reply = {
        "object": "list",
        "data": map(entry, range(len(vectors))),
        "model": handle.state.model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return await json_response(vectors.size, reply)


@router.get("/tokenizer_info")
async def tokenizer_info(handle: Handle) -> dict[str, Any]:
    tokenizer = handle.text.required_tokenizer().hf
    source = tokenizer.chat_template
    special = {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    default = source.get("default") if isinstance(source, dict) else source
    return special | {"chat_template": default}


@router.post("/tokenize")
async def tokenize(handle: Handle) -> Response:
    body = await handle.read(TokenizeRequest)
    tokenizer = handle.text.required_tokenizer()
    text, ids = body.prompt, list[int]()
    if text is None:
        text = await handle.parse(
            lambda: template.render(tokenizer, body.chat(body.messages, handle.model), prompt=True)
        )
    # It goes a chunk at a time, so that the work ends when the client leaves.
    chunks = Chunker(tokenizer).chunks(text)
    while chunk := await sized_work(handle.size, lambda: next(chunks, None)):
        ids += chunk.ids
    if body.add_special_tokens:
        ids = tokenizer.add_special_tokens(ids)
    reply = {"tokens": ids, "count": len(ids), "max_model_len": handle.model.max_length}
    if body.return_token_strs:
        reply["token_strs"] = map(tokenizer.hf.convert_ids_to_tokens, ids)
    return await json_response(len(ids), reply)


@router.post("/detokenize")
async def detokenize(handle: Handle) -> dict[str, Any]:
    body = await handle.read(DetokenizeRequest)
    tokenizer = handle.text.required_tokenizer()

    def decode() -> str:
        ids = checked_ids(body.tokens, handle.model.vocab_size, "tokens")
        return tokenizer.decode(ids.tolist())

    return {"prompt": await sized_work(handle.size, decode)}
