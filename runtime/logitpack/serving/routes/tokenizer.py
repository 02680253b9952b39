"""The tokenizer routes that lm-eval probes."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from logitpack.serving.bodies import Body
from logitpack.serving.service import Serving
from logitpack.text.chunking import Chunker

router = APIRouter()


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    model: str = ""


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)
    model: str = ""


@router.get("/tokenizer_info")
async def tokenizer_info(service: Serving) -> dict[str, Any]:
    tokenizer = service.text.tokenizer.hf
    template = tokenizer.chat_template
    special = {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    default = template.get("default") if isinstance(template, dict) else template
    return special | {"chat_template": default}


@router.post("/tokenize")
async def tokenize(request: Request, service: Serving) -> dict[str, Any]:
    body, tokenizer = await service.read(request, TokenizeBody), service.text.tokenizer
    plain = await asyncio.to_thread(Chunker(tokenizer).encode, body.prompt)
    ids = tokenizer.add_special_tokens(plain) if body.add_special_tokens else plain
    return {"tokens": ids, "count": len(ids), "max_model_len": service.model.max_length}


@router.post("/detokenize")
async def detokenize(request: Request, service: Serving) -> dict[str, Any]:
    body, tokenizer = await service.read(request, DetokenizeBody), service.text.tokenizer
    service.text.check(body.tokens)
    return {"prompt": await asyncio.to_thread(tokenizer.decode, body.tokens)}
