"""One forward: its tokens, and the rows of the KV cache that they attend to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from logitpack.arrays import NO_IDS, Floats, Ids

Phase = Literal["prefill", "decode", "encoder"]


class Bucket(NamedTuple):
    """A shape that a forward may have."""

    tokens: int
    cache_rows: int  # the most rows from earlier forwards that the tokens can attend to


class Keys(NamedTuple):
    """Attention keys. A slot is a token's index in its batch.

    Key i is seen from the slots from `start_ids[i]` up to, but not including, `end_ids[i]`.
    """

    rows: Ids = NO_IDS  # in the KV cache
    start_ids: Ids = NO_IDS
    end_ids: Ids = NO_IDS
    cache_ids: Ids = NO_IDS  # the position in its own sequence

    @classmethod
    def spanning(cls, rows: Ids, start: int, end: int) -> Self:
        """The keys of one sequence, all seen from the same slots."""
        positions = np.arange(len(rows), dtype=np.int32)
        return cls(rows, np.full_like(rows, start), np.full_like(rows, end), positions)

    def where(self, mask: np.ndarray) -> Self:
        return type(self)(*(field[mask] for field in self))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        fields = zip(cls(), *parts, strict=True)
        return cls._make(np.concatenate(each, dtype=np.int32) for each in fields)


@dataclass(frozen=True)
class Batch:
    """Prefill, decode and an encoder differ only in which keys each token sees."""

    phase: Phase
    bucket: Bucket
    input_ids: Ids  # [slots], without padding
    own: Keys  # the keys of these tokens, and the rows that the forward writes them to
    cached: Keys  # the keys that earlier forwards wrote
    encoded: Keys  # the encoder's output, for cross-attention
    wanted: Ids  # the slots whose outputs will be read, ascending
    hidden_layers: tuple[int, ...] = ()  # the inner layers whose inputs will be read
    input_embeds: Floats | None = None  # [slots, width], which take the embedding's place
