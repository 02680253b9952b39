"""Requests that are submitted together, from their caller's side."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from logitpack.engine.client import EngineClient, Submission, Transform
from logitpack.engine.request import Request, RequestOutput
from logitpack.errors import Error
from logitpack.threads import exiting, in_foreground

T = TypeVar("T")


class Call:
    """In its `with` block, iterate with `for` or `async for` to submit it and get each output.

    Leaving the block aborts the requests that have not finished. All of a call sees one set
    of weights. A batch goes to the engine when the one before it is done, and the requests are
    numbered through all batches.

    `input_of` maps a request's index to that of the input that an error should name. `transform`
    is applied to each step's outputs within that step, and so under the call's weights.
    """

    def __init__(
        self,
        client: EngineClient,
        *batches: Sequence[Request],
        input_of: Callable[[int], int] = int,
        transform: Transform | None = None,
        is_stream: bool = False,
    ) -> None:
        self._client, self._input_of = client, input_of
        self._submission = Submission(batches, transform, is_stream)
        requests = self._submission.unfinished
        # For each request whose last output is still to be read, whether it generates.
        self._expected = {index: each.sampling is not None for index, each in requests.items()}
        self._last_message: object = None
        self._has_started, self._exiting = False, exiting

    def __enter__(self) -> Self:
        if self._has_started:
            raise Error("these results have been asked for already; make the call again")
        self._has_started = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __iter__(self) -> Iterator[RequestOutput]:
        in_foreground(self._client.submit, self._submission)
        while self._expected:
            in_foreground(self._client.step_until, self._has_message, self._submission.waker)
            yield from self._receive()

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        arrived = asyncio.Event()
        self._submission.listener = asyncio.get_running_loop(), arrived
        self._client.submit(self._submission)
        while self._expected:
            if self._has_message():
                await asyncio.sleep(0)  # A backlog must not keep other tasks from running.
                for output in self._receive():
                    yield output
            else:
                await arrived.wait()
                arrived.clear()

    def abort(self, index: int | None = None) -> None:
        """Give up one request, or all."""
        if self._exiting.is_set():  # A stream that was left open is closed after the modules go.
            return
        asked = list(self._expected) if index is None else [index]
        indices = [each for each in asked if self._expected.pop(each, None) is not None]
        self._client.abort(self._submission, indices)
        if indices and not self._expected and (listener := self._submission.listener):
            loop, arrived = listener
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(arrived.set)  # A task may be waiting for these requests.

    def _has_message(self) -> bool:
        """A call that was paused goes on once it has read all that it was sent."""
        submission = self._submission
        if submission.is_paused and not submission.mailbox:
            self._client.resume(submission)
        return bool(submission.mailbox) or not self._expected

    def _receive(self) -> Iterator[RequestOutput]:
        """The outputs of the next message, except those of requests that have been aborted."""
        if not self._expected:
            return
        message = self._submission.mailbox.popleft()
        if isinstance(message, Exception):
            raise message
        if message is self._last_message:
            return
        self._last_message = message
        for output in message:
            if (generates := self._expected.get(output.request)) is None:
                continue
            if output.error:
                raise Error(output.error, self._input_of(output.request))
            if generates:
                self._client.count_requested(1)
            if output.finished:
                del self._expected[output.request]
            yield output


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A result that is still to be computed. `add` takes each of the call's outputs."""

    call: Call
    add: Callable[[RequestOutput], object]
    result: Callable[[], T]

    def wait(self) -> T:
        with self.call:
            for output in self.call:
                self.add(output)
        return self.result()

    async def wait_async(self) -> T:
        with self.call:
            async for output in self.call:
                self.add(output)
        return self.result()
