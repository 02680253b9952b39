"""Stand in for the shared layers on a CPU in float32, with weights packed for the C kernels."""

import torch
from torch import Tensor, nn

from logitpack.arrays import Floats
from logitpack.backends.eager.kernels import ACTIVATIONS, Kernels
from logitpack.backends.eager.known import is_known_module
from logitpack.layers.architecture import Activation
from logitpack.layers.basic import FeedForward, Linear, Norm, soft_cap
from logitpack.layers.vocabulary import Head


def array(tensor: Tensor) -> Floats:
    return tensor.contiguous().numpy()


def optional_array(tensor: Tensor | None) -> Floats | None:
    return None if tensor is None else array(tensor)


class Panels:
    """The weights of one projection, or of a gate and what it gates, interleaved."""

    def __init__(self, kernels: Kernels, like: Linear | Head, parts: int = 1) -> None:
        self._kernels, self._gated = kernels, parts == 2
        (depth, self.columns), self._width = like.weight.shape, kernels.PANEL // parts
        count = -(-self.columns // self._width)
        weights, bias = (
            _floats(count, depth, parts, self._width),
            _floats(count, 1, parts, self._width),
        )
        self._places = {"weight": weights, "bias": bias}
        self._weights = weights.flatten(2).numpy()
        self._bias = None if like.bias is None else bias.flatten(1).numpy()

    def install(self, kind: str, part: int, values: Tensor) -> None:
        place, values = self._places[kind][:, :, part], values.reshape(-1, self.columns)
        whole, rest = divmod(self.columns, self._width)
        place[:whole] = (
            values[:, : self.columns - rest].unflatten(1, (whole, self._width)).transpose(0, 1)
        )
        place[whole:] = 0
        place[whole:, :, :rest] = values[:, self.columns - rest :]

    def multiply(
        self, x: Tensor, activation: Activation | None = None, columns: slice | None = None
    ) -> Tensor:
        """`columns` must start at the start of a panel."""
        start, stop, _ = (columns or slice(None)).indices(self.columns)
        panels = slice(start // self._width, -(-stop // self._width))
        bias = None if self._bias is None else self._bias[panels]
        y, number = x.new_empty(len(x), stop - start), ACTIVATIONS.index(activation)
        self._kernels.linear(
            array(x),
            self._weights[panels],
            bias,
            y.numpy(),
            number,
            self._gated,
            torch.get_num_threads(),
        )
        return y


class PackedLinear(nn.Module):
    def __init__(self, panels: Panels, part: int = 0) -> None:
        super().__init__()
        self.panels, self.part = panels, part

    def forward(self, x: Tensor) -> Tensor:
        return self.panels.multiply(x)


class PackedFeedForward(nn.Module):
    """The activation is applied while the sums are still in the cache."""

    def __init__(self, kernels: Kernels, like: FeedForward) -> None:
        super().__init__()
        self.activation: Activation = like.activation
        parts = 1 if like.gate is None else 2
        inner = Panels(kernels, like.up, parts)
        self.gate, self.up = PackedLinear(inner), PackedLinear(inner, parts - 1)
        self.down = PackedLinear(Panels(kernels, like.down))

    def forward(self, x: Tensor) -> Tensor:
        return self.down.panels.multiply(self.up.panels.multiply(x, self.activation))


class PackedHead(PackedLinear):
    def __init__(self, kernels: Kernels, like: Head) -> None:
        super().__init__(Panels(kernels, like))
        self.scale, self.cap = like.scale, like.cap

    def forward(self, x: Tensor, columns: slice | None = None) -> Tensor:
        scaled = x if self.scale == 1 else x * self.scale
        return soft_cap(self.panels.multiply(scaled, None, columns), self.cap)


class FusedNorm(nn.Module):
    def __init__(self, kernels: Kernels, like: Norm) -> None:
        super().__init__()
        self.kernels, self.eps, self.weight, self.bias = kernels, like.eps, like.weight, like.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = array(x).reshape(-1, x.shape[-1])
        y = x.new_empty(rows.shape)
        weight, bias = array(self.weight), optional_array(self.bias)
        self.kernels.norm(rows, weight, bias, y.numpy(), self.eps, torch.get_num_threads())
        return y.view(x.shape)


def replace_layers(parent: nn.Module, kernels: Kernels) -> None:
    """Replace the modules that the kernels compute exactly. Of the others, try the parts."""
    for name, child in parent.named_children():
        if isinstance(child, Linear) and _is_plain_linear(child):
            setattr(parent, name, PackedLinear(Panels(kernels, child)))
        elif isinstance(child, FeedForward) and _is_plain_feed_forward(child):
            setattr(parent, name, PackedFeedForward(kernels, child))
        elif isinstance(child, Head) and _is_plain_head(child):
            setattr(parent, name, PackedHead(kernels, child))
        elif isinstance(child, Norm) and _is_plain_norm(child):
            setattr(parent, name, FusedNorm(kernels, child))
        else:
            replace_layers(child, kernels)


def _is_plain_linear(module: nn.Module) -> bool:
    return (
        is_known_module(module, Linear, {"weight", "bias", "partial_sums"})
        and module.weight.dtype == torch.float32
        and module.partial_sums == 1
    )


def _is_plain_feed_forward(module: FeedForward) -> bool:
    return (
        is_known_module(module, FeedForward, {"activation", "gate", "up", "down"})
        and module.activation in ACTIVATIONS
        and all(map(_is_plain_linear, module.children()))
    )


def _is_plain_head(module: Head) -> bool:
    settings = {"weight", "bias", "vocab", "scale", "cap"}
    return is_known_module(module, Head, settings) and module.weight.dtype == torch.float32


def _is_plain_norm(module: Norm) -> bool:
    settings = {"weight", "bias", "eps", "ranks", "entries"}
    return is_known_module(module, Norm, settings) and module.ranks == 1


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
