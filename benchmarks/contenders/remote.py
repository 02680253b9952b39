"""A contender in a process of its own: its memory is counted apart, and its crash ends no run."""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from benchmarks import machine
from benchmarks.contenders.contender import Contender
from benchmarks.processes import fresh_process
from benchmarks.timing import timed
from benchmarks.workloads.workload import Workload
from logitpack.errors import Error

T = TypeVar("T")
_contender: Contender  # in the process that holds it


class Pass(NamedTuple):
    seconds: float
    answers: list[Any]
    peak_bytes: int


class Remote:
    """It starts when first needed, and again after `stop` or a crash."""

    def __init__(
        self,
        name: str,
        build: Callable[[], Contender],
        threads: int | None,
        packages: Path | None = None,
    ) -> None:
        self.name, self._build, self._threads, self._packages = name, build, threads, packages
        self._process: ProcessPoolExecutor | None = None
        self.load_seconds: list[float] = []  # for each start; imports are not counted

    def start(self) -> ProcessPoolExecutor:
        if self._process is None:
            self._process = fresh_process(self._packages)
            try:
                self.load_seconds.append(self._submit(_load, self._build, self._threads))
            except BaseException:
                self.stop()
                raise
        return self._process

    def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """`method(contender, *arguments)`, over there."""
        self.start()
        result: T = self._submit(_call, method, *arguments)
        return result

    def run(self, workload: Workload, batch_size: int) -> Pass:
        return self.call(_run, workload, batch_size)

    def stop(self) -> None:
        if self._process is not None:
            self._process.shutdown(cancel_futures=True)
            self._process = None

    def _submit(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self.start().submit(function, *arguments).result()
        except BrokenExecutor:
            self.stop()
            raise Error(f"the process of {self.name} died; it may have run out of memory") from None


def _load(build: Callable[[], Contender], threads: int | None) -> float:
    global _contender
    sys.stdout = sys.stderr  # which is kept for the report
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"\d+ of \d+ requests")  # such as those truncated, as by hf
    if threads:
        torch.set_num_threads(threads)
    with redirect_stderr(io.StringIO()):
        seconds, _contender = timed(build)
        _contender.warm_up()
    return seconds


def _call(method: Callable[..., T], *arguments: Any) -> T:
    return method(_contender, *arguments)


def _run(contender: Contender, workload: Workload, batch_size: int) -> Pass:
    contender.forget()
    machine.reset_peak_memory()
    with redirect_stderr(io.StringIO()):  # some of lm-eval's progress bars have no switch
        seconds, answers = timed(lambda: contender.answer(workload, batch_size))
    return Pass(seconds, answers, machine.peak_memory())
