"""The arithmetic that no implementation can avoid, and how fast a machine can do arithmetic."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.workloads.window import Window
from logitpack.engine.plan import Plan
from logitpack.layers.architecture import Architecture
from logitpack.layers.experts import Experts
from logitpack.layers.transformer import Transformer

_SQUARE = 2048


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


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The FLOPS of a large square product, just now: the median of five, after one to warm up."""
    left, right, out = torch.randn(3, _SQUARE, _SQUARE, device=device).to(dtype)
    products = 1 if device.type == "cpu" else 200  # enough to hide the cost of a launch
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(products):
            torch.mm(left, right, out=out)
        out[0, 0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return products * 2 * _SQUARE**3 / statistics.median(seconds[1:])
