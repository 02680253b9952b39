"""Who uses each row of the KV cache, and which rows keep a prefix for later requests.

A row holds one token's keys and values, for all layers. The back end has the tensors.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from logitpack.arrays import Ids, Mask
from logitpack.engine.request import TokenOutputs

NO_ROW = -1
_NO_TOKEN = -1


class KVCacheManager:
    """A row is free, held by the sequences that are reading it, or idle in the prefix cache.

    The prefix cache is a radix tree with one token on each edge: it maps a prefix and the next
    token to a row. A prefix is known by a number that is never used again, so a row whose parent
    was evicted can no longer be found, and a hit is never wrong.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows = rows
        self.capacity = capacity  # At most this many idle rows are kept.
        # This replaces `capacity`, if it is larger, while a request is about to be extended.
        self.temporary_capacity = 0
        self._holders = np.zeros(rows, np.int32)  # Each row has a reference count.
        self._is_cached = np.zeros(rows, np.bool_)
        self._last_used = np.zeros(rows, np.int64)
        self._clock = 0
        # Rows that were idle at `_sorted_at`, least recently used first. Those that have not been
        # used since are older than all other idle rows, so one sort serves many evictions.
        self._oldest, self._sorted_at = np.zeros(0, np.int64), 0
        self._children: dict[tuple[Hashable, int], int] = {}
        self._edges: dict[int, tuple[Hashable, int]] = {}  # This is the inverse of `_children`.
        self._prefixes = np.zeros(rows, np.int64)  # The prefix with this number ends at each row.
        # What the model predicted at each row: the token that was last scored there, and its first
        # choice. With these, scoring a cached prompt again needs no forward.
        self._predicted_ids = np.full((rows, 2), _NO_TOKEN, np.int32)
        self._predicted_logprobs = np.zeros((rows, 2), np.float32)

    @property
    def available(self) -> int:
        """The rows that are free, or idle and so can be evicted."""
        return self.rows - int(np.count_nonzero(self._holders))

    @property
    def idle(self) -> int:
        return len(self._idle_rows())

    def allocate(self, count: int) -> Ids:
        """Hold `count` rows. The lowest free ones come first, so that little memory is touched."""
        if (missing := count - (len(free := self._free_rows(count)))) > 0:
            free = np.sort(np.append(free, self._evict(missing)))
        rows = free[:count].astype(np.int32)
        assert len(rows) == count, "the scheduler asked for more rows than are available"
        self._holders[rows] = 1
        self._prefixes[rows] = self._ticks(count)
        self._predicted_ids[rows] = _NO_TOKEN
        return rows

    def hold(self, rows: Ids) -> Ids:
        self._holders[rows] += 1
        return rows

    def release(self, rows: Ids) -> None:
        """Give up one hold on each row. List parents first, so that children are evicted first."""
        self._holders[rows] -= 1
        self._last_used[rows] = self._ticks(len(rows))[::-1]

    def trim(self) -> None:
        """Evict the least recently used idle rows, down to the capacity."""
        if len(self._edges) > (most := max(self.capacity, self.temporary_capacity)):
            self._evict(self.idle - most)

    def clear(self) -> None:
        """Empty the prefix cache. Rows that are held stay valid for those that hold them."""
        self._children.clear()
        self._edges.clear()
        self._is_cached[:] = False

    def uncache(self, rows: Ids) -> None:
        """Take `rows` out of the prefix cache. They too stay valid for those that hold them."""
        for row in rows[self._is_cached[rows]].tolist():
            self._forget(row)

    def prefixes(self, rows: Ids) -> list[Hashable]:
        """The number of the prefix that ends at each row."""
        numbers: list[Hashable] = self._prefixes[rows].tolist()
        return numbers

    def match(self, path: list[Hashable], depth: int, token: int) -> int:
        """The row of `token` after the prefix `path[depth]`, or NO_ROW. A hit extends `path`."""
        row = self._children.get((path[depth], token), NO_ROW)
        if row != NO_ROW:
            path[depth + 1 :] = [self._prefixes.item(row)]
        return row

    def insert(
        self, path: list[Hashable], depths: Sequence[int], tokens: Sequence[int], rows: Ids
    ) -> None:
        """Cache a part of a tree, given depth first. `path[d]` is the prefix of d tokens above it.

        A row takes the place and the number of an older one for the same prefix, so that the older
        one's children stay in reach.
        """
        if not (self.capacity or self.temporary_capacity):
            return
        for depth, token, row in zip(depths, tokens, rows.tolist(), strict=True):
            edge = path[depth], token
            if (older := self._children.get(edge, row)) != row:
                self._prefixes[row] = self._prefixes[older]
                self._forget(older)
            if self._edges.get(row, edge) != edge:
                self._forget(row)
            self._children[edge], self._edges[row], self._is_cached[row] = row, edge, True
            path[depth + 1 :] = [self._prefixes.item(row)]

    def store_predictions(self, rows: Ids, found: TokenOutputs) -> None:
        self._predicted_ids[rows] = np.stack([found.token_ids, found.top_ids[:, 0]], 1)
        self._predicted_logprobs[rows] = np.stack([found.logprobs, found.top_logprobs[:, 0]], 1)

    def has_predictions(self, rows: Ids, targets: Ids) -> Mask:
        known: Mask = (self._predicted_ids[rows] == targets[:, None]).any(1)
        return known

    def predictions(self, rows: Ids, targets: Ids) -> TokenOutputs:
        ids, logprobs = self._predicted_ids[rows], self._predicted_logprobs[rows]
        own = np.where(ids[:, 1] == targets, logprobs[:, 1], logprobs[:, 0])
        return TokenOutputs(targets, own, ids[:, 1:], logprobs[:, 1:])

    def _free_rows(self, count: int) -> np.ndarray:
        """The lowest free rows: at least `count`, or all. A decode step seldom looks far."""
        end = 1024 + count
        while True:
            (free,) = ((self._holders[:end] == 0) & ~self._is_cached[:end]).nonzero()
            if len(free) >= count or end >= self.rows:
                return np.asarray(free)
            end *= 4

    def _idle_rows(self) -> np.ndarray:
        return np.flatnonzero((self._holders == 0) & self._is_cached)

    def _evict(self, count: int) -> np.ndarray:
        """Free the `count` least recently used idle rows, or all if there are fewer."""
        evicted: list[int] = []
        while (missing := count - len(evicted)) > 0:
            if not len(self._oldest):
                if not len(idle := self._idle_rows()):
                    break
                self._oldest = idle[self._last_used[idle].argsort(kind="stable")]
                self._sorted_at = self._clock
            rows, self._oldest = self._oldest[:missing], self._oldest[missing:]
            is_idle = (self._holders[rows] == 0) & self._is_cached[rows]
            for row in rows[is_idle & (self._last_used[rows] < self._sorted_at)].tolist():
                self._forget(row)
                evicted.append(row)
        return np.array(evicted, np.int64)

    def _forget(self, row: int) -> None:
        del self._children[self._edges.pop(row)]
        self._is_cached[row] = False

    def _ticks(self, count: int) -> np.ndarray:
        """Ascending numbers that were never used before, as timestamps or to name prefixes."""
        self._clock += count
        return np.arange(self._clock - count, self._clock)
