"""The one thread that talks to an accelerator, so that the host can work meanwhile."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from logitpack.errors import Error

T = TypeVar("T")


class Worker:
    """Jobs run in order, and Ctrl-C never leaves one half done. `inline` ones run in the caller."""

    def __init__(self, inline: bool) -> None:
        self._thread = None if inline else ThreadPoolExecutor(1, "logitpack-device")
        self._pid = os.getpid()

    def run(self, job: Callable[[], T]) -> T:
        return self._submit(self._thread, job).result() if self._thread else job()

    def run_ahead(self, jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
        """The next job runs while the caller deals with this one's result."""
        if self._thread is None:
            yield from (job() for job in jobs)
            return
        running: list[Future[T]] = []
        try:
            for job in jobs:
                running.append(self._submit(self._thread, job))
                if len(running) > 1:
                    yield running.pop(0).result()
            while running:
                yield running.pop(0).result()
        finally:
            for future in running:
                future.cancel()

    def wait(self) -> None:
        """For a job that an interrupted call left running."""
        self.run(lambda: None)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _submit(self, thread: ThreadPoolExecutor, job: Callable[[], T]) -> Future[T]:
        if os.getpid() != self._pid:
            raise Error("a device does not survive a fork; start processes with the 'spawn' method")
        try:
            return thread.submit(job)
        except RuntimeError:  # executors end with the main thread, but other threads may go on
            thread.shutdown()
        done = Future[T]()
        done.set_result(job())
        return done
