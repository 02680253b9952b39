"""A thread for each rank. Ranks wait for each other inside libnrt, so all must call it at once."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from queue import Empty, SimpleQueue

from logitpack.backends.neuron.statuses import NeuronError
from logitpack.errors import Error

# How long the others may take once one rank of a collective has failed. libnrt's timeout is not
# enough: it does not cover ranks that are still waiting to meet, and those wait for ever.
GRACE_SECONDS = 5.0
# A signal that comes just before a wait begins does not end it, so no wait is longer than this.
_SIGNAL_SECONDS = 0.1


class _Job:
    def __init__(self, task: Callable[[int], None], ranks: int) -> None:
        self.task = task
        self.unfinished = set(range(ranks))


class RankThreads:
    """Runs a task on every rank. After Ctrl-C the task goes on, and `settle` waits for it."""

    def __init__(self, ranks: int) -> None:
        self.broken_by: Exception | None = None  # the failure after which the cores are unusable
        self.in_flight = False
        self._ranks = ranks
        self._collective = False
        self._failures: list[Exception] = []  # The earliest comes first, as it caused the rest.
        self._wake: SimpleQueue[None] = SimpleQueue()
        # A single rank waits for no other, so it runs on the caller's thread, which is faster.
        self._queues: list[SimpleQueue[_Job | None]] = []
        for rank in range(ranks if ranks > 1 else 0):
            self._queues.append(SimpleQueue())
            name = f"logitpack-rank-{rank}"
            threading.Thread(target=self._serve, args=(rank,), name=name, daemon=True).start()

    @property
    def failure(self) -> Error | None:
        if not self.broken_by:
            return None
        return Error(
            "this process can no longer use its NeuronCores, so restart it; "
            f"the cause was: {self.broken_by}"
        )

    def run(self, task: Callable[[int], None], *, collective: bool) -> None:
        """Call `task(rank)` on all ranks, and raise the earliest failure."""
        self.settle()
        self._failures, self._collective = [], collective
        self._dispatch(task)
        if self._failures:
            raise self._failures[0]

    def settle(self) -> None:
        """Wait out an interrupted task, and raise if the cores can no longer be used."""
        if self.in_flight and not self.broken_by:
            self._dispatch(lambda rank: None)
        if failure := self.failure:
            raise failure

    def stop(self) -> None:
        for queue in self._queues:
            queue.put(None)

    def _dispatch(self, task: Callable[[int], None]) -> None:
        job = _Job(task, self._ranks)
        self.in_flight = True
        if self._queues:
            # Ctrl-C cannot interrupt `map`, which loops in C, so the job reaches all ranks or none.
            list(map(SimpleQueue.put, self._queues, repeat(job)))
            self._wait(job)
        else:
            self._work(job, 0)
        fatal = any(isinstance(error, NeuronError) and error.fatal for error in self._failures)
        if fatal or job.unfinished:
            self.broken_by = self._failures[0]
        self.in_flight = False

    def _wait(self, job: _Job) -> None:
        while job.unfinished and not (self._collective and self._failures):
            with suppress(Empty):
                self._wake.get(timeout=_SIGNAL_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(Empty):
            while job.unfinished:
                self._wake.get(timeout=max(0.0, deadline - time.monotonic()))

    def _serve(self, rank: int) -> None:
        while job := self._queues[rank].get():
            self._work(job, rank)
            if self._failures or not job.unfinished:
                self._wake.put(None)
            del job  # Otherwise an idle thread would keep the job's binary and device alive.

    def _work(self, job: _Job, rank: int) -> None:
        try:
            job.task(rank)
        except Exception as error:
            self._failures.append(error)
        job.unfinished.discard(rank)
