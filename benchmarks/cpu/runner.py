"""The work that is timed, as token ids, and what every runtime does with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.contenders.contender import Contender
from benchmarks.timing import timed
from benchmarks.workloads import generated
from benchmarks.workloads.window import Window
from logitpack.arrays import Floats

_FIRST_ID = 3  # Lower ids are often special tokens.


@dataclass(frozen=True)
class Job:
    """Its answer is the log-probability of each next token, or of the first one generated."""

    windows: Sequence[Window]
    new_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.new_tokens or sum(len(window.ids) for window in self.windows)


def jobs(length: int) -> dict[str, Job]:
    """`length` is that of the prefill. The other jobs grow with it."""

    def unshared(shape: str, count: int, most: int) -> Job:
        windows = islice(generated.as_ids(shape), max(count, 1))
        return Job(
            [
                Window(np.append(np.int32(i), ids[1:most]) + _FIRST_ID, min(first, most - 1))
                for i, (ids, first) in enumerate(windows)
            ]
        )

    ids = np.resize(next(generated.as_ids("like_wikitext")).ids, length) + _FIRST_ID
    return {
        "passages": unshared("like_lambada", length // 20, length),
        "documents": unshared("like_wikitext", 2, 2 * length),
        "prefill": Job([Window(ids, length - 1)]),
        "decode": Job([Window(ids[:4], 3)], length // 4),
    }


class Runner(Contender):
    def settings(self, job: Job) -> Sequence[Any]:
        """Those to try, of which the fastest is reported."""
        return [None]

    def run(self, job: Job, setting: Any) -> Floats:
        raise NotImplementedError

    def warm_up(self) -> None:
        pass

    def time(self, job: Job, setting: Any) -> tuple[float, Floats]:
        self.forget()
        return timed(lambda: self.run(job, setting))
