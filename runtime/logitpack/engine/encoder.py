"""The engine of an encoder. Each request takes one forward, so nothing is cached between them.

A call that is larger than a pack has a queue of its own, and such queues take turns. Smaller calls
share packs, and get every other forward. After a NaN, the spoilt inputs are tried again in halves,
until one fails alone.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from logitpack.arrays import Ids
from logitpack.backends.config import EngineConfig
from logitpack.backends.encoder_batch import encoder_batch, slots_of
from logitpack.backends.interface import BULK_TOKENS, AsyncBackend, Backend, Batch, Bucket
from logitpack.engine import faults, head
from logitpack.engine.packing import Alike, InputQueue, Pack, distinct_inputs, work_of
from logitpack.engine.request import OutputSpec, Request, RequestId, RequestOutput, TokenOutputs
from logitpack.errors import Error
from logitpack.layers.quantization import NamedWeights
from logitpack.results import Stats

_log = logging.getLogger("logitpack.compiler")


@dataclass
class _Reads:
    """A pack's requests that want one kind of output, and the run of slots that each reads."""

    requests: list[Request] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    @cached_property
    def slots(self) -> Ids:
        return slots_of(np.array(self.firsts, np.int32), np.array(self.counts, np.int32))


_Planned = tuple[Pack, dict[OutputSpec, _Reads]]


