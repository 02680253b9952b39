"""The arithmetic that no implementation can avoid, and how fast a machine can do arithmetic."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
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
    wanted_rows: int

    @classmethod
    def of(cls, requests: Sequence[Window]) -> "Tree":
        plan = Plan([window.request() for window in requests])
        return cls(plan.cache_ids, len(np.unique(plan.read_nodes)))


def necessary_flops(architecture: Architecture, tree: Tree) -> int:
    """Layers for each distinct token, attention to the keys it sees, the head for wanted rows."""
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
        keys = layers * int((tree.positions + 1).clip(1, window).sum(dtype=np.int64))
        # Each key takes one product for its score, and one for its value.
        attention += 2 * architecture.heads * (head_dim or architecture.head_dim) * keys
    head = model.head.weight.numel() * tree.wanted_rows
    return 2 * (matrices * len(tree.positions) + attention + head)


def peak_flops() -> float | None:
    """Of this CPU in float32, just now: the best of some loops of fused multiply-adds.

    It uses the widest vectors, whichever the model uses, and is None without the C kernels.
    """
    with mock.patch.dict(os.environ, LOGITPACK_KERNELS=""):
        found = find_kernels()
    if found is None:
        return None
    threads = torch.get_num_threads()
    loop = partial(found[1].multiply_add, _MULTIPLY_ADDS, threads)
    return 2 * _MULTIPLY_ADDS * threads / min(timed(loop)[0] for _ in range(5))


def memory_bandwidth() -> float:
    """The bytes that this CPU's threads read in a second, from an array larger than its caches."""
    values = torch.from_numpy(np.ones(_STREAMED_BYTES // 4, np.float32))  # NumPy has huge pages.
    return _STREAMED_BYTES / min(timed(values.sum)[0] for _ in range(5))
