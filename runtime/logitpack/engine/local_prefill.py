"""What a chunk reads in the local layers, what it must compute again, and its checkpoints."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitpack.arrays import NO_ROW, Ids, Mask
from logitpack.backends.interface import Keys, LocalKeys
from logitpack.engine.local_cache import Held, LocalCache

# The next request often parts from this one near its end, as a new question about a document does.
_FALLBACKS_BEFORE_END = (128, 512, 2048)


class Tree:
    """Nodes in depth-first order. The first `ancestors` of them are a path from the root."""

    def __init__(self, depths: Ids, ends: Ids, ancestors: int) -> None:
        """The subtree of node i is the nodes from i up to `ends[i]`."""
        self.depths, self.ends, self.ancestors = depths, ends, ancestors
        # A node's parent is the last one before it that is one token shorter.
        places = (depths.astype(np.int64) << 32) + np.arange(len(depths))
        order = places.argsort(kind="stable")
        found = order[places[order].searchsorted(places - (1 << 32)) - 1]
        self.parents = np.where(depths > 0, found, -1)

    def __len__(self) -> int:
        return len(self.depths)

    def paths(self, nodes: np.ndarray) -> Iterator[np.ndarray]:
        """For each of some ascending nodes, those from the root to it."""
        path, start = np.empty(len(self), np.intp), 0
        for node in nodes.tolist():
            # Of the nodes at one depth, NumPy assigns the last.
            path[self.depths[start : node + 1]] = np.arange(start, node + 1)
            start = node + 1
            yield path[: self.depths[node] + 1]


class LocalChunk(NamedTuple):
    keys: LocalKeys
    held: Held  # These are all the entries that it reads or writes.
    # Each is the rows of a sequence, to be kept once the chunk has run, and whether as a fallback.
    checkpoints: Iterator[tuple[Ids, bool]]


class Ends(NamedTuple):
    """Where a chunk's requests end, if later calls may find them in the prefix cache."""

    nodes: np.ndarray  # the last ones of prompts and of requests
    distances: Ids  # For each of the chunk's nodes, its first request has this many more.


