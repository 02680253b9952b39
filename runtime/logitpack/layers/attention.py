"""The projections around attention. The back end supplies the attention itself."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from logitpack.layers.architecture import Architecture, Layer, QueryGrowth
from logitpack.layers.basic import Linear, Norm
from logitpack.layers.sharding import Sharding, Weight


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
        """The rows of `x` whose outputs are needed from layer `index`."""

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Rotate, cache the keys and values, and attend. `query` has only the wanted rows."""

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        """Attend to the encoder's output."""


def join(key: Tensor, value: Tensor) -> Tensor:
    """Cache rows: [tokens, 2 * kv_heads * head_dim], the keys and then the values."""
    return torch.cat([key.flatten(1), value.flatten(1)], 1)


class _Projections(nn.Module):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__()
        self.index, self.layer = index, architecture.layers[index]
        self.head_dim = architecture.head_dim
        width, bias = architecture.width, "qkv" in architecture.biases
        self.query = Linear(sharding, width, "query", bias)
        self.key = Linear(sharding, width, "key", bias)
        self.value = Linear(sharding, width, "key", bias)
        self.output = Linear(sharding, "query", width, "output" in architecture.biases)

    def _heads(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if norm is not None:  # its size says whether it covers one head or all
            x = norm(x.unflatten(1, (-1, norm.weight.shape[0]))).flatten(1).to(x.dtype)
        return torch.unflatten(x, 1, (-1, self.head_dim))


class SelfAttention(_Projections):
    def __init__(self, architecture: Architecture, sharding: Sharding, index: int) -> None:
        super().__init__(architecture, sharding, index)
        # A layer that reuses the keys and values of an earlier one has that layer's index here.
        self.cache_index = index
        self.cache_row = CacheRow(2 * sharding.size("key"), sharding.dtype)
        sinks = Weight(("heads",), torch.float32)
        self.sinks = sharding.declare(sinks) if architecture.sinks else None
        self.query_norm = self.key_norm = None
        if architecture.qk_norm:
            per_head = architecture.qk_norm == "per_head"
            self.query_norm = Norm(architecture, sharding, self.head_dim if per_head else "query")
            self.key_norm = Norm(architecture, sharding, self.head_dim if per_head else "key")

    def forward(self, x: Tensor, view: View) -> Tensor:
        query = self._heads(self.query(view.wanted(self.index, x)), self.query_norm)
        if growth := self.layer.query_growth:
            query = (query * view.wanted(self.index, view.gains[growth])[:, None]).to(query.dtype)
        key, value = self._heads(self.key(x), self.key_norm), self._heads(self.value(x))
        mixed = view.attend(self.index, self.layer, query, key, value, self.sinks)
        outputs: Tensor = self.output(mixed)
        return outputs


class CrossAttention(_Projections):
    def keys_and_values(self, encoded: Tensor) -> Tensor:
        """The rows of the KV cache for the encoder's output."""
        return join(self.key(encoded), self.value(encoded))

    def forward(self, x: Tensor, view: View) -> Tensor:
        outputs: Tensor = self.output(
            view.cross_attend(self.index, self.layer, self._heads(self.query(x)))
        )
        return outputs
