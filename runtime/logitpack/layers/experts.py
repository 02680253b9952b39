"""Mixtures of experts: a router chooses a few of many feed-forward networks for each token.

Every rank holds a slice of every expert, so the ranks' loads are equal whatever is chosen.

A graph's shapes cannot depend on the router's choice. So tokens are grouped into blocks, each of
which goes through one expert. There are enough blocks for the worst case, and no token is dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitpack.layers.architecture import Activation, Architecture, ClampedGate, Mixture
from logitpack.layers.basic import (
    ACTIVATIONS,
    Linear,
    Replaceable,
    declare_matrix,
    optional_norm,
    wide_matmul,
)
from logitpack.layers.sharding import Axis, Sharding, Weight, all_reduce

# It takes [blocks, rows, width] and the expert of each block, or None if block i is expert i's.
_RunBlocks = Callable[[Tensor, Tensor | None], Tensor]
# It takes the router's logits and k, and gives the k best logits and their experts, as `topk` does.
_Choose = Callable[[Tensor, int], tuple[Tensor, Tensor]]

# An Inferentia2 core reads a 16-bit matrix in the time that it takes to multiply this many rows by
# it (95 TFLOPS and 410 GiB/s), so a smaller block is no faster.
_ROWS_PER_READ = 216
_BLOCK_ROWS = (128, 256, 512, 1024)  # These are multiples of the tensor engine's tile.


class Blocks(NamedTuple):
    rows: int  # in each block
    fixed: int  # blocks that use their expert's weights in place: one for each expert, or none
    gathered: int  # blocks that fetch the weights of whichever expert needs them

    @classmethod
    def grouped(cls, rows: int, tokens: int, experts: int, top_k: int) -> "Blocks":
        """An expert with n tokens needs (n - 1) // rows blocks besides its own."""
        return cls(rows, experts, (tokens * top_k - 1) // rows if rows < tokens else 0)

    @property
    def cost(self) -> int:
        return (self.fixed + self.gathered) * max(self.rows, _ROWS_PER_READ)


def cheapest_blocks(tokens: int, experts: int, top_k: int) -> Blocks:
    """Every expert on every token, tokens grouped by expert, or one block for each choice."""
    sizes = [tokens, *(rows for rows in _BLOCK_ROWS if rows < tokens)]
    grouped = [Blocks.grouped(rows, tokens, experts, top_k) for rows in sizes]
    return min([*grouped, Blocks(1, 0, tokens * top_k)], key=lambda blocks: blocks.cost)


def _one_hot(chosen: Tensor, experts: int) -> Tensor:
    return chosen[..., None] == _arange(experts, chosen)


def run(run_blocks: _RunBlocks, blocks: Blocks, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """[tokens, top_k, width]: the output of each token's chosen experts."""
    (tokens, top_k), width = chosen.shape, x.shape[1]
    copies = x[:, None].expand(-1, top_k, -1).reshape(-1, width)
    if not blocks.fixed:
        return run_blocks(copies[:, None], chosen.flatten()).view(tokens, top_k, width)
    if blocks.rows == tokens:
        rows = chosen * tokens + _arange(tokens, x)[:, None]
        outputs = run_blocks(x.expand(experts, -1, -1), None)
    else:
        rows, owners = _place(chosen, blocks)
        empty = x.new_zeros((experts + blocks.gathered) * blocks.rows, width)
        inputs = empty.index_copy(0, rows.flatten(), copies).view(-1, blocks.rows, width)
        outputs = torch.cat(
            [run_blocks(inputs[:experts], None), run_blocks(inputs[experts:], owners)]
        )
    return outputs.reshape(-1, width).index_select(0, rows.flatten()).view(tokens, top_k, width)


def _place(chosen: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Each choice's row among those of all blocks, and the expert of each gathered block.

    The chip faults on an index out of range. These are in range even if a NaN makes a token choose
    one expert several times, since such choices share a row.
    """
    size, experts = blocks.rows, blocks.fixed
    slots, ids = _arange(len(chosen), chosen), _arange(experts, chosen)
    takes = _one_hot(chosen, experts).any(1)  # [tokens, experts]
    # This product counts the earlier tokens of each expert. Zeros and ones are exact in 16 bits.
    earlier = wide_matmul(slots < slots[:, None], takes.to(torch.bfloat16)).long()
    extra = (takes.sum(0) - 1).clamp(min=0) // size  # the gathered blocks that each expert needs
    ends = torch.where(ids <= ids[:, None], extra, 0).sum(1)
    # An expert's gathered blocks are consecutive, and its first `size` tokens are not in them.
    first_blocks = torch.where(earlier < size, ids, experts + ends - extra - 1)
    rows = (first_blocks * size + earlier).gather(1, chosen)
    owners = (ends <= _arange(blocks.gathered, chosen)[:, None]).sum(1)
    return rows, owners.clamp(max=experts - 1)  # Unused blocks go to the last expert.


def _arange(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


class _Router(nn.Module):
    def __init__(self, mixture: Mixture, sharding: Sharding, width: int) -> None:
        super().__init__()
        self.top_k, self.renormalised = mixture.top_k, mixture.renormalised
        count = mixture.experts
        self.weight = sharding.declare(Weight((width, count), sharding.dtype, is_matrix=True))
        self.bias = sharding.declare(Weight((count,), torch.float32)) if mixture.biased else None

    def forward(self, x: Tensor, choose: _Choose) -> tuple[Tensor, Tensor]:
        """The chosen experts and their float32 weights, each [tokens, top_k]."""
        logits = wide_matmul(x, self.weight)  # Rounding them would make ties between experts.
        logits = logits if self.bias is None else logits + self.bias
        best, chosen = choose(logits, self.top_k)
        peak = best[:, :1]
        total = torch.exp((best if self.renormalised else logits) - peak).sum(1, keepdim=True)
        return chosen, torch.exp(best - peak) / total


class _RouterScales(nn.Module):
    """Gemma 4's learned scales, for the router's input and for each expert's output."""

    def __init__(self, architecture: Architecture, mixture: Mixture, sharding: Sharding) -> None:
        super().__init__()
        self.eps = architecture.norm_eps
        self.scale = sharding.declare(Weight((architecture.width,), torch.float32))
        self.per_expert_scale = sharding.declare(Weight((mixture.experts,), torch.float32))

    def route(self, residual: Tensor, router: _Router, choose: _Choose) -> tuple[Tensor, Tensor]:
        width = residual.shape[1]
        normed = functional.rms_norm(residual, [width], self.scale, self.eps)
        chosen, weights = router(normed * width**-0.5, choose)
        return chosen, weights * self.per_expert_scale.expand(len(chosen), -1).gather(1, chosen)


class ExpertLinear(nn.Module):
    """One projection of every expert: the weight is [experts, in, out]."""

    def __init__(self, mixture: Mixture, sharding: Sharding, inputs: Axis, outputs: Axis) -> None:
        super().__init__()
        count, dtype = mixture.experts, sharding.dtype
        self.weight, self.int8 = declare_matrix(sharding, count, inputs, outputs)
        self.bias = sharding.declare(Weight((count, outputs), dtype)) if mixture.biased else None

    @property
    def dtype(self) -> torch.dtype:
        """The type that it computes in."""
        return self.weight.dtype if self.int8 is None else self.int8.dtype

    def product(self, x: Tensor, experts: Tensor | None) -> Tensor:
        """Block i of `x` goes through expert `experts[i]`, or by default through expert i."""
        weight = self.weight if experts is None else self.weight.index_select(0, experts)
        return x @ weight if self.int8 is None else self.int8(x, weight, experts).to(x.dtype)

    def forward(self, x: Tensor, experts: Tensor | None) -> Tensor:
        y = self.product(x, experts)
        if self.bias is None:
            return y
        return y + (self.bias if experts is None else self.bias.index_select(0, experts))[:, None]


def gated(gate: Tensor, up: Tensor, activation: Activation, clamped: ClampedGate | None) -> Tensor:
    """What an expert's last projection reads."""
    if clamped is None:
        return ACTIVATIONS[activation](gate) * up
    limit, alpha = clamped.limit, clamped.alpha
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + 1)


class Experts(Replaceable):
    """The weighted sum of each token's chosen experts, with shapes that no choice changes."""

    def __init__(self, architecture: Architecture, mixture: Mixture, sharding: Sharding) -> None:
        super().__init__()
        self.count, self.top_k, self.ranks = mixture.experts, mixture.top_k, sharding.ranks
        self.clamped_gate = mixture.clamped_gate
        self.activation: Activation = architecture.activation
        self.gate = ExpertLinear(mixture, sharding, architecture.width, "expert_inner")
        self.up = ExpertLinear(mixture, sharding, architecture.width, "expert_inner")
        self.down = ExpertLinear(mixture, sharding, "expert_inner", architecture.width)
        self.kernel = "experts"  # It computes the biases and the clamp.

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        dtype, count = self.down.dtype, self.count
        blocks = cheapest_blocks(len(x), count, self.top_k)
        outputs = run(self._run_blocks, blocks, x.to(dtype), chosen, count)
        partial = (outputs.float() * weights[..., None]).sum(1)
        total = all_reduce(partial.to(dtype), self.ranks)
        if self.down.bias is None:
            return total
        # Every rank holds the whole of this bias, so it is added after the sum over ranks.
        by_expert = torch.where(_one_hot(chosen, count), weights[..., None], 0.0).sum(1)
        return total + wide_matmul(by_expert, self.down.bias)

    def working_bytes(self, tokens: int) -> int:
        """If a compiler fuses nothing: one projection's gathered weights, and the blocks' rows."""
        blocks = cheapest_blocks(tokens, self.count, self.top_k)
        _, inner, width = self.down.weight.shape
        rows = (blocks.fixed + blocks.gathered) * blocks.rows
        entries = blocks.gathered * inner * width + rows * 2 * (inner + width)
        return entries * self.down.dtype.itemsize

    def _run_blocks(self, x: Tensor, experts: Tensor | None) -> Tensor:
        inner = gated(
            self.gate(x, experts), self.up(x, experts), self.activation, self.clamped_gate
        )
        return self.down.product(inner, experts)


class MixtureOfExperts(nn.Module):
    def __init__(self, architecture: Architecture, mixture: Mixture, sharding: Sharding) -> None:
        super().__init__()
        width, normed = architecture.width, mixture.shared == "normed"
        self.router = _Router(mixture, sharding, width)
        self.experts: nn.Module = Experts(architecture, mixture, sharding)
        self.shared_gate = Linear(sharding, width, 1) if mixture.shared == "gated" else None
        self.scales = _RouterScales(architecture, mixture, sharding) if normed else None
        self.input_norm = optional_norm(normed, architecture, sharding)
        self.output_norm = optional_norm(normed, architecture, sharding)
        self.shared_norm = optional_norm(normed, architecture, sharding)

    def forward(
        self, residual: Tensor, x: Tensor, shared: Tensor | None, choose: _Choose
    ) -> Tensor:
        """`x` is the normed residual, and `shared` is the shared expert's output for it."""
        if self.scales is None:
            routed: Tensor = self.experts(x, *self.router(x, choose))
        else:
            choice = self.scales.route(residual, self.router, choose)
            routed = self.output_norm(self.experts(self.input_norm(residual), *choice))
        if shared is None:
            return routed
        if self.shared_gate is not None:
            shared = shared * torch.sigmoid(self.shared_gate(x))
        total: Tensor = routed + self.shared_norm(shared)
        return total
