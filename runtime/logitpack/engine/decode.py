"""The sequences that are generating, and the batch that gives each of them one more token."""

from array import array
from dataclasses import replace

import numpy as np

from logitpack.arrays import NO_IDS, NO_ROW, Ids
from logitpack.backends.interface import Keys, LocalKeys
from logitpack.engine.kv_cache import KVCacheManager
from logitpack.engine.local_cache import LocalCache, Tail
from logitpack.engine.request import Request

_STEPS_AHEAD = 256  # The keys of a batch are laid out for this many steps at a time.


class RunningSequence:
    def __init__(self, request: Request, rows: Ids, root: int, cache: KVCacheManager) -> None:
        assert request.sampling
        self.request, self.params = request, request.sampling
        self.generated: list[int] = request.continuation.tolist()
        # The encoder's output comes first, and then each token that was fed.
        self.rows = array("i", cache.hold(rows).tobytes())
        self.isolated, self._root = request.isolated, root
        # In the local layers, it holds the rows from this position on, and the state before them.
        self.first_local, self.state = 0, NO_ROW
        if cache.local:
            self._hold_tail(cache.local, rows)

    @property
    def last_token(self) -> int:
        """The token that the next step feeds. The first step feeds the last of the prompt."""
        return self.generated[-1] if self.generated else int(self.request.prompt[-1])

    @property
    def is_finished(self) -> bool:
        params = self.params
        return len(self.generated) == params.max_new_tokens or params.is_eos(self.last_token)

    def resumable(self) -> Request:
        """A request that goes on from where this sequence is now."""
        generated = np.array(self.generated, np.int32)
        return replace(self.request, continuation=generated, isolated=self.isolated)

    def shorten_tail(self, local: LocalCache) -> None:
        """Let go of the local rows that it no longer reads, if it has as many as it may hold."""
        if len(self.rows) - self.first_local >= local.layout.held_tail:
            path = np.array(self.rows, np.int32)
            held = local.entries(path, Tail(self.first_local, len(path)))
            self._hold_tail(local, path)
            local.release(held)

    def undo(self, cache: KVCacheManager) -> None:
        """Give back the row of a decode step that gave no token."""
        row = np.array([self.rows.pop()], np.int32)
        if cache.local:
            cache.local.rows.release(cache.local.rows.of[row])
        cache.release(row)

    def close(self, cache: KVCacheManager) -> None:
        """Leave the decoded tokens in the prefix cache, where a chat's next turn finds them."""
        held = np.array(self.rows, np.int32)
        rows, prefilled = held[self.request.encoder_length :], self.request.length
        fed = [int(self.request.prompt[-1]), *self.generated][len(self.request.continuation) :]
        parent = cache.prefix_of(rows.item(prefilled - 1)) if prefilled else self._root
        tokens = np.array(fed[: len(rows) - prefilled], np.int32)
        depths = np.arange(len(tokens), dtype=np.int32)
        cache.insert(parent, NO_IDS, tokens, depths, rows[prefilled:])
        if local := cache.local:
            local.checkpoint(held)
            local.release(local.entries(held, Tail(self.first_local, len(held))))
        cache.release(held)

    def _hold_tail(self, local: LocalCache, path: Ids) -> None:
        tail = local.short_tail(path)
        assert tail.end == len(path)
        states = local.hold(local.entries(path, tail)).states
        self.first_local, self.state = tail.first, states.item() if len(states) else NO_ROW


class DecodeBatch:
    """The keys that some sequences attend to, for as many steps as they decode together.

    A row that neighbouring sequences share is listed once. Any other shared row is listed again,
    which is slower but gives the same result. A step only adds a key to each sequence's own.
    """

    def __init__(self, chosen: list[RunningSequence]) -> None:
        self.chosen = chosen
        # Sequence i has slot i. In this order, the sequences that share rows are neighbours.
        self.sequences = sorted(chosen, key=lambda sequence: sequence.rows.tobytes())
        self.slots = np.arange(len(chosen), dtype=np.int32)
        self._end_ids, self._steps = self.slots + 1, 0
        # For each sequence, [4, keys]: the fields of the keys that the one before it lacks, and of
        # those that the next steps will add. `_counts` says how many there are at the first step.
        self._keys: list[Ids] = []
        self._counts: list[int] = []
        encoded: list[Ids] = []
        rows = [np.array(each.rows, np.int32) for each in self.sequences]
        shared = [0, *map(_common_prefix, rows, rows[1:])]
        ends = NO_IDS  # For each row of the later sequence, the slot after the last that sees it.
        for slot in reversed(range(len(chosen))):
            own, first, inherited = rows[slot], shared[slot], ends
            ends = np.full(len(own) + _STEPS_AHEAD, slot + 1, np.int32)
            ends[: len(inherited)] = inherited
            keys = np.empty((4, len(ends) - first), np.int32)
            keys[0, : len(own) - first], keys[1], keys[2] = own[first:], slot, ends[first:]
            # Positions count from the end of the encoder's rows, which all have position 0.
            encoder_length = self.sequences[slot].request.encoder_length
            keys[3] = np.arange(first - encoder_length, len(ends) - encoder_length)
            count = max(encoder_length - first, 0)
            keys[3, :count] = 0
            encoded.insert(0, keys[:, :count])
            self._keys.insert(0, keys[:, count:])
            self._counts.insert(0, len(own) - first - count)
            ends = ends[:first]
        self.encoded = Keys(*np.concatenate(encoded, 1))

    @property
    def is_used_up(self) -> bool:
        return self._steps == _STEPS_AHEAD

    @property
    def cached_count(self) -> int:
        return sum(self._counts) + self._steps * len(self._counts)

    def advance(self, rows: Ids) -> tuple[Keys, Keys]:
        """Give each sequence its next row. The result is the step's own and cached keys."""
        parts, positions = [], []
        members = zip(self.sequences, self._keys, self._counts, rows.tolist(), strict=True)
        for sequence, keys, first_count, row in members:
            count = first_count + self._steps
            parts.append(keys[:, :count])
            positions.append(keys.item(3, count))
            keys[0, count] = row
            sequence.rows.append(row)
        self._steps += 1
        cached = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        own = Keys(rows, self.slots, self._end_ids, np.array(positions, np.int32))
        return own, Keys(cached[0], cached[1], cached[2], cached[3])

    def local_keys(self, local: LocalCache, own: Keys, cached: Keys) -> LocalKeys:
        """Give each sequence its next local row. `own` and `cached` come from `advance`."""
        starts = [(each.state, each.first_local) for each in self.sequences]
        states, firsts = np.array(starts, np.int32).T.copy()
        # At [i, j], this is the first position that any of the slots from i to j reads.
        later = np.where(self.slots >= self.slots[:, None], firsts, firsts.max())
        least = np.minimum.accumulate(later, 1)
        read = cached.where(cached.cache_ids >= least[cached.start_ids, cached.end_ids - 1])
        read = read._replace(rows=local.rows.of[read.rows])
        return LocalKeys(local.allocate(own.rows), read, states, firsts)


def _common_prefix(a: Ids, b: Ids) -> int:
    shortest = min(len(a), len(b))
    return int(np.append(a[:shortest] != b[:shortest], True).argmax())
