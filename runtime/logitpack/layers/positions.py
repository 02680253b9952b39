"""Rotary angles and attention biases. The host computes their tables, in float32."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from logitpack.layers.architecture import Architecture, QueryGrowth, RelativeBias, Rotary
from logitpack.layers.sharding import Axis, Sharding, Weight


class Positions(nn.Module):
    """The tables that all layers of a stack share."""

    def __init__(self, architecture: Architecture, sharding: Sharding, max_length: int) -> None:
        super().__init__()

        def table(compute: Callable[[], Tensor], *axes: Axis) -> nn.Parameter:
            return sharding.declare(Weight(axes, torch.float32, compute=compute))

        layers = architecture.layers
        self.rotaries = list(dict.fromkeys(each.rotary for each in layers if each.rotary))
        self.angles = nn.ParameterList(
            table(partial(_angle_table, rotary, max_length), max_length, rotary.dims)
            for rotary in self.rotaries
        )
        growths = (each.query_growth for each in layers if each.query_growth)
        self.growths = list(dict.fromkeys(growths))
        self.gains = nn.ParameterList(
            table(partial(_gains, growth, max_length), max_length) for growth in self.growths
        )
        self.slopes = self.weight = self.bounds = None
        if architecture.alibi:
            self.slopes = table(partial(_alibi_slopes, architecture.heads), "heads")
        if relative := architecture.relative_bias:
            bounds = partial(_bucket_bounds, relative, max_length)
            self.bounds = sharding.declare(
                Weight((2, relative.buckets), torch.int32, compute=bounds)
            )
            self.weight = sharding.declare(Weight((relative.buckets, "heads"), torch.float32))

    def angles_at(self, positions: Tensor) -> dict[Rotary, Tensor]:
        """[tokens, dims] for each rotary: cosines, then sines."""
        tables = zip(self.rotaries, self.angles, strict=True)
        return {rotary: table.index_select(0, positions) for rotary, table in tables}

    def gains_at(self, positions: Tensor) -> dict[QueryGrowth, Tensor]:
        """[tokens, 1] for each growth: what a token's queries are multiplied by."""
        tables = zip(self.growths, self.gains, strict=True)
        return {growth: table.index_select(0, positions)[:, None] for growth, table in tables}

    def bias(self, distances: Tensor) -> Tensor | None:
        """[heads, queries, keys], from each query's position minus each key's."""
        if self.slopes is not None:
            return self.slopes[:, None, None] * -distances.float()
        if self.weight is None or self.bounds is None:
            return None
        # The chip would gather these entries one at a time, so a one-hot product looks them up.
        flat = distances.reshape(1, -1)
        one_hot = (flat >= self.bounds[0][:, None]) & (flat <= self.bounds[1][:, None])
        return (self.weight.transpose(0, 1) @ one_hot.float()).view(-1, *distances.shape)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """x is [tokens, heads, head_dim], and `angles` [tokens, dims]."""
    dims = angles.shape[1]
    cos, sin = angles[:, None, : dims // 2], angles[:, None, dims // 2 :]
    first, second = x[..., : dims // 2].float(), x[..., dims // 2 : dims].float()
    pieces = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
    return torch.cat([*pieces, x[..., dims:]] if dims < x.shape[-1] else pieces, -1)


def _angle_table(rotary: Rotary, length: int) -> Tensor:
    # This is float32 throughout, as in training. More precise angles would be different ones.
    periods = rotary.theta ** (torch.arange(0, rotary.dims, 2).float() / rotary.dims)
    speeds = 1.0 / periods
    slowed = speeds / torch.tensor(rotary.factor, dtype=torch.float32)
    kept = _share_kept(rotary, speeds)
    speeds = slowed * (1 - kept) + speeds * kept
    speeds[len(speeds) - rotary.still_pairs :] = 0
    angles = torch.arange(length).float()[:, None] * speeds
    return torch.cat([angles.cos(), angles.sin()], 1) * rotary.magnitude


def _share_kept(rotary: Rotary, speeds: Tensor) -> Tensor:
    """For each pair, the weight of its unscaled speed against its slowed one, from 0 to 1."""
    fewest, most = rotary.turns
    if rotary.blend is None:
        return torch.zeros_like(speeds)
    if rotary.blend == "llama3":
        turns = rotary.trained_length / (2 * math.pi / speeds)
        return ((turns - fewest) / (most - fewest)).clamp(0, 1)

    def pair_that_turns(times: float) -> float:
        period = rotary.trained_length / (times * 2 * math.pi)
        return rotary.dims * math.log(period) / (2 * math.log(rotary.theta))

    first, last = pair_that_turns(most), pair_that_turns(fewest)
    if rotary.blend == "yarn":
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.dims - 1)
    return 1 - ((torch.arange(len(speeds)).float() - first) / (last - first or 0.001)).clamp(0, 1)


def _gains(growth: QueryGrowth, length: int) -> Tensor:
    return 1 + growth.rate * torch.log1p((torch.arange(length) // growth.period).float())


def _alibi_slopes(heads: int) -> Tensor:
    """The slopes are a geometric series. Heads past a power of two fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(heads - whole).double() + 0.5])
    return torch.exp2(-8 / whole * steps.double()).float()


def _bucket_bounds(relative: RelativeBias, length: int) -> Tensor:
    """[2, buckets]: the least and greatest distance in each bucket."""
    distances = torch.arange(-length if relative.bidirectional else 0, length + 1)
    per_side = relative.buckets // 2 if relative.bidirectional else relative.buckets
    exact, apart = per_side // 2, distances.abs()
    spread = torch.log(apart.clamp(min=1).float() / exact) / math.log(relative.max_distance / exact)
    coarse = (exact + (spread * (per_side - exact)).long()).clamp(max=per_side - 1)
    buckets = torch.where(apart < exact, apart, coarse) + per_side * (distances < 0)
    beyond = torch.full((relative.buckets,), length + 1)  # Unused buckets get an empty range.
    least = beyond.scatter_reduce(0, buckets, distances, "amin")
    return torch.stack([least, (-beyond).scatter_reduce(0, buckets, distances, "amax")])
