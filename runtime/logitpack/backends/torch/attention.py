"""Attention in blocks of queries, each over only the keys that some query in it sees."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Ids
from logitpack.backends.torch.known import is_known_attention
from logitpack.layers.architecture import Layer
from logitpack.layers.attention import AttentionMask, attend, join
from logitpack.layers.basic import MASK_VALUE
from logitpack.layers.positions import Positions, rotate

_BLOCK = {"cpu": 128, "cuda": 1024}
_FULL_BLOCKS_UP_TO = 16384  # Past this position, blocks narrow so that their scores do not grow.


@dataclass(frozen=True)
class Visibility:
    """In depth-first order, the queries that see a key are always consecutive."""

    queries: Ids  # [2, queries]: slot (ascending) and position
    keys: Ids  # [4, keys]: row in the store, first and end slots that see it, and position
    positions: Positions | None  # for biases; None where positions play no part


class BlockedAttention:
    """Finds each block's keys once, for all the layers of a forward."""

    def __init__(self, visibility: Visibility, device: torch.device) -> None:
        self._visibility, self._device = visibility, device
        self._blocks: dict[int | None, list[tuple[slice, Tensor, AttentionMask]]] = {}  # by window

    def __call__(
        self,
        query: Tensor,
        angles: Tensor | None,
        store: Tensor,
        layer: Layer,
        sinks: Tensor | None = None,
    ) -> Tensor:
        query = query if angles is None else rotate(query, angles)
        if layer.window not in self._blocks:
            self._blocks[layer.window] = self._cut(layer.window)
        outputs = query.new_empty(len(query), query.shape[1] * query.shape[2])
        for queries, rows, mask in self._blocks[layer.window]:
            seen = store.index_select(0, rows)
            outputs[queries] = _attend(query[queries], seen, mask, layer, sinks)
        return outputs

    @staticmethod
    def store(
        key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None:
        store.index_copy_(
            0, rows.long(), join(key if angles is None else rotate(key, angles), value)
        )

    def _cut(self, window: int | None) -> list[tuple[slice, Tensor, AttentionMask]]:
        queries, keys = self._visibility.queries, self._visibility.keys
        size, blocks = _block_size(self._device, int(queries[1].max(initial=0))), []
        for block in (slice(start, start + size) for start in range(0, queries.shape[1], size)):
            slots, positions = queries[:, block]
            seen = (keys[1] <= slots[-1]) & (keys[2] > slots[0])
            if window is not None:
                seen &= keys[3] > positions.min() - window
            rows, first, end, key_positions = self._tensor(keys[:, seen])
            slot, position = self._tensor(queries[:, block, None])
            visible, distances = (first <= slot) & (slot < end), position - key_positions
            visible = visible if window is None else visible & (distances < window)
            tables = self._visibility.positions
            bias = None if tables is None else tables.bias(distances)
            blocks.append((block, rows, AttentionMask(visible, bias=bias)))
        return blocks

    def _tensor(self, array: Ids) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


def working_bytes(device: torch.device, heads: int, tokens: int, length: int) -> int:
    """For a pack at the end of a sequence: three float32 copies of a block's scores, and masks."""
    return (3 * 4 * heads * _block_size(device, length) + 2 * tokens) * length


def _block_size(device: torch.device, position: int) -> int:
    return max(_BLOCK[device.type] * _FULL_BLOCKS_UP_TO // max(position, _FULL_BLOCKS_UP_TO), 1)


def _attend(
    query: Tensor, rows: Tensor, mask: AttentionMask, layer: Layer, sinks: Tensor | None
) -> Tensor:
    rounds_bias = mask.bias is not None and query.dtype != torch.float32
    if rounds_bias or sinks is not None or not is_known_attention(layer, {"scale", "window"}):
        return attend(query, [(rows, mask)], layer, sinks)
    key, value = rows.view(1, len(rows), 2, -1, query.shape[2]).permute(2, 0, 3, 1, 4)
    attn_mask = (
        mask.visible if mask.bias is None else mask.bias.where(mask.visible, MASK_VALUE)[None]
    )
    mixed = functional.scaled_dot_product_attention(
        query.transpose(0, 1)[None], key, value, attn_mask, scale=layer.scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1)
