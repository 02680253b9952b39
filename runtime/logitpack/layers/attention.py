"""Attention, and gated DeltaNet, which takes its place in some layers.

The modules hold the projections. What lies between them depends on the KV cache and the masks, so
a back end supplies it as a `View`, which may build on `attend`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.layers.architecture import Architecture, Layer, QueryGrowth
from logitpack.layers.basic import MASK_VALUE, Linear, Norm, Replaceable, soft_cap, wide_matmul
from logitpack.layers.delta_rule import LEAST_LOG_DECAY, DeltaInputs, row_sizes, state_size
from logitpack.layers.sharding import Sharding, Weight

_LARGEST_DELTA_HEAD = 1024  # The kernel has room for no more: see kernels/cpu/kernels.h.


class CacheRow(NamedTuple):
    """What a layer keeps in the KV cache for each token, on one rank."""

    width: int
    dtype: torch.dtype


class View(Protocol):
    """The masks and the KV cache of one forward, as its layers use them.

    Queries are [tokens, heads, head_dim], and results [tokens, heads * head_dim].
    """

    gains: dict[QueryGrowth, Tensor]  # From `Positions.gains_at`, for all the tokens.

    def wanted(self, index: int, x: Tensor) -> Tensor:
        """The rows of `x` whose outputs are needed from layer `index`.

        `x` has a row for every token, or only those rows already.
        """

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Rotate, cache the keys and values, and attend. `query` has only the wanted rows.

        `key` and `value` are None if the layer reads those of its `kv_source`.
        """

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        """Attend to the encoder's output."""

    def delta_rule(self, index: int, inputs: DeltaInputs) -> Tensor:
        """Run gated DeltaNet's convolution and recurrence on all the tokens, and cache them."""

    def top_experts(self, index: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k best of a router's logits for each token, best first, and their experts."""


def to_cache_rows(key: Tensor, value: Tensor) -> Tensor:
    """[tokens, 2 * kv_heads * head_dim]: the keys and then the values."""
    return torch.cat([key.flatten(1), value.flatten(1)], 1)


@dataclass(frozen=True)
class AttentionMask:
    """Which keys each query may attend to."""

    visible: Tensor  # [queries, keys], or [segments, 1, queries, keys] for several at once
    distances: Tensor | None = None  # query position minus key position
    bias: Tensor | None = None  # [heads, queries, keys]
    _by_window: dict[int | None, Tensor] = field(default_factory=dict, init=False)

    def apply(self, scores: Tensor, window: int | None) -> Tensor:
        """Bias and mask `scores` in one pass. Layers with the same window share all other work."""
        if window not in self._by_window:
            mask = self.visible
            if window is not None and self.distances is not None:
                mask = mask & (self.distances < window)
            biased = mask if self.bias is None else torch.where(mask, self.bias, MASK_VALUE)
            self._by_window[window] = biased
        mask = self._by_window[window]
        if mask.ndim == 4:  # The heads of each segment come in turn.
            return self._masked(scores.unflatten(0, (len(mask), -1)), mask).flatten(0, 1)
        return self._masked(scores, mask)

    def _masked(self, scores: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask, scores, MASK_VALUE) if self.bias is None else scores + mask


class KeysAndValues(NamedTuple):
    """Rows of the KV cache, laid out for attention's two products."""

    keys: Tensor  # [kv_heads, head_dim, rows]
    values: Tensor  # [kv_heads, rows, head_dim]

    @classmethod
    def of(cls, rows: Tensor, head_dim: int) -> Self:
        keys, values = rows.view(len(rows), 2, -1, head_dim).unbind(1)
        return cls(keys.permute(1, 2, 0), values.transpose(0, 1))


class RunningSoftmax:
    """Attention that takes its keys in steps, and keeps only a few sums for each query between.

    The sums are relative to the highest score so far, and are scaled down when a higher one comes.
    While all of a query's keys are masked they count equally, and its first real score scales them
    to zero. A NaN outlasts any scaling.
    """

    def __init__(self, query: Tensor, layer: Layer, sinks: Tensor | None = None) -> None:
        self._shape, self._dtype = query.shape, query.dtype
        self._layer, self._sinks = layer, sinks
        # Scaling the scores instead would be far more work.
        scaled = query if layer.scale == 1 else query * layer.scale
        self._query = scaled.transpose(0, 1)
        # These are the highest score, the weights' total and the weighted sum of the values. Each
        # is [heads, tokens, any].
        self._state: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, parts: Sequence[tuple[KeysAndValues, AttentionMask]]) -> None:
        """One step, over several blocks of cache rows, which are never copied into one."""
        (tokens, heads, head_dim), layer = self._shape, self._layer
        kv_heads = len(parts[0][0].keys)
        if self._state is None:  # It becomes [kv_heads, heads in a group * tokens, head_dim].
            self._query = self._query.reshape(kv_heads, -1, head_dim)
        scores, values = [], []
        for rows, mask in parts:
            values.append(rows.values)
            products = wide_matmul(self._query, rows.keys).view(heads, tokens, -1)
            scores.append(mask.apply(soft_cap(products, layer.cap), layer.window))

        if self._state is None and self._sinks is not None:
            # A sink is one more score for each head, and has no value.
            scores.append(self._sinks[:, None, None])

        peak = reduce(torch.maximum, [part.amax(-1, keepdim=True) for part in scores])
        if self._state is not None:
            peak = torch.maximum(self._state[0], peak)
        weights = [torch.exp(part - peak) for part in scores]
        total = reduce(torch.add, [part.sum(-1, keepdim=True) for part in weights])
        sums = [
            wide_matmul(part.reshape(kv_heads, -1, part.shape[-1]), value)
            for part, value in zip(weights[: len(values)], values, strict=True)
        ]
        mixed = reduce(torch.add, sums).view(heads, tokens, head_dim)
        if self._state is not None:
            old_peak, old_total, old_mixed = self._state
            scale = torch.exp(old_peak - peak)
            total, mixed = old_total * scale + total, old_mixed * scale + mixed
        self._state = peak, total, mixed

    def magnitude(self) -> Tensor:
        """A number that is never negative, and that is known only once the last step is done."""
        assert self._state is not None
        _, total, mixed = self._state
        return total.view(-1)[0] + mixed.view(-1)[0].abs()

    def result(self) -> Tensor:
        assert self._state is not None
        _, total, mixed = self._state
        return (mixed / total).to(self._dtype).transpose(0, 1).reshape(self._shape[0], -1)


