"""Who uses each row of the KV cache, and which rows keep a prefix for later requests.

A row holds one token's keys and values, for all layers but the local ones. The back end has the
tensors.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.interface import LocalLayout
from logitpack.engine import _planner
from logitpack.engine.local_cache import LocalCache
from logitpack.engine.plan import Plan
from logitpack.engine.predictions import Predictions

_FOUND_AHEAD = 128
# This is `Row` in kernels/planner/prefix_cache.h. Only the C code uses the rest of it.
_ENTRY = np.dtype({"names": ["prefix"], "formats": [np.int64], "itemsize": 32})


def empty_prefix(salt: int) -> int:
    """The number of a root of the prefix cache. All other prefixes have numbers from 0 up."""
    return -1 - salt


class KVCacheManager:
    """A row is free, held by the sequences that are reading it, or idle in the prefix cache.

    The prefix cache is a radix tree with one token on each edge: it maps a prefix and the next
    token to a row. A prefix is known by a number that is never used again, so a row whose parent
    was evicted can no longer be found, and a hit is never wrong.
    """

    def __init__(
        self, rows: int, capacity: int, local: LocalLayout | None = None, saves_memory: bool = False
    ) -> None:
        self.rows = rows
        self.capacity = capacity  # At most this many idle rows are kept.
        # This replaces `capacity`, if it is larger, while a request is about to be extended.
        self.temporary_capacity = 0
        self._holders = np.zeros(rows, np.int32)  # Each row has a reference count.
        self._is_cached = np.zeros(rows, np.bool_)
        self._last_used = np.zeros(rows, np.int64)
        self._clock = 0
        self.available = rows  # This many rows are free, or idle and so can be evicted.
        # The lowest free rows, found ahead so that a decode step need not search. They are
        # forgotten whenever a lower one may have become free.
        self._next_free = NO_IDS
        self._is_trimmed = True
        # Rows that were idle at `_sorted_at`, least recently used first. Those that have not been
        # used since are older than all other idle rows, so one sort serves many evictions.
        self._oldest, self._sorted_at = NO_IDS, 0
        self._entries = np.zeros(rows, _ENTRY)
        self._prefixes = self._entries["prefix"]  # The prefix with this number ends at each row.
        self.predictions = Predictions(rows)
        self.local = (
            LocalCache(local, self._holders, self._is_cached, saves_memory) if local else None
        )

    @property
    def idle(self) -> int:
        return len(self._idle_rows())

    def allocate(self, count: int) -> Ids:
        """Hold `count` rows. The lowest free ones come first, so that little memory is touched."""
        if len(self._next_free) < count:
            free = self._free_rows(count + _FOUND_AHEAD)
            if (missing := count - len(free)) > 0:
                free = np.sort(np.concatenate([free, self._evict(missing)]))
            assert len(free) >= count, "the scheduler asked for more rows than are available"
            self._prefixes[free] = self._ticks(len(free))
            self.predictions.forget(free)
            self._next_free = free
        rows, self._next_free = self._next_free[:count], self._next_free[count:]
        self._holders.put(rows, 1)
        self.available -= count
        return rows

    def hold(self, rows: Ids) -> Ids:
        holders = self._holders.take(rows)
        self._holders.put(rows, holders + 1)
        self.available -= len(rows) - int(np.count_nonzero(holders))
        return rows

    def release(self, rows: Ids) -> None:
        """Give up one hold on each row. List parents first, so that children are evicted first."""
        holders = self._holders.take(rows) - 1
        self._holders.put(rows, holders)
        self.available += len(rows) - int(np.count_nonzero(holders))
        self._last_used.put(rows, self._ticks(len(rows))[::-1])
        self._next_free, self._is_trimmed = NO_IDS, False

    def trim(self) -> None:
        """Evict the least recently used idle rows, down to the capacity."""
        most = max(self.capacity, self.temporary_capacity)
        if not self._is_trimmed and np.count_nonzero(self._is_cached) > most:
            self._evict(self.idle - most)
        if self.local and not self.local.is_trimmed:
            self.local.trim()
        self._is_trimmed = True

    def clear(self) -> None:
        """Empty the prefix cache. Rows that are held stay valid for those that hold them."""
        self.uncache(np.flatnonzero(self._is_cached).astype(np.int32))
        if self.local:
            self.local.trim()

    def uncache(self, rows: Ids) -> None:
        """Take `rows` out of the prefix cache. They too stay valid for those that hold them."""
        _planner.forget(self._entries, self._is_cached, rows)
        self._next_free = NO_IDS

    def prefix_of(self, row: int) -> int:
        """The number of the prefix that ends at `row`."""
        return int(self._prefixes[row])

    def match(self, root: int, path: Ids, plan: Plan, nodes: slice, most_missed: int) -> Ids:
        """The row of each of `nodes`, or NO_ROW, until `most_missed` have none.

        `path` has the rows of the first node's ancestors, which follow the prefix `root`.
        """
        tokens, depths = plan.input_ids[nodes], plan.cache_ids[nodes]
        return self._match(
            root, path, tokens, depths, plan.end_ids[nodes], nodes.start, most_missed
        )

    def insert(self, root: int, path: Ids, tokens: Ids, depths: Ids, rows: Ids) -> None:
        """Cache a part of a tree, given depth first. `root` and `path` are as in `match`.

        A row takes the place and the number of an older one for the same prefix, so that the older
        one's children stay in reach.
        """
        if self.capacity or self.temporary_capacity:
            prefixes = self._prefixes_along(root, path)
            _planner.insert(self._entries, self._is_cached, prefixes, tokens, depths, rows)
            self._next_free = NO_IDS

    def hold_encoded(self, tokens: Ids, salt: int) -> tuple[Ids, bool]:
        """Hold rows for an encoder's output, and say whether the prefix cache had it.

        An encoder sees all of its input at once, so only the very same input can be reused. Inputs
        of one length and checksum share a root, and a new one takes nothing over from an older one.
        """
        root = empty_prefix(salt ^ (zlib.crc32(tokens.tobytes()) << 31 | len(tokens)))
        depths = np.arange(len(tokens), dtype=np.int32)
        found = self._match(root, NO_IDS, tokens, depths, np.full_like(depths, len(tokens)), 0, 0)
        if len(found) == len(tokens):
            return self.hold(found), True
        self.uncache(found)
        rows = self.allocate(len(tokens))
        self.insert(root, NO_IDS, tokens, depths, rows)
        return rows, False

    def _match(
        self, root: int, path: Ids, tokens: Ids, depths: Ids, end_ids: Ids, first: int, most: int
    ) -> Ids:
        prefixes, rows = self._prefixes_along(root, path), np.empty(len(tokens), np.int32)
        count = _planner.match(
            self._entries, self._is_cached, prefixes, tokens, depths, rows, end_ids, first, most
        )
        return rows[:count]

    def _prefixes_along(self, root: int, path: Ids) -> NDArray[np.int64]:
        return np.concatenate([[root], self._prefixes[path]])

    def _free_rows(self, count: int) -> Ids:
        """The `count` lowest free rows, or all. The search seldom goes far."""
        end = 1024 + count
        while True:
            (free,) = ((self._holders[:end] == 0) & ~self._is_cached[:end]).nonzero()
            if len(free) >= count or end >= self.rows:
                return np.asarray(free[:count], np.int32)
            end *= 4

    def _idle_rows(self) -> np.ndarray:
        return np.flatnonzero((self._holders == 0) & self._is_cached)

    def _evict(self, count: int) -> Ids:
        """Free the `count` least recently used idle rows, or all if there are fewer."""
        evicted = NO_IDS
        while (missing := count - len(evicted)) > 0:
            if not len(self._oldest):
                if not len(idle := self._idle_rows()):
                    break
                self._oldest = idle[self._last_used[idle].argsort(kind="stable")].astype(np.int32)
                self._sorted_at = self._clock
            rows, self._oldest = self._oldest[:missing], self._oldest[missing:]
            is_idle = (self._holders[rows] == 0) & self._is_cached[rows]
            rows = rows[is_idle & (self._last_used[rows] < self._sorted_at)]
            self.uncache(rows)
            evicted = np.concatenate([evicted, rows])
        return evicted

    def _ticks(self, count: int) -> np.ndarray:
        """Ascending numbers that were never used before, as timestamps or to name prefixes."""
        self._clock += count
        return np.arange(self._clock - count, self._clock)
