"""The tensors of the `torch` back end's caches, and which rows of them a batch names."""

from typing import Protocol

import torch
from torch import Tensor

from logitpack.backends.interface import Batch, Layout
from logitpack.layers.attention import CacheRow
from logitpack.layers.delta_rule import state_size
from logitpack.layers.transformer import Stack


class Allocate(Protocol):
    """A row is written before it is read, so none need be cleared."""

    def __call__(self, rows: int, width: int, /, *, dtype: torch.dtype) -> Tensor: ...


class Cache:
    """Layer i has its keys and values in `rows[i]`, and any recurrent states in `states[i]`."""

    def __init__(self, stack: Stack, kinds: dict[int, CacheRow], allocate: Allocate) -> None:
        self._stack, self._kinds, self._allocate = stack, kinds, allocate
        self._tensors: dict[int, Tensor] = {}
        self.rows: list[Tensor] = []
        self.states: dict[int, Tensor] = {}
        self.local: frozenset[int] = frozenset()  # These layers have rows of their own.

    def resize(self, layout: Layout) -> None:
        """One layer is replaced at a time, so that two whole caches are never held."""
        if layout.bidirectional:
            self.share(layout.widest)
            return
        stack, local, self.rows = self._stack, layout.local, []
        self.local = stack.local_layers if local else frozenset()
        for index, (width, dtype) in self._kinds.items():
            rows = local.rows if local and index in self.local else layout.cache_rows
            if len(self._tensors.get(index, ())) != rows:
                self._tensors[index] = self._allocate(rows, width, dtype=dtype)
            net, count = stack.delta_nets.get(index), 1 + (local.states if local else 0)
            if net and len(self.states.get(index, ())) != count:
                states = self._allocate(count, state_size(net.shape), dtype=torch.float32)
                states[-1] = 0  # NO_ROW stands for this last state.
                self.states[index] = states
        self.rows = [self._tensors[index] for index in stack.cache_indices]

    def share(self, rows: int) -> None:
        """An encoder's keys and values are needed only within each layer, so layers share them."""
        kinds = set(self._kinds.values())
        tensors = {kind: self._allocate(rows, kind.width, dtype=kind.dtype) for kind in kinds}
        self.rows = [tensors[self._kinds[index]] for index in self._stack.cache_indices]

    def batch_in(self, index: int, batch: Batch) -> Batch:
        """`batch`, with the rows that layer `index` reads and writes."""
        return batch.in_local_layers() if index in self.local else batch
