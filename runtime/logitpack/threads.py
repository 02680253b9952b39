"""Work on other threads: off an event loop, ahead of a call, and in the background."""

import asyncio
import atexit
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
_SCALARS = {bool, float, int, type(None)}
_MOST_ON_LOOP = 4096  # This many characters, tokens or numbers take a few milliseconds.
_JOIN_SECONDS = 3  # A cancelled call is awaited no longer, as it may be reading a stalled pipe.
_POLL_SECONDS = 0.1  # A signal that comes just before a wait begins does not end it.

exiting = threading.Event()  # A worker's task must return soon once this is set.
_worker_threads: set[threading.Thread] = set()
_local = threading.local()


async def in_thread(work: Callable[[], T]) -> T:
    """Each piece of work gets a thread of its own. In a pool, long work would hold up the rest."""
    executor = ThreadPoolExecutor(1, "logitpack")
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, work)
    finally:
        executor.shutdown(wait=False)


async def sized_work(size: int, work: Callable[[], T]) -> T:
    """Large work goes to a thread, so that it holds up nobody. For small work that costs more."""
    return work() if size <= _MOST_ON_LOOP else await in_thread(work)


def size_of(value: Any, most: int = _MOST_ON_LOOP, counts_text: bool = True) -> int:
    """The characters and other values in nested lists and dicts. It stops counting above `most`.

    A value of unknown size, such as a generator or an image, counts as too large for the loop.
    """
    size, unread = 0, [value]
    while unread and size <= most:
        each = unread.pop()
        if isinstance(each, str):
            size += len(each) if counts_text else 0
        elif isinstance(each, list | tuple | dict):
            size += len(each)
            items = each.values() if isinstance(each, dict) else each
            if size <= most and not set(map(type, items)) <= _SCALARS:
                unread += items
        elif isinstance(each, np.ndarray):
            size += each.size
        elif type(each) not in _SCALARS:
            size += _MOST_ON_LOOP + 1
    return size


def in_turn(work: Callable[[], T | None], before: Callable[[], None]) -> Generator[T, None, None]:
    """Call `work` until it returns None. `before` is called as each call's turn comes.

    So the next call to a model reads and tokenises its inputs while the present one runs. Each runs
    on a background thread, but hands every use of the engine to this thread, which takes the calls
    in order. Two calls thus never share a forward, which would change their rounding, and the
    forwards stay on the thread whose OpenMP team has the cores.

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
            call.thread.join(_JOIN_SECONDS)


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
        self.is_cancelled = True
        reply = Future[Any]()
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


class Launches:
    """Runs one function at a time on a thread of its own, for a caller that works meanwhile.

    It has no lock that Ctrl-C could leave held. After Ctrl-C, the function goes on.
    """

    def __init__(self) -> None:
        self._tasks = SimpleQueue[Callable[[], object] | None]()
        self._errors: list[Exception] = []
        self._running: list[object] = []  # This holds the function until it has ended.
        # The thread has no reference to this object, so that dropping it ends the thread.
        threading.Thread(target=_serve, args=[self._tasks, self._errors], daemon=True).start()
        weakref.finalize(self, self._tasks.put, None)

    def start(self, launch: Callable[[], object]) -> None:
        """It returns once `launch` has let go of the GIL, which would otherwise stay here."""
        started = SimpleQueue[None]()
        self._running.append(launch)
        for task in (partial(started.put, None), launch, self._running.clear):
            self._tasks.put(task)
        started.get()

    def wait(self) -> None:
        """Raises what the function raised."""
        if self._running:
            done = SimpleQueue[None]()
            self._tasks.put(partial(done.put, None))
            while True:
                with suppress(Empty):
                    done.get(timeout=_POLL_SECONDS)
                    break
            self._running.clear()  # Ctrl-C may have cut `start` short.
        if self._errors:
            raise self._errors.pop()


def _serve(tasks: SimpleQueue[Callable[[], object] | None], errors: list[Exception]) -> None:
    while task := tasks.get():
        try:
            task()
        except Exception as error:
            errors.append(error)
        del task  # Otherwise an idle thread would keep the device alive.


class Worker:
    """A thread that exists only while it has work, and never keeps Python from exiting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_due = self._is_running = False

    def run_soon(self, task: Callable[[], None]) -> None:
        """Have `task` start once more after this call. It must be the same task every time."""
        with self._lock:
            self._is_due = True
            if not self._is_running and not exiting.is_set():
                threading.Thread(target=self._run, args=[task], daemon=True).start()
                self._is_running = True

    def _run(self, task: Callable[[], None]) -> None:
        _worker_threads.add(threading.current_thread())
        while self._take_turn():
            task()
        _worker_threads.discard(threading.current_thread())

    def _take_turn(self) -> bool:
        with self._lock:
            self._is_running = self._is_due
            self._is_due = False
            return self._is_running


@atexit.register
def _stop() -> None:
    """A daemon thread that is still inside PyTorch at exit would abort the process."""
    exiting.set()
    for thread in list(_worker_threads):
        thread.join()
