"""What every route does before it calls the model: read a body, check it, and queue its prompts."""

import asyncio
import gc
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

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
from logitpack.serving import Limits
from logitpack.serving.limits import HELD_BODIES, UPLOAD_SECONDS, Refusal, longer_model
from logitpack.serving.replies import Text, public_name
from logitpack.threads import in_thread, size_of, sized_work

B = TypeVar("B", bound="Body")
T = TypeVar("T")
_LARGE_BODY = 2**15  # bytes
_REST_PER_SECOND = 9  # The parsing of large bodies of one size takes at most a tenth of the time.


def _as_list(given: Any) -> list[Any]:
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


def _prompts(given: Any) -> list[Any]:
    if given == []:
        raise ValueError("give at least one prompt")
    return _as_list(given)


# There may be millions, so `Service.encode` checks each only after they have been counted.
Prompts = Annotated[Any, AfterValidator(_prompts)]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_as_list),
]


class Body(BaseModel):
    """An unknown field is refused: ignoring it could give an answer to another question."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    long_fields: ClassVar[Sequence[str]] = ("prompt", "input", "tokens")  # Routes limit these.

    @model_validator(mode="before")
    @classmethod
    def _bounded(cls, given: Any, info: ValidationInfo) -> Any:
        """Null means the default. pydantic holds the GIL, so it is given nothing huge to check."""
        if not isinstance(given, dict):
            raise ValueError("the body must be a JSON object")
        model = info.context
        assert isinstance(model, Model)
        if len(given) > _most_values(model):
            raise Refusal(400, f"the body has {len(given)} fields; send only those of the protocol")
        given = {name: value for name, value in given.items() if value is not None}
        known = cls.model_fields
        unknown = next((name for name in given if name not in known), None)
        if unknown is not None and cls.model_config["extra"] == "forbid":
            message = f"{unknown:.80}: this server has no such option; leave it out"
            raise Refusal(400, message, unknown[:80])
        for name in (given.keys() & known.keys()).difference(cls.long_fields):
            check_size(name, given[name], model)
        return given


class _OwnSampling(Body):
    """The sampling options whose names, defaults or ranges over HTTP are not those of Python."""

    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # Clients keep all tokens with either 0 or -1.
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, fail_fast=True
    )
    stop: _Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, fail_fast=True)
    skip_special_tokens: bool = True

    @field_validator("logit_bias", "stop_token_ids")
    @classmethod
    def _in_vocabulary(cls, ids: Any, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Model)
        vocab = info.context.vocab_size
        for each in ids:
            if not str(each).isdecimal() or len(str(each)) > 10 or int(each) >= vocab:
                raise ValueError(f"this model's ids are 0 to {vocab - 1}, so not {each!r:.20}")
        return ids


def _checked_option(value: Any, info: ValidationInfo) -> Any:
    assert info.field_name
    assert isinstance(info.context, Model)
    SAMPLING_OPTIONS[info.field_name].checked(info.field_name, value, info.context.vocab_size)
    return value


# The protocols have their own names for these, or lack them.
_NOT_FIELDS = ("max_new_tokens", "min_new_tokens", "eos_token_ids")
_OTHER_OPTIONS: dict[str, Any] = {
    name: (Annotated[Any, AfterValidator(_checked_option)], option.default)
    for name, option in SAMPLING_OPTIONS.items()
    if name not in _OwnSampling.model_fields and name not in _NOT_FIELDS
}


if TYPE_CHECKING:
    _AllSampling = _OwnSampling
else:
    _AllSampling = create_model("Sampling", __base__=_OwnSampling, **_OTHER_OPTIONS)


class SamplingBody(_AllSampling):
    def sampling(self, service: "Service") -> dict[str, Any]:
        """The sampling options of `Model.generate`, apart from `max_new_tokens`."""
        names = (name for name in SAMPLING_OPTIONS if name not in _NOT_FIELDS)
        return {name: getattr(self, name) for name in names} | {
            "top_k": max(self.top_k, 0),
            "top_p": max(self.top_p, math.ulp(0)),  # 0 keeps only the best.
            "stop": [string for string in self.stop if string],
            "eos_token_ids": [*service.eos_ids, *self.stop_token_ids],
        }


class Service:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.info = model, limits, model.info
        self.name, self.text = public_name(self.info["name"]), Text(model)
        self.eos_ids = [each for each in self.info["eos_token_ids"] if 0 <= each < model.vocab_size]
        self.queued = 0  # prompts of unanswered requests
        # Bodies compete only with those of their own `_size_class`, for memory and to be parsed.
        self.held_bytes = Counter[int]()
        self.turns = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._fingerprint: asyncio.Task[str] | None = None

    def fingerprint(self) -> asyncio.Task[str]:
        """It reads a local model whole, so that is done once, and only if a client asks."""

        def fingerprint() -> str:
            try:
                return self.model.fingerprint()
            except (Error, OSError):  # The files have changed, so nothing identifies the weights.
                return uuid.uuid4().hex

        self._fingerprint = self._fingerprint or asyncio.create_task(in_thread(fingerprint))
        return self._fingerprint


class Exchange:
    """One request. Its work is cancelled when the client disconnects, and aborted when it ends."""

    def __init__(self, request: Request) -> None:
        self._request = request
        service: Service = request.app.state.service
        self.service, self.model, self.text = service, service.model, service.text
        # A stream outlives its route's function, so the application closes this.
        self.cleanup: ExitStack = request.state.cleanup
        self.size = 0  # the bytes of the body

    async def read(self, form: type[B]) -> B:
        """The body is JSON whatever its content type says."""
        content = await self._content()
        # After the body, the only thing left to receive is word that the client has gone.
        departure = asyncio.ensure_future(self._request.receive())
        departure.add_done_callback(lambda _: self._request.state.cancel())
        self.cleanup.callback(departure.cancel)
        return await self.parse(partial(_parse, content, form, self.model))

    async def parse(self, work: Callable[[], T]) -> T:
        """Run work that holds the GIL, and so stops the engine, for a time that follows the body.

        Large bodies take turns with others of about their size, and a rest follows each turn.
        """
        if self.size < _LARGE_BODY:
            return await sized_work(self.size, work)
        turn, seconds = self.service.turns[_size_class(self.size)], 0.0

        def timed() -> T:
            nonlocal seconds
            started = time.thread_time()
            try:
                with _without_gc():
                    return work()
            finally:
                seconds = time.thread_time() - started

        def rest(task: asyncio.Future[T]) -> None:
            task.get_loop().call_later(_REST_PER_SECOND * seconds, turn.release)

        await turn.acquire()
        # The turn lasts until the work is done, even if the client leaves meanwhile.
        task = asyncio.ensure_future(sized_work(self.size, timed))
        task.add_done_callback(rest)
        return await asyncio.shield(task)

    def admit(self, count: int) -> None:
        """Hold a place in the queue for each prompt or sample, until the request ends."""
        service, limits = self.service, self.service.limits
        if count > (most := min(limits.prompts, limits.queue)):
            raise Refusal(
                413,
                f"the request has {count} prompts, counting each sample, but the limit is {most}; "
                f"send fewer at once, or serve with --max-prompts {max(count, limits.prompts)} "
                f"and --max-queue {max(count, limits.queue)}",
                "prompt",
            )
        if service.queued + count > limits.queue:
            raise Refusal(
                429,
                f"{service.queued} prompts are waiting, and the limit is {limits.queue}; "
                f"try again later, or serve with --max-queue {service.queued + count} or more",
            )

        def release() -> None:
            service.queued -= count

        service.queued += count
        self.cleanup.callback(release)

    async def encode(
        self,
        prompts: Sequence[Any],
        task: Literal["generate", "embed"] = "generate",
        truncate_to: int | None = None,
        field: str = "prompt",
    ) -> list[Ids]:
        """As `Model.encode`. A prompt far over the limit is refused or cut without being read."""

        def encode() -> list[Ids]:
            checked = [self._checked(*each, field, truncate_to) for each in enumerate(prompts)]
            return self.model.encode(checked, task, truncate_to=truncate_to)

        # Tokenising cannot be stopped, so a client that leaves keeps its places until it is done.
        with anyio.CancelScope(shield=True):
            encoded = await sized_work(self.size, encode)
        await anyio.lowlevel.checkpoint_if_cancelled()
        return encoded

    async def stream(self, body: SamplingBody, prompts: list[Ids], **options: Any) -> Stream:
        """`Model.stream_batch`, with the body's sampling options beside `options`."""
        options |= body.sampling(self.service)
        size = self.size + 32 * len(prompts) * body.n
        start = partial(self.model.stream_batch, prompts, n=body.n, **options)
        return self.cleanup.enter_context(await sized_work(size, start))

    def require_decoder_only(self, feature: str) -> None:
        if self.model.is_encoder_decoder:
            raise Refusal(
                400, f"{feature} needs a model without an encoder; this one generates only"
            )

    def _checked(self, index: int, prompt: Any, field: str, kept: int | None) -> Any:
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt, list):
            if kept is None and len(prompt) > (limit := self.model.max_length) + 1:
                hint = f" (in lm-eval, set max_length={limit})" if field == "prompt" else ""
                raise Refusal(
                    400,
                    f"prompt {index} has {len(prompt)} tokens, too many for the model's max_length "
                    f"of {limit}; send fewer{hint}, or {longer_model(len(prompt))}",
                    field,
                )
            if kept is not None and len(prompt) > 2 * kept:
                prompt = prompt[:kept] + prompt[-kept:]  # CLIP keeps the start, and others the end.
            if set(map(type, prompt)) <= {int}:
                return prompt
        raise Refusal(400, f"prompt {index} must be a string or a list of token ids", field)

    def _hold(self, size: int) -> None:
        """Count the body at its new size."""
        held, most_mib = self.service.held_bytes, HELD_BODIES * self.service.limits.body_mib
        held[_size_class(self.size)] -= self.size
        held[_size_class(size)] += size
        self.size = size
        if size >= _LARGE_BODY and held[_size_class(size)] > most_mib << 20:
            raise Refusal(
                429,
                f"unanswered requests hold over {most_mib} MiB in bodies of about this size; "
                "try again later, or raise --max-body-mib",
            )

    async def _content(self) -> bytearray:
        declared = int(self._request.headers.get("content-length", 0))
        most_mib = self.service.limits.body_mib
        if declared > most_mib << 20:
            raise _too_large(most_mib, f"serve with --max-body-mib {-(-declared // 2**20)}")
        content = bytearray()
        self.cleanup.callback(self._hold, 0)
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as timeout:
                async for chunk in self._request.stream():
                    content += chunk
                    if len(content) > most_mib << 20:  # A body in chunks declares no length.
                        raise _too_large(most_mib, "raise --max-body-mib")
                    self._hold(len(content))
                    timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_SECONDS)
        except TimeoutError:
            raise Refusal(408, f"the body stalled for {UPLOAD_SECONDS} s; send it again") from None
        return content


