"""Whole layers of the decoder, run by the C kernels without a return to Python."""

from itertools import groupby, takewhile

import numpy as np
import torch
from torch import Tensor, nn

from logitpack.arrays import Floats, Ids
from logitpack.backends.interface import Batch
from logitpack.backends.torch.attention import bias_by_distance
from logitpack.backends.torch.cache import Cache
from logitpack.backends.torch.delta_rule import delta_keys
from logitpack.backends.torch.experts import PackedExperts
from logitpack.backends.torch.kernels import (
    ACTIVATIONS,
    ARRANGEMENTS,
    Handle,
    Kernels,
    NormArrays,
    ResidualArrays,
    array,
    optional_array,
    store_array,
    window_of,
)
from logitpack.backends.torch.matrices import in_strips, pack
from logitpack.backends.torch.packed import NativeNorm, PackedFeedForward, PackedLinear, PackedTable
from logitpack.layers.attention import GatedDeltaNet, SelfAttention
from logitpack.layers.delta_rule import LEAST_LOG_DECAY
from logitpack.layers.experts import MixtureOfExperts
from logitpack.layers.positions import Positions
from logitpack.layers.transformer import Block, Residual, Transformer


class FusedLayers:
    """It keeps the weights that the layers had at first.

    It stays in NumPy: a step streams the weights through the CPU's caches, so each PyTorch call
    that follows must fetch its code from memory again.
    """

    def __init__(self, kernels: Kernels, model: Transformer, cache: Cache) -> None:
        stack, self._kernels = model.decoder, kernels
        self._positions, self._local = stack.positions, cache.local
        self._has_delta_net = model.architecture.delta_net is not None
        self._blocks = tuple(_fuse(kernels, each, stack.positions, cache) for each in stack.layers)
        is_fused = model.kernel == "decode_step" and all(self._blocks)
        self._ends = _ends(model) if is_fused else None
        self.is_whole_model = self._ends is not None

    def run(self, start: int, stop: int, hidden: Floats, batch: Batch) -> tuple[int, Floats]:
        """Run layers from `start` until `stop`, or one that is not fused. Returns where it ends."""
        if count := len(list(takewhile(bool, self._blocks[start:stop]))):
            hidden = hidden.copy()
            self._run_in_place(range(start, start + count), hidden, batch)
        return start + count, hidden

    def run_whole(self, batch: Batch) -> Floats:
        """From the tokens to the last hidden state of every slot."""
        assert self._ends
        table, scale, norm = self._ends
        threads = torch.get_num_threads()
        hidden = np.empty((len(batch.input_ids), len(norm[0])), np.float32)
        self._kernels.columns(table, np.ascontiguousarray(batch.input_ids), hidden, threads)
        if scale != 1:
            hidden *= scale
        self._run_in_place(range(len(self._blocks)), hidden, batch)
        self._kernels.norm(hidden, norm, hidden, threads)
        return hidden

    def _run_in_place(self, layers: range, hidden: Floats, batch: Batch) -> None:
        """Each run of local layers, or of others, takes one call."""
        queries = np.array([np.arange(len(hidden), dtype=np.int32), batch.own.cache_ids])
        threads, by_kind = torch.get_num_threads(), {False: self._keys(batch, not self._local)}
        if self._local:
            by_kind[True] = self._keys(batch.in_local_layers(), True)
        for is_local, run in groupby(layers, self._local.__contains__):
            blocks = tuple(self._blocks[index] for index in run)
            rows, keys, bias, ancestry = by_kind[is_local]
            self._kernels.blocks(blocks, hidden, rows, queries, keys, bias, ancestry, threads)

    def _keys(self, batch: Batch, may_recur: bool) -> tuple[Ids, Ids, Floats | None, Ids | None]:
        keys = np.concatenate([batch.cached, batch.own], 1)
        bias = bias_by_distance(self._positions, keys[3])
        ancestry = delta_keys(batch) if self._has_delta_net and may_recur else None
        return np.ascontiguousarray(batch.own.rows), keys, bias, ancestry


