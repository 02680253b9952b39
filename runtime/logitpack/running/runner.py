"""Ids in, values out: all that a model asks of the layers below it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from torch import Tensor

from logitpack.backends.backend import Backend, Layout
from logitpack.results import Stats
from logitpack.running.decoding import decode
from logitpack.running.forwards import Forwards
from logitpack.running.isolation import Results, isolated
from logitpack.running.readers import Reader, Values
from logitpack.running.reading import read
from logitpack.running.streams import Drawn, Prompt
from logitpack.scheduling.batches import Request


class Engine(Protocol):
    """One call at a time. Results come with their indices, as they finish."""

    @property
    def description(self) -> str: ...

    @property
    def stats(self) -> Stats:
        """Without `tokens_requested`, which the caller knows."""

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def prepare(self, generate: bool) -> None: ...

    def read(self, reader: Reader, requests: Sequence[Request]) -> Results[Values]: ...

    def generate(
        self, prompts: Sequence[Prompt], top_k: int, keep_logits: bool
    ) -> Results[Drawn]: ...

    def close(self) -> None: ...


class Runner:
    """The engine for one copy of a model."""

    def __init__(self, backend: Backend, layout: Layout) -> None:
        self._backend, self._forwards = backend, Forwards(backend, layout)
        self._clear = partial(self._forwards.worker.run, backend.clear)

    @property
    def description(self) -> str:
        return self._backend.description

    @property
    def stats(self) -> Stats:
        return replace(self._forwards.stats, compilations=self._backend.compilations)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._forwards.worker.wait()
        self._backend.load(weights)

    def prepare(self, generate: bool) -> None:
        self._forwards.worker.wait()  # and work here, where Ctrl-C can stop a long compile
        self._backend.prepare(generate)

    def read(self, reader: Reader, requests: Sequence[Request]) -> Results[Values]:
        return isolated(partial(read, self._forwards, reader), requests, self._clear)

    def generate(self, prompts: Sequence[Prompt], top_k: int, keep_logits: bool) -> Results[Drawn]:
        self.prepare(generate=True)
        return isolated(partial(decode, self._forwards, top_k, keep_logits), prompts, self._clear)

    def close(self) -> None:
        self._forwards.worker.close()
        self._backend.close()
