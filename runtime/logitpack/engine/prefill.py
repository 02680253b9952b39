"""Cuts a plan into chunks, leaving out the tokens that the prefix cache already has."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitpack.arrays import NO_IDS, NO_ROW, Ids, Mask
from logitpack.backends.interface import Keys
from logitpack.engine.budget import Budget
from logitpack.engine.candidates import Candidates
from logitpack.engine.kv_cache import KVCacheManager, empty_prefix
from logitpack.engine.local_cache import Held
from logitpack.engine.local_prefill import Ends, LocalChunk, LocalReads
from logitpack.engine.plan import Plan
from logitpack.engine.request import Request, TokenOutputs

TO_SAMPLE = -1  # This is a read's target until the token has been sampled.


class _Reserved(NamedTuple):
    """Rows for the next tokens of the generations that a chunk starts."""

    rows: int = 0
    local_rows: int = 0


@dataclass(eq=False)
class Chunk:
    """A run of a plan's nodes, led by those of their ancestors that earlier chunks computed."""

    group: "PrefillGroup"
    nodes: Ids  # These are indices into the plan.
    keys: Keys  # Each node has one. If no new token sees it, its span is empty.
    is_new: Mask  # This forward computes these nodes.
    unchanged: int  # This many of `nodes`, at the start, keep the rows of earlier chunks.
    stop: int  # The plan goes on at this node.
    completed: int  # This many of the sorted requests are done after this chunk.
    # One for each read: the index of its node in `nodes`, its request, and the token to score.
    read_places: Ids
    read_requests: Ids
    read_targets: Ids
    encoded: Keys  # All of this chunk's slots see the encoder's output.
    to_encode: Ids  # This is the encoder's input, if this step must compute that output.
    takes_encoded: bool  # The group took the rows of that output for this chunk.
    tokens_cached: int  # The prefix cache saved this many tokens from being computed.
    local: LocalChunk | None

    @property
    def input_ids(self) -> Ids:
        return self.group.plan.input_ids.take(self.nodes[self.is_new])

    @cached_property
    def own(self) -> Keys:
        return self.keys.where(self.is_new)

    @cached_property
    def cached(self) -> Keys:
        return self.keys.where(~self.is_new & (self.keys.start_ids < self.keys.end_ids))

    @cached_property
    def read_is_new(self) -> Mask:
        return self.is_new[self.read_places]

    @cached_property
    def read_slots(self) -> Ids:
        """The slots of the reads that the prefix cache cannot answer."""
        return self.keys.start_ids[self.read_places[self.read_is_new]]


