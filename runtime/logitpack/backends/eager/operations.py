"""The operations of the `torch` back end for which a processor may have faster kernels."""

from typing import Protocol

import torch
from torch import Tensor, nn

from logitpack.backends.batch import Batch
from logitpack.backends.eager.attention import BlockedAttention, Visibility
from logitpack.backends.eager.delta_rule import BlockedDeltaRule, DeltaRule
from logitpack.backends.eager.experts import replace_experts
from logitpack.backends.eager.kernels import Kernels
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
