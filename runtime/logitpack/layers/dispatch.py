"""Brings tokens to their experts in a graph, whose shapes cannot depend on the router's choice.

Tokens are grouped into blocks, each of which goes through one expert. There are enough blocks for
the worst case, so no token is ever dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from logitpack.layers.basic import wide_matmul

# Takes [blocks, rows, width] and the expert of each block, or None if block i is expert i's.
RunBlocks = Callable[[Tensor, Tensor | None], Tensor]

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


def one_hot(chosen: Tensor, experts: int) -> Tensor:
    return chosen[..., None] == _count(experts, chosen)


def run(run_blocks: RunBlocks, blocks: Blocks, x: Tensor, chosen: Tensor, experts: int) -> Tensor:
    """[tokens, top_k, width]: the output of each token's chosen experts."""
    (tokens, top_k), width = chosen.shape, x.shape[1]
    copies = x[:, None].expand(-1, top_k, -1).reshape(-1, width)
    if not blocks.fixed:
        return run_blocks(copies[:, None], chosen.flatten()).view(tokens, top_k, width)
    if blocks.rows == tokens:
        rows = chosen * tokens + _count(tokens, x)[:, None]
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
    slots, ids = _count(len(chosen), chosen), _count(experts, chosen)
    takes = one_hot(chosen, experts).any(1)  # [tokens, experts]
    # This product counts the earlier tokens of each expert. Zeros and ones are exact in 16 bits.
    earlier = wide_matmul(slots < slots[:, None], takes.to(torch.bfloat16)).long()
    extra = (takes.sum(0) - 1).clamp(min=0) // size  # the gathered blocks that each expert needs
    ends = torch.where(ids <= ids[:, None], extra, 0).sum(1)
    # An expert's gathered blocks are consecutive, and its first `size` tokens are not in them.
    first_blocks = torch.where(earlier < size, ids, experts + ends - extra - 1)
    rows = (first_blocks * size + earlier).gather(1, chosen)
    owners = (ends <= _count(blocks.gathered, chosen)[:, None]).sum(1)
    return rows, owners.clamp(max=experts - 1)  # Unused blocks go to the last expert.


def _count(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)
