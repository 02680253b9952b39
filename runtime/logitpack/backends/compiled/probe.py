"""Made-up inputs that exercise graphs: every slot, every cached key and the whole vocabulary.

A probe fills the KV cache with distinct keys, and puts it back afterwards. Its packs have branching
sequences and padding, one sequence that reads every key of the bucket, and many short ones that
each read a few. Local layers get rows and states of their own. A head gets targets and best tokens
from all over the vocabulary. An encoder has no cache, and gets sequences of several lengths.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from logitpack.arrays import NO_IDS, NO_ROW, Ids
from logitpack.backends.compiled.builds import stages_of
from logitpack.backends.compiled.graphs import FOLD, INVERSE_TEMPERATURE, Graphs
from logitpack.backends.compiled.snapshot import Snapshot
from logitpack.backends.compiled.stages import FoldStates
from logitpack.backends.devices import Device, write_to_all
from logitpack.backends.encoder_batch import encoder_batch
from logitpack.backends.interface import Batch, Bucket, Fold, Keys, Layout, LocalKeys, Phase
from logitpack.layers.architecture import Architecture
from logitpack.layers.delta_rule import fold
from logitpack_compiler.graph import Graph

Launch = Callable[[Sequence[Graph]], None]  # It runs graphs in turn, and compares nothing.

_SEQUENCES = 4  # in a branching pack
_EDGE = 8  # A compiler's faults gather in the first and last few entries of an axis.
_FEW_KEYS = 32  # Among more keys than this, a slot would hardly miss one.
_FEW_ROWS = 8  # A head for fewer rows than this is launched several times.
_STATE_TOKENS = 16  # A made-up state holds this many tokens.
_INVERSE_TEMPERATURE = 0.75  # At 1, a head that ignored it would pass.


@dataclass(frozen=True)
class Forward:
    phase: Phase
    bucket: Bucket
    graphs: Sequence[Graph]

    @property
    def before_commit(self) -> list[Graph]:
        return [graph for graph in self.graphs if not graph.name.startswith("commit")]


@dataclass(frozen=True)
class Probe:
    """Each step of `inputs` leaves inputs on the device, and `graphs` are then run and compared.

    When `inputs` ends or is closed, the device holds again what a call in progress needs.
    """

    graphs: Sequence[Graph]
    inputs: Callable[[Launch], Generator[None]]


class Probes:
    def __init__(
        self, architecture: Architecture, layout: Layout, graphs: Graphs, device: Device
    ) -> None:
        self._architecture, self._layout = architecture, layout
        self._graphs, self._device = graphs, device

    def of_forward(self, forward: Forward, prefill: Forward) -> Probe:
        """`prefill` first fills the KV cache, with keys that are all distinct."""

        def inputs(launch: Launch) -> Generator[None]:
            if self._layout.bidirectional:
                for batch in _encoder_batches(self._architecture, self._layout, forward.bucket):
                    self._write_batch(batch)
                    yield
                return
            batches = _Batches(self._architecture, self._layout, forward)
            ports = self._graphs.cache() + self._graphs.states()
            cache = Snapshot(self._device, ports, self._layout.tp_degree)
            try:
                for batch in batches.filling(prefill.bucket):
                    self._write_batch(batch)
                    launch(prefill.graphs)
                self._fill_states(batches.states, batches.local_rows)
                for batch in batches.probing():
                    self._write_batch(batch)
                    yield
            finally:
                cache.restore()

        return Probe(forward.graphs, inputs)

    def of_head(self, launches: Sequence[Graph], forward: Forward, is_in_use: bool) -> Probe:
        """`forward` makes the head's hidden states. If it `is_in_use`, its outputs are put back."""
        layers, ranks = forward.before_commit, self._layout.tp_degree

        def inputs(launch: Launch) -> Generator[None]:
            ports = [port for graph in layers for port in graph.outputs] if is_in_use else []
            outputs = Snapshot(self._device, [*ports, INVERSE_TEMPERATURE], ranks)
            try:
                self._write(INVERSE_TEMPERATURE.name, np.array([_INVERSE_TEMPERATURE], np.float32))
                yield from self._head_inputs(launches[0], forward, launch)
            finally:
                outputs.restore()

        return Probe(launches, inputs)

    def of_fold(self) -> Probe:
        """The host makes up all of its inputs, so that it depends on no other binary."""
        graphs, local = self._graphs.fold(), self._layout.local
        assert local

        def inputs(launch: Launch) -> Generator[None]:
            stage, random = self._fold_stage(), np.random.default_rng(0)
            caches, ranks = self._graphs.cache(stage.indices), self._layout.tp_degree
            rows = _edges_first(local.rows, FOLD.shape[0] - 2, random)
            states, heads = _edges_first(local.states, 3, random), stage.shape.value_heads
            kept = Snapshot(self._device, caches + self._graphs.states(), ranks)
            try:
                for port in caches:
                    tokens = random.standard_normal((len(rows), port.shape[1]), np.float32)
                    # The decay is so slow that every row counts.
                    tokens[:, -heads:] = -np.abs(tokens[:, -heads:]) / len(rows)
                    whole = torch.zeros(port.shape, dtype=port.dtype)
                    whole[rows] = torch.from_numpy(tokens).to(port.dtype)
                    self._device.write(port.name, [whole] * ranks)
                self._fill_states(states, rows)
                last, first, other = states.tolist()
                # The second fold starts from a state that is as large as what it adds.
                folds = [Fold(last, rows, first), Fold(first, rows[::-1], last)]
                for each in [
                    *folds,
                    Fold(NO_ROW, rows[:3], last),
                    Fold(other, rows[:_EDGE], other),
                ]:
                    self._write(FOLD.name, next(self._graphs.fold_inputs(each)))
                    yield
            finally:
                kept.restore()

        return Probe(graphs, inputs)

    def _fold_stage(self) -> FoldStates:
        (stage,) = stages_of(*self._graphs.fold())
        assert isinstance(stage, FoldStates)
        return stage

    def _fill_states(self, states: Ids, rows: Ids) -> None:
        """The host folds a few of `rows` into each state, which gives it the size of a real one."""
        if not len(states):
            return
        stage = self._fold_stage()
        chosen = np.random.default_rng(0).choice(rows, (len(states), _STATE_TOKENS))
        for index, port in zip(stage.indices, self._graphs.states(), strict=True):
            shards = [torch.zeros(port.shape) for _ in range(self._layout.tp_degree)]
            for rank, shard in enumerate(shards):
                tokens = self._device.read(f"cache.{index}", rank)
                for state, some in zip(states.tolist(), chosen, strict=True):
                    shard[state] = fold(stage.shape, shard[-1:], tokens[some])[0]
            self._device.write(port.name, shards)

    def _head_inputs(self, head: Graph, forward: Forward, launch: Launch) -> Generator[None]:
        tokens, random = forward.bucket.tokens, np.random.default_rng(0)
        if self._layout.bidirectional:
            batches = _encoder_batches(self._architecture, self._layout, forward.bucket)
        else:
            batches = iter(_Batches(self._architecture, self._layout, forward).uncached, None)
        weight = next((p for own, p in head.weights.items() if own.endswith("head.weight")), None)
        axis = 0 if self._layout.ties_head else 1  # the vocabulary's
        width = weight.shape[axis] if weight else tokens  # of a rank's share of the vocabulary
        rows, columns = self._graphs.reads(tokens).shape
        rounds = 1 if tokens >= _FEW_ROWS else 3
        targets = _edges_first(width, rounds * rows * (columns - 1), random)
        if not weight:  # A target is then the length of a mean, so short ones are tried too.
            targets >>= random.integers(tokens.bit_length(), size=len(targets), dtype=np.int32)
        for some in targets.reshape(rounds, rows, -1):
            self._write_batch(next(batches))
            launch(forward.before_commit)
            slots = np.resize(random.permutation(tokens).astype(np.int32), rows)
            self._write("reads", np.column_stack([slots, some]))
            yield
        # Random text never makes a rare token likely, as the end of a chat's turn does. These
        # hidden states each point at one token, so that the best logit lies all over the shard.
        if weight and weight.shape[1 - axis] == self._architecture.width:
            best = _edges_first(width, rounds * tokens, random)
            by_token = self._device.read(weight.name, 0).movedim(axis, 0)
            directions = by_token[torch.from_numpy(best)].float()
            directions -= directions.mean(0)
            directions /= directions.square().mean(1, keepdim=True).sqrt().clamp_min(1e-9)
            for hidden in directions.contiguous().split(tokens):
                self._write("hidden", hidden.numpy())
                yield

    def _write_batch(self, batch: Batch) -> None:
        for name, values in self._graphs.inputs(batch, batch.bucket).items():
            self._write(name, values)

    def _write(self, name: str, values: np.ndarray) -> None:
        write_to_all(self._device, name, values, self._layout.tp_degree)


