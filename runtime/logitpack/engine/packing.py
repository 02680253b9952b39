"""Fills an encoder's packs by length, since its requests share no prefixes and are never split."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from logitpack.backends.interface import Bucket
from logitpack.engine.request import Request
from logitpack.layers.architecture import Architecture

Alike = list[Request]  # These have the same input, which is computed once for all of them.

_LAUNCH_SLOTS = 128  # Launching a forward is taken to cost as much as this many slots.


class Pack(NamedTuple):
    bucket: Bucket
    inputs: list[Alike]
    starts: list[int]  # Each input begins at this slot.


def distinct_inputs(requests: Iterable[Request]) -> list[Alike]:
    found: dict[tuple[object, ...], Alike] = defaultdict(list)
    for request in requests:
        types, embeds = request.token_type_ids, request.input_embeds
        others = (each is not None and each.tobytes() for each in (types, embeds))
        found[request.salt, request.prompt.tobytes(), *others].append(request)
    return list(found.values())


def work_of(bucket: Bucket, architecture: Architecture) -> float:
    """What a forward costs, in units of one slot's attention to one key."""
    heads, matrices = architecture.heads * architecture.head_dim, 3 if architecture.gated else 2
    outputs = 2 * heads + 2 * architecture.kv_heads * architecture.head_dim
    projections = architecture.width * (outputs + matrices * architecture.inner) / (2 * heads)
    return (bucket.tokens + _LAUNCH_SLOTS) * (projections + bucket.segment)


class InputQueue:
    """Inputs that wait for a pack. The longest go first, and shorter ones fill the gaps."""

    def __init__(self, inputs: Iterable[Alike], is_bulk: bool = False) -> None:
        self.is_bulk = is_bulk  # It may use the extra buckets.
        self._by_length: dict[int, deque[Alike]] = defaultdict(deque)  # The longest is first.
        for alike in sorted(inputs, key=lambda alike: -len(alike[0].prompt)):
            self._by_length[len(alike[0].prompt)].append(alike)
        self.calls = {request.id[0] for alike in self.inputs for request in alike}

    def __bool__(self) -> bool:
        return bool(self._by_length)

    @property
    def inputs(self) -> list[Alike]:
        return [alike for same in self._by_length.values() for alike in same]

    @property
    def longest(self) -> int:
        return next(iter(self._by_length))

    def take(self, buckets: Sequence[Bucket], work: Callable[[Bucket], float]) -> Pack:
        """A pack in that one of `buckets` which holds the most tokens for its `work`."""
        most, best = 0.0, (buckets[0], list[list[int]]())
        for bucket in sorted(buckets, key=lambda each: work(each) / each.tokens):
            if bucket.tokens / work(bucket) <= most:  # It would lose even with no slot empty.
                break
            counts = {length: len(same) for length, same in self._by_length.items()}
            segments = [
                _fill(bucket.segment, counts) for _ in range(0, bucket.tokens, bucket.segment)
            ]
            if (rate := sum(map(sum, segments)) / work(bucket)) > most:
                most, best = rate, (bucket, segments)
        pack = Pack(best[0], [], [])
        for number, lengths in enumerate(best[1]):
            start = number * pack.bucket.segment
            for length in lengths:
                pack.inputs.append(self._by_length[length].popleft())
                pack.starts.append(start)
                start += length
                if not self._by_length[length]:
                    del self._by_length[length]
        return pack


def _fill(room: int, counts: dict[int, int]) -> list[int]:
    """Take from `counts` the longest length, and those that come nearest to filling the rest.

    The keys of `counts` descend, and none is above `room`. This is the subset sum problem: bit n
    of `sums[i]` says whether some of the first i candidates add up to n.
    """
    if not counts:
        return []
    chosen = [next(iter(counts))]
    counts[chosen[0]] -= 1
    room -= chosen[0]
    sums, candidates, within = [1], [], (2 << room) - 1
    for length, count in counts.items():
        if sums[-1] >> room:
            break
        for _ in range(min(count, room // length)):
            candidates.append(length)
            sums.append((sums[-1] | sums[-1] << length) & within)
    left = sums[-1].bit_length() - 1
    for index in reversed(range(len(candidates))):
        if not sums[index] >> left & 1:  # The longer candidates cannot make up what is left.
            chosen.append(candidates[index])
            counts[candidates[index]] -= 1
            left -= candidates[index]
    for length in set(chosen):
        if not counts[length]:
            del counts[length]
    return chosen
