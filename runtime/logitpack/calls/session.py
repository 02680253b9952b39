"""What all calls on one model share: its engine, its weights, and the turn to use them."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.files import Stored
from logitpack.errors import Error
from logitpack.results import Stats
from logitpack.running.runner import Engine


class Session:
    def __init__(self, engine: Engine, checkpoint: Checkpoint, weight_names: Iterable[str]) -> None:
        self._engine = engine
        # With the names that the engine lacks. If Ctrl-C stops their copy, the next turn ends it.
        self._weights: tuple[Checkpoint, list[str]] | None = checkpoint, list(weight_names)
        self._lock, self._holder = threading.RLock(), False
        self.description, self.tokens_requested = engine.description, 0

    @property
    def stats(self) -> Stats:
        return replace(self._engine.stats, tokens_requested=self.tokens_requested)

    @contextmanager
    def turn(self) -> Iterator[Engine]:
        with self._exclusive():
            checkpoint, stale = self._open_weights()
            if stale:
                self._engine.load(checkpoint.weights(stale))
                self._weights = checkpoint, []
            yield self._engine

    def update(self, tensors: Mapping[str, Stored], lora_config: Mapping[str, Any] | None) -> None:
        with self._lock:
            with self.turn():
                self._weights = self._open_weights()[0].updated(tensors, lora_config)
            with self.turn():  # which copies them
                pass

    def close(self) -> None:
        with self._exclusive():
            if self._weights is not None:
                self._weights = None
                self._engine.close()

    def _open_weights(self) -> tuple[Checkpoint, list[str]]:
        if self._weights is None:
            raise Error("this model is closed; load it again")
        return self._weights

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if self._holder:
                raise Error(
                    "the model is in the middle of a call; use it after that, not in on_result"
                )
            try:
                self._holder = True
                yield
            finally:
                self._holder = False
