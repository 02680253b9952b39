"""Connects the event loop, which must never block, to the thread that steps the engine."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from queue import SimpleQueue

from logitpack.engine.call import Call, Transform
from logitpack.engine.client import EngineClient, Message
from logitpack.engine.request import Request

_log = logging.getLogger(__name__)


class Stepper:
    """It schedules nothing: the engine takes in new requests between any two steps."""

    def __init__(self, client: EngineClient) -> None:
        self._client, self._stop = client, SimpleQueue[None]()
        self._calls: set[Call] = set()
        self._outbox = deque[tuple[asyncio.Queue[Message], Message]]()
        self._flush_is_due = False
        self.calls_made = 0

    @property
    def unfinished(self) -> int:
        return sum(len(call.unfinished) for call in self._calls)

    def run(self) -> None:
        """Step on this thread until `stop`."""
        while self._stop.empty():
            try:
                self._client.wait(self._stop)
                return
            except Exception as error:  # A step failed, and so did the engine's reset.
                _log.error("the engine failed: %r", error)
                for call in list(self._calls):
                    call.deliver(error)
                time.sleep(1)

    def stop(self) -> None:
        self._stop.put(None)

    @asynccontextmanager
    async def on_own_thread(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self.run, name="logitpack-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.stop()
            await asyncio.to_thread(thread.join)

    @contextmanager
    def call(
        self,
        requests: Sequence[Request],
        inbox: asyncio.Queue[Message],
        transform: Transform | None = None,
    ) -> Iterator[Call]:
        """Submit from the event loop. Leaving aborts the requests that have not finished."""
        deliver = partial(self._deliver, asyncio.get_running_loop(), inbox)
        call = Call(self._client, requests, deliver, transform=transform)
        self.calls_made += 1
        self._calls.add(call)
        try:
            with call:
                yield call
        finally:
            self._calls.remove(call)

    def _deliver(
        self, loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Message], message: Message
    ) -> None:
        # Waking the loop gives up the GIL, so it is done once for all the messages of a step.
        self._outbox.append((inbox, message))
        if not self._flush_is_due:
            self._flush_is_due = True
            loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        while self._outbox:
            inbox, message = self._outbox.popleft()
            inbox.put_nowait(message)