def attend(
    query: Tensor,
    parts: Sequence[tuple[Tensor, AttentionMask]],
    layer: Layer,
    sinks: Tensor | None = None,
) -> Tensor:
    """A single softmax over all of `parts`."""
    softmax = RunningSoftmax(query, layer, sinks)
    softmax.add([(KeysAndValues.of(rows, query.shape[2]), mask) for rows, mask in parts])
    return softmax.result()


class _Projections(Replaceable):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__()
        self.index, self.layer = index, architecture.layers[index]
        self.heads, self.head_dim = sharding.size("heads"), architecture.head_dim
        width, bias = architecture.width, "qkv" in architecture.biases
        self.query = Linear(sharding, width, "query", bias)
        has_keys = self.layer.kv_source is None
        has_values = has_keys and not self.layer.keys_as_values
        self.key = Linear(sharding, width, "key", bias) if has_keys else None
        self.value = Linear(sharding, width, "key", bias) if has_values else None
        self.output = Linear(sharding, "query", width, "output" in architecture.biases)
        # It stands in for `rotate` and `attend`, with their scale, window, cap, sinks and biases.
        self.kernel = "attention"

    def _heads(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if norm is not None:  # Its size says whether it covers one head or all of them.
            x = norm(x.unflatten(1, (-1, norm.weight.shape[0]))).flatten(1).to(x.dtype)
        return torch.unflatten(x, 1, (-1, self.head_dim))


class SelfAttention(_Projections):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__(architecture, sharding, index)
        # A layer that reuses the keys and values of an earlier one has that layer's index here.
        self.cache_index = index if self.layer.kv_source is None else self.layer.kv_source
        self.cache_row = CacheRow(2 * sharding.size("key"), sharding.dtype)
        sinks = Weight(("heads",), torch.float32)
        self.sinks = sharding.declare(sinks) if architecture.sinks else None
        self.gate = None
        if architecture.attention_gate:
            self.gate = Linear(sharding, architecture.width, "query", "qkv" in architecture.biases)
        self.query_norm = self.key_norm = None
        if architecture.qk_norm:
            per_head = architecture.qk_norm == "per_head"
            self.query_norm = Norm(architecture, sharding, self.head_dim if per_head else "query")
            if self.key is not None:
                self.key_norm = Norm(architecture, sharding, self.head_dim if per_head else "key")
        self.value_norm_eps = architecture.norm_eps if architecture.value_norm else None

    def forward(self, x: Tensor, view: View) -> Tensor:
        query = self._heads(self.query(view.wanted(self.index, x)), self.query_norm)
        if growth := self.layer.query_growth:
            query = (query * view.wanted(self.index, view.gains[growth])[:, None]).to(query.dtype)
        key, value = self._keys_and_values(x)
        mixed = view.attend(self.index, self.layer, query, key, value, self.sinks)
        if self.gate is not None:
            mixed = mixed * torch.sigmoid(self.gate(view.wanted(self.index, x)))
        outputs: Tensor = self.output(mixed)
        return outputs

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if self.key is None:
            return None, None
        key = self.key(x)
        value = self._heads(key if self.value is None else self.value(x))
        if self.value_norm_eps is not None:
            normed = functional.rms_norm(value.float(), [self.head_dim], eps=self.value_norm_eps)
            value = normed.to(value.dtype)
        return self._heads(key, self.key_norm), value


class CrossAttention(_Projections):
    def keys_and_values(self, encoded: Tensor) -> Tensor:
        """The rows of the KV cache for the encoder's output."""
        assert self.key
        assert self.value
        return to_cache_rows(self.key(encoded), self.value(encoded))

    def forward(self, x: Tensor, view: View) -> Tensor:
        query = self._heads(self.query(x))
        outputs: Tensor = self.output(view.cross_attend(self.index, self.layer, query))
        return outputs


class GatedDeltaNet(Replaceable):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__()
        whole, width = architecture.delta_net, architecture.width
        assert whole
        self.index = self.cache_index = index
        self.shape = replace(
            whole,
            key_heads=sharding.size("delta_key_heads"),
            value_heads=sharding.size("delta_value_heads"),
        )
        self.cache_row = CacheRow(sum(row_sizes(self.shape)), sharding.dtype)
        self.query_key_value = Linear(sharding, width, "delta_channels")
        taps = sharding.declare(Weight(("delta_channels", 1, whole.taps), torch.float32))
        self.convolution = nn.ParameterDict({"weight": taps})
        self.strength = Linear(sharding, width, "delta_value_heads")
        self.time_step = Linear(sharding, width, "delta_value_heads")
        self.dt_bias = sharding.declare(Weight(("delta_value_heads",), torch.float32))
        self.A_log = sharding.declare(Weight(("delta_value_heads",), torch.float32))
        self.gate = Linear(sharding, width, "delta_value")
        self.norm = Norm(architecture, sharding, whole.value_dim)
        self.output = Linear(sharding, "delta_value", width)
        if max(whole.key_dim, whole.value_dim) <= _LARGEST_DELTA_HEAD:
            self.kernel = "delta_rule"  # It stands in for the convolution and the recurrence.

    def working_bytes(self, tokens: int, keys: int, states: int) -> int:
        """Two copies of the weights of `keys` cached keys and of the states, and the keys' rows."""
        weights = 2 * self.shape.value_heads * tokens * (tokens + keys)
        rows = keys * self.cache_row.width * self.cache_row.dtype.itemsize
        return 2 * 4 * (weights + states * state_size(self.shape)) + rows

    def forward(self, x: Tensor, view: View) -> Tensor:
        time_step = functional.softplus(self.time_step(x).float() + self.dt_bias)
        inputs = DeltaInputs(
            self.shape,
            self.query_key_value(x),
            self.convolution["weight"][:, 0],
            torch.sigmoid(self.strength(x).float()),
            (-torch.exp(self.A_log) * time_step).clamp(min=LEAST_LOG_DECAY),
        )
        mixed = view.wanted(self.index, view.delta_rule(self.index, inputs))
        normed = self.norm(mixed.unflatten(1, (-1, self.shape.value_dim))).flatten(1)
        gate = functional.silu(self.gate(view.wanted(self.index, x)).float())
        outputs: Tensor = self.output(normed * gate)
        return outputs
