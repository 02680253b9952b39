"""Mixtures of experts: a router chooses a few of many feed-forward networks for each token.

Every rank holds a slice of every expert, so the ranks' loads are equal whatever is chosen.

A graph's shapes cannot depend on the router's choice. So tokens are grouped into blocks, each of
which goes through one expert. There are enough blocks for the worst case, and no token is dropped.
"""

from collections.abc import Callable, Iterator
from functools import reduce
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
from logitpack.layers.sharding import TILE, Axis, Sharding, Weight, all_reduce

# It takes [blocks, rows, width] and the expert of each block, or None if block i is expert i's.
_RunBlocks = Callable[[Tensor, Tensor | None], Tensor]
# It takes the router's logits and k, and gives the k best logits and their experts, as `topk` does.
_Choose = Callable[[Tensor, int], tuple[Tensor, Tensor]]

# An Inferentia2 core moves a 16-bit number in the time of this many multiply-adds. It does 95
# TFLOPS, and its DMA engines move 272 GB/s, which is less than its memory could give.
_PRODUCTS_PER_MOVE = 349
_BLOCK_ROWS = (128, 256, 512, 1024)  # These are multiples of the tensor engine's tile.
_PACK_SIZES = (512, 1024, 2048)  # In a larger pack, masked attention costs what the experts save.
_SPAN = 64  # Tokens are counted in spans of this many. Counts up to 256 are exact in bfloat16.


