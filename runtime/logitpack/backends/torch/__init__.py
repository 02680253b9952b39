"""The `torch` back end: the model's modules, run directly on a CPU or GPU with padding left out."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.backends.config import EngineConfig, position_tables
from logitpack.backends.interface import Batch, Keys, Layout, ShardSummaries, nonfinite_per_row
from logitpack.backends.torch.attention import Visibility
from logitpack.backends.torch.delta_rule import DeltaRule
from logitpack.backends.torch.operations import Operations
from logitpack.layers.architecture import Layer
from logitpack.layers.delta_rule import DeltaInputs
from logitpack.layers.quantization import NamedWeights
from logitpack.layers.transformer import Stack

# The attention of one forward on the `torch` back end, whose shapes are free to vary.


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


# Runs batches through the model's modules on a CPU or GPU.
#
# No weight requires a gradient, so nothing here needs `torch.no_grad`, which Ctrl-C could leave on.


class EagerBackend:
    compilations, static_shapes, max_top_k, sampling_candidates = 0, False, sys.maxsize, 0
    failure = None

    def __init__(self, operations: Operations, layout: Layout) -> None:
        self._operations, self._model = operations, operations.model
        self.vocab_size = self._model.architecture.vocab
        self._device = device = operations.device
        self.description = (
            f"CPU, {operations.name}"
            if device.type == "cpu"
            else torch.cuda.get_device_name(device)
        )
        self._cache = self._allocate(self._model.decoder, layout.cache_rows)
        # The wanted slots of the last forward, and their hidden states by layer.
        self._wanted, self._states = NO_IDS, dict[int | None, Tensor]()
        self._written = NO_IDS  # the rows of the KV cache that it wrote

    def load(self, weights: NamedWeights) -> None:
        self._operations.load(weights)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        pass

    def grown(self, config: EngineConfig) -> Self:
        rows = min(map(len, self._cache))
        try:
            self._operations.load(position_tables(config.model()))
            self._resize_cache(config.layout.cache_rows)
        except torch.OutOfMemoryError:
            self._resize_cache(rows)
            raise
        return self

    def forward(self, batch: Batch) -> None:
        model, self._wanted, self._states = self._model, batch.wanted, {}
        stack, cache, self._written = model.decoder, self._cache, batch.own.rows
        if batch.phase == "decode" and (last := self._operations.decode(batch, cache)) is not None:
            self._states[None] = last
            return
        if batch.phase == "encoder" and model.encoder:
            # An encoder's own keys and values are needed only within each layer.
            stack, slots = model.encoder, np.arange(len(batch.input_ids), dtype=np.int32)
            cache = self._allocate(stack, len(slots))[:1] * len(stack.layers)
            batch = replace(batch, own=batch.own._replace(rows=slots))
        with self._operations.without_autocast():
            self._states[None] = last = stack.final(self._layers(stack, batch, cache))
            if stack is model.encoder:
                for block, layer_cache in zip(model.decoder.layers, self._cache, strict=True):
                    assert block.cross
                    layer_cache[self._tensor(self._written)] = block.cross.keys_and_values(last)

    def count_nonfinite(self, finite_slots: Ids) -> Iterator[np.ndarray]:
        rows = self._tensor(self._written)
        for index in reversed(self._model.decoder.cache_rows):
            yield nonfinite_per_row(self._cache[index].index_select(0, rows))

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        return self._select(slots, layer).cpu().numpy()

    def logits(self, slots: Ids) -> Floats:
        with self._operations.without_autocast():
            logits: Tensor = self._model.head(self._select(slots))
        return logits.cpu().numpy()

    def summarise(
        self, slots: Ids, top_k: int, rows: Ids, targets: Ids, entropy: bool
    ) -> ShardSummaries:
        """The logits are made a tile at a time, and never held whole."""
        (height, width), hidden = self._operations.tile, self._select(slots)
        if len(slots) <= height:  # Few rows can take more columns at a time.
            width *= height // len(slots)
            return self._operations.summarise_tiles(hidden, width, top_k, rows, targets)
        parts, start = [], 0
        for part in hidden.tensor_split(-(-len(slots) // height)):
            own = slice(*rows.searchsorted([start, start + len(part)]))
            wanted = rows[own] - start, targets[own]
            parts.append(self._operations.summarise_tiles(part, width, top_k, *wanted))
            start += len(part)
        return ShardSummaries.concatenate(parts)

    def close(self) -> None:
        self._states, self._cache = {}, []
        del self._operations, self._model

    def _layers(self, stack: Stack, batch: Batch, cache: list[Tensor]) -> Tensor:
        """Layers are fused where they can be, up to those that compute only the wanted slots."""
        model, ids = self._model, self._tensor(batch.input_ids)
        if batch.input_embeds is None:
            hidden: Tensor = model.embedding(ids, self._tensor(batch.own.cache_ids))
        else:
            hidden = self._tensor(batch.input_embeds)
        inputs = model.layer_embedding(ids, hidden) if model.layer_embedding else None
        depth, index, view = len(stack.layers), 0, None
        is_pruned = batch.phase == "prefill" and len(batch.wanted) < len(hidden)
        fusible = max(stack.cache_rows) if is_pruned else depth
        while index < depth:
            if index in batch.hidden_layers:
                is_selected = len(hidden) == len(batch.wanted)
                self._states[index] = hidden if is_selected else hidden[self._tensor(batch.wanted)]
            start, stop = index, min([fusible, *(i for i in batch.hidden_layers if i > index)])
            if stack is self._model.decoder:
                index, hidden = self._operations.run_fused(start, stop, hidden, batch, cache)
            if index == start:
                view = view or EagerView(self._operations, stack, batch, cache)
                hidden = stack.layers[index](hidden, view, inputs and inputs[index])
                index += 1
        return hidden

    def _allocate(self, stack: Stack, rows: int) -> list[Tensor]:
        """The KV cache of each layer. A row is written before it is read, so none is cleared."""
        tensors = {
            index: torch.empty(rows, width, dtype=dtype, device=self._device)
            for index, (width, dtype) in stack.cache_rows.items()
        }
        return [tensors[index] for index in stack.cache_indices]

    def _resize_cache(self, rows: int) -> None:
        """One layer is replaced at a time, so that two whole caches are never held."""
        self._operations.release_cache()
        stack = self._model.decoder
        for index, (width, dtype) in stack.cache_rows.items():
            if len(self._cache[index]) != rows:
                new = torch.empty(rows, width, dtype=dtype, device=self._device)
                layers = zip(stack.cache_indices, self._cache, strict=True)
                self._cache = [new if source == index else old for source, old in layers]
        torch.cuda.empty_cache()

    def _select(self, slots: Ids, layer: int | None = None) -> Tensor:
        states = self._states[layer]
        if len(slots) == len(self._wanted):
            return states
        return states[self._tensor(self._wanted.searchsorted(slots))]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
