"""Requests that were submitted together, from their caller's side."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Self

import numpy as np

from logitpack.engine.client import EngineClient, Message
from logitpack.engine.request import Request, RequestOutput
from logitpack.errors import Error

Transform = Callable[[Message], Message]
_numbers = itertools.count(1)


class Call:
    """Entering its `with` block submits the requests, and leaving aborts the unfinished ones.

    An event loop cannot block, so it gives a `deliver` function instead, which is called on the
    stepping thread. The loop passes each message on to `receive`, and some other thread steps.
    `transform` is applied to each message on the stepping thread, before it is delivered.
    """

    def __init__(
        self,
        client: EngineClient,
        requests: Sequence[Request],
        deliver: Callable[[Message], object] | None = None,
        is_stream: bool = False,
        transform: Transform | None = None,
    ) -> None:
        self._transform = transform
        self._client, self.is_stream = client, is_stream
        self._mailbox = SimpleQueue[Message]()
        self._deliver = deliver or self._mailbox.put
        self.number, self.unfinished = 0, dict(enumerate(requests))
        self._generated: dict[int, list[int]] = defaultdict(list)

    def __enter__(self) -> Self:
        tokens = sum(each.length + each.encoder_length for each in self.unfinished.values())
        try:
            self._submit()
            self._client.count_requested(tokens)
        except BaseException:  # Python does not call `__exit__` after Ctrl-C in here.
            self.abort()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def outputs(self, input_of: Callable[[int], int] = int) -> Iterator[RequestOutput]:
        """Wait for each output. For errors, `input_of` maps a request's index to its input's."""
        while self.unfinished:
            for output in self.receive(self._client.wait(self._mailbox)):
                if output.error:
                    raise Error(output.error, input_of(output.request))
                yield output

    def deliver(self, message: Message) -> None:
        self._deliver(self._transform(message) if self._transform else message)

    def receive(self, message: Message) -> Iterator[RequestOutput]:
        """The outputs in a message, except those of requests that have been aborted."""
        if isinstance(message, Exception):
            raise message
        if message is None:
            self._submit()
        for output in message or ():
            index = output.request
            if output.id[0] == self.number and (request := self.unfinished.get(index)):
                if request.sampling and not output.error:
                    self._generated[index].append(output.values.token_ids.item())
                    self._client.count_requested(1)
                if output.finished:
                    self._forget(index)
                yield output

    def abort(self, index: int | None = None) -> None:
        """Give up one request, or all."""
        asked = list(self.unfinished) if index is None else [index]
        self._client.abort(self, [each for each in asked if self._forget(each)])

    def _forget(self, index: int) -> bool:
        self._generated.pop(index, None)
        return self.unfinished.pop(index, None) is not None

    def _submit(self) -> None:
        """Submit the unfinished requests under a new number, so that old outputs are ignored."""
        self.number, requests = next(_numbers), []
        for index, request in self.unfinished.items():
            if request.id[0]:  # An engine may still point at the one that was submitted before.
                request = replace(request)
            if generated := self._generated.get(index):
                request.continuation = np.array(generated, np.int32)
            request.id = self.number, index
            requests.append(request)
        self._client.submit(self, requests)
