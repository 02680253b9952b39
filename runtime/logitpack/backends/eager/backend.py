"""Runs packs through the model's modules on a CPU or GPU."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.backend import Layout
from logitpack.backends.eager.operations import Operations
from logitpack.backends.eager.view import EagerView
from logitpack.backends.reduction import Reduction, combine
from logitpack.layers.transformer import Stack
from logitpack.scheduling.batches import Sources
from logitpack.scheduling.plan import Ids, Pack
from logitpack.scheduling.pool import Step


@contextmanager
def _inference() -> Iterator[None]:
    """A caller's autocast would change the precision that was asked for."""
    with torch.inference_mode(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class EagerBackend:
    """Reads only cache rows that the current call wrote, so nothing needs clearing."""

    compilations = 0

    def __init__(self, operations: Operations, layout: Layout) -> None:
        self._operations, self._model, self._layout = operations, operations.model, layout
        self._device = device = operations.device
        self.uses_host = device.type == "cpu"
        self.description = (
            f"CPU, {operations.name}" if self.uses_host else torch.cuda.get_device_name(device)
        )
        # [layers, rows, width]: the path cache, and after it the rows of the current pack.
        self._cache = self._allocate(layout.max_length + layout.widest)
        self._pool = self._allocate(0)
        self._memory: list[Tensor] = []
        self._taps: dict[int | None, Tensor] = {}

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in weights:
            self._operations.install(name, whole.to(self._model.weights[name].dtype))

    def prepare(self, generate: bool) -> None:
        if generate and not self._pool.numel():
            self._pool = self._allocate(self._layout.pool_rows)

    @_inference()
    def encode(self, sources: Sources) -> int:
        stack = self._model.encoder
        assert stack is not None
        ids, positions, first, end = sources.vectors
        rows = np.arange(len(ids), dtype=np.int32)
        stores = [self._cache.new_empty(len(ids), self._model.cache_width)] * len(stack.layers)
        keys = np.stack([rows, first, end, positions])
        view = EagerView(self._operations, stack, np.stack([positions, rows]), keys, stores)
        self._run(stack, view, ids, positions)
        crosses = (block.cross for block in self._model.decoder.layers)
        self._memory = [cross.remember(self._taps[None]) for cross in crosses if cross]
        return len(ids)

    @_inference()
    def forward(self, pack: Pack, taps: tuple[int, ...] = ()) -> int:
        filled, fresh = slice(pack.filled), self._layout.max_length
        positions, ends, starts = (
            pack.cache_ids[filled],
            pack.end_ids[filled],
            pack.start_ids[filled],
        )
        slots, cached = np.arange(pack.filled, dtype=np.int32), np.arange(starts[0], dtype=np.int32)
        cached_ends = (-starts).searchsorted(-cached).astype(np.int32)  # `starts` never rises
        keys = np.hstack(
            [[cached, 0 * cached, cached_ends, cached], [fresh + slots, slots, ends, positions]]
        )
        stack, tokens = self._model.decoder, np.stack([positions, fresh + slots])
        view = EagerView(
            self._operations,
            stack,
            tokens,
            keys,
            list(self._cache),
            pack.wanted,
            self._memory,
            pack.memory_spans,
        )
        self._run(stack, view, pack.input_ids[filled], positions, taps, pack.wanted)
        going_on = slots[ends > pack.bucket.tokens]
        self._cache[:, self._tensor(positions[going_on])] = self._cache[
            :, self._tensor(fresh + going_on)
        ]
        return pack.filled

    @_inference()
    def keep(self, pool_rows: Ids) -> None:
        fresh = self._cache.narrow(1, self._layout.max_length, len(pool_rows))
        self._pool.index_copy_(1, self._tensor(pool_rows).long(), fresh)

    @_inference()
    def step(self, step: Step) -> int:
        stack, (ids, positions, _) = self._model.decoder, step.vectors
        rows = np.flatnonzero(step.spans[1]).astype(np.int32)
        keys = np.vstack([rows, step.spans[:, rows]])
        view = EagerView(
            self._operations,
            stack,
            step.vectors[1:],
            keys,
            list(self._pool),
            None,
            self._memory,
            step.memory_spans,
        )
        self._run(stack, view, ids, positions)
        return len(ids)

    def hidden(self, tap: int | None) -> Tensor:
        return self._taps[tap].cpu()

    @_inference()
    def logits(self) -> Tensor:
        logits: Tensor = self._model.head(self._taps[None])
        return logits.cpu()

    @_inference()
    def reduce(self, rows: Ids, targets: Ids, top_k: int) -> Reduction:
        parts, start = [], 0
        hidden, height = self._taps[None], self._operations.tile[0]
        for chunk in hidden.tensor_split(-(-len(hidden) // height)):
            own = slice(*rows.searchsorted([start, start + len(chunk)]))
            parts.append(self._reduce(chunk, rows[own] - start, targets[own], top_k))
            start += len(chunk)
        return Reduction.join(parts)

    def clear(self) -> None:
        pass

    def close(self) -> None:
        self._taps, self._memory = {}, []
        self._cache = self._pool = self._allocate(0)
        del self._operations, self._model

    def _run(
        self,
        stack: Stack,
        view: EagerView,
        ids: Ids,
        positions: Ids,
        taps: tuple[int, ...] = (),
        wanted: Ids | None = None,
    ) -> None:
        hidden = self._model.embedding(self._tensor(ids), self._tensor(positions))
        self._taps = {}
        for index, block in enumerate(stack.layers):
            if index in taps and wanted is not None:
                self._taps[index] = hidden[self._tensor(wanted)]
            hidden = block(hidden, view)
        self._taps[None] = stack.final(hidden)

    def _reduce(self, hidden: Tensor, rows: Ids, targets: Ids, top_k: int) -> Reduction:
        height, width = self._operations.tile
        width *= height // len(hidden)  # few rows can take more columns at a time
        shares, target_logits = [], np.empty(len(targets), np.float32)
        tiles, columns = np.divmod(targets, width)
        for tile, first in enumerate(range(0, self._model.architecture.vocab, width)):
            logits = self._model.head(hidden, slice(first, first + width))
            shares.append(self._operations.summarise(logits, top_k))
            if len(here := np.flatnonzero(tiles == tile)):
                found = logits[self._tensor(rows[here]), self._tensor(columns[here])]
                target_logits[here] = found.cpu().numpy()
        return combine(shares, width, target_logits, top_k)

    def _allocate(self, rows: int) -> Tensor:
        shape = len(self._model.decoder.layers), rows, self._model.cache_width
        return torch.empty(shape, dtype=self._layout.dtype, device=self._device)

    def _tensor(self, array: Ids) -> Tensor:
        return torch.from_numpy(array).to(self._device)
