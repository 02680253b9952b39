"""OpenAI's protocol, with the tokenizer routes that vLLM adds to it and lm-eval uses."""

import base64
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from logitpack.api.generate import Stream
from logitpack.api.lengths import length_needed, room_beside
from logitpack.arguments import numbered
from logitpack.arrays import Ids
from logitpack.errors import InputError
from logitpack.model import Model
from logitpack.options import SAMPLING_OPTIONS, SamplingParams
from logitpack.results import Generation, GenerationChunk, Score
from logitpack.serving.replies import (
    MAX_REPLY_NUMBERS,
    Envelope,
    EventStream,
    HTTPError,
    check_reply_size,
    json_logprobs,
    json_response,
    max_length_advice,
)
from logitpack.serving.requests import (
    Handle,
    Prompts,
    RequestBody,
    RequestHandle,
    SamplingRequest,
    check_size,
)
from logitpack.text.chat import Chat, parse_chat
from logitpack.text.detokenizer import Completion
from logitpack.text.inputs import checked_ids
from logitpack.text.offsets import Chunker
from logitpack.threads import sized_work

router = APIRouter()
_STARTED = int(time.time())
_MAX_LOGPROBS = 20  # alternatives for each token
_MAX_DETOKENIZED = 2**18  # Decoding holds the GIL, so it gets at most this many tokens.
# Scoring any token after a prompt also gives the model's first choices there, with no decode step.
_ANY_TOKEN = np.zeros(1, np.int32)
_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}

_NewTokens = Generation | GenerationChunk


class StreamOptions(RequestBody):
    """Clients add options of their own here, and none of them changes an answer."""

    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationRequest(SamplingRequest):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    model: str = ""
    user: str = ""
    num_beams: Literal[1] = 1


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    max_tokens: int = Field(16, ge=0)
    max_new_tokens: int | None = Field(None, ge=0)  # lm-eval passes it on from some tasks.
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MAX_LOGPROBS)
    # Clients send these unasked, so they are taken where they change nothing.
    best_of: int = 1
    suffix: str = ""

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.suffix:
            raise HTTPError(400, "suffix: this server lacks that option; leave it out", "suffix")
        if self.best_of not in (1, self.n):
            raise HTTPError(400, "best_of: ask for n samples and choose among them", "best_of")
        if self.max_new_tokens is not None:
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None


class ResponseFormat(RequestBody):
    type: Literal["text"] = "text"


class ChatCompletionRequest(GenerationRequest):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    chat_template_kwargs: dict[str, Any] = Field({})
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)  # lm-eval passes it on from some tasks.
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat.model_construct()

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise HTTPError(400, "top_logprobs: set logprobs to true as well", "top_logprobs")
        if self.tool_choice != "none" and (self.tools or self.tool_choice != "auto"):
            raise HTTPError(
                400,
                'tools: this server does not parse calls out of a reply; set tool_choice to "none" '
                "to put the tools in the prompt and get the reply as text",
                "tools",
            )
        self.max_tokens = self.max_new_tokens or self.max_completion_tokens or self.max_tokens
        return self


