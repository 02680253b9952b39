"""Attention under an explicit mask, and the masks of a pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from logitpack.layers.architecture import Layer
from logitpack.layers.basic import soft_cap, wide_matmul
from logitpack.layers.positions import Positions

# Finite, since -inf makes NaNs on the chip, yet far below real scores: pythia-70m's reach -168,000.
HIDDEN = -1e30


@dataclass(frozen=True)
class Sight:
    """Which of some keys each of some queries sees."""

    visible: Tensor  # [queries, keys]
    distances: Tensor | None = None  # query position minus key position
    bias: Tensor | None = None  # [heads, queries, keys]

    @classmethod
    def at(cls, visible: Tensor, distances: Tensor, positions: Positions) -> "Sight":
        return cls(visible, distances, positions.bias(distances))

    def within(self, window: int | None) -> Tensor:
        if window is None or self.distances is None:
            return self.visible
        return self.visible & (self.distances < window)


def sees_slots(query_slots: Tensor, key_slots: Tensor, key_end_ids: Tensor) -> Tensor:
    """A slot is seen from its own subtree, which is the slots from it up to its `end_ids`."""
    return (key_slots <= query_slots[:, None]) & (query_slots[:, None] < key_end_ids)


def attend(query: Tensor, parts: Sequence[tuple[Tensor, Sight]], layer: Layer) -> Tensor:
    """One softmax over several blocks of cache rows, which are never copied into one."""
    tokens, heads, head_dim = query.shape
    kv_heads = parts[0][0].shape[1] // (2 * head_dim)
    grouped = query.transpose(0, 1).reshape(kv_heads, -1, head_dim)  # [kv_heads, group * tokens, D]
    scores, values = [], []
    for rows, sight in parts:
        halves = rows.view(-1, 2, kv_heads, head_dim)
        values.append(halves[:, 1].transpose(0, 1))
        products = wide_matmul(grouped, halves[:, 0].permute(1, 2, 0)).view(heads, tokens, -1)
        products = soft_cap(products * layer.scale, layer.cap)
        products = products if sight.bias is None else products + sight.bias
        scores.append(torch.where(sight.within(layer.window), products, HIDDEN))

    peak = reduce(torch.maximum, [part.amax(-1, keepdim=True) for part in scores])
    weights = [torch.exp(part - peak) for part in scores]
    total = reduce(torch.add, [part.sum(-1, keepdim=True) for part in weights])
    sums = [
        wide_matmul(part.reshape(kv_heads, -1, part.shape[-1]), value)
        for part, value in zip(weights, values, strict=True)
    ]
    mixed = reduce(torch.add, sums).view(heads, tokens, head_dim) / total
    return mixed.to(query.dtype).transpose(0, 1).reshape(tokens, -1)