def _size_class(size: int) -> int:
    """Each class has sizes 16 times those of the last."""
    return size.bit_length() // 4


def _too_large(most_mib: int, remedy: str) -> Refusal:
    return Refusal(413, f"the body is over {most_mib} MiB; send fewer prompts at once, or {remedy}")


def check_size(name: str, value: Any, model: Model) -> None:
    """Refuse a field with more values than any request that the model can answer."""
    most = _most_values(model)
    if size_of(value, most, counts_text=False) > most:
        raise Refusal(413, f"{name}: it holds over {most} values; send fewer", name)


def _most_values(model: Model) -> int:
    return max(2**16, 4 * model.max_length, model.vocab_size)


@contextmanager
def _without_gc() -> Iterator[None]:
    """JSON has no cycles, and looking for them would take most of the time to parse it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _parse(content: bytearray, form: type[B], model: Model) -> B:
    try:
        return form.model_validate(from_json(content), context=model)
    except ValidationError as faults:
        fault = faults.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"]))[:80]
        reason = fault["msg"].removeprefix("Value error, ")
        message = f"{place}: {reason}" if place and not reason.startswith(place) else reason
        raise Refusal(400, message, place.partition(".")[0] or None) from None
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON in UTF-8: {error}") from None


async def _exchange(request: Request) -> Exchange:
    """FastAPI would run a plain function on a thread."""
    return Exchange(request)


Serving = Annotated[Exchange, Depends(_exchange)]
