"""Lets the next call to a model read and tokenise its inputs while the present one runs.

Each call runs on a background thread, but hands every use of the engine to the foreground thread,
which takes the calls in order. So two calls never share a forward, which would change their
rounding, and the forwards stay on the thread whose OpenMP team has the cores.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_PATIENCE = 3  # seconds to wait for a cancelled call, which may be reading a pipe that has stalled
_local = threading.local()


def in_turn(work: Callable[[], T | None], before: Callable[[], None]) -> Generator[T, None, None]:
    """Call `work` until it returns None. `before` is called as each call's turn comes.

    A call starts once the one before it has first needed the engine, or has ended.
    """
    calls = [_Call(work)]
    try:
        while True:
            calls[0].is_ready.wait()
            calls.append(_Call(work))
            before()
            if (result := calls[0].result()) is None:
                return
            del calls[0]
            yield result
    finally:
        for call in calls:
            call.cancel()
        for call in calls:
            call.thread.join(_PATIENCE)


def in_foreground(action: Callable[..., T], *arguments: Any) -> T:
    """Outside a call that `in_turn` made, this just calls `action`."""
    call: _Call[Any] | None = getattr(_local, "call", None)
    return action(*arguments) if call is None else call.hand_over(partial(action, *arguments))


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Unlike an executor's, the thread does not hold up the program's exit."""
    return _Call(partial(work, *arguments)).outcome


def stop_if_cancelled() -> None:
    """Long work that does not use the engine calls this as it goes."""
    if (call := getattr(_local, "call", None)) and call.is_cancelled:
        raise CancelledError


class _Call(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.is_ready, self.is_cancelled = threading.Event(), False
        self._actions = SimpleQueue[Callable[[], Any] | None]()
        self._replies = SimpleQueue[Future[Any]]()
        self.outcome = Future[T]()
        self.thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self.thread.start()

    def result(self) -> T:
        while action := self._actions.get():
            reply = Future[Any]()
            try:
                reply.set_result(action())
            except Exception as error:
                reply.set_exception(error)
            self._replies.put(reply)
        return self.outcome.result()

    def cancel(self) -> None:
        self.is_cancelled, reply = True, Future[Any]()
        reply.cancel()
        self._replies.put(reply)

    def hand_over(self, action: Callable[[], Any]) -> Any:
        stop_if_cancelled()
        self._actions.put(action)
        self.is_ready.set()
        return self._replies.get().result()

    def _run(self, work: Callable[[], T]) -> None:
        _local.call = self
        try:
            self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)
        self._actions.put(None)
        self.is_ready.set()
