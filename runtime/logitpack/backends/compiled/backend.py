"""Runs batches through compiled graphs. Only ids go to the device, and only results come back."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch

from logitpack.arrays import Floats, Ids
from logitpack.backends.backend import Layout, ShardSummaries
from logitpack.backends.batch import Batch, Bucket, Phase
from logitpack.backends.compiled.graphs import TARGETS, TOP_KS, Graphs
from logitpack.backends.device import Device
from logitpack.errors import Error
from logitpack.layers.quantization import NamedWeights, dense, untied
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Summary
from logitpack_compiler.graph import Graph

_log = logging.getLogger("logitpack.compiler")


class CompiledBackend:
    static_shapes, max_top_k = True, TOP_KS[-1]

    def __init__(self, model: Transformer, layout: Layout, device: Device) -> None:
        self._model, self._layout, self._device = model, layout, device
        self._graphs = graphs = Graphs(model, layout)
        # Each forward asks for these, and describing a graph takes longer than launching it.
        self._select_graph = cache(graphs.select)
        self._logits_graph, self._reduce_graph = cache(graphs.logits), cache(graphs.reduce)
        self._forward_graphs: dict[tuple[Phase, Bucket, int | None], list[Graph]] = {}
        self._prepared, self._has_cache = set[str](), False
        self._ranks = range(layout.tp_degree)
        # The last forward's size, the size of its head, and the inner hidden states read from it.
        self._tokens, self._head_rows, self._states = 0, 0, dict[int, Floats]()

    @property
    def description(self) -> str:
        return self._device.description

    @property
    def compilations(self) -> int:
        return self._device.compilations

    def load(self, weights: NamedWeights) -> None:
        for name, whole in untied(weights):
            weight = self._model.weights[name]
            shards = self._model.sharding.shards(weight, dense(whole, weight.dtype))
            self._device.write(name, (shard.contiguous() for shard in shards))

    def prepare(self, decode: bool, everything: bool = False) -> None:
        if not everything:
            self._prepare(self._graphs.first_needed(decode))
            return
        try:
            self._prepare(self._graphs.all(decode))
        except Error as error:
            _log.warning("%s; calls that do not need that graph will still work", error)

    def forward(self, batch: Batch) -> None:
        (size, cache_rows), count = batch.bucket, len(batch.input_ids)
        zero_row = self._layout.cache_rows
        # A padding slot repeats the first token, sees only itself, and is seen from nowhere else.
        pack = np.zeros((4, size), np.int32)
        pack[:3] = [[batch.input_ids[0]], [0], [1]]
        pack[1:3] += np.arange(size, dtype=np.int32)
        pack[:, :count] = batch.input_ids, *batch.own[1:]
        self._write("pack", pack, size)
        self._write("rows", batch.own.rows, size, zero_row + 1)
        if cache_rows:
            self._write("cached", np.stack(batch.cached), cache_rows, [zero_row, 0, 0, 0])
        if len(batch.encoded.rows):
            encoded = np.stack(batch.encoded)
            self._write("encoded", encoded, self._layout.encoder_tokens, [zero_row, 0, 0, 0])
        graphs = self._graphs
        self._head_rows = graphs.step_rows if batch.phase == "decode" else graphs.pack_rows
        self._tokens, self._states = size, {}
        for layers_done, graph in enumerate(self._graphs_of(batch)):
            self._run(graph)
            if layers_done in batch.hidden_layers:
                self._states[layers_done] = self._device.read("hidden", 0).numpy()

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        if layer is not None:
            return self._states[layer][slots]
        chunks = (self._device.read("selected", 0)[: len(slots[c])] for c in self._select(slots))
        return torch.cat(list(chunks)).numpy()

    def logits(self, slots: Ids) -> Floats:
        logits = np.empty((len(slots), self._model.architecture.vocab), np.float32)
        for chunk in self._select(slots):
            self._run(self._logits_graph(self._head_rows))
            shards = torch.from_numpy(logits[chunk]).split(self._model.sharding.size("vocab"), 1)
            for rank, shard in enumerate(shards):
                shard.copy_(self._device.read("logits", rank)[: len(shard), : shard.shape[1]])
        return logits

    def summarise(self, slots: Ids, top_k: int, rows: Ids, targets: Ids) -> ShardSummaries:
        # A slot with more targets than the head takes is given to it several times, as entries.
        counts = np.bincount(rows, minlength=len(slots))
        repeats = np.maximum(1, -(-counts // TARGETS))
        first_entries = np.cumsum(repeats) - repeats
        extra, columns = np.divmod(np.arange(len(rows)) - rows.searchsorted(rows), TARGETS)
        entries, size = first_entries[rows] + extra, self._model.sharding.size("vocab")
        table = np.zeros((repeats.sum(), TARGETS), np.int32)
        table[entries, columns] = targets % size

        level = next(each for each in TOP_KS if each >= top_k)
        graph, chunks = self._reduce_graph(self._head_rows, level), []
        for chunk in self._select(slots.repeat(repeats)):
            self._write("targets", table[chunk], self._head_rows, axis=0)
            self._run(graph)
            chunks.append([self._read_all(port.name) for port in graph.outputs])
        *summary, found = (np.concatenate(each, 1) for each in zip(*chunks, strict=True))  # by rank
        by_slot = [torch.from_numpy(each.take(first_entries, 1)) for each in summary]
        shards = [Summary(*own) for own in zip(*by_slot, strict=True)]
        return ShardSummaries.of(shards, size, found[targets // size, entries, columns])

    def close(self) -> None:
        self._device.close()

    def _prepare(self, graphs: Sequence[Graph]) -> None:
        if missing := [graph for graph in graphs if graph.name not in self._prepared]:
            self._device.prepare(missing)
            if not self._has_cache:  # Padding reads a row that must not hold a NaN.
                for port in self._graphs.cache():
                    self._device.zero(port)
                self._has_cache = True
            self._prepared.update(graph.name for graph in missing)

    def _run(self, graph: Graph) -> None:
        """A graph is compiled when it is first needed."""
        self._prepare([graph])
        self._device.run(graph.name)

    def _graphs_of(self, batch: Batch) -> list[Graph]:
        """Inner hidden states need a graph for each layer, which is compiled when first needed."""
        split = 1 if batch.hidden_layers else self._layout.layers_per_graph
        key = batch.phase, batch.bucket, split
        if key not in self._forward_graphs:
            graphs = self._graphs.forward(*key)
            self._prepare(graphs)  # together, so that they can be compiled in parallel
            self._forward_graphs[key] = graphs
        return self._forward_graphs[key]

    def _select(self, slots: Ids) -> Iterator[slice]:
        """Bring `slots` before the head, as many at a time as it takes."""
        for start in range(0, len(slots), self._head_rows):
            chunk = slice(start, start + self._head_rows)
            self._write("slots", slots[chunk], self._head_rows)
            self._run(self._select_graph(self._tokens, self._head_rows))
            yield chunk

    def _read_all(self, name: str) -> np.ndarray:
        return np.array([self._device.read(name, rank).numpy() for rank in self._ranks])

    def _write(
        self, name: str, values: Ids, size: int, padding: int | Sequence[int] = 0, axis: int = -1
    ) -> None:
        """Give every rank `values`, padded along `axis`. A list has a padding for each row."""
        padded = np.empty((*values.shape[:axis], size, *values.shape[axis:][1:]), np.int32)
        padded.T[...] = padding
        padded[tuple(map(slice, values.shape))] = values
        self._device.write(name, [torch.from_numpy(padded)] * len(self._ranks))
