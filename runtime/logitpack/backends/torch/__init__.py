"""The `torch` back end: the model's modules, run directly on a CPU or GPU with padding left out.

No weight requires a gradient, so nothing here needs `torch.no_grad`, which Ctrl-C could leave on.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.backends.config import EngineConfig, position_tables
from logitpack.backends.interface import (
    Batch,
    Fold,
    Keys,
    Layout,
    ShardSummaries,
    nonfinite_per_row,
)
from logitpack.backends.torch.attention import Attention, Visibility
from logitpack.backends.torch.cache import Cache
from logitpack.backends.torch.delta_rule import DeltaRule
from logitpack.backends.torch.operations import Operations
from logitpack.layers import delta_rule
from logitpack.layers.architecture import Layer
from logitpack.layers.basic import Kernel, span_means
from logitpack.layers.delta_rule import DeltaInputs
from logitpack.layers.quantization import NamedWeights
from logitpack.layers.transformer import Stack

_LEAST_ROWS = 96  # Each tile of whole rows reads all of the head's weights.
_FOLD_ROWS = {"cpu": 128, "cuda": 4096}  # A fold copies this many rows at a time.


class _EagerView:
    """The `View` of one forward.

    From the last layer that writes to the cache on, prefill computes only the wanted slots.
    """

    def __init__(self, operations: Operations, stack: Stack, batch: Batch, cache: Cache) -> None:
        self._operations, self._stack, self._batch, self._cache = operations, stack, batch, cache
        local_rows = batch.local.rows if batch.local else NO_IDS
        self._rows, self._local_rows, self._wanted, positions = (
            torch.from_numpy(each).to(operations.device)
            for each in (batch.own.rows, local_rows, batch.wanted, batch.own.cache_ids)
        )
        self._angles = stack.positions.angles_at(positions)
        self.gains = stack.positions.gains_at(positions)
        self._first_pruned = max(stack.cache_rows) if batch.phase == "prefill" else len(cache.rows)
        # The first layer that needs one of these makes it, and the later ones share it.
        self._attentions: dict[tuple[bool, bool, bool, Kernel | None], Attention] = {}
        self._delta_rules: dict[Kernel | None, DeltaRule] = {}

    def wanted(self, index: int, x: Tensor) -> Tensor:
        if index < self._first_pruned or len(x) == len(self._wanted):
            return x
        return x.index_select(0, self._wanted)

    def attend(
        self,
        index: int,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        attention = self._attention(index, self._stack.layers[index].attention.kernel)
        cache = self._cache.rows[index]
        angles = self._angles[layer.rotary] if layer.rotary else None
        if key is not None and value is not None:
            rows = self._local_rows if index in self._cache.local else self._rows
            attention.store(key, value, angles, cache, rows)
        query_angles = None if angles is None else self.wanted(index, angles)
        return attention(query, query_angles, cache, layer, sinks)

    def delta_rule(self, index: int, inputs: DeltaInputs) -> Tensor:
        kernel = self._stack.layers[index].attention.kernel
        if kernel not in self._delta_rules:
            self._delta_rules[kernel] = self._operations.delta_rule(
                self._cache.batch_in(index, self._batch), inputs.shape, kernel
            )
        return self._delta_rules[kernel](inputs, self._cache.rows[index], self._cache.states[index])

    def cross_attend(self, index: int, layer: Layer, query: Tensor) -> Tensor:
        cross = self._stack.layers[index].cross
        assert cross
        attention = self._attention(index, cross.kernel, is_cross=True)
        return attention(query, None, self._cache.rows[index], layer)

    def top_experts(self, index: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return logits.topk(k)

    def _attention(self, index: int, kernel: Kernel | None, is_cross: bool = False) -> Attention:
        is_pruned = index >= self._first_pruned
        kind = is_cross, is_pruned, index in self._cache.local, kernel
        if kind not in self._attentions:
            batch = self._cache.batch_in(index, self._batch)
            queries = np.stack(
                [np.arange(len(batch.input_ids), dtype=np.int32), batch.own.cache_ids]
            )
            if is_pruned:
                queries = queries[:, batch.wanted]
            if is_cross:
                visibility = Visibility(queries, np.stack(batch.encoded), None)
            else:
                keys = np.stack(Keys.concatenate([batch.cached, batch.own]))
                visibility = Visibility(queries, keys, self._stack.positions)
            self._attentions[kind] = self._operations.attention(visibility, kernel)
        return self._attentions[kind]


class EagerBackend:
    compilations = padding = 0
    static_shapes = False
    max_top_k = sys.maxsize
    sampling_candidates = 0
    failure = None

    def __init__(self, operations: Operations, layout: Layout) -> None:
        self._operations, self._model = operations, operations.model
        self.vocab_size = self._model.architecture.vocab
        self._device = device = operations.device
        if device.type == "cpu":
            self.description = f"CPU, {operations.name}"
        else:
            self.description = torch.cuda.get_device_name(device)
        self._layout, self._cache = layout, operations.empty_cache(self._model.decoder)
        self._cache.resize(layout)
        # The last forward left these: its wanted slots, their hidden states by layer, and the rows
        # that it wrote in the KV cache and in the local layers.
        self._wanted = NO_IDS
        self._states: dict[int | None, Tensor] = {}
        self._written = self._written_locally = NO_IDS

    def load(self, weights: NamedWeights) -> None:
        self._operations.load(weights)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        pass

    def grown(self, config: EngineConfig) -> Self:
        try:
            self._operations.load(position_tables(config.model()))
            self._resize_cache(config.layout)
        except torch.OutOfMemoryError:
            self._resize_cache(self._layout)
            raise
        return self

    def forward(self, batch: Batch) -> None:
        self._wanted, self._states, self._written = batch.wanted, {}, batch.own.rows
        self._written_locally = batch.local.rows if batch.local else NO_IDS
        model, stack, cache = self._model, self._model.decoder, self._cache
        if batch.phase == "decode" and (last := self._operations.decode(batch, cache)) is not None:
            self._states[None] = last
            return
        if batch.phase == "encoder" and model.encoder:
            stack, slots = model.encoder, np.arange(len(batch.input_ids), dtype=np.int32)
            cache = self._operations.empty_cache(stack)
            cache.share(len(slots))
            batch = replace(batch, own=batch.own._replace(rows=slots))
        with self._operations.without_autocast():
            self._states[None] = last = stack.final(self._layers(stack, batch, cache))
            if stack is model.encoder:
                for block, layer_cache in zip(model.decoder.layers, self._cache.rows, strict=True):
                    assert block.cross
                    rows = block.cross.keys_and_values(last)
                    layer_cache[self._tensor(self._written)] = rows.to(layer_cache.dtype)

    def fold(self, fold: Fold) -> None:
        rows, (source, _, target) = self._tensor(fold.rows), fold
        with self._operations.without_autocast():
            for index, states in self._cache.states.items():
                net, tokens = self._model.decoder.delta_nets[index], self._cache.rows[index]
                state = states[source, None]
                for some in rows.split(_FOLD_ROWS[self._device.type]):
                    state = delta_rule.fold(net.shape, state, tokens[some])
                states[target] = state[0]

    def count_nonfinite(self, finite_slots: Ids) -> Iterator[np.ndarray]:
        for index in reversed(self._model.decoder.cache_rows):
            rows = self._written_locally if index in self._cache.local else self._written
            yield nonfinite_per_row(self._cache.rows[index].index_select(0, self._tensor(rows)))

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        return self._select(slots, layer).cpu().numpy()

    def mean_states(self, firsts: Ids, lasts: Ids) -> Floats:
        spans = self._tensor(self._wanted.searchsorted([firsts, lasts]))
        with self._operations.without_autocast():
            return span_means(self._states[None], *spans).cpu().numpy()

    def logits(self, slots: Ids) -> Floats:
        with self._operations.without_autocast():
            logits: Tensor = self._model.head(self._model.head_transform(self._select(slots)))
        return logits.cpu().numpy()

    def summarise(
        self,
        slots: Ids,
        top_k: int,
        rows: Ids,
        targets: Ids,
        entropy: bool,
        temperature: float = 1.0,
        ranks: bool = False,
    ) -> ShardSummaries:
        """The logits are made a tile at a time, and never held whole."""
        height, width = self._operations.tile
        if ranks:  # A target is compared with its whole row.
            height, width = max(height * width // self.vocab_size, _LEAST_ROWS), self.vocab_size
        with self._operations.without_autocast():
            hidden = self._model.head_transform(self._select(slots))
        summarise = partial(
            self._operations.summarise_tiles, top_k=top_k, temperature=temperature, ranks=ranks
        )
        if len(slots) <= height:  # Few rows can take more columns at a time.
            return summarise(hidden, width * (height // len(slots)), rows, targets)
        parts, start = [], 0
        for part in hidden.tensor_split(-(-len(slots) // height)):
            own = slice(*rows.searchsorted([start, start + len(part)]))
            parts.append(summarise(part, width, rows[own] - start, targets[own]))
            start += len(part)
        return ShardSummaries.concatenate(parts)

    def close(self) -> None:
        self._states = {}
        self._operations.release_cache()
        del self._operations, self._model, self._cache

    def _layers(self, stack: Stack, batch: Batch, cache: Cache) -> Tensor:
        """Layers are fused where they can be, up to those that compute only the wanted slots."""
        model, ids = self._model, self._tensor(batch.input_ids)
        if batch.input_embeds is None:
            others = batch.position_and_type_ids
            rows = batch.own.cache_ids[None] if others is None else others
            hidden: Tensor = model.embedding(ids, *self._tensor(rows))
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
                view = view or _EagerView(self._operations, stack, batch, cache)
                hidden = stack.layers[index](hidden, view, inputs[index] if inputs else None)
                index += 1
        return hidden

    def _resize_cache(self, layout: Layout) -> None:
        self._operations.release_cache()
        self._cache.resize(layout)
        self._layout = layout
        torch.cuda.empty_cache()

    def _select(self, slots: Ids, layer: int | None = None) -> Tensor:
        states = self._states[layer]
        if len(slots) == len(self._wanted):
            return states
        return states[self._tensor(self._wanted.searchsorted(slots))]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
