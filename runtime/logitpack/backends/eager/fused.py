"""Runs whole layers in one call to the C kernels, where every setting of theirs is known."""

from itertools import takewhile

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.backends.batch import Batch, Keys
from logitpack.backends.eager.kernels import ACTIVATIONS, ARRANGEMENTS, Handle, Kernels, window_of
from logitpack.backends.eager.known import has_only, is_known_module
from logitpack.backends.eager.packed import (
    FusedNorm,
    PackedFeedForward,
    PackedLinear,
    array,
    bias_by_distance,
)
from logitpack.layers.attention import SelfAttention
from logitpack.layers.block import Block, Residual
from logitpack.layers.positions import Positions
from logitpack.layers.transformer import Stack

_PROJECTIONS = ("query", "key", "value", "output")
_HEAD_NORMS = ("query_norm", "key_norm")
_RESIDUAL_NORMS = ("input", "output", "sum")
_ATTENTION = {"index", "layer", "head_dim", "cache_index", "cache_row", *_PROJECTIONS, *_HEAD_NORMS}
_RESIDUAL = {"dtype", "scale", *_RESIDUAL_NORMS}
_BRANCHES = {"attention", "attention_norms", "feed_forward", "feed_forward_norms"}
_BLOCK = {"index", "parallel", "cross_norms", *_BRANCHES}


class FusedLayers:
    """It holds the weights that the layers had when it was made."""

    def __init__(self, kernels: Kernels, stack: Stack, cache: list[Tensor]) -> None:
        self._kernels, self._positions = kernels, stack.positions
        self._blocks = [
            _fuse(kernels, block, stack.positions, store) if _is_known(block) else None
            for block, store in zip(stack.layers, cache, strict=True)
        ]

    def run(self, start: int, stop: int, hidden: Tensor, batch: Batch) -> tuple[int, Tensor]:
        """Run layers from `start` until `stop`, or one that is not fused. Returns where it ends."""
        blocks = tuple(takewhile(bool, self._blocks[start:stop]))
        if not blocks:
            return start, hidden
        own, states = batch.own, hidden.numpy().copy()
        queries = np.array([np.arange(len(states), dtype=np.int32), own.cache_ids])
        keys = np.array(Keys.concatenate([batch.cached, own]))
        bias = bias_by_distance(self._positions, keys[3])
        rows = np.ascontiguousarray(own.rows)
        self._kernels.blocks(blocks, states, rows, queries, keys, bias, torch.get_num_threads())
        return start + len(blocks), torch.from_numpy(states)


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
    rotary = layer.rotary and positions.angles[positions.rotaries.index(layer.rotary)]
    return kernels.block(
        (*projections, *(gate or [None]), up, *feed_forward.down.panels.handles),
        tuple(norm.arrays() if isinstance(norm, FusedNorm) else None for norm in _norms(block)),
        ACTIVATIONS.index(feed_forward.activation),
        ARRANGEMENTS.index(block.parallel),
        store.numpy(),
        None if rotary is None else array(rotary),
        attention.head_dim,
        window_of(layer),
        layer.scale,
        layer.cap or 0.0,
    )
