"""Made-up inputs that exercise graphs: every slot, every cached key and the whole vocabulary.

A probe fills the KV cache with distinct keys, and puts it back afterwards. Its packs have branching
sequences and padding, one sequence that reads every key of the bucket, and many short ones that
each read a few. A head gets targets and best tokens from all over the vocabulary.
"""

import math
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import NO_IDS, Ids
from logitpack.backends.compiled.graphs import INVERSE_TEMPERATURE, Graphs
from logitpack.backends.devices import Device, write_to_all
from logitpack.backends.interface import Batch, Bucket, Keys, Layout, Phase
from logitpack.errors import Error
from logitpack.layers.architecture import Architecture
from logitpack_compiler.graph import Graph, Port

Launch = Callable[[Sequence[Graph]], None]  # It runs graphs in turn, and compares nothing.

_SEQUENCES = 4  # in a branching pack
_EDGE = 8  # A compiler's faults gather in the first and last few entries of an axis.
_FEW_KEYS = 32  # Among more keys than this, a slot would hardly miss one.
_FEW_ROWS = 8  # A head for fewer rows than this is launched several times.
_SPILL_BYTES = 2**24
_INVERSE_TEMPERATURE = 0.75  # At 1, a head that ignored it would pass.


@dataclass(frozen=True)
class Forward:
    phase: Phase
    bucket: Bucket
    graphs: Sequence[Graph]  # The last of them commits.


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
            batches = _Batches(self._architecture, self._layout, forward)
            cache = Snapshot(self._device, self._graphs.cache(), self._layout.tp_degree)
            try:
                for batch in batches.filling(prefill.bucket):
                    self._write_batch(batch)
                    launch(prefill.graphs)
                for batch in batches.probing():
                    self._write_batch(batch)
                    yield
            finally:
                cache.restore()

        return Probe(forward.graphs, inputs)

    def of_head(self, launches: Sequence[Graph], forward: Forward, is_in_use: bool) -> Probe:
        """`forward` makes the head's hidden states. If it `is_in_use`, its outputs are put back."""
        layers, ranks = forward.graphs[:-1], self._layout.tp_degree

        def inputs(launch: Launch) -> Generator[None]:
            ports = [port for graph in layers for port in graph.outputs] if is_in_use else []
            outputs = Snapshot(self._device, [*ports, INVERSE_TEMPERATURE], ranks)
            try:
                self._write(INVERSE_TEMPERATURE.name, np.array([_INVERSE_TEMPERATURE], np.float32))
                yield from self._head_inputs(launches[0], forward, launch)
            finally:
                outputs.restore()

        return Probe(launches, inputs)

    def _head_inputs(self, head: Graph, forward: Forward, launch: Launch) -> Generator[None]:
        tokens, random = forward.bucket.tokens, np.random.default_rng(0)
        batches = _Batches(self._architecture, self._layout, forward)
        weight = next((p for own, p in head.weights.items() if own.endswith("head.weight")), None)
        axis = 0 if self._layout.ties_head else 1  # the vocabulary's
        width = weight.shape[axis] if weight else 1  # of a rank's share of the vocabulary
        rows, columns = self._graphs.reads(tokens).shape
        rounds = 1 if tokens >= _FEW_ROWS else 3
        targets = _edges_first(width, rounds * rows * (columns - 1), random)
        for some in targets.reshape(rounds, rows, -1):
            self._write_batch(batches.uncached())
            launch(forward.graphs[:-1])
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
        self._write("batch", self._graphs.flatten(batch, batch.bucket))

    def _write(self, name: str, values: np.ndarray) -> None:
        write_to_all(self._device, name, values, self._layout.tp_degree)


class Snapshot:
    """Copies of a device's tensors, for a check that will overwrite them.

    Large ones go to temporary files, as a whole KV cache may not fit in the host.
    """

    def __init__(self, device: Device, ports: Iterable[Port], ranks: int) -> None:
        self._device, self._ports = device, {port.name: port for port in ports}
        # None stands for a tensor of zeros, such as a KV cache that nothing has used yet.
        self._copies = {
            name: [_kept(device.read(name, rank)) for rank in range(ranks)] for name in self._ports
        }

    def read(self, name: str, rank: int) -> Tensor:
        """A tensor that is not among the copies is read from the device."""
        if name not in self._copies:
            return self._device.read(name, rank)
        port, shard = self._ports[name], self._copies[name][rank]
        return torch.zeros(port.shape, dtype=port.dtype) if shard is None else shard

    def restore(self) -> None:
        try:
            for name, shards in self._copies.items():
                if all(shard is None for shard in shards):
                    self._device.zero(self._ports[name])
                else:
                    self._device.write(name, [self.read(name, n) for n in range(len(shards))])
        except Error as error:
            if self._device.failure:
                raise
            # After an `Error` the call would go on in another bucket, and read the probe's keys.
            raise RuntimeError(f"a check could not put its tensors back: {error}") from error