class Blocks(NamedTuple):
    rows: int  # in each block
    fixed: int  # blocks that use their expert's weights in place: one for each expert, or none
    gathered: int  # blocks that fetch the weights of whichever expert needs them

    @classmethod
    def grouped(cls, rows: int, tokens: int, experts: int, top_k: int) -> "Blocks":
        """An expert with n tokens needs (n - 1) // rows blocks besides its own."""
        return cls(rows, experts, (tokens * top_k - 1) // rows if rows < tokens else 0)

    def cost(self, inner: int) -> int:
        """Their time, in multiply-adds for each unit of the model's width.

        A block reads three matrices, and moves each row in and out. Where a rank's slice of an
        expert is narrow, the rows take longer to move than the weights.
        """
        rows, weights = max(self.rows, TILE), 3 * inner
        each = rows * weights + (weights + 2 * rows) * _PRODUCTS_PER_MOVE
        return (self.fixed + self.gathered) * each


def cheapest_blocks(tokens: int, experts: int, top_k: int, inner: int) -> Blocks:
    """Every expert on every token, tokens grouped by expert, or one block for each choice.

    `inner` is the width of one rank's slice of an expert.
    """
    sizes = [tokens, *(rows for rows in _BLOCK_ROWS if rows < tokens)]
    grouped = [Blocks.grouped(rows, tokens, experts, top_k) for rows in sizes]
    return min([*grouped, Blocks(1, 0, tokens * top_k)], key=lambda blocks: blocks.cost(inner))


def pack_size(mixture: Mixture) -> int:
    """The smallest pack in which the average expert fills a block.

    Every pack reads all the experts, and pads each by up to a block. Experts that are narrower than
    a tile cost too little for that to matter.
    """
    if mixture.inner < TILE:
        return _PACK_SIZES[0]
    filling = (size for size in _PACK_SIZES if size * mixture.top_k >= TILE * mixture.experts)
    return next(filling, _PACK_SIZES[-1])


def _one_hot(chosen: Tensor, experts: int) -> Tensor:
    return chosen[..., None] == _arange(experts, chosen)


def run(
    run_blocks: _RunBlocks, blocks: Blocks, x: Tensor, chosen: Tensor, experts: int
) -> Iterator[Tensor]:
    """For each column of `chosen`, those experts' outputs: [tokens, width]."""
    (tokens, top_k), width = chosen.shape, x.shape[1]
    if not blocks.fixed:
        copies = x[:, None].expand(-1, top_k, -1).reshape(-1, 1, width)
        return iter(run_blocks(copies, chosen.flatten()).view(tokens, top_k, width).unbind(1))
    if blocks.rows == tokens:
        rows = chosen * tokens + _arange(tokens, x)[:, None]
        outputs = run_blocks(x.expand(experts, -1, -1), None)
    else:
        rows, owners, slots = _place(chosen, blocks)
        fixed, gathered = (
            x.index_select(0, each.flatten()).view(-1, blocks.rows, width)
            for each in (slots[:experts], slots[experts:])
        )
        outputs = torch.cat([run_blocks(fixed, None), run_blocks(gathered, owners)])
    outputs = outputs.reshape(-1, width)
    return (outputs.index_select(0, column) for column in rows.unbind(1))


def _place(chosen: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's row among those of all blocks, each gathered block's expert, and each row's
    token: [tokens, top_k], [gathered] and [blocks, rows].

    The chip faults on an index out of range. These are in range even if a NaN makes a token choose
    one expert several times, since such choices share a row. A spare row repeats some token, and
    nothing reads its output.
    """
    tokens, size, experts = len(chosen), blocks.rows, blocks.fixed
    ids, numbers = _arange(experts, chosen), _arange(blocks.gathered, chosen)
    takes = _one_hot(chosen, experts).any(1)  # [tokens, experts]
    if padding := -tokens % _SPAN:
        takes = torch.cat([takes, takes.new_zeros(padding, experts)])
    in_span = _running_sums(takes.T.reshape(experts, -1, _SPAN))
    span_ends = _running_sums(in_span[..., -1])  # [experts, spans]
    so_far = (span_ends[..., None] - in_span[..., -1:] + in_span).flatten(1)
    earlier = so_far[:, :tokens].T.long() - 1  # This holds where the token takes the expert.

    extra = (span_ends[:, -1].long() - 1).clamp(min=0) // size  # each expert's gathered blocks
    ends = torch.where(ids <= ids[:, None], extra, 0).sum(1)
    # An expert's gathered blocks are consecutive, and its first `size` tokens are not in them.
    first_blocks = torch.where(earlier < size, ids, experts + ends - extra - 1)
    rows = (first_blocks * size + earlier).gather(1, chosen)

    is_past = ends <= numbers[:, None]  # [gathered, experts]
    owners = is_past.sum(1).clamp(max=experts - 1)  # Unused blocks go to the last expert.
    # This many blocks of the same expert come before each block.
    before = torch.cat([torch.zeros_like(ids), numbers + 1 - torch.where(is_past, extra, 0).sum(1)])
    counts = torch.cat([in_span, in_span.index_select(0, owners)])
    slots = _find(before[:, None] * size + _arange(size, chosen), counts)
    return rows, owners, slots.clamp(max=tokens - 1)


def _running_sums(counts: Tensor) -> Tensor:
    """`cumsum` over the last axis, in float32, of integers that are at most 256."""
    places = _arange(counts.shape[-1], counts)
    return wide_matmul(counts, (places[:, None] <= places).to(torch.bfloat16))


def _find(earlier: Tensor, in_span: Tensor) -> Tensor:
    """[blocks, rows]: the slot of the token that follows `earlier` others to the block's expert.

    `in_span` is [blocks, spans, _SPAN], the running count of that expert's tokens in each span. If
    it has too few, the slot is past the end. Finding the span first saves comparing each row with
    every token. Products do the looking up, since the chip gathers single entries slowly.
    """
    in_span, wanted = in_span.to(torch.bfloat16), earlier[..., None].float()
    is_past = _running_sums(in_span[..., -1])[:, None] <= wanted  # [blocks, rows, spans]
    span = is_past.sum(2)
    wanted = wanted - wide_matmul(is_past, in_span[..., -1:])
    counts = wide_matmul(_one_hot(span, in_span.shape[1]), in_span)  # [blocks, rows, _SPAN]
    return span * _SPAN + (counts <= wanted).sum(2)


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
        outputs = run(self._run_blocks, self._blocks(len(x)), x.to(dtype), chosen, count)
        # Adding one choice at a time keeps every float32 value to [tokens, width].
        pairs = zip(outputs, weights.split(1, dim=1), strict=True)
        partial = reduce(torch.add, (output.float() * weight for output, weight in pairs))
        total = all_reduce(partial.to(dtype), self.ranks)
        if self.down.bias is None:
            return total
        # Every rank holds the whole of this bias, so it is added after the sum over ranks.
        by_expert = torch.where(_one_hot(chosen, count), weights[..., None], 0.0).sum(1)
        return total + wide_matmul(by_expert, self.down.bias)

    def working_bytes(self, tokens: int) -> int:
        """If a compiler fuses nothing: one projection's gathered weights, the blocks' rows, and
        the float32 sum with its next term."""
        blocks = self._blocks(tokens)
        _, inner, width = self.down.weight.shape
        rows = (blocks.fixed + blocks.gathered) * blocks.rows
        entries = blocks.gathered * inner * width + rows * 2 * (inner + width)
        return entries * self.down.dtype.itemsize + 2 * tokens * width * torch.float32.itemsize

    def _blocks(self, tokens: int) -> Blocks:
        return cheapest_blocks(tokens, self.count, self.top_k, self.down.weight.shape[1])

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
