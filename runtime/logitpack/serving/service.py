"""What every route needs: the model, a place in the queue, and word of a client's leaving."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from logitpack.arrays import Ids
from logitpack.errors import Error
from logitpack.model import Model
from logitpack.serving import bodies
from logitpack.serving.batcher import Batcher
from logitpack.serving.limits import Limits, Refusal
from logitpack.serving.tasks import Result, Task
from logitpack.serving.text import Prompt, Text


class Service:
    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.info = model, limits, model.info
        self.text, self.batcher = Text(model), Batcher(model)
        self.queued = 0  # prompts of unanswered requests

    async def read(self, request: Request, form: type[bodies.B]) -> bodies.B:
        return await bodies.read(request, form, self.limits.body_mib)

    @asynccontextmanager
    async def admit(
        self, request: Request, prompts: Sequence[Prompt], samples: int = 1
    ) -> AsyncIterator["Order"]:
        """Hold places in the queue. Leaving, for any reason, withdraws what has not finished."""
        count, most = len(prompts) * samples, min(self.limits.prompts, self.limits.queue)
        if count > most:
            raise Refusal(
                413,
                f"the request has {count} prompts, counting each sample, but the limit is {most}; "
                "send fewer at once, or raise --max-prompts and --max-queue",
                "prompt",
            )
        if self.queued + count > self.limits.queue:
            raise Refusal(
                429,
                f"{self.queued} prompts are waiting, and the limit is {self.limits.queue}; "
                "try again later, or raise --max-queue",
            )
        self.queued += count
        try:
            order = Order(request, self.batcher, await asyncio.to_thread(self.text.encode, prompts))
            try:
                yield order
            finally:
                order.withdraw()
        finally:
            self.queued -= count

    def require_decoder_only(self, feature: str) -> None:
        if self.model.is_encoder_decoder:
            raise Refusal(
                400, f"{feature} needs a model without an encoder; this one generates only"
            )


class Order:
    """The tasks of one request."""

    def __init__(self, request: Request, batcher: Batcher, prompts: list[Ids]) -> None:
        self.prompts = prompts
        self._request, self._batcher = request, batcher
        self._owners: dict[asyncio.Future[Any], int] = {}  # the prompt that each is for

    def submit(self, prompt: int, task: Task[Result]) -> asyncio.Future[Result]:
        future = self._batcher.submit(task)
        self._owners[future] = prompt
        return future

    async def finish(self) -> None:
        """Wait for all results, the first failure, or the client's leaving."""
        results: asyncio.Future[Any] = asyncio.gather(*self._owners)
        departure = asyncio.ensure_future(self._request.receive())  # all that can follow a body
        try:
            await asyncio.wait([results, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            results.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not results.done():
            raise ClientDisconnect
        if error := results.exception():
            if not isinstance(error, Error):
                raise error
            failed = next(each for each in self._owners if each.done() and each.exception())
            raise type(error)(error.reason, self._owners[failed])

    def withdraw(self) -> None:
        for future in self._owners:
            future.cancel()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Serving = Annotated[Service, Depends(_service)]