class _Batches:
    """Seeded batches for one bucket. They need not be ones that the scheduler could make."""

    def __init__(self, architecture: Architecture, layout: Layout, forward: Forward) -> None:
        self._architecture, self._layout = architecture, layout
        self._phase, self._bucket = forward.phase, forward.bucket
        self._random = random = np.random.default_rng(0)
        self._most = min(forward.bucket.tokens, layout.cache_rows)
        self._reads_encoder = architecture.encoder is not None and forward.phase != "encoder"
        needed = max(forward.bucket.cache_rows, layout.encoder_tokens if self._reads_encoder else 0)
        self._filled = _edges_first(layout.cache_rows, needed, random)
        self.local_rows = self.states = NO_IDS  # The probing batches read these.
        self._local_keys = 0
        if local := layout.local:
            self._most = min(self._most, local.rows)
            self._local_keys = local.keys(forward.phase, forward.bucket)
            self.local_rows = _edges_first(local.rows, max(self._local_keys, _STATE_TOKENS), random)
        if local and local.states:
            count = local.states_read(forward.phase, forward.bucket)
            self.states = _edges_first(local.states, count, random)

    def filling(self, bucket: Bucket) -> Iterator[Batch]:
        """Plain packs, which write every row that the probing batches read."""
        rows, local_rows = np.unique(self._filled), np.unique(self.local_rows)
        count = max(len(rows), len(local_rows))
        rows = np.resize(rows, count)
        for start in range(0, count, bucket.tokens):
            pack = slice(start, start + bucket.tokens)
            keys = Keys.spanning(rows[pack], 0, len(rows[pack]))
            positions = (start + keys.cache_ids) % self._layout.max_length
            own = keys._replace(start_ids=keys.cache_ids, cache_ids=positions)
            ids = self._random.integers(
                self._architecture.vocab, size=len(own.rows), dtype=np.int32
            )
            local = self._local(np.resize(local_rows, count)[pack], Keys(), None)
            yield Batch("prefill", bucket, ids, own, Keys(), Keys(), NO_IDS, local=local)

    def probing(self) -> Iterator[Batch]:
        rows, most = self._bucket.cache_rows, self._most
        yield self._branching(max(1, most - 1))  # It has padding.
        yield self._long()
        if self._phase == "encoder":
            return
        yield self._short(lambda count: np.arange(count, dtype=np.int32))
        if rows > _FEW_KEYS * most:
            yield self._short(lambda count: np.unique(_edges_first(count, _EDGE, self._random)))
        if len(self.states):
            yield self._branching(most, position=self._layout.max_length // 2)

    def uncached(self) -> Batch:
        """It does not depend on the KV cache, which may hold anything."""
        return self._branching(self._most, reads_encoder=False)

    def _branching(self, count: int, position: int = 0, reads_encoder: bool = True) -> Batch:
        """A few sequences, with all before `position` in a state. In a decoder, each forks."""
        starts = np.linspace(0, count, min(_SEQUENCES, count) + 1).astype(int)
        own = [self._sequence(start, end, position) for start, end in pairwise(starts)]
        return self._batch(own, Keys(), Keys(), np.full(len(own), position), reads_encoder)

    def _long(self) -> Batch:
        """One sequence, which ends at the last position and sees every cached key."""
        position = max(0, self._layout.max_length - self._most)

        def keys(rows: Ids) -> Keys:
            positions = np.linspace(max(0, position - len(rows)), position, len(rows), False)
            return Keys.spanning(rows, 0, self._most)._replace(cache_ids=positions.astype(np.int32))

        own, first = self._sequence(0, self._most, position), max(position - self._local_keys, 0)
        cached, local = map(keys, self._listed_rows())
        return self._batch([own], cached, local, np.array([first]))

    def _short(self, places: Callable[[int], Ids]) -> Batch:
        """Each slot is a sequence, with its share of the keys at some `places` in each list.

        With so few keys, one too many or too few changes a slot's result.
        """
        count, longest = self._most, self._layout.max_length
        windows = {layer.window for layer in self._architecture.layers if layer.window}
        at_windows = [each for window in windows for each in (window - 1, window)]
        positions = self._random.integers(longest // 2, longest, size=count)
        own = [self._sequence(slot, slot + 1, int(at)) for slot, at in enumerate(positions)]

        def keys(rows: Ids) -> Keys:
            cached = Keys.spanning(rows, 0, 0)
            shares = np.array_split(places(len(rows)), count) if len(rows) else []
            for slot, share in enumerate(shares):
                # The keys come just before the slot, apart from a few at the edges of windows.
                distances = np.arange(1, len(share) + 1)
                far = self._random.permutation([*at_windows, longest])[: len(share) // 2]
                distances[len(share) - len(far) :] = far
                cached.start_ids[share], cached.end_ids[share] = slot, slot + 1
                cached.cache_ids[share] = np.sort(positions[slot] - distances).clip(min=0)
            return cached

        # Each slot's state ends at most a few keys before it, and so hides any earlier ones.
        firsts = positions - np.arange(count) % _EDGE
        cached, local = map(keys, self._listed_rows())
        return self._batch(own, cached, local, firsts.clip(min=0))

    def _listed_rows(self) -> tuple[Ids, Ids]:
        """The rows for the bucket's lists of cached keys and of local keys."""
        return self._filled[: self._bucket.cache_rows], self.local_rows[: self._local_keys]

    def _local(self, rows: Ids, cached: Keys, starts: Ids | None) -> LocalKeys | None:
        """`starts` is [2, slots]: each one's state, and the number of tokens in it."""
        if not self._layout.local:
            return None
        if starts is None:
            starts = np.zeros((2, len(rows)), np.int32)
        return LocalKeys(rows, cached, np.where(starts[1] > 0, starts[0], NO_ROW), starts[1])

    def _sequence(self, start: int, end: int, position: int) -> Keys:
        slots = np.arange(start, end, dtype=np.int32)
        starts, ends, positions = slots, np.full_like(slots, end), position + slots - start
        if self._phase == "encoder":
            starts = np.full_like(slots, start)
        elif self._phase == "decode":
            ends, positions = slots + 1, np.full_like(slots, position)
        elif third := len(slots) // 3:
            ends[third : 2 * third] = start + 2 * third
            positions[2 * third :] -= third
        return Keys(slots, starts, ends, np.minimum(positions, self._layout.max_length - 1))

    def _batch(
        self,
        own: list[Keys],
        cached: Keys,
        local_keys: Keys,
        state_lengths: np.ndarray,
        reads_encoder: bool = True,
    ) -> Batch:
        """`own` and `state_lengths` have an entry for each sequence."""
        keys, random = Keys.concatenate(own), self._random
        count = len(keys.rows)
        encoded = []
        if self._reads_encoder and reads_encoder:
            shares = np.array_split(self._filled[: self._layout.encoder_tokens], len(own))
            for rows, sequence in zip(shares, own, strict=True):
                encoded.append(Keys.spanning(rows, sequence.rows[0], sequence.rows[-1] + 1))
        # Up to half of the ids are the first and last of the vocabulary.
        edges = _edges_first(self._architecture.vocab, min(2 * _EDGE, math.ceil(count / 2)), random)
        ids = random.integers(self._architecture.vocab, size=count, dtype=np.int32)
        ids[: len(edges)] = edges
        written = random.permutation(_edges_first(self._layout.cache_rows, count, random))
        local_rows, starts = NO_IDS, None
        if local := self._layout.local:
            local_rows = random.permutation(_edges_first(local.rows, count, random))
        if len(self.states):
            by_sequence = np.array([np.resize(self.states, len(own)), state_lengths], np.int32)
            starts = by_sequence.repeat([len(each.rows) for each in own], 1)
        return Batch(
            self._phase,
            self._bucket,
            random.permutation(ids),
            keys._replace(rows=written),
            cached,
            Keys.concatenate(encoded),
            NO_IDS,
            local=self._local(local_rows, local_keys, starts),
        )


def _encoder_batches(architecture: Architecture, layout: Layout, bucket: Bucket) -> Iterator[Batch]:
    """A few sequences and some padding in each segment; the longest ones; and many short ones."""
    random, segment = np.random.default_rng(0), bucket.segment
    few = max(1, (segment - 1) // _SEQUENCES)
    for size in (few, segment, _EDGE):
        length = min(size, segment, layout.max_length)
        offsets = np.arange(segment // length) * length
        starts = (np.arange(0, bucket.tokens, segment)[:, None] + offsets).ravel().astype(np.int32)
        count = len(starts) * length
        ids = random.permutation(_edges_first(architecture.vocab, count, random))
        types = random.integers(max(architecture.token_types, 1), size=count, dtype=np.int32)
        yield encoder_batch(architecture, bucket, starts, np.full_like(starts, length), ids, types)


def _edges_first(size: int, count: int, random: np.random.Generator) -> Ids:
    """`count` indices below `size`, distinct if they can be. They begin with those at the ends."""
    edges = [index % size for n in range(_EDGE) for index in (-1 - n, n)]
    indices = dict.fromkeys([*edges, *random.choice(size, min(size, count), replace=False)])
    return np.resize(np.array(list(indices), np.int32), count)