class EmbeddingRequest(RequestBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    model: str = ""
    user: str = ""


class TokenizeRequest(RequestBody):
    prompt: str
    add_special_tokens: bool = True
    model: str = ""


class DetokenizeRequest(RequestBody):
    tokens: list[int] = Field(fail_fast=True)
    model: str = ""

    @field_validator("tokens", mode="before")
    @classmethod
    def _counted(cls, tokens: Any, info: ValidationInfo[Model]) -> Any:
        most = max(_MAX_DETOKENIZED, info.context.max_length + 1)
        if isinstance(tokens, list) and len(tokens) > most:
            raise HTTPError(413, f"tokens: send at most {most} at once", "tokens")
        return tokens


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
    handle.admit(len(body.prompt) * body.n)
    return await _TextCompletion(handle, body, await handle.encode(body.prompt)).response()


@router.post("/v1/chat/completions")
async def chat_completions(handle: Handle) -> Response:
    body = await handle.read(ChatCompletionRequest)
    handle.admit(body.n)
    chat = await handle.parse(partial(_chat, body, handle.model))
    (ids,) = await sized_work(handle.size, lambda: handle.model.encode([chat]))
    return await _ChatCompletion(handle, body, ids).response()


@router.post("/v1/embeddings")
async def embeddings(handle: Handle) -> Response:
    body = await handle.read(EmbeddingRequest)
    model = handle.model
    handle.require_decoder_only("/v1/embeddings")
    if body.dimensions not in (None, width := model.embedding_settings()["width"]):
        raise HTTPError(400, f"dimensions: this model gives {width}; leave it out", "dimensions")
    handle.admit(len(body.input))
    lengths = list(map(len, await handle.encode(body.input, "embed", field="input")))
    for index, length in enumerate(lengths):
        if length > model.max_length:
            raise handle.too_long(index, length, "input")
    vectors = await model.embed_async(body.input, normalize=True)

    def entry(index: int) -> dict[str, Any]:
        vector = vectors[index].astype("<f4")
        is_base64 = body.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    reply = {
        "object": "list",
        "data": map(entry, range(len(vectors))),
        "model": handle.state.model_name,
        "usage": {"prompt_tokens": sum(lengths), "total_tokens": sum(lengths)},
    }
    return await json_response(vectors.size, reply)


@router.get("/tokenizer_info")
async def tokenizer_info(handle: Handle) -> dict[str, Any]:
    tokenizer = handle.text.required_tokenizer().hf
    template = tokenizer.chat_template
    special = {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    default = template.get("default") if isinstance(template, dict) else template
    return special | {"chat_template": default}


@router.post("/tokenize")
async def tokenize(handle: Handle) -> Response:
    body = await handle.read(TokenizeRequest)
    tokenizer = handle.text.required_tokenizer()
    ids: list[int] = []
    # It goes a chunk at a time, so that the work ends when the client leaves.
    chunks = Chunker(tokenizer).chunks(body.prompt)
    while chunk := await sized_work(handle.size, lambda: next(chunks, None)):
        ids += chunk.ids
    if body.add_special_tokens:
        ids = tokenizer.add_special_tokens(ids)
    reply = {"tokens": ids, "count": len(ids), "max_model_len": handle.model.max_length}
    return await json_response(len(ids), reply)


@router.post("/detokenize")
async def detokenize(handle: Handle) -> dict[str, Any]:
    body = await handle.read(DetokenizeRequest)
    tokenizer = handle.text.required_tokenizer()

    def decode() -> str:
        ids = checked_ids(body.tokens, handle.model.vocab_size, "tokens")
        return tokenizer.decode(ids.tolist())

    return {"prompt": await sized_work(handle.size, decode)}


class _TextCompletion:
    """One request. Its prompts are scored first, so generation finds them in the prefix cache."""

    def __init__(self, handle: RequestHandle, body: CompletionRequest, prompts: list[Ids]) -> None:
        self._handle, self._body, self._prompts = handle, body, prompts
        self._model, self._text = handle.model, handle.text
        self._check()
        self._top = min(body.logprobs or 0, self._model.vocab_size)
        self._envelope = Envelope("text_completion", handle.state.model_name, "cmpl-")
        self._scores: list[Score] = []  # of each prompt, from its second token on
        self._prompt_tokens = sum(map(len, prompts))
        self._greedy = self._greedy_params()
        # The new tokens see this many of a prompt's. One read from the scores takes no room.
        self._room = room_beside(self._model, 0 if self._greedy else body.max_tokens)

    async def response(self) -> Response:
        body = self._body
        if body.stream:
            return EventStream(self._events())
        await self._score()
        samples: Sequence[_NewTokens] = []
        if self._greedy:
            samples = await self._greedy_tokens(self._greedy)
        elif body.max_tokens:
            samples = await (await self._stream()).results_async()

        def choices() -> Iterator[dict[str, Any]]:
            for index, choice in enumerate(self._echoes()):
                if samples:
                    self._extend(choice, len(choice["text"]), samples[index])
                yield choice

        generated = sum(len(each.token_ids) for each in samples)
        echoed = self._prompt_tokens * body.n if body.echo else 0
        size = (echoed + generated) * (self._top + 1)
        usage = _usage(self._prompt_tokens, generated)
        return await self._envelope.response(size, choices(), usage=usage)

    async def _events(self) -> AsyncIterator[bytes]:
        """For each choice, an event with the echo, and then one for each token."""
        body = self._body
        await self._score()
        stream = await self._stream() if body.max_tokens and not self._greedy else None
        echoes = self._echoes()
        echo_lengths = []
        for ids in self._prompts:
            for _ in range(body.n):
                choice = await sized_work(len(ids) if body.echo else 0, echoes.__next__)
                echo_lengths.append(len(choice["text"]))
                if body.echo or not body.max_tokens:
                    yield self._envelope.encode([choice])

        def event(index: int, chunk: GenerationChunk) -> bytes:
            choice = self._empty_choice(index)
            self._extend(choice, echo_lengths[index], chunk)
            return self._envelope.encode([choice])

        generated = 0
        if self._greedy:
            for index, chunk in enumerate(await self._greedy_tokens(self._greedy)):
                generated += 1
                yield event(index, chunk)
        elif stream:
            async for chunk in stream:
                generated += 1
                yield event(chunk.index, chunk)
        if body.stream_options.include_usage:
            yield self._envelope.encode([], usage=_usage(self._prompt_tokens, generated))

    def _check(self) -> None:
        body, limit = self._body, self._model.max_length
        if body.scores_prompt:
            self._handle.require_decoder_only("echo with logprobs")
        for index, ids in enumerate(self._prompts):
            needed = length_needed(self._model, len(ids), body.max_tokens)
            if self._model.is_encoder_decoder:
                least = needed
            elif body.max_tokens > 1:  # With one position fewer, the prompt loses its first token.
                least = needed - 1
            else:  # The last token is never fed, and a lone new token does not hinder scoring.
                least = needed = len(ids) - 1
            if least > limit:
                raise HTTPError(
                    400,
                    f"prompt {index} has {len(ids)} tokens and max_tokens is {body.max_tokens}, "
                    f"too many for the model's max_length of {limit}; ask for {needed - limit} "
                    f"fewer (in lm-eval, set max_length={limit}), or {max_length_advice(needed)}",
                    "prompt",
                )
        tokens = len(self._prompts) * body.max_tokens
        if body.echo:
            tokens += sum(map(len, self._prompts))
        check_reply_size(tokens * body.n, body.logprobs or 0)

    async def _score(self) -> None:
        """A prompt that leaves room gets one more position, which shows what would follow it."""
        if self._body.scores_prompt:
            most = self._model.max_length
            pairs = [(ids[:1], np.append(ids[1:], _ANY_TOKEN)[:most]) for ids in self._prompts]
            self._scores = await self._model.score_async(pairs, top_logprobs=max(self._top, 1))

    async def _stream(self) -> Stream:
        room = max(self._room, 1)
        return await self._handle.stream(
            self._body,
            [ids[-room:] for ids in self._prompts],
            max_new_tokens=self._body.max_tokens,
            top_logprobs=self._top,
            after_echo=self._body.echo,
        )

    def _greedy_params(self) -> SamplingParams | None:
        """The options, if the prompt's scores hold the one new token, as for lm-eval's requests."""
        body, vocab = self._body, self._model.vocab_size
        # A bias rules that out, and could take long to check.
        if not body.scores_prompt or body.max_tokens != 1 or body.logit_bias:
            return None
        given = body.sampling_options(self._handle.state.eos_ids)
        checked = {key: SAMPLING_OPTIONS[key].checked(key, given[key], vocab) for key in given}
        params = SamplingParams(**checked)
        return params if params.takes_argmax(0) else None

    async def _greedy_tokens(self, params: SamplingParams) -> list[GenerationChunk]:
        """The one new token of each sample."""
        scores = dict(enumerate(self._scores))
        # These prompts left no room for one more position, so they are scored again, shifted.
        full = [i for i, ids in enumerate(self._prompts) if len(ids) > self._model.max_length]
        if full:
            with numbered(full):
                shifted = [(self._prompts[index][1:], _ANY_TOKEN) for index in full]
                found = await self._model.score_async(shifted, top_logprobs=max(self._top, 1))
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
                **completion.add([score.top_ids.item(-1, 0)], is_last=True),
            )

        size = 32 * len(scores)  # Each takes about as long as that many numbers of a reply.
        chunks = await sized_work(size, lambda: list(map(chunk, self._prompts, scores.values())))
        return [each for each in chunks for _ in range(self._body.n)]

    def _empty_choice(self, index: int) -> dict[str, Any]:
        has_logprobs = self._body.logprobs is not None
        return {
            "index": index,
            "text": "",
            "logprobs": {name: [] for name in _LOGPROB_COLUMNS} if has_logprobs else None,
            "finish_reason": None if self._body.max_tokens else "length",
            "truncated": False,
        }

    def _echoes(self) -> Iterator[dict[str, Any]]:
        """Each choice as it is before its first new token."""
        body, text = self._body, self._text
        # New tokens may complete the prompt's last character, so it is sent with them.
        final = not body.max_tokens or self._model.is_encoder_decoder
        for number, (given, ids) in enumerate(zip(body.prompt, self._prompts, strict=True)):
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
                choice = self._empty_choice(index) | {"text": echo}
                if columns:
                    _append_logprobs(choice, columns)
                yield choice

    def _extend(self, choice: dict[str, Any], start: int, new: _NewTokens) -> None:
        """Add new tokens, which follow an echo of `start` characters."""
        choice["text"] += new.text or ""
        choice["finish_reason"] = new.finish_reason
        is_cut = len(self._prompts[choice["index"] // self._body.n]) > self._room
        choice["truncated"] = bool(new.finish_reason) and is_cut
        if choice["logprobs"] is not None:
            offsets = np.zeros_like(new.token_ids) if new.text_offsets is None else new.text_offsets
            _append_logprobs(choice, (*self._columns(new), (start + offsets).tolist()))

    def _columns(self, scores: Score | _NewTokens) -> tuple[list[Any], ...]:
        """The name of each token, its log-probability, and the likeliest tokens in its place."""
        names, logprobs = self._text.names(scores.token_ids), json_logprobs(scores.token_logprobs)
        top: list[dict[str, float]]
        if self._top and scores.top_ids is not None and scores.top_logprobs is not None:
            rows = map(zip, self._text.names(scores.top_ids), json_logprobs(scores.top_logprobs))
            top = list(map(dict, rows))
        else:
            top = [{} for _ in names]
        for own, logprob, row in zip(names, logprobs, top, strict=True):
            row.setdefault(own, logprob)
        return names, logprobs, top


class _ChatCompletion:
    """One request. `ids` are its messages, in the chat template."""

    def __init__(self, handle: RequestHandle, body: ChatCompletionRequest, ids: Ids) -> None:
        self._handle, self._body, self._ids = handle, body, ids
        limit = handle.model.max_length
        room = room_beside(handle.model, len(ids))
        most = MAX_REPLY_NUMBERS // ((body.top_logprobs + 1) * body.n)
        self._max_tokens = max_tokens = body.max_tokens or max(min(room, most), 1)
        if (needed := length_needed(handle.model, len(ids), max_tokens)) > limit:
            shorter = f"set max_tokens to {room}" if 0 < room < max_tokens else "shorten them"
            raise HTTPError(
                400,
                f"the messages have {len(ids)} tokens, and with {max_tokens} more for the reply "
                f"they exceed the model's max_length of {limit}; {shorter}, "
                f"or {max_length_advice(needed)}",
                "messages",
            )
        check_reply_size(max_tokens * body.n, body.top_logprobs)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(kind, handle.state.model_name, "chatcmpl-")

    async def response(self) -> Response:
        top = min(self._body.top_logprobs, self._handle.model.vocab_size)
        stream = await self._handle.stream(
            self._body, [self._ids], max_new_tokens=self._max_tokens, top_logprobs=top
        )
        if self._body.stream:
            return EventStream(self._events(stream))
        samples = await stream.results_async()
        generated = sum(len(each.token_ids) for each in samples)
        choices = (
            self._choice(index, each, message={"role": "assistant", "content": each.text})
            for index, each in enumerate(samples)
        )
        usage = _usage(len(self._ids), generated)
        return await self._envelope.response(generated * (top + 1), choices, usage=usage)

    async def _events(self, stream: Stream) -> AsyncIterator[bytes]:
        """For each choice, an event with the role, and then one for each token."""
        generated = 0
        opened = set[int]()
        async for chunk in stream:
            if chunk.index not in opened:
                opened.add(chunk.index)
                opening = {"index": chunk.index, "delta": {"role": "assistant", "content": ""}}
                yield self._envelope.encode([opening | {"logprobs": None, "finish_reason": None}])
            generated += 1
            choice = self._choice(chunk.index, chunk, delta={"content": chunk.text})
            yield self._envelope.encode([choice])
        if self._body.stream_options.include_usage:
            yield self._envelope.encode([], usage=_usage(len(self._ids), generated))

    def _choice(self, index: int, new: _NewTokens, **text: Any) -> dict[str, Any]:
        logprobs = self._logprobs(new) if self._body.logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": new.finish_reason}

    def _logprobs(self, new: _NewTokens) -> dict[str, Any]:
        tokenizer = self._handle.text.required_tokenizer()

        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = list(tokenizer.token_bytes(token))
            return {"token": tokenizer.token_name(token), "logprob": logprob, "bytes": raw}

        tokens, logprobs = new.token_ids.tolist(), json_logprobs(new.token_logprobs)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in zip(tokens, logprobs, _alternatives(new), strict=True)
        ]
        return {"content": content, "refusal": None}


def _chat(body: ChatCompletionRequest, model: Model) -> Chat:
    if len(body.messages) > model.max_length:
        raise HTTPError(
            400,
            f"the chat has {len(body.messages)} messages, too many for the model's max_length of "
            f"{model.max_length}; send fewer, or raise --max-length",
            "messages",
        )
    parts = {key: getattr(body, key) for key in ("messages", "tools", "chat_template_kwargs")}
    try:
        chat = parse_chat(parts)
    except InputError as error:
        raise HTTPError(400, f"messages: {error}", "messages") from None
    check_size("messages", chat.messages, model)  # Tool calls may have been JSON text.
    return chat


def _alternatives(scores: Score | _NewTokens) -> list[Iterable[tuple[int, float]]]:
    """For each token of `scores`, the likeliest ids there, with their log-probabilities."""
    if scores.top_ids is None or scores.top_logprobs is None:
        return [()] * len(scores.token_ids)
    rows = zip(scores.top_ids.tolist(), json_logprobs(scores.top_logprobs), strict=True)
    return [zip(ids, logprobs, strict=True) for ids, logprobs in rows]


def _append_logprobs(choice: dict[str, Any], columns: tuple[list[Any], ...]) -> None:
    for name, values in zip(_LOGPROB_COLUMNS, columns, strict=True):
        choice["logprobs"][name] += values


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
