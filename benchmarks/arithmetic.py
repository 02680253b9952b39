"""The arithmetic that no implementation can avoid, and how fast a machine can do arithmetic."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks.timing import timed
from benchmarks.workloads.window import Window
from logitpack.backends.torch.kernels import find_kernels
from logitpack.engine.plan import Plan
from logitpack.layers.architecture import Architecture
from logitpack.layers.experts import Experts
from logitpack.layers.transformer import Transformer

_MULTIPLY_ADDS, _STREAMED_BYTES = 2**31, 2**30


class Tree(NamedTuple):
    """The prefix tree of some requests."""

    positions: np.ndarray  # of each distinct token
    wanted: np.ndarray  # the positions of those whose logits are wanted

    @classmethod
    def of(cls, requests: Sequence[Window]) -> "Tree":
        plan = Plan([window.request() for window in requests])
        return cls(plan.cache_ids, plan.cache_ids[np.unique(plan.read_nodes)])


def necessary_flops(architecture: Architecture, tree: Tree) -> int:
    """Layers for each distinct token, attention to the keys it sees, the head for wanted rows."""

    def pairs(window: int | None) -> int:
        return int((tree.positions + 1).clip(1, window).sum(dtype=np.int64))

    head = architecture.vocab * architecture.output_width * len(tree.wanted)
    return _layer_flops(architecture, len(tree.positions), pairs) + 2 * head


def encoder_flops(architecture: Architecture, lengths: Sequence[int]) -> int:
    """`necessary_flops` for an encoder's distinct inputs, when no logits are wanted."""
    sizes = np.array(lengths, np.int64)

    def pairs(window: int | None) -> int:
        beyond = (sizes - (window or sizes)).clip(0)
        return int((sizes * sizes - beyond * (beyond + 1)).sum())

    return _layer_flops(architecture, int(sizes.sum()), pairs)


def _layer_flops(
    architecture: Architecture, tokens: int, pairs: Callable[[int | None], int]
) -> int:
    """`pairs` counts the pairs of a token and a key that it sees, in a layer with that window."""
    model = Transformer(architecture, 1, torch.float32, 1)
    matrices = sum(
        weight.numel()
        for name, weight in model.decoder.blocks.named_parameters("decoder.blocks")
        if model.weights[name].is_matrix
    )
    for experts in (module for module in model.modules() if isinstance(module, Experts)):
        stacked = sum(each.weight.numel() for each in (experts.gate, experts.up, experts.down))
        matrices -= stacked // experts.count * (experts.count - experts.top_k)  # those not chosen
    if model.layer_embedding:
        matrices += model.layer_embedding.projection.weight.numel()
    if shape := architecture.delta_net:  # A token reads the state twice, and adds to it once.
        state = shape.value_heads * shape.key_dim * shape.value_dim
        matrices += 3 * state * sum(layer.linear for layer in architecture.layers)
    kinds = Counter((each.window, each.head_dim) for each in architecture.layers if not each.linear)
    attention = 0
    for (window, head_dim), layers in kinds.items():
        keys = layers * pairs(window)
        # Each key takes one product for its score, and one for its value.
        attention += 2 * architecture.heads * (head_dim or architecture.head_dim) * keys
    return 2 * (matrices * tokens + attention)


def pruned_flops(architecture: Architecture, tree: Tree) -> int:
    """`necessary_flops`, where the last layer gives an unwanted token only its key and value.

    Our CPU kernels do that. In a model of few layers, it would otherwise pass for speed.
    """
    unwanted = len(tree.positions) - len(tree.wanted)
    last, sizes = architecture.layers[-1], architecture.of_layer(-1)
    if last.linear or last.kv_source is not None or len(architecture.layers) == 1:
        return necessary_flops(architecture, tree)
    earlier = replace(architecture, layers=architecture.layers[:-1])
    wanted = Tree(tree.wanted, tree.wanted)
    last_layer = necessary_flops(architecture, wanted) - necessary_flops(earlier, wanted)
    keys_and_values = 2 * sizes.kv_heads * sizes.head_dim * sizes.width * unwanted
    return necessary_flops(earlier, tree) + last_layer + 2 * keys_and_values


def cache_bytes(architecture: Architecture, length: int, entry_bytes: int) -> int:
    """What a decode step must read of one sequence: keys, values and DeltaNet's float32 state."""
    total = 0
    for index, layer in enumerate(architecture.layers):
        if layer.linear and (shape := architecture.delta_net):
            total += 4 * shape.value_heads * shape.key_dim * shape.value_dim
        else:
            sizes, keys = architecture.of_layer(index), min(length, layer.window or length)
            total += 2 * sizes.kv_heads * sizes.head_dim * keys * entry_bytes
    return total


def peak_flops(instruction_set: str = "") -> float | None:
    """Of this CPU in float32, just now: the best of some loops of fused multiply-adds.

    By default it uses the widest vectors that the CPU has. It is None without the C kernels.
    """
    with mock.patch.dict(os.environ, LOGITPACK_KERNELS=instruction_set):
        found = find_kernels()
    if found is None:
        return None
    threads = torch.get_num_threads()
    loop = partial(found[1].multiply_add, _MULTIPLY_ADDS, threads)
    return 2 * _MULTIPLY_ADDS * threads / min(timed(loop)[0] for _ in range(5))


def memory_bandwidth() -> float:
    """The bytes that this CPU's threads read in a second, from an array far larger than its caches.

    On Zen 5, PyTorch's sum is as fast as the best loop of loads and prefetches in C.
    """
    return _STREAMED_BYTES / min(timed(_streamed().sum)[0] for _ in range(8))


@cache
def _streamed() -> torch.Tensor:
    """It is kept, since a virtual machine takes seconds to map its pages."""
    return torch.from_numpy(np.ones(_STREAMED_BYTES // 4, np.float32))  # NumPy has huge pages.
