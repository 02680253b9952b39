"""The stand-ins for the modules that name a kernel, on a CPU in float32.

Their weights are packed for the C kernels. `Replaceable`, in layers/basic.py, says who names one.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Floats
from logitpack.backends.torch.kernels import (
    ACTIVATIONS,
    Handle,
    Kernels,
    NormArrays,
    array,
    optional_array,
)
from logitpack.backends.torch.matrices import PackedMatrix, in_strips, pack
from logitpack.layers.architecture import Activation
from logitpack.layers.basic import FeedForward, Kernel, Linear, Norm, Replaceable, soft_cap
from logitpack.layers.quantization import Values, dense
from logitpack.layers.vocabulary import Head


class Panels:
    """The weights of one projection, or of a gate and what it gates. Each keeps its own storage."""

    def __init__(self, kernels: Kernels, like: Linear | Head, parts: int = 1) -> None:
        self._kernels, self.columns = kernels, like.weight.shape[1]
        self.matrices: dict[int, PackedMatrix] = {}
        self._biases: list[Floats | None] = [None] * parts
        self._rounds_inputs = False

    def install(self, kind: str, part: int, values: Values, in_bfloat16: bool = False) -> None:
        """A weight is [inputs, outputs]. `in_bfloat16` lets products round both their operands."""
        if kind == "bias":
            self._biases[part] = in_strips(dense(values, torch.float32).cpu()).numpy().flatten()
        else:
            self.matrices[part] = pack(values.mT, in_bfloat16)
            self._rounds_inputs = in_bfloat16
        vars(self).pop("handles", None)  # They are made again at their next use.

    @cached_property
    def handles(self) -> list[Handle]:
        return [
            self.matrices[part].handle(self._kernels, bias, self._rounds_inputs)
            for part, bias in enumerate(self._biases)
        ]

    @property
    def is_in_order(self) -> bool:
        """Whether every part takes its inputs as they come."""
        return all(matrix.order is None for matrix in self.matrices.values())

    def multiply(
        self, x: Tensor, activation: Activation | None = None, columns: slice | None = None
    ) -> Tensor:
        """`columns` must start at the start of a strip."""
        start, stop, _ = (columns or slice(None)).indices(self.columns)

        def product(part: int, gated: Handle | None, activation: Activation | None) -> Tensor:
            matrix, order = self.handles[part], self.matrices[part].order
            inputs = array(x if order is None else x.index_select(1, order))
            y, threads = x.new_empty(len(inputs), stop - start), torch.get_num_threads()
            number = ACTIVATIONS.index(activation)
            self._kernels.linear(inputs, matrix, gated, y.numpy(), start, number, threads)
            return y

        if len(self.handles) == 1:
            return product(0, None, activation)
        if self.is_in_order:
            return product(0, self.handles[1], activation)
        return product(0, None, activation).mul_(product(1, None, None))


class PackedTable(nn.Module):
    """An embedding is packed like a head, so that a tied one can be the head's own matrix."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def install(self, matrix: PackedMatrix) -> None:
        self.matrix, self.handle = matrix, matrix.handle(self.kernels)

    def forward(self, ids: Tensor) -> Tensor:
        rows = np.empty((len(ids), self.matrix.inputs), np.float32)
        indices = np.ascontiguousarray(ids.numpy(), np.int32)
        self.kernels.columns(self.handle, indices, rows, torch.get_num_threads())
        found, order = torch.from_numpy(rows), self.matrix.order
        return found if order is None else found.index_select(1, order.argsort())


class PackedLinear(nn.Module):
    def __init__(self, panels: Panels, part: int = 0) -> None:
        super().__init__()
        self.panels, self.part = panels, part

    @property
    def handle(self) -> Handle:
        return self.panels.handles[self.part]

    def forward(self, x: Tensor) -> Tensor:
        return self.panels.multiply(x)


class PackedFeedForward(nn.Module):
    """The activation is applied while the sums are still in the cache."""

    def __init__(self, kernels: Kernels, like: FeedForward) -> None:
        super().__init__()
        self.activation: Activation = like.activation
        parts = 1 if like.gate is None else 2
        inner = Panels(kernels, like.up, parts)
        self.gate = None if like.gate is None else PackedLinear(inner)
        self.up = PackedLinear(inner, parts - 1)
        self.down = PackedLinear(Panels(kernels, like.down))

    def forward(self, x: Tensor) -> Tensor:
        return self.down.panels.multiply(self.up.panels.multiply(x, self.activation))


class PackedHead(PackedLinear):
    def __init__(self, kernels: Kernels, like: Head) -> None:
        super().__init__(Panels(kernels, like))
        self.scale, self.cap = like.scale, like.cap

    @property
    def is_bare(self) -> bool:
        """Whether the logits are the matrix product and nothing more."""
        return self.scale == 1 and self.cap is None and self.panels.is_in_order

    def forward(self, x: Tensor, columns: slice | None = None) -> Tensor:
        scaled = x if self.scale == 1 else x * self.scale
        return soft_cap(self.panels.multiply(scaled, None, columns), self.cap)


class NativeNorm(nn.Module):
    def __init__(self, kernels: Kernels, like: Norm) -> None:
        super().__init__()
        self.kernels, self.eps, self.weight, self.bias = kernels, like.eps, like.weight, like.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = array(x).reshape(-1, x.shape[-1])
        y = x.new_empty(rows.shape)
        self.kernels.norm(rows, self.arrays(), y.numpy(), torch.get_num_threads())
        return y.view(x.shape)

    def arrays(self) -> NormArrays:
        return array(self.weight), optional_array(self.bias), self.eps


_STAND_INS: dict[Kernel | None, Callable[[Kernels, Any], nn.Module]] = {
    "linear": lambda kernels, like: PackedLinear(Panels(kernels, like)),
    "feed_forward": PackedFeedForward,
    "norm": NativeNorm,
    "table": lambda kernels, like: PackedTable(kernels),
    "head": PackedHead,
}


def replace_layers(parent: nn.Module, kernels: Kernels) -> None:
    """Replace each module that has a stand-in. Of the others, try the parts."""
    for name, child in parent.named_children():
        if isinstance(child, Replaceable) and child.kernel in _STAND_INS:
            setattr(parent, name, _STAND_INS[child.kernel](kernels, child))
        else:
            replace_layers(child, kernels)