def _ends(model: Transformer) -> tuple[Handle, float, NormArrays] | None:
    """The embedding's table and scale, and the last norm, for the kernel of a whole decode step."""
    table, norm = map(model.get_submodule, ("embedding.tokens", "decoder.final.norm"))
    assert isinstance(table, PackedTable)
    assert isinstance(norm, NativeNorm)
    if table.matrix.order is not None:
        return None
    return table.handle, model.embedding.scale, norm.arrays()


def _fuse(kernels: Kernels, block: Block, positions: Positions, cache: Cache) -> Handle | None:
    """None if the block names no kernel, or if a quantised matrix takes its inputs reordered."""
    linears = [each for each in block.modules() if isinstance(each, PackedLinear)]
    if block.kernel != "block" or not all(each.panels.is_in_order for each in linears):
        return None
    store = cache.rows[block.index]
    if isinstance(block.attention, GatedDeltaNet):
        attention = _delta_net(kernels, block.attention, store, cache.states[block.index])
    else:
        attention = _self_attention(kernels, block.attention, positions, store)
    return kernels.block(
        attention,
        None if block.feed_forward is None else _feed_forward(kernels, block.feed_forward),
        None if block.mixture is None else _mixture(kernels, block.mixture),
        _residual(block.attention_norms),
        _residual(block.feed_forward_norms),
        ARRANGEMENTS.index(block.parallel),
    )


def _self_attention(
    kernels: Kernels, attention: SelfAttention, positions: Positions, store: Tensor
) -> Handle:
    layer = attention.layer
    angles = positions.angles[positions.rotaries.index(layer.rotary)] if layer.rotary else None
    return kernels.self_attention(
        _matrix(attention.query),
        _matrix(attention.key),
        _matrix(attention.value),
        _optional_matrix(attention.gate),
        _matrix(attention.output),
        _norm(attention.query_norm),
        _norm(attention.key_norm),
        store_array(store),
        optional_array(angles),
        optional_array(attention.sinks),
        attention.head_dim,
        window_of(layer),
        layer.scale,
        layer.cap or 0.0,
    )


def _delta_net(kernels: Kernels, net: GatedDeltaNet, store: Tensor, states: Tensor) -> Handle:
    shape = net.shape
    return kernels.delta_net(
        _matrix(net.query_key_value),
        _matrix(net.strength),
        _matrix(net.time_step),
        _matrix(net.gate),
        _matrix(net.output),
        _norm(net.norm),
        array(net.convolution["weight"][:, 0].T),
        array(net.dt_bias),
        array(net.A_log),
        store.numpy(),
        states.numpy(),
        (shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim),
        LEAST_LOG_DECAY,
    )


def _feed_forward(kernels: Kernels, network: nn.Module) -> Handle:
    assert isinstance(network, PackedFeedForward)
    gate, activation = _optional_matrix(network.gate), ACTIVATIONS.index(network.activation)
    return kernels.feed_forward(gate, network.up.handle, network.down.handle, activation)


def _mixture(kernels: Kernels, mixture: MixtureOfExperts) -> Handle:
    router, experts = mixture.router, mixture.experts
    assert isinstance(experts, PackedExperts)
    bias = None if router.bias is None else array(in_strips(router.bias)).flatten()
    return kernels.mixture(
        pack(router.weight.T).handle(kernels, bias),
        _optional_matrix(mixture.shared_gate),
        experts.handle(),
        router.top_k,
        router.renormalised,
    )


def _residual(norms: Residual) -> ResidualArrays:
    return _norm(norms.input), _norm(norms.output), _norm(norms.sum), norms.scale


def _matrix(linear: nn.Module | None) -> Handle:
    assert isinstance(linear, PackedLinear)
    return linear.handle


def _optional_matrix(linear: nn.Module | None) -> Handle | None:
    return None if linear is None else _matrix(linear)


def _norm(norm: nn.Module | None) -> NormArrays | None:
    return norm.arrays() if isinstance(norm, NativeNorm) else None
