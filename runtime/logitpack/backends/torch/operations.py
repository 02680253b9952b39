"""The operations of the `torch` back end: in PyTorch, or through the C kernels on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Floats, Ids
from logitpack.backends.config import EngineConfig
from logitpack.backends.interface import Batch, ShardSummaries, ranks_in
from logitpack.backends.torch.attention import (
    Attention,
    BlockedAttention,
    NativeAttention,
    Visibility,
    cpu_cache_rows,
)
from logitpack.backends.torch.cache import Cache
from logitpack.backends.torch.delta_rule import BlockedDeltaRule, DeltaRule, NativeDeltaRule
from logitpack.backends.torch.experts import PackedExpertLinear, replace_experts
from logitpack.backends.torch.fused import FusedLayers
from logitpack.backends.torch.kernels import (
    Kernels,
    array,
    find_kernels,
)
from logitpack.backends.torch.matrices import pack
from logitpack.backends.torch.memory import empty_cache_rows, release_freed_memory
from logitpack.backends.torch.packed import (
    PackedHead,
    PackedLinear,
    PackedTable,
    replace_layers,
)
from logitpack.layers.architecture import DeltaNet
from logitpack.layers.basic import MASK_VALUE, Kernel
from logitpack.layers.quantization import EMBEDDING, HEAD, NamedWeights, Tied, Values, dense, untied
from logitpack.layers.transformer import Stack, Transformer
from logitpack.layers.vocabulary import Summary, summarise, with_runners_up

# Freed memory adds to the peak of a large load, but releasing it after every matrix is slow.
_WEIGHTS_BETWEEN_RELEASES = 2**28


class Operations:
    """Plain PyTorch, for any device and type."""

    def __init__(
        self, model: Transformer, device: torch.device, kernels: Kernels | None = None
    ) -> None:
        replace_experts(model, kernels)
        self.model, self.device = model, device
        self.name = "PyTorch's kernels"
        # This many rows and columns of logits are made at a time, to stay in a CPU's cache.
        self.tile = (256, 4096) if device.type == "cpu" else (1024, 65536)

    def load(self, weights: NamedWeights) -> None:
        for name, values in weights:
            if isinstance(values, Tied):
                self.install(EMBEDDING, values.embedding)
                view = self.model.embedding.tokens.weight.mT
                self.model.head.weight = nn.Parameter(view, requires_grad=False)
            else:
                self.install(name, values)

    def install(self, name: str, values: Values) -> None:
        module, _, attribute = name.rpartition(".")
        weight = dense(values, self.model.weights[name].dtype)
        is_shared = weight is values  # It may then be the memory of a file or of the caller.
        parameter = nn.Parameter(weight.to(self.device, copy=is_shared), requires_grad=False)
        setattr(self.model.get_submodule(module), attribute, parameter)

    def empty_cache(self, stack: Stack) -> Cache:
        return Cache(stack, stack.cache_rows, partial(torch.empty, device=self.device))

    def release_cache(self) -> None:
        """Keep no reference to the KV cache, which is about to go, and no working memory."""

    def decode(self, batch: Batch, cache: Cache) -> Tensor | None:
        """The last hidden states of a decode step, if it can be run whole without the modules."""
        return None

    def run_fused(
        self, start: int, stop: int, hidden: Tensor, batch: Batch, cache: Cache
    ) -> tuple[int, Tensor]:
        """Run as many of the decoder's layers from `start` to `stop` as one call can, on all slots.

        Returns the next layer and its input.
        """
        return start, hidden

    def attention(self, visibility: Visibility, kernel: Kernel | None) -> Attention:
        """`kernel` is the one that the layer names, here and in `delta_rule`."""
        return BlockedAttention(visibility, self.device, use_sdpa=kernel == "attention")

    def delta_rule(self, batch: Batch, shape: DeltaNet, kernel: Kernel | None) -> DeltaRule:
        return BlockedDeltaRule(batch, shape.taps, self.device)

    def summarise(self, logits: Tensor, top_k: int) -> Summary:
        return summarise(logits, top_k)

    def summarise_tiles(
        self,
        hidden: Tensor,
        width: int,
        rows: Ids,
        targets: Ids,
        top_k: int,
        temperature: float,
        ranks: bool,
    ) -> ShardSummaries:
        """Run the head `width` columns at a time, which for `ranks` must be all of them.

        The other arguments are `Backend.summarise`'s.
        """
        shards, target_logits = [], np.empty(len(targets), np.float32)
        tiles, columns = np.divmod(targets, width)
        with self.without_autocast():
            for tile, first in enumerate(range(0, self.model.architecture.vocab, width)):
                logits = self.model.head(hidden, slice(first, first + width))
                if temperature != 1:
                    logits *= 1 / temperature
                shards.append(self.summarise(logits, top_k))
                if len(here := np.flatnonzero(tiles == tile)):
                    places = torch.from_numpy(np.stack([rows[here], columns[here]])).to(self.device)
                    target_logits[here] = logits[places[0], places[1]].cpu().numpy()
        found = ShardSummaries.of(shards, width, target_logits)
        return found._replace(target_ranks=ranks_in(logits, rows, targets)) if ranks else found

    def without_autocast(self) -> AbstractContextManager[Any]:
        """A caller's autocast would change the precision that was asked for."""
        kind = self.device.type
        is_on = torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if is_on else nullcontext()


