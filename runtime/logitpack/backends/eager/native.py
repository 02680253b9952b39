"""The `torch` back end's operations on a CPU, through the C kernels."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.batch import Batch
from logitpack.backends.config import EngineConfig
from logitpack.backends.eager.attention import BlockedAttention, Visibility
from logitpack.backends.eager.delta_rule import DeltaRule, NativeDeltaRule
from logitpack.backends.eager.experts import PackedExpertLinear
from logitpack.backends.eager.fused import FusedLayers
from logitpack.backends.eager.kernels import Kernels, find_kernels, window_of
from logitpack.backends.eager.known import is_known_attention
from logitpack.backends.eager.matrix import pack
from logitpack.backends.eager.operations import Attention, Operations
from logitpack.backends.eager.packed import (
    PackedHead,
    PackedLinear,
    PackedTable,
    array,
    bias_by_distance,
    optional_array,
    replace_layers,
)
from logitpack.layers.architecture import DeltaNet, Layer
from logitpack.layers.quantization import HEAD, NamedWeights, Tied, Values
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Summary, with_runners_up


def best_operations(config: EngineConfig, device: torch.device) -> Operations:
    layout = config.layout
    found = device.type == "cpu" and layout.dtype != torch.float16 and find_kernels()
    if not found:
        return Operations(config.model(), device)
    # In bfloat16, only the operands of matrix products are rounded. The rest stays in float32.
    model = replace(config, layout=replace(layout, dtype=torch.float32)).model()
    return NativeOperations(model, *found, in_bfloat16=layout.dtype == torch.bfloat16)


class NativeOperations(Operations):
    def __init__(
        self, model: Transformer, instruction_set: str, kernels: Kernels, in_bfloat16: bool = False
    ) -> None:
        super().__init__(model, torch.device("cpu"), kernels)
        self.name, self._kernels = f"{instruction_set} kernels", kernels
        self._in_bfloat16 = in_bfloat16
        self._fused: FusedLayers | None = None
        replace_layers(model, kernels)

    def load(self, weights: NamedWeights) -> None:
        head, table = self.model.get_submodule("head"), self.model.get_submodule("embedding.tokens")
        for name, values in weights:
            if isinstance(values, Tied) and type(head) is PackedHead and type(table) is PackedTable:
                self.install(HEAD, values.embedding.mT)
                table.install(head.panels.matrices[0])
            else:
                super().load([(name, values)])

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

    def run_fused(
        self, start: int, stop: int, hidden: Tensor, batch: Batch, cache: list[Tensor]
    ) -> tuple[int, Tensor]:
        self._fused = self._fused or FusedLayers(self._kernels, self.model.decoder, cache)
        return self._fused.run(start, stop, hidden, batch)

    def attention(self, visibility: Visibility) -> Attention:
        return _NativeAttention(self._kernels, visibility)

    def delta_rule(self, batch: Batch, shape: DeltaNet) -> DeltaRule:
        if NativeDeltaRule.computes(shape):
            return NativeDeltaRule(batch, self._kernels)
        return super().delta_rule(batch, shape)

    def summarise(self, logits: Tensor, top_k: int) -> Summary:
        moments, best = logits.new_empty(len(logits), 3), np.empty((len(logits), 1), np.int32)
        self._kernels.summarise(array(logits), moments.numpy(), best, torch.get_num_threads())
        return with_runners_up(
            Summary(moments, moments[:, :1], torch.from_numpy(best)), logits, top_k
        )


class _NativeAttention:
    def __init__(self, kernels: Kernels, visibility: Visibility) -> None:
        self._kernels, self._plain = kernels, BlockedAttention(visibility, torch.device("cpu"))
        self._queries, self._keys = map(np.ascontiguousarray, (visibility.queries, visibility.keys))
        self._bias = bias_by_distance(visibility.positions, self._keys[3])

    def __call__(
        self,
        query: Tensor,
        angles: Tensor | None,
        store: Tensor,
        layer: Layer,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if not is_known_attention(layer, {"scale", "window", "cap"}):
            return self._plain(query, angles, store, layer, sinks)
        tokens, heads, head_dim = query.shape
        mixed = query.new_empty(tokens, heads * head_dim)
        self._kernels.attend(
            array(query),
            optional_array(angles),
            store.numpy().reshape(len(store), 2, -1, head_dim),
            self._queries,
            self._keys,
            self._bias,
            optional_array(sinks),
            mixed.numpy(),
            window_of(layer),
            layer.scale,
            layer.cap or 0.0,
            torch.get_num_threads(),
        )
        return mixed

    def store(
        self, key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None:
        arrays = array(key), array(value), optional_array(angles), store.numpy()
        self._kernels.store(*arrays, rows.contiguous().numpy(), torch.get_num_threads())
