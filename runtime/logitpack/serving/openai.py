"""OpenAI's protocol: completions, chats and embeddings."""

import base64
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, model_validator

from logitpack.api.generate import Stream
from logitpack.arguments import numbered
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.options import SAMPLING_OPTIONS, SamplingParams
from logitpack.results import Generation, GenerationChunk, Score
from logitpack.serving.limits import (
    MAX_LOGPROBS,
    MAX_REPLY_NUMBERS,
    Refusal,
    check_reply_size,
    longer_model,
)
from logitpack.serving.replies import (
    Envelope,
    EventStream,
    alternatives,
    json_logprobs,
    json_reply,
)
from logitpack.serving.requests import (
    Body,
    Exchange,
    Prompts,
    SamplingBody,
    Serving,
    check_size,
)
from logitpack.text.chat import Chat, parse_chat
from logitpack.text.detokenizer import Completion
from logitpack.threads import sized_work

router = APIRouter()
_STARTED = int(time.time())
# Scoring any token after a prompt also gives the model's first choices there, with no decode step.
_ANY_TOKEN = np.zeros(1, np.int32)

Tokens = Generation | GenerationChunk


class StreamOptions(Body):
    """Clients add options of their own here, and none of them changes an answer."""

    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationBody(SamplingBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    model: str = ""
    user: str = ""
    num_beams: Literal[1] = 1


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: int = Field(16, ge=0)
    max_new_tokens: int | None = Field(None, ge=0)  # lm-eval passes it on from some tasks
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    # Clients send these unasked, so they are taken where they change nothing.
    best_of: int = 1
    suffix: str = ""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.suffix:
            raise Refusal(400, "suffix: this server lacks that option; leave it out", "suffix")
        if self.best_of not in (1, self.n):
            raise Refusal(400, "best_of: ask for n samples and choose among them", "best_of")
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class ResponseFormat(Body):
    type: Literal["text"] = "text"


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)  # lm-eval passes it on from some tasks
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat.model_construct()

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


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    model: str = ""
    user: str = ""


def error_body(refusal: Refusal) -> dict[str, Any]:
    kinds = {
        401: "authentication_error",
        403: "permission_error",
        429: "rate_limit_error",
        500: "server_error",
    }
    kind = kinds.get(refusal.status, "invalid_request_error")
    return {
        "error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": None}
    }


@router.get("/v1/models")
async def models(exchange: Serving) -> dict[str, Any]:
    card = {
        "id": exchange.service.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "logitpack",
        "max_model_len": exchange.model.max_length,
    }
    return {"object": "list", "data": [card]}


@router.post("/v1/completions")
async def completions(exchange: Serving) -> Response:
    body = await exchange.read(CompletionBody)
    exchange.admit(len(body.prompt) * body.n)
    return await _TextCompletion(exchange, body, await exchange.encode(body.prompt)).reply()


@router.post("/v1/chat/completions")
async def chat_completions(exchange: Serving) -> Response:
    body = await exchange.read(ChatBody)
    exchange.admit(body.n)
    chat = await exchange.parse(partial(_chat, exchange, body))
    (ids,) = await sized_work(exchange.size, lambda: exchange.model.encode([chat]))
    return await _ChatCompletion(exchange, body, ids).reply()


@router.post("/v1/embeddings")
async def embeddings(exchange: Serving) -> Response:
    def entry(index: int) -> dict[str, Any]:
        vector = vectors[index].astype("<f4")
        is_text = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_text else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    body, model = await exchange.read(EmbeddingBody), exchange.model
    exchange.require_decoder_only("/v1/embeddings")
    if body.dimensions not in (None, width := model.embedding_settings()["width"]):
        raise Refusal(400, f"dimensions: this model gives {width}; leave it out", "dimensions")
    exchange.admit(len(body.input))
    lengths = list(map(len, await exchange.encode(body.input, "embed", field="input")))
    for index, length in enumerate(lengths):
        if length > model.max_length:
            raise Refusal(
                400,
                f"prompt {index} has {length} tokens, too many for the model's max_length of "
                f"{model.max_length}; shorten it, or {longer_model(length)}",
                "input",
            )
    vectors = await model.embed_async(body.input, normalize=True)
    reply = {
        "object": "list",
        "data": map(entry, range(len(vectors))),
        "model": exchange.service.name,
        "usage": {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)},
    }
    return await json_reply(vectors.size, reply)


