"""The rows of the decode cache, which sequences with a common prefix share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitpack.scheduling.plan import Ids


@dataclass(frozen=True)
class Step:
    """One token for each of some sequences."""

    vectors: Ids  # [3, sequences]: token, position, and the pool row for its keys and values
    spans: Ids  # [3, pool rows in use]: the first and end sequences that see each, its position
    memory_spans: Ids | None  # [2, encoder slots]

    @classmethod
    def of(cls, tokens: Sequence[int], paths: Sequence[Ids], memory_spans: Ids | None) -> "Step":
        """`paths` are the rows of each sequence, in sorted order: who shares a row is adjacent."""
        spans = np.zeros((3, max(int(path.max()) for path in paths) + 1), np.int32)
        for index, path in enumerate(paths):
            spans[1, path], spans[2, path] = index + 1, np.arange(len(path))
        for index in reversed(range(len(paths))):
            spans[0, paths[index]] = index
        vectors = [tokens, [len(path) - 1 for path in paths], [path[-1] for path in paths]]
        return cls(np.array(vectors, np.int32), spans, memory_spans)


class Pool:
    def __init__(self, rows: int) -> None:
        self._holders = np.zeros(rows, np.int32)

    @property
    def free(self) -> int:
        return len(self._holders) - int(np.count_nonzero(self._holders))

    def take(self, count: int) -> Ids:
        """The lowest free rows, so that a small job reads a small part of the pool."""
        return self.share(np.flatnonzero(self._holders == 0)[:count].astype(np.int32))

    def share(self, rows: Ids) -> Ids:
        self._holders[rows] += 1
        return rows

    def release(self, rows: Ids) -> None:
        self._holders[rows] -= 1