class LocalReads:
    """A cached node that a new one follows needs its tail, and so does the end of a prompt.

    If that tail is lost, the nodes since the last whole one are marked in `is_new` too.
    """

    def __init__(
        self, cache: LocalCache, tree: Tree, rows: Ids, is_new: Mask, prompt_ends: np.ndarray
    ) -> None:
        self._cache, self._tree, self._is_new = cache, tree, is_new
        self._rows, self._prompt_ends = np.where(is_new, NO_ROW, rows), prompt_ends
        self._stop = len(tree)  # The nodes from here on must wait for the next chunk.
        # Requests may well part here again, since one has just done so.
        self._partings = np.intersect1d(tree.parents[is_new], np.flatnonzero(~is_new))
        first_new = is_new.copy()
        self._find_tails(must_fit_pack=True)
        if not np.array_equal(first_new, is_new):
            self._find_tails(must_fit_pack=False)
        if not is_new[: tree.ancestors].any():
            self._partings = self._partings[self._partings >= tree.ancestors]
        is_read = ~is_new & (self._needed_by < self._stop)
        self._read = np.flatnonzero(is_read)
        idle = self._read[cache.rows.is_idle(cache.rows.of[self._rows[self._read]])]
        # For each row that the chunk would take from those available, the node that takes it.
        self._takers = np.sort(np.concatenate([self._needed_by[idle], np.flatnonzero(is_new)]))

    def fitting(self, rows: int, keys: int, states: int) -> int:
        """How many of the nodes need no more than these numbers of each."""
        for_states = np.array(list(self._state_needed_by.values()), np.intp)
        needs = self._takers, self._needed_by[self._read], for_states
        limits = zip(needs, (rows, keys, states), strict=True)
        over = (np.sort(nodes)[max(most, 0) :][:1].tolist() for nodes, most in limits)
        return min([self._stop, *(node for first in over for node in first)])

    def rows_taken(self, count: int) -> int:
        """How many of the available rows the first `count` nodes take."""
        return int(self._takers.searchsorted(count))

    def take(self, keys: Keys, is_new: Mask, count: int, ends: Ends | None) -> LocalChunk:
        """Hold what the first `count` nodes need. `keys` and `is_new` are the chunk's."""
        cache = self._cache
        read = self._read[self._needed_by[self._read] < count]
        states = [state for state, node in self._state_needed_by.items() if node < count]
        held = cache.hold(Held(cache.rows.of[keys.rows[read]], np.array(states, np.int32)))
        cached = keys.where(read)._replace(rows=held.rows)
        own = cache.allocate(keys.rows[is_new])
        starts = self._starts[:, : len(is_new)][:, is_new]
        local = LocalKeys(own, cached.where(cached.start_ids < cached.end_ids), *starts)
        places = likely = self._checkpoints(count, ends and ends.nodes)
        if ends and cache.saves_memory:  # Otherwise every tail stays while there is room.
            near_ends = is_new & np.isin(ends.distances, _FALLBACKS_BEFORE_END)
            places = np.union1d(likely, np.flatnonzero(near_ends))
        paths = (keys.rows[path] for path in self._tree.paths(places))
        checkpoints = zip(paths, ~np.isin(places, likely), strict=True)
        return LocalChunk(local, held._replace(rows=np.append(held.rows, own)), checkpoints)

    def _checkpoints(self, count: int, ends: np.ndarray | None) -> np.ndarray:
        """Among the first `count` nodes: branch points, `ends`, and a few more on a long path."""
        tree, new = self._tree, np.flatnonzero(self._is_new)
        regular = new[(tree.depths[new] + 1) % self._cache.layout.period == 0]
        children = np.flatnonzero(tree.parents >= 0)
        forks = tree.parents[children[tree.ends[children] < tree.ends[tree.parents[children]]]]
        # Earlier chunks have dealt with the other ancestors.
        forks = forks[(forks >= tree.ancestors - 1) | self._is_new[forks]]
        others = forks[tree.ends[forks] > count] if ends is None else np.append(forks, ends)
        places = np.unique(np.concatenate([regular, self._partings, others]))
        return places[(places >= 0) & (places < count)]

    def _find_tails(self, must_fit_pack: bool) -> None:
        cache, tree, is_new = self._cache, self._tree, self._is_new
        followers = np.flatnonzero(is_new & (tree.parents >= 0))
        first_follower = np.full(len(tree), len(tree))
        np.minimum.at(first_follower, tree.parents[followers], followers)
        first_follower[self._prompt_ends] = self._prompt_ends
        # For each node and each state, the first node that needs it.
        self._needed_by = np.full(len(tree), len(tree))
        self._state_needed_by: dict[int, int] = {}
        # [2, nodes]: the state that each starts from, and the number of tokens in it.
        self._starts = np.tile(np.array([[NO_ROW], [0]], np.int32), len(tree))
        for path in tree.paths(np.flatnonzero(~is_new & (first_follower < self._stop))):
            node, rows = path[-1], self._rows[path]
            follower, tail = int(first_follower[node]), cache.last_tail(rows, must_fit_pack)
            if tail.end == len(path):
                read = path[tail.first :]
                self._needed_by[read] = np.minimum(self._needed_by[read], follower)
                for state in cache.entries(rows, tail).states.tolist():
                    earlier = self._state_needed_by.get(state, follower)
                    self._state_needed_by[state] = min(earlier, follower)
                    self._starts[:, node : tree.ends[node]] = [[state], [tail.first]]
            elif tail.end >= tree.ancestors or (
                follower <= tree.ancestors and tree.ancestors - 1 in path
            ):
                is_new[path[tail.end :]], self._rows[path[tail.end :]] = True, NO_ROW
            else:
                # Between chunks a group holds only the deepest tail on its path, so work on a
                # higher one could be lost. The chunk stops here, and the next starts with it.
                self._stop = min(self._stop, follower)