class _TextCompletion:
    """One request. Its prompts are scored first, so generation finds them in the prefix cache."""

    def __init__(self, exchange: Exchange, body: CompletionBody, prompts: list[Ids]) -> None:
        self._exchange, self._body, self._ids = exchange, body, prompts
        model = exchange.model
        self._model, self._text = model, exchange.text
        self._check()
        self._top = min(body.logprobs or 0, model.vocab_size)
        # The new tokens see this many of a prompt's.
        self._room = model.max_length - (0 if model.is_encoder_decoder else body.max_tokens)
        self._envelope = Envelope("cmpl-", "text_completion", exchange.service.name)
        self._scores: list[Score] = []  # of each prompt, from its second token on
        self._prompt_tokens = sum(map(len, prompts))
        # This is lm-eval's request. Its one greedy token can be read from the prompt's scores.
        self._greedy = (
            self._greedy_params() if body.scores_prompt and body.max_tokens == 1 else None
        )
        if self._greedy:
            self._room = model.max_length

    async def reply(self) -> Response:
        body = self._body
        if body.stream:
            return EventStream(self._events())
        await self._score()
        samples: Sequence[Tokens] = []
        if self._greedy:
            samples = await self._greedy_tokens(self._greedy)
        elif body.max_tokens:
            samples = await (await self._stream()).results_async()
        made = sum(len(each.token_ids) for each in samples)

        def choices() -> Iterator[dict[str, Any]]:
            for index, choice in self._echoes():
                if samples:
                    self._extend(choice, len(choice["text"]), samples[index])
                yield choice

        size = (self._prompt_tokens * body.echo * body.n + made) * (self._top + 1)
        return await self._envelope.whole(size, choices(), usage=_usage(self._prompt_tokens, made))

    async def _events(self) -> AsyncIterator[bytes]:
        """For each choice, an event with the echo, and then one for each token."""
        body, made = self._body, 0
        await self._score()
        stream = await self._stream() if body.max_tokens and not self._greedy else None
        echoes, starts = self._echoes(), list[int]()
        for ids in self._ids:
            for _ in range(body.n):
                _, choice = await sized_work(len(ids) * body.echo, echoes.__next__)
                starts.append(len(choice["text"]))
                if body.echo or not body.max_tokens:
                    yield self._envelope.around([choice])

        def event(index: int, chunk: GenerationChunk) -> bytes:
            choice = self._empty(index)
            self._extend(choice, starts[index], chunk)
            return self._envelope.around([choice])

        if self._greedy:
            for index, chunk in enumerate(await self._greedy_tokens(self._greedy)):
                made += 1
                yield event(index, chunk)
        elif stream:
            async for chunk in stream:
                made += 1
                yield event(chunk.index, chunk)
        if body.stream_options.include_usage:
            yield self._envelope.around([], usage=_usage(self._prompt_tokens, made))

    def _check(self) -> None:
        body, model = self._body, self._model
        if body.scores_prompt:
            self._exchange.require_decoder_only("echo with logprobs")
        for index, ids in enumerate(self._ids):
            if model.is_encoder_decoder:
                needed = max(len(ids), body.max_tokens)
            else:  # The last token is never fed, and a lone new token does not hinder scoring.
                needed = len(ids) + body.max_tokens * (body.max_tokens > 1) - 1
            if needed > model.max_length:
                # At exactly that length, generating would drop the prompt's first token.
                needed += body.max_tokens > 1 and not model.is_encoder_decoder
                raise Refusal(
                    400,
                    f"prompt {index} has {len(ids)} tokens and max_tokens is {body.max_tokens}, "
                    f"too many for the model's max_length of {model.max_length}; ask for "
                    f"{needed - model.max_length} fewer (in lm-eval, set "
                    f"max_length={model.max_length}), or {longer_model(needed)}",
                    "prompt",
                )
        tokens = sum(len(ids) * body.echo + body.max_tokens for ids in self._ids)
        check_reply_size(tokens * body.n, body.logprobs or 0)

    async def _score(self) -> None:
        """A prompt that leaves room gets one more position, which shows what would follow it."""
        if self._body.scores_prompt:
            most = self._model.max_length
            pairs = [(ids[:1], np.append(ids[1:], _ANY_TOKEN)[:most]) for ids in self._ids]
            self._scores = await self._model.score_async(pairs, top_logprobs=max(self._top, 1))

    async def _stream(self) -> Stream:
        body, room = self._body, max(self._room, 1)
        return await self._exchange.stream(
            body,
            [ids[-room:] for ids in self._ids],
            max_new_tokens=body.max_tokens,
            top_logprobs=self._top,
            after_echo=body.echo,
        )

    def _greedy_params(self) -> SamplingParams | None:
        """The request's options, if they take the model's first choice."""
        if self._body.logit_bias:  # It could be long to check.
            return None
        vocab, given = self._model.vocab_size, self._body.sampling(self._exchange.service)
        checked = {key: SAMPLING_OPTIONS[key].checked(key, given[key], vocab) for key in given}
        params = SamplingParams(**checked)
        return params if params.takes_argmax(0) else None

    async def _greedy_tokens(self, params: SamplingParams) -> list[GenerationChunk]:
        """The one new token of each sample."""
        model, scores = self._model, dict(enumerate(self._scores))
        full = [index for index, ids in enumerate(self._ids) if len(ids) > model.max_length]
        if full:
            with numbered(full):
                shifted = [(self._ids[index][1:], _ANY_TOKEN) for index in full]
                found = await model.score_async(shifted, top_logprobs=max(self._top, 1))
            scores.update(zip(full, found, strict=True))

        def chunk(ids: Ids, score: Score) -> GenerationChunk:
            assert score.top_ids is not None
            assert score.top_logprobs is not None
            completion = Completion(self._text.tokenizer, ids, params, after_echo=True)
            return GenerationChunk(
                token_ids=score.top_ids[-1:, 0],
                token_logprobs=score.top_logprobs[-1:, 0],
                top_ids=score.top_ids[-1:],
                top_logprobs=score.top_logprobs[-1:],
                **completion.add(score.top_ids.item(-1, 0), is_last=True),
            )

        size = 32 * len(scores)  # Each takes about as long as that many numbers of a reply.
        chunks = await sized_work(size, lambda: list(map(chunk, self._ids, scores.values())))
        return [each for each in chunks for _ in range(self._body.n)]

    def _empty(self, index: int) -> dict[str, Any]:
        body, fields = self._body, ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {
            "index": index,
            "text": "",
            "logprobs": None if body.logprobs is None else {name: [] for name in fields},
            "finish_reason": None if body.max_tokens else "length",
            "truncated": False,
        }

    def _echoes(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each choice as it is before its first new token."""
        body, text = self._body, self._text
        # New tokens may complete the prompt's last character, so it is sent with them.
        final = not body.max_tokens or self._model.is_encoder_decoder
        for number, (given, ids) in enumerate(zip(body.prompt, self._ids, strict=True)):
            echo, columns = "", None
            if self._scores:
                echo, offsets = text.echo_with_offsets(given, ids, final)
                own = (column[: len(ids) - 1] for column in self._columns(self._scores[number]))
                names, logprobs, top = own
                # Nothing predicts the first token.
                columns = [text.name(ids.item(0)), *names], [None, *logprobs], [None, *top], offsets
            elif body.echo:
                echo = text.echo(given, final)
            for index in range(number * body.n, (number + 1) * body.n):
                choice = self._empty(index) | {"text": echo}
                if columns:
                    _append(choice, columns)
                yield index, choice

    def _extend(self, choice: dict[str, Any], start: int, new: Tokens) -> None:
        """Add new tokens, which follow an echo of `start` characters."""
        choice["text"] += new.text or ""
        choice["finish_reason"] = new.finish_reason
        is_cut = len(self._ids[choice["index"] // self._body.n]) > self._room
        choice["truncated"] = bool(new.finish_reason) and is_cut
        if choice["logprobs"] is not None:
            offsets = np.zeros_like(new.token_ids) if new.text_offsets is None else new.text_offsets
            _append(choice, (*self._columns(new), (start + offsets).tolist()))

    def _columns(self, scores: Score | Tokens) -> tuple[list[Any], ...]:
        """The name of each token, its log-probability, and the likeliest tokens in its place."""
        name, values = self._text.name, json_logprobs(scores.token_logprobs)
        names = list(map(name, scores.token_ids.tolist()))
        rows = alternatives(scores) if self._top else [()] * len(names)
        top = [{name(token): value for token, value in row} for row in rows]
        for own, value, row in zip(names, values, top, strict=True):
            row.setdefault(own, value)
        return names, values, top


class _ChatCompletion:
    """One request. `ids` are its messages, in the chat template."""

    def __init__(self, exchange: Exchange, body: ChatBody, ids: Ids) -> None:
        self._exchange, self._body, self._ids = exchange, body, ids
        limit = exchange.model.max_length
        room = limit if exchange.model.is_encoder_decoder else limit - len(ids)
        most = MAX_REPLY_NUMBERS // ((body.top_logprobs + 1) * body.n)
        self._max_tokens = max_tokens = body.max_tokens or max(min(room, most), 1)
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
        check_reply_size(max_tokens * body.n, body.top_logprobs)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope("chatcmpl-", kind, exchange.service.name)

    async def reply(self) -> Response:
        body, exchange = self._body, self._exchange
        top = min(body.top_logprobs, exchange.model.vocab_size)
        stream = await exchange.stream(
            body, [self._ids], max_new_tokens=self._max_tokens, top_logprobs=top
        )
        if body.stream:
            return EventStream(self._events(stream))
        samples = await stream.results_async()
        made = sum(len(each.token_ids) for each in samples)
        choices = (
            self._choice(index, each, "message", role="assistant")
            for index, each in enumerate(samples)
        )
        usage = _usage(len(self._ids), made)
        return await self._envelope.whole(made * (top + 1), choices, usage=usage)

    async def _events(self, stream: Stream) -> AsyncIterator[bytes]:
        """For each choice, an event with the role, and then one for each token."""
        made, opened = 0, set[int]()
        async for chunk in stream:
            if chunk.index not in opened:
                opened.add(chunk.index)
                opening = {"index": chunk.index, "delta": {"role": "assistant", "content": ""}}
                yield self._envelope.around([opening | {"logprobs": None, "finish_reason": None}])
            made += 1
            yield self._envelope.around([self._choice(chunk.index, chunk, "delta")])
        if self._body.stream_options.include_usage:
            yield self._envelope.around([], usage=_usage(len(self._ids), made))

    def _choice(self, index: int, new: Tokens, key: str, **fields: str) -> dict[str, Any]:
        return {
            "index": index,
            key: fields | {"content": new.text},
            "logprobs": self._logprobs(new) if self._body.logprobs else None,
            "finish_reason": new.finish_reason,
        }

    def _logprobs(self, new: Tokens) -> dict[str, Any]:
        text = self._exchange.text
        tokenizer = text.required_tokenizer()

        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = list(tokenizer.token_bytes(token))
            return {"token": text.name(token), "logprob": logprob, "bytes": raw}

        tokens, logprobs = new.token_ids.tolist(), json_logprobs(new.token_logprobs)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in zip(tokens, logprobs, alternatives(new), strict=True)
        ]
        return {"content": content, "refusal": None}


def _chat(exchange: Exchange, body: ChatBody) -> Chat:
    if len(body.messages) > (limit := exchange.model.max_length):
        raise Refusal(
            400,
            f"the chat has {len(body.messages)} messages, too many for the model's max_length of "
            f"{limit}; send fewer, or raise --max-length",
            "messages",
        )
    parts = {key: getattr(body, key) for key in ("messages", "tools", "chat_template_kwargs")}
    try:
        chat = parse_chat(parts)
    except InputError as error:
        raise Refusal(400, f"messages: {error}", "messages") from None
    check_size("messages", chat.messages, exchange.model)  # Tool calls may have been JSON text.
    return chat


def _append(choice: dict[str, Any], columns: tuple[list[Any], ...]) -> None:
    for column, more in zip(choice["logprobs"].values(), columns, strict=True):
        column += more


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
