"""Attention under an explicit mask."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    _by_window: dict[int | None, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def at(cls, visible: Tensor, distances: Tensor, positions: Positions) -> "AttentionMask":
        return cls(visible, distances, positions.bias(distances))

    def apply(self, scores: Tensor, window: int | None) -> Tensor:
        """Bias and mask `scores` in one pass. Layers with the same window share all other work."""
        if window not in self._by_window:
            mask = self.visible
            if window is not None and self.distances is not None:
                mask = mask & (self.distances < window)
            biased = mask if self.bias is None else torch.where(mask, self.bias, MASK_VALUE)
            self._by_window[window] = biased
        mask = self._by_window[window]
        return torch.where(mask, scores, MASK_VALUE) if self.bias is None else scores + mask


def attend(
    query: Tensor,
    parts: Sequence[tuple[Tensor, AttentionMask]],
    layer: Layer,
    sinks: Tensor | None = None,
) -> Tensor:
    """One softmax over several blocks of cache rows, which are never copied into one."""
    tokens, heads, head_dim = query.shape
    kv_heads = parts[0][0].shape[1] // (2 * head_dim)
    scaled = query if layer.scale == 1 else query * layer.scale  # Scores would be far more work.
    # [kv_heads, heads in a group * tokens, head_dim]
    grouped = scaled.transpose(0, 1).reshape(kv_heads, -1, head_dim)
    scores, values = [], []
    for rows, mask in parts:
        halves = rows.view(-1, 2, kv_heads, head_dim)
        values.append(halves[:, 1].transpose(0, 1))
        products = wide_matmul(grouped, halves[:, 0].permute(1, 2, 0)).view(heads, tokens, -1)
        scores.append(mask.apply(soft_cap(products, layer.cap), layer.window))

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
