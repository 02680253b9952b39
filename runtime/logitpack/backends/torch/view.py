"""The attention of one forward on the `torch` back end, whose shapes are free to vary."""

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.batch import Batch, Keys
from logitpack.backends.torch.attention import Visibility
from logitpack.backends.torch.delta_rule import DeltaRule
from logitpack.backends.torch.operations import Operations
from logitpack.layers.architecture import Layer
from logitpack.layers.delta_rule import DeltaInputs
from logitpack.layers.transformer import Stack


class EagerView:
    """Layer i has its keys and values in `cache[i]`.

    From the last layer that writes to the cache on, prefill computes only the wanted slots.
    """

    def __init__(
        self, operations: Operations, stack: Stack, batch: Batch, cache: list[Tensor]
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(operations.device)

        tables = stack.positions
        self._cache, self._rows = cache, tensor(batch.own.rows)
        self._angles = tables.angles_at(tensor(batch.own.cache_ids))
        self.gains = tables.gains_at(tensor(batch.own.cache_ids))
        self._wanted = tensor(batch.wanted)
        self._operations, self._batch = operations, batch
        self._delta_rule: DeltaRule | None = None  # The first DeltaNet layer makes it.
        queries = np.stack([np.arange(len(batch.input_ids), dtype=np.int32), batch.own.cache_ids])
        is_pruned = batch.phase == "prefill"
        self._last = max(stack.cache_rows) if is_pruned else len(cache)
        # These lists hold the attention for all slots, and then that for the wanted ones.
        asking = [queries, queries[:, batch.wanted]] if is_pruned else [queries]
        keys = np.stack(Keys.concatenate([batch.cached, batch.own]))
        self._self = [operations.attention(Visibility(each, keys, tables)) for each in asking]
        if len(batch.encoded.rows):
            encoded = np.stack(batch.encoded)
            self._cross = [operations.attention(Visibility(q, encoded, None)) for q in asking]

    def wanted(self, index: int, x: Tensor) -> Tensor:
        return self.select(x) if index >= self._last else x

    def select(self, x: Tensor) -> Tensor:
        """The wanted slots' rows, from the rows of all slots or of the wanted ones."""
        return x if len(x) == len(self._wanted) else x.index_select(0, self._wanted)

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        attention, cache = self._self[index >= self._last], self._cache[index]
        angles = self._angles[layer.rotary] if layer.rotary else None
        if key is not None and value is not None:
            attention.store(key, value, angles, cache, self._rows)
        query_angles = None if angles is None else self.wanted(index, angles)
        return attention(query, query_angles, cache, layer, sinks)

    def delta_rule(self, index: int, inputs: DeltaInputs) -> Tensor:
        if self._delta_rule is None:
            self._delta_rule = self._operations.delta_rule(self._batch, inputs.shape)
        return self._delta_rule(inputs, self._cache[index])

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        return self._cross[index >= self._last](query, None, self._cache[index], layer)

    def top_experts(self, index: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return logits.topk(k)
