"""Decides what each forward holds. It deals in integers only, and never touches a device.

A pack is the tokens of one prefill forward. A group is requests that are planned together, and a
chunk is the run of its plan that goes into one pack.

New requests get the first turn at prefill. A decode step holds a limited number of sequences, and
at most twice that number hold cache rows. The others wait as plain requests, and cost a step
nothing. A sequence is promised rows for its next tokens only. If a longer one finds the cache full,
a sequence is preempted, and is prefilled again later.
"""

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from logitpack.arrays import NO_IDS
from logitpack.backends.interface import Batch, Bucket, Keys, Layout, LocalKeys
from logitpack.engine import queues
from logitpack.engine.budget import SPARED_STATES, Budget, Claim
from logitpack.engine.decode import DecodeBatch, RunningSequence
from logitpack.engine.faults import Fault
from logitpack.engine.kv_cache import KVCacheManager
from logitpack.engine.prefill import Chunk, PrefillGroup
from logitpack.engine.queues import GroupQueues
from logitpack.engine.request import Request, RequestId

# A large call is planned by itself, so that small ones do not wait for their place in its order.
# One that does not generate is large if it has more unfinished requests than this.
_MOST_TO_MERGE = 64
# While there is other work, one suspect starts in this many steps. So a client that sends a NaN
# again as soon as it hears of the last one takes few of the forwards.
_STEPS_PER_SUSPECT = 16
# Room is made for this many of the first groups in each queue.
_CLAIMANTS_PER_QUEUE = 8


@dataclass
class Step:
    """Chunks to prefill or sequences to decode, and the forwards for them."""

    batches: Sequence[Batch]
    chunks: Sequence[Chunk] = ()
    sequences: Sequence[RunningSequence] = ()


