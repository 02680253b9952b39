"""The nodes from which a group's next chunk is cut, and where a pack's limits cut them."""

import numpy as np

from logitpack.arrays import Ids, Mask
from logitpack.backends.interface import Keys
from logitpack.engine.budget import Budget, Group
from logitpack.engine.kv_cache import KVCacheManager
from logitpack.engine.local_cache import LocalCache
from logitpack.engine.local_prefill import LocalReads, Tree
from logitpack.engine.plan import Plan


class Candidates:
    """The path to a plan's node `start`, and then the nodes from there on.

    For the latter, `hits` has the prefix cache's rows, and `is_new` marks those to compute.
    """

    def __init__(
        self, plan: Plan, path_nodes: Ids, path_rows: Ids, start: int, hits: Ids, is_new: Mask
    ) -> None:
        self.ancestors = len(path_nodes)
        following = np.arange(start, start + len(hits), dtype=np.int32)
        self.nodes = np.concatenate([path_nodes, following])
        self.is_new = np.concatenate([np.zeros(self.ancestors, np.bool_), is_new])
        self._rows, self._depths = (
            np.concatenate([path_rows, hits]),
            plan.cache_ids.take(self.nodes),
        )
        self._subtree_ends = plan.end_ids.take(self.nodes) - (start - self.ancestors)
        self.local: LocalReads | None = None

    @property
    def unchanged(self) -> int:
        """How many ancestors come before the first that is computed again."""
        return int(np.append(self.is_new[: self.ancestors], True).argmax())

    def repeated(self, count: int) -> int:
        """How many of the first `count` nodes are ancestors that are computed again."""
        return int(np.count_nonzero(self.is_new[: min(count, self.ancestors)]))

    def read_local_layers(self, cache: LocalCache, prompt_ends: np.ndarray) -> None:
        """Where a tail has been lost, this marks more nodes as new, even ancestors."""
        tree = Tree(self._depths, self._subtree_ends, self.ancestors)
        self.local = LocalReads(cache, tree, self._rows, self.is_new, prompt_ends)

    def fitting(self, budget: Budget, group: Group) -> int:
        """How many of the nodes fit before the pack, or one of its lists of keys, is full."""
        starts, ends = self._spans()
        cached_starts = starts[~self.is_new & (ends > starts)]
        most = min(budget.tokens, max(budget.rows_for(group), 0))
        tokens = min([most, *cached_starts[budget.cached_keys :][:1].tolist()])
        count = int((starts + self.is_new).searchsorted(tokens, "right"))
        if not self.local:
            return count
        limits = budget.local_rows_for(group), budget.local_keys, budget.states
        return min(count, self.local.fitting(*limits))

    def take(self, count: int, cache: KVCacheManager, first_slot: int) -> Keys:
        """Keep only the first `count` nodes and the ancestors, and hold a row for each."""
        self.is_new[count:], kept = False, slice(max(count, self.ancestors))
        self.nodes, self.is_new, rows = self.nodes[kept], self.is_new[kept], self._rows[kept]
        # The cached rows are held first, since allocation may evict.
        cache.hold(rows[self.unchanged :][~self.is_new[self.unchanged :]])
        rows[self.is_new] = cache.allocate(int(np.count_nonzero(self.is_new)))
        starts, ends = self._spans()
        return Keys(rows, starts + first_slot, ends + first_slot, self._depths[kept])

    def _spans(self) -> tuple[Ids, Ids]:
        """The slots that see each node, if the new ones take slots from 0."""
        slots = np.zeros(len(self.nodes) + 1, np.int32)
        self.is_new.cumsum(dtype=np.int32, out=slots[1:])
        return slots[:-1], slots.take(self._subtree_ends[: len(self.nodes)], mode="clip")
