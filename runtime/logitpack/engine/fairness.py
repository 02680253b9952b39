"""How calls share the places in a decode step and the rows of the KV cache.

`running` lists the running sequences, oldest first, and `sizes` gives each call's number of
unfinished requests.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from logitpack.engine.prefill import Claim, PrefillGroup
from logitpack.engine.request import RequestId

# A call with more unfinished generations than this is large, and its sequences make way for others.
FEW_GENERATIONS = 4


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
    calls, for_scores, for_sequences, sequences = [], 0, 0, 0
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
