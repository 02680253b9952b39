"""Attention under an explicit mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from logitpack.layers.architecture import Layer
from logitpack.layers.basic import soft_cap, wide_matmul
from logitpack.layers.positions import Positions

# The score of a masked key. It is finite, since -inf makes NaNs on the chip. It is also far below
# real scores, which reach -168,000 in pythia-70m.
MASK_VALUE = -1e30


@dataclass(frozen=True)
class AttentionMask:
    """Which keys each query may attend to."""

    visible: Tensor  # [queries, keys]
    distances: Tensor | None = None  # query position minus key position
    bias: Tensor | None = None  # [heads, queries, keys]

    @classmethod
    def at(cls, visible: Tensor, distances: Tensor, positions: Positions) -> "AttentionMask":
        return cls(visible, distances, positions.bias(distances))

    def within(self, window: int | None) -> Tensor:
        if window is None or self.distances is None:
            return self.visible
        return self.visible & (self.distances < window)


def attend(
    query: Tensor,
    parts: Sequence[tuple[Tensor, AttentionMask]],
    layer: Layer,
    sinks: Tensor | None = None,
) -> Tensor:
    """One softmax over several blocks of cache rows, which are never copied into one."""
    tokens, heads, head_dim = query.shape
    kv_heads = parts[0][0].shape[1] // (2 * head_dim)
    grouped = query.transpose(0, 1).reshape(kv_heads, -1, head_dim)  # [kv_heads, group * tokens, D]
    scores, values = [], []
    for rows, mask in parts:
        halves = rows.view(-1, 2, kv_heads, head_dim)
        values.append(halves[:, 1].transpose(0, 1))
        products = wide_matmul(grouped, halves[:, 0].permute(1, 2, 0)).view(heads, tokens, -1)
        products = soft_cap(products * layer.scale, layer.cap)
        products = products if mask.bias is None else products + mask.bias
        scores.append(torch.where(mask.within(layer.window), products, MASK_VALUE))

    if sinks is not None:  # A sink is one more score for each head, and has no value.
        scores.append(sinks[:, None, None])

    peak = reduce(torch.maximum, [part.amax(-1, keepdim=True) for part in scores])
    weights = [torch.exp(part - peak) for part in scores]
    total = reduce(torch.add, [part.sum(-1, keepdim=True) for part in weights])
    sums = [
        wide_matmul(part.reshape(kv_heads, -1, part.shape[-1]), value)
        for part, value in zip(weights[: len(values)], values, strict=True)
    ]
    mixed = reduce(torch.add, sums).view(heads, tokens, head_dim) / total
    return mixed.to(query.dtype).transpose(0, 1).reshape(tokens, -1)
