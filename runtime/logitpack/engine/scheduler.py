"""Decides what each forward holds. It deals in integers only, and never touches a device."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, product
from typing import Any

import numpy as np

from logitpack.arrays import NO_IDS
from logitpack.backends.backend import Layout
from logitpack.backends.batch import Batch, Bucket, Keys
from logitpack.engine.decode import RunningSequence, attended_keys
from logitpack.engine.kv_cache import KVCacheManager
from logitpack.engine.prefill import Budget, Chunk, PrefillGroup
from logitpack.engine.request import Request, RequestId

# A submission of more requests than this is planned by itself, so that the small ones that arrive
# with it do not wait for their place in its order.
_MOST_TO_MERGE = 64


@dataclass
class Step:
    """Chunks to prefill, sequences to decode or images to encode, and the forwards for them."""

    batches: Sequence[Batch]
    chunks: Sequence[Chunk] = ()
    sequences: Sequence[RunningSequence] = ()
    images: Sequence[Request] = ()


class Scheduler:
    """Prefill and decode take turns, and so do the groups that are being prefilled.

    A group starts only if the KV cache can hold its longest sequence beside those of the other
    started groups, with one pack to spare. Running sequences always end or can be preempted, so
    every started group can finish.
    """

    def __init__(self, layout: Layout, prefix_cache: int, static_shapes: bool) -> None:
        self._layout, self._static_shapes = layout, static_shapes
        self.cache = KVCacheManager(layout.cache_rows, prefix_cache)
        self.requests: dict[RequestId, Request] = {}  # all that are unfinished
        self.running: dict[RequestId, RunningSequence] = {}  # oldest first
        self._submissions: list[Sequence[Request]] = []  # not yet planned
        # Each kind has a queue, so that large calls and generation hold up nothing else. The keys
        # say whether the submission was large, and whether it generates.
        self._waiting = {kind: deque[PrefillGroup]() for kind in product((False, True), repeat=2)}
        self._isolated, self._started = deque[PrefillGroup](), deque[PrefillGroup]()
        self._has_aborted = False  # A planned group may still hold an aborted request.
        self._decode_is_due = False  # The last step was a prefill.
        self._images = deque[Request]()

    def add(self, requests: Sequence[Request]) -> None:
        self.requests.update((request.id, request) for request in requests)
        self._submissions.append(requests)

    def remove(self, request_id: RequestId) -> None:
        """Forget a request that has finished, or that nobody wants any more."""
        if sequence := self.running.pop(request_id, None):
            sequence.close(self.cache)
        self.requests.pop(request_id, None)

    def abort(self, request_id: RequestId) -> None:
        self._has_aborted |= request_id in self.requests and request_id not in self.running
        self.remove(request_id)
        if not self.requests:
            self._release_unused()

    def schedule(self) -> Step:
        if self._has_aborted:
            self._drop_aborted()
        self._plan_submissions()
        if self._images:
            return self._schedule_images()
        step = None if self.running and self._decode_is_due else self._schedule_prefill()
        self._decode_is_due = step is not None
        return step or self._schedule_decode()

    def finish(self, step: Step) -> None:
        """Call this once the step's outputs have been read."""
        for chunk in step.chunks:
            group = chunk.group
            for request, rows in group.prompts(chunk) if group.generates else ():
                if request.id in self.requests:
                    sequence = RunningSequence(request, self.cache.hold(rows), group.root)
                    self.running[request.id] = sequence
            group.advance(chunk)
            self._started.remove(group)
            if group.is_done:
                group.close()
            else:
                self._started.append(group)
        self._release_unused()

    def _release_unused(self) -> None:
        if not self.requests:
            self._submissions = []
            self._images.clear()
            self._drop_aborted()
        self.cache.trim()

    def _plan_submissions(self) -> None:
        """Make groups of new requests. Only small submissions share a group with each other."""
        groups: dict[tuple[Any, ...], list[Request]] = defaultdict(list)
        for number, requests in enumerate(self._submissions):
            is_small = len(requests) <= _MOST_TO_MERGE and (
                len(requests) == 1 or _tokens(requests) <= 8 * self._layout.widest
            )
            for request in requests:
                if request.input_embeds is not None:
                    self._images.append(request)
                elif request.id in self.requests:
                    # Requests with different values here are never planned together.
                    apart = request.id if request.isolated else None if is_small else number
                    source = None if request.encoder_ids is None else request.encoder_ids.tobytes()
                    groups[apart, request.sampling is None, request.spec, source].append(request)
        self._submissions = []
        for (apart, *_), members in groups.items():
            group = PrefillGroup(members, self.cache)
            is_large = apart is not None
            queue = self._isolated if group.isolated else self._waiting[is_large, group.generates]
            queue.append(group)

    def _drop_aborted(self) -> None:
        """Plan a group again without its aborted requests, once they are half of its work."""
        self._has_aborted = False
        for queue in (*self._waiting.values(), self._isolated, self._started):
            for group in [queue.popleft() for _ in range(len(queue))]:
                unfinished = group.unfinished()
                wanted = [request for request in unfinished if request.id in self.requests]
                if 2 * _tokens(wanted) > _tokens(unfinished):
                    queue.append(group)
                    self._has_aborted |= len(wanted) < len(unfinished)
                else:
                    group.close()
                    self._submissions += [wanted] if wanted else []

    def _schedule_prefill(self) -> Step | None:
        if not (self._started or self._isolated or any(self._waiting.values())):
            return None
        layout, running = self._layout, self.running.values()
        promised = sum(each.request.decode_rows(len(each.generated)) for each in running)
        most = layout.decode_buckets[-1].tokens
        # The widest bucket may read too few cache rows for a long sequence. Then the next is tried.
        for limits in map(self._limits, reversed(layout.buckets)):
            budget = Budget(
                tokens=limits.tokens,
                cached_keys=limits.cache_rows,
                encoded_keys=layout.encoder_tokens,
                rows=self.cache.available - promised,
                spared_rows=layout.widest,
                # Prompts are prefilled ahead of need, so that their packs are full.
                sequences=2 * most - len(running) if len(running) < most else 0,
            )
            scheduled = (group.schedule(budget) for group in self._in_turn(budget))
            if chunks := [chunk for chunk in scheduled if chunk]:
                return Step(list(self._prefill_batches(chunks)), chunks)
        return None

    def _in_turn(self, budget: Budget) -> Iterator[PrefillGroup]:
        """The groups that may use `budget`, in order."""
        older = list(self._started)
        if self._isolated or any(group.isolated for group in older):
            yield from older[:1] or islice(self._start(self._isolated, budget, 0), 1)
            return
        # New groups go first, until they have half of the pack. Then come the started groups, and
        # then more new ones if there is room.
        for groups, share in ((older, budget.tokens // 2), ([], 0)):
            for queue in self._waiting.values():
                yield from self._start(queue, budget, share)
            yield from (group for group in groups if budget.tokens)

    def _start(
        self, queue: deque[PrefillGroup], budget: Budget, share: int
    ) -> Iterator[PrefillGroup]:
        """Start groups from the front of `queue` while more than `share` tokens are left."""
        layout = self._layout
        room = layout.cache_rows - layout.widest - sum(each.most_rows for each in self._started)
        while queue and budget.tokens > share and queue[0].may_use(budget):
            if (room := room - queue[0].most_rows) < 0:
                break
            self._started.append(queue.popleft())
            yield self._started[-1]

    def _prefill_batches(self, chunks: Sequence[Chunk]) -> Iterator[Batch]:
        if encoding := [chunk for chunk in chunks if len(chunk.to_encode)]:
            ends = accumulate(len(chunk.to_encode) for chunk in encoding)
            spans = (
                Keys.spanning(chunk.encoded.rows, end - len(chunk.to_encode), end)
                for chunk, end in zip(encoding, ends, strict=True)
            )
            input_ids = np.concatenate([chunk.to_encode for chunk in encoding])
            bucket, own = Bucket(self._layout.encoder_tokens, 0), Keys.concatenate(list(spans))
            yield Batch("encoder", bucket, input_ids, own, Keys(), Keys(), NO_IDS)
        own = Keys.concatenate([chunk.own for chunk in chunks])
        cached = Keys.concatenate([chunk.cached for chunk in chunks])
        layers = {layer for chunk in chunks for layer in chunk.group.spec.hidden_layers}
        if len(own.rows):
            yield Batch(
                "prefill",
                self._smallest(self._layout.buckets, own, cached),
                np.concatenate([chunk.input_ids for chunk in chunks]),
                own,
                cached,
                Keys.concatenate([chunk.encoded for chunk in chunks]),
                np.unique(np.concatenate([chunk.read_slots for chunk in chunks])),
                tuple(sorted(layer for layer in layers if layer is not None)),
            )

    def _schedule_images(self) -> Step:
        """As many whole images as fit in a pack. All images of one model have the same length."""
        bucket, length = self._layout.buckets[-1], self._images[0].length
        most = 1 if self._images[0].isolated else bucket.tokens // length
        taken = [self._images.popleft() for _ in range(min(most, len(self._images)))]
        if not (images := [each for each in taken if each.id in self.requests]):
            return Step(())
        rows = self.cache.allocate(len(images) * length)
        self.cache.release(rows)  # No later forward reads them.
        starts = np.arange(0, len(rows), length, dtype=np.int32)
        spans = [Keys.spanning(rows[at : at + length], at, at + length) for at in starts.tolist()]
        ids = np.concatenate([each.prompt for each in images])
        embeds = np.concatenate([r.input_embeds for r in images if r.input_embeds is not None])
        own = Keys.concatenate(spans)
        batch = Batch("prefill", bucket, ids, own, Keys(), Keys(), starts, input_embeds=embeds)
        return Step([batch], images=images)

    def _schedule_decode(self) -> Step:
        layout = self._layout
        limits = self._limits(layout.decode_buckets[-1])
        while self.cache.available < min(len(self.running), limits.tokens):
            # The youngest gives up its rows, and is prefilled again when there is room.
            sequence = self.running.pop(next(reversed(self.running)))
            sequence.close(self.cache)
            self.add([sequence.resumable()])
        running = list(self.running.values())
        chosen = [each for each in running if each.isolated][:1] or running[: limits.tokens]
        if not chosen:
            assert self._submissions or not self.requests, "the scheduler is stuck"
            return Step(())
        most_encoded = layout.encoder_tokens if self._static_shapes else layout.cache_rows
        while True:
            # In this order, the sequences that share rows are neighbours.
            sequences = sorted(chosen, key=lambda sequence: sequence.rows.tobytes())
            cached, encoded = attended_keys(sequences)
            excess = max(len(cached.rows) / limits.cache_rows, len(encoded.rows) / most_encoded)
            if excess <= 1:
                break
            chosen = chosen[: max(int(len(chosen) / excess), 1)]

        slots, rows = np.arange(len(sequences), dtype=np.int32), self.cache.allocate(len(sequences))
        positions = [len(each.rows) - each.request.encoder_length for each in sequences]
        own = Keys(rows, slots, slots + 1, np.array(positions, np.int32))
        for sequence, row in zip(sequences, rows, strict=True):
            sequence.rows = np.append(sequence.rows, row)
        input_ids = np.array([sequence.last_token for sequence in sequences], np.int32)
        bucket = self._smallest(layout.decode_buckets, own, cached)
        return Step(
            [Batch("decode", bucket, input_ids, own, cached, encoded, slots)], (), sequences
        )

    def _limits(self, bucket: Bucket) -> Bucket:
        """Without static shapes, a forward may read any number of cached rows."""
        return bucket if self._static_shapes else Bucket(bucket.tokens, self._layout.cache_rows)

    def _smallest(self, buckets: Sequence[Bucket], own: Keys, cached: Keys) -> Bucket:
        return next(
            bucket
            for bucket in buckets
            if bucket.tokens >= len(own.rows)
            and self._limits(bucket).cache_rows >= len(cached.rows)
        )


def _tokens(requests: Iterable[Request]) -> int:
    return sum(request.length + 1 for request in requests)
