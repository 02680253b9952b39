"""The C scheduler's plan, as packs: the prefix tree of some sequences, depth first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitpack.scheduling import _scheduler

Ids = NDArray[np.int32]


class Bucket(NamedTuple):
    tokens: int
    cache_rows: int  # of the path cache, that a pack can read


@dataclass(frozen=True)
class Pack:
    """One forward. The four vectors have one entry per slot, padding included."""

    bucket: Bucket
    filled: int  # slots that are not padding
    input_ids: Ids
    cache_ids: Ids  # the position in its own sequence, which is its row in the path cache
    start_ids: Ids  # it sees the cache rows below this
    end_ids: Ids  # slot i is seen from slots i <= k < end_ids[i]; above `tokens` if from later too

    wanted: Ids  # the slots that anybody reads, ascending
    reads: Ids  # ascending; a plan numbers wanted positions sequence by sequence
    read_rows: Ids  # for each of `reads`, its index in `wanted`
    memory_spans: Ids | None = None  # [2, encoder slots]: the first and end slots that see each


class Plan:
    """Results are wanted for each sequence from its `first_wanted` position on."""

    def __init__(
        self, sequences: Sequence[Ids], first_wanted: Sequence[int], buckets: Sequence[Bucket]
    ) -> None:
        self._buckets = sorted(buckets)
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        firsts = np.array(first_wanted, np.int32)
        tokens = np.concatenate([np.empty(0, np.int32), *sequences])
        planned = _scheduler.plan(
            tokens, lengths, firsts, np.array(self._buckets, np.int32).ravel()
        )
        self._arrays = {name: np.frombuffer(data, np.int32) for name, data in planned.items()}

        self.order = self._arrays["order"]  # lexicographic; equal sequences keep their order
        self.shared = self._arrays["shared"]  # tokens that order[i] shares with order[i - 1]
        self.distinct = len(tokens) - int(self.shared.sum())
        self.first_reads = np.concatenate([[0], np.cumsum(lengths - firsts)])  # [sequences + 1]
        if self.distinct:
            # Pad with a token that is computed anyway, so that padding adds no new way to fail.
            self._arrays["input_ids"][self.distinct :] = self._arrays["input_ids"][0]

    def __iter__(self) -> Iterator[Pack]:
        arrays, start = self._arrays, 0
        for bucket in (self._buckets[index] for index in arrays["pack_buckets"]):
            slots = slice(start, start + bucket.tokens)
            bounds = np.array([slots.start, slots.stop], np.int32)
            reads = slice(*arrays["read_slots"].searchsorted(bounds))
            wanted, rows = np.unique(arrays["read_slots"][reads] - start, return_inverse=True)
            by_sequence = arrays["read_indices"][reads].argsort()
            yield Pack(
                bucket=bucket,
                filled=min(bucket.tokens, self.distinct - start),
                input_ids=arrays["input_ids"][slots],
                cache_ids=arrays["cache_ids"][slots],
                start_ids=arrays["start_ids"][slots],
                end_ids=arrays["end_ids"][slots],
                wanted=wanted,
                reads=arrays["read_indices"][reads][by_sequence],
                read_rows=rows[by_sequence].astype(np.int32),
            )
            start = slots.stop
