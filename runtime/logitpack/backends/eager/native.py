"""The `torch` back end's operations on a CPU in float32, through the C kernels."""

import numpy as np
import torch
from torch import Tensor

from logitpack.backends.batch import Batch
from logitpack.backends.eager.attention import BlockedAttention, Visibility
from logitpack.backends.eager.delta_rule import DeltaRule, NativeDeltaRule
from logitpack.backends.eager.experts import PackedExpertLinear
from logitpack.backends.eager.kernels import Kernels, find_kernels
from logitpack.backends.eager.known import is_known_attention
from logitpack.backends.eager.operations import Attention, Operations
from logitpack.backends.eager.packed import PackedLinear, array, optional_array, replace_layers
from logitpack.layers.architecture import DeltaNet, Layer
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Summary, with_runners_up

_NO_WINDOW = 2**31 - 1


def best_operations(model: Transformer, device: torch.device) -> Operations:
    found = device.type == "cpu" and model.sharding.dtype == torch.float32 and find_kernels()
    return NativeOperations(model, *found) if found else Operations(model, device)


class NativeOperations(Operations):
    def __init__(self, model: Transformer, instruction_set: str, kernels: Kernels) -> None:
        super().__init__(model, torch.device("cpu"), kernels)
        self.name, self._kernels = f"{instruction_set} kernels", kernels
        replace_layers(model, kernels)

    def install(self, name: str, weight: Tensor) -> None:
        path, _, kind = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(module, PackedLinear):
            module.panels.install(kind, module.part, weight)
        elif isinstance(module, PackedExpertLinear):
            module.install(kind, weight)
        else:
            super().install(name, weight)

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
        reach = int(self._keys[3].max())  # each query is among the keys
        distances = torch.arange(-reach, reach + 1, dtype=torch.int32)[None]
        bias = None if visibility.positions is None else visibility.positions.bias(distances)
        self._bias = None if bias is None else array(bias[:, 0])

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
            mixed.numpy(),
            min(layer.window or _NO_WINDOW, _NO_WINDOW),
            layer.scale,
            layer.cap or 0.0,
            torch.get_num_threads(),
            *([] if sinks is None else [array(sinks)]),
        )
        return mixed

    def store(
        self, key: Tensor, value: Tensor, angles: Tensor | None, store: Tensor, rows: Tensor
    ) -> None:
        arrays = array(key), array(value), optional_array(angles), store.numpy()
        self._kernels.store(*arrays, rows.contiguous().numpy(), torch.get_num_threads())
