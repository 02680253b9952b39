"""The engine's work for one HTTP request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack

import fastapi
from starlette.requests import ClientDisconnect

from logitpack.engine.call import Transform
from logitpack.engine.client import Message
from logitpack.engine.request import Request, RequestOutput, TokenOutputs
from logitpack.errors import Error
from logitpack.serving.stepper import Stepper


class Order:
    """Make it once the body has been read. However the HTTP request ends, its work is aborted."""

    def __init__(self, request: fastapi.Request, stepper: Stepper) -> None:
        self._stepper, self._inbox = stepper, asyncio.Queue[Message]()
        self._cleanup: ExitStack = request.state.cleanup
        # After the body, the only thing left to receive is word that the client has gone.
        self._departure = asyncio.ensure_future(request.receive())
        self._departure.add_done_callback(lambda _: self._inbox.put_nowait([]))
        self._cleanup.callback(self._departure.cancel)

    async def outputs(
        self,
        requests: Sequence[Request],
        prompt_of: Callable[[int], int] = int,
        transform: Transform | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Each output as it comes. A request's error names the prompt that `prompt_of` gives."""
        if not requests:
            return
        self._call = call = self._cleanup.enter_context(
            self._stepper.call(requests, self._inbox, transform)
        )
        while call.unfinished:
            message = await self._inbox.get()
            self.require_client()
            for output in call.receive(message):
                if output.error:
                    raise Error(output.error, prompt_of(output.request))
                yield output

    async def results(
        self, requests: Sequence[Request], prompt_of: Callable[[int], int] = int
    ) -> list[TokenOutputs]:
        """The outputs of requests that do not generate, in order."""
        found = {each.request: each.values async for each in self.outputs(requests, prompt_of)}
        return [found[index] for index in range(len(requests))]

    def require_client(self) -> None:
        if self._departure.done():
            raise ClientDisconnect

    def abort(self, index: int) -> None:
        """Give up one of the requests that `outputs` is running."""
        self._call.abort(index)
