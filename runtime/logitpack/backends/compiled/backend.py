"""Runs packs through precompiled graphs. Only ids go to the device, and only results come back."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.backend import Layout
from logitpack.backends.compiled.graphs import TARGETS, TOP_KS, Graphs
from logitpack.backends.device import Device
from logitpack.backends.reduction import Reduction, combine, reduce_logits
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Summary
from logitpack.scheduling.batches import Sources
from logitpack.scheduling.plan import Bucket, Ids, Pack
from logitpack.scheduling.pool import Step
from logitpack_compiler.graph import Graph


class CompiledBackend:
    uses_host = False

    def __init__(self, model: Transformer, layout: Layout, device: Device) -> None:
        self._model, self._layout, self._device = model, layout, device
        self._graphs = graphs = Graphs(model, layout)
        # Each forward asks for these, and describing a graph takes longer than launching it.
        self._commit_graph, self._select_graph = cache(graphs.commit), cache(graphs.select)
        self._logits_graph, self._reduce_graph = cache(graphs.logits), cache(graphs.reduce)
        self._contexts: dict[tuple[Bucket, int | None], list[Graph]] = {}
        self._steps: dict[Bucket, list[Graph]] = {}
        self._encoder = self._graphs.encoder()
        self._caches: list[str] = []  # those that are allocated
        self._ranks = range(layout.tp_degree)
        # Of the last forward or step:
        self._tokens, self._head_rows, self._wanted = 0, 0, np.empty(0, np.int32)
        self._taps: dict[int, Tensor] = {}

    @property
    def description(self) -> str:
        return self._device.description

    @property
    def compilations(self) -> int:
        return self._device.compilations

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            shards = self._model.sharding.shards(self._model.weights[name], whole)
            self._device.write(name, (shard.contiguous() for shard in shards))

    def prepare(self, generate: bool) -> None:
        needed = ["cache", "pool"] if generate else ["cache"]
        if len(needed) > len(self._caches):
            self._device.prepare(self._graphs.all(generate))
            self._zero(needed)
            self._steps = {
                bucket: self._graphs.step(bucket) for bucket in self._layout.steps if generate
            }
            self._caches = needed

    def encode(self, sources: Sources) -> int:
        size = self._layout.encoder_tokens
        self._write("pack", sources.vectors, size, [sources.vectors[0, 0], 0, 0, 0])
        self._run(*self._encoder)
        return size

    def forward(self, pack: Pack, taps: tuple[int, ...] = ()) -> int:
        size, scratch = pack.bucket.tokens, self._layout.max_length
        self._write(
            "pack", np.stack([pack.input_ids, pack.cache_ids, pack.start_ids, pack.end_ids]), size
        )
        self._begin(size, self._graphs.pack_rows, pack.wanted, pack.memory_spans)
        for layers_done, graph in enumerate(self._context(pack.bucket, taps)):
            self._run(graph)
            if layers_done in taps:
                self._taps[layers_done] = self._device.read("hidden", 0)[pack.wanted]
        if (going_on := pack.end_ids > size).any():
            self._write("cache_rows", np.where(going_on, pack.cache_ids, scratch), size)
            self._run(self._commit_graph("cache", size))
        return size

    def keep(self, pool_rows: Ids) -> None:
        self._write("cache_rows", pool_rows, self._tokens, self._layout.pool_rows)
        self._run(self._commit_graph("pool", self._tokens))

    def step(self, step: Step) -> int:
        count, used = step.vectors.shape[1], step.spans.shape[1]
        bucket = next(
            each for each in self._steps if each.tokens >= count and each.cache_rows >= used
        )
        vectors = np.vstack([step.vectors, np.zeros(count, np.int32)])  # as tall as other packs
        self._write("pack", vectors, bucket.tokens, [vectors[0, 0], 0, self._layout.pool_rows, 0])
        self._write("pool_spans", step.spans, bucket.cache_rows)
        slots = np.arange(count, dtype=np.int32)
        self._begin(bucket.tokens, self._graphs.step_rows, slots, step.memory_spans)
        self._run(*self._steps[bucket])
        return bucket.tokens

    def hidden(self, tap: int | None) -> Tensor:
        if tap is not None:
            return self._taps[tap]
        chunks = self._select(self._wanted)
        return torch.cat(
            [self._device.read("selected", 0)[: rows.stop - rows.start] for rows in chunks]
        )

    def logits(self) -> Tensor:
        logits = self._room_for_logits(len(self._wanted))
        for rows in self._select(self._wanted):
            self._read_logits(logits[rows])
        return logits

    def reduce(self, rows: Ids, targets: Ids, top_k: int) -> Reduction:
        level = next((each for each in TOP_KS if each >= top_k), None)
        if level is None:
            return self._reduce_on_host(rows, targets, top_k)
        # A row with more targets than the head takes is given to it several times, as entries.
        counts = np.bincount(rows, minlength=len(self._wanted))
        repeats = np.maximum(1, -(-counts // TARGETS))
        first_entries = np.cumsum(repeats) - repeats
        extra, columns = np.divmod(np.arange(len(rows)) - rows.searchsorted(rows), TARGETS)
        entries, share = first_entries[rows] + extra, self._model.sharding.size("vocab")
        table = np.zeros((repeats.sum(), TARGETS), np.int32)
        table[entries, columns] = targets % share

        graph, chunks = self._reduce_graph(self._head_rows, level), []
        for chunk in self._select(self._wanted.repeat(repeats)):
            self._write("targets", table[chunk], self._head_rows, axis=0)
            self._run(graph)
            chunks.append([self._read_all(port.name) for port in graph.outputs])
        *summary, found = (np.concatenate(each, 1) for each in zip(*chunks, strict=True))  # by rank
        by_row = [torch.from_numpy(each.take(first_entries, 1)) for each in summary]
        shares = [Summary(*own) for own in zip(*by_row, strict=True)]
        return combine(shares, share, found[targets // share, entries, columns], top_k)

    def clear(self) -> None:
        self._zero(self._caches)

    def close(self) -> None:
        self._device.close()

    def _context(self, bucket: Bucket, taps: tuple[int, ...]) -> list[Graph]:
        """Inner hidden states need a graph per layer, which is compiled when first asked for."""
        key = bucket, 1 if taps else self._layout.layers_per_graph
        if key not in self._contexts:
            graphs = self._graphs.context(*key)
            if key[1] != self._layout.layers_per_graph:
                self._device.prepare(graphs)
            self._contexts[key] = graphs
        return self._contexts[key]

    def _begin(self, tokens: int, head_rows: int, wanted: Ids, memory_spans: Ids | None) -> None:
        self._tokens, self._head_rows, self._wanted, self._taps = tokens, head_rows, wanted, {}
        if memory_spans is not None:
            self._write("memory_spans", memory_spans, self._layout.encoder_tokens)

    def _select(self, slots: Ids) -> Iterator[slice]:
        """Bring `slots` before the head, as many at a time as it takes."""
        for start in range(0, len(slots), self._head_rows):
            chunk = slice(start, min(start + self._head_rows, len(slots)))
            self._write("slots", slots[chunk], self._head_rows)
            self._run(self._select_graph(self._tokens, self._head_rows))
            yield chunk

    def _room_for_logits(self, rows: int) -> Tensor:
        return torch.from_numpy(np.empty((rows, self._model.architecture.vocab), np.float32))

    def _read_logits(self, into: Tensor) -> Tensor:
        self._run(self._logits_graph(self._head_rows))
        for rank, columns in enumerate(into.split(self._model.sharding.size("vocab"), 1)):
            columns.copy_(self._device.read("logits", rank)[: len(into), : columns.shape[1]])
        return into

    def _reduce_on_host(self, rows: Ids, targets: Ids, top_k: int) -> Reduction:
        parts = []
        for chunk in self._select(self._wanted):
            logits = self._read_logits(self._room_for_logits(chunk.stop - chunk.start))
            own = slice(*rows.searchsorted([chunk.start, chunk.stop]))
            parts.append(reduce_logits(logits, rows[own] - chunk.start, targets[own], top_k))
        return Reduction.join(parts)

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

    def _run(self, *graphs: Graph) -> None:
        for graph in graphs:
            self._device.run(graph.name)

    def _zero(self, caches: Sequence[str]) -> None:
        """A masked row still spreads a NaN, and new device memory may hold anything."""
        for name in caches:
            for port in self._graphs.cache(name):
                self._device.zero(port)
