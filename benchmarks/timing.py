"""Times, and what is reported of them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


@dataclass(frozen=True)
class Seconds:
    runs: list[float]
    median: float
    spread: float | None  # the slowest less the fastest, over the median

    @classmethod
    def of(cls, runs: Sequence[float]) -> "Seconds":
        median = statistics.median(runs)
        return cls(list(runs), median, (max(runs) - min(runs)) / median if len(runs) > 1 else None)
