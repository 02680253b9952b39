"""Requests that are planned together: all of a call, or those that share one encoder forward."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from logitpack.scheduling.plan import Bucket, Ids, Pack, Plan


@dataclass(frozen=True, slots=True)
class Request:
    ids: Ids  # what the decoder is fed
    first_wanted: int  # results are wanted from this position on
    targets: Ids | None = None  # for scores: the token that follows each wanted position
    source: Ids | None = None  # what the encoder is fed


class Sources:
    """Distinct encoder inputs, end to end."""

    def __init__(self, sources: Sequence[Ids]) -> None:
        lengths = [len(source) for source in sources]
        self.segments = np.repeat(np.arange(len(sources)), lengths)  # which input each slot is of
        spans = self.spans(self.segments)
        positions = np.arange(len(self.segments)) - spans[0]
        # [4, slots]: token, position, and the first and end slots that see it
        self.vectors: Ids = np.stack([np.concatenate(sources), positions, *spans]).astype(np.int32)

    def spans(self, readers: np.ndarray) -> Ids:
        """[2, slots]: the first and end of those `readers`, ascending segments, that see each."""
        first, end = (
            readers.searchsorted(self.segments),
            readers.searchsorted(self.segments, "right"),
        )
        return np.stack([first, end]).astype(np.int32)


class Batch:
    """A plan for requests of a model without an encoder."""

    sources: Sources | None = None
    segments: Sequence[int] = ()  # for each request, ascending: which of `sources` it reads

    def __init__(
        self, requests: Sequence[Request], indices: Sequence[int], buckets: Sequence[Bucket]
    ) -> None:
        self.indices = indices  # in the call; the plan numbers requests by their place here
        self.requests = [requests[index] for index in indices]
        self.plan = Plan(self._sequences(), [each.first_wanted for each in self.requests], buckets)

    def packs(self) -> Iterator[Pack]:
        return iter(self.plan)

    def _sequences(self) -> list[Ids]:
        return [request.ids for request in self.requests]


class EncodedBatch(Batch):
    """Equal prefixes are shared only within a source, so roots are planned under codes."""

    sources: Sources

    def __init__(
        self, requests: Sequence[Request], groups: Sequence["_Group"], buckets: Sequence[Bucket]
    ) -> None:
        self.sources = Sources([source for source, _ in groups])
        self.segments = [segment for segment, (_, members) in enumerate(groups) for _ in members]
        self._codes: dict[tuple[int, int], int] = {}  # by segment and first token
        super().__init__(requests, [index for _, members in groups for index in members], buckets)

    def packs(self) -> Iterator[Pack]:
        roots, segment = np.array(list(self._codes), np.int32).reshape(-1, 2), 0
        for pack in self.plan:
            is_root = pack.cache_ids == 0
            segments, tokens = roots[np.where(is_root, pack.input_ids, 0)].T
            readers = np.maximum.accumulate(np.where(is_root, segments, segment))[: pack.filled]
            segment = readers[-1]
            input_ids = np.where(is_root, tokens, pack.input_ids)
            yield replace(pack, input_ids=input_ids, memory_spans=self.sources.spans(readers))

    def _sequences(self) -> list[Ids]:
        sequences = [request.ids.copy() for request in self.requests]
        for ids, segment in zip(sequences, self.segments, strict=True):
            if len(ids):
                ids[0] = self._codes.setdefault((segment, int(ids[0])), len(self._codes))
        return sequences


_Group = tuple[Ids, list[int]]  # a source, and the requests that read it


def batches(
    requests: Sequence[Request], buckets: Sequence[Bucket], encoder_tokens: int
) -> Iterator[Batch]:
    members: dict[bytes, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        if request.source is not None:
            members[request.source.tobytes()].append(index)
    if requests and not members:
        yield Batch(requests, range(len(requests)), buckets)

    waiting = [(np.frombuffer(source, np.int32), indices) for source, indices in members.items()]
    waiting.sort(key=_length)
    while waiting:
        groups, room = [], encoder_tokens
        while fitting := bisect_right(waiting, room, key=_length):  # the longest that fits
            groups.append(waiting.pop(fitting - 1))
            room -= _length(groups[-1])
        yield EncodedBatch(requests, groups, buckets)


def _length(group: _Group) -> int:
    return len(group[0])