class EncoderEngine:
    """Where the back end can, it starts the next pack before it returns this one's outputs."""

    def __init__(self, backend: Backend, config: EngineConfig, may_overlap: bool = True) -> None:
        self._backend = backend
        self._architecture, self._layout = config.architecture, config.layout
        overlaps = may_overlap and config.capabilities.overlaps
        self._async = backend if overlaps and isinstance(backend, AsyncBackend) else None
        self._work = cache(partial(work_of, architecture=config.architecture))
        self._extra_buckets, self._has_every_graph = list(config.layout.extra_buckets), False
        self.description, self._stats = backend.description, Stats()
        self._unfinished = set[RequestId]()
        # Small calls wait here until `_shared` is empty, so that none is passed over for ever.
        self._arrivals: list[Request] = []
        self._shared, self._queues = InputQueue([]), deque[InputQueue]()
        self._shared_is_due = True
        self._started: _Planned | None = None
        # `selftest` sets this, so that every pack runs in this bucket or else fails.
        self.only_bucket: Bucket | None = None

    @property
    def stats(self) -> Stats:
        return replace(self._stats, compilations=self._backend.compilations)

    @property
    def has_requests(self) -> bool:
        return bool(self._unfinished)

    @property
    def failure(self) -> Error | None:
        return self._backend.failure

    def submit(self, requests: Sequence[Request]) -> None:
        self._unfinished.update(request.id for request in requests)
        tokens = sum(len(request.prompt) for request in requests)
        if tokens > self._layout.buckets[0].tokens:
            self._queues.append(InputQueue(distinct_inputs(requests), tokens >= BULK_TOKENS))
        else:
            self._arrivals += requests

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        aborted = self._unfinished.intersection(request_ids)
        self._unfinished -= aborted
        calls = {call for call, _ in aborted}

        def without_aborted(queue: InputQueue) -> InputQueue:
            if calls.isdisjoint(queue.calls):
                return queue
            return InputQueue(_kept(queue.inputs, self._unfinished), queue.is_bulk)

        self._arrivals = [each for each in self._arrivals if each.id in self._unfinished]
        self._shared = without_aborted(self._shared)
        self._queues = deque(filter(None, map(without_aborted, self._queues)))
        if not self._unfinished:
            self._started = None

    def step(self) -> list[RequestOutput]:
        pack, reads = self._started or self._next_pack()
        is_started, self._started = self._started is not None, None
        found: list[tuple[Request, TokenOutputs | None]] = []
        with self._dropping_optional_bucket(pack):
            if not is_started:
                self._start(pack, reads)
            by_spec = (
                zip(own.requests, self._read(spec, own), strict=True) for spec, own in reads.items()
            )
            found = [each for own in by_spec for each in own if each[0].id in self._unfinished]
        outputs = [RequestOutput(request.id, values) for request, values in found if values]
        if spoilt := {request.id for request, values in found if values is None}:
            outputs += self._retry(pack, spoilt)
        self._unfinished.difference_update(output.id for output in outputs)
        if self._async and self._queues:
            following = self._next_pack()
            with self._dropping_optional_bucket(following[0]):
                self._start(*following)
                self._started = following
        return outputs

    def reset(self) -> None:
        self.abort(list(self._unfinished))

    def reset_prefix_cache(self) -> None:
        pass

    def load(self, weights: NamedWeights) -> None:
        self._wait()
        self._backend.load(weights)

    def prepare(self, decode: bool, everything: bool = False) -> None:
        if self._started:  # A check would overwrite its hidden states.
            self._queue_again(self._started[0].inputs)
            self._started = None
        self._wait()
        self._backend.prepare(False, everything)
        self._has_every_graph |= everything

    def close(self) -> None:
        with suppress(Exception):  # Nobody wants that forward's result any more.
            self._wait()
        self._backend.close()

    def _wait(self) -> None:
        if self._async:
            self._async.wait()

    @contextmanager
    def _dropping_optional_bucket(self, pack: Pack) -> Iterator[None]:
        """If an extra bucket's graphs cannot be built, its inputs wait for another pack."""
        try:
            yield
        except Error as error:
            if self.only_bucket or pack.bucket not in self._extra_buckets:
                raise
            _log.warning(
                "going on without the optional bucket %d:%d, since %s", *pack.bucket, error
            )
            self._extra_buckets.remove(pack.bucket)
            self._queue_again(pack.inputs)

    def _start(self, pack: Pack, reads: Mapping[OutputSpec, _Reads]) -> None:
        batch = self._batch(pack, reads)
        self._wait()
        (self._async.start_forward if self._async else self._backend.forward)(batch)
        tokens = sum(len(alike[0].prompt) for alike in pack.inputs)
        padding = len(batch.input_ids) - tokens + self._backend.padding
        self._stats += Stats(forwards=1, tokens_computed=tokens, tokens_padded=padding)

    def _next_pack(self) -> _Planned:
        if self._arrivals and not self._shared:
            self._shared, self._arrivals = InputQueue(distinct_inputs(self._arrivals)), []
        takes_shared = bool(self._shared) and (self._shared_is_due or not self._queues)
        queue = self._shared if takes_shared else self._queues.popleft()
        pack = queue.take(self._buckets_for(queue), self._work)
        if queue and not takes_shared:
            self._queues.append(queue)
        self._shared_is_due = not takes_shared
        return pack, _reads_of(pack)

    def _buckets_for(self, queue: InputQueue) -> list[Bucket]:
        """Those that the next pack may have. A short job takes the one that it must compile."""
        if self.only_bucket:
            return [self.only_bucket]
        buckets, longest = self._layout.buckets, queue.longest
        if not self._backend.static_shapes:  # Its attention skips other requests in any case.
            size = next(each.tokens for each in buckets if each.tokens >= longest)
            return [Bucket(size, size)]
        holding = [each for each in buckets if each.segment >= longest]
        if queue.is_bulk or self._has_every_graph or not self._layout.extra_buckets:
            return holding + [each for each in self._extra_buckets if each.segment >= longest]
        return holding[:1]

    def _batch(self, pack: Pack, reads: Mapping[OutputSpec, _Reads]) -> Batch:
        inputs = [alike[0] for alike in pack.inputs]
        starts = np.array(pack.starts, np.int32)
        lengths = np.array([len(each.prompt) for each in inputs], np.int32)
        ids = np.concatenate([each.prompt for each in inputs])
        types, start = np.zeros_like(ids), 0
        for each in inputs:
            if each.token_type_ids is not None:
                types[start : start + len(each.prompt)] = each.token_type_ids
            start += len(each.prompt)
        batch = encoder_batch(self._architecture, pack.bucket, starts, lengths, ids, types)
        embeds = None
        if given := [each.input_embeds for each in inputs if each.input_embeds is not None]:
            embeds = np.zeros((len(batch.input_ids), self._architecture.width), np.float32)
            embeds[slots_of(starts, lengths)] = np.concatenate(given)
        slots = np.concatenate([alike.slots for alike in reads.values()])
        layers = {layer for spec in reads for layer in spec.hidden_layers if layer is not None}
        wanted = np.flatnonzero(np.bincount(slots)).astype(np.int32)
        return replace(
            batch, wanted=wanted, hidden_layers=tuple(sorted(layers)), input_embeds=embeds
        )

    def _read(self, spec: OutputSpec, reads: _Reads) -> list[TokenOutputs | None]:
        """Each request's outputs, or None if they hold a NaN."""
        firsts, counts = np.array([reads.firsts, reads.counts], np.int32)
        if spec.mean:
            means = self._backend.mean_states(firsts, firsts + counts - 1)
            found, counts = TokenOutputs(hidden_states=means[:, None]), np.ones_like(counts)
        else:
            targets = np.concatenate([each.continuation for each in reads.requests])
            found = head.read(self._backend, spec, reads.slots, targets)
        bounds = [0, *np.cumsum(counts).tolist()]
        is_faulty = np.logical_or.reduceat(head.is_faulty(found), bounds[:-1]).tolist()
        parts = zip(found.split(bounds), is_faulty, strict=True)
        return [None if has_nan else values for values, has_nan in parts]

    def _retry(self, pack: Pack, spoilt: set[RequestId]) -> list[RequestOutput]:
        """A NaN spreads through a pack, so only an input that ran alone is known to be at fault."""
        if len(pack.inputs) == 1:
            return [RequestOutput.failure(request_id, faults.REASON) for request_id in spoilt]
        inputs = _kept(pack.inputs, spoilt)
        self._queue_again(inputs[: len(inputs) // 2])
        self._queue_again(inputs[len(inputs) // 2 :])
        return []

    def _queue_again(self, inputs: Iterable[Alike]) -> None:
        if queue := InputQueue(_kept(inputs, self._unfinished)):
            self._queues.append(queue)


def _kept(inputs: Iterable[Alike], wanted: set[RequestId]) -> list[Alike]:
    return list(filter(None, ([each for each in alike if each.id in wanted] for alike in inputs)))


def _reads_of(pack: Pack) -> dict[OutputSpec, _Reads]:
    by_spec: dict[OutputSpec, _Reads] = defaultdict(_Reads)
    for alike, start in zip(pack.inputs, pack.starts, strict=True):
        for request in alike:
            reads, position = by_spec[request.spec], request.position
            reads.requests.append(request)
            reads.firsts.append(start + (request.first_wanted if position is None else position))
            reads.counts.append(request.prompt_outputs)
    return by_spec