class NativeOperations(Operations):
    """The C kernels, for a float32 model on a CPU."""

    def __init__(
        self, model: Transformer, instruction_set: str, kernels: Kernels, in_bfloat16: bool = False
    ) -> None:
        super().__init__(model, torch.device("cpu"), kernels)
        self.name, self._kernels = f"{instruction_set} kernels", kernels
        self._in_bfloat16 = in_bfloat16
        self._fused: FusedLayers | None = None
        replace_layers(model, kernels)
        self._head = model.get_submodule("head")

    def load(self, weights: NamedWeights) -> None:
        head, table = self._head, self.model.get_submodule("embedding.tokens")
        count = 0
        for name, values in weights:
            if isinstance(values, Tied) and type(head) is PackedHead and type(table) is PackedTable:
                self.install(HEAD, values.embedding.mT)
                table.install(head.panels.matrices[0])
            else:
                super().load(untied([(name, values)]))
            count += prod((values.embedding if isinstance(values, Tied) else values).shape)
            if count >= _WEIGHTS_BETWEEN_RELEASES:
                release_freed_memory()
                count = 0
        release_freed_memory()

    def install(self, name: str, values: Values) -> None:
        self._fused = None
        path, _, kind = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(module, PackedLinear):
            module.panels.install(kind, module.part, values, self._in_bfloat16)
        elif isinstance(module, PackedExpertLinear):
            module.install(kind, values, self._in_bfloat16)
        elif isinstance(module, PackedTable):
            module.install(pack(values, self._in_bfloat16))
        else:
            super().install(name, values)

    def empty_cache(self, stack: Stack) -> Cache:
        dtype = torch.bfloat16 if self._in_bfloat16 else torch.float32
        return Cache(stack, cpu_cache_rows(stack, dtype), empty_cache_rows)

    def release_cache(self) -> None:
        self._fused = None
        self._kernels.release_working_memory()

    def run_fused(
        self, start: int, stop: int, hidden: Tensor, batch: Batch, cache: Cache
    ) -> tuple[int, Tensor]:
        end, states = self._fused_layers(cache).run(start, stop, hidden.numpy(), batch)
        return end, torch.from_numpy(states)

    def decode(self, batch: Batch, cache: Cache) -> Tensor | None:
        layers = self._fused_layers(cache)
        if not layers.is_whole_model or batch.hidden_layers:
            return None
        return torch.from_numpy(layers.run_whole(batch))

    def _fused_layers(self, cache: Cache) -> FusedLayers:
        self._fused = self._fused or FusedLayers(self._kernels, self.model, cache)
        return self._fused

    def attention(self, visibility: Visibility, kernel: Kernel | None) -> Attention:
        if kernel == "attention":
            return NativeAttention(self._kernels, visibility)
        return super().attention(visibility, kernel)

    def delta_rule(self, batch: Batch, shape: DeltaNet, kernel: Kernel | None) -> DeltaRule:
        if kernel == "delta_rule":
            return NativeDeltaRule(batch, self._kernels)
        return super().delta_rule(batch, shape, kernel)

    def summarise(self, logits: Tensor, top_k: int) -> Summary:
        moments, best = logits.new_empty(len(logits), 3), np.empty((len(logits), 1), np.int32)
        self._summarise(array(logits), moments.numpy(), best)
        first = Summary(moments, moments[:, :1], torch.from_numpy(best))
        return with_runners_up(first, logits, top_k)

    def summarise_tiles(
        self,
        hidden: Tensor,
        width: int,
        rows: Ids,
        targets: Ids,
        top_k: int,
        temperature: float,
        ranks: bool,
    ) -> ShardSummaries:
        """In the common case, it stays in NumPy and reuses one tile's memory."""
        head, kernels = self._head, self._kernels
        if top_k > 1 or not (type(head) is PackedHead and head.is_bare):
            return super().summarise_tiles(hidden, width, rows, targets, top_k, temperature, ranks)
        x, vocab, threads = array(hidden), head.panels.columns, torch.get_num_threads()
        firsts, count = range(0, vocab, width), len(x)
        moments = np.empty((len(firsts), count, 3), np.float32)
        best = np.empty((len(firsts), count, 1), np.int32)
        memory = np.empty(count * min(width, vocab), np.float32)
        target_logits = np.empty(len(targets), np.float32)
        for tile, first in enumerate(firsts):
            logits = memory[: count * min(width, vocab - first)].reshape(count, -1)
            kernels.linear(x, head.panels.handles[0], None, logits, first, 0, threads)
            if temperature != 1:
                logits *= np.float32(1 / temperature)
            self._summarise(logits, moments[tile], best[tile])
            if first:
                best[tile] += first
            if len(targets):
                here = targets // width == tile
                target_logits[here] = logits[rows[here], targets[here] - first]
        moments = moments.swapaxes(0, 1)
        found = ShardSummaries(moments, moments[:, :, 0], best[:, :, 0].T, target_logits)
        if ranks:
            return found._replace(target_ranks=ranks_in(torch.from_numpy(logits), rows, targets))
        return found

    def _summarise(self, logits: Floats, moments: Floats, best: Ids) -> None:
        self._kernels.summarise(logits, moments, best, torch.get_num_threads())
        # The kernel's peak skips NaNs, so a row of them would pass for one of banned tokens.
        if (is_low := moments[:, 0] <= MASK_VALUE).any():
            moments[is_low, 0] = logits[is_low].max(1)


def best_operations(config: EngineConfig, device: torch.device) -> Operations:
    config = config.untied  # Here the two share memory whenever they arrive as `Tied`.
    layout = config.layout
    found = find_kernels() if device.type == "cpu" and layout.dtype != torch.float16 else None
    if found is None:
        return Operations(config.model(), device)
    instruction_set, kernels = found
    # In bfloat16, only the operands of products and the KV cache are rounded.
    model = replace(config, layout=replace(layout, dtype=torch.float32)).model()
    return NativeOperations(
        model, instruction_set, kernels, in_bfloat16=layout.dtype == torch.bfloat16
    )
