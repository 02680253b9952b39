"""What the tokens of one forward see, inside a graph. Masks are built there, by comparison.

Views read and write a table of tensors, under the names that the device knows them by.
"""

import torch
from torch import Tensor

from logitpack.layers.architecture import Layer
from logitpack.layers.attention import join
from logitpack.layers.masking import Sight, attend, sees_slots
from logitpack.layers.positions import Positions, rotate

Table = dict[str, Tensor]


class StaticView:
    """Row 1 of every kind of `pack` holds positions."""

    def __init__(self, table: Table, tables: Positions, cache_rows: int) -> None:
        self.table, self.tables, self.cache_rows = table, tables, cache_rows
        self.pack = table["pack"]
        self.slots, self.positions = self._count(self.pack.shape[1]), self.pack[1]
        self.angles = tables.angles_at(self.positions)
        self.sights = self.look()
        if "memory_spans" in table:
            self.memory_sight = Sight(self._within(table["memory_spans"]))

    def look(self) -> list[Sight]:
        """One sight for each block of rows that `rows` gives."""
        raise NotImplementedError

    def rows(self, index: int, fresh: Tensor) -> list[Tensor]:
        """Keep layer `index`'s new keys and values, and return all that it attends to."""
        raise NotImplementedError

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return x

    def attend(self, index: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.rotary:
            query, key = (rotate(x, self.angles[layer.rotary]) for x in (query, key))
        rows = self.rows(index, join(key, value))
        return attend(query, list(zip(rows, self.sights, strict=True)), layer)

    def recall(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return attend(query, [(self.table[f"memory.{index}"], self.memory_sight)], layer)

    def _sight(self, visible: Tensor, key_positions: Tensor) -> Sight:
        return Sight.at(visible, self.positions[:, None] - key_positions, self.tables)

    def _within(self, spans: Tensor) -> Tensor:
        return (spans[0] <= self.slots[:, None]) & (self.slots[:, None] < spans[1])

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.pack.device)


class ContextView(StaticView):
    """A pack sees its own slots and a part of the path cache."""

    def look(self) -> list[Sight]:
        own = self._sight(sees_slots(self.slots, self.slots, self.pack[3]), self.positions)
        if not self.cache_rows:
            return [own]
        cached = self._count(self.cache_rows)
        return [own, self._sight(cached < self.pack[2][:, None], cached)]

    def rows(self, index: int, fresh: Tensor) -> list[Tensor]:
        self.table[f"fresh.{index}"] = fresh
        return (
            [fresh, self.table[f"cache.{index}"][: self.cache_rows]] if self.cache_rows else [fresh]
        )


class StepView(StaticView):
    """Each sequence adds one row to the pool, and sees its own rows there."""

    def look(self) -> list[Sight]:
        spans = self.table["pool_spans"]
        return [self._sight(self._within(spans), spans[2])]

    def rows(self, index: int, fresh: Tensor) -> list[Tensor]:
        pool = self.table[f"pool.{index}"] = put_rows(
            self.table[f"pool.{index}"], self.pack[2], fresh
        )
        return [pool[: self.cache_rows]]


class EncoderView(StaticView):
    """Each slot sees the whole of its own input."""

    def look(self) -> list[Sight]:
        return [self._sight(self._within(self.pack[2:]), self.positions)]

    def rows(self, index: int, fresh: Tensor) -> list[Tensor]:
        return [fresh]


def put_rows(cache: Tensor, rows: Tensor, fresh: Tensor) -> Tensor:
    return cache.index_copy(0, rows.long(), fresh)
