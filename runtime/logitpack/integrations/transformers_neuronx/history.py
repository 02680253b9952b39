"""What `cache_ids` and `start_ids` say, as whole sequences.

transformers-neuronx keeps keys and values between calls. Here each call gives the engine the whole
sequence, and its prefix cache supplies the keys and values of the tokens that came before.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from logitpack.arguments import each_request
from logitpack.errors import InputError
from logitpack.integrations._adapting import id_batch, integers
from logitpack.integrations.transformers_neuronx.config import NeuronConfig


class Row(NamedTuple):
    slot: int  # which sequence of the cache
    cached: list[int]  # the token at each cache id, this call's included
    start: int  # the cache id of the first real token
    fed: int  # how many this call gave, without padding on the right

    @property
    def tokens(self) -> list[int]:
        return self.cached[self.start :]


@dataclass
class History:
    config: NeuronConfig

    def __post_init__(self) -> None:
        self._rows: dict[int, Row] = {}

    def read(self, input_ids: Any, cache_ids: Any, start_ids: Any) -> list[Row]:
        """The rows as they would be after this call. Nothing changes until `keep`."""
        ids = id_batch("input_ids", input_ids)
        batch, length = ids.shape
        places = torch.arange(length) if cache_ids is None else integers("cache_ids", cache_ids)
        if places.shape not in ((length,), (1, length), ids.shape):
            raise InputError(f"cache_ids must have shape [{length}] or [{batch}, {length}]")
        given = None if start_ids is None else integers("start_ids", start_ids).flatten().tolist()
        if given is not None and (len(given) != batch or min(given) < 0):
            raise InputError(f"start_ids must hold {batch} numbers of 0 or more, one for each row")

        slots, starts = list(range(batch)), given or [None] * batch
        if self.config.padding_side == "right":
            starts = [0] * batch
        if shared := self.config.continuous_batching:
            slots = given or slots
            if len(set(slots)) < batch or max(slots) >= shared.max_num_seqs:
                raise InputError(
                    "with continuous batching, start_ids must name a different sequence for each "
                    f"row, from 0 to {shared.max_num_seqs - 1}, not {slots}"
                )
        rows = zip(slots, ids.tolist(), places.expand_as(ids).tolist(), starts, strict=True)
        return each_request(lambda row: self._extended(*row), rows)

    def keep(self, rows: list[Row]) -> None:
        self._rows |= {row.slot: row for row in rows}

    def clear(self) -> None:
        self._rows.clear()

    def reorder(self, sources: Any) -> None:
        order = integers("reorder_ids", sources).flatten().tolist()
        if not self._rows.keys() >= set(order):
            raise InputError(f"reorder_ids must name rows that have been fed, not {order}")
        self.keep([self._rows[old]._replace(slot=new) for new, old in enumerate(order)])

    def _extended(self, slot: int, ids: list[int], places: list[int], start: int | None) -> Row:
        first = places[0]
        # On the right, the largest cache id marks the last real token.
        fed = places.index(max(places)) + 1 if self.config.padding_side == "right" else len(ids)
        if first < 0 or places[:fed] != list(range(first, first + fed)):
            raise InputError(f"its cache_ids must rise by one from 0 or more, not {places!r:.60}")
        before = self._rows.get(slot) if first else None
        cached = before.cached if before else []
        if first > len(cached):
            raise InputError(
                f"its cache_ids start at {first}, but only {len(cached)} tokens have been fed; "
                "feed those before it first"
            )
        if start is None:
            start = before.start if before else 0
        return Row(slot, cached[:first] + ids[:fed], start, fed)