def _kept(tensor: Tensor) -> Tensor | None:
    if not tensor.any():
        return None
    if tensor.nbytes < _SPILL_BYTES:
        return tensor
    try:
        with tempfile.TemporaryFile(prefix="logitpack-") as file:
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            mapped = np.memmap(file, np.uint8, "c")
    except OSError as error:
        raise Error(
            f"checking a binary needs temporary files about twice the size of the KV cache "
            f"({error.strerror}); set TMPDIR to a folder with more room"
        ) from error
    return torch.from_numpy(mapped).view(tensor.dtype).view(tensor.shape)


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

    def filling(self, bucket: Bucket) -> Iterator[Batch]:
        """Plain packs, which write every row that the probing batches read."""
        rows = np.unique(self._filled)
        for start in range(0, len(rows), bucket.tokens):
            written = rows[start : start + bucket.tokens]
            keys = Keys.spanning(written, 0, len(written))
            positions = (start + keys.cache_ids) % self._layout.max_length
            own = keys._replace(start_ids=keys.cache_ids, cache_ids=positions)
            ids = self._random.integers(self._architecture.vocab, size=len(written), dtype=np.int32)
            yield Batch("prefill", bucket, ids, own, Keys(), Keys(), NO_IDS)

    def probing(self) -> Iterator[Batch]:
        rows, most = self._bucket.cache_rows, self._most
        yield self._branching(max(1, most - 1))  # It has padding.
        yield self._long()
        if self._phase == "encoder":
            return
        yield self._short(np.arange(rows, dtype=np.int32))
        if rows > _FEW_KEYS * most:
            yield self._short(np.unique(_edges_first(rows, _EDGE, self._random)))

    def uncached(self) -> Batch:
        """It does not depend on the KV cache, which may hold anything."""
        return self._branching(self._most, reads_encoder=False)

    def _branching(self, count: int, reads_encoder: bool = True) -> Batch:
        """A few sequences. In a decoder, each forks into two branches."""
        starts = np.linspace(0, count, min(_SEQUENCES, count) + 1).astype(int)
        own = [self._sequence(start, end, 0) for start, end in pairwise(starts)]
        return self._batch(own, [], reads_encoder)

    def _long(self) -> Batch:
        """One sequence, which ends at the last position and sees every cached key."""
        rows, position = self._bucket.cache_rows, max(0, self._layout.max_length - self._most)
        positions = np.linspace(max(0, position - rows), position, rows, endpoint=False)
        cached = Keys.spanning(self._filled[:rows], 0, self._most)
        own = self._sequence(0, self._most, position)
        return self._batch([own], [cached._replace(cache_ids=positions.astype(np.int32))])

    def _short(self, places: Ids) -> Batch:
        """Each slot is a sequence, with its share of the cached keys at these `places`.

        With so few keys, one too many or too few changes a slot's result.
        """
        count, longest = self._most, self._layout.max_length
        windows = {layer.window for layer in self._architecture.layers if layer.window}
        at_windows = [each for window in windows for each in (window - 1, window)]
        positions = self._random.integers(longest // 2, longest, size=count)
        own = [self._sequence(slot, slot + 1, int(at)) for slot, at in enumerate(positions)]
        cached = Keys.spanning(self._filled[: self._bucket.cache_rows], 0, 0)
        for slot, share in enumerate(np.array_split(places, count)):
            # The keys come just before the slot, apart from a few at the edges of windows.
            distances = np.arange(1, len(share) + 1)
            far = self._random.permutation([*at_windows, longest])[: len(share) // 2]
            distances[len(share) - len(far) :] = far
            cached.start_ids[share], cached.end_ids[share] = slot, slot + 1
            cached.cache_ids[share] = np.sort(positions[slot] - distances).clip(min=0)
        return self._batch(own, [cached])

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

    def _batch(self, own: list[Keys], cached: list[Keys], reads_encoder: bool = True) -> Batch:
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
        return Batch(
            self._phase,
            self._bucket,
            random.permutation(ids),
            keys._replace(rows=written),
            Keys.concatenate(cached),
            Keys.concatenate(encoded),
            NO_IDS,
        )


def _edges_first(size: int, count: int, random: np.random.Generator) -> Ids:
    """`count` indices below `size`, distinct if they can be. They begin with those at the ends."""
    edges = [index % size for n in range(_EDGE) for index in (-1 - n, n)]
    indices = dict.fromkeys([*edges, *random.choice(size, min(size, count), replace=False)])
    return np.resize(np.array(list(indices), np.int32), count)
