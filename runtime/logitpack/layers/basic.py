"""Projections, norms and the feed-forward network, and how a module names its fast kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.layers.architecture import Activation, Architecture
from logitpack.layers.sharding import Axis, Sharding, Weight, all_reduce

# The score of a masked key. It is finite, since -inf makes NaNs on the chip. It is also far below
# real scores, which reach -168,000 in pythia-70m.
MASK_VALUE = -1e30


Kernel = Literal[
    "linear",
    "norm",
    "feed_forward",
    "table",
    "head",
    "attention",
    "delta_rule",
    "experts",
    "block",
    "decode_step",
]
# The activations that the kernels compute, in the order of `Activation` in kernels/cpu/kernels.h.
KERNEL_ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


class Replaceable(nn.Module):
    """A module that the `torch` back end, which has one rank, may replace with a fast kernel.

    Each sets `kernel` where it is built. A kernel does not call `forward`, so a setting that the
    kernel does not compute must leave `kernel` None. The module then runs as it is written, which
    costs only speed. tests/backends/test_fast_paths.py fails until it has tried each new setting.
    """

    kernel: Kernel | None = None

    def parts_have_kernels(self) -> bool:
        parts = (each for each in self.modules() if each is not self)
        return all(part.kernel for part in parts if isinstance(part, Replaceable))


def _quick_gelu(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu": functional.relu,
    "silu": functional.silu,
}


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else torch.tanh(scores / cap) * cap


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A product that is not rounded to its operands' type. It compiles to one mixed `dot`."""
    return left.to(right.dtype).float() @ right.float()


def span_means(states: Tensor, firsts: Tensor, lasts: Tensor) -> Tensor:
    """[spans, width]: the mean of the rows of `states` from each of `firsts` to its last."""
    rows = torch.arange(len(states), dtype=firsts.dtype, device=states.device)
    weights = ((firsts[:, None] <= rows) & (rows <= lasts[:, None])).float()
    return weights @ states / weights.sum(1, keepdim=True)


class _Int8Product(nn.Module):
    """Multiplies by a matrix of int8, whose columns' scales it holds.

    The integers are exact in any float type. Until they are scaled, the sums could overflow
    float16, so they are kept in float32.
    """

    def __init__(self, sharding: Sharding, matrix: Weight) -> None:
        super().__init__()
        self.dtype = sharding.dtype
        self.scale = sharding.declare(matrix.scale)

    def forward(self, x: Tensor, integers: Tensor, experts: Tensor | None = None) -> Tensor:
        """`experts` are those whose matrices `integers` holds, if it does not hold them all."""
        scale = self.scale if experts is None else self.scale.index_select(0, experts)
        return wide_matmul(x, integers.to(self.dtype)) * scale.unsqueeze(-2)


def declare_matrix(sharding: Sharding, *axes: Axis) -> tuple[nn.Parameter, _Int8Product | None]:
    """A projection's weight, [..., in, out], and what multiplies by it if it is kept in int8."""
    matrix = Weight(axes, sharding.dtype, is_matrix=True)
    if sharding.keeps_int8 and matrix.is_rounded:
        return sharding.declare(replace(matrix, dtype=torch.int8)), _Int8Product(sharding, matrix)
    return sharding.declare(matrix), None


class Linear(Replaceable):
    def __init__(self, sharding: Sharding, inputs: Axis, outputs: Axis, bias: bool = False) -> None:
        super().__init__()
        self.weight, self.int8 = declare_matrix(sharding, inputs, outputs)
        self.bias = sharding.declare(Weight((outputs,), sharding.dtype)) if bias else None
        self.partial_sums = sharding.ranks if isinstance(inputs, str) else 1
        self.kernel = "linear"

    def forward(self, x: Tensor) -> Tensor:
        if self.int8 is None:
            y = x.to(self.weight.dtype) @ self.weight
        else:
            y = self.int8(x, self.weight).to(self.int8.dtype)
        y = all_reduce(y, self.partial_sums)
        return y if self.bias is None else y + self.bias


class Norm(Replaceable):
    """RMSNorm or LayerNorm. Its result is float32, whatever the type of its input."""

    def __init__(self, architecture: Architecture, sharding: Sharding, axis: Axis) -> None:
        super().__init__()
        self.eps = architecture.norm_eps
        self.weight = sharding.declare(Weight((axis,), torch.float32))
        zeros = None if architecture.norm_bias else partial(torch.zeros, sharding.whole_size(axis))
        bias = Weight((axis,), torch.float32, compute=zeros)
        self.bias = sharding.declare(bias) if architecture.norm == "layer" else None
        self.ranks = sharding.ranks if isinstance(axis, str) else 1
        self.entries = sharding.whole_size(axis) * (sharding.kv_copies if axis == "key" else 1)
        self.kernel = "norm"

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self.bias is not None:
            return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        if self.ranks == 1:
            return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        squares = all_reduce((x * x).sum(-1, keepdim=True), self.ranks)
        return x * torch.rsqrt(squares / self.entries + self.eps) * self.weight


def optional_norm(wanted: bool, architecture: Architecture, sharding: Sharding) -> nn.Module:
    return Norm(architecture, sharding, architecture.width) if wanted else nn.Identity()


class FeedForward(Replaceable):
    def __init__(self, architecture: Architecture, sharding: Sharding) -> None:
        super().__init__()
        width, bias = architecture.width, "feed_forward" in architecture.biases
        self.activation = architecture.activation
        self.gate = Linear(sharding, width, "inner", bias) if architecture.gated else None
        self.up = Linear(sharding, width, "inner", bias)
        self.down = Linear(sharding, "inner", width, bias)
        if self.activation in KERNEL_ACTIVATIONS and self.parts_have_kernels():
            self.kernel = "feed_forward"

    def forward(self, x: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        inner = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        outputs: Tensor = self.down(inner)
        return outputs
