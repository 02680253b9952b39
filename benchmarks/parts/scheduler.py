"""The planner alone: its time and memory as the number of tokens grows."""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import machine
from benchmarks.processes import fresh_process
from benchmarks.timing import Seconds, timed
from benchmarks.workloads import generated
from benchmarks.workloads.window import Window
from logitpack.arrays import Ids
from logitpack.engine.plan import Plan

_BLOCK_TOKENS = 1_000_000


@dataclass(frozen=True)
class Planning:
    workload: str
    sequences: int
    tokens: int
    distinct: int
    seconds: Seconds
    system_seconds: float  # In a mean run, the kernel spends these on supplying new memory.
    added_bytes: int  # to the peak, beyond the input


def measure(shape: str, tokens: int, repeats: int) -> Planning:
    with fresh_process() as process:
        return process.submit(_measure, shape, tokens, repeats).result()


def sequences_of(shape: str, tokens: int) -> tuple[list[Ids], list[int]]:
    """Sequences in random order, and their first wanted positions.

    One block is generated, and copied under other ids, so that copies share nothing.
    """
    block, size = [], 0
    for request in generated.as_ids(shape):
        block.append(request)
        if (size := size + len(request.ids)) >= min(tokens, _BLOCK_TOKENS):
            break
    sequences: list[Ids] = []
    firsts, total = [], 0
    while total < tokens:
        copy, place = divmod(len(sequences), len(block))
        sequences.append(block[place].ids + np.int32(copy * len(generated.WORDS)))
        firsts.append(block[place].first_wanted)
        total += len(sequences[-1])
    order = np.random.default_rng(0).permutation(len(sequences)).tolist()
    return [sequences[index] for index in order], [firsts[index] for index in order]


def _measure(shape: str, tokens: int, repeats: int) -> Planning:
    sequences, firsts = sequences_of(shape, tokens)
    make_plan = partial(Plan, [window.request() for window in map(Window, sequences, firsts)])
    machine.reset_peak_memory()
    before, system = machine.peak_memory(), os.times().system
    seconds, plan = timed(make_plan)
    added, distinct = machine.peak_memory() - before, len(plan)
    del plan
    runs = [seconds, *(timed(make_plan)[0] for _ in range(repeats - 1))]
    system, total = (os.times().system - system) / repeats, sum(map(len, sequences))
    return Planning(shape, len(sequences), total, distinct, Seconds.of(runs), system, added)
