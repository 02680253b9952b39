"""What the engine still owes one call, and the mailbox through which it answers."""

import asyncio
import itertools
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from logitpack.engine.request import Request, RequestOutput

Transform = Callable[[RequestOutput], RequestOutput]

# Generation pauses while about this many of its tokens wait unread. Each takes a kilobyte.
_MOST_UNREAD = 2**15
_numbers = itertools.count(1)


class Bell:
    """Wakes a thread. Unlike `threading.Event`, it has no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self.rings = SimpleQueue[None]()

    def ring(self) -> None:
        if self.rings.empty():
            self.rings.put(None)


class Submission:
    """The thread that steps the engine calls its methods. The caller only reads the mailbox, and
    removes the requests that it gives up from `unfinished`.

    That thread can start the requests again at any time, from the tokens that were delivered. So a
    call survives Ctrl-C in another, and an update of the weights can finish it without its caller.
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
        self.bell = Bell()
        self.listener: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._generated: dict[int, array[int]] = {}
        self._delivery: tuple[list[RequestOutput], list[int]] | None = None

    def start(self) -> list[Request]:
        """What is left of the first unfinished batch, in a form that goes on from where it is."""
        self.finish_delivery()
        self.number, requests = next(_numbers), list[Request]()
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
            outputs = [each if each.error else self._transform(each) for each in outputs]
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
        self.bell.ring()
        self._delivery = None

    def forget(self, index: int) -> None:
        self.unfinished.pop(index, None)
        self._generated.pop(index, None)
        self.in_engine.discard(index)

    def fail(self, error: Exception) -> None:
        self.mailbox.append(error)
        self.unfinished.clear()
        self.bell.ring()

    def is_far_behind(self, outputs_in_a_step: int) -> bool:
        return bool(self._generated) and len(self.mailbox) * outputs_in_a_step > _MOST_UNREAD

    def _resumed(self, index: int, request: Request) -> Request:
        if request.id[0]:  # An engine may still point at the one that was submitted before.
            request = replace(request)
        if generated := self._generated.get(index):
            request.continuation = np.array(generated, np.int32)
        request.id = self.number, index
        return request
