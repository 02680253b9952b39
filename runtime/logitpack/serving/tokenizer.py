"""The tokenizer routes that lm-eval probes."""

from typing import Any

from fastapi import APIRouter, Response

from logitpack.serving.limits import Refusal
from logitpack.serving.replies import json_reply
from logitpack.serving.requests import Body, Serving
from logitpack.text.inputs import checked_ids
from logitpack.text.offsets import Chunker
from logitpack.threads import sized_work

router = APIRouter()
_MOST_DECODED = 2**18  # tokens; decoding holds the GIL


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    model: str = ""


class DetokenizeBody(Body):
    tokens: Any  # They are checked after they have been counted.
    model: str = ""


@router.get("/tokenizer_info")
async def tokenizer_info(exchange: Serving) -> dict[str, Any]:
    tokenizer = exchange.text.required_tokenizer().hf
    template = tokenizer.chat_template
    special = {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    default = template.get("default") if isinstance(template, dict) else template
    return special | {"chat_template": default}


@router.post("/tokenize")
async def tokenize(exchange: Serving) -> Response:
    body, tokenizer = await exchange.read(TokenizeBody), exchange.text.required_tokenizer()
    chunks, ids = Chunker(tokenizer).chunks(body.prompt), list[int]()
    # It goes a chunk at a time, so that the work ends when the client leaves.
    while chunk := await sized_work(exchange.size, lambda: next(chunks, None)):
        ids += chunk.ids
    if body.add_special_tokens:
        ids = tokenizer.add_special_tokens(ids)
    reply = {"tokens": ids, "count": len(ids), "max_model_len": exchange.model.max_length}
    return await json_reply(len(ids), reply)


@router.post("/detokenize")
async def detokenize(exchange: Serving) -> dict[str, Any]:
    def decode() -> str:
        return tokenizer.decode(checked_ids(body.tokens, model.vocab_size, "tokens").tolist())

    body, model = await exchange.read(DetokenizeBody), exchange.model
    tokenizer, most = exchange.text.required_tokenizer(), max(_MOST_DECODED, model.max_length + 1)
    if isinstance(body.tokens, list) and len(body.tokens) > most:
        raise Refusal(413, f"tokens: send at most {most} at once", "tokens")
    if not isinstance(body.tokens, list) or not set(map(type, body.tokens)) <= {int}:
        raise Refusal(400, "tokens: give a list of token ids", "tokens")
    return {"prompt": await sized_work(exchange.size, decode)}
