"""Contenders take turns, and are compared within a round, so that a slow minute hurts them all."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.contenders.remote import Remote
from benchmarks.cpu.runner import Outcome, Runner

_TUNING_ROUNDS = 2
_SPIN_SECONDS = 0.03  # OpenMP's threads sleep this soon after their work.
# It also ends if the benchmark is killed.
_SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {}: sum(range(10**6))"


class Entry(NamedTuple):
    remote: Remote
    setting: Any = None

    def run(self, job: Any) -> Outcome:
        return self.remote.call(Runner.take_turn, job, self.setting)


def take_turns(
    entries: Sequence[Entry], job: Any, rounds: int, read_limit: Callable[[], float | None]
) -> tuple[list[list[float]], list[float]]:
    """The seconds of each entry in each round. Every other round goes in reverse order.

    A limit of the processor is read in each round too, since a shared machine's keeps changing.
    """
    seconds: list[list[float]] = [[] for _ in entries]
    turns, limits = list(zip(entries, seconds, strict=True)), []
    for _ in range(rounds):
        for entry, own in turns:
            own.append(entry.run(job).seconds)
        turns.reverse()
        if limit := read_limit():
            limits.append(limit)
            time.sleep(_SPIN_SECONDS)
    return seconds, limits


def fastest(remote: Remote, settings: Sequence[Any], job: Any) -> Entry:
    entries = [Entry(remote, setting) for setting in settings]
    if len(entries) == 1:
        return entries[0]
    seconds, _ = take_turns(entries, job, _TUNING_ROUNDS, lambda: None)
    best = [min(own) for own in seconds]
    return entries[best.index(min(best))]


def summary(rounds: Iterable[float]) -> dict[str, Any]:
    values = list(rounds)
    median = statistics.median(values)
    return {"median": median, "least": min(values), "most": max(values), "rounds": values}


def speed_up(seconds: Sequence[float], other_seconds: Sequence[float]) -> dict[str, Any]:
    return summary(other / own for own, other in zip(seconds, other_seconds, strict=True))


def share(work: float, seconds: Sequence[float], limits: Sequence[float]) -> dict[str, Any] | None:
    """`work` is in the unit that the limits have a second."""
    if not limits:
        return None
    return summary(work / own / limit for own, limit in zip(seconds, limits, strict=True))


@contextmanager
def busy_core() -> Iterator[None]:
    """Another program computes on one of our cores meanwhile."""
    command = [sys.executable, "-S", "-c", _SPIN.format(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        try:
            os.sched_setaffinity(program.pid, [max(os.sched_getaffinity(0))])
            assert program.stdout
            program.stdout.readline()
            yield
        finally:
            program.kill()
