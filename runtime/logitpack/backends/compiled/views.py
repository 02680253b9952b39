"""The attention of one forward inside a graph, where masks are built by comparison.

It reads and writes a table of tensors, under the names that the device knows them by. `pack`,
`cached` and `encoded` are [4, keys]: the fields of `Keys`, but `pack` has ids in place of rows.
"""

import torch
from torch import Tensor

from logitpack.layers.architecture import Layer
from logitpack.layers.attention import join
from logitpack.layers.masking import AttentionMask, attend
from logitpack.layers.positions import Positions, rotate

Table = dict[str, Tensor]


class StaticView:
    """The KV cache is only read here. New keys and values leave as `fresh.N`, to be committed."""

    def __init__(self, table: Table, tables: Positions) -> None:
        self._table, pack = table, table["pack"]
        self._slots = torch.arange(pack.shape[1], dtype=torch.int32, device=pack.device)[:, None]
        self._angles = tables.angles_at(pack[3])
        self.gains = tables.gains_at(pack[3])
        self._masks: dict[str, AttentionMask] = {
            name: AttentionMask.at(
                self._visible(table[name]), pack[3][:, None] - table[name][3], tables
            )
            for name in ("pack", "cached")
            if name in table
        }
        if "encoded" in table:
            self._masks["encoded"] = AttentionMask(self._visible(table["encoded"]))

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return x

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if layer.rotary:
            query, key = (rotate(x, self._angles[layer.rotary]) for x in (query, key))
        fresh = self._table[f"fresh.{index}"] = join(key, value)
        cached = [self._gather(index, "cached")] if "cached" in self._masks else []
        return attend(query, [(fresh, self._masks["pack"]), *cached], layer, sinks)

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return attend(query, [self._gather(index, "encoded")], layer)

    def _gather(self, index: int, keys: str) -> tuple[Tensor, AttentionMask]:
        rows = self._table[f"cache.{index}"].index_select(0, self._table[keys][0])
        return rows, self._masks[keys]

    def _visible(self, keys: Tensor) -> Tensor:
        return (keys[1] <= self._slots) & (self._slots < keys[2])
