"""The stand-ins for the modules that name a kernel, on a CPU in float32.

Their weights are packed for the C kernels. `Replaceable`, in layers/basic.py, says who names one.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Floats
from logitpack.backends.interface import Batch
from logitpack.backends.torch.attention import bias_by_distance
from logitpack.backends.torch.kernels import (
    ACTIVATIONS,
    ARRANGEMENTS,
    Handle,
    Kernels,
    NormArrays,
    PackedMatrix,
    array,
    in_strips,
    optional_array,
    pack,
    window_of,
)
from logitpack.layers.architecture import Activation
from logitpack.layers.attention import SelfAttention
from logitpack.layers.basic import FeedForward, Kernel, Linear, Norm, Replaceable, soft_cap
from logitpack.layers.positions import Positions
from logitpack.layers.quantization import Values, dense
from logitpack.layers.transformer import Block, Transformer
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

    def forward(self, x: Tensor) -> Tensor:
        return self.panels.multiply(x)


class _PackedFeedForward(nn.Module):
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

    @property
    def is_bare(self) -> bool:
        """Whether the logits are the matrix product and nothing more."""
        return self.scale == 1 and self.cap is None and self.panels.is_in_order

    def forward(self, x: Tensor, columns: slice | None = None) -> Tensor:
        scaled = x if self.scale == 1 else x * self.scale
        return soft_cap(self.panels.multiply(scaled, None, columns), self.cap)


class _NativeNorm(nn.Module):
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
    "feed_forward": _PackedFeedForward,
    "norm": _NativeNorm,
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


class FusedLayers:
    """Runs whole layers of the decoder in one call, with the weights that they had at first.

    It stays in NumPy: a step streams the weights through the CPU's caches, so each PyTorch call
    that follows must fetch its code from memory again.
    """

    def __init__(self, kernels: Kernels, model: Transformer, cache: list[Tensor]) -> None:
        stack, self._kernels = model.decoder, kernels
        self._positions = stack.positions
        self._blocks = tuple(
            _fuse(kernels, block, stack.positions, store)
            for block, store in zip(stack.layers, cache, strict=True)
        )
        is_fused = model.kernel == "decode_step" and all(self._blocks)
        self._ends = _ends(model) if is_fused else None
        self.is_whole_model = self._ends is not None

    def run(self, start: int, stop: int, hidden: Floats, batch: Batch) -> tuple[int, Floats]:
        """Run layers from `start` until `stop`, or one that is not fused. Returns where it ends."""
        if blocks := tuple(takewhile(bool, self._blocks[start:stop])):
            hidden = hidden.copy()
            self._run_in_place(blocks, hidden, batch)
        return start + len(blocks), hidden

    def run_whole(self, batch: Batch) -> Floats:
        """From the tokens to the last hidden state of every slot."""
        assert self._ends
        table, scale, norm = self._ends
        threads = torch.get_num_threads()
        hidden = np.empty((len(batch.input_ids), len(norm[0])), np.float32)
        self._kernels.columns(table, np.ascontiguousarray(batch.input_ids), hidden, threads)
        if scale != 1:
            hidden *= scale
        self._run_in_place(self._blocks, hidden, batch)
        self._kernels.norm(hidden, norm, hidden, threads)
        return hidden

    def _run_in_place(
        self, blocks: tuple[Handle | None, ...], hidden: Floats, batch: Batch
    ) -> None:
        own = batch.own
        queries = np.array([np.arange(len(hidden), dtype=np.int32), own.cache_ids])
        keys = np.concatenate([batch.cached, own], 1)
        bias = bias_by_distance(self._positions, keys[3])
        rows = np.ascontiguousarray(own.rows)
        self._kernels.blocks(blocks, hidden, rows, queries, keys, bias, torch.get_num_threads())


def _ends(model: Transformer) -> tuple[Handle, float, NormArrays] | None:
    """The embedding's table and scale, and the last norm, for the kernel of a whole decode step."""
    table, norm = map(model.get_submodule, ("embedding.tokens", "decoder.final.norm"))
    assert isinstance(table, PackedTable)
    assert isinstance(norm, _NativeNorm)
    if table.matrix.order is not None:
        return None
    return table.handle, model.embedding.scale, norm.arrays()


def _fuse(kernels: Kernels, block: Block, positions: Positions, store: Tensor) -> Handle | None:
    """None if the block names no kernel, or if a quantised matrix takes its inputs reordered."""
    linears = [each for each in block.modules() if isinstance(each, PackedLinear)]
    if block.kernel != "block" or not all(each.panels.is_in_order for each in linears):
        return None
    attention, feed_forward = block.attention, block.get_submodule("feed_forward")
    assert isinstance(attention, SelfAttention)
    assert isinstance(feed_forward, _PackedFeedForward)
    projections = [getattr(attention, name) for name in ("query", "key", "value", "output")]
    *gates, up = feed_forward.up.panels.handles
    matrices = [each.panels.handles[0] for each in projections]
    matrices += [gates[0] if gates else None, up, feed_forward.down.panels.handles[0]]
    norms: list[nn.Module | None] = []
    for residual in (block.attention_norms, block.feed_forward_norms):
        norms += [residual.input, residual.output, residual.sum]
    norms += [attention.query_norm, attention.key_norm]
    layer = attention.layer
    angles = positions.angles[positions.rotaries.index(layer.rotary)] if layer.rotary else None
    return kernels.block(
        tuple(matrices),
        tuple(norm.arrays() if isinstance(norm, _NativeNorm) else None for norm in norms),
        ACTIVATIONS.index(feed_forward.activation),
        ARRANGEMENTS.index(block.parallel),
        store.numpy(),
        optional_array(angles),
        attention.head_dim,
        window_of(layer),
        layer.scale,
        layer.cap or 0.0,
    )
