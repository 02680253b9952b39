"""An agent that ranks a few actions after each step of a growing history."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import arithmetic
from benchmarks.timing import Seconds, timed
from benchmarks.workloads.window import Window
from logitpack import Model

Steps = list[list[tuple[list[int], list[int]]]]
_OPENING, _OBSERVATION, _ACTION = 200, 40, 4  # tokens


@dataclass(frozen=True)
class Episode:
    tokens_distinct: int
    tokens_computed: int
    seconds: Seconds


def steps_of(vocab: int, count: int, actions: int, scale: float = 1.0) -> Steps:
    """The pairs that each step scores. The first action is taken, and an observation follows."""
    random = np.random.default_rng(0)

    def ids(length: int) -> list[int]:
        return list(map(int, random.integers(vocab, size=max(int(length * scale), 2))))

    history, steps = ids(_OPENING), []
    for _ in range(count):
        steps.append([(history, ids(_ACTION)) for _ in range(actions)])
        history = history + steps[-1][0][1] + ids(_OBSERVATION)
    return steps


def measure(model: Model, steps: Steps, keeps_prefixes: bool, repeats: int) -> Episode:
    """Without `keeps_prefixes`, the prefix cache is emptied before every step."""

    def play() -> None:
        for pairs in steps:
            if not keeps_prefixes:
                model.reset_prefix_cache()
            model.score(pairs)

    runs, computed = [], 0
    for _ in range(repeats + 1):  # The first run only warms up.
        model.reset_prefix_cache()
        before = model.stats.tokens_computed
        runs.append(timed(play)[0])
        computed = model.stats.tokens_computed - before
    fed = [np.array(context + action[:-1], np.int32) for each in steps for context, action in each]
    tree = arithmetic.Tree.of(list(map(partial(Window, first_wanted=0), fed)))
    return Episode(len(tree.positions), computed, Seconds.of(runs[1:]))
