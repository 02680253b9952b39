"""OpenAI's chat completions."""

from collections.abc import AsyncIterator
from typing import Any, Literal, Self

from fastapi import Response
from pydantic import Field, model_validator

from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.results import Generation, GenerationChunk
from logitpack.serving.bodies import Body, OpenAIBody
from logitpack.serving.generating import Sampling
from logitpack.serving.limits import (
    MAX_LOGPROBS,
    MAX_REPLY_LOGPROBS,
    Refusal,
    check_reply_size,
    longer_model,
)
from logitpack.serving.order import Order
from logitpack.serving.replies import Envelope, EventStream, alternatives, json_logprobs, usage
from logitpack.serving.service import Service
from logitpack.text.chat import Chat, parse_chat


class ResponseFormat(Body):
    type: Literal["text"] = "text"


class ChatBody(OpenAIBody):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)  # lm-eval passes it on from some tasks
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs: set logprobs to true as well", "top_logprobs")
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise Refusal(
                400,
                'tools: this server does not parse calls out of a reply; set tool_choice to "none" '
                "to put the tools in the prompt and get the reply as text",
                "tools",
            )
        self.max_tokens = self.max_new_tokens or self.max_completion_tokens or self.max_tokens
        return self

    def chat(self) -> Chat:
        parts = {key: getattr(self, key) for key in ("messages", "tools", "chat_template_kwargs")}
        try:
            return parse_chat(parts)
        except InputError as error:
            raise Refusal(400, f"messages: {error}", "messages") from None


class ChatCompletion:
    """One request. `ids` are its messages, in the chat template."""

    def __init__(self, service: Service, order: Order, body: ChatBody, ids: Ids) -> None:
        self._service, self._order, self._body, self._ids = service, order, body, ids
        limit = service.model.max_length
        room = limit if service.model.is_encoder_decoder else limit - len(ids)
        most = MAX_REPLY_LOGPROBS // ((body.top_logprobs + 1) * body.n) if body.logprobs else room
        max_tokens = body.max_tokens or max(min(room, most), 1)
        if max_tokens > room or len(ids) > limit:
            shorter = f"set max_tokens to {room}" if 0 < room < max_tokens else "shorten them"
            needed = max(len(ids), limit + max_tokens - room)
            raise Refusal(
                400,
                f"the messages have {len(ids)} tokens, and with {max_tokens} more for the reply "
                f"they exceed the model's max_length of {limit}; {shorter}, "
                f"or {longer_model(needed)}",
                "messages",
            )
        if body.logprobs:
            check_reply_size(max_tokens * body.n, body.top_logprobs)
        self._sampling = Sampling(service, body, body.top_logprobs)
        self._prompts = [self._sampling.prompt(ids, max_tokens)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope("chatcmpl-", kind, service.info["name"])

    async def reply(self) -> Response:
        if self._body.stream:
            return EventStream(self._events())
        samples = await self._sampling.finished(self._order, self._prompts)
        made = sum(each.length for each in samples)
        choices = (
            self._choice(index, each.result(), "message", role="assistant")
            for index, each in enumerate(samples)
        )
        size = made * (self._body.top_logprobs + 1)
        return await self._envelope.whole(size, choices, usage=usage(len(self._ids), made))

    async def _events(self) -> AsyncIterator[bytes]:
        """For each choice, an event with the role, and then one for each token."""
        made = 0
        async for index, completion in self._sampling.tokens(self._order, self._prompts):
            if completion.length == 1:
                opening = {"index": index, "delta": {"role": "assistant", "content": ""}}
                yield self._envelope.around([opening | {"logprobs": None, "finish_reason": None}])
            made += 1
            yield self._envelope.around([self._choice(index, completion.last_chunk(), "delta")])
        if self._body.stream_options.include_usage:
            yield self._envelope.around([], usage=usage(len(self._ids), made))

    def _choice(
        self, index: int, new: Generation | GenerationChunk, key: str, **fields: str
    ) -> dict[str, Any]:
        return {
            "index": index,
            key: fields | {"content": new.text},
            "logprobs": self._logprobs(new) if self._body.logprobs else None,
            "finish_reason": new.finish_reason,
        }

    def _logprobs(self, new: Generation | GenerationChunk) -> dict[str, Any]:
        text = self._service.text

        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = list(text.tokenizer.token_bytes(token))
            return {"token": text.name(token), "logprob": logprob, "bytes": raw}

        tokens, logprobs = new.token_ids.tolist(), json_logprobs(new.token_logprobs)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in zip(tokens, logprobs, alternatives(new), strict=True)
        ]
        return {"content": content, "refusal": None}
