"""What the server takes on, and how it says no."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

MAX_LOGPROBS = 20  # alternatives per token
MAX_REPLY_LOGPROBS = 2**24
UPLOAD_SECONDS = 60  # of silence within a body; without it, a stalled client would block shutdown
_MOST_ON_LOOP = 4096  # characters, tokens or numbers: a few milliseconds of work

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    body_mib: int = 32
    prompts: int = 2048  # in one request, with each sample counted
    queue: int = 16384  # prompts of all unanswered requests


class Refusal(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param


def longer_model(needed: int) -> str:
    """The remedy for a request that needs a `max_length` of `needed`."""
    return f"serve with --max-length {needed}, if the model has that many positions"


def check_reply_size(tokens: int, alternatives: int) -> None:
    if tokens > (most := MAX_REPLY_LOGPROBS // (alternatives + 1)):
        raise Refusal(
            413,
            f"the reply could hold over {MAX_REPLY_LOGPROBS} log-probabilities; "
            f"ask for those of at most {most} tokens at once, or for fewer alternatives",
            "logprobs",
        )


async def sized_work(size: int, work: Callable[[], T]) -> T:
    """Large work goes to a thread, so that it holds up nobody. For small work that costs more."""
    return work() if size <= _MOST_ON_LOOP else await asyncio.to_thread(work)
