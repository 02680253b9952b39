"""Unpacks numbers of fewer than eight bits, giving one to a byte."""

import torch
from torch import Tensor
from torch.nn import functional

# The values of a 4-bit float with two bits of exponent, as in MXFP4 and NVFP4.
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], device="cpu")


def planes(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes of the last axis give their lowest `bits` in turn, then the next `bits`."""
    runs = raw.unflatten(-1, (-1, run))
    fields = [(runs >> shift).bitwise_and_(2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers along the last axis, which fill its words from the lowest bit."""
    raw = packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    if 8 % bits == 0:
        return planes(raw, bits, 1)[..., :count]
    # A number may straddle two bytes.
    pairs = raw.short() | (functional.pad(raw[..., 1:], (0, 1)).short() << 8)
    starts = torch.arange(count, device="cpu") * bits
    return (pairs[..., starts // 8] >> (starts % 8).short()).bitwise_and_(2**bits - 1).byte()
