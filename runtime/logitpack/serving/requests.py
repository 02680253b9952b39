"""What every route does before it calls the model: read a body, check it, and queue its prompts."""

import asyncio
import gc
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Annotated, Any, Literal, TypeVar, cast

import anyio
from fastapi import Depends, Request
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from logitpack.api.generate import Stream
from logitpack.arrays import Ids
from logitpack.errors import Error
from logitpack.model import Model
from logitpack.options import SAMPLING_OPTIONS
from logitpack.serving import Limits, Settings
from logitpack.serving.replies import HTTPError, TokenText, max_length_advice, public_name
from logitpack.text.chat import Chat
from logitpack.threads import in_thread, size_of, sized_work

B = TypeVar("B", bound="RequestBody")
T = TypeVar("T")
_LARGE_BODY = 2**15  # bytes
_HELD_BODIES = 16  # The bodies of unanswered requests may take this many times the largest size.
_PAUSE_PER_SECOND = 9  # The parsing of large bodies of one size takes at most a tenth of the time.
_UPLOAD_SECONDS = 60  # A body may stall for this long. With no limit, it would block shutdown.
# pydantic makes an error for each unknown field. This does not limit the keys within a field's
# value, such as `logit_bias` or a tool's schema; `check_size` does.
_MOST_FIELDS = 1024
_PROMPT_FIELDS = ("prompt", "input", "tokens")  # Each route has its own limits for these.
# The protocols have their own names for these sampling options, or lack them.
_NOT_FIELDS = ("max_new_tokens", "min_new_tokens", "eos_token_ids")


def _as_list(given: Any) -> Any:
    """One string, or one list of ids, stands for a list that holds only it."""
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


def _prompts(given: Any) -> Any:
    if given == []:
        raise ValueError("give at least one prompt")
    return _as_list(given)


# There may be millions, so `RequestHandle.encode` checks each only after they have been counted.
Prompts = Annotated[list[Any], BeforeValidator(_prompts)]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_as_list),
]


