"""Runs batches through compiled graphs. Only ids go to the device, and only results come back."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_IDS, Floats, Ids
from logitpack.backends.compiled.binaries import Binaries, BuildError
from logitpack.backends.compiled.graphs import FOLD, INVERSE_TEMPERATURE, TARGETS, TOP_KS, Graphs
from logitpack.backends.compiled.probe import Forward, Probe, Probes
from logitpack.backends.config import EngineConfig, position_tables
from logitpack.backends.devices import Device, write_to_all
from logitpack.backends.devices.xla import XlaDevice
from logitpack.backends.interface import (
    BULK_TOKENS,
    HEAD_ROWS,
    Batch,
    Bucket,
    Fold,
    Phase,
    ShardSummaries,
    nonfinite_per_row,
    ranks_in,
    tempered,
)
from logitpack.backends.key_blocks import query_block_size
from logitpack.errors import Error
from logitpack.layers.basic import MASK_VALUE
from logitpack.layers.quantization import (
    EMBEDDING,
    HEAD,
    NamedWeights,
    QuantizedMatrix,
    Tied,
    dense,
    untied,
)
from logitpack.layers.sharding import Weight
from logitpack.threads import Launches
from logitpack_compiler.cache import CompileCache
from logitpack_compiler.compiler import PlainHlo
from logitpack_compiler.graph import Graph

_NARROW_AFTER = 32  # A narrower bucket is built once this many packs could have used it.
_log = logging.getLogger("logitpack.compiler")


class Launcher(Protocol):
    """`Binaries`, which describes these members, or a counter of launches for an estimate."""

    @property
    def compilations(self) -> int: ...

    @property
    def may_replace_buckets(self) -> bool: ...

    def prepare(self, graphs: Sequence[Graph]) -> object: ...

    def check(self, probe: Probe) -> None: ...

    def is_trusted(self, graphs: Sequence[Graph]) -> bool: ...

    def launch(
        self,
        graphs: Sequence[Graph],
        probe: Probe,
        write_inputs: Callable[[], None],
        after_each: Callable[[int], None],
    ) -> None: ...


class CompiledBackend:
    static_shapes = True
    max_top_k = sampling_candidates = TOP_KS[-1]

    def __init__(self, config: EngineConfig, device: Device, binaries: Launcher) -> None:
        model, layout = config.model(), config.layout
        self._model, self._layout, self._device, self._binaries = model, layout, device, binaries
        self.vocab_size = model.architecture.vocab
        self._graphs = graphs = Graphs(model, layout)
        self._probes = Probes(model.architecture, layout, graphs, device)
        # Each forward asks for these, and describing a graph takes longer than launching it.
        self._forward_graphs, self._select_graphs = cache(graphs.forward), cache(graphs.select)
        self._logits_graphs, self._reduce_graphs = cache(graphs.logits), cache(graphs.reduce)
        self._mean_graphs, self._reads_port = cache(graphs.mean), cache(graphs.reads)
        self._untied_graph = cache(_untied_graph)
        self._is_parted = False  # The layout ties the head, but it has a table of its own for now.
        self._missing_weights = set(model.weights)
        self._is_initialised = False
        self._extra_buckets = sorted(layout.extra_buckets)
        # XLA compiles in seconds, and a narrower pack saves it the most.
        self._narrow_after = 0 if config.capabilities.on_host else _NARROW_AFTER
        self._demand = Counter[Bucket]()  # how many packs could have used each narrower bucket
        self._has_every_graph = False
        self._replacements: dict[tuple[Phase, Bucket], Bucket] = {}  # for buckets that failed
        self._last = Forward("prefill", layout.buckets[0], [])
        self._states: dict[int, Floats] = {}  # the inner hidden states of the last forward
        self._filled = 0  # how many of its slots were not padding
        self._launches: Launches | None = None
        self._temperature: float | None = None  # the one that the device holds

    @property
    def description(self) -> str:
        return self._device.description

    @property
    def compilations(self) -> int:
        return self._binaries.compilations

    @property
    def failure(self) -> Error | None:
        return self._device.failure

    @property
    def padding(self) -> int:
        return self._last.bucket.tokens - self._filled

    def load(self, weights: NamedWeights) -> None:
        had_all = not self._missing_weights
        ties_head, table = self._layout.ties_head, self._model.weights[EMBEDDING]
        for name, whole in weights if ties_head else untied(weights):
            weight = self._model.weights[name]
            if isinstance(whole, Tied):
                self._write_weight(EMBEDDING, table, dense(whole.embedding, table.dtype))
                self._missing_weights.discard(HEAD)
                self._is_parted = False
            elif name == HEAD and ties_head:
                self._write_weight(HEAD, table, dense(whole.mT, table.dtype))
                self._is_parted = True
            elif weight.dtype == torch.int8:
                assert isinstance(whole, QuantizedMatrix)
                assert whole.is_int8_by_row
                scale = f"{name.removesuffix('weight')}int8.scale"
                self._write_weight(scale, weight.scale, whole.scales[..., 0])
                self._write_weight(name, weight, whole.integers().mT)
            else:
                self._write_weight(name, weight, dense(whole, weight.dtype))
        # A check needs all the weights, and a replica is given them one at a time.
        if self._is_initialised and not (had_all or self._missing_weights):
            self._check_first_needed()

    def prepare(self, decode: bool, everything: bool = False) -> None:
        if not everything:
            self._binaries.prepare(self._graphs.first_needed(decode))
            self._initialise()
            return
        try:
            self._binaries.prepare(self._graphs.all(decode))
            self._initialise()
            self._has_every_graph = True
            if not self._missing_weights:
                self._check_everything(decode)
        except Error as error:
            _log.warning("%s; calls that do not need that graph will still work", error)

    def grown(self, config: EngineConfig) -> "CompiledBackend":
        assert isinstance(self._device, XlaDevice), "a model on NeuronCores never grows"
        assert isinstance(self._binaries, Binaries)
        device = self._device.for_other_graphs()
        folder = self._binaries.cache.store.root
        compile_cache = CompileCache(PlainHlo(), folder, config.identity, config.label)
        compile_cache.compilations = self.compilations
        backend = CompiledBackend(config, device, Binaries(config, compile_cache, device))
        backend._missing_weights.clear()
        backend._is_parted = self._is_parted
        backend.load(position_tables(backend._model))
        return backend

    def forward(self, batch: Batch) -> None:
        self._forward(batch, *self._forward_for(batch))

    def start_forward(self, batch: Batch) -> None:
        """Compiling and checking stay on the caller's thread, where Ctrl-C stops them."""
        forward, probe = self._forward_for(batch)
        graphs, launch = forward.graphs, self._binaries.launch
        is_plain = not batch.hidden_layers and batch.input_embeds is None
        if not (is_plain and self._binaries.is_trusted(graphs)):
            self._forward(batch, forward, probe)
            return
        self._last, self._filled, self._states = forward, len(batch.input_ids), {}
        self._write_batch(batch, forward.bucket)
        # An embedding is over at once, and the next launch would then have to wait for the GIL.
        first = 1 if graphs[0].name.startswith("embed") else 0
        launch(graphs[:first], probe, _nothing, _nothing)
        self._launches = self._launches or Launches()
        self._launches.start(lambda: launch(graphs[first:], probe, _nothing, _nothing))

    def wait(self) -> None:
        if self._launches:
            self._launches.wait()

    def _forward(self, batch: Batch, forward: Forward, probe: Probe) -> None:
        bucket, graphs, embeds = forward.bucket, forward.graphs, batch.input_embeds
        self._last, self._filled, self._states = forward, len(batch.input_ids), {}
        if embeds is not None:  # They replace the embedding's graph.
            assert self._layout.layers_per_graph
            graphs = graphs[1:]

        def write_inputs() -> None:
            self._write_batch(batch, bucket)
            if embeds is not None:
                self._write("hidden", np.pad(embeds, [(0, bucket.tokens - len(embeds)), (0, 0)]))

        def read_state(layers_done: int) -> None:
            if layers_done in batch.hidden_layers:
                self._states[layers_done] = self._device.read("hidden", 0).numpy()

        try:
            self._binaries.launch(graphs, probe, write_inputs, read_state)
        except BuildError:
            # This pack has shown the bucket's last build to be wrong, so another must take it.
            self.forward(batch)

    def fold(self, fold: Fold) -> None:
        self._initialise()
        probe = self._probes.of_fold()
        for numbers in self._graphs.fold_inputs(fold):
            write = partial(self._write, FOLD.name, numbers)
            self._binaries.launch(probe.graphs, probe, write, _nothing)

    def count_nonfinite(self, finite_slots: Ids) -> Iterator[np.ndarray]:
        # A slot multiplies the values of its own block of queries and of all before, masked or
        # not. So one finite slot in the last block that is used saves reading from the device.
        size = query_block_size(self._last.bucket.tokens)
        if len(finite_slots) and finite_slots.max() >= (self._filled - 1) // size * size:
            return
        self.wait()
        for index in reversed(self._model.decoder.cache_rows):
            shards = self._device.read_shards(f"fresh.{index}", self._filled)
            yield np.sum([nonfinite_per_row(shard) for shard in shards], 0)

    def hidden_states(self, slots: Ids, layer: int | None) -> Floats:
        if layer is not None:
            return self._states[layer][slots]
        return self._selected(self._select_graphs(self._last.bucket.tokens), slots)

    def mean_states(self, firsts: Ids, lasts: Ids) -> Floats:
        graphs = self._mean_graphs(self._last.bucket.tokens)
        return self._selected(graphs, firsts, (lasts - firsts)[:, None])

    def logits(self, slots: Ids) -> Floats:
        logits = np.empty((len(slots), self.vocab_size), np.float32)

        def read(rows: slice) -> None:
            parts = torch.from_numpy(logits[rows]).split(self._model.sharding.size("vocab"), 1)
            shards = self._device.read_shards("logits", len(slots[rows]))
            for part, shard in zip(parts, shards, strict=False):  # A shard may be all padding.
                part.copy_(shard[:, : part.shape[1]])

        self._run_head(self._logits_graphs(self._last.bucket.tokens), read, slots)
        return logits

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
        # A slot with more targets than the head takes is given to it several times, as entries.
        counts = np.bincount(rows, minlength=len(slots))
        repeats = np.maximum(1, -(-counts // TARGETS))
        first_entries = np.cumsum(repeats) - repeats
        extra, columns = np.divmod(np.arange(len(rows)) - rows.searchsorted(rows), TARGETS)
        entries, size = first_entries[rows] + extra, self._model.sharding.size("vocab")
        table = np.zeros((repeats.sum(), TARGETS), np.int32)
        table[entries, columns] = targets % size

        # The first head has no entropies and no temperature, and it would settle few ranks.
        levels = TOP_KS[1:] if entropy or ranks or temperature != 1 else TOP_KS
        level = next(each for each in levels if each >= top_k)
        if level > TOP_KS[0]:
            self._set_temperature(temperature)
        graphs = self._reduce_graphs(self._last.bucket.tokens, level)
        # Its shape is [entries, ranks, the columns of stages.Reduce].
        shape = len(table), self._layout.tp_degree, graphs[0].outputs[0].shape[1]
        summary = np.empty(shape, np.float32)

        def read(done: slice) -> None:
            shards = self._device.read_shards("summary", len(table[done]))
            for rank, shard in enumerate(shards):
                summary[done, rank] = shard.numpy()

        self._run_head(graphs, read, slots.repeat(repeats), table)
        first, candidates = summary[first_entries], (shape[2] - 3 - TARGETS) // 2
        moments, top = first[..., :3], first[..., 3 + TARGETS :]
        top_logits = top[..., :candidates].reshape(len(slots), -1)
        top_ids = top[..., candidates:].reshape(len(slots), -1)
        target_logits = summary[entries, targets // size, 3 + columns]
        target_ranks = NO_IDS
        if ranks:
            above = top_logits[rows] > np.maximum(target_logits, MASK_VALUE)[:, None]
            target_ranks = above.sum(1, dtype=np.int32) + 1
            # The candidates hold the best `level` logits, so only a lower one needs its whole row.
            low = np.flatnonzero(target_ranks > level)
            target_ranks[low] = self._ranks(slots[rows[low]], targets[low])
        if temperature != 1:
            moments[..., 0] = tempered(moments[..., 0], temperature)
            top_logits = tempered(top_logits, temperature)
            target_logits = tempered(target_logits, temperature)
        top_ids = top_ids.astype(np.int32)
        return ShardSummaries(moments, top_logits, top_ids, target_logits, target_ranks)

    def close(self) -> None:
        self._launches = None
        self._device.close()

    def _selected(self, graphs: Sequence[Graph], slots: Ids, counts: Ids | None = None) -> Floats:
        states = np.empty((len(slots), self._model.architecture.output_width), np.float32)

        def read(rows: slice) -> None:
            states[rows] = self._device.read("selected", 0)[: len(slots[rows])].numpy()

        self._run_head(graphs, read, slots, counts)
        return states

    def _ranks(self, slots: Ids, targets: Ids) -> Ids:
        """Each target's rank at its slot, from whole logits. `slots` ascend, and may repeat."""
        distinct, rows = np.unique(slots, return_inverse=True)
        parts = [NO_IDS]
        for start in range(0, len(distinct), HEAD_ROWS):
            own = slice(*rows.searchsorted([start, start + HEAD_ROWS]))
            logits = torch.from_numpy(self.logits(distinct[start : start + HEAD_ROWS]))
            parts.append(ranks_in(logits, rows[own].astype(np.int32) - start, targets[own]))
        return np.concatenate(parts)

    def _set_temperature(self, temperature: float) -> None:
        if temperature != self._temperature:
            self.wait()
            self._temperature = None  # Ctrl-C may cut the write short.
            self._write(INVERSE_TEMPERATURE.name, np.array([1 / temperature], np.float32))
            self._temperature = temperature

    def _write_weight(self, name: str, weight: Weight, whole: Tensor) -> None:
        shards = self._model.sharding.shards(weight, whole)
        self._device.write(name, (shard.contiguous() for shard in shards))
        self._missing_weights.discard(name)

    def _initialise(self) -> None:
        if self._is_initialised:
            return
        for port in self._graphs.cache() + self._graphs.states():  # Padding reads rows of zeros.
            self._device.zero(port)
        shapes = self._graphs.shapes(decode=True)
        for tokens in {bucket.tokens for phase, bucket in shapes if phase != "encoder"}:
            for n, port in enumerate(self._graphs.launches(tokens)):
                self._write(port.name, np.arange(*port.shape, dtype=np.int32) + n * port.shape[0])
        self._set_temperature(1.0)
        self._is_initialised = True

    def _check_first_needed(self) -> None:
        layout = self._layout
        forward, _ = self._checked("prefill", layout.buckets[0], layout.layers_per_graph)
        if self._model.encoder:
            self._checked("encoder", Bucket(layout.encoder_tokens, 0), layout.layers_per_graph)
        for head in self._graphs.first_heads():
            self._check_head(head, forward)

    def _check_everything(self, decode: bool) -> None:
        for phase, bucket in self._graphs.shapes(decode):
            forward, _ = self._checked(phase, bucket, self._layout.layers_per_graph)
            if phase != "encoder":
                for head in self._graphs.heads(bucket.tokens):
                    self._check_head(head, forward)
        if self._graphs.fold():
            self._binaries.check(self._probes.of_fold())

    def _check_head(self, graphs: Sequence[Graph], forward: Forward) -> None:
        self._binaries.check(self._probes.of_head(self._head(graphs), forward, is_in_use=False))

    def _head(self, graphs: Sequence[Graph]) -> Sequence[Graph]:
        """The head's launches, on the table that holds its weights now."""
        return list(map(self._untied_graph, graphs)) if self._is_parted else graphs

    def _forward_for(self, batch: Batch) -> tuple[Forward, Probe]:
        """Inner hidden states need a graph for each layer, which is compiled when first needed."""
        if batch.hidden_layers:
            return self._checked(batch.phase, batch.bucket, 1)
        if extra := self._extra_bucket_for(batch):
            try:
                return self._checked(batch.phase, extra, self._layout.layers_per_graph)
            except Error as error:
                _log.warning("going on without the optional bucket %d:%d, since %s", *extra, error)
                self._extra_buckets.remove(extra)
        return self._own_or_larger(batch.phase, batch.bucket)

    def _extra_bucket_for(self, batch: Batch) -> Bucket | None:
        """One that is less work than the batch's own, if it is worth compiling.

        Only a pack that goes on from the prefix cache takes a narrower one. A bulk job then never
        waits to compile one for its last pack.
        """
        if batch.phase != "prefill" or self._layout.bidirectional:  # An encoder's engine chooses.
            return None
        tokens, most = batch.bucket
        fitting = (
            extra
            for extra in self._extra_buckets
            if len(batch.input_ids) <= extra.tokens <= tokens
            and len(batch.cached.rows) <= extra.cache_rows
            and extra.tokens * extra.cache_rows <= tokens * most
            and extra != batch.bucket
            and (extra.tokens == tokens or batch.found_prefix)
        )
        if (extra := next(fitting, None)) is None or self._has_every_graph:
            return extra
        if extra.tokens == tokens:
            return extra if batch.planned_tokens >= BULK_TOKENS else None
        self._demand[extra] += 1
        return extra if self._demand[extra] > self._narrow_after else None

    def _own_or_larger(self, phase: Phase, asked: Bucket) -> tuple[Forward, Probe]:
        """If a bucket has no right binary, a larger one does its work."""
        layout, bucket = self._layout, self._replacements.get((phase, asked), asked)
        try:
            return self._checked(phase, bucket, layout.layers_per_graph)
        except Error as error:
            if phase == "encoder" or not self._binaries.may_replace_buckets:
                raise
            for larger in layout.decode_buckets if phase == "decode" else layout.buckets:
                holds_it = larger.tokens >= bucket.tokens and larger.cache_rows >= bucket.cache_rows
                if layout.bidirectional:  # No request may cross from one segment to the next.
                    holds_it &= larger.segment % bucket.segment == 0
                if holds_it and larger != bucket:
                    with suppress(Error):
                        found = self._checked(phase, larger, layout.layers_per_graph)
                        _log.warning("%s; going on with the larger bucket %d:%d", error, *larger)
                        self._replacements[phase, asked] = larger
                        return found
            raise

    def _checked(
        self, phase: Phase, bucket: Bucket, layers_per_graph: int | None
    ) -> tuple[Forward, Probe]:
        """A forward whose graphs have passed their probe, and that probe."""
        self._initialise()
        graphs = self._forward_graphs(phase, bucket, layers_per_graph)
        prefill = forward = Forward(phase, bucket, graphs)
        if phase == "decode":  # Its own steps would take too long to fill the KV cache.
            prefill, _ = self._own_or_larger("prefill", self._layout.buckets[0])
        probe = self._probes.of_forward(forward, prefill)
        self._binaries.check(probe)
        return forward, probe

    def _run_head(
        self,
        graphs: Sequence[Graph],
        read: Callable[[slice], None],
        slots: Ids,
        targets: Ids | None = None,
    ) -> None:
        """Launch `graphs` in turn until all `slots` are done, and `read` each launch's part."""
        graphs = self._head(graphs)
        probe = self._probes.of_head(graphs, self._last, is_in_use=True)
        shape = self._reads_port(self._last.bucket.tokens).shape
        rows = shape[0] // len(graphs)

        def launch_from(start: int) -> None:
            reads, ahead = np.zeros(shape, np.int32), slice(start, start + shape[0])
            count = len(slots[ahead])
            reads[:count, 0] = slots[ahead]
            if targets is not None:
                reads[:count, 1:] = targets[ahead]
            self.wait()
            self._binaries.launch(
                graphs[: -(-count // rows)],
                probe,
                lambda: self._write("reads", reads),
                lambda n: read(slice(start + n * rows, start + (n + 1) * rows)),
            )

        for start in range(0, len(slots), shape[0]):
            launch_from(start)

    def _write_batch(self, batch: Batch, bucket: Bucket) -> None:
        for name, values in self._graphs.inputs(batch, bucket).items():
            self._write(name, values)

    def _write(self, name: str, values: Ids | Floats) -> None:
        write_to_all(self._device, name, values, self._layout.tp_degree)


def _untied_graph(graph: Graph) -> Graph:
    """A tied head's graph, given another table. Its HLO is the same, so nothing is compiled."""
    weights = {
        own: replace(port, name=HEAD) if port.name == EMBEDDING else port
        for own, port in graph.weights.items()
    }
    if weights == graph.weights:
        return graph
    return replace(graph, name=f"{graph.name}.untied", weights=weights)


def _nothing(*_: object) -> None:
    pass
