"""Joins the tasks of many requests into calls on the model, so that they share packs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from logitpack.errors import Error
from logitpack.model import Model
from logitpack.serving.tasks import Result, Task

# A call starts once nothing has arrived for this long, or after this many such waits.
_LULL_SECONDS, _MOST_LULLS = 0.003, 10
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Ticket:
    task: Task[Any]
    future: asyncio.Future[Any]
    alone: bool = False  # it was in a call that failed without naming a task


class _Abandoned(Exception):
    pass


class _Call:
    """Passes results from the model's thread to the event loop, and ends a call gone stale."""

    def __init__(self, tickets: Sequence[_Ticket]) -> None:
        self._tickets, self._loop = tickets, asyncio.get_running_loop()
        self._open = {ticket.future: ticket.task.cost for ticket in tickets}
        self._withdrawn: dict[asyncio.Future[Any], int] = {}
        self._open_cost, self._withdrawn_cost = sum(self._open.values()), 0
        for future in self._open:
            future.add_done_callback(self._withdraw)

    def run(self, model: Model) -> None:
        tasks = [ticket.task for ticket in self._tickets]
        type(tasks[0]).run(model, tasks, self._on_result)

    def _on_result(self, index: int, result: Any) -> None:
        self._loop.call_soon_threadsafe(self._deliver, self._tickets[index].future, result)
        self._end_if_stale()

    def _end_if_stale(self) -> None:
        # The open tasks would have to start again, so that must be the smaller loss.
        if self._withdrawn_cost >= max(self._open_cost, 1):
            raise _Abandoned

    def _deliver(self, future: asyncio.Future[Any], result: Any) -> None:
        self._withdrawn_cost -= self._withdrawn.pop(future, 0)
        self._open_cost -= self._open.pop(future, 0)
        if not future.done():
            future.set_result(result)

    def _withdraw(self, future: asyncio.Future[Any]) -> None:
        if cost := self._open.pop(future, 0):  # else it has had its result
            self._withdrawn[future] = cost
            self._open_cost -= cost
            self._withdrawn_cost += cost


class Batcher:
    """Lives on the event loop; only the calls themselves run on another thread."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._waiting: list[_Ticket] = []  # oldest first
        self._arrival = asyncio.Event()
        self.calls = 0

    @property
    def waiting(self) -> int:
        return sum(not ticket.future.done() for ticket in self._waiting)

    def submit(self, task: Task[Result]) -> asyncio.Future[Result]:
        """Cancelling the future withdraws the task."""
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(_Ticket(task, future))
        self._arrival.set()
        return future

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ThreadPoolExecutor(1, "logitpack-model") as thread:
            work = asyncio.create_task(self._work(thread))
            try:
                yield
            finally:
                work.cancel()

    async def _work(self, thread: ThreadPoolExecutor) -> None:
        while True:
            if not self._waiting:
                await self._arrival.wait()
            for _ in range(_MOST_LULLS):
                self._arrival.clear()
                await asyncio.sleep(_LULL_SECONDS)
                if not self._arrival.is_set():
                    break
            if tickets := self._take():
                await self._call(thread, tickets)
                self._waiting[:0] = (ticket for ticket in tickets if not ticket.future.done())

    def _take(self) -> list[_Ticket]:
        """The oldest task that is still wanted, and those that can run with it."""
        wanted = [ticket for ticket in self._waiting if not ticket.future.done()]
        taken = wanted[:1]
        if taken and not taken[0].alone:
            kind = type(taken[0].task)
            taken = [ticket for ticket in wanted if type(ticket.task) is kind][: kind.most_per_call]
        gone = set(taken)
        self._waiting = [ticket for ticket in wanted if ticket not in gone]
        return taken

    async def _call(self, thread: ThreadPoolExecutor, tickets: list[_Ticket]) -> None:
        """It fails at most one ticket. Those that it leaves open go back in the queue."""
        self.calls += 1
        try:
            await asyncio.wrap_future(thread.submit(_Call(tickets).run, self._model))
        except _Abandoned:
            pass
        except Exception as error:
            named = error.request if isinstance(error, Error) else None
            if named is None and len(tickets) > 1:
                _log.warning("a call failed, so its prompts will run one by one: %r", error)
                for ticket in tickets:
                    ticket.alone = True
            elif not (culprit := tickets[named or 0].future).done():
                culprit.set_exception(error)