class RequestBody(BaseModel):
    """An unknown field is refused: ignoring it could give an answer to another question.

    Validators get the model as their context.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _bounded(cls, given: Any, info: ValidationInfo[Model]) -> Any:
        """Null means the default. pydantic holds the GIL, so it is given nothing huge to check."""
        if not isinstance(given, dict):
            raise ValueError("the body must be a JSON object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"the body has {len(given)} fields; send only those of the protocol")
        for name in (given.keys() & cls.model_fields.keys()).difference(_PROMPT_FIELDS):
            check_size(name, given[name], info.context)
        return {name: value for name, value in given.items() if value is not None}


def check_size(name: str, value: Any, model: Model) -> None:
    """Refuse a field with more values than any request that the model can answer."""
    most = max(2**16, 4 * model.max_length, model.vocab_size)
    if size_of(value, most, counts_text=False) > most:
        raise HTTPError(413, f"{name}: it holds over {most} values; send fewer", name)


def checked_token_ids(ids: Any, vocab: int) -> Any:
    """They may be numbers, or the keys of a JSON object."""
    for each in ids:
        if not str(each).isdecimal() or len(str(each)) > 10 or int(each) >= vocab:
            raise ValueError(f"this model's ids are 0 to {vocab - 1}, so not {each!r:.20}")
    return ids


def _checked_option(value: Any, info: ValidationInfo[Model]) -> Any:
    assert info.field_name
    SAMPLING_OPTIONS[info.field_name].checked(info.field_name, value, info.context.vocab_size)
    return value


# Each field of `SamplingParams` is a field of a request, with the same default and the same check.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (Annotated[Any, AfterValidator(_checked_option)], option.default)
    for name, option in SAMPLING_OPTIONS.items()
    if name not in _NOT_FIELDS
}
_Sampling: Any = create_model("Sampling", __base__=RequestBody, **_SAMPLING_FIELDS)


class SamplingRequest(_Sampling):  # type: ignore[misc]
    """Only the options whose names, defaults or ranges differ over HTTP are listed here."""

    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # Clients keep all tokens with either 0 or -1.
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    stop: _Stops = Field([])
    stop_token_ids: list[int] = Field([], fail_fast=True)
    skip_special_tokens: bool = True

    @field_validator("logit_bias", "stop_token_ids")
    @classmethod
    def _in_vocabulary(cls, ids: Any, info: ValidationInfo[Model]) -> Any:
        return checked_token_ids(ids, info.context.vocab_size)

    def sampling_options(self, eos_ids: Sequence[int]) -> dict[str, Any]:
        """The sampling options of `Model.generate`, apart from `max_new_tokens`."""
        return {name: getattr(self, name) for name in _SAMPLING_FIELDS} | {
            "top_k": max(self.top_k, 0),
            "top_p": max(self.top_p, math.ulp(0)),  # 0 keeps only the best.
            "stop": [string for string in self.stop if string],
            "eos_token_ids": [*eos_ids, *self.stop_token_ids],
        }


class AppState:
    """What all requests share."""

    def __init__(self, model: Model, limits: Limits, settings: Settings) -> None:
        self.model, self.limits, self.settings, self.info = model, limits, settings, model.info
        self.model_name = settings.model_name or public_name(self.info["name"])
        self.text = TokenText(model)
        self.eos_ids = [each for each in self.info["eos_token_ids"] if 0 <= each < model.vocab_size]
        self.queued = 0  # prompts of unanswered requests
        # Bodies compete only with those of their own `_size_class`, for memory and to be parsed.
        self.held_bytes = Counter[int]()
        self.parse_locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    @cached_property
    def fingerprint(self) -> asyncio.Task[str]:
        """It reads a local model whole, so that is done once, and only if a client asks."""

        def fingerprint() -> str:
            try:
                return self.model.fingerprint()
            except (Error, OSError):  # The files have changed, so nothing identifies the weights.
                return uuid.uuid4().hex

        return asyncio.create_task(in_thread(fingerprint))


class RequestHandle:
    """The work for one HTTP request. It is aborted when the client disconnects."""

    def __init__(self, request: Request) -> None:
        self._request = request
        state = cast(AppState, request.app.state.shared)
        self.state, self.model, self.text = state, state.model, state.text
        # A stream outlives its route's function, so the middleware closes this.
        self._cleanup: ExitStack = request.state.cleanup
        self.size = 0  # the bytes of the body

    async def read(self, schema: type[B]) -> B:
        """The body is JSON whatever its content type says. From here on, `model` has its salt."""
        content = await self._content()
        # After the body, the only thing left to receive is word that the client has gone.
        disconnect = asyncio.ensure_future(self._request.receive())
        disconnect.add_done_callback(lambda _: self._request.state.cancel())
        self._cleanup.callback(disconnect.cancel)
        body = await self.parse(partial(_validated, content, schema, self.model))
        if salt := getattr(body, "cache_salt", None):
            self.model = self.model.with_cache_salt(salt)
        return body

    async def parse(self, work: Callable[[], T]) -> T:
        """Run work that holds the GIL, and so stops the engine, for a time that follows the body.

        Large bodies take turns with others of about their size, and a pause follows each turn.
        """
        if self.size < _LARGE_BODY:
            return await sized_work(self.size, work)
        lock = self.state.parse_locks[_size_class(self.size)]
        seconds = 0.0

        def timed() -> T:
            nonlocal seconds
            started = time.thread_time()
            gc.disable()  # JSON has no cycles, and looking for them would take most of the time.
            try:
                return work()
            finally:
                gc.enable()
                seconds = time.thread_time() - started

        def pause(task: asyncio.Future[T]) -> None:
            task.get_loop().call_later(_PAUSE_PER_SECOND * seconds, lock.release)

        await lock.acquire()
        # The turn lasts until the work is done, even if the client leaves meanwhile.
        task = asyncio.ensure_future(sized_work(self.size, timed))
        task.add_done_callback(pause)
        return await asyncio.shield(task)

    def admit(self, count: int) -> None:
        """Hold a place in the queue for each prompt or sample, until the request ends."""
        state, limits = self.state, self.state.limits
        if count > (most := min(limits.prompts, limits.queue)):
            raise HTTPError(
                413,
                f"the request has {count} prompts, counting each sample, but the limit is {most}; "
                f"send fewer at once, or serve with --max-prompts {max(count, limits.prompts)} "
                f"and --max-queue {max(count, limits.queue)}",
                "prompt",
            )
        if state.queued + count > limits.queue:
            raise HTTPError(
                429,
                f"{state.queued} prompts are waiting, and the limit is {limits.queue}; "
                f"try again later, or serve with --max-queue {state.queued + count} or more",
            )

        def release() -> None:
            state.queued -= count

        state.queued += count
        self._cleanup.callback(release)

    async def encode(
        self,
        prompts: Sequence[Any],
        task: Literal["generate", "embed", "classify"] = "generate",
        truncate_to: int | None = None,
        field: str = "prompt",
        **options: Any,
    ) -> list[Ids]:
        """As `Model.encode`. A prompt far over the limit is refused or cut without being read."""

        def checked(index: int, prompt: Any) -> Any:
            if isinstance(prompt, str | Chat | tuple):  # A pair is a tuple, which JSON lacks.
                return prompt
            if isinstance(prompt, list):
                if truncate_to is None and len(prompt) > self.model.max_length + 1:
                    raise self.too_long(index, len(prompt), field)
                if truncate_to is not None and len(prompt) > 2 * truncate_to:
                    # The model decides which end it keeps.
                    prompt = prompt[:truncate_to] + prompt[-truncate_to:]
                if set(map(type, prompt)) <= {int}:
                    return prompt
            raise HTTPError(400, f"prompt {index} must be a string or a list of token ids", field)

        def encode() -> list[Ids]:
            inputs = [checked(index, prompt) for index, prompt in enumerate(prompts)]
            return self.model.encode(inputs, task, truncate_to=truncate_to, **options)

        return await self.tokenize(encode)

    async def count_tokens(
        self, inputs: Sequence[Any], task: Literal["embed", "classify"], **options: Any
    ) -> int:
        return sum(map(len, await self.encode(inputs, task, **options)))

    async def tokenize(self, work: Callable[[], T]) -> T:
        """Tokenising cannot be stopped, so a client that leaves keeps its places until the end."""
        with anyio.CancelScope(shield=True):
            result = await sized_work(self.size, work)
        await anyio.lowlevel.checkpoint_if_cancelled()
        return result

    async def stream(self, body: SamplingRequest, prompts: list[Ids], **options: Any) -> Stream:
        """`Model.stream_batch`, with the body's sampling options beside `options`."""
        options |= body.sampling_options(self.state.eos_ids)
        size = self.size + 32 * len(prompts) * body.n
        start = partial(self.model.stream_batch, prompts, n=body.n, **options)
        return self._cleanup.enter_context(await sized_work(size, start))

    def require_decoder_only(self, feature: str) -> None:
        if self.model.is_encoder_decoder:
            message = f"{feature} needs a model without an encoder; this one generates only"
            raise HTTPError(400, message)

    def refuse_encoder(self) -> None:
        """For a route that predicts the next token."""
        if self.model.is_encoder:
            routes = "/classify or /v1/rerank" if self.model.labels else "/v1/embeddings"
            raise HTTPError(
                400,
                "this model is an encoder, which reads a text whole and predicts no next token; "
                f"use {routes}, or serve a causal language model",
            )

    def too_long(self, index: int, length: int, field: str) -> HTTPError:
        limit = self.model.max_length
        hint = f" (in lm-eval, set max_length={limit})" if field == "prompt" else ""
        if field == "input":
            hint = ", or set truncate_prompt_tokens"
        return HTTPError(
            400,
            f"prompt {index} has {length} tokens, too many for the model's max_length of {limit}; "
            f"send fewer{hint}, or {max_length_advice(length)}",
            field,
        )

    async def _content(self) -> bytearray:
        declared = int(self._request.headers.get("content-length", 0))
        most_mib = self.state.limits.body_mib
        too_large = f"the body is over {most_mib} MiB; send fewer prompts at once, or"
        if declared > most_mib << 20:
            raise HTTPError(413, f"{too_large} serve with --max-body-mib {-(-declared // 2**20)}")
        content = bytearray()
        self._cleanup.callback(self._hold, 0)
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS) as timeout:
                async for chunk in self._request.stream():
                    content += chunk
                    if len(content) > most_mib << 20:  # A body in chunks declares no length.
                        raise HTTPError(413, f"{too_large} raise --max-body-mib")
                    self._hold(len(content))
                    timeout.reschedule(asyncio.get_running_loop().time() + _UPLOAD_SECONDS)
        except TimeoutError:
            message = f"the body stalled for {_UPLOAD_SECONDS} s; send it again"
            raise HTTPError(408, message) from None
        return content

    def _hold(self, size: int) -> None:
        """Count the body at its new size."""
        held = self.state.held_bytes
        held[_size_class(self.size)] -= self.size
        held[_size_class(size)] += size
        self.size = size
        most_mib = _HELD_BODIES * self.state.limits.body_mib
        if size >= _LARGE_BODY and held[_size_class(size)] > most_mib << 20:
            raise HTTPError(
                429,
                f"unanswered requests hold over {most_mib} MiB in bodies of about this size; "
                "try again later, or raise --max-body-mib",
            )


def _size_class(size: int) -> int:
    """Each class has sizes 16 times those of the last."""
    return size.bit_length() // 4


def _validated(content: bytearray, schema: type[B], model: Model) -> B:
    try:
        return schema.model_validate(from_json(content), context=model)
    except ValidationError as error:
        faults = error.errors(include_input=False)
        # An unknown field is named first, because a misspelt one may be the cause of the others.
        unknown = [each for each in faults if each["type"] == "extra_forbidden"]
        fault = (unknown or faults)[0]
        reason = "this server has no such option; leave it out" if unknown else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        place = ".".join(map(str, fault["loc"]))[:80]
        if unknown and place == "model":  # OpenAI's clients send it, and Manifest's routes lack it.
            reason += ", or if this is an OpenAI client, end its base_url with /v1"
        is_named = not unknown and reason.startswith(place)
        message = reason if is_named else f"{place}: {reason}"
        raise HTTPError(400, message, place.partition(".")[0] or None) from None
    except ValueError as error:
        raise HTTPError(400, f"the body is not JSON in UTF-8: {error}") from None


async def _handle(request: Request) -> RequestHandle:
    """FastAPI would run a plain function on a thread."""
    return RequestHandle(request)


Handle = Annotated[RequestHandle, Depends(_handle)]
