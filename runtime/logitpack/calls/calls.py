"""What the kinds of call have in common."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from logitpack.arguments import flag, integer
from logitpack.calls.session import Session
from logitpack.errors import Error, InputError
from logitpack.layers.architecture import Architecture
from logitpack.running.readers import Predictions, Reader, Values
from logitpack.running.streams import Prompt
from logitpack.scheduling.batches import Request
from logitpack.scheduling.plan import Ids
from logitpack.text.codec import Inputs

T = TypeVar("T")


@dataclass(frozen=True)
class Calls:
    session: Session
    inputs: Inputs
    architecture: Architecture
    max_length: int
    decoder_start: int | None  # for models with an encoder
    eos_ids: frozenset[int]

    @contextmanager
    def reading(
        self, reader: Reader, requests: Sequence[Request]
    ) -> Iterator[Iterator[tuple[int, Values]]]:
        with self.session.turn() as engine:
            self.session.tokens_requested += sum(map(fed, requests))
            with closing(engine.read(reader, requests)) as results:
                yield results

    def fed_to(self, context: Ids) -> tuple[Ids, Ids | None]:
        """What the decoder and the encoder are given of a context."""
        if self.decoder_start is None:
            return context, None
        return np.array([self.decoder_start], np.int32), context

    def warn_of_truncation(self, count: int, total: int) -> None:
        if count:
            warnings.warn(
                f"{count} of {total} requests were too long for max_length={self.max_length}, and "
                "lost the start of their context",
                stacklevel=4,
            )


@dataclass(frozen=True)
class Details:
    """The optional per-token fields that a call asks for."""

    top_logprobs: int
    entropy: bool

    @classmethod
    def checked(cls, top_logprobs: Any, entropy: Any, vocab: int) -> "Details":
        count = 0 if top_logprobs is None else integer("top_logprobs", top_logprobs, 0, vocab)
        return cls(count, flag("entropy", entropy))

    @property
    def top_k(self) -> int:
        return max(self.top_logprobs, 1)  # the best token is always needed

    def fields(self, predictions: Predictions) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_logprobs": predictions.logprobs}
        if self.top_logprobs:
            fields |= {"top_ids": predictions.top_ids, "top_logprobs": predictions.top_logprobs}
        return fields | ({"token_entropies": predictions.entropies} if self.entropy else {})


def fed(request: Request | Prompt) -> int:
    return len(request.ids) + (0 if request.source is None else len(request.source))


def check_callback(on_result: Any) -> None:
    if on_result is not None and not callable(on_result):
        raise InputError(f"on_result must be a function of (index, result), not {on_result!r:.60}")


def naming(results: Iterator[T], request_of: Callable[[int], int]) -> Iterator[T]:
    """Where a call splits its requests into parts, make errors name the request, not the part."""
    try:
        yield from results
    except Error as error:
        if error.request is None:
            raise
        raise type(error)(error.reason, request_of(error.request)) from None
