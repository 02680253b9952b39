"""The cache of the local layers, which keep only the end of a sequence.

A token has a row in the KV cache for as long as it is cached. Its row in the local layers, and any
recurrent state after it, are in smaller pools and may go sooner. A sequence can go on from a token
only if that token's tail is there: the rows of its window, or a state and the rows since.

Tails are kept longest at checkpoints, which are the places from which a request is likely to go on.
"""

from typing import NamedTuple

import numpy as np

from logitpack.arrays import NO_IDS, NO_ROW, Ids, Mask
from logitpack.backends.interface import Fold, LocalLayout

# An entry's rank says how likely a later request is to read it.
_PASSED, _FALLBACK, _CHECKPOINT = range(3)
_EVICTED_AHEAD = 16  # A full pool frees one entry in this many, so that one sort serves many steps.
# Outside checkpoints, the latest states and rows serve a request that parts from a cached one near
# its end. Windows keep this many rows beside one window.
_RECENT_STATES, _RECENT_ROWS = 2, 640


class Pool:
    """Local rows or states. Each entry belongs to a row of the KV cache, which is its owner.

    `holders` and `is_cached` are the KV cache's arrays. Whoever holds an entry holds its owner.
    """

    def __init__(self, size: int, recent: int, holders: Ids, is_cached: Mask) -> None:
        self.size = self.available = size  # Entries that nobody holds are available.
        self._recent = min(recent, size // 4)
        self._owner_holders, self._owner_is_cached = holders, is_cached
        # This gives each owner's entry. It has one more element, so that NO_ROW has no entry.
        self.of = np.full(len(holders) + 1, NO_ROW, np.int32)
        self._owners = np.full(size, NO_ROW, np.int32)
        self._holders = np.zeros(size, np.int32)
        self._ranks = np.full(size, _PASSED, np.int8)
        self._last_used = np.zeros(size, np.int64)
        self._clock = 0

    def allocate(self, owners: Ids) -> Ids:
        """Hold new entries. The lowest free ones come first, so that little memory is touched."""
        count = len(owners)
        assert count <= self.available, "the scheduler asked for more than is available"
        if len(free := self._lowest_free(count)) < count:
            self._free(self._eviction_order()[0][: count - len(free) + self.size // _EVICTED_AHEAD])
            free = self._lowest_free(count)
        entries = free.astype(np.int32)
        self.of[owners], self._owners[entries] = entries, owners
        self.hold(entries)
        return entries

    def hold(self, entries: Ids) -> None:
        self.available -= int(np.count_nonzero(self.is_idle(entries)))
        self._holders[entries] += 1

    def release(self, entries: Ids) -> None:
        self._holders[entries] -= 1
        self.available += int(np.count_nonzero(self.is_idle(entries)))
        self._touch(entries)

    def is_idle(self, entries: Ids) -> Mask:
        is_idle: Mask = self._holders[entries] == 0
        return is_idle

    def keep(self, owners: Ids, rank: int) -> None:
        entries = self._entries_of(owners)
        self._ranks[entries] = np.maximum(self._ranks[entries], rank)
        self._touch(entries)

    def forget(self, owners: Ids) -> None:
        """Call this when rows of the KV cache are given to other tokens."""
        self._free(self._entries_of(owners))

    def trim(self, saves_memory: bool) -> None:
        """Free the entries whose owners are gone, and perhaps the old ones outside checkpoints."""
        idle = self._idle()
        owners = self._owners[idle]
        self._free(idle[(self._owner_holders[owners] == 0) & ~self._owner_is_cached[owners]])
        if saves_memory:
            order, old = self._eviction_order()
            self._free(order[:old])

    def _eviction_order(self) -> tuple[Ids, int]:
        """The idle entries, and how many at their start are neither recent nor in a checkpoint.

        After those come the fallbacks, the checkpoints of finished requests, the recent entries,
        and the checkpoints of unfinished ones. In each kind, the least recently used comes first.
        """
        idle = self._idle()
        idle = idle[self._last_used[idle].argsort()]
        passed, fallbacks, kept = (idle[self._ranks[idle] == rank] for rank in range(3))
        old, is_in_use = max(len(passed) - self._recent, 0), self._owner_holders[self._owners[kept]]
        order = [passed[:old], fallbacks, kept[is_in_use == 0], passed[old:], kept[is_in_use > 0]]
        return np.concatenate(order), old

    def _lowest_free(self, count: int) -> np.ndarray:
        end = 4096 + count
        while len(free := np.flatnonzero(self._owners[:end] == NO_ROW)) < count and end < self.size:
            end *= 4
        return free[:count]

    def _idle(self) -> Ids:
        return np.flatnonzero((self._holders == 0) & (self._owners != NO_ROW)).astype(np.int32)

    def _entries_of(self, owners: Ids) -> Ids:
        entries = self.of[owners]
        return np.extract(entries != NO_ROW, entries)

    def _free(self, entries: Ids) -> None:
        self.of[self._owners[entries]] = NO_ROW
        self._owners[entries], self._ranks[entries] = NO_ROW, _PASSED

    def _touch(self, entries: Ids) -> None:
        self._last_used[entries] = np.arange(self._clock, self._clock + len(entries))
        self._clock += len(entries)


class Held(NamedTuple):
    """Entries of the two pools, each held once."""

    rows: Ids = NO_IDS
    states: Ids = NO_IDS


class Tail(NamedTuple):
    """A sequence can go on after `end` tokens, with the local rows of those from `first` on.

    In a recurrent layer, the tokens before `first` are in a state, which the last of them owns.
    """

    first: int
    end: int


class LocalCache:
    """In these methods, `path` has the rows of a sequence's tokens in the KV cache."""

    def __init__(
        self, layout: LocalLayout, holders: Ids, is_cached: Mask, saves_memory: bool
    ) -> None:
        """With `saves_memory`, a pool is not filled with entries that are unlikely to be read."""
        self.layout, self.saves_memory = layout, saves_memory
        self.rows = Pool(layout.rows, layout.reach + _RECENT_ROWS, holders, is_cached)
        # Where memory is saved, the fallbacks take the place of recent states.
        self.states = Pool(layout.states, 0 if saves_memory else _RECENT_STATES, holders, is_cached)
        # The back end must run these in order before its next forward, which may reuse their rows.
        self.folds: list[Fold] = []
        self.is_trimmed = True

    def allocate(self, rows: Ids) -> Ids:
        """Hold local rows for tokens that have just been given `rows` of the KV cache."""
        self.rows.forget(rows)
        self.states.forget(rows)
        return self.rows.allocate(rows)

    def hold(self, held: Held) -> Held:
        self.rows.hold(held.rows)
        self.states.hold(held.states)
        return held

    def release(self, held: Held) -> None:
        self.rows.release(held.rows)
        self.states.release(held.states)
        self.is_trimmed = False

    def trim(self) -> None:
        self.rows.trim(self.saves_memory)
        self.states.trim(self.saves_memory)
        self.is_trimmed = True

    def last_tail(self, path: Ids, must_fit_pack: bool = False) -> Tail:
        """The last place in `path` whose tail is there. NO_ROW stands for a token of this pack."""
        layout = self.layout
        for start in (max(len(path) - layout.longest_tail - 1, 0), 0):
            rows, ends = path[start:], np.arange(start, len(path) + 1)
            is_cached = rows != NO_ROW
            firsts = np.maximum(ends - layout.reach, 0)
            if layout.states:
                firsts = _latest(self.states.of[rows] != NO_ROW, ends)[(firsts - start).clip(0)]
            is_lost = is_cached & (self.rows.of[rows] == NO_ROW)
            is_whole = firsts >= np.maximum(_latest(is_lost, ends), start)
            if must_fit_pack:
                counts = np.append(0, is_cached.cumsum())
                is_whole &= counts - counts[(firsts - start).clip(0)] <= layout.longest_tail
            if is_whole[-1]:
                break
        last = np.flatnonzero(is_whole)[-1]
        return Tail(int(firsts[last]), int(ends[last]))

    def entries(self, path: Ids, tail: Tail) -> Held:
        has_state = self.layout.states and tail.first
        states = self.states.of[path[tail.first - 1 : tail.first]] if has_state else NO_IDS
        return Held(self.rows.of[path[tail.first : tail.end]], states)

    def short_tail(self, path: Ids) -> Tail:
        """`last_tail`, with its rows folded into a new state if they are too many to hold."""
        return self._folded(path, self.last_tail(path), self.layout.held_tail)

    def checkpoint(self, path: Ids, is_fallback: bool = False) -> None:
        """Keep the tail at the end of `path` for longer, if it is there.

        A fallback is a guess at where a request may part. It is kept only while there is room.
        """
        layout, tail = self.layout, self.last_tail(path)
        rank = _FALLBACK if is_fallback else _CHECKPOINT
        if tail.end == len(path):
            first, _ = self._folded(path, tail, layout.held_tail + layout.interval)
            if layout.states:
                self.states.keep(path[max(first - 1, 0) : first], rank)
            else:
                first = max(first - layout.margin, 0)
            self.rows.keep(path[first:], rank)

    def _folded(self, path: Ids, tail: Tail, too_long: int) -> Tail:
        layout = self.layout
        if not layout.states or tail.end - tail.first < too_long:
            return tail
        first = tail.end - layout.reach - layout.margin
        rows, source = self.entries(path, Tail(tail.first, first))
        target = self.states.allocate(path[first - 1 : first])
        self.states.release(target)
        self.folds.append(Fold(source.item() if len(source) else NO_ROW, rows, target.item()))
        return Tail(first, tail.end)


def _latest(flags: Mask, ends: np.ndarray) -> np.ndarray:
    """For each of `ends`, the end of the last flagged token before it, or else 0."""
    return np.maximum.accumulate(np.append(0, np.where(flags, ends[1:], 0)))
