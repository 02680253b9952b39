"""The sequences that are generating, and the batch that gives each of them one more token."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.interface import Keys
from logitpack.engine.kv_cache import KVCacheManager
from logitpack.engine.request import Request


class RunningSequence:
    def __init__(self, request: Request, rows: Ids, root: int) -> None:
        assert request.sampling
        self.request, self.params = request, request.sampling
        self.generated: list[int] = request.continuation.tolist()
        self.rows = rows  # The encoder's output comes first, and then each token that was fed.
        self.isolated, self._root = request.isolated, root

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

    def undo(self, cache: KVCacheManager) -> None:
        """Give back the row of a decode step that gave no token."""
        cache.release(self.rows[-1:])
        self.rows = self.rows[:-1]

    def close(self, cache: KVCacheManager) -> None:
        """Leave the decoded tokens in the prefix cache, where a chat's next turn finds them."""
        rows, prefilled = self.rows[self.request.encoder_length :], self.request.length
        fed = [int(self.request.prompt[-1]), *self.generated][len(self.request.continuation) :]
        parent = cache.prefix_of(rows.item(prefilled - 1)) if prefilled else self._root
        tokens = np.array(fed[: len(rows) - prefilled], np.int32)
        depths = np.arange(len(tokens), dtype=np.int32)
        cache.insert(parent, NO_IDS, tokens, depths, rows[prefilled:])
        cache.release(self.rows)


def attended_keys(sequences: Sequence[RunningSequence]) -> tuple[Keys, Keys]:
    """The cached keys and the encoder's keys for a step in which sequence i has slot i.

    A row that neighbouring sequences share is listed once. Any other shared row is listed again,
    which is slower but gives the same result.
    """
    if len(sequences) == 1 and not sequences[0].request.encoder_length:
        return Keys.spanning(sequences[0].rows, 0, 1), Keys()
    parts, previous, places, count = [], NO_IDS, NO_IDS, 0
    end_ids = np.empty(sum(len(sequence.rows) for sequence in sequences), np.int32)
    for slot, sequence in enumerate(sequences):
        rows, overlap = sequence.rows, min(len(previous), len(sequence.rows))
        shared = int(np.append(rows[:overlap] != previous[:overlap], True).argmax())
        own = np.arange(len(rows) - shared, dtype=np.int32)
        # Positions count from the end of the encoder's rows, so those are the negative ones.
        positions = own + (shared - sequence.request.encoder_length)
        parts.append(Keys(rows[shared:], np.full_like(own, slot), own, positions))
        places = np.append(places[:shared], own + count)  # These are this sequence's keys.
        end_ids[places] = slot + 1
        previous = rows
        count += len(own)
    keys = Keys.concatenate(parts)._replace(end_ids=end_ids[:count])
    encoded = keys.where(keys.cache_ids < 0)
    return keys.where(keys.cache_ids >= 0), encoded._replace(cache_ids=np.zeros_like(encoded.rows))