class Scheduler:
    """Prefill and decode take turns, and so do the groups that are being prefilled."""

    def __init__(self, layout: Layout, prefix_cache: int, static_shapes: bool) -> None:
        self._layout, self._static_shapes = layout, static_shapes
        # A compiled back end allocates its caches whole, so leaving rows unused would save nothing.
        self.cache = KVCacheManager(
            layout.cache_rows, prefix_cache, layout.local, saves_memory=not static_shapes
        )
        self.requests: dict[RequestId, Request] = {}  # These are all that are unfinished.
        self._call_sizes = Counter[int]()  # Each call has this many of them.
        self.running: dict[RequestId, RunningSequence] = {}  # The oldest comes first.
        self._unplanned: list[Request] = []
        self._queues = GroupQueues(layout)
        self._group_of: dict[RequestId, PrefillGroup] = {}
        self._shrunk: dict[PrefillGroup, None] = {}  # Requests have just left these groups.
        self._decoding: DecodeBatch | None = None  # This is that of the last decode step.
        self._decode_is_due = False  # The last step was a prefill.
        # Requests that may have caused a NaN wait here, and hold no rows, until each runs alone.
        self._suspects = OrderedDict[RequestId, Request]()
        self._steps_to_suspect = 0
        # What a NaN has spoilt is tried again without new requests, which could spoil it again.
        self._spoilt_sequences: list[RequestId] = []

    def add(self, requests: Sequence[Request]) -> None:
        self._call_sizes.update(request.id[0] for request in requests)
        self._queue(requests)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        for request_id in request_ids:
            self._remove(request_id)
        if not self.requests:
            self._release_unused()

    def resumable(self, request_id: RequestId) -> Request:
        """The request in a form that goes on from where it is, once its rows are lost."""
        sequence = self.running.get(request_id)
        return sequence.resumable() if sequence else self.requests[request_id]

    def schedule(self) -> Step:
        if self._shrunk:
            self._drop_aborted()
        self._start_suspect()
        if self._unplanned:
            self._plan()
        step = None if self.running and self._decode_is_due else self._schedule_prefill()
        self._decode_is_due = step is not None
        return step or self._schedule_decode()

    def can_look_past(self, step: Step) -> bool:
        """Whether all the work is one group's to score, and goes on after this unfinished pack."""
        if len(step.chunks) != 1:
            return False
        last, group = step.chunks[0], step.chunks[0].group
        if group.generates or len(group.encoder_ids) or last.completed == len(group.requests):
            return False
        is_alone = len(self.requests) == group.remaining
        return is_alone and group.wanted_tokens == group.unfinished_tokens

    def schedule_after(self, step: Step) -> Step | None:
        """The pack after one that it `can_look_past`.

        Once `step` is finished, it is like any other. If `step` had a fault, `cancel` it first.
        """
        last, group = step.chunks[0], step.chunks[0].group
        # `step` still holds its rows, and a lack of others must not leave this pack half empty.
        if (rows := self.cache.available) < group.most_rows + self._layout.widest:
            return None
        local = self.cache.local
        if local and local.rows.available < local.layout.working_rows(self._layout.widest):
            return None
        for budget in self._budgets(rows, 0, Claim()):
            if chunk := group.schedule(budget, after=last):
                return Step(list(self._prefill_batches([chunk])), [chunk])
        return None

    def cancel(self, step: Step) -> None:
        """Give back the rows of a pack from `schedule_after`, which will be scheduled again."""
        for chunk in step.chunks:
            chunk.group.undo(chunk)

    def finish(
        self, step: Step, finished: Iterable[RequestId] = (), fault: Fault | None = None
    ) -> None:
        """Call this once the step's outputs have been read."""
        if fault:  # This comes first, as a removed sequence caches its rows.
            self._decoding = None
            for sequence in fault.sequences:
                sequence.undo(self.cache)
        for request_id in finished:
            self._remove(request_id)
        undone = set(fault.chunks) if fault else set()
        for chunk in step.chunks:
            if chunk not in undone:
                self._advance(chunk)
        if fault:
            self._undo(fault)
        self._release_unused()

    def _queue(self, requests: Sequence[Request]) -> None:
        self.requests |= {request.id: request for request in requests}
        self._unplanned += requests

    def _remove(self, request_id: RequestId) -> None:
        """Forget a request that has finished, or that nobody wants any more."""
        if request_id in self.requests:
            self._withdraw(request_id)
            self._suspects.pop(request_id, None)
            del self.requests[request_id]
            call = request_id[0]
            self._call_sizes[call] -= 1
            if not self._call_sizes[call]:
                del self._call_sizes[call]

    def _withdraw(self, request_id: RequestId) -> None:
        """Take a request out of decode, or out of its group."""
        if sequence := self.running.pop(request_id, None):
            sequence.close(self.cache)
        elif group := self._group_of.pop(request_id, None):
            group.wanted_tokens -= _tokens(self.requests[request_id])
            self._shrunk[group] = None

    def _advance(self, chunk: Chunk) -> None:
        group = chunk.group
        if self.cache.local and chunk.local:
            for path, is_fallback in chunk.local.checkpoints:
                self.cache.local.checkpoint(path, is_fallback)
        prompts = group.prompts(chunk) if group.generates else ()
        for request, rows in prompts:
            if self._group_of.get(request.id) is group:
                self._withdraw(request.id)
                self.running[request.id] = RunningSequence(request, rows, group.root, self.cache)
        group.advance(chunk)
        self._queues.end_turn(group)
        if group.is_done:
            group.close()

    def _undo(self, fault: Fault) -> None:
        """Take out the suspects. The other requests lose only their part of this step."""
        for chunk in fault.encodings:
            self.cache.uncache(chunk.encoded.rows)
        for chunk in fault.chunks:
            chunk.group.undo(chunk)
        for request in fault.suspects:
            if request.id in self.requests:  # A plan may hold requests that have been aborted.
                suspect = replace(self.resumable(request.id), isolated=True)
                self._withdraw(request.id)
                self.requests[request.id] = self._suspects[request.id] = suspect

        # A group that held a suspect may hold more, so it does not go on beside the victims.
        victims, sources, encoding = [], [], []
        in_doubt = set(fault.encodings)
        for chunk in fault.chunks:
            group = chunk.group
            if group.wanted_tokens < group.unfinished_tokens:
                self._prune(group)
                sources.append(group)
            elif chunk in in_doubt:
                encoding.append(group)
            else:
                victims.append(group)
        self._queues.set_apart(victims)
        self._queues.set_apart([group for group in sources if not group.is_done], is_source=True)
        # One of these encoder inputs is at fault, so each half of them is tried by itself.
        self._queues.set_apart(encoding[: len(encoding) // 2])
        self._queues.set_apart(encoding[len(encoding) // 2 :])
        if fault.sequences:
            self._spoilt_sequences = [sequence.request.id for sequence in fault.sequences]

    def _start_suspect(self) -> None:
        self._steps_to_suspect -= 1
        is_idle = len(self._suspects) == len(self.requests)
        if self._suspects and (is_idle or self._steps_to_suspect <= 0):
            self._unplanned.append(self._suspects.popitem(last=False)[1])
            self._steps_to_suspect = _STEPS_PER_SUSPECT

    def _release_unused(self) -> None:
        if not self.requests:
            self._unplanned, self._decoding = [], None
            self._drop_aborted()
            self._queues.clear()
        self.cache.trim()

    def _plan(self) -> None:
        """Make groups of new requests. Only small calls share a group with each other."""
        by_call: dict[int, list[Request]] = defaultdict(list)
        for request in self._unplanned:
            if request.id in self.requests:
                by_call[request.id[0]].append(request)
        self._unplanned = []
        groups: dict[tuple[Any, ...], list[Request]] = defaultdict(list)
        for call, requests in by_call.items():
            usual = ("small", None) if self._is_small(requests) else ("large", call)
            for request in requests:
                # Requests with different values here are never planned together.
                kind = ("isolated", request.id) if request.isolated else usual
                source = None if request.encoder_ids is None else request.encoder_ids.tobytes()
                key = *kind, request.sampling is None, request.spec, request.salt, source
                groups[key].append(request)
        for key, members in groups.items():
            group = PrefillGroup(members, self.cache)
            self._group_of.update((request.id, group) for request in members)
            self._queues.add(group, key[0])

    def _is_small(self, requests: Sequence[Request]) -> bool:
        """`requests` are the unplanned ones of one call."""
        most = queues.FEW_GENERATIONS if requests[0].sampling else _MOST_TO_MERGE
        if self._call_sizes[requests[0].id[0]] > most:
            return False
        return len(requests) == 1 or sum(map(_tokens, requests)) <= 8 * self._layout.widest

    def _drop_aborted(self) -> None:
        """Plan a group again without its aborted requests, once they are half of its work."""
        shrunk, self._shrunk = self._shrunk, {}
        for group in shrunk:
            if not group.is_done and 2 * group.wanted_tokens <= group.unfinished_tokens:
                self._prune(group)

    def _prune(self, group: PrefillGroup) -> None:
        group.keep(lambda request: self._group_of.get(request.id) is group)
        if group.is_done:
            self._queues.discard(group)

    def _schedule_prefill(self) -> Step | None:
        if not self._group_of:
            return None
        layout, claim = self._layout, self._make_room()
        rows, most = self._unpromised_rows(), layout.decode_buckets[-1].tokens
        # Prompts are prefilled ahead of need, so that their packs are full.
        places = 2 * most - len(self.running)
        if len(self.running) >= most:
            places = min(places, claim.sequences)
        for lane in self._queues.lanes():
            for budget in self._budgets(rows, places, claim):
                if chunks := self._queues.fill(lane, budget):
                    return Step(list(self._prefill_batches(chunks)), chunks)
        return None

    def _budgets(self, rows: int, sequences: int, claim: Claim) -> Iterator[Budget]:
        """The widest bucket may read too few cache rows for a long sequence. Then the next does."""
        layout = self._layout
        for limits in map(self._limits, reversed(layout.buckets)):
            budget = Budget(
                tokens=limits.tokens,
                cached_keys=limits.cache_rows,
                encoded_keys=layout.encoder_tokens,
                rows=rows,
                spared_rows=layout.widest,
                sequences=sequences,
                claim=claim,
            )
            if local := layout.local:
                budget.local_rows = self._unpromised_local_rows()
                budget.local_keys = local.pack_keys if self._static_shapes else local.rows
                budget.states, budget.state_holders = local.pack_states, self._state_holders()
            yield budget

    def _unpromised_rows(self) -> int:
        running = self.running.values()
        return self.cache.available - sum(s.request.decode_rows(len(s.generated)) for s in running)

    def _unpromised_local_rows(self) -> int:
        if not (local := self.cache.local):
            return sys.maxsize
        needed = (each.request.decode_rows(len(each.generated)) for each in self.running.values())
        return local.rows.available - sum(min(rows, local.layout.promised_rows) for rows in needed)

    def _state_holders(self) -> int:
        """How many more groups and sequences may hold a state, beside a pack's and a new one."""
        local = self._layout.local
        if not local or not local.states:
            return sys.maxsize
        return local.states - local.pack_states - 1 - self._queues.started - len(self.running)

    def _make_room(self) -> Claim:
        """Preempt the sequences of large calls, as far as others may claim their rows or places."""
        layout = self._layout
        while self.running and len(self._call_sizes) > 1:
            groups = self._queues.next_up(_CLAIMANTS_PER_QUEUE)
            claim = queues.claim_of(groups, self.running, self._call_sizes, layout.widest)
            if local := layout.local:
                most = local.working_rows(layout.widest)
                claim = claim._replace(local_rows=min(claim.rows, most))
            spared = layout.widest if claim.sequences else 0
            has_rows = claim.rows + spared <= self._unpromised_rows()
            has_local_rows = claim.local_rows + spared <= self._unpromised_local_rows()
            places = 2 * layout.decode_buckets[-1].tokens - len(self.running)
            places = min(places, max(self._state_holders() - SPARED_STATES - 1, 0))
            if claim == Claim() or (has_rows and has_local_rows and claim.sequences <= places):
                return claim
            self._preempt()
        return Claim()

    def _preempt(self) -> None:
        """A sequence gives up its rows, and is prefilled again when there is room."""
        request = self.resumable(queues.next_to_preempt(self.running, self._call_sizes))
        self._withdraw(request.id)
        self._queue([request])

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
        read_slots = np.concatenate([chunk.read_slots for chunk in chunks])
        local = [chunk.local.keys for chunk in chunks if chunk.local]
        if len(own.rows):
            yield Batch(
                "prefill",
                self._smallest(self._layout.buckets, own, cached),
                np.concatenate([chunk.input_ids for chunk in chunks]),
                own,
                cached,
                Keys.concatenate([chunk.encoded for chunk in chunks]),
                np.flatnonzero(np.bincount(read_slots)).astype(np.int32),
                tuple(sorted(layer for layer in layers if layer is not None)),
                local=LocalKeys.concatenate(local) if local else None,
                found_prefix=any(chunk.tokens_cached for chunk in chunks),
                planned_tokens=max(len(chunk.group.plan) for chunk in chunks),
            )

    def _schedule_decode(self) -> Step:
        layout = self._layout
        limits = self._limits(layout.decode_buckets[-1])
        local = self.cache.local
        if local:
            for sequence in self.running.values():
                sequence.shorten_tail(local)
        while self._available_rows() < min(len(self.running), limits.tokens):
            self._preempt()
        if not (chosen := self._next_sequences()[: limits.tokens]):
            assert self._unplanned or not self.requests, "the scheduler is stuck"
            return Step(())
        most_encoded = layout.encoder_tokens if self._static_shapes else layout.cache_rows
        decoding = self._decoding
        while True:
            if not decoding or decoding.chosen != chosen or decoding.is_used_up:
                decoding = DecodeBatch(chosen)
            encoded = decoding.encoded
            excess = max(
                decoding.cached_count / limits.cache_rows, len(encoded.rows) / most_encoded
            )
            if excess <= 1:
                break
            chosen = chosen[: max(int(len(chosen) / excess), 1)]

        self._decoding, sequences = decoding, decoding.sequences
        own, cached = decoding.advance(self.cache.allocate(len(sequences)))
        input_ids = np.array([sequence.last_token for sequence in sequences], np.int32)
        bucket = self._smallest(layout.decode_buckets, own, cached)
        keys = decoding.local_keys(local, own, cached) if local else None
        batch = Batch("decode", bucket, input_ids, own, cached, encoded, decoding.slots, local=keys)
        return Step([batch], sequences=sequences)

    def _available_rows(self) -> int:
        """How many more tokens could have a row in every layer."""
        cache = self.cache
        return min(cache.available, cache.local.rows.available) if cache.local else cache.available

    def _next_sequences(self) -> list[RunningSequence]:
        """The sequences that the next decode step may hold, in the order of their claim to it."""
        running = self.running
        spoilt, self._spoilt_sequences = self._spoilt_sequences, []
        if again := [running[key] for key in spoilt if key in running]:
            return again
        if isolated := [each for each in running.values() if each.isolated]:
            return isolated[:1]
        if len(self._call_sizes) == 1:
            return list(running.values())
        return [running[key] for key in queues.decode_order(running)]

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


def _tokens(request: Request) -> int:
    return request.length + 1
