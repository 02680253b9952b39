"""Runs whole layers in one call to the C kernels, where every setting of theirs is known."""

from itertools import takewhile

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Floats
from logitpack.backends.interface import Batch
from logitpack.backends.torch.kernels import (
    ACTIVATIONS,
    ARRANGEMENTS,
    Handle,
    Kernels,
    NormArrays,
    window_of,
)
from logitpack.backends.torch.known import has_only, is_known_module
from logitpack.backends.torch.packed import (
    FusedNorm,
    PackedFeedForward,
    PackedLinear,
    PackedTable,
    bias_by_distance,
    optional_array,
)
from logitpack.layers.attention import SelfAttention
from logitpack.layers.positions import Positions
from logitpack.layers.transformer import Block, Final, Residual, Transformer
from logitpack.layers.vocabulary import Embedding

_PROJECTIONS = ("query", "key", "value", "output")
_HEAD_NORMS = ("query_norm", "key_norm")
_RESIDUAL_NORMS = ("input", "output", "sum")
_ATTENTION = {"index", "layer", "head_dim", "cache_index", "cache_row", *_PROJECTIONS, *_HEAD_NORMS}
_RESIDUAL = {"dtype", "scale", *_RESIDUAL_NORMS}
_BRANCHES = {"attention", "attention_norms", "feed_forward", "feed_forward_norms"}
_BLOCK = {"index", "parallel", "cross_norms", *_BRANCHES}


class FusedLayers:
    """The decoder, with the weights that it had when this was made.

    It stays in NumPy: a step streams the weights through the CPU's caches, so each PyTorch call
    that follows must fetch its code from memory again.
    """

    def __init__(self, kernels: Kernels, model: Transformer, cache: list[Tensor]) -> None:
        stack, self._kernels = model.decoder, kernels
        self._positions = stack.positions
        self._blocks = tuple(
            _fuse(kernels, block, stack.positions, store) if _is_known(block) else None
            for block, store in zip(stack.layers, cache, strict=True)
        )
        self._ends = _ends(model) if all(self._blocks) else None
        self.is_whole_model = self._ends is not None

    def run(self, start: int, stop: int, hidden: Floats, batch: Batch) -> tuple[int, Floats]:
        """Run layers from `start` until `stop`, or one that is not fused. Returns where it ends."""
        if blocks := tuple(takewhile(bool, self._blocks[start:stop])):
            self._run_in_place(blocks, hidden := hidden.copy(), batch)
        return start + len(blocks), hidden

    def run_whole(self, batch: Batch) -> Floats:
        """From the tokens to the last hidden state of every slot."""
        assert self._ends
        (table, scale, norm), threads = self._ends, torch.get_num_threads()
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
    """The embedding's table and scale and the last norm, if nothing else surrounds the layers."""
    embedding, final = model.embedding, model.decoder.final
    table: object = embedding.tokens
    if (
        is_known_module(embedding, Embedding, {"scale", "tokens", "projection", "norm"})
        and is_known_module(final, Final, {"norm", "projection"})
        and {type(embedding.projection), type(embedding.norm), type(final.projection)}
        == {nn.Identity}
        and type(table) is PackedTable
        and table.matrix.order is None
        and type(final.norm) is FusedNorm
    ):
        return table.handle, embedding.scale, final.norm.arrays()
    return None


def _is_known(block: Block) -> bool:
    attention, residuals = block.attention, (block.attention_norms, block.feed_forward_norms)
    feed_forward: object = block.feed_forward
    if not (
        is_known_module(block, Block, _BLOCK)
        and block.parallel in ARRANGEMENTS
        and isinstance(attention, SelfAttention)
        and is_known_module(attention, SelfAttention, _ATTENTION)
        and attention.cache_index == attention.index
        and has_only(attention.layer, {"scale", "rotary", "window", "cap"})
        and all(
            is_known_module(each, Residual, _RESIDUAL) and each.scale == 1 for each in residuals
        )
        and type(feed_forward) is PackedFeedForward
    ):
        return False
    linears = [*(getattr(attention, name) for name in _PROJECTIONS), *feed_forward.children()]
    return all(type(each) is PackedLinear and each.panels.is_in_order for each in linears) and all(
        norm is None or type(norm) in (FusedNorm, nn.Identity) for norm in _norms(block)
    )


def _norms(block: Block) -> list[nn.Module | None]:
    residuals = block.attention_norms, block.feed_forward_norms
    norms = [getattr(residual, name) for residual in residuals for name in _RESIDUAL_NORMS]
    return norms + [getattr(block.attention, name) for name in _HEAD_NORMS]


def _fuse(kernels: Kernels, block: Block, positions: Positions, store: Tensor) -> Handle:
    attention, feed_forward = block.attention, block.get_submodule("feed_forward")
    assert isinstance(attention, SelfAttention)
    assert isinstance(feed_forward, PackedFeedForward)
    layer, (*gate, up) = attention.layer, feed_forward.up.panels.handles
    projections = (getattr(attention, name).panels.handles[0] for name in _PROJECTIONS)
    rotary = positions.angles[positions.rotaries.index(layer.rotary)] if layer.rotary else None
    return kernels.block(
        (*projections, gate[0] if gate else None, up, *feed_forward.down.panels.handles),
        tuple(norm.arrays() if isinstance(norm, FusedNorm) else None for norm in _norms(block)),
        ACTIVATIONS.index(feed_forward.activation),
        ARRANGEMENTS.index(block.parallel),
        store.numpy(),
        optional_array(rotary),
        attention.head_dim,
        window_of(layer),
        layer.scale,
        layer.cap or 0.0,
    )
