"""The work that is timed, as token ids, and what every runtime does with it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders.contender import Contender
from benchmarks.workloads import generated
from benchmarks.workloads.window import Window
from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.errors import Error

SHORT_PROMPT = 8
# Decoding is timed after the prompt has given its token, and one step has given the next.
UNTIMED_TOKENS = 2

_FIRST_ID = 3  # Lower ids are often special tokens.
_NO_FLOATS = np.empty(0, np.float32)
_IDLE_SECONDS = 0.02  # Linux counts another thread's time only at each tick.


@dataclass(frozen=True)
class Scoring:
    windows: Sequence[Window]

    @classmethod
    def unshared(cls, shape: str, count: int, longest: int) -> "Scoring":
        """Requests of a generated workload, each with a first token of its own."""
        windows = islice(generated.as_ids(shape), count)
        return cls(
            [
                Window(np.append(np.int32(i), ids[1:longest]) + _FIRST_ID, min(first, longest - 1))
                for i, (ids, first) in enumerate(windows)
            ]
        )

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


@dataclass(frozen=True)
class Generation:
    """Greedy generation. Only its decode steps are timed, or its prefill if it has none."""

    prompts: Ids  # [sequences, length]
    steps: int

    @classmethod
    def unshared(cls, sequences: int, length: int, steps: int) -> "Generation":
        ids = np.resize(next(generated.as_ids("like_wikitext")).ids, (sequences, length))
        ids[:, 0] = np.arange(sequences)
        return cls(ids + _FIRST_ID, steps)

    @property
    def tokens(self) -> int:
        return len(self.prompts) * self.steps or self.prompts.size

    @property
    def new_tokens(self) -> int:
        """Those of one sequence, timed or not."""
        return UNTIMED_TOKENS + self.steps if self.steps else 1


Job = Scoring | Generation


class Outcome(NamedTuple):
    seconds: float
    logprobs: Floats = _NO_FLOATS  # These are of the scored tokens, or of `token_ids`.
    token_ids: Ids = NO_IDS  # [sequences, new tokens]
    values: Floats = _NO_FLOATS  # An encoder gives these: [inputs, width or labels].


class Runner(Contender):
    def settings(self, job: Any) -> Sequence[Any]:
        """Those to try, of which the fastest is reported."""
        return [None]

    def run(self, job: Any, setting: Any) -> Outcome:
        raise NotImplementedError

    def warm_up(self) -> None:
        pass

    def take_turn(self, job: Any, setting: Any) -> Outcome:
        """It returns once its threads sleep, so that they take nothing from the next contender."""
        outcome = self.run(job, setting)
        for _ in range(100):
            before = time.process_time()
            time.sleep(_IDLE_SECONDS)
            if time.process_time() - before < _IDLE_SECONDS / 20:
                return outcome
        raise Error("an idle contender's threads go on spinning; unset OMP_WAIT_POLICY")
