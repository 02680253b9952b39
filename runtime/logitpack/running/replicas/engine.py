"""The engine for several copies of a model."""

import itertools
import pickle
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch
from torch import Tensor

from logitpack.backends.blueprint import Blueprint
from logitpack.backends.choice import CacheDir
from logitpack.errors import Error
from logitpack.results import Stats
from logitpack.running.isolation import Results
from logitpack.running.readers import Reader, Values
from logitpack.running.replicas.messages import Command, Weight
from logitpack.running.replicas.process import Process
from logitpack.running.replicas.shares import shares
from logitpack.running.streams import Drawn, Prompt
from logitpack.running.watching import check_in
from logitpack.scheduling.batches import Request

_CHECK_IN_SECONDS = 0.05
_numbers = itertools.count()


class Replicas:
    """Each replica plans its own share of a call. A process may hold other models too."""

    def __init__(
        self,
        processes: Sequence[Process],
        devices: Sequence[torch.device | None],
        blueprint: Blueprint,
        cache_dir: CacheDir,
    ) -> None:
        self._processes, self._number = processes, next(_numbers)
        self._pack = blueprint.layout.buckets[0].tokens
        self._stats = [Stats()] * len(processes)
        self._description, self._prepared = "", set[bool]()
        for process in processes:
            process.admit(self._number, self)
        try:
            openings = (self._command("open", blueprint, each, cache_dir) for each in devices)
            self._finish(dict(enumerate(openings)))
        except BaseException:
            self.close()
            raise

    @property
    def description(self) -> str:
        return f"{len(self._stats)} x {self._description}"

    @property
    def stats(self) -> Stats:
        return sum(self._stats, Stats())

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            command = self._command("load", Weight.of(name, tensor))
            self._finish(dict.fromkeys(range(len(self._processes)), command))

    def prepare(self, generate: bool) -> None:
        if generate not in self._prepared:
            command = self._command("prepare", generate)
            self._finish({0: command})  # which compiles, so that the others find the cache warm
            self._finish(dict.fromkeys(range(1, len(self._processes)), command))
            self._prepared.add(generate)

    def read(self, reader: Reader, requests: Sequence[Request]) -> Results[Values]:
        parts = shares(requests, len(self._processes), self._pack)
        commands = (self._command("read", reader, [requests[i] for i in part]) for part in parts)
        return self._results(dict(enumerate(commands)), parts)

    def generate(self, prompts: Sequence[Prompt], top_k: int, keep_logits: bool) -> Results[Drawn]:
        self.prepare(generate=True)
        parts = shares(prompts, len(self._processes), self._pack)
        commands = (
            self._command("generate", [prompts[i] for i in part], top_k, keep_logits)
            for part in parts
        )
        return self._results(dict(enumerate(commands)), parts)

    def close(self) -> None:
        processes, self._processes = self._processes, []
        for wait in [process.release(self._number) for process in processes]:
            wait()

    def _command(self, method: str, *arguments: Any) -> bytes:
        try:
            return pickle.dumps(Command(self._number, method, arguments), protocol=5)
        except MemoryError:
            raise
        except Exception as error:  # stop strings take the tokenizer along
            raise Error(f"replicas cannot be sent this call ({error}); use dp_degree=1") from error

    def _finish(self, commands: Mapping[int, bytes]) -> None:
        for _ in self._results(commands, []):
            pass

    def _results(self, commands: Mapping[int, bytes], parts: Sequence[list[int]]) -> Results[Any]:
        with closing(self._answers(commands)) as answers:
            for replica, answer in answers:
                if not isinstance(answer, Future):
                    yield parts[replica][answer[0]], answer[1]
                elif error := answer.result().error:
                    if error.request is not None:
                        error = type(error)(error.reason, parts[replica][error.request])
                    raise error

    def _answers(self, commands: Mapping[int, bytes]) -> Generator[tuple[int, Any], None, None]:
        """Results as they come, and from each replica, last, its future. Closing it cancels."""
        answers, cancelled = SimpleQueue[tuple[int, Any]](), threading.Event()

        def hear(replica: int, answer: Any) -> None:
            is_done = isinstance(answer, Future) and answer.exception() is None
            if is_done and (done := answer.result()).stats:  # here, so that cancelled work counts
                self._description, self._stats[replica] = done.description, done.stats
            answers.put((replica, answer))

        try:
            for replica, command in commands.items():
                listener = partial(hear, replica)
                future = self._processes[replica].submit(command, listener, cancelled)
                future.add_done_callback(listener)
            running = len(commands)
            while running:
                try:
                    replica, answer = answers.get(timeout=_CHECK_IN_SECONDS)
                except Empty:
                    check_in()
                    continue
                running -= isinstance(answer, Future)
                yield replica, answer
        finally:
            cancelled.set()
