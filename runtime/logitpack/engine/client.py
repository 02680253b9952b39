"""Shares one engine among the threads that use a model.

The engine has no thread of its own. A thread that waits for outputs runs the next step for
everybody, unless another thread is doing so already. That keeps Ctrl-C prompt, and leaves the
cores to one team of OpenMP threads.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch

from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.origin import Origin
from logitpack.engine.engine import Engine
from logitpack.engine.request import Request, RequestOutput
from logitpack.errors import Error, InputError
from logitpack.results import Stats

# A call is sent one step's outputs, or an error that ended it, or None if the engine was reset.
Message = list[RequestOutput] | Exception | None

_WAKE = object()  # tells a waiting thread that it may be its turn to step
_POLL_SECONDS = 0.1  # in case a wake-up was lost to Ctrl-C


class Receiver(Protocol):
    """A call, as the client sees it."""

    number: int
    is_stream: bool
    unfinished: dict[int, Request]

    def deliver(self, message: Message) -> None: ...


class ModelWeights(NamedTuple):
    """These change in one assignment, so Ctrl-C cannot leave the fingerprint of other weights."""

    checkpoint: Checkpoint
    origin: Origin
    # The weights that the device still lacks. After Ctrl-C, the next step finishes copying them.
    uncopied: Sequence[str]


class EngineClient:
    """Any thread may call its methods."""

    def __init__(self, engine: Engine, weights: ModelWeights, survives_fork: bool) -> None:
        self.engine, self._last_origin = engine, weights.origin
        self._weights: ModelWeights | None = weights
        self._survives_fork, self._pid = survives_fork, os.getpid()
        self._calls: dict[int, Receiver] = {}  # by number
        self._inbox: deque[Callable[[], None]] = deque()  # submissions and aborts, for the engine
        # Aborts are also put here while `update_weights` or `close` keeps the inbox waiting.
        self._early_aborts: deque[Callable[[], None]] = deque()
        self._waiters: list[SimpleQueue[Any]] = []
        # Only the holder of `_engine_lock` touches the engine. A thread that needs the engine to
        # itself takes `_priority_lock` first, which keeps the others from starting new steps.
        self._engine_lock, self._priority_lock = threading.Lock(), threading.Lock()
        self._interrupted = self._can_decode = False
        self._tokens_requested: dict[int, int] = defaultdict(int)  # by thread, so it needs no lock

    @property
    def stats(self) -> Stats:
        requested = sum(list(self._tokens_requested.values()))
        return replace(self.engine.stats, tokens_requested=requested)

    @property
    def origin(self) -> Origin:
        weights = self._weights
        return self._last_origin if weights is None else weights.origin

    @property
    def checkpoint(self) -> Checkpoint:
        return self._open_weights().checkpoint

    def wait(self, mailbox: SimpleQueue[Any]) -> Any:
        """Step the engine, whenever it has work, until `mailbox` has a message to return."""
        self._check_process()
        try:
            self._waiters.append(mailbox)
            while True:
                has_work = self._inbox or self._interrupted or self.engine.has_requests
                if has_work and mailbox.empty() and not self._is_busy:
                    with self._engine_lock:
                        self._step()
                    continue
                with suppress(Empty):
                    if (message := mailbox.get(timeout=_POLL_SECONDS)) is not _WAKE:
                        return message
        finally:
            with suppress(ValueError):
                self._waiters.remove(mailbox)
            self._wake()

    def prepare(self, decode: bool, everything: bool = False) -> None:
        """Compile, allocate and copy the weights now, and not in the first step that needs it."""

        def prepare() -> None:
            self._open_weights()
            self._recover()
            self.engine.prepare(decode, everything)
            self._copy_weights()
            self._can_decode |= decode

        if everything or not (decode and self._can_decode):
            self._exclusively(prepare)

    def update_weights(self, change: Callable[[ModelWeights], ModelWeights]) -> None:
        """Requests that have been submitted finish under the old weights first."""

        def update() -> None:
            self._open_weights()
            self._finish_requests()
            self._copy_weights()
            self._weights = change(self._open_weights())
            self._copy_weights()

        self._exclusively(update)

    def reset_prefix_cache(self) -> None:
        def reset() -> None:
            self._open_weights()
            self._recover()
            self.engine.reset_prefix_cache()

        self._exclusively(reset)

    def close(self) -> None:
        """Calls in other threads finish first, but streams end with an error."""

        def close() -> None:
            if self._weights is None:
                return
            for call in [call for call in list(self._calls.values()) if call.is_stream]:
                call.deliver(_closed())
                self.abort(call, list(call.unfinished))
            if self._calls:
                self._finish_requests()
            self._last_origin, self._weights = self._weights.origin, None
            self.engine.close()

        if self._survives_fork or os.getpid() == self._pid:
            self._exclusively(close)

    def submit(self, call: Receiver, requests: Sequence[Request]) -> None:
        self._check_process()
        if not self.checkpoint.has_lm_head and any(r.spec.top_k or r.spec.logits for r in requests):
            raise InputError(
                "this checkpoint has no language-model head, so it cannot score or generate text; "
                "use classify for a classifier, or else embed or hidden_states"
            )
        self._calls[call.number] = call
        self._inbox.append(partial(self.engine.submit, requests))
        self._wake()

    def abort(self, call: Receiver, indices: Sequence[int]) -> None:
        if not call.unfinished:
            self._calls.pop(call.number, None)
        if not indices or self._weights is None or os.getpid() != self._pid:
            return
        abort = partial(self.engine.abort, [(call.number, index) for index in indices])
        self._inbox.append(abort)
        if self._priority_lock.locked():
            self._early_aborts.append(abort)
        # Pass the abort on now. There may be no next step, and replicas would keep working.
        if not self._is_busy:
            with self._engine_lock:
                self._step(run=False)

    def count_requested(self, tokens: int) -> None:
        self._tokens_requested[threading.get_ident()] += tokens

    @property
    def _is_busy(self) -> bool:
        return self._engine_lock.locked() or self._priority_lock.locked()

    def _step(self, run: bool = True, admit: bool = True) -> None:
        """Pass on the inbox if `admit` is set, and step if `run` is. Hold the engine's lock."""
        try:
            self._recover()
            self._interrupted = True  # Only Ctrl-C leaves this set.
            if run:
                self._copy_weights()
            self._admit(admit)
            by_call = defaultdict(list)
            for output in self.engine.step() if run and self.engine.has_requests else ():
                by_call[output.id[0]].append(output)
            for number, outputs in by_call.items():
                if call := self._calls.get(number):
                    call.deliver(outputs)
            self._admit(admit)
            self._interrupted = False
        except Exception as error:
            self._reset(error)

    def _admit(self, admit: bool) -> None:
        while self._early_aborts:  # The engine ignores an abort that it gets twice.
            self._early_aborts.popleft()()
        while admit and self._inbox:
            self._inbox.popleft()()

    def _recover(self) -> None:
        """After Ctrl-C in a step, the engine's state is in doubt, so every call starts again."""
        if self._interrupted:
            self._reset(None)

    def _reset(self, message: Exception | None) -> None:
        self._interrupted = True
        self._inbox.clear()
        for number, call in list(self._calls.items()):
            call.deliver(message)
            self._calls.pop(number, None)
        self.engine.reset()
        self._interrupted = False

    def _finish_requests(self) -> None:
        self._step(run=False)
        while self.engine.has_requests:
            self._step(admit=False)

    def _copy_weights(self) -> None:
        if (weights := self._open_weights()).uncopied:
            self.engine.load(weights.checkpoint.weights(weights.uncopied))
            self._weights = weights._replace(uncopied=())

    def _open_weights(self) -> ModelWeights:
        if self._weights is None:
            raise _closed()
        return self._weights

    def _exclusively(self, action: Callable[[], None]) -> None:
        self._check_process()
        try:
            with self._priority_lock, self._engine_lock:
                action()
        finally:
            self._wake()

    def _wake(self) -> None:
        for mailbox in self._waiters[:1]:
            mailbox.put(_WAKE)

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
        self._engine_lock, self._priority_lock = threading.Lock(), threading.Lock()
        self._pid, self._waiters, self._interrupted = os.getpid(), [], True


def _closed() -> Error:
    return Error("this model is closed; load it again")
