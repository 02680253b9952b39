"""Whose turn it is: the groups that wait for prefill, and how calls share the decode steps.

In the functions here, `running` lists the running sequences, oldest first, and `sizes` gives each
call's number of unfinished requests.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Literal, get_args

from logitpack.backends.interface import Layout
from logitpack.engine.budget import Budget, Claim
from logitpack.engine.prefill import Chunk, PrefillGroup
from logitpack.engine.request import RequestId

# An isolated request and a large call each have a queue. All small calls share one.
Kind = Literal["isolated", "small", "large"]

# A step looks at this many queues of each kind, so its work does not grow with those that wait.
_MOST_QUEUES = 16
# A call with more unfinished generations than this is large, and its sequences make way for others.
FEW_GENERATIONS = 4


@dataclass(eq=False)
class Lane:
    """Only groups of the same lane share a pack. Until there is a NaN, all are in one lane."""

    last_turn: int = 0  # It is 0 for the shared lane, and for one that waits for its retry.


@dataclass(eq=False)
class _Queue:
    lane: Lane
    groups: deque[PrefillGroup] = field(default_factory=deque)


class GroupQueues:
    """The groups that wait for prefill or are part-way through it.

    A group starts only if the KV cache can hold its longest sequence beside those of the other
    started groups, with one pack to spare, and the local layers likewise its tail. Running
    sequences always end or can be preempted, so every started group can finish.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._shared = layout, Lane()
        # Scoring and generation wait apart, since a generation may wait long for a place.
        self._waiting = {
            key: OrderedDict[Hashable, _Queue]() for key in product(get_args(Kind), (False, True))
        }
        self._started: dict[PrefillGroup, Lane] = {}  # They are in the order of their turns.
        self._turn, self._last_was_apart = 0, False

    @property
    def started(self) -> int:
        return len(self._started)

    def add(self, group: PrefillGroup, kind: Kind) -> None:
        queues = self._waiting[kind, group.generates]
        key = {"isolated": group, "small": None, "large": group.call}[kind]
        if key not in queues:
            queues[key] = _Queue(Lane() if kind == "isolated" else self._shared)
        queues[key].groups.append(group)

    def next_up(self, depth: int) -> list[PrefillGroup]:
        """The started groups, and those of the first `depth` of each queue that could start."""
        room = self._room()
        waiting = (group for queue in self._front() for group in islice(queue.groups, depth))
        return [*self._started, *(g for g in waiting if not g.is_done and self._fits(g, room))]

    def lanes(self) -> list[Lane]:
        """The lanes that have work, in the order in which they may take the next pack.

        Lanes that go on apart get every other pack, however many NaNs the others meet.
        Among the others, a retry goes before new requests.
        """
        lanes = dict.fromkeys([*self._started.values(), *(queue.lane for queue in self._front())])
        apart = sorted((lane for lane in lanes if lane.last_turn), key=lambda lane: lane.last_turn)
        others = [lane for lane in lanes if not lane.last_turn]
        others.sort(key=lambda lane: lane is self._shared)
        return others + apart if self._last_was_apart else apart + others

    def fill(self, lane: Lane, budget: Budget) -> list[Chunk]:
        """New groups go first, until they have half of the pack. Then come the started groups, and
        then more new ones if there is room.
        """
        older = [group for group, own in self._started.items() if own is lane]
        queues = [queue for queue in self._front() if queue.lane is lane]
        chunks = list(self._start(queues, budget, budget.tokens // 2))
        scheduled = (group.schedule(budget) for group in older if budget.tokens)
        chunks += filter(None, scheduled)
        chunks += self._start(queues, budget, 0)
        if chunks:
            self._last_was_apart = bool(lane.last_turn)
        return chunks

    def end_turn(self, group: PrefillGroup) -> None:
        """Call this once a group has advanced."""
        lane = self._started.pop(group)
        if lane is not self._shared:
            lane.last_turn = self._next_turn()
        if not group.is_done:
            self._started[group] = lane
        if queues := self._large_queues_of(group):
            queues.move_to_end(group.call)

    def discard(self, group: PrefillGroup) -> None:
        """Forget a group that has no requests left. If it waits, it goes when its turn comes."""
        self._started.pop(group, None)

    def set_apart(self, groups: Sequence[PrefillGroup], is_source: bool = False) -> None:
        """Give started groups a lane that no new request can join, and retry it soon.

        The groups of their large calls that still wait leave the shared lane too. A source of one
        NaN after another has no claim to an early retry.
        """
        is_again = any(self._started[group] is not self._shared for group in groups)
        lane = Lane(self._next_turn() if is_source and is_again else 0)
        for group in groups:
            self._started[group] = lane
            if (queues := self._large_queues_of(group)) and queues[group.call].lane is self._shared:
                queues[group.call].lane = Lane(self._next_turn())

    def clear(self) -> None:
        """Call this when no group has a request left."""
        for queues in self._waiting.values():
            queues.clear()

    def _large_queues_of(self, group: PrefillGroup) -> OrderedDict[Hashable, _Queue] | None:
        queues = self._waiting["large", group.generates]
        return queues if group.call in queues else None

    def _front(self) -> list[_Queue]:
        """The first queues of each kind that hold a group. Empty ones are removed on the way."""
        found: list[_Queue] = []
        for queues in filter(None, self._waiting.values()):
            empty, most = [], len(found) + _MOST_QUEUES
            for key, queue in queues.items():
                if not _first_of(queue):
                    empty.append(key)
                elif len(found) < most:
                    found.append(queue)
                else:
                    break
            for key in empty:
                del queues[key]
        return found

    def _start(self, queues: Iterable[_Queue], budget: Budget, share: int) -> Iterator[Chunk]:
        """Start groups from the front of each queue while more than `share` tokens are left."""
        room = self._room()
        for queue in queues:
            while budget.tokens > share and (group := _first_of(queue)) and self._fits(group, room):
                # A prompt that started without rows for its generation would only hold room.
                if group.generates and group.most_rows > budget.rows_for(group):
                    break
                if not budget.may_start(group):
                    break
                budget.state_holders -= 1
                if not (chunk := group.schedule(budget)):
                    budget.state_holders += 1
                    break
                self._started[queue.groups.popleft()] = queue.lane
                room = room[0] - group.most_rows, room[1] - self._tail_of(group)
                yield chunk

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn

    def _room(self) -> tuple[int, int]:
        """The rows that more groups may hold between packs, in the KV cache and in local layers."""
        layout, local, started = self._layout, self._layout.local, self._started
        rows = layout.cache_rows - layout.widest - sum(group.most_rows for group in started)
        if not local:
            return rows, 0
        tails = sum(map(self._tail_of, started))
        return rows, local.rows - local.working_rows(layout.widest) - tails

    def _fits(self, group: PrefillGroup, room: tuple[int, int]) -> bool:
        return group.most_rows <= room[0] and self._tail_of(group) <= room[1]

    def _tail_of(self, group: PrefillGroup) -> int:
        local = self._layout.local
        return min(group.most_rows, local.held_tail) if local else 0


def _first_of(queue: _Queue) -> PrefillGroup | None:
    while queue.groups and queue.groups[0].is_done:  # All of its requests were aborted.
        queue.groups.popleft()
    return queue.groups[0] if queue.groups else None


def decode_order(running: Collection[RequestId]) -> list[RequestId]:
    """Each call's oldest sequence comes first, then each call's second oldest, and so on."""
    counts, ranks = Counter[int](), {}
    for key in running:
        counts[key[0]] += 1
        ranks[key] = counts[key[0]]
    return sorted(running, key=ranks.__getitem__)


def next_to_preempt(running: Collection[RequestId], sizes: Mapping[int, int]) -> RequestId:
    """The youngest sequence of the large call that has the most, or else the youngest of all."""
    counts = _of_large_calls(running, sizes)
    greatest = max(counts.values(), default=0)
    return [key for key in running if counts[key[0]] == greatest][-1]


def claim_of(
    groups: Iterable[PrefillGroup],
    running: Collection[RequestId],
    sizes: Mapping[int, int],
    pack: int,
) -> Claim:
    """What `groups` may take from the large call that has the most sequences running.

    Calls of a similar size mostly wait for each other. Starting their sequences one by one, to keep
    their shares even, would leave many packs half empty.
    """
    counts = _of_large_calls(running, sizes)
    if (greatest := max(counts.values(), default=0)) < 2:
        return Claim()
    largest = max(sizes[call] for call, count in counts.items() if count >= greatest - 1)
    small, has_majority = max(largest // 4, FEW_GENERATIONS), 2 * greatest > len(running)
    calls = []
    for_scores = for_sequences = sequences = 0
    for group in groups:
        if not group.generates:
            for_scores = max(for_scores, group.rows_to_score(pack))
            continue
        call = group.next_call
        count = min(group.remaining, (greatest - counts[call]) // 2 - sequences)
        if count > 0 and (sizes[call] <= small or (has_majority and not counts[call])):
            calls.append(call)
            for_sequences += group.rows_to_start(count)
            sequences += count
    return Claim(tuple(calls), for_scores + for_sequences, sequences)


def _of_large_calls(running: Iterable[RequestId], sizes: Mapping[int, int]) -> Counter[int]:
    return Counter(call for call, _ in running if sizes[call] > FEW_GENERATIONS)
