"""Runs requests that are too many to hold at once, a piece at a time."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from logitpack.engine.call import Call
from logitpack.engine.client import EngineClient
from logitpack.engine.request import RequestOutput
from logitpack.errors import Error
from logitpack.threads import in_foreground, in_thread

T = TypeVar("T")
Piece = tuple[Call, Callable[[RequestOutput], object]]  # The function takes each of its outputs.


@dataclass(frozen=True)
class PendingPieces(Generic[T]):
    """A `Pending` of several calls, which see the same weights. Each is built in its turn."""

    client: EngineClient
    pieces: Iterator[Piece]
    result: Callable[[], T]
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> T:
        in_foreground(self._run)
        return self.result()

    async def wait_async(self) -> T:
        """Only a thread can hold the weights, since the event loop itself may update them."""
        try:
            return await in_thread(self.wait)
        finally:
            self._cancelled.set()

    def _run(self) -> None:
        with self.client.holding_weights():
            checkpoint = self.client.checkpoint
            for call, add in self.pieces:
                if self.client.checkpoint is not checkpoint:  # Only this thread could change them.
                    raise Error("on_result changed the weights during a call; change them after it")
                with call:
                    for output in call:
                        if self._cancelled.is_set():
                            raise CancelledError
                        add(output)
