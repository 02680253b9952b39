"""Reads and checks the JSON bodies of requests."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from logitpack.serving.limits import UPLOAD_SECONDS, Refusal


def _as_list(given: Any) -> Any:
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return [given] if is_one else given


def _checked_prompt(prompt: Any) -> Any:
    if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        return prompt
    raise ValueError("each prompt must be a string or a list of token ids")


Prompts = Annotated[
    list[Annotated[Any, BeforeValidator(_checked_prompt)]],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_list),
]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_as_list),
]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,10}$")]  # The keys of JSON are strings.


class Body(BaseModel):
    """An unknown field is refused: ignoring it could give an answer to another question."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("the body must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class SamplingBody(Body):
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # clients keep all tokens with either 0 or -1
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, fail_fast=True)
    skip_special_tokens: bool = True


class StreamOptions(Body):
    """Clients add options of their own here, and none of them changes an answer."""

    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class OpenAIBody(SamplingBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    model: str = ""
    user: str = ""
    num_beams: Literal[1] = 1


B = TypeVar("B", bound=Body)


async def read(request: Request, form: type[B], most_mib: int) -> B:
    """The body is JSON whatever its content type says."""
    declared = int(request.headers.get("content-length", 0))
    # A body that is sent in chunks declares no length.
    remedy = f"serve with --max-body-mib {-(-declared // 2**20)}"
    too_large = Refusal(
        413,
        f"the body is over {most_mib} MiB; send fewer prompts at once, "
        f"or {remedy if declared else 'raise --max-body-mib'}",
    )
    if declared > most_mib << 20:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as timeout:
            async for chunk in request.stream():
                content += chunk
                if len(content) > most_mib << 20:
                    raise too_large
                timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_SECONDS)
    except TimeoutError:
        raise Refusal(408, f"the body stalled for {UPLOAD_SECONDS} s; send it again") from None
    return _parse(content, form)


def _parse(content: bytearray, form: type[B]) -> B:
    try:
        return form.model_validate(from_json(content))
    except ValidationError as faults:
        fault = faults.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"]))[:80]
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            reason = "this server has no such option; leave it out"
        message = f"{place}: {reason}" if place else reason
        raise Refusal(400, message, place.partition(".")[0] or None) from None
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON in UTF-8: {error}") from None
