"""Contenders take turns, and are compared within a round, so that a slow minute hurts them all."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.contenders.remote import Remote
from benchmarks.cpu.runner import Job, Outcome, Runner

_TUNING_ROUNDS = 2
# It also ends if the benchmark is killed.
_SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {}: sum(range(10**6))"


class Entry(NamedTuple):
    remote: Remote
    setting: Any = None

    def run(self, job: Job) -> Outcome:
        return self.remote.call(Runner.take_turn, job, self.setting)


def take_turns(entries: Sequence[Entry], job: Job, rounds: int) -> list[list[float]]:
    """The seconds of each entry in each round. Every other round goes in reverse order."""
    seconds: list[list[float]] = [[] for _ in entries]
    turns = list(zip(entries, seconds, strict=True))
    for _ in range(rounds):
        for entry, own in turns:
            own.append(entry.run(job).seconds)
        turns.reverse()
    return seconds


def fastest(remote: Remote, settings: Sequence[Any], job: Job) -> Entry:
    entries = [Entry(remote, setting) for setting in settings]
    if len(entries) == 1:
        return entries[0]
    best = [min(own) for own in take_turns(entries, job, _TUNING_ROUNDS)]
    return entries[best.index(min(best))]


def summary(rounds: Iterable[float]) -> dict[str, Any]:
    values = list(rounds)
    median = statistics.median(values)
    return {"median": median, "least": min(values), "most": max(values), "rounds": values}


def speed_up(seconds: Sequence[float], other_seconds: Sequence[float]) -> dict[str, Any]:
    return summary(other / own for own, other in zip(seconds, other_seconds, strict=True))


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
