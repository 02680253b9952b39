"""The operations of the `torch` back end for which a processor may have faster kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Ids
from logitpack.backends.backend import ShardSummaries
from logitpack.backends.batch import Batch
from logitpack.backends.torch.attention import BlockedAttention, Visibility
from logitpack.backends.torch.delta_rule import BlockedDeltaRule, DeltaRule
from logitpack.backends.torch.experts import replace_experts
from logitpack.backends.torch.kernels import Kernels
from logitpack.layers.architecture import DeltaNet, Layer
from logitpack.layers.quantization import NamedWeights, Values, dense, untied
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Summary, summarise


class Attention(Protocol):
    """`angles` rotate the tensor that they come with, and `store` is [rows, keys then values]."""

    def __call__(
        self,
        query: Tensor,
        angles: Tensor | None,
        store: Tensor,
        layer: Layer,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def store(
        self, key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None: ...


class Operations:
    """Plain PyTorch, for any device and type."""

    def __init__(
        self, model: Transformer, device: torch.device, kernels: Kernels | None = None
    ) -> None:
        replace_experts(model, kernels)
        self.model, self.device = model, device
        self.name = "PyTorch's kernels"
        # Rows and columns of logits at a time: a tile stays in a CPU's cache.
        self.tile = (256, 4096) if device.type == "cpu" else (1024, 65536)

    def load(self, weights: NamedWeights) -> None:
        for name, values in untied(weights):
            self.install(name, values)

    def install(self, name: str, values: Values) -> None:
        module, _, attribute = name.rpartition(".")
        weight = dense(values, self.model.weights[name].dtype)
        is_shared = weight is values  # It may then be the memory of a file or of the caller.
        parameter = nn.Parameter(weight.to(self.device, copy=is_shared), requires_grad=False)
        setattr(self.model.get_submodule(module), attribute, parameter)

    def release_cache(self) -> None:
        """Keep no reference to the KV cache's tensors, which are about to be replaced."""

    def decode(self, batch: Batch, cache: list[Tensor]) -> Tensor | None:
        """The last hidden states of a decode step, if it can be run whole without the modules."""
        return None

    def run_fused(
        self, start: int, stop: int, hidden: Tensor, batch: Batch, cache: list[Tensor]
    ) -> tuple[int, Tensor]:
        """Run as many of the decoder's layers from `start` to `stop` as one call can, on all slots.

        Returns the next layer and its input.
        """
        return start, hidden

    def attention(self, visibility: Visibility) -> Attention:
        return BlockedAttention(visibility, self.device)

    def delta_rule(self, batch: Batch, shape: DeltaNet) -> DeltaRule:
        return BlockedDeltaRule(batch, shape.taps, self.device)

    def summarise(self, logits: Tensor, top_k: int) -> Summary:
        return summarise(logits, top_k)

    def summarise_tiles(
        self, hidden: Tensor, width: int, top_k: int, rows: Ids, targets: Ids
    ) -> ShardSummaries:
        """Run the head `width` columns at a time. The other arguments are `Backend.summarise`'s."""
        shards, target_logits = [], np.empty(len(targets), np.float32)
        tiles, columns = np.divmod(targets, width)
        with self.without_autocast():
            for tile, first in enumerate(range(0, self.model.architecture.vocab, width)):
                logits = self.model.head(hidden, slice(first, first + width))
                shards.append(self.summarise(logits, top_k))
                if len(here := np.flatnonzero(tiles == tile)):
                    places = torch.from_numpy(np.stack([rows[here], columns[here]])).to(self.device)
                    target_logits[here] = logits[places[0], places[1]].cpu().numpy()
        return ShardSummaries.of(shards, width, target_logits)

    def without_autocast(self) -> AbstractContextManager[Any]:
        """A caller's autocast would change the precision that was asked for."""
        kind = self.device.type
        is_on = torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if is_on else nullcontext()
