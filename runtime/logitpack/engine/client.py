"""Shares one engine among the threads and event loops that use a model.

No thread exists to step the engine. A thread that waits for outputs runs the next step for
everybody, unless another thread is doing so already. That keeps Ctrl-C prompt, and leaves the
cores to one team of OpenMP threads. An event loop cannot step, so a worker does that for it, unless
a thread has been lent for the purpose.
"""

import asyncio
import itertools
import os
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from logitpack import threads
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.origin import Origin
from logitpack.engine.engine import Engine
from logitpack.engine.request import Request, RequestOutput
from logitpack.errors import Error
from logitpack.results import Stats, Status

T = TypeVar("T")
Transform = Callable[[list[RequestOutput]], list[RequestOutput]]

# Generation pauses while about this many of its tokens wait unread. Each takes a kilobyte.
_MOST_UNREAD = 2**15
_POLL_SECONDS = 0.1  # A waiting thread looks again after this, in case Ctrl-C lost its wake-up.
_numbers = itertools.count(1)


class Waker:
    """Wakes a thread. Unlike `threading.Event`, it has no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._signals = SimpleQueue[None]()

    def wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self) -> None:
        with suppress(Empty):
            self._signals.get(timeout=_POLL_SECONDS)


class Submission:
    """What the engine still owes one call, and the mailbox through which it answers.

    The caller only reads the mailbox, and removes the requests that it gives up from `unfinished`.
    The thread that steps the engine calls the methods. It can start the requests again at any time,
    from the tokens that were delivered. So a call survives Ctrl-C in another, and an update of the
    weights can finish it without its caller.
    """

    def __init__(
        self, batches: Sequence[Sequence[Request]], transform: Transform | None, is_stream: bool
    ) -> None:
        self.unfinished = dict(enumerate(itertools.chain.from_iterable(batches)))
        ends = itertools.accumulate(map(len, batches), initial=0)
        self._batches = deque(itertools.starmap(range, itertools.pairwise(ends)))
        self._transform, self.is_stream = transform, is_stream
        self.number = 0  # It changes at each start, so that earlier outputs are ignored.
        self.in_engine: set[int] = set()
        self.is_paused = False
        # Each message is one step's outputs, or the error that ends the call.
        self.mailbox = deque[list[RequestOutput] | Exception]()
        self.waker = Waker()
        self.listener: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._generated: dict[int, array[int]] = {}
        self._delivery: tuple[list[RequestOutput], list[int]] | None = None

    def start(self) -> list[Request]:
        """What is left of the first unfinished batch, in a form that goes on from where it is."""
        self.finish_delivery()
        self.number = next(_numbers)
        requests: list[Request] = []
        while self._batches and not requests:
            for index in self._batches[0]:
                if request := self.unfinished.get(index):
                    requests.append(self._resumed(index, request))
            if not requests:
                self._batches.popleft()
        self.in_engine = {request.id[1] for request in requests}
        return requests

    def deliver(self, outputs: list[RequestOutput]) -> None:
        """A step has at most one output for each request."""
        if self._transform:
            outputs = self._transform(outputs)
        places = [len(self._generated.get(each.request, ())) for each in outputs]
        self._delivery = outputs, places
        self.finish_delivery()

    def finish_delivery(self) -> None:
        """It is safe to repeat after Ctrl-C, as the caller skips a message that comes twice."""
        if self._delivery is None:
            return
        outputs, places = self._delivery
        for output, place in zip(outputs, places, strict=True):
            if output.finished:
                self.forget(output.request)
            else:
                tokens = self._generated.setdefault(output.request, array("i"))
                tokens[place:] = array("i", output.values.token_ids.tolist())
        self.mailbox.append(outputs)
        self.waker.wake()
        self._delivery = None

    def forget(self, index: int) -> None:
        self.unfinished.pop(index, None)
        self._generated.pop(index, None)
        self.in_engine.discard(index)

    def fail(self, error: Exception) -> None:
        self.mailbox.append(error)
        self.unfinished.clear()
        self.waker.wake()

    def is_far_behind(self, outputs_in_a_step: int) -> bool:
        return bool(self._generated) and len(self.mailbox) * outputs_in_a_step > _MOST_UNREAD

    def _resumed(self, index: int, request: Request) -> Request:
        if request.id[0]:  # An engine may still point at the one that was submitted before.
            request = replace(request)
        if generated := self._generated.get(index):
            request.continuation = np.array(generated, np.int32)
        request.id = self.number, index
        return request


class ModelWeights(NamedTuple):
    """These change in one assignment, so Ctrl-C cannot leave the fingerprint of other weights."""

    checkpoint: Checkpoint
    origin: Origin
    # The weights that the device still lacks. After Ctrl-C, the next call finishes copying them.
    uncopied: Sequence[str]


class EngineClient:
    """Any thread may call its methods."""

    def __init__(self, engine: Engine, weights: ModelWeights, survives_fork: bool) -> None:
        self.engine, self._last_origin = engine, weights.origin
        self._weights: ModelWeights | None = weights
        self._survives_fork = survives_fork
        self._open: dict[Submission, None] = {}  # These are unfinished. The oldest comes first.
        self._started: dict[int, Submission] = {}  # These are in the engine, by their numbers.
        self._inbox = deque[Submission]()  # These are to be started.
        self._aborts = deque[tuple[Submission, Sequence[int]]]()
        self._to_notify: list[Submission] = []  # Their event loops may not know of a message yet.
        self._interrupted = False
        self.can_decode = False
        self._reset_error: Exception | None = None
        # These are counted by thread, so they need no lock.
        self._tokens_requested: dict[int, int] = defaultdict(int)
        self._calls_made: dict[int, int] = defaultdict(int)
        self._adopt_process()

    @property
    def stats(self) -> Stats:
        requested = sum(list(self._tokens_requested.values()))
        return replace(self.engine.stats, tokens_requested=requested)

    @property
    def status(self) -> Status:
        failure = _closed() if self._weights is None else self.engine.failure or self._reset_error
        return Status(
            failure=None if failure is None else str(failure),
            unfinished=sum(len(each.unfinished) for each in list(self._open)),
            calls=sum(list(self._calls_made.values())),
        )

    @property
    def is_closed(self) -> bool:
        return self._weights is None

    @property
    def origin(self) -> Origin:
        weights = self._weights
        return self._last_origin if weights is None else weights.origin

    @property
    def checkpoint(self) -> Checkpoint:
        return self._open_weights().checkpoint

    def check_open(self) -> None:
        if self.is_closed:
            raise _closed()

    def submit(self, submission: Submission) -> None:
        self._check_process()
        self.check_open()
        requests = list(submission.unfinished.values())
        if requests:
            self._open[submission] = None
            self.resume(submission)
            self.count_requested(sum(each.length + each.encoder_length for each in requests))
            self._calls_made[threading.get_ident()] += 1

    def resume(self, submission: Submission) -> None:
        submission.is_paused = False
        self._inbox.append(submission)
        self._find_stepper(submission)

    def abort(self, submission: Submission, indices: Sequence[int]) -> None:
        indices = [each for each in indices if submission.unfinished.pop(each, None)]
        if not indices or self._weights is None or os.getpid() != self._pid:
            return
        self._aborts.append((submission, indices))
        if submission.listener or self._is_busy:
            self._find_stepper(submission)
        else:  # There may be no next step, and replicas would keep working.
            with self._engine_lock:
                self._step(run=False)

    def count_requested(self, tokens: int) -> None:
        self._tokens_requested[threading.get_ident()] += tokens

    def step_until(self, is_done: Callable[[], bool], waker: Waker) -> None:
        """Step the engine whenever it has work. Use `waker` when `is_done` may have changed."""
        self._check_process()
        try:
            self._waiters.append(waker)
            while not is_done():
                if self._has_work and not self._is_busy:
                    with self._engine_lock:
                        self._step()
                else:
                    waker.wait()
        finally:
            with suppress(ValueError):
                self._waiters.remove(waker)
            self._wake()

    def lend_thread(self, until: Future[Any]) -> None:
        """Step for event loops on this thread, in place of the worker."""
        waker = Waker()
        until.add_done_callback(lambda _: waker.wake())
        try:
            self._lenders.add(waker)
            self.step_until(until.done, waker)
        finally:
            self._lenders.discard(waker)
            for submission in list(self._open):
                self._find_stepper(submission)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        """Compile, allocate and copy the weights now, and not in the first step that needs it."""

        def prepare() -> None:
            self.check_open()
            self._recover()
            self._interrupted = True  # A check that is cut short may leave its keys in the cache.
            self.engine.prepare(decode, everything)
            self._interrupted = False
            self._copy_weights()
            self.can_decode |= decode

        if everything or not (decode and self.can_decode):
            self._exclusively(prepare)

    def update_weights(self, change: Callable[[ModelWeights], ModelWeights]) -> None:
        """Calls that have been submitted finish under the old weights first."""

        def update() -> bool:
            self.check_open()
            self._finish_calls()
            # This is checked last, since a new holder's first call may just have been finished.
            if self._holders - {threading.get_ident()}:
                return False
            self._copy_weights()
            self._weights = change(self._open_weights())
            self._copy_weights()
            return True

        try:
            self._updaters.add(threading.get_ident())
            while not self._exclusively(update):
                _wait_for_other_threads(self._holders)
        finally:
            self._updaters.discard(threading.get_ident())

    @contextmanager
    def holding_weights(self, *others: "EngineClient") -> Iterator[None]:
        """Other threads' updates wait meanwhile, so that several calls see the same weights.

        Updates that wait already go first. Nothing is held until then, so this cannot deadlock.
        """
        clients = self, *others
        for client in clients:
            client._check_process()
            _wait_for_other_threads(client._updaters)
        try:
            for client in clients:
                client._holders.add(threading.get_ident())
            yield
        finally:
            for client in clients:
                client._holders.discard(threading.get_ident())

    def reset_prefix_cache(self) -> None:
        def reset() -> None:
            self.check_open()
            self._recover()
            self.engine.reset_prefix_cache()

        self._exclusively(reset)

    def close(self) -> None:
        """Calls in other threads finish first, but streams end with an error."""

        def close() -> None:
            if self._weights is None:
                return
            streams = [each for each in list(self._open) if each.is_stream]
            self._aborts.extend((each, list(each.unfinished)) for each in streams)
            self._fail(streams, _closed())
            if self._open:
                self._finish_calls()
            self._last_origin, self._weights = self._weights.origin, None
            self.engine.close()

        if self._survives_fork or os.getpid() == self._pid:
            self._exclusively(close)

    @property
    def _has_work(self) -> bool:
        if self._inbox or self._aborts or self._to_notify:
            return True
        return bool(self._open if self._interrupted else self._started)

    @property
    def _is_busy(self) -> bool:
        return self._engine_lock.locked() or self._priority_lock.locked()

    def _step(self, run: bool = True, draining: bool = False) -> None:
        """Pass on what callers ask for, and step if `run` is set. Hold the engine's lock.

        While it is `draining`, no new call starts and none is paused.
        """
        try:
            self.check_open()
            self._recover()
            self._interrupted = True  # Only Ctrl-C leaves this set.
            self._admit(draining)
            if run and self.engine.has_requests:
                self._deliver(self.engine.step(), draining)
            self._admit(draining)
            self._interrupted = False
        except Exception as error:
            self._inbox.clear()
            self._aborts.clear()
            self._fail(list(self._open), error)
            self._interrupted = True
            if self._weights is not None:
                with suppress(Exception):  # `status` reports it, and the next call tries again.
                    self._recover()
        self._notify()

    def _admit(self, draining: bool) -> None:
        while self._aborts:
            submission, indices = self._aborts.popleft()
            self.engine.abort([(submission.number, index) for index in indices])
            for index in indices:
                submission.forget(index)
            if submission.number in self._started or not submission.unfinished:
                self._advance(submission)
        while self._inbox and not draining:
            self._advance(self._inbox.popleft())

    def _deliver(self, outputs: Iterable[RequestOutput], draining: bool) -> None:
        by_call = defaultdict(list)
        for output in outputs:
            if submission := self._started.get(output.id[0]):
                by_call[submission].append(output)
        self._to_notify += by_call
        for submission, own in by_call.items():
            submission.deliver(own)
            self._advance(submission)
            if not draining and submission.is_far_behind(len(own)):
                self.engine.abort([(submission.number, index) for index in submission.in_engine])
                self._started.pop(submission.number, None)
                submission.is_paused = True
                submission.waker.wake()

    def _advance(self, submission: Submission) -> None:
        """Start its next batch, unless the engine has one."""
        if submission.in_engine and submission.number in self._started:
            return
        self._started.pop(submission.number, None)
        if requests := submission.start():
            self._copy_weights()  # A replica starts at once, so this cannot wait for a step.
            self._started[submission.number] = submission
            self.engine.submit(requests)
        else:
            self._open.pop(submission, None)

    def _recover(self) -> None:
        """After Ctrl-C in a step, the engine's state is in doubt, so every call starts again."""
        if not self._interrupted:
            return
        self._started.clear()
        try:
            self.engine.reset()
        except Exception as error:
            self._reset_error = error
            raise
        self._reset_error = None
        for submission in list(self._open):
            self._advance(submission)
        self._interrupted = False

    def _fail(self, submissions: Sequence[Submission], error: Exception) -> None:
        self._to_notify += submissions
        for submission in submissions:
            submission.fail(error)
            self._open.pop(submission, None)
        self._notify()

    def _finish_calls(self) -> None:
        self._inbox.extend(list(self._open))  # Some may be paused.
        self._step(run=False)
        while self._started:
            self._step(draining=True)

    def _copy_weights(self) -> None:
        if (weights := self._open_weights()).uncopied:
            self.engine.load(weights.checkpoint.weights(weights.uncopied))
            self._weights = weights._replace(uncopied=())

    def _open_weights(self) -> ModelWeights:
        if self._weights is None:
            raise _closed()
        return self._weights

    def _exclusively(self, action: Callable[[], T]) -> T:
        """It takes a function, since Ctrl-C could leave a context manager holding the locks."""
        self._check_process()
        try:
            with self._priority_lock, self._engine_lock:
                return action()
        finally:
            self._wake()

    def _find_stepper(self, submission: Submission) -> None:
        if submission.listener and not self._lenders:
            self._worker.run_soon(self._step_for_loops)
        self._wake()

    def _step_for_loops(self) -> None:
        def is_done() -> bool:
            if threads.exiting.is_set() or self._lenders or not self._has_work:
                return True
            is_awaited = any(each.listener for each in list(self._open))
            return not (is_awaited or self._aborts or self._to_notify)

        self.step_until(is_done, Waker())

    def _notify(self) -> None:
        """Waking an event loop gives up the GIL, so each is woken once for all its calls."""
        by_loop = defaultdict(list)
        for submission in self._to_notify:
            if submission.listener:
                loop, event = submission.listener
                by_loop[loop].append(event)
        for loop, events in by_loop.items():
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_set_all, events)
        self._to_notify.clear()

    def _wake(self) -> None:
        for waker in self._waiters[:1]:
            waker.wake()

    def _adopt_process(self) -> None:
        self._pid = os.getpid()
        # Only the holder of `_engine_lock` touches the engine. A thread that needs the engine to
        # itself takes `_priority_lock` first, which keeps the others from starting new steps.
        self._engine_lock, self._priority_lock = threading.Lock(), threading.Lock()
        self._waiters = list[Waker]()  # These threads wait in `step_until`.
        self._lenders = set[Waker]()  # Of those, these step for event loops.
        self._holders = set[int]()  # These threads are in `holding_weights`.
        self._updaters = set[int]()  # These threads are in `update_weights`.
        self._worker = threads.Worker()

    def _check_process(self) -> None:
        if os.getpid() == self._pid:
            return
        if not self._survives_fork:
            raise Error(
                "a device or a replica does not survive a fork; load the model in this process, "
                "or start processes with the 'spawn' method"
            )
        # The parent's other threads are gone, and may have held the locks. So are OpenMP's
        # threads, for which a parallel kernel would wait for ever.
        torch.set_num_threads(1)
        self._adopt_process()
        self._interrupted = True


def _wait_for_other_threads(thread_ids: set[int]) -> None:
    """Wait for those that are in the set now. Ctrl-C may have left this thread itself in it."""
    others = thread_ids - {threading.get_ident()}
    while others := others & thread_ids:
        time.sleep(_POLL_SECONDS / 10)


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()


def _closed() -> Error:
    return Error("this model is closed; load it again")
