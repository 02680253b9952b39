"""Attention on the `torch` back end, whose shapes may vary.

It comes twice: in PyTorch, by blocks of queries, and through a C kernel.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitpack.arrays import Floats, Ids
from logitpack.backends.torch.kernels import Kernels, array, optional_array, store_array, window_of
from logitpack.layers.architecture import Layer
from logitpack.layers.attention import AttentionMask, CacheRow, SelfAttention, attend, to_cache_rows
from logitpack.layers.basic import MASK_VALUE
from logitpack.layers.positions import Positions, rotate
from logitpack.layers.transformer import Stack

_ATTENTION_BLOCK = {"cpu": 128, "cuda": 1024}
_FULL_BLOCKS_UP_TO = 16384  # Past this position, blocks narrow so that their scores do not grow.


@dataclass(frozen=True)
class Visibility:
    """In depth-first order, the queries that see a key are always consecutive."""

    queries: Ids  # [2, queries]: slot (ascending) and position
    keys: Ids  # [4, keys]: row in the store, first and end slots that see it, and position
    positions: Positions | None  # for biases; None where positions play no part


class Attention(Protocol):
    """`angles` rotate the tensor that they come with, and `store` is [rows, keys then values]."""

    def __call__(
        self,
        query: Tensor,
        angles: Tensor | None,
        store: Tensor,
        layer: Layer,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def store(
        self, key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None: ...


class BlockedAttention:
    """A block of queries reads only the keys that it sees, which are found once for all layers.

    With `use_sdpa`, PyTorch's fused attention takes the place of `attend` where it can.
    """

    def __init__(self, visibility: Visibility, device: torch.device, use_sdpa: bool) -> None:
        self._visibility, self._device, self._use_sdpa = visibility, device, use_sdpa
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
            # SDPA has no sinks and no cap, and would round a bias to the queries' type.
            rounds_bias = mask.bias is not None and query.dtype != torch.float32
            if self._use_sdpa and sinks is None and layer.cap is None and not rounds_bias:
                outputs[queries] = _sdpa(query[queries], seen, mask, layer.scale)
            else:
                outputs[queries] = attend(query[queries], [(seen, mask)], layer, sinks)
        return outputs

    @staticmethod
    def store(
        key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None:
        key = key if angles is None else rotate(key, angles)
        store.index_copy_(0, rows.long(), to_cache_rows(key, value))

    def _cut(self, window: int | None) -> list[tuple[slice, Tensor, AttentionMask]]:
        queries, keys = self._visibility.queries, self._visibility.keys
        size, blocks = _block_size(self._device, int(queries[1].max(initial=0))), []
        for block in (slice(start, start + size) for start in range(0, queries.shape[1], size)):
            slots, positions = queries[:, block]
            seen = (keys[1] <= slots[-1]) & (keys[2] > slots[0])
            if window is not None:
                seen &= abs(keys[3] - keys[3].clip(positions.min(), positions.max())) < window
            rows, first, end, key_positions = self._tensor(keys[:, seen])
            slot, position = self._tensor(queries[:, block, None])
            visible, distances = (first <= slot) & (slot < end), position - key_positions
            visible = visible if window is None else visible & (distances.abs() < window)
            tables = self._visibility.positions
            bias = None if tables is None else tables.bias(distances)
            blocks.append((block, rows, AttentionMask(visible, bias=bias)))
        return blocks

    def _tensor(self, array: Ids) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


def cpu_cache_rows(stack: Stack, dtype: torch.dtype) -> dict[int, CacheRow]:
    """The kernels keep keys and values in `dtype`, and gated DeltaNet's rows in float32."""
    rows = {}
    for index, (width, _) in stack.cache_rows.items():
        has_keys = isinstance(stack.layers[index].attention, SelfAttention)
        rows[index] = CacheRow(width, dtype if has_keys else torch.float32)
    return rows


def working_bytes(device: torch.device, heads: int, tokens: int, length: int) -> int:
    """For a pack at the end of a sequence: three float32 copies of a block's scores, and masks."""
    return (3 * 4 * heads * _block_size(device, length) + 2 * tokens) * length


def _block_size(device: torch.device, position: int) -> int:
    return max(
        _ATTENTION_BLOCK[device.type] * _FULL_BLOCKS_UP_TO // max(position, _FULL_BLOCKS_UP_TO), 1
    )


def _sdpa(query: Tensor, rows: Tensor, mask: AttentionMask, scale: float) -> Tensor:
    key, value = rows.view(1, len(rows), 2, -1, query.shape[2]).permute(2, 0, 3, 1, 4)
    attn_mask = mask.visible
    if mask.bias is not None:
        attn_mask = mask.bias.where(mask.visible, MASK_VALUE)[None]
    mixed = functional.scaled_dot_product_attention(
        query.transpose(0, 1)[None], key, value, attn_mask, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1).flatten(1)


class NativeAttention:
    def __init__(self, kernels: Kernels, visibility: Visibility) -> None:
        self._kernels = kernels
        self._queries, self._keys = map(np.ascontiguousarray, (visibility.queries, visibility.keys))
        self._bias = bias_by_distance(visibility.positions, self._keys[3])

    def __call__(
        self,
        query: Tensor,
        angles: Tensor | None,
        store: Tensor,
        layer: Layer,
        sinks: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, head_dim = query.shape
        mixed = query.new_empty(tokens, heads * head_dim)
        self._kernels.attend(
            array(query),
            optional_array(angles),
            store_array(store),
            self._queries,
            self._keys,
            self._bias,
            optional_array(sinks),
            mixed.numpy(),
            window_of(layer),
            layer.scale,
            layer.cap or 0.0,
            torch.get_num_threads(),
        )
        return mixed

    def store(
        self, key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None:
        places, threads = rows.contiguous().numpy(), torch.get_num_threads()
        self._kernels.store(
            array(key), array(value), optional_array(angles), store_array(store), places, threads
        )


def bias_by_distance(positions: Positions | None, key_positions: Ids) -> Floats | None:
    """[heads, 2 * reach + 1], where the reach is the last position. Each query is also a key."""
    if positions is None or (positions.slopes is None and positions.weight is None):
        return None
    reach = int(key_positions.max())
    bias = positions.bias(torch.arange(-reach, reach + 1, dtype=torch.int32, device="cpu")[None])
    return None if bias is None else array(bias[:, 0])
