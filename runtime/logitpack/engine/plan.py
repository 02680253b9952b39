"""The prefix tree of some requests, which the C planner lays out in depth-first order."""

from collections.abc import Sequence

import numpy as np

from logitpack.arrays import NO_IDS, Ids
from logitpack.engine import _planner
from logitpack.engine.request import Request

# Requests are read this many at a time, so that they stay in the processor's cache meanwhile.
_BLOCK = 2048


class Plan:
    """A node is a distinct prefix. The subtree of node i is the nodes from i up to `end_ids[i]`.

    A read is one position whose output one request wants. Reads are numbered request by request.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        tokens, sequences = _flattened(requests)
        planned = _planner.plan(tokens, sequences.ravel())
        arrays = {name: np.frombuffer(data, np.int32) for name, data in planned.items()}
        # [nodes]: the token, its position in its sequences, and the end of its subtree.
        self.input_ids, self.cache_ids = arrays["input_ids"], arrays["cache_ids"]
        self.end_ids = arrays["end_ids"]

        # [requests], in sorted order: the request's index, the tokens that it shares with the one
        # before, its length, and the node after its last.
        self.order, self.shared = arrays["order"], arrays["shared"]
        self.lengths = sequences[:, 3][self.order]
        self.stops = np.cumsum(self.lengths - self.shared, dtype=np.int32)

        # [reads], by ascending node: the node, and the number of the read.
        self.read_nodes, self._read_numbers = arrays["read_nodes"], arrays["read_indices"]
        self._first_reads = np.append(0, np.cumsum(sequences[:, 3] - sequences[:, 4]))
        self._tokens, self._continuations = tokens, sequences[:, 2].copy()

    def __len__(self) -> int:
        return len(self.input_ids)

    def reads(self, start: int, stop: int) -> tuple[Ids, np.ndarray, np.ndarray]:
        """The reads of a range of nodes, in the order of their numbers.

        They come as three arrays: the node, the request's index, and the read's index among that
        request's reads.
        """
        own = slice(*self.read_nodes.searchsorted(np.array([start, stop], np.int32)))
        order = self._read_numbers[own].argsort()
        numbers = self._read_numbers[own][order].astype(np.int64)
        requests = self._first_reads.searchsorted(numbers, "right") - 1
        return self.read_nodes[own][order], requests, numbers - self._first_reads[requests]

    def targets(self, requests: Ids, reads: Ids) -> Ids:
        """For requests that score, the token that each of their reads predicts."""
        targets: Ids = self._tokens[self._continuations[requests] + reads]
        return targets

    def places_of(self, nodes: Ids) -> tuple[np.ndarray, np.ndarray]:
        """For each node, the start and the end of the run of sorted requests in which it lies."""
        starts = self.stops.searchsorted(nodes, "right")
        return starts, self.stops.searchsorted(self.end_ids[nodes], "right")

    def is_shared(self, nodes: Ids) -> np.ndarray:
        """Whether each node lies in more than one request."""
        starts, ends = self.places_of(nodes)
        shared: np.ndarray = ends - starts > 1
        return shared


def _flattened(requests: Sequence[Request]) -> tuple[Ids, Ids]:
    """All tokens end to end, and [requests, 5]: the fields of `Sequence` in plan.h."""
    sequences = np.empty((len(requests), 5), np.int32)
    tokens, size = NO_IDS, 0
    for first in range(0, len(requests), _BLOCK):
        arrays, rows, starts, filled = [], list[int](), dict[int, int](), size
        for request in requests[first : first + _BLOCK]:
            prompt = request.prompt
            if (start := starts.get(id(prompt))) is None:
                start = starts[id(prompt)] = size
                arrays.append(prompt)
                size += len(prompt)
            rows += start, len(prompt), size, request.length, request.first_wanted
            arrays.append(request.continuation)
            size += len(request.continuation)
        sequences[first : first + _BLOCK] = np.array(rows, np.int32).reshape(-1, 5)
        if size > len(tokens):
            # Room is made for the requests to come, at the rate so far. Unused pages cost nothing.
            blocks_left = (len(requests) - first - 1) // _BLOCK
            ahead = min(2 * blocks_left * size // (first // _BLOCK + 1), 64 * size)
            tokens, earlier = np.empty(size + ahead, np.int32), tokens[:filled]
            tokens[:filled] = earlier
        np.concatenate(arrays, out=tokens[filled:size])
    return tokens[:size], sequences