class PrefillGroup:
    """Requests that are planned together. They agree in their spec, salt and encoder input.

    Between chunks it holds only the path from the root to the next node: in depth-first order,
    that is all that later nodes can see of earlier ones.
    """

    requests: Sequence[Request]
    plan: Plan

    def __init__(self, requests: Sequence[Request], cache: KVCacheManager) -> None:
        first = requests[0]
        self._cache = cache
        self.spec, self.generates = first.spec, first.sampling is not None
        self.isolated, self.is_cacheable = first.isolated, True
        self.call = first.id[0]  # Only small calls share a group.
        self._will_be_extended = any(each.will_be_extended for each in requests)
        self.encoder_ids = NO_IDS if first.encoder_ids is None else first.encoder_ids
        self._encoder_rows = NO_IDS
        self._salt = first.salt
        self.root = empty_prefix(self._salt)  # Their tokens follow this prefix in the prefix cache.
        self.samples_last = any(each.last_sampling for each in requests)
        self._next_node = 0
        self._path_nodes, self._path_rows = NO_IDS, NO_IDS
        self._held = Held()  # It holds the last tail of that path, in the local layers.
        # By request, the outputs that earlier chunks gave.
        self._partial: dict[int, list[TokenOutputs]] = defaultdict(list)
        self._make_plan(requests)
        # The tokens of the unfinished requests that are still wanted. The scheduler lowers it.
        self.wanted_tokens = self.unfinished_tokens

    @property
    def remaining(self) -> int:
        return len(self.requests) - self._completed

    @property
    def is_done(self) -> bool:
        return not self.remaining

    @property
    def unfinished_tokens(self) -> int:
        return int(self._tokens_before[-1] - self._tokens_before[self._completed])

    @property
    def next_call(self) -> int:
        return self._next_request.id[0]

    @property
    def wants_inner_layers_only(self) -> bool:
        return bool(self.spec.hidden_layers) and None not in self.spec.hidden_layers

    @property
    def _caches_leaves(self) -> bool:
        """The leaves of a large call would only push each other out of the cache."""
        return self.generates or self._will_be_extended or len(self.plan) <= self._cache.capacity

    @property
    def _missing_rows(self) -> int:
        return self.most_rows - len(self._encoder_rows) - len(self._path_rows)

    @property
    def _next_request(self) -> Request:
        return self.requests[int(self.plan.order[self._completed])]

    def unfinished(self) -> list[Request]:
        return [self.requests[index] for index in self.plan.order[self._completed :].tolist()]

    def requests_with(self, nodes: Ids) -> list[Request]:
        """The requests in which any of `nodes` lies."""
        runs = set(zip(*(each.tolist() for each in self.plan.places_of(nodes)), strict=True))
        places = sorted({place for run in runs for place in range(*run)})
        return [self.requests[index] for index in self.plan.order[places].tolist()]

    def rows_to_score(self, pack: int) -> int:
        """How many more rows it needs to fill a pack, and to finish its longest sequence."""
        return max(self._missing_rows, min(len(self.plan) - self._next_node, pack))

    def rows_to_start(self, sequences: int) -> int:
        """About how many more rows it needs to start some of its generations."""
        nodes = (len(self.plan) - self._next_node) // self.remaining
        return self._missing_rows + (sequences - 1) * (nodes + self._next_request.decode_rows())

    def close(self) -> None:
        self._hold_tail(NO_IDS)
        self._cache.release(np.concatenate([self._encoder_rows, self._path_rows]))

    def _may_use(self, budget: Budget) -> bool:
        has_place = not self.generates or budget.sequences_for(self) > 0
        return has_place and len(self.encoder_ids) <= budget.encoded_keys

    def schedule(self, budget: Budget, after: Chunk | None = None) -> Chunk | None:
        """Take from `budget` as much as fits. The result is None if no progress is possible.

        With `after`, it is the chunk after that one, past which the group has yet to advance.
        """
        plan, start, done = self.plan, self._next_node, self._completed
        path_nodes, path_rows = self._path_nodes, self._path_rows
        if after:
            start, done = after.stop, after.completed
            path_nodes, path_rows = self._path_after(after)
        # The encoder's output needs this many rows, until the group's first chunk takes them.
        missing = len(self.encoder_ids) - len(self._encoder_rows)
        if not self._may_use(budget) or missing > max(budget.rows_for(self), 0):
            return None
        to_encode = self.encoder_ids if missing and not self._find_encoder_rows() else NO_IDS
        budget.rows -= missing
        reach = slice(start, start + max(budget.rows_for(self), 0))
        hits = self._cache.match(self.root, path_rows, plan, reach, budget.tokens)
        read_nodes, read_requests, read_indices = plan.reads(start, start + len(hits))
        targets = plan.targets(read_requests, read_indices) if self.spec.top_k else read_indices
        if self.samples_last:
            targets[read_indices == self._sampled_reads[read_requests]] = TO_SAMPLE
        is_new = hits == NO_ROW
        # A cached token is computed again if an output is wanted of it that the cache lacks.
        known = self._cache.predictions.has(hits[read_nodes - start], self.spec, targets)
        is_new[read_nodes[~known] - start] = True

        ahead = Candidates(plan, path_nodes, path_rows, start, hits, is_new)
        offset = start - len(path_nodes)  # Node i of the plan is candidate i - offset.
        if local := self._cache.local:
            stops = plan.stops[done : plan.stops.searchsorted(start + len(hits), "right")]
            last_nodes, first_reads = stops[stops > 0] - 1, read_nodes[read_indices == 0]
            ahead.read_local_layers(local, last_nodes - offset if self.generates else NO_IDS)
            if after and ahead.repeated(ahead.ancestors):
                return None
        count = ahead.fitting(budget, self)
        budget.rows -= (repeated := ahead.repeated(count))
        stop, completed, reserved = start, done, _Reserved()
        if count >= ahead.ancestors:
            fitting = min(offset + count, start + max(budget.rows_for(self), 0))
            stop, completed, reserved = self._admit(fitting, budget, ahead.local)
            count = stop - offset
        if (stop, completed) == (start, done) and not (missing or repeated):
            return None

        keys, local_chunk = ahead.take(count, self._cache, budget.first_slot), None
        tokens = int(np.count_nonzero(ahead.is_new))
        if ahead.local:
            distances = plan.lengths[plan.places_of(ahead.nodes)[0]] - keys.cache_ids - 1
            ends = Ends(np.append(last_nodes, first_reads) - offset, distances)
            budget.local_rows -= ahead.local.rows_taken(count) + reserved.local_rows
            local_chunk = ahead.local.take(
                keys, ahead.is_new, count, ends if self._caches_leaves else None
            )
            budget.local_keys -= len(local_chunk.keys.cached.rows)
            budget.states -= len(local_chunk.held.states)
        kept = read_nodes < stop
        encoded, first = Keys(), budget.first_slot
        if len(self._encoder_rows):
            encoded = Keys.spanning(self._encoder_rows, first, first + tokens)
        chunk = Chunk(
            group=self,
            nodes=ahead.nodes,
            keys=keys,
            is_new=ahead.is_new,
            unchanged=ahead.unchanged,
            stop=stop,
            completed=completed,
            read_places=read_nodes[kept] - offset,
            read_requests=read_requests[kept],
            read_targets=targets[kept],
            encoded=encoded,
            to_encode=to_encode,
            takes_encoded=missing > 0,
            tokens_cached=stop - start - tokens + repeated + missing - len(to_encode),
            local=local_chunk,
        )
        budget.encoded_keys -= len(self.encoder_ids)
        budget.first_slot += tokens
        budget.tokens -= tokens
        budget.cached_keys -= len(chunk.cached.rows)
        budget.rows -= stop - start + reserved.rows
        if self.generates:
            budget.sequences -= completed - done
            budget.state_holders -= completed - done
        return chunk

    def outputs(self, chunk: Chunk, computed: TokenOutputs) -> list[tuple[Request, TokenOutputs]]:
        """Add the outputs of `chunk.read_slots`, and return the requests that are complete."""
        rows, is_new = chunk.keys.rows[chunk.read_places], chunk.read_is_new
        if self.spec.top_k and is_new.any():
            self._cache.predictions.store(rows[is_new], self.spec, computed)
        if not is_new.all():
            values = self._cache.predictions.get(rows, self.spec, chunk.read_targets)
            for field, new in zip(values, computed, strict=True):
                if new is not None:
                    field[is_new] = new
            computed = values
        readers = chunk.read_requests
        changes = ((readers[1:] != readers[:-1]).nonzero()[0] + 1).tolist()
        bounds = [0, *changes, len(rows)] if len(rows) else []
        for index, part in zip(readers[bounds[:-1]].tolist(), computed.split(bounds), strict=True):
            self._partial[index].append(part)
        return [
            (self.requests[index], TokenOutputs.concatenate(self._partial.pop(index)))
            for index in self.plan.order[self._completed : chunk.completed].tolist()
        ]

    def prompts(self, chunk: Chunk) -> Iterator[tuple[Request, Ids]]:
        """The requests that can now decode, each with the rows that it attends to."""
        end_ids = self.plan.end_ids[chunk.nodes]
        for place in range(self._completed, chunk.completed):
            last = self.plan.stops[place] - 1
            rows = chunk.keys.rows[(chunk.nodes <= last) & (last < end_ids)]
            yield self.requests[self.plan.order[place]], np.append(self._encoder_rows, rows)

    def advance(self, chunk: Chunk) -> None:
        """Cache what the forward computed, and let go of all but the path to the next node."""
        plan, cache = self.plan, self._cache
        nodes, rows = chunk.nodes[chunk.unchanged :], chunk.keys.rows[chunk.unchanged :]
        whole = len(plan) + len(self.encoder_ids)
        cache.temporary_capacity = whole if self._will_be_extended else 0
        if not self._caches_leaves:
            shared = plan.is_shared(nodes)
            nodes, rows = nodes[shared], rows[shared]
        if chunk.is_new.any() and self.is_cacheable:
            tokens, depths = plan.input_ids.take(nodes), plan.cache_ids.take(nodes)
            cache.insert(self.root, self._path_rows[: chunk.unchanged], tokens, depths, rows)
        self._next_node, self._completed = chunk.stop, chunk.completed
        replaced = self._path_rows[chunk.unchanged :]
        self._path_nodes, self._path_rows = self._path_after(chunk)
        cache.hold(self._path_rows)
        if cache.local and chunk.local:
            self._hold_tail(self._path_rows)
            cache.local.release(chunk.local.held)
        cache.release(chunk.keys.rows)
        if len(replaced):
            cache.release(replaced)

    def undo(self, chunk: Chunk) -> None:
        """Let go of a chunk's rows in place of `advance`, so that its nodes are scheduled again."""
        if self._cache.local and chunk.local:
            self._cache.local.release(chunk.local.held)
        self._cache.release(chunk.keys.rows[chunk.unchanged :])
        if chunk.takes_encoded:
            self._cache.release(self._encoder_rows)
            self._encoder_rows, self.root = NO_IDS, empty_prefix(self._salt)

    def keep(self, is_wanted: Callable[[Request], bool]) -> None:
        """Plan again with only some of the unfinished requests, which keep their progress."""
        plan, order = self.plan, self.plan.order.tolist()
        places = [
            place
            for place in range(self._completed, len(order))
            if is_wanted(self.requests[order[place]])
        ]
        if not places:
            self.close()
            self.requests, self._completed = [], 0
            self._partial.clear()
            return
        # The first of them stays first, so its part of the path becomes the first nodes.
        depth = np.count_nonzero(plan.end_ids[self._path_nodes] >= plan.stops[places[0]])
        self._hold_tail(self._path_rows[:depth])
        self._cache.release(self._path_rows[depth:])
        self._path_nodes = np.arange(depth, dtype=np.int32)
        self._path_rows, self._next_node = self._path_rows[:depth], int(depth)
        indices, partial = [order[place] for place in places], self._partial
        self._partial = defaultdict(list)
        self._partial.update(
            (new, partial[old]) for new, old in enumerate(indices) if old in partial
        )
        self._make_plan([self.requests[index] for index in indices])

    def _hold_tail(self, path: Ids) -> None:
        if local := self._cache.local:
            old, self._held = self._held, local.hold(local.entries(path, local.short_tail(path)))
            local.release(old)

    def _path_after(self, chunk: Chunk) -> tuple[Ids, Ids]:
        """The nodes of a chunk that later ones can see, and their rows."""
        # A prompt that ends here but could not be admitted still needs its last token's row.
        is_last = chunk.completed == len(self.requests)
        is_waiting = not is_last and self.plan.stops[chunk.completed] == chunk.stop
        next_needed = chunk.stop - 1 if is_waiting else chunk.stop
        on_path = self.plan.end_ids.take(chunk.nodes) > next_needed
        return chunk.nodes[on_path], chunk.keys.rows[on_path]

    def _make_plan(self, requests: Sequence[Request]) -> None:
        self.requests, self.plan, self._completed = requests, Plan(requests), 0
        # [requests + 1]: the tokens of the sorted requests before each. An empty one counts too.
        self._tokens_before = np.append(0, np.cumsum(self.plan.lengths + 1, dtype=np.int64))
        # The rows that the group must be able to hold at once if it is to finish.
        self.most_rows = len(self.encoder_ids) + int(self.plan.lengths.max())
        if self.samples_last:
            # For each request, the index of the read whose target is to be sampled, if it has one.
            last_reads = [len(r.continuation) - 1 if r.last_sampling else -1 for r in requests]
            self._sampled_reads = np.array(last_reads)
        if self.generates:
            self.most_rows = max(r.encoder_length + r.length + r.decode_rows() for r in requests)

    def _find_encoder_rows(self) -> bool:
        """Hold rows for the encoder's output, and say whether the prefix cache had it."""
        self._encoder_rows, is_hit = self._cache.hold_encoded(self.encoder_ids, self._salt)
        self.root = self._cache.prefix_of(self._encoder_rows.item(-1))
        return is_hit

    def _admit(
        self, stop: int, budget: Budget, local_reads: LocalReads | None
    ) -> tuple[int, int, _Reserved]:
        """Stop before node `stop`, or at the first prompt that has no room to decode.

        The result is the next node, the number of completed requests, and the rows reserved.
        """
        stops, completed, reserved = self.plan.stops.data, self._completed, _Reserved()
        reached = bisect.bisect_right(stops, stop, completed)
        if not self.generates:
            return stop, reached, reserved
        room, places = self._next_node + budget.rows_for(self), budget.sequences_for(self)
        local, offset = self._cache.local, self._next_node - len(self._path_nodes)
        while completed < min(reached, self._completed + places):
            needed = self.requests[self.plan.order[completed]].decode_rows()
            local_rows = reserved.local_rows
            if stops[completed] + reserved.rows + needed > room:
                break
            if local and local_reads:
                local_rows += min(needed, local.layout.promised_rows)
                taken = local_reads.rows_taken(stops[completed] - offset)
                if taken + local_rows > budget.local_rows_for(self):
                    break
            completed, reserved = completed + 1, _Reserved(reserved.rows + needed, local_rows)
        stop = min(stop if completed == reached else stops[completed], room - reserved.rows)
        if local_reads:
            left = budget.local_rows_for(self) - reserved.local_rows
            stop = min(stop, offset + local_reads.fitting(left, budget.local_keys, budget.states))
        return max(stop, self._next_node), completed, reserved
