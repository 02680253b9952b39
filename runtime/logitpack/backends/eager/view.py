"""What the tokens of one forward see, when shapes are free to vary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.eager.attention import Visibility
from logitpack.backends.eager.operations import Operations
from logitpack.layers.architecture import Layer
from logitpack.layers.transformer import Stack
from logitpack.scheduling.plan import Ids


class EagerView:
    """Layer i keeps its keys and values in `stores[i]`. The last computes only `wanted` slots."""

    def __init__(
        self,
        operations: Operations,
        stack: Stack,
        tokens: Ids,  # [2, slots]: position, and row in the store
        keys: Ids,  # as in `Visibility`
        stores: Sequence[Tensor],
        wanted: Ids | None = None,
        memory: Sequence[Tensor] = (),
        memory_spans: Ids | None = None,
    ) -> None:
        self._stores, self._memory = stores, memory
        positions, self._rows = torch.from_numpy(tokens).to(operations.device)
        self._angles = stack.positions.angles_at(positions)
        queries = np.stack([np.arange(tokens.shape[1], dtype=np.int32), tokens[0]])
        asking = [queries] if wanted is None else [queries, queries[:, wanted]]
        self._last = None if wanted is None else len(stack.layers) - 1
        self._wanted = torch.from_numpy(asking[-1][0].copy()).to(operations.device)
        self._own = [operations.attention(Visibility(q, keys, stack.positions)) for q in asking]
        if memory_spans is not None:
            rows = np.arange(memory_spans.shape[1], dtype=np.int32)
            encoded = np.stack([rows, *memory_spans, rows])
            self._cross = [operations.attention(Visibility(q, encoded, None)) for q in asking]

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return x.index_select(0, self._wanted) if index == self._last else x

    def attend(self, index: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attention, store = self._own[index == self._last], self._stores[index]
        angles = self._angles[layer.rotary] if layer.rotary else None
        attention.store(key, value, angles, store, self._rows)
        return attention(
            query, None if angles is None else self.wanted(index, angles), store, layer
        )

    def recall(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return self._cross[index == self._last](query, None, self._memory[index], layer)
